"""The gradient engine: keeps the lanes full, and reports round by round.

Seeds are cut into rounds. A round draws its goals from the coverage of all rounds but the one just before
it, so two rounds are open at a time and lanes need not drain between them. Batches are collected in the
order in which they were sent, and what goes into one never depends on the number of threads. Not even a
lane's position, which can move a product's last bit, is left to the machine.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt32

from jaxcov.coverage.meter import Meter
from jaxcov.data.dataset import Dataset
from jaxcov.devices import lanes as host
from jaxcov.devices import mesh
from jaxcov.devices.bursts import Burst
from jaxcov.devices.compiling import backend, compile_all, on_device
from jaxcov.models.subject import lanes_for
from jaxcov.search.judge import Judge
from jaxcov.search.moves import RUNNING
from jaxcov.search.settlement import COUNTS, ENDINGS, Outcome, Queued, Round, Snapshot, Take, settle
from jaxcov.search.step import STEPPER, Progress, Search, Task

_OPEN_ROUNDS, _SMALL_ROUND = 2, 48
_LEAST_FLYING, _MOST_FLYING = 2, 16  # batches sent to the threads and not yet collected


class _Lanes(NamedTuple):
    row: Int[np.ndarray, " b"]  # of the seed in the data set
    task: Any
    progress: Any


@dataclass
class _OpenRound:
    rows: Int[np.ndarray, " seeds"]  # first those that are resumed
    resumed: Queued
    goals: Any
    keys: UInt32[np.ndarray, "seeds 2"]
    admitted: int = 0
    ended: list[Outcome] = field(default_factory=list)

    def has(self, rows: Int[np.ndarray, " b"]) -> Bool[np.ndarray, " b"]:
        """No row is in two open rounds, and a round's are in rising order."""
        return self.rows[np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)] == rows

    @property
    def fixed(self) -> tuple[Any, ...]:
        """The fields whose structure is the same in every round."""
        return self.rows, self.resumed, self.goals, self.keys, self.admitted

    @property
    def complete(self) -> bool:
        return sum(len(outcome.row) for outcome in self.ended) == len(self.rows)


@dataclass
class _Tally:
    opened: int = 0  # rounds
    done: int = 0  # lanes that have ended,
    spent: int = 0  # and their evaluations
    finished: int = 0  # seeds that are settled,
    settled: int = 0  # and their evaluations


