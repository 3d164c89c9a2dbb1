"""Puts a brood's mutants to a test set."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import class_labels
from jaxcov.data.tasks import CLASSES
from jaxcov.errors import InputError
from jaxcov.mutants.change import Change
from jaxcov.mutants.kills import Kills
from jaxcov.mutants.routes import Route
from jaxcov.mutants.running import Runner
from jaxcov.mutants.scoring import Scorer
from jaxcov.runs.accuracy import Scores, clean_scores, least_accuracy, require_skill
from jaxcov.runs.mutation.brood import Brood, Mutant
from jaxcov.terminal import Terminal


class Trial:
    """The steps come in the order of the methods."""

    def __init__(self, brood: Brood, max_gap: float | None, terminal: Terminal) -> None:
        self.brood, self.terminal, self._max_gap = brood, terminal, max_gap
        self.runner = Runner(brood.target.subject, brood.target.domain, len(brood.inputs.data))
        self.mutants: list[Mutant] = []
        self.routes: list[Route] = []
        self.control: Change | None = None
        self._trained: dict[int, Change] = {}  # the first run of each retrained mutant
        # Rows that each training gets right: the control's, and then each retrained mutant's.
        self.runs_right: Int[np.ndarray, "1+retrained runs"] = np.zeros((0, 0), int)

    def scorer_for(self, data: Dataset, labels: Int[np.ndarray, " rows"] | None = None) -> Scorer:
        return Scorer(self.runner, data, labels, self._max_gap)

    def run_original(self, least: float | None) -> Scores | None:
        inputs, data = self.brood.inputs, self.brood.inputs.data
        labelled = data.y is not None and inputs.task == CLASSES
        self.scorer = self.scorer_for(data, class_labels(data) if labelled else None)
        self._max_gap = self.scorer.max_gap
        self._right: list[Bool[np.ndarray, " rows"]] = [self.scorer.right()]
        scores = Scores("accuracy", [float(self._right[0].mean())], len(data)) if labelled else None
        if data.y is not None and not labelled:
            scores = clean_scores(inputs, np.arange(len(data)), self.scorer.answers.T[:, None])
        require_skill(inputs, scores, least)
        if not self._right[0].any():
            raise InputError(
                f"{inputs.names[0]} gets no row right, or gives NaNs, so no row can kill a mutant"
            )
        return scores

    def add(self, made: Iterable[tuple[Mutant, Change]]) -> None:
        for mutant, change in made:
            self.mutants.append(mutant)
            self.routes.append(self.runner.router.route(change))

    @property
    def retrained(self) -> list[int]:
        return [number for number, mutant in enumerate(self.mutants) if mutant.recipe.retrained]

    def _check_control(self, accuracy: float, least: float | None) -> None:
        if (
            accuracy < (least := least_accuracy(self.scorer.classes, len(self.scorer.data), least))
            or not accuracy
        ):
            raise InputError(
                f"retrained without any mutation, the model gets {accuracy:.1%} of the rows right, below "
                f"{least:.1%}. Give the --epochs and --learning_rate of its own training, or --fine_tune"
            )

    def train(self, least: float | None) -> None:
        if not (numbers := self.retrained):
            return
        repeats, counts = self.brood.retraining.repeats, list[int]()
        with self.terminal.progress("trainings", repeats * (len(numbers) + 1)) as show:
            for index, change in enumerate(
                self.brood.trained([None, *(self.mutants[n] for n in numbers)], repeats)
            ):
                right = self.scorer.right(change)
                counts.append(int(right.sum()))
                if index == 0:
                    self._check_control(right.mean(), least)
                    self.control, self._right = change, [*self._right, right]
                elif index % repeats == 0:
                    number = numbers[index // repeats - 1]
                    self._trained[number], self.routes[number] = change, self.runner.router.route(change)
                show(index + 1, "")
        self.runs_right = np.reshape(counts, (-1, repeats))

    def change(self, number: int) -> Change:
        return self._trained.get(number) or self.brood.mutator(self.mutants[number].recipe)

    def score(self) -> tuple[Kills, Float[np.ndarray, " mutants"]]:
        """With each mutant's accuracy on all rows."""
        right, scorer = np.array(self._right), self.scorer
        with self.terminal.progress("mutants", len(self.mutants)) as show:
            wrong = scorer.wrong(self.routes, self.change, lambda done: show(done, ""))
        original = np.array([mutant.recipe.retrained for mutant in self.mutants], np.int8)
        accuracy = 1 - np.bitwise_count(wrong).sum(axis=1) / len(scorer.data)
        wrong &= np.packbits(right, axis=1)[original]
        return Kills(wrong, right, original, scorer.labels, scorer.classes), accuracy

    def drops(self, probe: Scorer, numbers: Sequence[int]) -> Float[np.ndarray, "mutants rows"]:
        """How far each lowers the margins of its original."""
        routes, originals = [self.routes[number] for number in numbers], [probe.own_margins]
        if control := self.control:
            originals += list(probe.margins([self.runner.router.route(control)], lambda _: control))
        before = np.array(originals)[[int(self.mutants[number].recipe.retrained) for number in numbers]]
        with np.errstate(invalid="ignore"):
            return before - probe.margins(routes, lambda index: self.change(numbers[index]))
