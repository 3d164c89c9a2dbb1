"""The run folder: `summary.json`, `flags.txt`, and `findings/*.npz`."""

import itertools
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcov.backends import hosts
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path, check_writable, reading, writing
from jaxcov.core.terminal import format_count
from jaxcov.coverage.criterion import Coverage
from jaxcov.data.readers.arrays import open_npz
from jaxcov.data.tables.form import TableForm
from jaxcov.planning.gates import explain_gates
from jaxcov.store import frames

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT = 1
SUMMARY, FLAGS, FINDINGS, SHEET = "summary.json", "flags.txt", "findings", "findings.png"

LINEAGE, CORPUS, PROGRESS, MUTANTS = "lineage", "corpus.npz", "progress.png", "mutants.npz"

INPUTS, CHECKPOINT, FORM = "inputs", "checkpoint.npz", "inputs/columns.json"
ROWS = "findings.csv"

Part = dict[str, np.ndarray]  # columns with one row for each finding

_REQUIRED = {"method": str, "findings": int, "settings": dict, "models": list, "data": dict, "stopped": str}
_MUTANT_COLUMNS = ("name", "operator", "key", "checksum", "kept", "weight")
_MUTANT_FIGURES = ("passed", "killed", "kept", "weight", "accuracy", "error_rate", "p", "effect", "power")
_COLUMNS = ("x", "seed_row", "expected", "got")
_WITHOUT_FINDINGS = ("coverage", "prioritize", "detect", "mutate")
_ENDINGS = {name: name for name in ("finished", "interrupted", "running")}


def check_free(path: Path) -> None:
    """Refuses a folder that holds anything or cannot be written. Call it before the work."""
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        advice = ", or --resume to carry it on" if (path / CHECKPOINT).exists() else ""
        raise InputError(f"{path} exists already and is never overwritten; give another --out{advice}")
    check_writable(path)


def destination(out: PathLike | None) -> Path | None:
    """Returns a new run's folder, checked to be free. Of several hosts the first alone writes one."""
    if out is None or not hosts.leads():
        return None
    check_free(path := as_path(out))
    return path


def find_free_name(stem: str) -> Path:
    """Returns runs/STEM, or runs/STEM-2 and so on if that is taken."""
    names = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1))
    return next(path for path in names if not path.exists())


def claim(path: Path) -> None:
    """Makes the folder. Of two runs that ask for it at once, one alone gets it."""
    check_free(path)
    try:
        (path / FINDINGS).mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot make the run folder {path}: {error.strerror}") from None


def write_text(path: Path, text: str) -> None:
    with writing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def list_coverage_entries(coverage: Sequence[Sequence[Coverage]]) -> list[dict[str, Any]]:
    """Returns a summary's `coverage`, from results by model and then by criterion."""
    return [
        {"model": index, **result._asdict(), "value": result.value}
        for index, results in enumerate(coverage)
        for result in results
    ]


def summary(
    stopped: str,
    counts: dict[str, Any],
    seconds: dict[str, float],
    coverage: Sequence[Sequence[Coverage]],
    fixed: dict[str, Any],
) -> dict[str, Any]:
    entries = {
        "format": FORMAT,
        "stopped": stopped,
        **counts,
        "seconds": {name: round(value, 4) for name, value in seconds.items()},
        "coverage": list_coverage_entries(coverage),
        **fixed,
    }
    # Through JSON, so that a summary is the same whether it is returned or loaded.
    return json.loads(json.dumps(entries))


