"""The host's side of a gradient search: it cuts the seeds into rounds, and settles each round that ends.

A round draws its goals from the coverage of all rounds but the one just before it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.backends.batches import burst_length, limit_on_cpu, round_up_capacity
from jaxcov.backends.compiling import compile_all
from jaxcov.backends.execution import Execution, ExecutionOptions
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.core.buffers import join_rows, pad_rows, take_rows
from jaxcov.coverage.tracker import SuiteCoverage, read_guidance
from jaxcov.data.dataset import Dataset
from jaxcov.graph.cost import estimate_work
from jaxcov.graph.ops.base import FULL_PRECISION
from jaxcov.search.confirmation import Confirmer, ConfirmingDriver, is_exact_on_device
from jaxcov.search.driver import Driver, Round, Snapshot, Take
from jaxcov.search.gradient.engine import NO_BUDGET, GradientEngine, Outcomes, SeedRound
from jaxcov.search.gradient.step import Assignment, Search
from jaxcov.search.gradient.update_rules import FAILED, RUNNING, SPENT, STALLED
from jaxcov.search.oracles import TIE, Expected

ENDINGS = ("findings", "already_failing", "unconfirmed", "out_of_steps", "stalled")
COUNTS = ("seeds", "evaluations", *ENDINGS, "not_finite", "cut_short", "queued", "changed")

# By precision. A slot ends at its first failure, which must be wide enough for float32 to agree.
_MARGINS = {"float32": TIE, "tf32": 4e-3, "bfloat16": 3e-2}
_SMALL_BATCH = 24
_ROUND_WORK = 2**40  # multiplications, about ten seconds of a core
_ROUND_VALUES = 2**26


class GradientSearch(Search):
    """A search as the `Strategy` of the gradient engine."""

    def choose_execution(self, seeds: int, options: ExecutionOptions, round_size: int | None) -> Execution:
        batch_size = default_batch_size(self.subjects, seeds)
        if (
            self.every_test and not round_size
        ):  # its coverage soon fills up, so a goal must not lag far behind
            batch_size = limit_on_cpu(batch_size, _SMALL_BATCH)
        return options.resolve(batch_size, round_size and 2 * round_size)

    def default_settings(
        self, seeds: int, execution: Execution, *, timed: bool, affordable: int
    ) -> dict[str, Any]:
        least = -(-execution.under_way // 2)  # with which the two open rounds fill every slot
        if self.every_test and execution.batch_size <= _SMALL_BATCH:
            return {"round_size": least}
        # A run cannot end while it confirms a round's findings, so a heavy model gets small rounds.
        work = estimate_work(*(subject.graph for subject in self.subjects))
        wanted = max(min(max(256, min(seeds // 8, 8192)), _ROUND_WORK // work), 2 * execution.under_way)
        return {"round_size": max(least, min(wanted, _ROUND_VALUES // self.domain.size))}

    def sufficient_budget(self, seeds: int, round_size: int) -> int | None:
        return None

    def make_driver(
        self,
        trackers: Sequence[SuiteCoverage],
        data: Dataset,
        seed: int,
        execution: Execution,
        round_size: int,
    ) -> Driver:
        return GradientDriver(self, trackers, data, seed, execution, round_size)


class Queued(NamedTuple):
    """The searches that found new coverage, and go on in a later round."""

    row: Int[np.ndarray, " b"]
    expected: Expected
    change: Float[np.ndarray, "b values"]


class _Tally(NamedTuple):
    opened: int = 0  # rounds,
    next_row: int = 0  # and their seeds
    done: int = 0  # searches of the settled rounds,
    evaluations: int = 0  # their evaluations,
    finished: int = 0  # and the seeds among them that are not queued again


def _draw_by_row(seed: int, first_row: int, rows: int, count: int) -> np.ndarray:
    """Returns `count` uniform numbers for each row, which depend on the seed and the row's number alone."""
    blocks = -(-count // 4)  # Philox makes four numbers from each value of its counter
    return np.random.Generator(np.random.Philox(key=seed, counter=first_row * blocks)).random(
        (rows, 4 * blocks)
    )


class GradientDriver(ConfirmingDriver):
    """Drives a gradient search round by round. The first criterion of each model's tracker guides it."""

    counts = COUNTS

    def __init__(
        self,
        search: Search,
        trackers: Sequence[SuiteCoverage],
        data: Dataset,
        seed: int,
        execution: Execution,
        round_size: int,
    ) -> None:
        self.search, self.trackers, self.data, self.seed = search, trackers, data, seed
        self.round_size, requeues = round_size, search.queue_l2 is not None
        enough = round_up_capacity(max(len(data), 256))
        self._capacity = min(round_size * (2 if requeues else 1), enough)
        self.confirmer = Confirmer(
            search.subjects,
            search.oracle,
            trackers,
            data,
            search.domain,
            execution,
            self._capacity,
            tells_novelty=requeues,
        )
        lowered = search.lowered(execution).replace(margin=_MARGINS[execution.precision])
        self.engine = GradientEngine(
            lowered,
            burst_length(search.steps + 1, overhead=0.5 if search.constraint.patch else 0.2),
            execution.batch_size,
            is_exact_on_device(search.domain) and not requeues,
        )
        changes = np.zeros((0, search.domain.size), np.uint8 if self.engine.makes_bytes else np.float32)
        self._nothing = Queued(np.zeros(0, int), take_rows(self.confirmer.given, slice(0)), changes)
        self._tally, self._rows = _Tally(), list[np.ndarray]()  # of the data, in each open round
        rounds = self._open_round(self._nothing), self._open_round(self._nothing)
        self.loop = execution.make_loop(self.engine, self.engine.init(rounds, execution.shards))
        compile_all(self.loop.compile, self.confirmer.compile)

    def progress(self, evaluations: int | None) -> tuple[str, int | None]:
        return "seeds", len(self.data)

    def _draw_goals(self, start: int, seeds: int, resumed: int) -> tuple[Any, np.ndarray]:
        """Returns the goals and keys of a round, filled up to its capacity."""
        hits = read_guidance(self.trackers)
        count = 2 + self.search.objective.draws(len(hits))
        own = _draw_by_row(self.seed, self.data.first_row + start, seeds, count)
        later = np.random.default_rng([self.seed, self._tally.opened]).random((resumed, own.shape[1]))
        uniform = pad_rows(np.concatenate([later, own]), self._capacity)
        return self.search.objective.draw(uniform[:, 2:], hits), (uniform[:, :2] * 2**32).astype(np.uint32)

    def _open_round(self, queued: Queued, spare_changes: Any = None) -> SeedRound:
        """Returns the next round: the queued searches, and then new seeds."""
        data, tally, resumed = self.data, self._tally, len(queued.row)
        start = tally.next_row
        stop = min(start + min(self.round_size, self._capacity - resumed), len(data))
        rows = np.concatenate([queued.row, np.arange(start, stop)])
        goals, keys = self._draw_goals(start, stop - start, resumed)
        which = rows if resumed else slice(start, stop)
        expected = join_rows([queued.expected, take_rows(self.confirmer.given, slice(start, stop))])
        seeds, fixed, expected = pad_rows(
            (self.search.domain.pack(data.take(which)), data.take_fixed(which), expected), self._capacity
        )
        changes = (
            pad_rows(queued.change, self._capacity) if resumed or spare_changes is None else spare_changes
        )
        status, evaluations, steps = np.zeros((3, self._capacity), np.int32)
        outcomes = Outcomes(status, evaluations, steps, expected, changes)
        self._rows.append(rows)
        self._tally = tally._replace(opened=tally.opened + 1, next_row=stop)
        sizes = map(np.int32, (len(rows), resumed, tally.opened % 2))
        return SeedRound(Assignment(seeds, goals, keys, fixed), outcomes, *sizes)

    def _is_near(self, rows: Int[np.ndarray, " b"], l2: Float[np.ndarray, " b"]) -> Bool[np.ndarray, " b"]:
        domain = self.search.domain
        norms = np.linalg.norm(domain.view(self.data.take(rows)) / domain.unit, axis=1)
        return l2 < (self.search.queue_l2 or 0) * norms

    def _settle(self, ended: SeedRound, budget: float) -> tuple[Round, Queued]:
        """Confirms a round's failures. It spends `budget` on the seeds as a loop over one at a time would."""
        outcomes, admitted, resumed = jax.device_get((ended.outcomes, ended.admitted, ended.resumed))
        search, rows = self.search, self._rows.pop(0)[:admitted]
        status, wanted, steps, expected, changes = take_rows(outcomes, slice(admitted))
        again = np.arange(admitted) < resumed
        wanted = wanted - again
        evaluations = np.clip(budget - (np.cumsum(wanted) - wanted), 0, wanted).astype(int)
        # A search that goes on after a failure keeps it, if the budget reaches that far.
        status = np.where(
            (evaluations < wanted) & ~((status == FAILED) & (steps < evaluations)), RUNNING, status
        )

        tested = (status == SPENT) | ((status == STALLED) & (steps > 0) & search.every_test)
        tested &= search.queue_l2 is not None or search.every_test
        # A search that rounds its products asks for a wide margin, so its last input may fail unnoticed.
        is_rounded = self.confirmer.execution.precision != FULL_PRECISION
        doubtful = ((status == SPENT) | (status == STALLED)) & (steps > 0) & is_rounded
        kept = (status == FAILED) | tested | doubtful
        failed, at_once = status[kept] == FAILED, ((status == FAILED) & (wanted == 1) & ~again)[kept]
        rows, expected, changes = take_rows((rows, expected, changes), kept)
        # Half the search's margin, so that rounding alone rejects nothing that the search accepted.
        margin = np.where(at_once, 0, TIE / 2)
        findings, verdicts = self.confirmer.confirm(rows, changes, margin, expected, tests=tested[kept])
        findings["steps"] = steps[kept]
        real = verdicts.fails & (failed | doubtful[kept]) & ~at_once
        status[np.flatnonzero(kept)[real]], passed = FAILED, tested[kept] & ~real
        queued = np.zeros_like(failed) if verdicts.novel is None else verdicts.novel & passed
        if queued.any():
            queued[queued] = self._is_near(rows[queued], findings["l2"][queued])
        wrong = at_once & (verdicts.fails | (not is_rounded))
        flags = {
            "seeds": (evaluations > 0) & ~again,
            "evaluations": evaluations,
            "findings": real,
            "not_finite": real & ~verdicts.finite,
            "already_failing": wrong,
            "unconfirmed": failed & ~real & ~wrong,
            "out_of_steps": status == SPENT,
            "stalled": status == STALLED,
            "cut_short": (status == RUNNING) & (evaluations > 0),
            "queued": queued,
            "changed": (evaluations > 1) & ~again,
        }
        counts, tally = Counter({name: int(flags[name].sum()) for name in COUNTS}), self._tally
        self._tally = tally._replace(
            done=tally.done + int(admitted),
            evaluations=tally.evaluations + counts["evaluations"],
            finished=tally.finished + sum(counts[name] for name in ENDINGS) - counts["queued"],
        )
        tests = {name: findings[name][passed] for name in ("seed_row", "got")} if search.every_test else None
        result = Round(take_rows(findings, real), counts, tested=tests)
        return result, take_rows(Queued(rows, verdicts.expected, changes), queued)

    def _count_done(self) -> int:
        return self._tally.done + int(sum(jax.device_get([each.ended for each in self.loop.shared.rounds])))

    def run(
        self, evaluations: float = math.inf, stop: Callable[[int], bool] = lambda _: False
    ) -> Iterator[Round]:
        def left() -> float:
            return evaluations - self._tally.evaluations

        with self.loop as loop:
            loop.shared = loop.shared._replace(budget=np.int32(min(left(), NO_BUDGET)))
            while any(map(len, self._rows)) and left() > 0:
                if stop(self._count_done()):
                    loop.shared = loop.shared._replace(closing=np.True_)
                    loop.flush()
                    loop.flush()  # for the parked searches, which the first has moved into a shard
                    for each in loop.shared.rounds:
                        if jax.device_get(each.admitted) and left() > 0:
                            yield self._settle(each, left())[0]
                    break
                if loop.run():
                    older, newer = loop.shared.rounds
                    was_empty = not len(self._rows[0])
                    result, queued = self._settle(older, left())
                    rounds = newer, self._open_round(queued, older.outcomes.change)
                    loop.shared = loop.shared._replace(rounds=rounds, budget=np.int32(min(left(), NO_BUDGET)))
                    if not was_empty:
                        yield result
        self.exhausted = self._tally.finished == len(self.data)

    def snapshot(self) -> Snapshot:
        coverage = [tracker.states for tracker in self.trackers]
        return {"search": [(self.loop.snapshot(), self._tally, self._rows, coverage)]}

    def restore(self, take: Take) -> None:
        ((state, tally, self._rows, coverage),) = take("search", self.snapshot()["search"][0])
        self.loop.restore(state)
        self._tally = _Tally(*map(int, tally))
        for tracker, states in zip(self.trackers, coverage, strict=True):
            tracker.states = states
