"""Lanes on their way through a search's step, in batches that are taken back in the order sent."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from jaxcov.backends import mesh
from jaxcov.backends.bursts import Burst
from jaxcov.backends.compiling import on_device
from jaxcov.core.buffers import join_rows, pad_rows, take_rows
from jaxcov.search.gradient.step import STEPPER, Assignment, Progress, Search
from jaxcov.search.gradient.update_rules import RUNNING

_LEAST_FLYING = 2


class Lanes(NamedTuple):
    row: Int[np.ndarray, " b"]  # of the seed in the data set
    task: Any
    progress: Any

    @classmethod
    def begun(
        cls,
        row: Int[np.ndarray, " b"],
        seeds: Float[np.ndarray, "b values"],
        goals: Any,
        keys: UInt32[np.ndarray, "b 2"],
        expected: Any,
        memories: tuple[Any, Any],
    ) -> "Lanes":
        """`memories` are the objective's and the mover's."""
        zeros = np.zeros(len(row), np.int32)
        task: Any = seeds, goals, keys
        progress: Any = np.zeros_like(seeds), expected, zeros, zeros.copy(), zeros + RUNNING, *memories
        return cls(row, Assignment(*task), Progress(*progress))


class Pool:
    """`waiting` and `flying` are all its state. A batch under way is kept as it was sent."""

    def __init__(self, search: Search, nothing: Lanes, width: int, steps: int) -> None:
        """The subjects of `search` are lowered for `width` lanes, which take about `steps` steps."""
        self.nothing, self.width = nothing, width
        self.waiting, self.flying = nothing, list[Lanes]()
        self.burst = Burst(STEPPER, on_device(search.replace(domain=search.domain.centred())), steps, width)

    def compile(self) -> None:
        self.burst.compile(*pad_rows(self.nothing[1:], self.width))

    def advance(self, batches: Sequence[Lanes]) -> list[Lanes]:
        after = self.burst([pad_rows((lanes.task, lanes.progress), self.width) for lanes in batches])
        return [
            lanes._replace(progress=take_rows(progress, slice(len(lanes.row))))
            for lanes, progress in zip(batches, after, strict=True)
        ]

    def launch(self, queue: mesh.Queue[Lanes, Lanes]) -> None:
        """Takes a new queue for `advance`, and sends again what was under way."""
        self.burst.halt.clear()
        for batch in self.flying:
            queue.send(batch)
        self._queue, self.flying = queue, queue.items

    def send(self, most: int, admit: Callable[[int], Sequence[Lanes]]) -> None:
        """Until `most` batches are under way. `admit` gives up to so many new lanes."""
        while len(self.flying) < most:
            if (room := self.width - len(self.waiting.row)) > 0 and (new := admit(room)):
                self.waiting = join_rows([self.waiting, *new])
            # A batch with empty lanes costs as much as a full one, so it waits while there is work.
            if len(self.waiting.row) < (self.width if len(self.flying) >= _LEAST_FLYING else 1):
                return
            batch, self.waiting = (
                take_rows(self.waiting, part) for part in np.s_[: self.width, self.width :]
            )
            self._queue.send(batch)

    def receive(self, stopping: bool) -> Lanes:
        """Returns the first batch under way. Once `stopping`, no batch begins a further step."""
        if stopping:
            self.burst.halt.set()
        sent = self.flying[0]
        return self._queue.take(abandon=stopping) or sent

    def keep(self, lanes: Lanes, rows: Bool[np.ndarray, " b"]) -> None:
        self.waiting = join_rows([self.waiting, take_rows(lanes, rows)])
