"""Reading with clear errors, and writing whole files or nothing."""

import contextlib
import csv
import hashlib
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from jaxcov.core.errors import InputError, UntranslatableError
from jaxcov.core.spelling import keep_verbatim

PathLike = str | os.PathLike[str]

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

# What the parsers we call raise on a file that is cut short or is something else.
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def as_path(path: PathLike) -> Path:
    keep_verbatim(os.fspath(path))
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on an unknown ~user)


@contextlib.contextmanager
def reading(path: Path, what: str, *also: type[Exception]) -> Iterator[None]:
    """Turns any failure to parse `path` as `what` into one error that names the file."""
    if not path.exists():
        raise InputError(f"{path}: no such file")
    try:
        yield
    except InputError as error:
        kind = UntranslatableError if isinstance(error, UntranslatableError) else InputError
        raise kind(f"{path}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save {what} as UTF-8") from None
    except _DAMAGE + also as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} cannot be read as {what}; is it cut short or damaged? ({cause})") from error


def _name_partial(name: str) -> str:
    return f".{name}.{os.getpid()}.partial"


def check_writable(path: Path) -> None:
    """Refuses a new file, or a new or existing folder, that cannot be written. It leaves nothing behind.

    It tries, since permissions do not show every obstacle, such as a name that is too long.
    """
    whole = path.absolute()
    folder = next(each for each in (whole, *whole.parents) if os.path.lexists(each))
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: {folder} is not a folder")
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            for name in whole.relative_to(folder).parts:
                Path(scratch, _name_partial(name)).touch()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror} in {folder}") from None


def check_new(path: Path) -> None:
    """Refuses a path that is taken or cannot be written. Call it before the work whose result goes there."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists already and is never overwritten; choose another name")
    check_writable(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields a hidden neighbour to write to, which becomes `path` once it is complete."""
    partial = path.with_name(_name_partial(path.name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def as_number(text: str) -> float | None:
    return float(text) if _NUMBER.fullmatch(text) else None


def _cell(value: object) -> object:
    """Returns a value for a CSV cell, with an apostrophe before text that a spreadsheet would evaluate."""
    if not isinstance(value, str):
        return value
    text = " ".join(value.splitlines()).encode(errors="backslashreplace").decode()
    is_formula = text.lstrip().startswith(tuple("=+-@")) and as_number(text) is None
    return f"'{text}" if is_formula else text


def print_table(file: TextIO, rows: Iterable[Iterable[object]], *, verbatim: bool = False) -> None:
    """Prints rows as CSV that is safe to open in a spreadsheet, unless it is data and so `verbatim`."""
    csv.writer(file, lineterminator="\n").writerows(row if verbatim else map(_cell, row) for row in rows)


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], *, verbatim: bool = False
) -> None:
    with writing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        print_table(file, [header, *rows], verbatim=verbatim)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def contents(data: PathLike) -> object:
    """Returns the files' relative paths and hashes, or the name of a named set."""
    if not (path := as_path(data)).exists():
        return str(data)
    with reading(path, "data"):
        files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
        return [(file.relative_to(path).as_posix(), sha256(file)) for file in files if file.is_file()]
