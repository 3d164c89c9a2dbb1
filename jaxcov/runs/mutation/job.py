"""`mutate`, and `load_mutant`, which makes one mutant of a run again."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.data.loading import Data
from jaxcov.data.tasks import CLASSES
from jaxcov.devices import hosts
from jaxcov.errors import InputError
from jaxcov.files import PathLike, check_new
from jaxcov.models.loading import Spec
from jaxcov.models.model import Model
from jaxcov.models.preprocessing import split_preprocessing
from jaxcov.mutants import significance
from jaxcov.mutants.catalogue import MODEL, RECURRENT, operators_named
from jaxcov.mutants.change import Change
from jaxcov.mutants.kills import Kills
from jaxcov.options import refuse_unknown
from jaxcov.runs import folder, messages, provenance
from jaxcov.runs.accuracy import SkillOptions
from jaxcov.runs.clock import Clock
from jaxcov.runs.folder import Part, Run, load_run
from jaxcov.runs.inputs import load_inputs
from jaxcov.runs.mutation import report, results
from jaxcov.runs.mutation.brood import Brood, Mutant, retrains
from jaxcov.runs.mutation.reducing import REDUCTIONS
from jaxcov.runs.mutation.settings import (
    GROUPS,
    METHOD,
    USUAL_MUTANTS,
    USUAL_RETRAINED,
    ChoiceOptions,
    JobOptions,
    inherited,
)
from jaxcov.runs.mutation.trial import Trial
from jaxcov.runs.replay import loaded_again
from jaxcov.terminal import Terminal


def _of_mutants(run: Run | PathLike) -> Run:
    run = run if isinstance(run, Run) else load_run(run)
    if run.summary["method"] != METHOD:
        raise InputError(
            f"{run.path or 'this'} is a run of {run.summary['method']}, which makes no mutants of a model"
        )
    return run


def _check_training(brood: Brood, earlier: Run) -> None:
    if brood.training and brood.training.data.sha256() != earlier.summary["training_sha256"]:
        raise InputError(f"the training data in {brood.training.data.source} is not what the run used")


class Job:
    """Loads and checks all when it is made."""

    def __init__(
        self, model: Spec, data: Data, labels: Any, settings: dict[str, Any], terminal: Terminal
    ) -> None:
        reuse = JobOptions.among(settings).reuse
        self.earlier = None if reuse is None else _of_mutants(reuse)
        self.settings = settings = inherited(self.earlier, settings) if self.earlier else settings
        self.choice, self.options = ChoiceOptions.among(settings), JobOptions.among(settings)
        self.inputs, self.least = (
            load_inputs([model], data, labels, settings),
            SkillOptions.among(settings).min_accuracy,
        )
        usual = [MODEL, *[RECURRENT] * bool(self.inputs.models[0].graph.recurrent)]
        self.operators = (
            self._kept_operators(self.earlier)
            if self.earlier
            else operators_named(self.choice.operators or usual)
        )
        self.brood = Brood(self.inputs, settings, self.operators)
        if self.earlier:
            _check_training(self.brood, self.earlier)
        retraining = self.brood.retraining
        if retraining.kill_test == "wilcoxon" and retraining.repeats < significance.LEAST_WILCOXON_RUNS:
            raise InputError(
                f"--kill_test=wilcoxon needs --repeats={significance.LEAST_WILCOXON_RUNS} or more"
            )
        self.reduction = REDUCTIONS[self.choice.reduce](self.brood, settings) if self.choice.reduce else None
        self.training = self.reduction.training if self.reduction else self.brood.training
        self.trial, self.notes = Trial(self.brood, self.options.max_gap, terminal), dict[str, str]()

    def _kept_operators(self, earlier: Run) -> list[str]:
        (model,), then = self.inputs.models, earlier.summary["models"][0]
        if then["fingerprint"] != model.fingerprint():
            raise InputError(f"the mutants of {earlier.path} are those of another model, or of other weights")
        for name in ("mean", "std", "bgr"):
            if not np.array_equal(then["preprocessing"][name], getattr(model.preprocessing, name)):
                raise InputError(
                    f"{earlier.path} was made with another --{name}; give the one in its {folder.FLAGS}"
                )
        if not earlier.mutants["kept"].any():
            raise InputError(f"{earlier.path} kept no mutant")
        return operators_named(earlier.mutants["operator"][earlier.mutants["kept"]].tolist())

    def mutants(self) -> Iterator[tuple[Mutant, Change]]:
        if self.earlier:
            table = self.earlier.mutants
            yield from (self.brood.again(table, row) for row in np.flatnonzero(table["kept"]).tolist())
            return
        for operator in self.operators:
            usual = USUAL_RETRAINED if retrains([operator]) else USUAL_MUTANTS
            yield from self.brood.new(operator, self.choice.mutants or usual, self.notes)
        if not self.trial.mutants:
            reasons = "; ".join(f"{operator}: {note}" for operator, note in self.notes.items())
            among = " among those that --layers and --exclude_layers leave" * bool(
                {"layers", "exclude_layers"} & set(self.settings)
            )
            raise InputError(f"no mutant can be made of {self.inputs.names[0]}'s layers{among}. {reasons}")

    def chosen(self, table: Part, kills: Kills) -> dict[str, Any]:
        """Adds the columns that say which mutants count, and gives the summary's entry on the reduction."""
        least = self.choice.relative_accuracy * kills.right.mean(axis=1)[kills.original]
        passed = (table["error_rate"] <= self.choice.max_error) & (table["accuracy"] >= least - 1e-12)
        weights, entry = passed.astype(float), {}
        if self.earlier:  # unfiltered, so that every test set meets the same mutants
            passed, weights = (
                np.ones_like(passed),
                self.earlier.mutants["weight"][self.earlier.mutants["kept"]],
            )
        elif self.reduction and passed.any():
            numbers, weights = np.flatnonzero(passed), np.zeros(len(passed))
            selection = self.reduction.select(self.trial, numbers)
            weights[numbers[selection.kept]] = selection.weights if self.reduction.weighted else 1
            table["group"] = np.full(len(passed), -1)
            table["group"][numbers] = selection.groups
            entry["reduction"] = self.reduction.appraised(selection, kills.of(numbers))
        table |= {"passed": passed, "kept": weights > 0, "weight": weights}
        return entry

    def in_force(self) -> dict[str, Any]:
        """The job's own settings, less those that have no effect."""
        own = self.brood.target.options.given() | SkillOptions(self.least).given()
        own |= {} if self.inputs.task == CLASSES else {"max_gap": self.options.max_gap}
        own |= self.brood.retraining.given() if self.brood.retrainer else {}
        if self.earlier and self.earlier.path:
            return own | {"reuse": str(self.earlier.path.absolute())}
        unused = {"probe_rows", *["keep"] * (not self.reduction)}
        own |= {name: value for name, value in self.choice.given().items() if name not in unused}
        return own | {"operators": self.operators} | (self.reduction.settings if self.reduction else {})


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
    if path:
        check_new(path / folder.SUMMARY)
    with clock("load"):
        job = Job(model, data, labels, settings, terminal)
    trial, inputs = job.trial, job.inputs
    timed = functools.partial(clock, compiling=lambda: trial.runner.compiling)
    messages.surveying(terminal, inputs, job.training)
    with timed("score"):
        scores = trial.run_original(job.least)
        messages.mutating(terminal, inputs, scores, job.options.max_gap)
        trial.add(job.mutants())
    with timed("train"):
        trial.train(job.least)
    with timed("score"):
        kills, accuracy = trial.score()
        table = results.tabulated(trial, kills, accuracy)
    with timed("reduce"):
        entries = job.chosen(table, kills)
    entries = (
        results.entries(table, kills, job.operators, job.notes, inputs.data.classes, reused=bool(job.earlier))
        | entries
    )
    counts = {
        "seeds": len(inputs.data),
        "evaluations": len(inputs.data) * len(accuracy),
        "findings": 0,
        "failing_seeds": 0,
    }
    if path:
        folder.claim(path)
    record = provenance.record(METHOD, inputs, job.in_force(), job.training, scores, path)
    record["models"][0]["fingerprint"] = job.brood.model.fingerprint()
    record["training_sha256"] = job.brood.training and job.brood.training.data.sha256()
    summary = folder.summary("finished", counts | entries, clock.seconds(), [], record)
    report.closing(terminal, summary, table, bool(path))
    if path:
        results.write(path, table)
        folder.write_text(path / folder.FLAGS, provenance.flag_file(record, path))
        folder.write_summary(path, summary)
        terminal.say(f"Saved in {path}")
    return MutationRun(summary, path, table, job.brood)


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
    data: PathLike | None = None,
    domain: PathLike | None = None,
    profile: PathLike | None = None,
) -> Model:
    """Makes a mutant again from its recipe; a retrained one is trained again, as is "control".

    The keywords say where the run's files are now, if they have moved.
    """
    run = _of_mutants(run)
    if isinstance(run, MutationRun):
        return run.brood.as_model(run.mutants, name)
    inputs = loaded_again(run, None if model is None else [model], data, domain, load_inputs)
    settings = inputs.settings | inherited(run, {}) | ({"profile": profile} if profile else {})
    operator = name.strip().lower().rpartition("-")[0]
    operators = list(run.summary["operators"])
    brood = Brood(inputs, settings, [operator] if operator in operators else operators)
    _check_training(brood, run)
    return brood.as_model(run.mutants, name)
