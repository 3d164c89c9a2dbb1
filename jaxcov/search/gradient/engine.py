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
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt32

from jaxcov.backends import mesh
from jaxcov.backends.compiling import backend, compile_all, on_device
from jaxcov.binding.bound_model import default_batch_size
from jaxcov.core.buffers import take_rows
from jaxcov.coverage.tracker import CoverageTracker
from jaxcov.data.dataset import Dataset
from jaxcov.graph.cost import estimate_work
from jaxcov.search.confirmation import COUNTS, ENDINGS, Outcome, Queued, settle
from jaxcov.search.driver import Driver, Round, Snapshot, Take
from jaxcov.search.gradient.pool import Lanes, Pool
from jaxcov.search.gradient.step import Search
from jaxcov.search.gradient.update_rules import RUNNING
from jaxcov.search.judge import Judge

_OPEN_ROUNDS, _SMALL_ROUND = 2, 48
_MOST_FLYING = 16  # batches sent to the threads and not yet collected
_ROUND_WORK = 2**40  # multiplications, about ten seconds of a core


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
    wanted = max(256, min(seeds // 8, 8192))
    # A run cannot end while it confirms a round's findings, so a heavy model gets small rounds.
    affordable = _ROUND_WORK // estimate_work(*(subject.graph for subject in search.subjects))
    wanted = max(min(wanted, affordable), 8 * default_batch_size(search.subjects, seeds))
    return max(1, min(wanted, 2**26 // math.prod(search.domain.shape)))


def _row_randoms(seed: int, first_row: int, rows: int, count: int) -> np.ndarray:
    """`count` uniform numbers for each row, which depend on the seed and the row's number alone."""
    blocks = -(-count // 4)  # Philox makes four numbers from each value of its counter
    return np.random.Generator(np.random.Philox(key=seed, counter=first_row * blocks)).random(
        (rows, 4 * blocks)
    )


class GradientEngine(Driver):
    """Compiles a search when it is made. The first criterion of each model's meter is the one that guides."""

    counts = COUNTS

    def __init__(
        self, search: Search, meters: Sequence[CoverageTracker], data: Dataset, seed: int, round_size: int
    ) -> None:
        self.search, self.data, self.seed, self.round_size = search, data, seed, round_size
        self.width = min(default_batch_size(search.subjects, len(data)), round_size)
        if backend() != "cpu":  # whose lanes could take a whole round, and leave the other devices idle
            self.width = min(self.width, -(-round_size // mesh.width()))
        subjects = [on_device(subject.lowered(self.width)) for subject in search.subjects]
        self.judge = Judge(subjects, search.oracle, meters, search.domain, self.width)
        if (patch := search.constraint.patch) and backend() == "cpu":
            subjects = [subject.restricted(patch, search.domain) for subject in subjects]
        self._given = search.oracle.given(data, subjects[0].graph.outputs)
        self._none = Queued(
            np.zeros(0, int),
            take_rows(self._given, slice(0)),
            np.zeros((0, search.domain.size), np.float32),
        )
        nothing = self._admit(self._open(0, self._none), 0)
        self.pool = Pool(search.replace(subjects=subjects), nothing, self.width, search.steps + 1)
        compile_all(self.pool.compile, lambda: self.judge.compile(self._given))
        self.exhausted, self._tally = False, _Tally()
        self._rounds = deque[_OpenRound]()

    def progress(self, evaluations: int | None) -> tuple[str, int | None]:
        """What `run` counts as done, and how many there will be."""
        return "seeds", len(self.data)

    def counted(self, rows: Int[np.ndarray, " n"]) -> list[np.ndarray]:
        """Flags the rows whose neurons are finite, for each model whose coverage is measured."""
        return self.judge.counted(self.data.take(rows), take_rows(self._given, rows))

    def answers(self, rows: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, "n models ..."]:
        return self.judge(self.data.take(rows), 0, take_rows(self._given, rows))[0].answers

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

    def _admit(self, source: _OpenRound, most: int) -> Lanes:
        places = np.arange(source.admitted, min(source.admitted + most, len(source.rows)))
        source.admitted += len(places)
        rows, again = source.rows[places], places < len(source.resumed.row)
        search, seeds = self.search, self.search.domain.view(self.data.take(rows))
        memories = search.objective.memory(len(rows)), search.constraint.memory(search.domain, len(rows))
        goals, keys = take_rows((source.goals, source.keys), places)
        lanes = Lanes.begun(rows, seeds, goals, keys, take_rows(self._given, rows), memories)
        own = lanes.progress.expected, lanes.progress.change
        for ours, theirs in zip(*map(jax.tree.leaves, (own, source.resumed[1:])), strict=True):
            ours[again] = theirs[places[again]]
        lanes.progress.evaluations[again] = 1
        return lanes

    def _retire(self, lanes: Lanes, rows: np.ndarray, rounds: Sequence[_OpenRound]) -> None:
        lanes = lanes._replace(progress=self.search.constraint.salvage(lanes.progress))
        for each in rounds:
            if (own := rows & each.has(lanes.row)).any():
                each.ended.append(Outcome.of(lanes.row[own], take_rows(lanes.progress, own), self.search))

    def _admitted(self, room: int) -> list[Lanes]:
        new = []
        for each in self._rounds:
            if room > 0 and each.admitted < len(each.rows):
                new.append(self._admit(each, room))
                room -= len(new[-1].row)
        return new

    def _open_next(self, queued: Queued) -> None:
        start, self._tally.opened = self._tally.opened * self.round_size, self._tally.opened + 1
        if start < len(self.data) or len(queued.row):
            self._rounds.append(self._open(start, queued))

    def snapshot(self) -> Snapshot:
        """Valid while `run` asks whether to stop."""
        return {
            "tally": [dataclasses.astuple(self._tally)],
            "lanes": [self.pool.waiting, *self.pool.flying],
            "rounds": [each.fixed for each in self._rounds],
            **{f"ended{index}": each.ended for index, each in enumerate(self._rounds)},
            "coverage": [[meter.states for meter in self.judge.meters]],
        }

    def restore(self, take: Take) -> None:
        self._tally = _Tally(*map(int, take("tally", dataclasses.astuple(self._tally))[0]))
        nothing = self.pool.nothing
        self.pool.waiting, *self.pool.flying = take("lanes", nothing)
        outcome = Outcome.of(nothing.row, nothing.progress, self.search)
        self._rounds = deque(
            _OpenRound(*fixed[:-1], int(fixed[-1]), take(f"ended{index}", outcome))  # type: ignore[call-arg]
            for index, fixed in enumerate(take("rounds", self._open(0, self._none).fixed))
        )
        meters = self.judge.meters
        for meter, states in zip(meters, take("coverage", [m.states for m in meters])[0], strict=True):
            meter.states = on_device(states)

    def _receive(self, stopping: bool) -> None:
        lanes = self.pool.receive(stopping)
        ended = (lanes.progress.status != RUNNING) | stopping
        self._retire(lanes, ended, self._rounds)
        self.pool.keep(lanes, ~ended)
        self._tally.done += int(ended.sum())
        self._tally.spent += int(lanes.progress.evaluations[ended].sum())

    def run(
        self, evaluations: float = math.inf, stop: Callable[[int], bool] = lambda _: False
    ) -> Iterator[Round]:
        """Searches until no seed or no evaluation is left, or until `stop(seeds done)` says so."""
        tally, rounds, pool, stopping = self._tally, self._rounds, self.pool, False
        while tally.opened < _OPEN_ROUNDS:
            self._open_next(self._none)
        with mesh.queue(pool.advance, pool.burst.halt) as queue:
            pool.launch(queue)
            while rounds and tally.settled < evaluations:
                if not (stopping := stopping or stop(tally.done)):
                    admit = self._admitted if tally.spent < evaluations else lambda _: []
                    pool.send(max(_MOST_FLYING, mesh.width()), admit)
                    stopping = queue.wait(lambda: stop(tally.done))
                if cut_short := not pool.flying:
                    self._retire(pool.waiting, np.ones(len(pool.waiting.row), bool), rounds)
                else:
                    self._receive(stopping)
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
