"""Who may write a search's folder, and what an earlier attempt left in it."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxcov.devices import hosts
from jaxcov.errors import InputError
from jaxcov.runs import folder
from jaxcov.runs.checkpoint import Checkpoint

UNFINISHED = ("running", "interrupted")

_LOCK = ".lock"
_PLACES = ("profile", "domain")  # settings that name a file, which may have moved; their hashes count


def _differences(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    if then["method"] != now["method"]:
        yield f"--method={then['method']}"
    if len(then["models"]) != len(now["models"]):
        yield f"{len(then['models'])} models"
    for old, new in zip(then["models"], now["models"], strict=False):
        hashes = ({old[key], new[key]} - {None} for key in ("checksum", "sha256", "architecture_sha256"))
        if any(len(each) > 1 for each in hashes):
            yield f"another model than {new['name']} is now"
        for name, value in old["preprocessing"].items():
            if value != new["preprocessing"][name]:
                yield f"another --{name}"
    for name in sorted((then["settings"].keys() | now["settings"].keys()) - {*_PLACES}):
        if (value := then["settings"].get(name)) != now["settings"].get(name):
            yield f"no --{name}" if value is None else f"--{name}={value}"
    things = {"sha256": "other data", "labels_sha256": "other labels", "domain_sha256": "another --domain"}
    things |= {"profile_sha256": "another --profile"}
    yield from (what for key, what in things.items() if then["data"].get(key) != now["data"].get(key))


def _is_run(path: Path) -> bool:
    """Even one that was killed as it began, but no folder of the user's that has a `findings` of its own."""
    marked = (path / _LOCK).exists() or (path / folder.SUMMARY).exists()
    return (path / folder.FINDINGS).is_dir() and (marked or [*path.rglob("*")] == [path / folder.FINDINGS])


class Site:
    """A run's folder. Only the leading host has a `path` to write to."""

    def __init__(self, out: Path | None, resume: bool, stack: contextlib.ExitStack) -> None:
        if resume and out is None:
            raise InputError("--resume needs the run's folder as --out")
        self._out, self.path, self._stack = out, out if hosts.leads() else None, stack
        self._begun = bool(out and resume and _is_run(out))
        if self.path and self._begun:
            self._lock(self.path)
        elif self.path:
            folder.check_free(self.path)
        self.earlier = (
            folder.load_run(out) if out and self._begun and (out / folder.SUMMARY).exists() else None
        )

    def _lock(self, path: Path) -> None:
        """The system lets go of it when the process ends, however it ends."""
        try:
            self._stack.enter_context(filelock.FileLock(path / _LOCK, blocking=False))
        except filelock.Timeout:
            raise InputError(f"another process is writing {path}; wait for it, or stop it") from None

    def check_same(self, record: dict[str, Any]) -> None:
        """`record` is this attempt's, as a summary holds it."""
        if not self.earlier:
            return
        then = self.earlier.summary
        if difference := next(_differences(then, record), None):
            raise InputError(
                f"{self._out} was made with {difference}, so it cannot be resumed; give a new --out"
            )
        ours, theirs = ((each["versions"]["jaxcov"], each["device"]["backend"]) for each in (record, then))
        if then["stopped"] in UNFINISHED and ours != theirs:
            raise InputError(f"{self._out} was begun by jaxcov {theirs[0]} on {theirs[1]}; resume it there")

    def checkpoint(self) -> Checkpoint | None:
        found = self.earlier and self._out and (self._out / folder.CHECKPOINT).exists()
        return Checkpoint(self._out) if found and self._out else None

    def claim(self) -> None:
        """Makes the folder, or clears away what a killed attempt was writing."""
        if self.path and not self._begun:
            folder.claim(self.path)
            self._lock(self.path)
        elif self.path:
            for partial in self.path.rglob(".*.partial"):
                partial.unlink()
            if not self.earlier and (self.path / folder.INPUTS).is_dir():
                shutil.rmtree(self.path / folder.INPUTS)

    def drop_findings(self, first: int) -> None:
        """Those from a checkpoint's count on, which the search will find again."""
        for name in (folder.FINDINGS, folder.LINEAGE) if self.path else ():
            for part in sorted((self.path / name).glob("[0-9]*.npz"), reverse=True):  # type: ignore[operator]
                if part.stem.isdecimal() and int(part.stem) >= first:
                    part.unlink()
