"""The mutants of one model: made from their recipes, and trained where their operator asks for that."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcov.binding.layers import LayerOptions
from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import class_labels
from jaxcov.graph.graph import Graph
from jaxcov.graph.model import Model
from jaxcov.graph.saving import can_be_saved
from jaxcov.mutation.operators.catalogue import SOURCE, MutantFactory, MutantId, find_operator
from jaxcov.mutation.operators.change import Change, MutationTarget, NoSiteError, OperatorOptions
from jaxcov.mutation.retraining import Retrainer, RetrainOptions, TrainingRun
from jaxcov.mutation.scoring import ORIGINAL
from jaxcov.planning import profiling
from jaxcov.planning.inputs import Inputs
from jaxcov.store.folder import Part

CONTROL = "control"  # names the unmutated model, retrained as its mutants are


class Mutant(NamedTuple):
    recipe: MutantId
    what: str
    checksum: int
    graph: Graph | None


def list_retraining(operators: Sequence[str]) -> list[str]:
    return [name for name in operators if find_operator(name).level == SOURCE]


def open_training_data(
    inputs: Inputs, settings: dict[str, Any], *, reorder: bool = False
) -> profiling.Training | None:
    """Returns what `--profile` names, or else the train split of the data."""
    if settings.get("profile") is None and not profiling.has_training(inputs.data, settings):
        return None
    source = profiling.open_profile(
        settings.get("profile"), inputs, {}, settings, wanted=True, reorder=reorder
    )
    if not isinstance(source, profiling.Training):
        raise InputError("mutate needs the training data itself as --profile, not a saved profile")
    return source


def check_stored_alike(training: Dataset, data: Dataset) -> None:
    """Refuses training data that the kernels for the test data could not read."""
    ours, theirs = (f"{each.x.dtype} {each.shape}" for each in (data, training))
    if ours != theirs:
        raise InputError(f"--profile must be stored as --data is: {ours}, not {theirs}")


class MutantSet:
    def __init__(
        self,
        inputs: Inputs,
        settings: dict[str, Any],
        operators: Sequence[str],
        training: profiling.Training | None,
    ) -> None:
        (self.model,), (subject,) = inputs.models, inputs.subjects
        if subject.decoder or subject.meaning.structured:
            raise InputError(f"mutate scores classifiers and regressions, but the task is {inputs.task}")
        subject = subject.replace(params=jax.tree.map(lambda w: np.asarray(w, np.float32), subject.params))
        self.inputs, self.retraining, labels = inputs, RetrainOptions.among(settings), None
        self.training = (
            self._check_training(training, name)
            if (name := next(iter(list_retraining(operators)), None))
            else None
        )
        if self.training:
            labels = class_labels(self.training.data, subject.classes)
        layers, domain = LayerOptions.among(settings), inputs.inferred.domain
        self.target = MutationTarget(subject, domain, OperatorOptions.among(settings), layers.keep, labels)
        self.make_change = MutantFactory(self.target)
        self.retrainer = self.training and Retrainer(
            self.target, self.training.data, self.retraining, any_length=self.model.any_length
        )

    def _check_training(self, source: profiling.Training | None, operator: str) -> profiling.Training:
        cause = f"the operator {operator} retrains"
        if not self.inputs.subjects[0].meaning.single_class:
            raise InputError(
                f"{cause}, which is for classifiers, not {self.inputs.task}; choose other --operators"
            )
        if not can_be_saved(self.model):
            raise InputError(f"{cause}, but {self.model.name} has code that jaxcov can run and not train")
        if not source:
            raise InputError(
                f"{cause}, so it needs --profile: the model's training data; or choose other --operators"
            )
        if source.data.y is None or self.inputs.data.y is None:
            raise InputError(f"{cause}, so it needs labels, for --data and for --profile")
        check_stored_alike(source.data, self.inputs.data)
        return source

    def draw(self, operator: str, count: int, notes: dict[str, str]) -> Iterator[tuple[Mutant, Change]]:
        """Yields new mutants of the operator. If there are fewer than `count`, `notes` gets the reason."""
        made = 0
        try:
            for recipe, change, checksum in itertools.islice(self.make_change.distinct(operator), count):
                made += 1
                yield Mutant(recipe, change.what, checksum, change.graph), change
        except NoSiteError as missing:
            notes[operator] = f"no legal site: the model has {missing}"
        if made < count:
            notes.setdefault(
                operator,
                "fewer than asked, since there are no more that differ"
                if made
                else "every draw left the model as it is",
            )

    def remake(self, table: Part, row: int) -> tuple[Mutant, Change]:
        """Makes a mutant of an earlier run again."""
        recipe = MutantId(str(table["operator"][row]), int(table["key"][row]))
        try:
            change = self.make_change(recipe)
        except NoSiteError:
            change = ORIGINAL
        if (checksum := change.checksum()) != table["checksum"][row]:
            raise InputError(
                f"{recipe.name} is not the mutant that the run made: "
                "the model, its input's shape or its training data differ"
            )
        return Mutant(recipe, change.what, checksum, change.graph), change

    def train(
        self, mutants: Sequence[Mutant | None], repeats: int, asked: Callable[[], bool] = bool
    ) -> Generator[Change, None, None]:
        """Yields each mutant's trained runs in turn. None stands for the control."""
        assert self.retrainer

        def recipe(mutant: Mutant | None) -> tuple[Graph | None, Callable[[], Change]]:
            return (
                (mutant.graph, functools.partial(self.make_change, mutant.recipe))
                if mutant
                else (None, lambda: ORIGINAL)
            )

        return self.retrainer(
            [TrainingRun(*recipe(mutant), run) for mutant in mutants for run in range(repeats)], asked
        )

    def as_model(self, table: Part, name: str) -> Model:
        names = table["name"].tolist()
        if name == CONTROL and self.retrainer:
            (change,) = self.train([None], 1)
        elif name in names:
            mutant, change = self.remake(table, names.index(name))
            (change,) = self.train([mutant], 1) if mutant.recipe.retrained else [change]
        else:
            raise InputError(
                f"the run has no mutant {name!r}; its names, such as {names[0]}, are in mutants.csv"
            )
        graph, params = change.graph or self.model.graph, change.onto(self.target.subject.params)
        own = {layer: params[layer] for layer in graph.weights}
        return dataclasses.replace(
            self.model, graph=graph, params=own, name=f"{self.model.name} {name}", task=self.inputs.task
        )
