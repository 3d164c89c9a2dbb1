"""One step of a fuzzer. `mutate` and `assess` need no state, so batches run them side by side."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jaxcov.backends.execution import Execution, ExecutionOptions
from jaxcov.binding.bound_model import BoundModel, default_batch_size
from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Domain
from jaxcov.core.errors import InputError
from jaxcov.coverage import keyset
from jaxcov.coverage.criteria.bits import BitCriterion
from jaxcov.coverage.criteria.counted import BUCKETS
from jaxcov.coverage.criterion import Criterion, State
from jaxcov.coverage.keyset import Keys, KeySet
from jaxcov.coverage.reading import FINITE, Probe
from jaxcov.coverage.tracker import CoverageTracker, update_all
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.search import hashing
from jaxcov.search.driver import Driver
from jaxcov.search.fuzz.corpus import Corpus, Entries, Ids
from jaxcov.search.fuzz.schedulers import Layout, Scheduler
from jaxcov.search.hashing import Key
from jaxcov.search.mutators.base import Mutator
from jaxcov.search.oracles import TIE, Oracle, finite

Flags = Bool[Array, " b"]


class Fuzz(struct.PyTreeNode):
    """The parts that a method chooses. Coverage is the first subject's."""

    subjects: Sequence[BoundModel]
    domain: Domain
    mutator: Mutator
    scheduler: Scheduler
    oracle: Oracle
    guided: bool  # or else every mutant that does not fail is queued
    capacity: int = struct.field(pytree_node=False)  # of the corpus, beside its seeds
    hit_buckets: bool = struct.field(pytree_node=False, default=False)
    variants: tuple[str, ...] = struct.field(pytree_node=False, default=())  # names of subjects that it added
    # testRNN's count: every mutant adds coverage, failing or not, and no seed does. All criteria guide.
    every_test: bool = struct.field(pytree_node=False, default=False)
    seeds_first: bool = struct.field(
        pytree_node=False, default=False
    )  # each is a parent before the scheduler picks
    # Set by the engine:
    layout: Layout = struct.field(pytree_node=False, default=Layout(1, 1, 1))
    side_by_side: bool = struct.field(pytree_node=False, default=False)  # parents are mutated at once

    @property
    def covered_subjects(self) -> Sequence[BoundModel]:
        return self.subjects[:1]

    def check_guide(self, method: str, name: str, criterion: Criterion) -> None:
        if self.hit_buckets and not isinstance(criterion, BitCriterion):
            raise InputError(f"--hit_buckets counts the hits of bits, and --criterion={name} has none")

    def choose_execution(self, seeds: int, options: ExecutionOptions, round_size: int | None) -> Execution:
        return options.resolve(default_batch_size(self.subjects, seeds), round_size)

    def default_settings(
        self, seeds: int, execution: Execution, *, timed: bool, affordable: int
    ) -> dict[str, Any]:
        from jaxcov.search.fuzz.engine import default_round_size

        round_size = default_round_size(self)
        least = self.sufficient_budget(seeds, round_size) if self.seeds_first else None
        # It never runs out of seeds, so it needs a budget: DeepHunter's 5,000 parents of 20 mutants.
        return {"round_size": round_size, "evaluations": None if timed else max(100_000, least or 0)}

    def sufficient_budget(self, seeds: int, round_size: int) -> int | None:
        return (self.scheduler.mutants + 1) * seeds + round_size

    def make_tracker(self, criteria: Mapping[str, Criterion]) -> CoverageTracker:
        return CoverageTracker.counting(criteria, BUCKETS if self.hit_buckets else ())

    def make_driver(
        self,
        trackers: Sequence[CoverageTracker],
        data: Dataset,
        seed: int,
        execution: Execution,
        round_size: int,
    ) -> Driver:
        from jaxcov.search.fuzz.engine import FuzzEngine

        return FuzzEngine(self, trackers[0], data, seed, round_size)

    def holds(self, seeds: Rows, findings: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        return self.mutator.holds(self.domain, seeds, findings)


class Picks(NamedTuple):
    ids: Ids
    entries: Entries
    quotas: Int[Array, " n"]
    key: Key


class Mutants(NamedTuple):
    entries: Entries
    parent: Int[Any, " b"]  # −1 for a seed
    mutation: Int[Any, " b"]
    valid: Bool[Any, " b"]


class Assessment(NamedTuple):
    expected: Any
    answers: Shaped[Array, "b models ..."]
    fails: Flags  # beyond rounding
    passes: Flags  # a near tie does neither
    finite: Flags
    fingerprint: Keys
    seen: list[Any]  # by each criterion
    counts: Flags  # its neurons are finite


class FuzzState(NamedTuple):
    corpus: Corpus
    schedule: Any
    coverage: list[State]
    failures: KeySet
    key: Key


class Report(NamedTuple):
    counted: Flags  # valid, and within the budget
    kept: Flags
    failed: Flags
    new_failure: Flags
    novel: Flags


def mutate(fuzz: Fuzz, picks: Picks) -> Mutants:
    parents, most, lanes = fuzz.layout
    each = hashing.bits(picks.key, (parents,)), picks.entries.genomes, picks.quotas
    # A CPU takes them in turn, so that none waits for the parent that needs most draws.
    made = lax.map(
        lambda own: fuzz.mutator(own[0], own[1], own[2], most),
        each,
        batch_size=parents if fuzz.side_by_side else None,
    )
    genomes, mutation, valid = jax.tree.map(lambda rows: rows.reshape(parents * most, *rows.shape[2:]), made)
    expected, root, ids = jax.tree.map(
        lambda rows: rows.repeat(most, axis=0), (*picks.entries[1:], picks.ids)
    )
    mutants = Mutants(Entries(genomes, expected, root), ids, mutation, valid)
    if parents * most == lanes:
        return mutants
    (rows,) = jnp.nonzero(valid, size=lanes)
    return jax.tree.map(lambda part: part[rows], mutants)._replace(valid=jnp.arange(lanes) < valid.sum())


def assess(fuzz: Fuzz, criteria: list[Criterion], mutants: Mutants) -> Assessment:
    genomes, given, _ = mutants.entries
    x, oracle = fuzz.mutator.inputs(fuzz.domain, genomes), fuzz.oracle
    probe = Probe.of(need for criterion in criteria for need in criterion.needs)
    traces = [fuzz.subjects[0](x, reductions=probe.reductions), *(rival(x) for rival in fuzz.subjects[1:])]
    reading, zeros = probe(traces[0]), jnp.zeros(len(x), jnp.float32)
    expected = select_rows(mutants.parent < 0, oracle.expectation(traces, given), given)
    return Assessment(
        expected,
        oracle.answers(traces, expected),
        oracle.fails(traces, zeros + TIE, expected) & fuzz.mutator.fair(genomes),
        ~oracle.fails(traces, zeros, expected) & reading[FINITE],
        finite(traces),
        hashing.fingerprints(fuzz.mutator.identity(genomes)),
        [criterion.observe(reading) for criterion in criteria],
        reading[FINITE],
    )


def _pick(fuzz: Fuzz, schedule: Any, corpus: Corpus, key: Key, wanted: Flags) -> tuple[Any, Ids, Flags]:
    if not fuzz.seeds_first:
        return fuzz.scheduler.pick(schedule, corpus, key, wanted)
    done = ((corpus.picks > 0) & (jnp.arange(len(corpus.picks)) < corpus.seeds)).sum(dtype=jnp.int32)
    seeds, opening = done + jnp.arange(len(wanted), dtype=jnp.int32), done < corpus.seeds
    schedule, ids, picked = fuzz.scheduler.pick(schedule, corpus, key, wanted & ~opening)
    return (
        schedule,
        jnp.where(opening, seeds, ids),
        jnp.where(opening, wanted & (seeds < corpus.seeds), picked),
    )


def advance(
    fuzz: Fuzz,
    criteria: list[Any],
    state: FuzzState,
    mutants: Mutants,
    found: Assessment,
    budget: Int[Array, ""],
    picking: Bool[Array, ""],
) -> tuple[FuzzState, Report, Picks]:
    """Takes the mutants in order, as a loop over one at a time would, and picks the parents of a later batch.

    A failure is not queued. Unless `every_test`, it adds no coverage, and the first criterion alone guides.
    """
    is_seed = mutants.parent < 0
    counted = mutants.valid & (is_seed | (mutants.valid.cumsum() <= budget))
    failed, passed = counted & found.fails & ~is_seed, counted & found.passes
    tests = counted & found.finite & ~is_seed if fuzz.every_test else passed
    coverage, novel = update_all(
        criteria, state.coverage, found.seen, tests, len(criteria) if fuzz.every_test else 1
    )
    scheduler: Any = fuzz.scheduler
    schedule = state.schedule
    kept = passed & (is_seed if fuzz.every_test else novel | is_seed | jnp.logical_not(fuzz.guided))
    if scheduler.targeted:
        losses = jnp.hstack(
            [c.losses(seen) for c, seen in zip(criteria, found.seen, strict=True) if c.targeted]
        )
        schedule, kept = scheduler.admitted(schedule, state.corpus, losses, tests, passed, kept)
    failures, new_failure = keyset.insert(state.failures, found.fingerprint, failed)
    schedule = scheduler.told(schedule, state.corpus, jnp.where(mutants.valid, mutants.parent, -1), kept)
    corpus = state.corpus.added(mutants.entries._replace(expected=found.expected), kept)

    key, for_picks, for_mutants = hashing.bits(hashing.folded(state.key, corpus.queued), (3,))
    wanted = jnp.full(fuzz.layout.parents, picking & (corpus.queued > 0))
    schedule, ids, picked = _pick(fuzz, schedule, corpus, for_picks, wanted)
    parents = corpus.get(ids)
    corpus = corpus._replace(picks=corpus.picks.at[corpus.slots(ids)].add(picked.astype(jnp.int32)))
    quotas = fuzz.scheduler.quotas(picked, lambda: fuzz.mutator.potential(parents.genomes))
    state = FuzzState(corpus, schedule, coverage, failures, key)
    return (
        state,
        Report(counted, kept, failed, new_failure, novel),
        Picks(jnp.maximum(ids, 0), parents, quotas, for_mutants),
    )