def default_round_size(search: Search, seeds: int) -> int:
    """Enough seeds to keep a few cores busy, and more in a long run. No device has a say in it."""
    if search.every_test:  # its coverage soon fills up, so a goal must not lag far behind it
        return _SMALL_ROUND
    wanted = max(256, 8 * lanes_for(search.subjects, "cpu", seeds), min(seeds // 8, 8192))
    return max(1, min(wanted, 2**26 // math.prod(search.domain.shape)))


def _row_randoms(seed: int, first_row: int, rows: int, count: int) -> np.ndarray:
    """`count` uniform numbers for each row, which depend on the seed and the row's number alone."""
    blocks = -(-count // 4)  # Philox makes four numbers from each value of its counter
    return np.random.Generator(np.random.Philox(key=seed, counter=first_row * blocks)).random(
        (rows, 4 * blocks)
    )


class GradientEngine:
    """Compiles a search when it is made. The first criterion of each model's meter is the one that guides."""

    counts = COUNTS

    def __init__(
        self, search: Search, meters: Sequence[Meter], data: Dataset, seed: int, round_size: int
    ) -> None:
        self.search, self.data, self.seed, self.round_size = search, data, seed, round_size
        self.width = min(lanes_for(search.subjects, backend(), len(data)), round_size)
        if backend() != "cpu":  # whose lanes could take a whole round, and leave the other devices idle
            self.width = min(self.width, -(-round_size // mesh.width()))
        subjects = [on_device(subject.lowered(backend(), self.width)) for subject in search.subjects]
        self.judge = Judge(subjects, search.oracle, meters, search.domain, self.width)
        if (patch := search.constraint.patch) and backend() == "cpu":
            subjects = [subject.restricted(patch, search.domain) for subject in subjects]
        constants = on_device(search.replace(subjects=subjects, domain=search.domain.centred()))
        self.burst = Burst(STEPPER, constants, search.steps + 1, self.width)
        self._given = search.oracle.given(data, subjects[0].graph.outputs)
        self._none = Queued(
            np.zeros(0, int),
            host.rows_of(self._given, slice(0)),
            np.zeros((0, search.domain.size), np.float32),
        )
        self._nothing = self._admit(self._open(0, self._none), 0)
        blank = host.padded(self._nothing, self.width)
        compile_all(
            lambda: self.burst.compile(blank.task, blank.progress), lambda: self.judge.compile(self._given)
        )
        self.exhausted = False
        self._tally, self._waiting, self._flying = _Tally(), self._nothing, list[_Lanes]()
        self._rounds = deque[_OpenRound]()

    def progress(self, evaluations: int | None) -> tuple[str, int | None]:
        """What `run` counts as done, and how many there will be."""
        return "seeds", len(self.data)

    def answers(self, rows: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, "n models ..."]:
        return self.judge(self.data.take(rows), 0, host.rows_of(self._given, rows))[0].answers

    def _open(self, start: int, resumed: Queued) -> _OpenRound:
        rows = np.arange(start, min(start + self.round_size, len(self.data)))
        hits = [meter.guidance() for meter in self.judge.meters]
        own = _row_randoms(
            self.seed, self.data.first_row + start, len(rows), 2 + self.search.objective.draws(len(hits))
        )
        later = np.random.default_rng([self.seed, start]).random((len(resumed.row), own.shape[1]))
        uniform = np.concatenate([later, own])
        goals = self.search.objective.draw(uniform[:, 2:], hits)
        keys = (uniform[:, :2] * 2**32).astype(np.uint32)
        return _OpenRound(np.concatenate([resumed.row, rows]), resumed, goals, keys)

    def _admit(self, source: _OpenRound, most: int) -> _Lanes:
        places = np.arange(source.admitted, min(source.admitted + most, len(source.rows)))
        source.admitted += len(places)
        rows, again = source.rows[places], places < len(source.resumed.row)
        seeds, zeros = self.search.domain.view(self.data.take(rows)), np.zeros(len(rows), np.int32)
        expected, change = host.rows_of(self._given, rows), np.zeros_like(seeds)
        for ours, theirs in zip(*map(jax.tree.leaves, ((expected, change), source.resumed[1:])), strict=True):
            ours[again] = theirs[places[again]]
        memory = (
            self.search.objective.memory(len(rows)),
            self.search.constraint.memory(self.search.domain, len(rows)),
        )
        task: Any = seeds, *host.rows_of((source.goals, source.keys), places)
        progress: Any = change, expected, zeros, zeros + again, zeros + RUNNING, *memory
        return _Lanes(rows, Task(*task), Progress(*progress))

    def _advance(self, batches: Sequence[_Lanes]) -> list[_Lanes]:
        after = self.burst([host.padded((lanes.task, lanes.progress), self.width) for lanes in batches])
        return [
            lanes._replace(progress=host.rows_of(progress, slice(len(lanes.row))))
            for lanes, progress in zip(batches, after, strict=True)
        ]

    def _retire(self, lanes: _Lanes, rows: np.ndarray, rounds: Sequence[_OpenRound]) -> None:
        lanes = lanes._replace(progress=self.search.constraint.salvage(lanes.progress))
        for each in rounds:
            if (own := rows & each.has(lanes.row)).any():
                each.ended.append(Outcome.of(lanes.row[own], host.rows_of(lanes.progress, own), self.search))

    def _refilled(self, waiting: _Lanes, rounds: Sequence[_OpenRound]) -> _Lanes:
        for each in rounds:
            if (room := self.width - len(waiting.row)) > 0 and each.admitted < len(each.rows):
                waiting = host.joined([waiting, self._admit(each, room)])
        return waiting

    def _open_next(self, queued: Queued) -> None:
        start, self._tally.opened = self._tally.opened * self.round_size, self._tally.opened + 1
        if start < len(self.data) or len(queued.row):
            self._rounds.append(self._open(start, queued))

    def snapshot(self) -> Snapshot:
        """Valid while `run` asks whether to stop. A batch under way is kept as it was sent."""
        return {
            "tally": [dataclasses.astuple(self._tally)],
            "lanes": [self._waiting, *self._flying],
            "rounds": [each.fixed for each in self._rounds],
            **{f"ended{index}": each.ended for index, each in enumerate(self._rounds)},
            "coverage": [[meter.states for meter in self.judge.meters]],
        }

    def restore(self, take: Take) -> None:
        self._tally = _Tally(*map(int, take("tally", dataclasses.astuple(self._tally))[0]))
        self._waiting, *self._flying = take("lanes", self._nothing)
        outcome = Outcome.of(self._nothing.row, self._nothing.progress, self.search)
        self._rounds = deque(
            _OpenRound(*fixed[:-1], int(fixed[-1]), take(f"ended{index}", outcome))  # type: ignore[call-arg]
            for index, fixed in enumerate(take("rounds", self._open(0, self._none).fixed))
        )
        meters = self.judge.meters
        for meter, states in zip(meters, take("coverage", [m.states for m in meters])[0], strict=True):
            meter.states = on_device(states)

    def _send(self, flying: mesh.Queue[_Lanes, _Lanes], evaluations: float) -> None:
        while len(flying) < max(_MOST_FLYING, mesh.width()):
            self._waiting = self._refilled(
                self._waiting, self._rounds if self._tally.spent < evaluations else ()
            )
            # A batch with empty lanes costs as much as a full one, so it waits while there is work.
            if len(self._waiting.row) < (self.width if len(flying) >= _LEAST_FLYING else 1):
                return
            batch, self._waiting = (
                host.rows_of(self._waiting, part) for part in np.s_[: self.width, self.width :]
            )
            flying.send(batch)

    def _receive(self, flying: mesh.Queue[_Lanes, _Lanes], stopping: bool) -> None:
        sent = flying.items[0]
        lanes = flying.take(abandon=stopping) or sent
        ended = (lanes.progress.status != RUNNING) | stopping
        self._retire(lanes, ended, self._rounds)
        self._waiting = host.joined([self._waiting, host.rows_of(lanes, ~ended)])
        self._tally.done += int(ended.sum())
        self._tally.spent += int(lanes.progress.evaluations[ended].sum())

    def run(
        self, evaluations: float = math.inf, stop: Callable[[int], bool] = lambda _: False
    ) -> Iterator[Round]:
        """Searches until no seed or no evaluation is left, or until `stop(seeds done)` says so."""
        tally, rounds, stopping = self._tally, self._rounds, False
        while tally.opened < _OPEN_ROUNDS:
            self._open_next(self._none)
        with mesh.queue(self._advance) as flying:
            for batch in self._flying:
                flying.send(batch)
            self._flying = flying.items
            while rounds and tally.settled < evaluations:
                if not (stopping := stopping or stop(tally.done)):
                    self._send(flying, evaluations)
                if cut_short := not flying:
                    self._retire(self._waiting, np.ones(len(self._waiting.row), bool), rounds)
                else:
                    self._receive(flying, stopping)
                while (
                    rounds and (left := evaluations - tally.settled) > 0 and (cut_short or rounds[0].complete)
                ):
                    closed, queued = rounds.popleft(), self._none
                    if closed.ended:
                        result, queued = settle(
                            closed.ended, closed.resumed.row, self.data, self.search, self.judge, left
                        )
                        tally.settled += result.counts["evaluations"]
                        tally.finished += (
                            sum(result.counts[name] for name in ENDINGS) - result.counts["queued"]
                        )
                        yield result
                    if not cut_short:
                        self._open_next(queued)
        self.exhausted = tally.finished == len(self.data)
