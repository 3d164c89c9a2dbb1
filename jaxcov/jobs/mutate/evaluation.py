"""Evaluates the mutants on a test set."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.backends.execution import Execution
from jaxcov.core.errors import InputError
from jaxcov.core.terminal import Terminal
from jaxcov.data.dataset import Dataset
from jaxcov.jobs.mutate.mutant_set import Mutant, MutantSet
from jaxcov.mutation.kills import Kills
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.running import MutantRunner
from jaxcov.mutation.scoring import KillMatrix, Scorer
from jaxcov.mutation.structures import Placement
from jaxcov.planning.accuracy import Scores, clean_scores, least_accuracy, require_skill
from jaxcov.store.checkpoint import Checkpoint

_KEPT_BYTES = 2**26  # of the changes that are kept until they are scored; the others are made again


class Evaluation:
    """Trains and scores mutants. Call its methods in the order in which they stand."""

    def __init__(
        self, mutant_set: MutantSet, execution: Execution, max_gap: float | None, terminal: Terminal
    ) -> None:
        self.mutant_set, self.terminal, self._max_gap = mutant_set, terminal, max_gap
        self.runner = MutantRunner(mutant_set.target.subject, mutant_set.target.domain, execution)
        self.mutants: list[Mutant] = []
        self.placements: list[Placement] = []
        self.control: Change | None = None
        self._kept: dict[int, Change] = {}
        self._trained: dict[int, Change] = {}  # the first run of each retrained mutant
        # Rows that each training gets right: the control's, and then each retrained mutant's.
        self.runs_right: Int[np.ndarray, "1+retrained runs"] = np.zeros(
            (0, mutant_set.retraining.repeats), int
        )

    def make_scorer(self, data: Dataset, labels: Int[np.ndarray, "rows ..."] | None = None) -> Scorer:
        return Scorer(self.runner, data, labels, self._max_gap)

    def run_original(self, least: float | None) -> Scores | None:
        inputs, data = self.mutant_set.inputs, self.mutant_set.inputs.data
        (subject,) = inputs.subjects
        labelled = data.y is not None and subject.meaning.discrete
        self.scorer = self.make_scorer(
            data, subject.meaning.targets(data, subject.graph.outputs) if labelled else None
        )
        self._max_gap = self.scorer.max_gap
        self._right: list[Bool[np.ndarray, " rows"]] = [self.scorer.flag_right()]
        scores = Scores("accuracy", [float(self._right[0].mean())], len(data)) if labelled else None
        if data.y is not None and not labelled:
            scores = clean_scores(inputs, np.arange(len(data)), self.scorer.scores[:, None])
        require_skill(inputs, scores, least)
        if not self._right[0].any():
            raise InputError(
                f"{inputs.names[0]} gets no row right, or gives NaNs, so no row can kill a mutant"
            )
        return scores

    def add(self, made: Iterable[tuple[Mutant, Change]]) -> None:
        room = _KEPT_BYTES
        for mutant, change in made:
            room -= sum(weight.nbytes for own in change.weights.values() for weight in own.values())
            if room >= 0 and not mutant.recipe.retrained:
                self._kept[len(self.mutants)] = change
            self.mutants.append(mutant)
            self.placements.append(self.runner.model.place(change))
        self._matrix = KillMatrix.empty(len(self.mutants), len(self.scorer.data))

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

    def _keep_first_run(self, place: int, first: Change) -> None:
        """Takes the first run of the control, or of the retrained mutant at that place after it."""
        if place == 0:
            self.control, self._right = first, [self._right[0], self.scorer.flag_right(first)]
        else:
            number = self.retrained[place - 1]
            self._trained[number], self.placements[number] = first, self.runner.model.place(first)

    def train(self, least: float | None, pause: Callable[[], None], asked: Callable[[], bool]) -> None:
        """Trains the mutants that need it, and scores each run.

        It calls `pause` where `snapshot` is whole. That must raise once it is `asked` to stop.
        """
        if not (numbers := self.retrained):
            return
        every = [None, *(self.mutants[n] for n in numbers)]
        repeats = self.runs_right.shape[1]
        done = len(self.runs_right)
        with (
            self.terminal.progress("trainings", repeats * len(every)) as show,
            contextlib.closing(self.mutant_set.train(every[done:], repeats, asked)) as trained,
        ):
            for place in range(done, len(every)):
                runs, counts = list[Change](), list[int]()
                for change in itertools.islice(trained, repeats):
                    pause()
                    runs, counts = runs or [change], [*counts, int(self.scorer.flag_right(change).sum())]
                    if place == 0:
                        self._check_control(counts[0] / len(self.scorer.data), least)
                    show(place * repeats + len(counts), "")
                self._keep_first_run(place, runs[0])
                self.runs_right = np.vstack([self.runs_right, counts])

    def snapshot(self) -> tuple[dict[str, list[Any]], dict[str, Any]]:
        """Returns what a checkpoint holds, in the form that every release has written."""
        firsts = filter(None, [self.control, *self._trained.values()])
        trees = {f"trained{place}": [first.weights] for place, first in enumerate(firsts)}
        return trees | {"scores": [(self._matrix, self.runs_right)]}, {}

    def restore(self, saved: Checkpoint) -> None:
        ((self._matrix, self.runs_right),) = saved.take("scores", (self._matrix, self.runs_right))
        graphs = [None, *(self.mutants[number].graph for number in self.retrained)]
        for place, graph in enumerate(graphs[: len(self.runs_right)]):
            (weights,) = saved.take(f"trained{place}", self.runner.model.get_params(graph))
            self._keep_first_run(place, Change("", weights, graph))

    def make_change(self, number: int) -> Change:
        return (
            self._trained.get(number)
            or self._kept.get(number)
            or self.mutant_set.make_change(self.mutants[number].recipe)
        )

    def score(self, pause: Callable[[], None]) -> tuple[Kills, Float[np.ndarray, " mutants"]]:
        """Returns the kills, and each mutant's accuracy on all rows."""
        right, scorer = np.array(self._right), self.scorer
        with self.terminal.progress("mutants", len(self.mutants)) as show:

            def report() -> None:
                show(int(self._matrix.done.sum()), "")
                pause()

            wrong = scorer.find_wrong(self.placements, self.make_change, self._matrix, report)
        original = np.array([mutant.recipe.retrained for mutant in self.mutants], np.int8)
        accuracy = 1 - np.bitwise_count(wrong).sum(axis=1) / len(scorer.data)
        return Kills(
            wrong & np.packbits(right, axis=1)[original], right, original, scorer.labels, scorer.classes
        ), accuracy

    def measure_drops(self, probe: Scorer, numbers: Sequence[int]) -> Float[np.ndarray, "mutants rows"]:
        """Returns how far each mutant lowers the margins of its original."""
        placements, originals = [self.placements[number] for number in numbers], [probe.own_margins]
        if control := self.control:
            originals += list(probe.measure_margins([self.runner.model.place(control)], lambda _: control))
        before = np.array(originals)[[int(self.mutants[number].recipe.retrained) for number in numbers]]
        with np.errstate(invalid="ignore"):
            return before - probe.measure_margins(placements, lambda index: self.make_change(numbers[index]))
