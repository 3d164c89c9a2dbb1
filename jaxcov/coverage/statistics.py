"""What criteria learn from training beyond each neuron's range. All share one pass, and some add another."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Int

from jaxcov.coverage.reading import FINITE, LOGITS, Activations, Need, Tap

Arrays = dict[str, np.ndarray]
Right = Bool[np.ndarray, " b"]  # the rows that are not known to be misclassified


class Tally(Protocol):
    """Takes in what its tap gives for each batch. Statistics whose tallies have one name share it."""

    name: str
    tap: Any

    def add(self, rows: Any, right: Right) -> None: ...


class Statistic(Protocol):
    @property
    def name(self) -> str: ...

    def tally(self) -> Tally: ...

    def result(self, tally: Any, passes: "Passes") -> Arrays: ...


class Passes:
    """Runs the model over the training data, through `read`."""

    def __init__(
        self,
        read: Callable[[list[Need]], Iterable[Activations]],
        labels: Int[np.ndarray, " rows"] | None,
        statistics: Sequence[Statistic],
    ) -> None:
        self._read, self._labels, self._statistics = read, labels, {each.name: each for each in statistics}
        self._tallies = {(tally := each.tally()).name: tally for each in statistics}

    def _judged(self, needs: list[Need]) -> Iterator[tuple[Activations, Right]]:
        done, labels = 0, self._labels
        for each in self._read([*needs, *[LOGITS] * (labels is not None)]):
            start, done = done, done + len(each[FINITE])
            yield each, each[FINITE] if labels is None else each[LOGITS].argmax(axis=1) == labels[start:done]

    def first_pass(self, needs: Iterable[Need]) -> Iterator[Activations]:
        for each, right in self._judged([*needs, *(tally.tap for tally in self._tallies.values())]):
            yield each
            for tally in self._tallies.values():
                tally.add(each[tally.tap.name], right)

    def again(self, tap: Tap) -> Iterator[tuple[Any, Right]]:
        return ((each[tap.name], right) for each, right in self._judged([tap]))

    def results(self) -> dict[str, Arrays]:
        every = self._statistics.items()
        return {name: each.result(self._tallies[each.tally().name], self) for name, each in every}
