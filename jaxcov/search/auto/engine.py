"""Runs a campaign. Each family has a pool of lanes, and each turn takes one batch back from one of them.

As in the other engines, batches are taken in the order sent, so no result depends on threads or clocks.
"""

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, Shaped

from jaxcov.backends import mesh
from jaxcov.backends.compiling import compile_all, on_device
from jaxcov.binding.bound_model import default_batch_size
from jaxcov.core.buffers import join_rows, take_rows
from jaxcov.coverage.tracker import CoverageTracker
from jaxcov.data.dataset import Dataset
from jaxcov.search import hashing
from jaxcov.search.auto.attack import Attack, Trail
from jaxcov.search.auto.margin import Attempt
from jaxcov.search.auto.portfolio import Portfolio
from jaxcov.search.auto.schedule import BanditStats, SeedQueue, next_family
from jaxcov.search.auto.shrinking import shrunk
from jaxcov.search.confirmation import answered, realised
from jaxcov.search.driver import Driver, Findings, Round, Snapshot, Take
from jaxcov.search.gradient.objectives import chosen, uncovered
from jaxcov.search.gradient.pool import Lanes, Pool
from jaxcov.search.gradient.update_rules import FAILED, RUNNING
from jaxcov.search.judge import Judge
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

_BATCHES = 4  # under way in one family
_GRADIENT_COST = 3  # forward passes
_HEAD_START = 4  # rounds of gradients, before a later family under the same bound has its first turn
_SURVEYED_VALUES = 2**24  # at once


def default_round_size(campaign: Portfolio, seeds: int) -> int:
    """No device has a say in it."""
    return _BATCHES * default_batch_size(campaign.subjects, seeds)


@dataclasses.dataclass
class _Family:
    name: str
    tactic: Attack
    open_seeds: np.ndarray  # shared by all, unless they are reported apart
    tried: np.ndarray
    roster: SeedQueue
    ledger: BanditStats
    pool: Pool = dataclasses.field(init=False)
    failed: list[Lanes] = dataclasses.field(default_factory=list)  # not yet shrunk and confirmed
    evaluations: int = 0
    findings: int = 0

    @property
    def has_work(self) -> bool:
        busy = self.pool.flying or len(self.pool.waiting.row)
        return bool(busy or (self.open_seeds & (self.roster.attempts < self.tactic.most_attempts)).any())

    @property
    def has_first_attempts(self) -> bool:
        under_way = (lanes.task.goal.number for lanes in (self.pool.waiting, *self.pool.flying))
        return bool(len(self.roster.queue)) or any((number == 0).any() for number in under_way)

    @property
    def tally(self) -> tuple[Any, ...]:
        return (
            self.open_seeds,
            self.tried,
            self.roster,
            dataclasses.astuple(self.ledger),
            self.evaluations,
            self.findings,
        )


