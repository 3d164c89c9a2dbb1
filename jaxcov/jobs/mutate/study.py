"""One run of `mutate`: its inputs and settings, loaded and checked, and which mutants count."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxcov.core.buffers import take_rows
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike
from jaxcov.core.terminal import Terminal
from jaxcov.data.loading import Data
from jaxcov.importers.loading import Spec
from jaxcov.jobs.mutate import report
from jaxcov.jobs.mutate.mutant_set import Mutant, MutantSet, retrains, training_data
from jaxcov.jobs.mutate.reducing import REDUCTIONS
from jaxcov.jobs.mutate.settings import (
    METHOD,
    PROBE,
    USUAL_MUTANTS,
    USUAL_RETRAINED,
    ChoiceOptions,
    JobOptions,
    inherited,
)
from jaxcov.jobs.mutate.trial import Trial
from jaxcov.methods.deepkernel import KernelOptions
from jaxcov.mutation import significance
from jaxcov.mutation.kills import Kills, Matrix
from jaxcov.mutation.operators.catalogue import MODEL, RECURRENT, operators_named
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.retraining import RetrainOptions
from jaxcov.planning.accuracy import SkillOptions
from jaxcov.planning.inputs import Inputs, load_inputs
from jaxcov.planning.profiling import ProfileOptions, Training
from jaxcov.store import folder
from jaxcov.store.folder import Part, Run, load_run


def of_mutants(run: Run | PathLike) -> Run:
    run = run if isinstance(run, Run) else load_run(run)
    if run.summary["method"] != METHOD:
        raise InputError(
            f"{run.path or 'this'} is a run of {run.summary['method']}, which makes no mutants of a model"
        )
    run.check_ended()
    return run


def check_training(brood: MutantSet, earlier: Run) -> None:
    if brood.training and brood.training.data.sha256() != earlier.summary["training_sha256"]:
        raise InputError(f"the training data in {brood.training.data.source} is not what the run used")


def _common_length(inputs: Inputs, training: Training) -> int | None:
    """Each set of sequences is padded to its own longest, and one set of kernels must read both."""
    (ours, *step), (theirs, *their_step) = inputs.data.shape, training.data.shape
    padded = inputs.inferred.domain.padding is not None and step == their_step
    return max(ours, theirs) if padded and ours != theirs else None


class MutationJob:
    """Loads and checks all when it is made."""

    def __init__(
        self, model: Spec, data: Data, labels: Any, settings: dict[str, Any], terminal: Terminal
    ) -> None:
        self.earlier = of_mutants(settings["reuse"]) if "reuse" in settings else None
        self._given = list(settings)
        settings = inherited(self.earlier, settings) if self.earlier else settings
        self.choice, self.least = ChoiceOptions.among(settings), SkillOptions.among(settings).min_accuracy
        max_gap = JobOptions.among(settings).max_gap
        self.inputs = load_inputs([model], data, labels, settings, deep=False)
        usual = [MODEL, *[RECURRENT] * bool(self.inputs.models[0].graph.recurrent)]
        self.operators = (
            self._kept_operators(self.earlier)
            if self.earlier
            else operators_named(self.choice.operators or usual)
        )
        self.training = self._training(settings)
        if (
            self.training
            and "length" not in settings
            and (length := _common_length(self.inputs, self.training))
        ):
            settings = settings | {"length": length}
            self.inputs = load_inputs([model], data, labels, settings, deep=False)
            self.training = self._training(settings)
        self.brood = MutantSet(self.inputs, settings, self.operators, self.training)
        if self.earlier:
            check_training(self.brood, self.earlier)
        retraining = self.brood.retraining
        if retraining.kill_test == "wilcoxon" and retraining.repeats < significance.LEAST_WILCOXON_RUNS:
            raise InputError(
                f"--kill_test=wilcoxon needs --repeats={significance.LEAST_WILCOXON_RUNS} or more"
            )
        reduce = self.choice.reduce
        self.reduction = REDUCTIONS[reduce](self.brood, settings, self.training) if reduce else None
        self.trial, self.notes = Trial(self.brood, max_gap, terminal), dict[str, str]()

    def _training(self, settings: dict[str, Any]) -> Training | None:
        """A probe does without, unless some is named."""
        retraining = bool(retrains(self.operators))
        if not retraining and self.choice.reduce != PROBE:
            return None
        try:
            return training_data(self.inputs, settings)
        except InputError:
            if retraining or any(name.startswith("profile") for name in settings):
                raise
            return None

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
            reasons = "; ".join(report.grouped(self.notes))
            among = " among those that --layers and --exclude_layers leave" * bool(
                {"layers", "exclude_layers"} & set(self._given)
            )
            raise InputError(f"no mutant can be made of {self.inputs.names[0]}'s layers{among}. {reasons}")

    def class_names(self) -> Sequence[str]:
        """The data's, or else those of the run that is reused."""
        earlier = self.earlier.summary["classes"] if self.earlier else ()
        return self.inputs.data.classes or [own["name"] for own in earlier]

    def chosen(self, table: Part, kills: Kills, matrix: Matrix) -> dict[str, Any]:
        """Adds the columns that say which mutants count, and gives the summary's entry on the reduction."""
        least = self.choice.relative_accuracy * kills.right.mean(axis=1)[kills.original]
        passed = (table["error_rate"] <= self.choice.max_error) & (table["accuracy"] >= least - 1e-12)
        weights, entry = passed.astype(float), {}
        if self.earlier:  # unfiltered, so that every test set meets the same mutants
            passed = np.ones_like(passed)
            weights = self.earlier.mutants["weight"][self.earlier.mutants["kept"]]
        elif self.reduction and passed.any():
            numbers, weights = np.flatnonzero(passed), np.zeros(len(passed))
            selection = self.reduction.select(self.trial, numbers)
            weights[numbers[selection.kept]] = selection.weights if self.reduction.weighted else 1
            table["group"] = np.full(len(passed), -1)
            table["group"][numbers] = selection.groups
            entry["reduction"] = self.reduction.appraised(
                selection, kills.of(numbers), take_rows(matrix, numbers)
            )
        table |= {"passed": passed, "kept": weights > 0, "weight": weights}
        return entry

    def unused(self) -> list[str]:
        """The settings that were given, and have no effect."""
        groups = (ChoiceOptions, JobOptions, RetrainOptions, KernelOptions)
        idle = {name for group in groups for name in group.names()} - {*self.in_force(), "reuse"}
        idle |= set() if self.training else {"profile", *ProfileOptions.names()}
        return [name for name in self._given if name in idle]

    def in_force(self) -> dict[str, Any]:
        """The job's own settings, less those that have no effect."""
        own = self.brood.target.options.given() | SkillOptions(self.least).given()
        own |= {} if self.inputs.subjects[0].meaning.discrete else {"max_gap": self.trial.scorer.max_gap}
        own |= self.brood.retraining.given() if self.brood.retrainer else {}
        if self.earlier:
            return own | ({"reuse": str(self.earlier.path.absolute())} if self.earlier.path else {})
        unused = {"probe_rows", *["keep"] * (not self.reduction)}
        own |= {name: value for name, value in self.choice.given().items() if name not in unused}
        return own | {"operators": self.operators} | (self.reduction.settings if self.reduction else {})
