"""`sweep`: checks every point, runs those that are not finished, and writes the results."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import filelock
import jax

from jaxcov.core.errors import InputError, choose, naming
from jaxcov.core.files import PathLike, as_path, check_new, check_writable
from jaxcov.core.keywords import SweepKeywords
from jaxcov.core.options import TEXTS, Options, number, option, refuse_unknown, whole
from jaxcov.core.spelling import respell
from jaxcov.core.terminal import Terminal, format_count
from jaxcov.data.readers.streams import collect
from jaxcov.jobs.sweep import report
from jaxcov.jobs.sweep.commands import COMMANDS, GENERATE, Call, make_call
from jaxcov.jobs.sweep.grid import MOST_RUNS, Axis, Keywords, Point, points, refuse_hopeless
from jaxcov.jobs.sweep.identity import Identifier
from jaxcov.jobs.sweep.plots import PLOT, write_plot
from jaxcov.jobs.sweep.results import EACH_RUN, RESULTS, Outcome, Result, Sweep, figures, write_tables
from jaxcov.jobs.sweep.tasks import LOCKS, RUNS, PointRun, describe_error, run_in_process
from jaxcov.plugins.loading import load_plugins
from jaxcov.plugins.naming import blaming_plugins
from jaxcov.store.folder import Run, write_text

RECORD = "sweep.json"

Metrics = Callable[[Run], Mapping[str, float | None]]


@dataclass(frozen=True)
class SweepOptions(Options):
    repeats: int = option(whole(1, MOST_RUNS), 1, "Runs of each point, with the seeds from its --seed on.")
    confidence: float = option(
        number("a number between 0 and 1", lambda x: 0 < x < 1), 0.95, "The level of the intervals."
    )
    plot: tuple[str, ...] | None = option(
        TEXTS,
        None,
        f"Repeatable: a metric of {RESULTS} to print and plot. By default the command's main ones.",
    )
    workers: int | None = option(
        whole(1, 256), None, "For --cluster=local. By default one for each GPU, or for each core up to 4."
    )
    retries: int = option(
        whole(0, 100), 2, "On a cluster, further tries of a run that fails, unless by bad input."
    )


def _check_folder(path: Path) -> None:
    if not path.exists():
        check_new(path)
    elif not path.is_dir() or not ((path / RECORD).exists() or {e.name for e in path.iterdir()} <= {LOCKS}):
        raise InputError(f"{path} exists already and holds no sweep; give another --out")
    else:
        check_writable(path)


@contextlib.contextmanager
def _lock_folder(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(path / LOCKS / "sweep", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another sweep is writing {path}; wait for it, or give another --out") from None
    try:
        yield
    finally:
        lock.release()


def _check_points(
    command: str, every: Sequence[Point], repeats: int, path: Path, terminal: Terminal
) -> list[list[PointRun] | str]:
    """Returns each point's tasks, or why it cannot run. What needs no file is checked first, everywhere."""
    calls, errors, tasks = dict[int, Call](), dict[int, str](), dict[int, list[PointRun]]()
    for index, point in enumerate(every):
        try:
            calls[index] = make_call(command, point.keywords)
        except InputError as error:
            errors[index] = str(error)
    refuse_hopeless(every, errors)
    if repeats > 1 and not any("seed" in call.parsed for call in calls.values()):
        raise InputError(f"these runs of {command} make no random choice, so leave out --repeats")
    identify = Identifier(command)
    with terminal.progress("points checked", len(calls)) as show:
        for done, (index, call) in enumerate(calls.items()):
            show(done, "")
            try:
                with blaming_plugins():
                    identity, first = identify(call), call.parsed.get("seed")
            except Exception as error:  # one point's failure must not stop the rest
                errors[index] = str(error) if isinstance(error, InputError) else describe_error(error)
                continue
            seeds = [None] if first is None else range(first, first + repeats)
            tasks[index] = [PointRun(command, call, identity, seed, path) for seed in seeds]
    refuse_hopeless(every, errors)
    return [tasks.get(index) or errors[index] for index in range(len(every))]


