"""The host's side of `auto`, which sets each round's limits, confirms failures, and loads the next seeds."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxcov.backends.compiling import compile_all, kernel
from jaxcov.backends.execution import Execution
from jaxcov.core.buffers import join_rows, make_zeros, pad_rows, take_rows
from jaxcov.coverage.tracker import SuiteCoverage, read_guidance
from jaxcov.data.dataset import Dataset
from jaxcov.graph.ops.base import FULL_PRECISION
from jaxcov.search.auto.attack import UNLIMITED, Attack
from jaxcov.search.auto.engine import FREE, AutoEngine, Failures, RoundState
from jaxcov.search.auto.schedule import ALREADY_FAILING, CHANGED, FAR, UNSEEN
from jaxcov.search.auto.slots import Families
from jaxcov.search.auto.windows import Windows
from jaxcov.search.confirmation import Confirmer, ConfirmingDriver, is_exact_on_device
from jaxcov.search.driver import Findings, Round, Snapshot, Take
from jaxcov.search.gradient.objectives import list_uncovered
from jaxcov.search.gradient.step import Search
from jaxcov.search.oracles import TIE

COUNTS = (
    "seeds",
    "evaluations",
    "findings",
    "not_finite",
    "already_failing",
    "unconfirmed",
    "changed",
    "attempts",
)

# A round has as many evaluations as all before it, within these multiples of `round_size`. So they are
# short at first, for the sake of the plot, and then long, for the speed.
_SHORTEST_ROUND, _LONGEST_ROUND = 8, 128
_LARGE_BATCH = 256  # beyond which the first rounds grow too, since such a device takes no time for them
_WINDOW_EVALUATIONS = 32  # for each seed of a window of later attempts
_SURVEYED_VALUES = 2**24  # at once


class _AutoTally(NamedTuple):
    evaluations: Int[np.ndarray, " families"]
    findings: Int[np.ndarray, " families"]
    most_attempts: int  # on a seed of this window,
    window_start: int = 0  # and the evaluations before it


class AutoDriver(ConfirmingDriver):
    """Drives the searches of the named families. Coverage is that of the seeds and the findings."""

    counts = COUNTS

    def __init__(
        self,
        searches: Mapping[str, Search],
        tracker: SuiteCoverage,
        data: Dataset,
        seed: int,
        execution: Execution,
        round_size: int,
        *,
        apart: bool,
        shrink: bool,
        thorough: bool,
    ) -> None:
        self.search = search = next(iter(searches.values()))
        self.attacks = {name: cast(Attack, each.constraint) for name, each in searches.items()}
        self.tracker, self.data, self.execution, self.round_size = tracker, data, execution, round_size
        self.confirmer = Confirmer(search.subjects, search.oracle, [tracker], data, search.domain, execution)
        attacks, size = list(self.attacks.values()), execution.batch_size
        families = Families.lower(list(searches.values()), execution, shrink=shrink)
        makes_bytes = is_exact_on_device(search.domain)
        self.engine = AutoEngine(families, size, execution.shards, apart, thorough, makes_bytes)
        self.windows = Windows(data, search.domain, attacks, self.confirmer.given, seed, execution.under_way)
        zeros = np.zeros(len(attacks), int)
        self._tally = _AutoTally(zeros, zeros, self.windows.choose_next(self.engine.required))
        self._budget, self._is_resumed = math.inf, False
        self._is_overdue: Callable[[], bool] = lambda: False
        state = self.engine.init(self.windows.read_seeds(), self.windows.read_queue(), self._plan_round())
        self.loop = execution.make_loop(self.engine, state)
        compile_all(self.loop.compile, self._compile_confirming)

    def _compile_confirming(self) -> None:
        self.confirmer.compile()
        none = np.arange(0)
        self._nothing = self._confirm(none, none, self._read_failures(none))[0]  # all columns, and no row

    @property
    def _done(self) -> int:
        return int(self._tally.evaluations.sum())

    def progress(self, evaluations: int | None) -> tuple[str, int | None]:
        return "evaluations", evaluations

    def survey(self, seeds: Int[np.ndarray, " n"], show: Callable[[int, str], None]) -> None:
        size = max(_SURVEYED_VALUES // self.search.domain.size, 1)
        for start in range(0, len(seeds), size):
            self.confirmer.judge_seeds(seeds[start : start + size], cover=True)
            show(start, "")

    def _plan_round(self) -> RoundState:
        shortest = _SHORTEST_ROUND * max(self.execution.batch_size // _LARGE_BATCH, 1)
        quota = min(max(self._done, shortest * self.round_size), _LONGEST_ROUND * self.round_size)
        limits = self._budget - self._done, quota, self._tally.most_attempts
        budget, quota, most_attempts = np.minimum(limits, UNLIMITED).astype(np.int32)
        hits = np.zeros(1)
        if self.search.objective.by_neuron:
            (hits,) = read_guidance([self.tracker])
        some = list_uncovered(hits).astype(np.int32)
        neurons, evaluations = pad_rows(some, max(len(hits), 1)), np.zeros(len(self.attacks), np.int32)
        return RoundState(budget, quota, most_attempts, neurons, np.int32(len(some)), evaluations)

    def _read_failures(self, places: Int[np.ndarray, " b"]) -> Failures:
        loop, size = self.loop, 2 * self.execution.under_way
        parts = (
            kernel(AutoEngine.read_failures)(
                loop.engine,
                loop.shared.seeds,
                loop.shared.table,
                loop.place(pad_rows(places[start : start + size], size)),
            )
            for start in range(0, max(len(places), 1), size)
        )
        return take_rows(join_rows(map(jax.device_get, parts)), slice(len(places)))

    def _confirm(
        self, rows: Int[np.ndarray, " b"], families: Int[np.ndarray, " b"], failures: Failures
    ) -> tuple[Findings, Bool[np.ndarray, " b"], Bool[np.ndarray, " b"]]:
        """Returns the findings among the failures, and flags of those that are real, and that are finite."""
        texts: dict[int, Any] = {}
        for family, attack in enumerate(self.attacks.values()):
            texts |= attack.write_texts(rows, failures.records[family], families == family)
        # Half the search's margin, so that rounding alone rejects nothing that the search accepted.
        columns, verdicts = self.confirmer.confirm(
            rows, failures.change, TIE / 2, failures.expected, motion=failures.motion, texts=texts
        )
        columns["steps"], parts, blank = failures.steps, [], dict[str, Any]()
        for family, (name, attack) in enumerate(self.attacks.items()):
            own = verdicts.fails & (families == family)
            part = take_rows(columns | failures.records[family], own)
            part |= dict.fromkeys(("family", "change"), np.full(own.sum(), name))
            parts.append(part | attack.describe(self.search.domain, self.data.take(rows[own]), part))
            blank |= parts[-1]
        findings = join_rows(make_zeros(blank, len(part["x"])) | part for part in parts)
        return findings, verdicts.fails, verdicts.finite

    def _count_seeds(self) -> Counter[str]:
        reached = self.windows.queue.reached[:, self.windows.rows]
        flags = {"seeds": reached > UNSEEN, "changed": reached == CHANGED}
        flags["already_failing"] = reached == ALREADY_FAILING
        return Counter({name: int(own.any(axis=0).sum()) for name, own in flags.items()})

    def _reopen(self, rows: Int[np.ndarray, " b"], families: Int[np.ndarray, " b"]) -> None:
        """Requeues the seeds whose failure was not confirmed, which may have ended other first attempts."""
        queue = self.windows.queue
        queue.open[families if self.engine.apart else slice(None), rows] = True
        distance = queue.distance[:, rows]
        queue.distance[:, rows] = np.where(queue.attempts[:, rows] > 0, np.minimum(distance, FAR), distance)

    def _end_round(self) -> Round:
        """Takes every failure out of the table, shrunk or not, and confirms it."""
        state, windows, count = self.loop.shared, self.windows, len(self.attacks)
        queue, ended, stages, seeds = jax.device_get((state.queue, state.round, *state.table[:2]))
        before, was_wrong = self._count_seeds(), windows.queue.reached[:, windows.rows] == ALREADY_FAILING
        windows.write_queue(queue)
        counts = self._count_seeds() - before
        counts.update(evaluations=int(ended.evaluations.sum()), attempts=int(ended.attempts))
        if counts["already_failing"] and self.execution.precision != FULL_PRECISION:
            is_new = (windows.queue.reached[:, windows.rows] == ALREADY_FAILING) & ~was_wrong
            doubted = int((~self.confirmer.judge_seeds(windows.rows[is_new.any(axis=0)]).fails).sum())
            counts.update(already_failing=-doubted, unconfirmed=doubted)
        self._tally = self._tally._replace(evaluations=self._tally.evaluations + ended.evaluations)
        if not len(places := np.flatnonzero(stages >= count)):
            return Round(self._nothing, counts)

        rows, families = windows.rows[seeds[places]], stages[places] % count
        findings, real, finite = self._confirm(rows, families, self._read_failures(places))
        flags = {"findings": real, "unconfirmed": ~real, "not_finite": real & ~finite}
        counts.update({name: int(own.sum()) for name, own in flags.items()})
        found = np.bincount(families[real], minlength=count)
        self._tally = self._tally._replace(findings=self._tally.findings + found)
        state = state._replace(table=state.table._replace(stage=np.where(stages >= count, FREE, stages)))
        if not real.all():
            self._reopen(rows[~real], families[~real])
            state = state._replace(queue=windows.read_queue())
        self.loop.shared = state
        return Round(findings, counts)

    def _begin_round(self) -> None:
        state, windows, tally = self.loop.shared, self.windows, self._tally
        share = _WINDOW_EVALUATIONS * windows.size
        if not jax.device_get(state.round.has_work):
            most_attempts = windows.choose_next(self.engine.required)
            self._tally = tally._replace(most_attempts=most_attempts, window_start=self._done)
            self.exhausted = not len(windows.rows)
            if self.exhausted:
                return
            state = state._replace(seeds=windows.read_seeds(), queue=windows.read_queue())
        elif windows.streams and tally.most_attempts > 1 and self._done - tally.window_start >= share:
            self._tally = tally._replace(most_attempts=0)  # so the attempts under way are the last
        self.loop.shared = state._replace(round=self._plan_round())

    def _wind_down(self) -> None:
        """Shrinks the failures found until the run is overdue, and then takes all slots back."""
        loop = self.loop
        loop.shared = loop.shared._replace(round=loop.shared.round._replace(quota=np.int32(0)))
        while not self._is_overdue():
            if loop.run():
                return
        loop.shared = loop.shared._replace(round=loop.shared.round._replace(budget=np.int32(0)))
        loop.flush()

    def run(
        self, evaluations: float = math.inf, stop: Callable[[int], bool] = lambda _: False
    ) -> Iterator[Round]:
        """Searches until no seed or no evaluation is left. The first round is that of the seeds alone."""
        self._budget = evaluations
        with self.loop as loop:
            if not self._is_resumed:
                self._begin_round()
                yield Round(self._nothing, Counter())
            while self._done < evaluations and not self.exhausted:
                if stop(self._done + int(jax.device_get(loop.shared.round.evaluations).sum())):
                    self._wind_down()
                    if (last := self._end_round()).counts.total():
                        yield last
                    return
                if loop.run():
                    yield self._end_round()
                    if self._done < evaluations:
                        self._begin_round()

    def watch(self, is_overdue: Callable[[], bool]) -> None:
        self._is_overdue = is_overdue

    def _has_wandered(self, family: int, attack: Attack) -> bool:
        """Tells whether coverage has steered this family. It steers only the restarts on a seed."""
        subject, numbers = self.search.subjects[0], np.arange(self.windows.queue.attempts[family].max())
        plans = attack.plan(numbers, self.search.steps, subject.meaning.rivals(subject.graph.outputs))
        return not attack.blind and bool(np.any(plans.wandering))

    def describe(self, *, ended: bool) -> dict[str, Any]:
        queue, tally = self.windows.queue, self._tally
        families = {
            name: {
                "bound": attack.bound(self.search.domain),
                "keeps_answer": attack.keeps_answer,
                "seeds": int(np.count_nonzero(queue.reached[family] == CHANGED)),
                "failing_seeds": int(tally.findings[family]),
                "evaluations": int(tally.evaluations[family]),
                "complete": not queue.lacks_first_attempt[family].any(),
                "wandered": self._has_wandered(family, attack),
            }
            for family, (name, attack) in enumerate(self.attacks.items())
        }
        return {"families": families}

    def snapshot(self) -> Snapshot:
        state, windows = self.loop.snapshot(), self.windows
        state = state._replace(shared=state.shared._replace(seeds=None))  # which are read again
        return {"search": [(state, self._tally, windows.rows, windows.queue, self.tracker.states)]}

    def restore(self, take: Take) -> None:
        windows, self._is_resumed = self.windows, True
        ((state, tally, windows.rows, windows.queue, states),) = take("search", self.snapshot()["search"][0])
        self._tally, self.tracker.states = _AutoTally(*tally[:2], *map(int, tally[2:])), states
        self.loop.restore(state._replace(shared=state.shared._replace(seeds=windows.read_seeds())))
