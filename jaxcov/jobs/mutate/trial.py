"""Puts a brood's mutants to a test set."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.core.terminal import Terminal
from jaxcov.data.dataset import Dataset
from jaxcov.jobs.mutate.mutant_set import Mutant, MutantSet
from jaxcov.mutation.kills import Kills
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.routes import Route
from jaxcov.mutation.running import Runner
from jaxcov.mutation.scoring import Scorer
from jaxcov.planning.accuracy import Scores, clean_scores, least_accuracy, require_skill
from jaxcov.store.checkpoint import Checkpoint


class Trial:
    """The steps come in the order of the methods."""

    def __init__(self, brood: MutantSet, max_gap: float | None, terminal: Terminal) -> None:
        self.brood, self.terminal, self._max_gap = brood, terminal, max_gap
        self.runner = Runner(brood.target.subject, brood.target.domain, len(brood.inputs.data))
        self.mutants: list[Mutant] = []
        self.routes: list[Route] = []
        self.control: Change | None = None
        self._trained: dict[int, Change] = {}  # the first run of each retrained mutant
        # Rows that each training gets right: the control's, and then each retrained mutant's.
        self.runs_right: Int[np.ndarray, "1+retrained runs"] = np.zeros((0, brood.retraining.repeats), int)

    def scorer_for(self, data: Dataset, labels: Int[np.ndarray, " rows"] | None = None) -> Scorer:
        return Scorer(self.runner, data, labels, self._max_gap)

    def run_original(self, least: float | None) -> Scores | None:
        inputs, data = self.brood.inputs, self.brood.inputs.data
        (subject,) = inputs.subjects
        labelled = data.y is not None and subject.meaning.discrete
        self.scorer = self.scorer_for(
            data, subject.meaning.targets(data, subject.graph.outputs) if labelled else None
        )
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
        self._marks = self.scorer.blank(len(self.mutants))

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

    def _trained_as(self, place: int, first: Change) -> None:
        """Takes the first run of the control, or of the retrained mutant at that place after it."""
        if place == 0:
            self.control, self._right = first, [self._right[0], self.scorer.right(first)]
        else:
            number = self.retrained[place - 1]
            self._trained[number], self.routes[number] = first, self.runner.router.route(first)

    def train(self, least: float | None, pause: Callable[[], None], asked: Callable[[], bool]) -> None:
        """It calls `pause` where `state` is whole. That must raise once it is `asked` to stop."""
        if not (numbers := self.retrained):
            return
        every = [None, *(self.mutants[n] for n in numbers)]
        repeats = self.runs_right.shape[1]
        done = len(self.runs_right)
        with (
            self.terminal.progress("trainings", repeats * len(every)) as show,
            contextlib.closing(self.brood.trained(every[done:], repeats, asked)) as trained,
        ):
            for place in range(done, len(every)):
                runs, counts = list[Change](), list[int]()
                for change in itertools.islice(trained, repeats):
                    pause()
                    runs, counts = runs or [change], [*counts, int(self.scorer.right(change).sum())]
                    if place == 0:
                        self._check_control(counts[0] / len(self.scorer.data), least)
                    show(place * repeats + len(counts), "")
                self._trained_as(place, runs[0])
                self.runs_right = np.vstack([self.runs_right, counts])

    def state(self) -> tuple[dict[str, list[Any]], dict[str, Any]]:
        """For a checkpoint."""
        firsts = filter(None, [self.control, *self._trained.values()])
        trees = {f"trained{place}": [first.weights] for place, first in enumerate(firsts)}
        return trees | {"scores": [(self._marks, self.runs_right)]}, {}

    def restore(self, saved: Checkpoint) -> None:
        ((self._marks, self.runs_right),) = saved.take("scores", (self._marks, self.runs_right))
        graphs = [None, *(self.mutants[number].graph for number in self.retrained)]
        for place, graph in enumerate(graphs[: len(self.runs_right)]):
            (weights,) = saved.take(f"trained{place}", self.runner.router.params(graph))
            self._trained_as(place, Change("", weights, graph))

    def change(self, number: int) -> Change:
        return self._trained.get(number) or self.brood.mutator(self.mutants[number].recipe)

    def score(self, pause: Callable[[], None]) -> tuple[Kills, Float[np.ndarray, " mutants"]]:
        """With each mutant's accuracy on all rows."""
        right, scorer = np.array(self._right), self.scorer
        with self.terminal.progress("mutants", len(self.mutants)) as show:

            def noted() -> None:
                show(int(self._marks.done.sum()), "")
                pause()

            wrong = scorer.wrong(self.routes, self.change, self._marks, noted)
        original = np.array([mutant.recipe.retrained for mutant in self.mutants], np.int8)
        accuracy = 1 - np.bitwise_count(wrong).sum(axis=1) / len(scorer.data)
        return Kills(
            wrong & np.packbits(right, axis=1)[original], right, original, scorer.labels, scorer.classes
        ), accuracy

    def drops(self, probe: Scorer, numbers: Sequence[int]) -> Float[np.ndarray, "mutants rows"]:
        """How far each lowers the margins of its original."""
        routes, originals = [self.routes[number] for number in numbers], [probe.own_margins]
        if control := self.control:
            originals += list(probe.margins([self.runner.router.route(control)], lambda _: control))
        before = np.array(originals)[[int(self.mutants[number].recipe.retrained) for number in numbers]]
        with np.errstate(invalid="ignore"):
            return before - probe.margins(routes, lambda index: self.change(numbers[index]))
