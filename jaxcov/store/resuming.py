"""Locks a run's folder, and decides whether an earlier attempt in it can be resumed."""

import contextlib
import errno
import json
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import filelock

from jaxcov.backends import hosts
from jaxcov.backends.execution import ExecutionOptions
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path, check_writable, sha256
from jaxcov.planning.resume_options import ResumeOptions
from jaxcov.store import checkpoint, folder, provenance
from jaxcov.store.checkpoint import Checkpoint
from jaxcov.store.compatibility import is_first_release, keep_defaults, migrate_settings

UNFINISHED = ("running", "interrupted")

# Gives the fixed part of a summary, and saves in that folder the inputs that have no file.
Describe = Callable[[Path | None], dict[str, Any]]

_LOCK = ".lock"
BEFORE_UPGRADE = "before_upgrade"  # holds the attempt of a release whose engines kept another state
_EARLIER_ENGINES = ("0.1.0", "0.2.0")
_BY_MACHINE = ("round_size", "loop", "batch_size", "shards")  # settings whose defaults suit the machine
_SPARING = 20  # the work takes at least this many times as long as its checkpoints
_HASHED = {
    "sha256": "other data",
    "labels_sha256": "other labels",
    **{f"{name}_sha256": f"another --{name}" for name in ("domain", "profile", "synonyms", "reuse")},
}


class NotResumableError(InputError):
    """The folder holds a run, but this attempt cannot carry it on."""


