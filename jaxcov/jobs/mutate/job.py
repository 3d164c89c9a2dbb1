"""`mutate`, and `load_mutant`, which makes one mutant of a run again."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.backends import hosts
from jaxcov.core import signals
from jaxcov.core.clock import Clock
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike
from jaxcov.core.options import refuse_unknown
from jaxcov.core.terminal import Terminal
from jaxcov.data.loading import Data
from jaxcov.graph.model import Model
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec
from jaxcov.jobs.mutate import report, results
from jaxcov.jobs.mutate.mutant_set import CONTROL, MutantSet, retrains, training_data
from jaxcov.jobs.mutate.settings import GROUPS, METHOD, inherited
from jaxcov.jobs.mutate.study import MutationJob, check_training, of_mutants
from jaxcov.mutation.kills import Kills
from jaxcov.planning.accuracy import Scores
from jaxcov.planning.inputs import load_inputs
from jaxcov.reporting import messages
from jaxcov.store import folder, provenance
from jaxcov.store.folder import Part, Run
from jaxcov.store.reopening import loaded_again
from jaxcov.store.resuming import ResumeOptions, RunDirectory


def _record(
    study: MutationJob, scores: Scores | None, site: RunDirectory, path: Path | None
) -> dict[str, Any]:
    brood, whole = study.brood, bool(path or site.earlier)
    record = provenance.record(
        METHOD, study.inputs, study.in_force(), study.training, scores, path, whole=whole
    )
    if study.earlier:
        table = study.earlier.mutants
        record["data"]["reuse_sha256"] = provenance.digest([table["checksum"], table["weight"]])
    return record | {"training_sha256": brood.training and brood.training.data.sha256()}


def _tried(study: MutationJob, site: RunDirectory, timed: Callable[[str], Any]) -> tuple[Kills, np.ndarray]:
    """Trains and scores the mutants, with checkpoints on the way."""
    trial = study.trial
    with signals.deferred() as asked:

        def pause() -> None:
            stop = hosts.anywhere(asked.is_set())
            site.keep(trial.state, now=stop)
            if stop:
                if site.path:
                    trial.terminal.say(f"What is done is kept in {site.path}; --resume carries on.")
                raise signals.Stopped

        with timed("train"):
            trial.train(study.least, pause, asked.is_set)
        with timed("score"):
            scored = trial.score(pause)
        pause()
    return scored


def _run(study: MutationJob, site: RunDirectory, clock: Clock, terminal: Terminal) -> Run:
    trial, inputs, saved = study.trial, study.inputs, site.saved()
    timed = functools.partial(clock, compiling=lambda: trial.runner.compiling)
    messages.surveying(terminal, inputs, study.training)
    with timed("score"):
        scores = trial.run_original(study.least)
        messages.mutating(terminal, inputs, scores, trial.scorer.max_gap, study.unused())
        if ended := site.ended(describe := functools.partial(_record, study, scores, site)):
            return ended
        trial.add(study.mutants())
        if saved:
            trial.restore(saved)
    record, rows, count = site.begin(describe), len(inputs.data), len(trial.mutants)
    counts = {"seeds": rows, "evaluations": rows * count, "findings": 0, "failing_seeds": 0}
    try:
        kills, accuracy = _tried(study, site, timed)
    except InputError:
        site.withdraw()
        raise
    with timed("score"):
        matrix = kills.matrix()
        table = results.tabulated(trial, kills, matrix, accuracy)
    with timed("reduce"):
        reduction = study.chosen(table, kills, matrix)
    counts |= results.entries(
        table, kills, matrix, study.operators, study.notes, study.class_names(), reused=bool(study.earlier)
    )
    summary = folder.summary("finished", counts | reduction, clock.seconds(), [], record)
    if site.path:
        results.write(site.path, table, [own["name"] for own in summary["classes"]])
        folder.write_summary(site.path, summary)
    site.finish()
    return MutationRun(summary, site.path, table, study.brood)


def mutate(
    model: Spec,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    out: PathLike | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Run:
    """Damages `model` in many ways, and tells how many of those mutants `data` exposes.

    Each flag of `jaxcov mutate` is a keyword here. `profile` is the training data.
    """
    clock, terminal = Clock(), hosts.terminal(verbose)
    settings = {name: value for name, value in settings.items() if value is not None}
    refuse_unknown(split_preprocessing(settings)[1].keys() - {"profile"}, *GROUPS)
    with RunDirectory(out, ResumeOptions.among(settings)) as site:
        with clock("load"):
            study = MutationJob(model, data, labels, site.carried_over(settings), terminal)
        if out is not None and study.earlier and not study.earlier.path:
            raise InputError(
                "a saved run can reuse only the mutants of a saved one; give that an `out` folder too"
            )
        run = _run(study, site, clock, terminal)
    report.closing(terminal, run.summary, run.mutants, bool(site.path))
    if site.path:
        terminal.say(f"Saved in {site.path}")
    return run


class MutationRun(Run):
    """A run that still holds its model, so that its mutants need no file."""

    def __init__(self, summary: dict[str, Any], path: Any, table: Part, brood: MutantSet) -> None:
        super().__init__(summary, path)
        self.mutants, self.brood = table, brood


def load_mutant(
    run: Run | PathLike,
    name: str,
    *,
    model: Spec | None = None,
    data: Data | None = None,
    domain: PathLike | None = None,
    profile: Data | None = None,
) -> Model:
    """Makes a mutant again from its recipe; a retrained one is trained again, as is "control".

    The keywords say where the run's files are now, if they have moved.
    """
    run, name = of_mutants(run), str(name).strip().lower()
    if isinstance(run, MutationRun):
        return run.brood.as_model(run.mutants, name)
    load = functools.partial(load_inputs, deep=False)
    inputs = loaded_again(run, None if model is None else [model], data, domain, load)
    settings = inputs.settings | inherited(run, {}) | ({} if profile is None else {"profile": profile})
    # Only the operator in question, so that the training data is read only if it is needed.
    operators = [
        own for own in run.summary["operators"] if name in (CONTROL, f"{own}-{name.rpartition('-')[2]}")
    ]
    brood = MutantSet(
        inputs, settings, operators, training_data(inputs, settings) if retrains(operators) else None
    )
    check_training(brood, run)
    return brood.as_model(run.mutants, name)