def write_summary(path: Path, summary: dict[str, Any]) -> None:
    write_text(path / SUMMARY, json.dumps(summary, indent=1, allow_nan=False) + "\n")


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Writes an .npz file at the quickest level, since NumPy's compression can outlast the search."""
    with (
        writing(path) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _read_part(path: Path, columns: Sequence[str] = _COLUMNS) -> Part:
    with reading(path, "a part of a run's findings"), open_npz(path) as archive:
        part = dict(archive)
        if len({len(part[name]) for name in (*columns, *part)}) > 1:
            raise InputError("its arrays differ in length")
        return part


class Run:
    """Holds the results of a job, and shows itself in a notebook.

    Attributes:
        summary: Counts, coverage, timings and settings, as in `summary.json`.
        path: The run's folder, or None if it was not saved.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> run = jaxcov.generate("fgsm", model, "digits", rows="0:20", linf=8, max_failing_seeds=0)
        >>> run.findings["x"].shape[1:], run.to_frame().columns[:2].tolist()
        ((8, 8), ['seed_row', 'expected'])
        >>> print(run.verdict)
        FAILED max_failing_seeds=0: ... failing seeds of ... tried
    """

    def __init__(
        self,
        summary: dict[str, Any],
        path: Path | None,
        parts: Sequence[Part] = (),
        lineage: Sequence[Part] = (),
        form: TableForm | None = None,
    ) -> None:
        self._form = form
        self.summary, self.path, self._parts, self._lineage = summary, path, parts, lineage

    def _describe(self) -> str:
        summary, seeds = self.summary, self.summary["seeds"]
        if summary.get("mutation_score") is not None:
            outcome = f"{format_count(summary['mutants'], 'mutant')}, score {summary['mutation_score']:.1%}"
        elif "mutants" in summary:
            outcome = format_count(summary["mutants"], "mutant")
        elif summary["method"] in _WITHOUT_FINDINGS:
            outcome = format_count(seeds, "row")
        else:
            outcome = f"{format_count(summary['findings'], 'finding')} from {format_count(seeds, 'seed')}"
        return f"{summary['method']}: {outcome}, {_ENDINGS.get(summary['stopped'], 'stopped at its limit')}"

    def __repr__(self) -> str:
        gates = "" if self.passed else ", FAILED"
        return f"<Run of {self._describe()}{gates}{f', in {self.path}' if self.path else ''}>"

    def _repr_html_(self) -> str:
        lines = [f"Run of {self._describe()}", *([self.verdict] if self.summary.get("gates") else [])]
        if "mutants" not in self.summary:
            first = frames.tabulate_findings(itertools.islice(filter(lambda p: len(p["x"]), self.parts()), 1))
        else:
            first = self.to_frame() if self.summary["stopped"] == "finished" else frames.make_frame([])
        if self.path:
            lines.append(f"Saved in {self.path}")
        return frames.render_html(lines, frames.tabulate_coverage(self.summary["coverage"]), first)

    def to_frame(self) -> "DataFrame":
        """Returns a row for each finding, without its input, or for each mutant of a run of `mutate`.

        With several models, `got_0`, `got_1` and so on hold their answers. A job that makes neither
        findings nor mutants gives a row for each criterion.
        """
        if self.summary["method"] == "mutate":
            names = ("name", "operator", "change", *_MUTANT_FIGURES)
            return frames.make_frame({name: self.mutants[name] for name in names if name in self.mutants})
        if self.summary["method"] in _WITHOUT_FINDINGS:
            return frames.tabulate_coverage(self.summary["coverage"])
        return frames.tabulate_findings(self.parts())

    def to_table(self) -> "DataFrame":
        """Returns the findings as rows of the table that a black box was given, indexed by `seed_row`."""
        if self._form is None and self.path and (self.path / FORM).exists():
            with reading(self.path / FORM, "a table's columns"):
                self._form = TableForm.from_json((self.path / FORM).read_text(encoding="utf-8"))
        if self._form is None:
            raise InputError("this run's inputs are no table of a black box; its findings are findings['x']")
        x = self.findings.get("x", np.zeros((0, len(self._form.columns))))
        return self._form.decode(x).set_axis(self.findings.get("seed_row", [])).rename_axis("seed_row")

    @property
    def verdict(self) -> str:
        """A line for each gate with its limit and what was found, as in `assert run.passed, run.verdict`."""
        return explain_gates(self.summary.get("gates", ()))

    @property
    def cut_short(self) -> bool:
        """Whether a search ended before it had done the least that it does for each row."""
        summary = self.summary
        complete = all(family["complete"] for family in summary.get("families", {}).values())
        unfinished = summary.get("cut_short") or summary.get("never_mutated") or not complete
        return bool(unfinished or summary["seeds"] < summary["data"]["rows"])

    @property
    def passed(self) -> bool:
        """Whether it met `min_coverage` and `max_failing_seeds`, where those were given."""
        return all(gate["passed"] for gate in self.summary.get("gates", ()))

    def parts(self) -> Iterator[Part]:
        """Yields the findings piece by piece, for runs too large to hold at once."""
        if self.path is None:
            yield from self._parts
            return
        count = 0
        for part in map(_read_part, sorted((self.path / FINDINGS).glob("[!.]*.npz"))):
            count += len(part["x"])
            yield part
        # A run that was killed may have written one part more than its summary knows of.
        if count != self.summary["findings"] and (
            count < self.summary["findings"] or self.summary["stopped"] != "running"
        ):
            raise InputError(
                f"{self.path / FINDINGS} holds {count} findings, but the run made {self.summary['findings']}"
            )

    @cached_property
    def findings(self) -> Part:
        """The arrays of the findings by name, each with one row for each finding."""
        parts = list(self.parts())
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts else {}

    def check_ended(self) -> None:
        if self.summary["stopped"] in ("running", "interrupted"):
            raise InputError(f"{self.path} has not ended; --resume carries it on")

    @cached_property
    def mutants(self) -> Part:
        """The arrays of a run of `mutate`. Most have one row for each mutant of the model."""
        self.check_ended()
        if self.path is None or "mutants" not in self.summary:
            raise InputError(f"{self.summary['method']} makes no mutants of a model")
        with reading(self.path / MUTANTS, "a run's mutants"), open_npz(self.path / MUTANTS) as archive:
            table = dict(archive)
            if {len(table[name]) for name in _MUTANT_COLUMNS} != {self.summary["mutants"]}:
                raise InputError(f"it does not hold the run's {self.summary['mutants']} mutants")
            return table

    @cached_property
    def _ancestors(self) -> dict[int, tuple[int, str]]:
        columns = ("entry", "parent", "mutation")
        files = (self.path / LINEAGE).glob("[!.]*.npz") if self.path else ()
        parts = [*self._lineage, *(_read_part(file, columns) for file in files)]
        rows = (row for part in parts for row in zip(*(part[name].tolist() for name in columns), strict=True))
        return {entry: (parent, mutation) for entry, parent, mutation in rows if parent < entry}

    def mutations(self, finding: int) -> list[str]:
        """Returns the mutations that led a fuzzer from the seed to this finding, in order."""
        if "parent" not in self.findings:
            raise InputError(f"{self.summary['method']} makes no mutations")
        entry, trail = int(self.findings["parent"][finding]), [str(self.findings["mutation"][finding])]
        while entry >= self.summary["seeds"] - self.summary["already_failing"]:
            if entry not in self._ancestors:
                raise InputError(f"the run's {LINEAGE} lacks entry {entry}")
            entry, mutation = self._ancestors[entry]
            trail.append(mutation)
        return trail[::-1]


def load_run(path: PathLike) -> Run:
    """Opens a saved run. Its findings are read when they are first used.

    Args:
        path: The folder that was the job's `out`.

    Returns:
        The run.

    Example:
        >>> _ = jaxcov.measure("lenet1", np.zeros((2, 28, 28, 1)), out="runs/blank")
        >>> jaxcov.load_run("runs/blank")
        <Run of coverage: 2 rows, finished, in runs/blank>
    """
    folder = as_path(path)
    if not (folder / SUMMARY).exists():
        raise InputError(f"{folder} is not a run folder: it has no {SUMMARY}")
    with reading(folder / SUMMARY, "a run's summary"):
        summary = json.loads((folder / SUMMARY).read_text(encoding="utf-8"))
        if summary["format"] != FORMAT:
            raise InputError(f"it has format {summary['format']}; upgrade jaxcov to read it")
        if missing := [key for key, kind in _REQUIRED.items() if not isinstance(summary.get(key), kind)]:
            raise InputError(f"its entry {missing[0]!r} is missing or of the wrong type")
    return Run(summary, folder)