class AutoEngine(Driver):
    """Compiles a campaign when it is made. Coverage is that of the seeds and the findings."""

    counts, starts_from_seeds = COUNTS, True

    def __init__(
        self, campaign: Portfolio, meter: CoverageTracker, data: Dataset, seed: int, round_size: int
    ) -> None:
        self.campaign, self.meter, self.data, self.seed = campaign, meter, data, seed
        (subject,), domain = campaign.subjects, campaign.domain
        width = min(default_batch_size([subject], len(data)), max(round_size // _BATCHES, 1))
        self._batches, self._round_size = max(round_size // width, 1), round_size
        self._rivals = subject.meaning.rivals(subject.graph.outputs)
        self._given = campaign.oracle.given(data, subject.graph.outputs)
        self._neurons, self._budget = np.zeros(1, int), math.inf
        forward = on_device(subject.lowered(width, gradients=False))
        self.judge = Judge([forward], campaign.oracle, [meter], domain, width)
        order = np.random.default_rng(seed).permutation(len(data))
        self._families, shared = list[_Family](), np.ones(len(data), bool)
        for index, (name, tactic) in enumerate(campaign.tactics.items()):
            waits = index > 0 and not campaign.apart
            ledger = BanditStats(1 + (_HEAD_START * _GRADIENT_COST * round_size if waits else 0))
            family = _Family(
                name,
                tactic,
                shared.copy() if campaign.apart else shared,
                ~shared,
                SeedQueue.of(order),
                ledger,
            )
            own = forward if tactic.blind else subject.lowered(width)
            search = campaign.searches[name].replace(subjects=[own])
            family.pool = Pool(search, self._lanes(family, np.arange(0)), width, 4 if tactic.blind else 1)
            self._families.append(family)
        compile_all(*(family.pool.compile for family in self._families), self._compile_settling)
        self.exhausted, self._counts = False, Counter[str]()
        self._begun, self._resumed = np.zeros(len(data), bool), False

    @property
    def _done(self) -> int:
        return sum(family.evaluations for family in self._families)

    def _compile_settling(self) -> None:
        self.judge.compile(self._given)
        self._blank: Findings = {}
        for family in self._families:
            self._blank |= self._findings(family, family.pool.nothing)[0]

    def progress(self, evaluations: int | None) -> tuple[str, int | None]:
        """What `run` counts as done, and how many there will be."""
        return "evaluations", evaluations

    def counted(self, rows: Int[np.ndarray, " n"]) -> list[np.ndarray]:
        """Flags the rows whose neurons are finite, for each model whose coverage is measured."""
        return self.judge.counted(self.data.take(rows), take_rows(self._given, rows))

    def answers(self, rows: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, "n models ..."]:
        return self.judge(self.data.take(rows), 0, take_rows(self._given, rows))[0].answers

    def survey(self, seeds: Int[np.ndarray, " n"], show: Callable[[int, str], None]) -> None:
        """Adds these seeds to the coverage."""
        size = max(_SURVEYED_VALUES // max(self.campaign.domain.size, self.campaign.subjects[0].neurons), 1)
        for start in range(0, len(seeds), size):
            rows = seeds[start : start + size]
            self.meter.add(self.judge(self.data.take(rows), 0, take_rows(self._given, rows))[1])
            show(start, "")
        self._aim()

    def _aim(self) -> None:
        if self.campaign.first.objective.by_neuron:
            self._neurons = uncovered(self.meter.guidance())

    def _lanes(self, family: _Family, rows: Int[np.ndarray, " b"]) -> Lanes:
        search, seeds = self.campaign.searches[family.name], self.data.take(rows)
        number = family.roster.attempts[rows] - 1
        key: Any = np.full(len(rows), self.seed, np.uint32)
        for part in (self.data.first_row + rows, number):
            key = hashing.mixed(hashing.mixed(key) + part.astype(np.uint32))
        keys: Any = hashing.mixed(key[:, None] + np.arange(3, dtype=np.uint32))
        plan = family.tactic.plan(number, search.steps, self._rivals)
        usual = math.inf if search.subjects[0].decoder else family.roster.patience
        plan = plan._replace(neuron=chosen(self._neurons, keys[:, 2] / 2**32), patience=plan.patience * usual)
        blank: Attempt = search.objective.memory(len(rows))
        goal = jax.tree.map(lambda values, like: values.astype(like.dtype), plan, blank)
        zeros = np.zeros(len(rows), np.float32)
        trail = Trail(zeros, zeros, zeros, zeros, family.tactic.start(search.domain, seeds))
        expected = take_rows(self._given, rows)
        return Lanes.begun(rows, search.domain.view(seeds), goal, keys[:, :2], expected, (blank, trail))

    def _admitted(self, family: _Family, most_attempts: float, room: int) -> list[Lanes]:
        new = []
        while room > 0:
            family.roster, rows = family.roster.taken(room, family.open_seeds, most_attempts)
            if not len(rows):
                break
            new.append(self._lanes(family, rows))
            room -= len(rows)
        return new

    def _receive(self, family: _Family, stopping: bool) -> None:
        """Takes a batch's lanes in order, as far as the budget reaches."""
        before, lanes = family.pool.flying[0].progress.evaluations, family.pool.receive(stopping)
        progress, left = lanes.progress, self._budget - self._done
        failed, spent = progress.status == FAILED, progress.evaluations - before
        paid = (np.cumsum(spent) <= left) & (spent > 0)
        self._spend(family, cost := int(min(spent.sum(), left)))

        at_once = failed & (progress.evaluations == 1)
        ended = paid & (progress.status != RUNNING) & ~at_once
        new = np.unique(lanes.row[paid & ~self._begun[lanes.row]])
        wrong = np.unique(lanes.row[paid & at_once & family.open_seeds[lanes.row]])
        moved = np.unique(lanes.row[paid & (progress.evaluations > 1)])
        changed = int((~np.any([each.tried[moved] for each in self._families], axis=0)).sum())
        self._begun[new] = family.tried[moved] = True
        for each in self._families:
            each.open_seeds[wrong] = False
        found = np.flatnonzero(paid & failed & family.open_seeds[lanes.row])
        found = found[np.sort(np.unique(lanes.row[found], return_index=True)[1])]  # attempts may overlap
        family.open_seeds[lanes.row[found]] = False
        family.failed += [take_rows(lanes, found)] * bool(len(found))
        family.roster.note(lanes.row[ended], progress.memory.first[ended], progress.memory.best[ended])
        at_first = found[lanes.task.goal.number[found] == 0]
        family.roster = family.roster.having_needed(progress.memory.needed[at_first])
        family.ledger.add(cost * (1 if family.tactic.blind else _GRADIENT_COST), len(found))
        family.pool.keep(lanes, (progress.status == RUNNING) & family.open_seeds[lanes.row])
        self._counts.update(
            seeds=len(new),
            already_failing=len(wrong),
            changed=changed,
            attempts=int((paid & (before == 0) & ~at_once).sum()),
        )

    def _take_turn(self, busy: list[_Family]) -> None:
        """Gives one of the families new lanes, and takes a batch back from it."""
        first = [family for family in busy if self.campaign.thorough and family.has_first_attempts]
        due = first or busy
        family = due[next_family([each.ledger for each in due], self.campaign.apart)]
        most_attempts = 1 if first else family.tactic.most_attempts
        family.pool.send(self._batches, functools.partial(self._admitted, family, most_attempts))
        if family.pool.flying:
            self._receive(family, stopping=False)

    def _spend(self, family: _Family, evaluations: int) -> None:
        family.evaluations += evaluations
        self._counts["evaluations"] += evaluations

    def _findings(self, family: _Family, lanes: Lanes) -> tuple[Findings, Any, int]:
        """Shrunk, and judged from their stored bytes. Also gives verdicts and readings, and the cost."""
        domain, tactic, seeds = self.campaign.domain, family.tactic, self.data.take(lanes.row)
        vectors, expected, evaluations = tactic.vectors(lanes.progress), lanes.progress.expected, 0
        if self.campaign.shrink and len(seeds):
            vectors, evaluations = shrunk(
                tactic, self.judge, seeds, vectors, expected, self._budget - self._done
            )
        columns = realised(domain, seeds, tactic.changes(domain, seeds, vectors))
        # Half the search's margin, so that rounding alone rejects nothing that the search accepted.
        verdicts, readings = self.judge(columns["x"], TIE / 2, expected)
        columns |= answered(self.campaign.oracle, expected, verdicts.answers, verdicts.finite)
        columns |= dict.fromkeys(("family", "change"), np.full(len(seeds), family.name))
        columns |= {"seed_row": self.data.first_row + lanes.row, "steps": lanes.progress.steps}
        return columns | tactic.described(domain, seeds, vectors), (verdicts, readings), evaluations

    def _round(self) -> Round:
        parts = [self._blank]
        for family in self._families:
            if not family.failed:
                continue
            lanes, family.failed = join_rows(family.failed), []
            columns, (verdicts, readings), evaluations = self._findings(family, lanes)
            real = verdicts.fails
            self._spend(family, evaluations)
            self.meter.add(take_rows(readings, real))
            family.open_seeds[lanes.row[~real]] = True
            for each in self._families:  # which may have dropped a first attempt on such a seed
                each.roster.note(lanes.row[~real], np.float32(-1), np.float32(-1))
            family.findings += int(real.sum())
            counts = {"findings": real, "unconfirmed": ~real, "not_finite": real & ~verdicts.finite}
            self._counts.update({name: int(flags.sum()) for name, flags in counts.items()})
            blank = {
                name: np.zeros((len(real), *like.shape[1:]), like.dtype) for name, like in self._blank.items()
            }
            parts.append(take_rows(blank | columns, real))
        self._aim()
        counts, self._counts = self._counts, Counter()
        return Round(join_rows(parts), counts)

    def _due(self) -> bool:
        """Whether a round ends: often at first, for the sake of the plot, and then seldom, for the speed."""
        enough = min(max(self._done // 4, 8 * self._round_size), 128 * self._round_size)
        pending = [sum(len(lanes.row) for lanes in family.failed) for family in self._families]
        # While there are evaluations left to shrink them with.
        most = sum(
            n * (f.tactic.drops + f.tactic.halvings) for n, f in zip(pending, self._families, strict=True)
        )
        short = most and self.campaign.shrink and self._budget - self._done < most + self._round_size
        return (
            self._counts["evaluations"] >= enough
            or sum(pending) >= max(self._round_size // 2, 16)
            or bool(short)
        )

    def watch(self, is_overdue: Callable[[], bool]) -> None:
        self.judge.is_overdue = is_overdue

    def describe(self, *, ended: bool) -> dict[str, Any]:
        return {"families": self.families()}

    def families(self) -> dict[str, dict[str, Any]]:
        """For the summary."""
        return {
            family.name: {
                "bound": family.tactic.bound(self.campaign.domain),
                "keeps_answer": family.tactic.keeps_answer,
                "seeds": int(family.tried.sum()),
                "failing_seeds": family.findings,
                "evaluations": family.evaluations,
                "complete": bool((np.isfinite(family.roster.distance) | ~family.open_seeds).all()),
            }
            for family in self._families
        }

    def snapshot(self) -> Snapshot:
        """Valid while `run` asks whether to stop."""
        counts = [self._counts[name] for name in COUNTS]
        trees: Snapshot = {"state": [(self._begun, counts, self.meter.states)]}
        for family in self._families:
            trees[family.name] = [family.tally]
            trees[f"{family.name}_lanes"] = [family.pool.waiting, *family.pool.flying]
            trees[f"{family.name}_failed"] = family.failed
        return trees

    def restore(self, take: Take) -> None:
        ((self._begun, counts, states),) = take("state", self.snapshot()["state"][0])
        self._counts = Counter(dict(zip(COUNTS, map(int, counts), strict=True)))
        self.meter.states, self._resumed = on_device(states), True
        self._aim()
        for family in self._families:
            ((family.open_seeds[:], family.tried, family.roster, ledger, *counts),) = take(
                family.name, family.tally
            )
            family.ledger, (family.evaluations, family.findings) = (
                BanditStats(*map(float, ledger)),
                map(int, counts),
            )
            family.pool.waiting, *family.pool.flying = take(f"{family.name}_lanes", family.pool.nothing)
            family.failed = take(f"{family.name}_failed", family.pool.nothing)

    def run(
        self, evaluations: float = math.inf, stop: Callable[[int], bool] = lambda _: False
    ) -> Iterator[Round]:
        """Searches until no seed or no evaluation is left, or until `stop(evaluations done)` says so.

        The first round is that of the seeds alone.
        """
        self._budget = evaluations
        if not self._resumed:
            yield self._round()
        with contextlib.ExitStack() as stack:
            for family in self._families:
                family.pool.launch(stack.enter_context(mesh.queue(family.pool.advance)))
            while self._done < evaluations:
                if stop(self._done):
                    for family in self._families:
                        while family.pool.flying:
                            self._receive(family, stopping=True)
                    break
                if busy := [family for family in self._families if family.has_work]:
                    self._take_turn(busy)
                elif not any(family.failed for family in self._families):
                    self.exhausted = True
                    break
                if not busy or self._due():
                    yield self._round()
        if self._counts or any(family.failed for family in self._families):
            yield self._round()
