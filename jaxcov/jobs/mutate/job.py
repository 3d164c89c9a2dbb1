"""`mutate`, and `load_mutant`, which makes one mutant of a run again."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.backends import hosts
from jaxcov.core import signals
from jaxcov.core.clock import Clock
from jaxcov.core.errors import InputError, explaining_memory
from jaxcov.core.files import PathLike
from jaxcov.core.keywords import MutateKeywords
from jaxcov.core.options import refuse_unknown
from jaxcov.core.terminal import Terminal
from jaxcov.data.loading import Data
from jaxcov.graph.model import Model
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec
from jaxcov.jobs.mutate import report, results
from jaxcov.jobs.mutate.mutant_set import CONTROL, MutantSet, list_retraining, open_training_data
from jaxcov.jobs.mutate.mutation_job import MutationJob, check_training, load_mutation_run
from jaxcov.jobs.mutate.settings import GROUPS, METHOD, inherit_settings
from jaxcov.mutation.kills import Kills
from jaxcov.planning.accuracy import Scores
from jaxcov.planning.inputs import load_inputs
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.reporting import messages
from jaxcov.store import folder, provenance
from jaxcov.store.folder import Part, Run
from jaxcov.store.reopening import reload_inputs
from jaxcov.store.resuming import ResumeOptions, RunDirectory


def _record(
    job: MutationJob, scores: Scores | None, directory: RunDirectory, path: Path | None
) -> dict[str, Any]:
    mutant_set, whole = job.mutant_set, bool(path or directory.earlier)
    record = provenance.record(
        METHOD, job.inputs, job.get_settings(), job.training, scores, path, whole=whole
    )
    if job.earlier:
        table = job.earlier.mutants
        record["data"]["reuse_sha256"] = provenance.digest([table["checksum"], table["weight"]])
    return record | {"training_sha256": mutant_set.training and mutant_set.training.data.sha256()}


def _evaluate(
    job: MutationJob, directory: RunDirectory, timed: Callable[[str], Any]
) -> tuple[Kills, np.ndarray]:
    """Trains and scores the mutants, with checkpoints on the way."""
    evaluation = job.evaluation
    with signals.defer_signals() as asked:

        def pause() -> None:
            stop = hosts.anywhere(asked.is_set())
            directory.keep(evaluation.snapshot, now=stop)
            if stop:
                if directory.path:
                    summary = folder.load_run(directory.path).summary
                    folder.write_summary(directory.path, summary | {"stopped": "interrupted"})
                    evaluation.terminal.say(f"What is done is kept in {directory.path}; --resume carries on.")
                raise signals.Stopped

        with timed("train"):
            evaluation.train(job.least, pause, asked.is_set)
        with timed("score"):
            scored = evaluation.score(pause)
        pause()
    return scored


def _run(job: MutationJob, directory: RunDirectory, clock: Clock, terminal: Terminal) -> Run:
    evaluation, inputs, saved = job.evaluation, job.inputs, directory.saved()
    timed = functools.partial(clock, compiling=lambda: evaluation.runner.compile_seconds)
    messages.print_inputs(terminal, inputs, job.training)
    with timed("score"):
        scores = evaluation.run_original(job.least)
        messages.print_mutation_setup(terminal, inputs, scores, evaluation.scorer.max_gap, job.list_unused())
        if ended := directory.ended(describe := functools.partial(_record, job, scores, directory)):
            return ended
        evaluation.add(job.make_mutants())
        if saved:
            evaluation.restore(saved)
    record, rows, count = directory.begin(describe), len(inputs.data), len(evaluation.mutants)
    counts = {"seeds": rows, "evaluations": rows * count, "findings": 0, "failing_seeds": 0}
    try:
        kills, accuracy = _evaluate(job, directory, timed)
    except InputError:
        directory.withdraw()
        raise
    with timed("score"):
        errors = kills.count_errors()
        table = results.tabulate(evaluation, kills, errors, accuracy)
    with timed("reduce"):
        reduction = job.choose(table, kills, errors)
    counts |= results.summarise(
        table, kills, errors, job.operators, job.notes, job.get_class_names(), reused=bool(job.earlier)
    )
    summary = folder.summary("finished", counts | reduction, clock.seconds(), [], record)
    if directory.path:
        results.write(directory.path, table, [own["name"] for own in summary["classes"]])
        folder.write_summary(directory.path, summary)
    directory.finish()
    return MutationRun(summary, directory.path, table, job.mutant_set)


@explaining_memory("batch_size", "shards", "rows")
@accepts_plugins
def mutate(
    model: Spec,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    out: PathLike | None = None,
    verbose: bool = False,
    **keywords: Unpack[MutateKeywords],
) -> Run:
    """Damages a model in many ways, and tells how many of those mutants a test set exposes.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        data: The test inputs, as `load_data` takes them.
        labels: Their labels, unless the data holds them.
        out: A new folder to save the run in.
        verbose: Whether to print what the command prints.
        **keywords: The other flags of `jaxcov mutate`. `profile` is the training data.

    Returns:
        The run, with `summary["mutation_score"]` and the arrays `mutants`.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> run = jaxcov.mutate(model, "digits", operators="gf", mutants=2)
        >>> run.to_frame()["name"].tolist()
        ['gf-0', 'gf-1']
    """
    settings: dict[str, Any] = dict(keywords)
    clock, terminal = Clock(), hosts.terminal(verbose)
    settings = {name: value for name, value in settings.items() if value is not None}
    refuse_unknown(split_preprocessing(settings)[1].keys() - {"profile"}, *GROUPS)
    with RunDirectory(out, ResumeOptions.among(settings)) as directory:
        with clock("load"):
            job = MutationJob(model, data, labels, directory.carry_over(settings), terminal)
        if out is not None and job.earlier and not job.earlier.path:
            raise InputError(
                "a saved run can reuse only the mutants of a saved one; give that an `out` folder too"
            )
        run = _run(job, directory, clock, terminal)
    report.closing(terminal, run.summary, run.mutants, bool(directory.path))
    if directory.path:
        terminal.say(f"Saved in {directory.path}")
    return run


class MutationRun(Run):
    """A run that still holds its model, so that its mutants need no file."""

    def __init__(self, summary: dict[str, Any], path: Any, table: Part, mutant_set: MutantSet) -> None:
        super().__init__(summary, path)
        self.mutants, self.mutant_set = table, mutant_set


@accepts_plugins
def load_mutant(
    run: Run | PathLike,
    name: str,
    *,
    model: Spec | None = None,
    data: Data | None = None,
    domain: PathLike | None = None,
    profile: Data | None = None,
    plugin: Any = None,
) -> Model:
    """Makes one of a run's mutants again from its recipe. A retrained one is trained again.

    Args:
        run: A `Run` of `mutate`, or its folder.
        name: The mutant's name, or "control" for the model that was retrained without a fault.
        model: The run's model, if its file has moved.
        data: Its data, likewise.
        domain: Its file of rules, likewise.
        profile: Its training data, likewise.
        plugin: The modules or parts that the run used as plug-ins.

    Returns:
        The mutant.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> run = jaxcov.mutate(model, "digits", operators="gf", mutants=2)
        >>> jaxcov.load_mutant(run, "gf-1").checksum() == model.checksum()
        False
    """
    run, name = load_mutation_run(run), str(name).strip().lower()
    if isinstance(run, MutationRun):
        return run.mutant_set.as_model(run.mutants, name)
    load = functools.partial(load_inputs, deep=False)
    inputs = reload_inputs(run, None if model is None else [model], data, domain, load)
    settings = inputs.settings | inherit_settings(run, {}) | ({} if profile is None else {"profile": profile})
    # Only the operator in question, so that the training data is read only if it is needed.
    operators = [
        own for own in run.summary["operators"] if name in (CONTROL, f"{own}-{name.rpartition('-')[2]}")
    ]
    mutant_set = MutantSet(
        inputs,
        settings,
        operators,
        open_training_data(inputs, settings, reorder=True) if list_retraining(operators) else None,
    )
    check_training(mutant_set, run)
    return mutant_set.as_model(run.mutants, name)
