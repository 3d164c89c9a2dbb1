"""`mutate`, and `load_mutant`, which makes one mutant of a run again."""

import functools
from typing import Any

from numpy.typing import ArrayLike

from jaxcov.data.loading import Data
from jaxcov.devices import hosts
from jaxcov.errors import InputError
from jaxcov.files import PathLike
from jaxcov.models.loading import Spec
from jaxcov.models.model import Model
from jaxcov.models.preprocessing import split_preprocessing
from jaxcov.options import refuse_unknown
from jaxcov.runs import folder, messages, provenance
from jaxcov.runs.accuracy import Scores
from jaxcov.runs.clock import Clock
from jaxcov.runs.folder import Part, Run
from jaxcov.runs.inputs import load_inputs
from jaxcov.runs.mutation import report, results
from jaxcov.runs.mutation.brood import CONTROL, Brood, retrains, training_data
from jaxcov.runs.mutation.settings import (
    GROUPS,
    METHOD,
    inherited,
)
from jaxcov.runs.mutation.study import Study, check_training, of_mutants
from jaxcov.runs.replay import loaded_again
from jaxcov.terminal import Terminal


def _carried_out(
    study: Study, clock: Clock, terminal: Terminal
) -> tuple[Part, dict[str, Any], Scores | None]:
    """The table of mutants, the summary's entries on them, and the original's own score."""
    trial, inputs = study.trial, study.inputs
    timed = functools.partial(clock, compiling=lambda: trial.runner.compiling)
    messages.surveying(terminal, inputs, study.training)
    with timed("score"):
        scores = trial.run_original(study.least)
        messages.mutating(terminal, inputs, scores, trial.scorer.max_gap, study.unused())
        trial.add(study.mutants())
    with timed("train"):
        trial.train(study.least)
    with timed("score"):
        kills, accuracy = trial.score()
        table = results.tabulated(trial, kills, accuracy)
    with timed("reduce"):
        reduction = study.chosen(table, kills)
    entries = results.entries(
        table, kills, study.operators, study.notes, inputs.data.classes, reused=bool(study.earlier)
    )
    return table, entries | reduction, scores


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
    clock, terminal, path = Clock(), Terminal(not (verbose and hosts.leads())), folder.destination(out)
    settings = {name: value for name, value in settings.items() if value is not None}
    refuse_unknown(split_preprocessing(settings)[1].keys() - {"profile"}, *GROUPS)
    with clock("load"):
        study = Study(model, data, labels, settings, terminal)
    if path and study.earlier and not study.earlier.path:
        raise InputError(
            "a saved run can reuse only the mutants of a saved one; give that an `out` folder too"
        )
    with folder.reserved(path):
        table, entries, scores = _carried_out(study, clock, terminal)
    inputs, brood = study.inputs, study.brood
    record = provenance.record(METHOD, inputs, study.in_force(), study.training, scores, path)
    record["models"][0]["fingerprint"] = brood.model.fingerprint()
    record["training_sha256"] = brood.training and brood.training.data.sha256()
    counts = {
        "seeds": len(inputs.data),
        "evaluations": len(inputs.data) * entries["mutants"],
        "findings": 0,
        "failing_seeds": 0,
    }
    summary = folder.summary("finished", counts | entries, clock.seconds(), [], record)
    report.closing(terminal, summary, table, bool(path))
    if path:
        results.write(path, table)
        folder.write_text(path / folder.FLAGS, provenance.flag_file(record, path))
        folder.write_summary(path, summary)
        terminal.say(f"Saved in {path}")
    return MutationRun(summary, path, table, brood)


class MutationRun(Run):
    """A run that still holds its model, so that its mutants need no file."""

    def __init__(self, summary: dict[str, Any], path: Any, table: Part, brood: Brood) -> None:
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
    inputs = loaded_again(run, None if model is None else [model], data, domain, load_inputs)
    settings = inputs.settings | inherited(run, {}) | ({} if profile is None else {"profile": profile})
    # Only the operator in question, so that the training data is read only if it is needed.
    operators = [
        own for own in run.summary["operators"] if name in (CONTROL, f"{own}-{name.rpartition('-')[2]}")
    ]
    brood = Brood(
        inputs, settings, operators, training_data(inputs, settings) if retrains(operators) else None
    )
    check_training(brood, run)
    return brood.as_model(run.mutants, name)