def _differences(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    if then["method"] != now["method"]:
        yield f"--method={then['method']}"
    if len(then["models"]) != len(now["models"]):
        yield f"{len(then['models'])} models"
    for old, new in zip(then["models"], now["models"], strict=False):
        keys = ("checksum", "fingerprint", "sha256", "architecture_sha256")
        if any(len({old.get(key), new[key]} - {None}) > 1 for key in keys):
            yield f"another model than {new['name']} is now"
        for name, value in old["preprocessing"].items():
            if value != new["preprocessing"][name]:
                yield f"another --{name}"
    if is_first_release(then):
        migrated = migrate_settings(then, then["settings"], None)
        added = {
            name: now["settings"].get(name)
            for name in (*migrated, "ignore_labels")
            if name not in then["settings"]
        }
        then = then | {"settings": migrated | added}
    unrecorded = {*ExecutionOptions.names(), "neurons"} - then["settings"].keys()
    for name in sorted({*then["settings"], *now["settings"]} - {*provenance.PLACES} - unrecorded):
        unset = 0 if name == "survey_rows" else None
        if (value := then["settings"].get(name, unset)) != now["settings"].get(name, unset):
            yield f"no --{name}" if value is None else f"--{name}={value}"
    hashes = {(each["role"], each["name"]): each["sha256"] for each in now.get("plugins", ())}
    for each in then.get("plugins", ()):
        if hashes.get((each["role"], each["name"])) != each["sha256"]:
            yield f"other code as the {each['role']} {each['name']}"
    yield from (what for key, what in _HASHED.items() if then["data"].get(key) != now["data"].get(key))


def _has_earlier_engines(record: dict[str, Any]) -> bool:
    return record["versions"]["jaxcov"] in _EARLIER_ENGINES


def _describe_maker(record: dict[str, Any]) -> str:
    """Names what decides the structure of a checkpoint. A CPU's rewrites of a model affect it."""
    return f"jaxcov {record['versions']['jaxcov']} on {record['device']['backend']}"


def _advise_on_full_disk(_: object, error: BaseException | None, __: object) -> None:
    cause = error.__cause__ if isinstance(error, InputError) else None
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        raise InputError(f"{error}; make room, and --resume carries the run on") from cause


def _is_run(path: Path) -> bool:
    """Tells whether a folder holds a run, even one that was killed as it began.

    A folder of the user's that has a `findings` of its own does not count.
    """
    marked = (path / _LOCK).exists() or (path / folder.SUMMARY).exists()
    return (path / folder.FINDINGS).is_dir() and (marked or [*path.rglob("*")] == [path / folder.FINDINGS])


class RunDirectory(contextlib.ExitStack):
    """A run's folder, locked until the block ends. Only the leading host has a `path` to write to."""

    def __init__(self, out: PathLike | None, options: ResumeOptions) -> None:
        super().__init__()
        if options.resume and out is None:
            raise InputError("--resume needs the run's folder as --out")
        self._out, self._interval = None if out is None else as_path(out), options.checkpoint_seconds
        self.path, self.earlier = self._out if hosts.leads() else None, cast(folder.Run | None, None)
        self._begun = bool(self._out and options.resume and _is_run(self._out))
        if self.path and self._begun:
            check_writable(self.path)
            self._lock(self.path)
        elif self.path:
            folder.check_free(self.path)
        if self._out and self._begun and (self._out / folder.SUMMARY).exists():
            self.earlier = folder.load_run(self._out)

    def carry_over(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Adds the settings that an earlier attempt chose for its machine, or took for granted."""
        if not self.earlier:
            return settings
        summary = self.earlier.summary
        chosen = {name: summary["settings"].get(name) for name in _BY_MACHINE if settings.get(name) is None}
        settings = settings | {name: value for name, value in chosen.items() if value is not None}
        settings = keep_defaults(summary, settings)
        if not is_first_release(summary):
            return settings
        usual = {"changes": summary["settings"]["changes"]} if "changes" in summary["settings"] else {}
        given = usual | {name: value for name, value in settings.items() if value is not None}
        return migrate_settings(
            summary, given, provenance.locate(summary["data"]["source"], self._out or Path())
        )

    def _lock(self, path: Path) -> None:
        """Locks the folder. The system releases the lock when the process ends, however it ends."""
        try:
            self.enter_context(filelock.FileLock(path / _LOCK, blocking=False))
        except filelock.Timeout:
            raise InputError(f"another process is writing {path}; wait for it, or stop it") from None

    def ended(self, describe: Describe) -> folder.Run | None:
        """Returns the earlier attempt if nothing is left to do, and refuses one made from other inputs."""
        if hosts.several():
            saved = self._checkpoint()
            left = self.earlier and self.earlier.summary["stopped"], saved and sha256(saved)
            hosts.require_alike({"folder as --out to resume from": left})
        provenance.require_alike(lambda: describe(None))
        if not self.earlier:
            return None
        then, record = self.earlier.summary, json.loads(json.dumps(describe(None)))
        if difference := next(_differences(then, record), None):
            raise NotResumableError(
                f"{self._out} was made with {difference}, so it cannot be resumed; give a new --out"
            )
        if then["stopped"] not in UNFINISHED:
            self.finish()  # in case it was killed just before that
            return self.earlier
        if _describe_maker(then) != _describe_maker(record) and not _has_earlier_engines(then):
            raise NotResumableError(f"{self._out} was begun by {_describe_maker(then)}; resume it there")
        return None

    @property
    def _starts_again(self) -> bool:
        """Whether the earlier attempt was a search whose checkpoint no engine of this release can take."""
        summary = self.earlier and self.earlier.summary
        return bool(summary and _has_earlier_engines(summary) and summary["method"] != "mutate")

    def _set_aside(self, path: Path) -> None:
        """Keeps a whole copy of the earlier attempt, and removes what the new one writes anew."""
        if not (path / BEFORE_UPGRADE).exists():
            partial = path / f".{BEFORE_UPGRADE}.copy"
            shutil.copytree(path, partial, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
            partial.rename(path / BEFORE_UPGRADE)
        for name in (folder.CHECKPOINT, folder.FLAGS):
            (path / name).unlink(missing_ok=True)

    def _checkpoint(self) -> Path | None:
        if self._starts_again:
            return None
        path = self.earlier and self._out and self._out / folder.CHECKPOINT
        return path if path and path.exists() else None

    def saved(self) -> Checkpoint | None:
        """Returns the earlier attempt's checkpoint, if there is one.

        Read it before the hosts first agree whether to stop, after which the leader may replace it.
        """
        try:
            return Checkpoint(path) if (path := self._checkpoint()) else None
        except InputError as error:
            raise NotResumableError(f"{error}. Delete it, and --resume starts the run again") from None

    def begin(self, describe: Describe) -> dict[str, Any]:
        """Makes the folder, or clears away what a killed attempt was writing. Gives the run's record."""
        self._due = time.perf_counter() + self._interval
        self.push(_advise_on_full_disk)
        self._existed = bool(self.path and self.path.exists())
        if self.path and not self._begun:
            folder.claim(self.path)
            self._lock(self.path)
        elif self.path:
            for partial in self.path.rglob(".*.partial"):
                partial.unlink()
            if not self.earlier and (self.path / folder.INPUTS).is_dir():
                shutil.rmtree(self.path / folder.INPUTS)
        record = describe(None if self.earlier else self.path)
        if self.earlier:
            now, record = record, {name: self.earlier.summary[name] for name in record}
            if _has_earlier_engines(record):
                record |= {"versions": now["versions"], "settings": now["settings"] | record["settings"]}
            if self.path and self._starts_again:
                self._set_aside(self.path)
        elif self.path:  # first, since the flags name inputs that are kept only once there is a summary
            counts = dict.fromkeys(("seeds", "evaluations", "findings", "failing_seeds"), 0)
            folder.write_summary(self.path, folder.summary("running", counts, {}, [], record))
        if self.path and not (self.path / folder.FLAGS).exists():
            folder.write_text(self.path / folder.FLAGS, provenance.flag_file(record, self.path))
        return record

    def keep(self, state: Callable[[], tuple[Any, dict[str, Any]]], *, now: bool = False) -> None:
        """Writes a checkpoint of those trees and notes, if one is due."""
        if self.path and (now or time.perf_counter() >= self._due):
            started = time.perf_counter()
            checkpoint.write(self.path, *state())
            ended = time.perf_counter()
            self._due = ended + (self._interval and max(self._interval, _SPARING * (ended - started)))

    def finish(self) -> None:
        if self.path:
            (self.path / folder.CHECKPOINT).unlink(missing_ok=True)

    def withdraw(self) -> None:
        """Removes the folder that this attempt has begun, unless it holds any work."""
        if self.path and not self._begun and not (self.path / folder.CHECKPOINT).exists():
            self.close()
            for name in (folder.FINDINGS, folder.INPUTS):
                shutil.rmtree(self.path / name, ignore_errors=True)
            for name in (folder.SUMMARY, folder.FLAGS, _LOCK):
                (self.path / name).unlink(missing_ok=True)
            if not self._existed:
                with contextlib.suppress(OSError):
                    self.path.rmdir()

    def drop_findings(self, first: int) -> None:
        """Deletes the findings from a checkpoint's count on, which the search will find again."""
        for name in (folder.FINDINGS, folder.LINEAGE) if self.path else ():
            for part in sorted((self.path / name).glob("[0-9]*.npz"), reverse=True):  # type: ignore[operator]
                if part.stem.isdecimal() and int(part.stem) >= first:
                    part.unlink()
