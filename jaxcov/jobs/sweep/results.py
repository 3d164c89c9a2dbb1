"""A sweep's figures: each run's, their means with confidence intervals, and the two tables."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from scipy.special import stdtrit

from jaxcov.core.errors import InputError
from jaxcov.core.files import write_table
from jaxcov.jobs.sweep.grid import Point, label
from jaxcov.store import frames
from jaxcov.store.folder import Run

if TYPE_CHECKING:
    from pandas import DataFrame

RESULTS, EACH_RUN = "results.csv", "runs.csv"

_HEADLINES = ("failing_seeds", "coverage", "mutation_score", "apfd")  # the metrics that a notebook shows
_NO_RESULTS = ("format", "settings", "data", "versions", "device")  # entries of a summary
_NO_SCORES = ("checksum", "fingerprint", "preprocessing")  # and of its models


def _numbers(name: str, entry: Any) -> Iterator[tuple[str, float]]:
    if isinstance(entry, dict):
        for key, value in entry.items():
            yield from _numbers(f"{name}.{key}", value)
    elif isinstance(entry, int | float) and not isinstance(entry, bool):
        yield name, entry


def figures(summary: Mapping[str, Any]) -> dict[str, float]:
    """Returns a summary's numbers by their paths. `coverage` is the first criterion's, over all models."""
    entries = {name: entry for name, entry in summary.items() if name not in _NO_RESULTS}
    entries["models"] = {i: model | dict.fromkeys(_NO_SCORES) for i, model in enumerate(entries["models"])}
    if "subset" in entries:
        entries["subset"] = len(entries["subset"])
    values = {path: value for name, entry in entries.items() for path, value in _numbers(name, entry)}
    if coverage := summary["coverage"]:
        first = [each["value"] for each in coverage if each["criterion"] == coverage[0]["criterion"]]
        values["coverage"] = statistics.fmean(first)
        values |= {f"coverage.{each['model']}.{each['criterion']}": each["value"] for each in coverage}
    strategy = summary["settings"].get("strategy")
    if orders := [value for name, value in summary.get("apfd", {}).items() if name.split()[0] == strategy]:
        values["apfd"] = orders[0]
    return values


class Estimate(NamedTuple):
    """A mean over `n` runs, with Student's interval. A single run shows no spread."""

    n: int
    mean: float
    sd: float | None
    ci_low: float | None
    ci_high: float | None

    @classmethod
    def of(cls, values: Sequence[float], confidence: float) -> "Estimate":
        n, mean = len(values), float(statistics.mean(values))
        if n == 1:
            return cls(n, mean, None, None, None)
        sd = statistics.stdev(values)
        half = float(stdtrit(n - 1, (1 + confidence) / 2)) * sd / math.sqrt(n)
        return cls(n, mean, sd, mean - half, mean + half)


class Outcome(NamedTuple):
    """One repeat of one point. With neither a `run` nor an `error`, the sweep was interrupted before it."""

    seed: int | None
    folder: Path | None
    run: Run | None
    error: str | None
    values: dict[str, float]

    @property
    def status(self) -> str:
        return "finished" if self.run else "failed" if self.error else "unfinished"


class Result(NamedTuple):
    """One point."""

    labels: dict[str, str]  # by axis
    outcomes: list[Outcome]  # by repeat
    estimates: dict[str, Estimate]  # by metric

    @classmethod
    def of(cls, point: Point, outcomes: list[Outcome], confidence: float) -> "Result":
        columns = defaultdict(list)
        for outcome in outcomes:
            for metric, value in outcome.values.items():
                columns[metric].append(value)
        return cls(
            point.labels, outcomes, {m: Estimate.of(values, confidence) for m, values in columns.items()}
        )

    @property
    def errors(self) -> list[str]:
        return [outcome.error for outcome in self.outcomes if outcome.error]


@dataclass(frozen=True)
class Sweep:
    """Holds the results of `sweep`, and shows itself in a notebook.

    Attributes:
        path: The sweep's folder.
        points: Each point's labels, runs and estimates, in the grid's order.
        confidence: The level of the intervals.

    Example:
        >>> base = {"model": "lenet1", "data": np.zeros((2, 28, 28, 1))}
        >>> sweep = jaxcov.sweep(base, {"criterion": ["nc", "nc_raw"]}, command="coverage", out="runs/sweep")
        >>> sweep.to_frame().query("metric == 'coverage'")["criterion"].tolist()
        ['nc', 'nc_raw']
    """

    path: Path
    points: list[Result] = field(repr=False)  # in the grid's order
    confidence: float

    @property
    def axes(self) -> list[str]:
        return list(self.points[0].labels)

    @property
    def failed(self) -> list[Result]:
        """The points of which any run failed."""
        return [point for point in self.points if point.errors]

    def at(self, /, **values: Any) -> Result:
        """Returns the point with these values or labels. An axis that has only one may be left out."""
        wanted = {axis: label(value) for axis, value in values.items()}
        found = [point for point in self.points if wanted.items() <= point.labels.items()]
        if len(found) != 1:
            raise InputError(
                f"{len(found)} points have {wanted}; the first of all has {self.points[0].labels}"
            )
        return found[0]

    def to_frame(self, *, each_run: bool = False) -> "DataFrame":
        """Returns the table of `results.csv` or, with `each_run`, of `runs.csv`. The labels are text."""
        header, rows = _list_runs(self) if each_run else _list_means(self)
        return frames.make_frame(rows, header)

    def _repr_html_(self) -> str:
        frame, failed = self.to_frame(), [f"Failed: {point.errors[0]}" for point in self.failed[:1]]
        shown = frame[frame["metric"].isin(_HEADLINES)].drop(columns=["error"])
        return frames.render_html(
            [f"Sweep of {len(self.points):,} points in {self.path}", *failed], shown, rows=100
        )


def _name_columns(sweep: Sweep, *columns: str) -> list[str]:
    return [*(f"grid_{axis}" if axis in columns else axis for axis in sweep.axes), *columns]


def _list_means(sweep: Sweep) -> tuple[list[str], list[Any]]:
    rows = list[Any]()
    for point in sweep.points:
        labels, errors = point.labels.values(), point.errors
        estimates: Any = point.estimates or {None: (0, None, None, None, None)}
        rows += [(*labels, m, *each, len(errors), next(iter(errors), None)) for m, each in estimates.items()]
    return _name_columns(sweep, "metric", *Estimate._fields, "failed", "error"), rows


def _list_runs(sweep: Sweep) -> tuple[list[str], list[Any]]:
    rows = list[Any]()
    for point in sweep.points:
        for run in point.outcomes:
            folder = run.folder and run.folder.relative_to(sweep.path).as_posix()
            pairs = run.values.items() or [(None, None)]
            rows += [
                (*point.labels.values(), run.seed, *pair, run.status, folder, run.error) for pair in pairs
            ]
    return _name_columns(sweep, "seed", "metric", "value", "status", "folder", "error"), rows


def write_tables(sweep: Sweep) -> None:
    """Writes the two tables. A point or a run without figures still has a row."""
    write_table(sweep.path / RESULTS, *_list_means(sweep))
    write_table(sweep.path / EACH_RUN, *_list_runs(sweep))