class _Progress:
    """Tracks what has become of each task. Points that come to the same settings share their runs."""

    def __init__(
        self, every: Sequence[Point], checked: Sequence[list[PointRun] | str], terminal: Terminal
    ) -> None:
        self.planned, self.terminal = list(zip(every, checked, strict=True)), terminal
        self.tasks = {
            t.folder: (point, t) for point, own in self.planned if isinstance(own, list) for t in own
        }
        self.errors: dict[Path, str] = {}
        self.waiting = [task for _, task in self.tasks.values() if not task.finished()]

    def print_opening(self, path: Path) -> None:
        done = len(self.tasks) - len(self.waiting)
        size = f"{format_count(len(self.planned), 'point')}, {format_count(len(self.tasks), 'run')}"
        self.terminal.say(f"{size}, of which {done:,} finished earlier" if done else size)
        if others := sum(folder not in self.tasks for folder in (path / RUNS).glob("[!.]*")):
            self.terminal.say(
                f"Left out of the results: {format_count(others, 'earlier run')} "
                "with other flags, models or data"
            )

    def follow(self, ending: Iterator[tuple[PointRun, str | None]]) -> None:
        for done, (task, error) in enumerate(ending, 1):
            if error or not task.finished():
                unseen = f"it ended, but {task.folder} does not show that here"
                self.errors[task.folder] = respell(error or unseen)
            seed = "" if task.seed is None else f", seed {task.seed}"
            failed = ": failed" if task.folder in self.errors else ""
            self.terminal.say(f"{done}/{len(self.waiting)} {self.tasks[task.folder][0]}{seed}{failed}")

    def _outcome(self, task: PointRun, metrics: Metrics | None) -> Outcome:
        if run := task.finished():
            values: Mapping[str, Any] = {**figures(run.summary), **(metrics(run) if metrics else {})}
            plain = {m: v if isinstance(v, int) else float(v) for m, v in values.items() if v is not None}
            return Outcome(
                task.seed, task.folder, run, None, {m: v for m, v in plain.items() if math.isfinite(v)}
            )
        return Outcome(task.seed, task.folder, None, self.errors.get(task.folder), {})

    def results(self, options: SweepOptions, metrics: Metrics | None) -> Iterator[Result]:
        for point, own in self.planned:
            if isinstance(own, str):
                outcomes = [Outcome(None, None, None, own, {})] * options.repeats
            else:
                outcomes = [self._outcome(task, metrics) for task in own]
            yield Result.of(point, outcomes, options.confidence)


def _collect_streams(every: Sequence[Point]) -> list[Point]:
    """Reads each loader or generator once, for all the runs that share it."""
    names = ("data", "profile")
    given = {id(data): data for point in every for name, data in point.keywords.items() if name in names}
    read = {key: collect(data) for key, data in given.items()}
    return [
        point._replace(keywords={k: read[id(v)] if k in names else v for k, v in point.keywords.items()})
        for point in every
    ]


def _publish(result: Sweep, command: str, options: SweepOptions, terminal: Terminal) -> None:
    write_tables(result)
    known = {metric for point in result.points for metric in point.estimates}
    if shown := [metric for metric in options.plot or COMMANDS[command].plotted if metric in known]:
        write_plot(result, shown)
    report.print_results(
        terminal, result, shown, [metric for metric in options.plot or () if metric not in known]
    )


@naming()
def sweep(
    base: Keywords,
    grid: Mapping[str, Axis] | None = None,
    *,
    out: PathLike,
    command: str = GENERATE,
    cluster: Any = None,
    metrics: Metrics | None = None,
    verbose: bool = False,
    **keywords: Unpack[SweepKeywords],
) -> Sweep:
    """Runs a command at every point of a grid, except for the runs that `out` holds already.

    A run that fails is noted in `Sweep.failed`. Ctrl-C writes the results so far, and is then raised.

    Args:
        base: The command's flags as keywords, with `model` and `data` among them.
        grid: The axes by name. Each is a list of values for the setting of that name, or a dictionary from
            labels to the settings that each stands for.
        out: The sweep's folder.
        command: "generate", "coverage", "prioritize" or "mutate".
        cluster: "local", a Dask scheduler's address, or a Dask cluster or client. By default this process.
        metrics: A function that gives further figures of a `Run`, by name.
        verbose: Whether to print what the command prints.
        **keywords: The other flags of `jaxcov sweep`.

    Returns:
        Each point's runs, and their means with confidence intervals.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> base = {"method": "fgsm", "model": model, "data": "digits", "rows": "0:20"}
        >>> sweep = jaxcov.sweep(base, {"linf": [1, 8]}, out="runs/sweep")
        >>> sweep.at(linf=1).estimates["findings"].mean < sweep.at(linf=8).estimates["findings"].mean
        True
    """
    settings: dict[str, Any] = dict(keywords)
    load_plugins(settings.pop("plugin", None))
    refuse_unknown(settings, SweepOptions)
    choose("--command", command, COMMANDS)
    options, command, terminal = SweepOptions(**settings), command.lower(), Terminal(not verbose)
    every, path = points(base, {} if grid is None else grid, options.repeats), as_path(out).absolute()
    every = _collect_streams(every)
    if options.workers and cluster != "local":
        raise InputError("--workers is for --cluster=local")
    _check_folder(path)
    if cluster is not None:
        from jaxcov.jobs.sweep.cluster import run_on_cluster
    # A process that computes on a GPU takes most of its memory, which a worker may need.
    with contextlib.nullcontext() if cluster is None else jax.default_device("cpu"):
        checked = _check_points(command, every, options.repeats, path, terminal)
    with _lock_folder(path):
        write_text(path / RECORD, json.dumps({"format": 1, "command": command, **options.given()}) + "\n")
        for name in (RESULTS, EACH_RUN, PLOT):  # so that a sweep that is killed leaves no earlier one's
            (path / name).unlink(missing_ok=True)
        progress = _Progress(every, checked, terminal)
        progress.print_opening(path)
        ending: Any = run_in_process(progress.waiting)
        if cluster is not None and progress.waiting:
            ending = run_on_cluster(progress.waiting, cluster, options.workers, options.retries)
        try:
            with contextlib.closing(ending):
                progress.follow(ending)
        except InputError:  # as of a cluster that is out of reach, and all that there is to say
            terminal = Terminal(quiet=True)
            raise
        finally:
            result = Sweep(path, list(progress.results(options, metrics)), options.confidence)
            _publish(result, command, options, terminal)
    return result
