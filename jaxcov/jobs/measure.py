"""The coverage of a data set, and the profiles that it needs."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any, Unpack

import jax
from numpy.typing import ArrayLike

from jaxcov.backends import hosts
from jaxcov.backends.execution import ExecutionOptions
from jaxcov.core import signals
from jaxcov.core.errors import InputError, explaining_memory, naming
from jaxcov.core.files import PathLike
from jaxcov.core.keywords import MeasureKeywords, ProfileKeywords
from jaxcov.core.options import refuse_unknown
from jaxcov.core.terminal import format_count
from jaxcov.coverage.criterion import Coverage
from jaxcov.coverage.passes import choose_execution
from jaxcov.coverage.profile import Profile
from jaxcov.coverage.tracker import CoverageResults
from jaxcov.data.loading import Data
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec
from jaxcov.jobs.coverage_job import CoverageJob, count_rows
from jaxcov.planning import inputs
from jaxcov.planning.gates import CoverageGate, announce, explain_gates
from jaxcov.planning.profiling import Training, bind_criteria, make_profile
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.reporting import messages
from jaxcov.store import folder, frames
from jaxcov.store.checkpoint import Checkpoint
from jaxcov.store.resuming import ResumeOptions, RunDirectory

if TYPE_CHECKING:
    from pandas import DataFrame


class Measurement(CoverageResults):
    """Holds one result for each criterion, by position or by the criterion as typed."""

    accuracy: float | None  # if there are class labels
    passed: bool  # `min_coverage`, if it was given
    verdict: str  # a line for each gate, as `Run.verdict`
    not_finite: list[int]  # rows that are left out, since the model gives a NaN or an infinity

    def to_frame(self) -> "DataFrame":
        """Returns a row for each criterion, with what it has covered."""
        return frames.tabulate_coverage(folder.list_coverage_entries([self]))

    def _repr_html_(self) -> str:
        lines = [] if self.accuracy is None else [f"Accuracy: {self.accuracy:.2%}"]
        return frames.render_html(
            lines if self.passed else [*lines, self.verdict], self.to_frame(), rows=len(self)
        )


def _carry_through(job: CoverageJob, directory: RunDirectory, record: Any, saved: Checkpoint | None) -> None:
    """Streams the rows that are left, with checkpoints on the way. A signal raises `signals.Stopped`."""
    stream, done, total = job.rows.stream, 0, len(job.inputs.data)

    def snapshot() -> tuple[Any, dict[str, Any]]:
        return {"pass": [(jax.device_get(stream.carry), job.results)]}, {"done": done}

    if saved:
        stream.carry, job.results = saved.take("pass", (stream.carry, job.results))[0]
        job.terminal.say(f"Resuming after {format_count(done := saved.notes['done'], 'row')}")
    with (
        signals.defer_signals() as asked,
        job.terminal.progress("rows", total) as show,
        contextlib.closing(job.rows.run(done)) as stretches,
    ):
        for done, (rows, results) in stretches:
            job.note(rows, results)
            show(done, "")
            stop = hosts.anywhere(asked.is_set())
            directory.keep(snapshot, now=stop)
            if stop and directory.path:
                summary = folder.summary("interrupted", count_rows(done), job.clock.seconds(), [], record)
                folder.write_summary(directory.path, summary)
                job.terminal.say(f"What is done is kept in {directory.path}; --resume carries on.")
            if stop:
                raise signals.Stopped


def _run(job: CoverageJob, gate: CoverageGate, directory: RunDirectory) -> list[Coverage]:
    job.start()
    if gate.min_coverage:
        gate.on_coverage([job.tracker.results()])
    saved, path = directory.saved(), directory.path
    describe = functools.partial(job.describe, "coverage", gate.given(), whole=True)
    record = directory.begin(describe) if path else {}
    _carry_through(job, directory, record, saved)
    try:
        coverage = job.conclude()
    except InputError:  # which a resumed run would meet again
        directory.finish()
        directory.withdraw()
        raise
    messages.print_coverage(job.terminal, job.inputs.subjects[0].layers, coverage)
    job.save_profile()
    if path:
        gates = gate.on_coverage([coverage])
        job.save_summary(path, record, coverage, {"gates": gates} if gates else {})
    directory.finish()
    return coverage


def _read_coverage(entry: dict[str, Any]) -> Coverage:
    """Returns a result as it was before it went into a summary."""
    result = Coverage(*(entry[name] for name in Coverage._fields))
    layers = {name: (covered, total) for name, (covered, total) in result.layers.items()}
    return result._replace(layers=layers, sections=tuple(result.sections))


@naming(criterion="criteria")
@explaining_memory("batch_size", "shards", "rows")
@accepts_plugins
def measure(
    model: Spec,
    data: Data,
    criteria: Any = "nc",
    *,
    labels: ArrayLike | None = None,
    out: PathLike | None = None,
    verbose: bool = False,
    **keywords: Unpack[MeasureKeywords],
) -> Measurement:
    """Measures how much of a model a data set exercises, in one forward pass.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        data: The inputs, as `load_data` takes them.
        criteria: One criterion or several: each a plug-in, or a name with settings such as "kmnc:k=100".
        labels: Their labels, unless the data holds them.
        out: A new folder to save the run in. With `resume=True` one that was cut short carries on.
        verbose: Whether to print what the command prints.
        **keywords: The other flags of `jaxcov coverage`. `profile` is the training data, its `Profile`,
            or the file of one.

    Returns:
        A list with one result for each criterion, which can also be indexed by the criterion as typed.
        It has `accuracy`, `passed`, `verdict`, `not_finite` and `to_frame()`.

    Example:
        >>> image = np.full((1, 28, 28), 255, np.uint8)
        >>> (result,) = jaxcov.measure("lenet1", image, "tknc:k=1")  # the top neuron of each layer
        >>> result.covered == len(result.layers), result.total
        (True, 52)
    """
    settings: dict[str, Any] = dict(keywords)
    criteria = [criteria] if isinstance(criteria, str) else list(criteria)
    gate = CoverageGate(settings.pop("min_coverage", None))
    resuming = ResumeOptions(**{name: settings.pop(name, None) for name in ResumeOptions.names()})
    with RunDirectory(out, resuming) as directory:
        settings, earlier = directory.carry_over(settings), bool(directory.earlier)
        job = CoverageJob(model, data, labels, criteria, settings, directory.path, verbose, resuming=earlier)
        if ended := directory.ended(lambda path: job.describe("coverage", gate.given(), path, whole=True)):
            job.terminal.say("The run has ended already.")
            coverage = list(map(_read_coverage, ended.summary["coverage"]))
            messages.print_coverage(job.terminal, job.inputs.subjects[0].layers, coverage)
            accuracy, not_finite = (
                ended.summary["models"][0].get("accuracy"),
                ended.summary.get("not_finite_rows", []),
            )
        else:
            coverage = _run(job, gate, directory)
            accuracy, not_finite = job.scores.values[0] if job.scores else None, job.not_finite
    by_name, gates = {result.criterion: result for result in coverage}, gate.on_coverage([coverage])
    measurement = Measurement(by_name[name] for name in criteria)
    measurement.accuracy, measurement.not_finite = accuracy, not_finite
    measurement.passed, measurement.verdict = all(each["passed"] for each in gates), explain_gates(gates)
    announce(job.terminal, gates)
    return measurement


@naming(criterion="criteria")
@explaining_memory("batch_size", "shards", "rows")
@accepts_plugins
def profile(model: Spec, data: Data, criteria: Any = (), **keywords: Unpack[ProfileKeywords]) -> Profile:
    """Records what a model does on its training data, for the criteria that compare with it.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        data: The training inputs, as `load_data` takes them.
        criteria: Those that need more than the default layers, or a statistic of their own.
        **keywords: The flags of `jaxcov coverage` that say how the model and the data are read and run.

    Returns:
        A profile, to be passed as `profile=`.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> profile = jaxcov.profile(model, "digits", split="test")
        >>> jaxcov.measure(model, "digits", "nbc", profile=profile)[0].covered  # no row passes its own bounds
        0
    """
    settings: dict[str, Any] = dict(keywords)
    refuse_unknown(split_preprocessing(settings)[1], *inputs.GROUPS, ExecutionOptions)
    loaded = inputs.load_inputs([model], data, None, settings, judged=False, training=True)
    bound = list(bind_criteria(criteria or "kmnc", loaded.subjects[0]).values())
    execution = choose_execution(loaded.subjects[0], len(loaded.data), ExecutionOptions.among(settings))
    made: Any = make_profile(Training(loaded.data), loaded, 0, bound, execution, spare=True)
    return made
