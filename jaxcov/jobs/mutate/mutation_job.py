"""One run of `mutate`: its inputs and settings, loaded and checked, and which mutants count."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxcov.backends.execution import ExecutionOptions
from jaxcov.core.buffers import take_rows
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike
from jaxcov.core.terminal import Terminal
from jaxcov.data.loading import Data
from jaxcov.data.readers.streams import collect
from jaxcov.importers.loading import Spec
from jaxcov.jobs.mutate import report
from jaxcov.jobs.mutate.evaluation import Evaluation
from jaxcov.jobs.mutate.mutant_set import Mutant, MutantSet, list_retraining, open_training_data
from jaxcov.jobs.mutate.reducing import REDUCTIONS
from jaxcov.jobs.mutate.settings import (
    METHOD,
    PROBE,
    USUAL_MUTANTS,
    USUAL_RETRAINED,
    ChoiceOptions,
    JobOptions,
    inherit_settings,
)
from jaxcov.methods.deepkernel import KernelOptions
from jaxcov.mutation import significance
from jaxcov.mutation.kills import ErrorCounts, Kills
from jaxcov.mutation.operators.catalogue import MODEL, RECURRENT, expand_operators
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.retraining import RetrainOptions
from jaxcov.mutation.running import choose_batch_size
from jaxcov.planning.accuracy import SkillOptions
from jaxcov.planning.inputs import Inputs, load_inputs
from jaxcov.planning.profiling import ProfileOptions, Training
from jaxcov.store import folder
from jaxcov.store.folder import Part, Run, load_run


def load_mutation_run(run: Run | PathLike) -> Run:
    run = run if isinstance(run, Run) else load_run(run)
    if run.summary["method"] != METHOD:
        raise InputError(
            f"{run.path or 'this'} is a run of {run.summary['method']}, which makes no mutants of a model"
        )
    run.check_ended()
    return run


def check_training(mutant_set: MutantSet, earlier: Run) -> None:
    if mutant_set.training and mutant_set.training.data.sha256() != earlier.summary["training_sha256"]:
        raise InputError(f"the training data in {mutant_set.training.data.source} is not what the run used")


def _find_common_length(inputs: Inputs, training: Training) -> int | None:
    """Returns the length to pad both sets to, if they differ.

    Each set of sequences is padded to its own longest, and one set of kernels must read both.
    """
    (ours, *step), (theirs, *their_step) = inputs.data.shape, training.data.shape
    padded = inputs.inferred.domain.padding is not None and step == their_step
    return max(ours, theirs) if padded and ours != theirs else None


class MutationJob:
    """Loads and checks the inputs and settings when it is made."""

    def __init__(
        self, model: Spec, data: Data, labels: Any, settings: dict[str, Any], terminal: Terminal
    ) -> None:
        self.earlier = load_mutation_run(settings["reuse"]) if "reuse" in settings else None
        self._given = list(settings)
        settings = inherit_settings(self.earlier, settings) if self.earlier else settings
        self.choice, self.least = ChoiceOptions.among(settings), SkillOptions.among(settings).min_accuracy
        max_gap, data = JobOptions.among(settings).max_gap, collect(data)
        if "profile" in settings:
            settings = settings | {"profile": collect(settings["profile"])}
        self.inputs = load_inputs([model], data, labels, settings, deep=False, white_box_job="mutate")
        usual = [MODEL, RECURRENT] if self.inputs.models[0].graph.recurrent else [MODEL]
        self.operators = (
            self._list_kept_operators(self.earlier)
            if self.earlier
            else expand_operators(self.choice.operators or usual)
        )
        self.training = self._open_training(settings)
        if (
            self.training
            and "length" not in settings
            and (length := _find_common_length(self.inputs, self.training))
        ):
            settings = settings | {"length": length}
            self.inputs = load_inputs([model], data, labels, settings, deep=False)
            self.training = self._open_training(settings)
        self.mutant_set = MutantSet(self.inputs, settings, self.operators, self.training)
        if self.earlier:
            check_training(self.mutant_set, self.earlier)
        retraining = self.mutant_set.retraining
        if retraining.kill_test == "wilcoxon" and retraining.repeats < significance.LEAST_WILCOXON_RUNS:
            raise InputError(
                f"--kill_test=wilcoxon needs --repeats={significance.LEAST_WILCOXON_RUNS} or more"
            )
        reduce = self.choice.reduce
        self.reduction = REDUCTIONS[reduce](self.mutant_set, settings, self.training) if reduce else None
        # Where mutants are retrained, --batch_size is the training's. It changes no kill of a given model.
        execution = ExecutionOptions.among(
            settings | ({"batch_size": None} if self.mutant_set.retrainer else {})
        )
        self.execution = execution.resolve(
            choose_batch_size(self.mutant_set.target.subject, len(self.inputs.data))
        )
        self.evaluation, self.notes = (
            Evaluation(self.mutant_set, self.execution, max_gap, terminal),
            dict[str, str](),
        )

    def _open_training(self, settings: dict[str, Any]) -> Training | None:
        """Returns the training data, if it is needed. A probe does without, unless some is named."""
        retraining = bool(list_retraining(self.operators))
        if not retraining and self.choice.reduce != PROBE:
            return None
        try:
            return open_training_data(self.inputs, settings)
        except InputError:
            if retraining or any(name.startswith("profile") for name in settings):
                raise
            return None

    def _list_kept_operators(self, earlier: Run) -> list[str]:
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
        return expand_operators(earlier.mutants["operator"][earlier.mutants["kept"]].tolist())

    def make_mutants(self) -> Iterator[tuple[Mutant, Change]]:
        if self.earlier:
            table = self.earlier.mutants
            yield from (self.mutant_set.remake(table, row) for row in np.flatnonzero(table["kept"]).tolist())
            return
        for operator in self.operators:
            usual = USUAL_RETRAINED if list_retraining([operator]) else USUAL_MUTANTS
            yield from self.mutant_set.draw(operator, self.choice.mutants or usual, self.notes)
        if not self.evaluation.mutants:
            reasons = "; ".join(report.group_notes(self.notes))
            narrowed = {"layers", "exclude_layers"} & set(self._given)
            among = " among those that --layers and --exclude_layers leave" if narrowed else ""
            raise InputError(f"no mutant can be made of {self.inputs.names[0]}'s layers{among}. {reasons}")

    def get_class_names(self) -> Sequence[str]:
        """Returns the data's class names, or else those of the run that is reused."""
        earlier = self.earlier.summary["classes"] if self.earlier else ()
        return self.inputs.data.classes or [own["name"] for own in earlier]

    def choose(self, table: Part, kills: Kills, errors: ErrorCounts) -> dict[str, Any]:
        """Adds the columns that say which mutants count, and gives the summary's entry on the reduction."""
        least = self.choice.relative_accuracy * kills.right.mean(axis=1)[kills.original]
        passed = (table["error_rate"] <= self.choice.max_error) & (table["accuracy"] >= least - 1e-12)
        weights, entry = passed.astype(float), {}
        if self.earlier:  # unfiltered, so that every test set meets the same mutants
            passed = np.ones_like(passed)
            weights = self.earlier.mutants["weight"][self.earlier.mutants["kept"]]
        elif self.reduction and passed.any():
            numbers, weights = np.flatnonzero(passed), np.zeros(len(passed))
            selection = self.reduction.select(self.evaluation, numbers)
            weights[numbers[selection.kept]] = selection.weights if self.reduction.weighted else 1
            table["group"] = np.full(len(passed), -1)
            table["group"][numbers] = selection.groups
            entry["reduction"] = self.reduction.appraise(
                selection, kills.take(numbers), take_rows(errors, numbers)
            )
        table |= {"passed": passed, "kept": weights > 0, "weight": weights}
        return entry

    def list_unused(self) -> list[str]:
        """Returns the settings that were given, and have no effect."""
        groups = (ChoiceOptions, JobOptions, RetrainOptions, KernelOptions)
        idle = {name for group in groups for name in group.names()} - {*self.get_settings(), "reuse"}
        idle |= set() if self.training else {"profile", *ProfileOptions.names()}
        return [name for name in self._given if name in idle]

    def get_settings(self) -> dict[str, Any]:
        """Returns the job's own settings, less those that have no effect."""
        own = (
            self.mutant_set.target.options.given()
            | SkillOptions(self.least).given()
            | self.execution._asdict()
        )
        own |= {} if self.inputs.subjects[0].meaning.discrete else {"max_gap": self.evaluation.scorer.max_gap}
        own |= self.mutant_set.retraining.given() if self.mutant_set.retrainer else {}
        if self.earlier:
            return own | ({"reuse": str(self.earlier.path.absolute())} if self.earlier.path else {})
        unused = {"probe_rows"} if self.reduction else {"probe_rows", "keep"}
        own |= {name: value for name, value in self.choice.given().items() if name not in unused}
        return own | {"operators": self.operators} | (self.reduction.settings if self.reduction else {})
