"""Which columns of a table are inputs, which holds the labels, and which merely name the rows."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxcov.data.numerals import MISSING, is_number
from jaxcov.data.settings import NO_COLUMN, DataOptions, Hint, listed
from jaxcov.data.text import PROSE, some
from jaxcov.errors import InputError

MNIST_PIXELS = 784

LABEL = re.compile(r"labels?|class(es)?|targets?|(class|label)[-_ ]?(id|label)", re.IGNORECASE)
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # pandas' index, as saved and as saved again
_IDENTIFIER = re.compile(
    r"(?i:id|idx|index|#|no\.?|row|name|path|file|file_?(name|path)|.*[-_ .]id)|.*[a-z]I[dD]"
)


class Columns(NamedTuple):
    inputs: list[int]
    label: int | None
    features: tuple[str, ...] | None
    options: DataOptions  # with what was inferred


def has_known_name(name: str, options: DataOptions) -> bool:
    given = (options.label_column or "y").lower()
    return name.lower() in ("y", "id", "index", given) or bool(LABEL.fullmatch(name))


def find_column(flag: str, spec: str, names: Sequence[str]) -> int:
    for spelt, among in ((spec, names), (spec.casefold(), [name.casefold() for name in names])):
        if spec and spelt in among:
            return among.index(spelt)
    if re.fullmatch(r"-?\d{1,9}", spec) and -len(names) <= int(spec) < len(names):
        return int(spec) % len(names)
    told = f"its columns are {some(names)}" if any(names) else "it has no header"
    raise InputError(
        f"it has no column {spec!r} for --{flag}; {told}, and numbers run from 0 to {len(names) - 1}"
    )


def one_column(flag: str, what: str, names: Sequence[str], *choices: list[int]) -> int | None:
    """The column of the first choice that is not empty."""
    found = next(filter(None, choices), [])
    if len(found) > 1:
        told = some([names[column] or str(column) for column in found])
        raise InputError(f"the {what} may be in any of the columns {told}; choose with --{flag}")
    return found[0] if found else None


def _is_text(cells: Sequence[str]) -> bool:
    """By majority, so that one slip does not turn numbers into names."""
    known = [cell for cell in cells if cell.lower() not in MISSING]
    return sum(map(is_number, known)) < len(known) / 2


def identifies(name: str, cells: Sequence[str]) -> bool:
    if not _IDENTIFIER.fullmatch(name) or len(set(cells)) < len(cells):
        return False
    return all(re.fullmatch(r"\d+([.,]0+)?", cell) for cell in cells) or _is_text(cells)


def _may_be_classes(cells: Sequence[str]) -> bool:
    """Small whole numbers that vary: not a row counter, nor the corner pixel of images."""
    if not all(re.fullmatch(r"\d{1,2}([.,]0*)?|\d\.\d+e\+0[01]", cell) for cell in cells):
        return False
    values = [float(cell.replace(",", ".")) for cell in cells]
    counts_rows = len(values) > 10 and values == [values[0] + row for row in range(len(values))]
    varies = len(set(values)) > 1 and values.count(0) < 0.9 * len(values)
    return varies and not counts_rows and all(value.is_integer() for value in values)


def _named_label(names: Sequence[str], free: list[int], wanted: int | None) -> int | None:
    found = [column for column in free if LABEL.fullmatch(names[column])]
    if len(found) > 1:
        raise InputError(
            f"the labels may be in {' or '.join(repr(names[column]) for column in found)}; "
            "choose with --label_column, and leave out what is no input with --ignore_columns"
        )
    lower = {names[column].lower(): column for column in free}
    is_coordinate = "x" in lower and ("z" in lower or len(free) == wanted)
    return found[0] if found else None if is_coordinate else lower.get("y")


def _unnamed_label(cells: Sequence[Sequence[str]], free: list[int], wanted: int | None) -> int | None:
    """The only column of text or, where there is one column too many, an end that looks like classes."""
    texts = [column for column in free if _is_text(cells[column])]
    if texts:
        return texts[0] if len(texts) == 1 and len(free) != wanted else None
    pixels = len(free) == MNIST_PIXELS + 1 and wanted != len(free)
    if not pixels and len(free) - 1 != wanted:
        return None
    first, last = (_may_be_classes(cells[column]) for column in (free[0], free[-1]))
    # Before other features, a first column of small numbers is as likely to be one of them.
    if first != last and (last or all(cell.isdecimal() for column in free for cell in cells[column])):
        return free[-1] if last else free[0]
    raise InputError(
        f"it has {len(free):,} columns for {len(free) - 1:,} inputs; say which holds the labels with "
        "--label_column (0 is the first, -1 the last), or leave one out with --ignore_columns"
    )


def choose_columns(
    header: Sequence[str] | None, cells: Sequence[Sequence[str]], options: DataOptions, hint: Hint
) -> Columns:
    """`cells` holds the first rows, by column."""
    names, shape = header or [""] * len(cells), options.row_shape or hint
    wanted = math.prod(size or 0 for size in shape or [0]) or None
    ignored = {find_column("ignore_columns", spec, names) for spec in listed(options.ignore_columns)}
    given = options.label_column
    label = None if given is None or given.lower() == NO_COLUMN else find_column("label_column", given, names)
    for column, name in enumerate(names):
        is_index = header and _UNNAMED.fullmatch(name) and (name or not any(names[:column]))
        is_prose = PROSE.fullmatch(name) and not any(map(is_number, cells[column]))
        if is_index or is_prose or not (name or any(cells[column])):
            ignored.add(column)
    free = [column for column in range(len(names)) if column not in ignored and column != label]
    if given is None:
        label = _named_label(names, free, wanted)
        free = [column for column in free if column != label]
    identifiers = [column for column in free if identifies(names[column], cells[column])]
    if len(free) == wanted and not any(_is_text(cells[column]) for column in identifiers):
        identifiers = [column for column in identifiers if label is None and names[column].lower() == "id"]
    free = [column for column in free if column not in identifiers]
    if given is None and label is None:
        label = _unnamed_label(cells, free, wanted)
    inputs = [column for column in free if column != label]
    if not inputs:
        raise InputError("it has no column of inputs")
    features = tuple(names[column] or f"column {column}" for column in inputs)
    inferred: dict[str, Any] = {
        "label_column": given or (NO_COLUMN if label is None else names[label] or label),
        "ignore_columns": options.ignore_columns or [names[column] for column in identifiers] or None,
    }
    named = header is not None and not all(map(str.isdecimal, features))
    return Columns(inputs, label, features if named else None, DataOptions(**inferred))
