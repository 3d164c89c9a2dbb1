"""The fuzz engine. Each shard mutates and runs one batch, and the corpus takes the batches in order.

So a batch's parents come from the corpus as it stood one step earlier. With one shard of one parent's
mutants that is the papers' loop.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jaxcov.core.buffers import Buffer, make_zeros, map_batches, take_rows
from jaxcov.core.engine import Engine, EngineState, cast_like
from jaxcov.coverage import keyset
from jaxcov.coverage.criterion import Criterion, State
from jaxcov.coverage.keyset import KeySet
from jaxcov.coverage.tracker import all_have_room, reserve_all, update_all
from jaxcov.data.dataset import FixedInputs
from jaxcov.search import hashing
from jaxcov.search.fuzz.batch import Assessment, Flags, FuzzParts, Mutants, Parents, assess, mutate
from jaxcov.search.fuzz.corpus import Corpus, Entries
from jaxcov.search.fuzz.schedulers import BatchLayout
from jaxcov.search.hashing import Key

# The phases: running seeds for their answers alone, queuing those that pass, and mutating.
CHECKING, SEEDING, FUZZING = np.arange(3, dtype=np.int32)

ROUND_BATCHES = 512  # the most in one round
_BARREN_BATCHES = 64  # in a row without a valid mutant, after which nothing is left to try
_HELD_BYTES, _HELD_BATCHES = 2**24, 64  # the most findings that wait for the host
_HELD_FAILURES = 512  # at first, for each row of a batch: many, since a larger set is compiled anew


class RoundCounts(NamedTuple):
    seeds: Any = 0
    evaluations: Any = 0
    findings: Any = 0
    not_finite: Any = 0
    already_failing: Any = 0
    duplicates: Any = 0
    queued: Any = 0


class Shard(NamedTuple):
    parents: Parents
    mutants: Mutants  # theirs or, if no parent has a quota, seeds
    assessment: Assessment
    assessed: Int[Any, ""]  # rows so far
    busy: Bool[Any, ""]


class SeedFeed(NamedTuple):
    """The seeds that are to go through the models, and what those said. Each waits in its row's slot."""

    rows: Int[Any, " seeds"]
    size: Int[Any, ""]  # the `rows` that are in use,
    dealt: Int[Any, ""]  # those that have gone to a shard,
    absorbed: Int[Any, ""]  # and those that have come back
    answers: Shaped[Any, "seeds models ..."]
    finite_neurons: Bool[Any, " seeds"]


class Log(NamedTuple):
    """What has happened in the round so far."""

    counts: Int[Any, " 7"]  # in the order of `RoundCounts`
    findings: Buffer  # of mutants, their answers, and whether their outputs are finite
    lineage: Buffer  # of the parent and the mutation of each queued mutant
    suite: Buffer | None  # of the entries that met a new condition, if every test counts


class FuzzState(NamedTuple):
    phase: Int[Any, ""]
    feed: SeedFeed
    corpus: Corpus
    schedule: Any
    coverage: list[State]
    failures: KeySet  # the fingerprints of all findings
    key: Key
    mutated: Bool[Any, " seeds"]  # by entry
    barren: Int[Any, ""]  # batches in a row without a valid mutant
    budget: Int[Any, ""]  # the evaluations that this round may count,
    due: Int[Any, ""]  # and those after which it ends
    log: Log


class FuzzEngine(Engine):
    parts: FuzzParts
    criteria: list[Criterion]
    fixed: FixedInputs  # of every seed
    layout: BatchLayout = struct.field(pytree_node=False)
    shards: int = struct.field(pytree_node=False)
    piece_size: int = struct.field(pytree_node=False)  # the rows of a batch that one `advance` runs
    model_rows: int = struct.field(pytree_node=False)  # those of them that the models take at once
    at_once: bool = struct.field(pytree_node=False)  # a batch's parents are mutated together, not in turn

    @property
    def period(self) -> int:
        return self.layout.batch_size // self.piece_size

    @property
    def under_way(self) -> int:
        return self.layout.batch_size * self.shards

    def init(self, key: Key, slots: Entries, seeds: int, coverage: list[State]) -> EngineState:
        """Returns the idle state for a corpus with these `slots`, of which the first hold the `seeds`."""
        (count, _, batch_size), zero = self.layout, np.int32(0)
        ids, numbers = np.zeros(count, np.int32), np.zeros(batch_size, np.int32)
        mutants = Mutants(make_zeros(slots, batch_size), numbers, numbers, numbers > 0)
        piece = take_rows(mutants, slice(self.model_rows))
        assessment = make_zeros(
            jax.eval_shape(assess, self.parts, self.criteria, piece, self.fixed), batch_size
        )
        shard = Shard(Parents(ids, make_zeros(slots, count), ids, key), mutants, assessment, zero, np.False_)

        finding = mutants, assessment.answers, assessment.finite_outputs
        affordable = _HELD_BYTES // sum(leaf[0].nbytes for leaf in jax.tree.leaves(finding))
        held = min(affordable, _HELD_BATCHES * batch_size) + self.under_way
        log = Log(
            np.array(RoundCounts(), np.int32),
            Buffer.empty(finding, held),
            Buffer.empty((numbers, numbers), ROUND_BATCHES * batch_size + self.under_way),
            Buffer.empty(slots, held) if self.parts.every_test else None,
        )
        rows, answers, flags = make_zeros((numbers, assessment.answers, mutants.valid), seeds)
        conditions = [getattr(criterion, "size", 0) for criterion in self.criteria if criterion.targeted]
        shared = FuzzState(
            phase=CHECKING,
            feed=SeedFeed(rows, zero, zero, zero, answers, flags),
            corpus=Corpus.create(slots),
            schedule=self.parts.scheduler.init(len(slots.root), conditions),
            coverage=coverage,
            failures=keyset.empty(_HELD_FAILURES * batch_size),
            key=key,
            mutated=flags.copy(),
            barren=zero,
            budget=zero,
            due=zero,
            log=log,
        )
        return EngineState.create(self.reserve(shared), shard, self.shards)

    def reserve(self, state: FuzzState) -> FuzzState:
        """Returns the state with room for one more step in all that grows. It runs on the host."""
        return state._replace(
            coverage=reserve_all(self.criteria, state.coverage, self.under_way),
            failures=keyset.reserve(state.failures, self.under_way),
        )

    def is_busy(self, shard: Shard) -> Bool[Array, ""]:
        return shard.busy

    def advance(self, shard: Shard, scratch: Any) -> tuple[Shard, Any]:
        parents, start = shard.parents, shard.assessed
        mutants = lax.cond(
            (start == 0) & parents.quotas.any(),
            lambda: cast_like(
                mutate(self.parts.mutator, self.layout, parents, self.fixed, self.at_once), shard.mutants
            ),
            lambda: shard.mutants,
        )
        piece = jax.tree.map(lambda rows: lax.dynamic_slice_in_dim(rows, start, self.piece_size), mutants)
        assessment = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 0),
            shard.assessment,
            map_batches(
                lambda some: assess(self.parts, self.criteria, some, self.fixed), piece, self.model_rows
            ),
        )
        end = start + self.piece_size
        busy = (mutants.valid & (jnp.arange(len(mutants.valid)) >= end)).any()
        return Shard(parents, mutants, assessment, end, busy), scratch

    def exchange(self, shared: FuzzState, shard: Shard) -> tuple[FuzzState, Shard]:
        state, parents = self._pick_parents(self._absorb(shared, shard))
        feed, seeds = self._deal_seeds(state.feed, state.corpus)
        blank = jax.tree.map(jnp.zeros_like, shard.assessment)
        busy = parents.quotas.any() | seeds.valid.any()
        return state._replace(feed=feed), Shard(parents, seeds, blank, 0, busy)

    def can_continue(self, shared: FuzzState) -> Bool[Array, ""]:
        log, rows = shared.log, self.under_way
        has_room = [
            all_have_room(self.criteria, shared.coverage, rows),
            *(buffer.has_room(rows) for buffer in log[1:] if buffer is not None),
            keyset.has_room(shared.failures, rows),
        ]
        has_work = jnp.where(
            shared.phase == FUZZING,
            (RoundCounts(*log.counts).evaluations < shared.due) & ~self.is_exhausted(shared.barren),
            shared.feed.absorbed < shared.feed.size,
        )
        return jnp.stack([has_work, *has_room]).all()

    def is_exhausted(self, barren: Any) -> Any:
        """Tells whether so many batches without a valid mutant show that nothing is left to try."""
        return barren >= _BARREN_BATCHES + self.shards

    def _absorb(self, state: FuzzState, shard: Shard) -> FuzzState:
        """Takes a batch's rows in order, as a loop over one at a time would.

        A failure is not queued. Unless `every_test`, it adds no coverage, and only one criterion guides.
        """
        parts, found, scheduler = self.parts, shard.assessment, self.parts.scheduler
        mutants = shard.mutants._replace(entries=shard.mutants.entries._replace(expected=found.expected))
        valid, left = mutants.valid & ~shard.busy, state.budget - RoundCounts(*state.log.counts).evaluations
        is_seed, is_mutant = valid & (mutants.parent < 0), valid & (mutants.parent >= 0)
        seeded, judged = is_seed & (state.phase == SEEDING), is_mutant & (is_mutant.cumsum() <= left)
        failed, passed = judged & found.fails, (seeded | judged) & found.passes

        tests, guides = (
            (judged & found.finite_outputs, len(self.criteria)) if parts.every_test else (passed, 1)
        )
        coverage, novel = update_all(self.criteria, state.coverage, found.observed, tests, guides)
        kept = passed & (seeded if parts.every_test else seeded | novel | jnp.logical_not(parts.guided))
        schedule = state.schedule
        if scheduler.targeted:
            each: Any = zip(self.criteria, found.observed, strict=True)
            losses = jnp.hstack([criterion.losses(own) for criterion, own in each if criterion.targeted])
            schedule, kept = scheduler.admit(schedule, state.corpus, losses, tests, passed, kept)
        failures, new = keyset.insert(state.failures, found.fingerprint, failed)

        counts = RoundCounts(
            seeds=seeded,
            evaluations=judged,
            findings=new,
            not_finite=new & ~found.finite_outputs,
            already_failing=seeded & ~kept,
            duplicates=failed & ~new,
            queued=judged & kept,
        )
        log = Log(
            state.log.counts + jnp.stack(counts).sum(axis=1, dtype=jnp.int32),
            state.log.findings.append((mutants, found.answers, found.finite_outputs), new),
            state.log.lineage.append((mutants.parent, mutants.mutation), counts.queued),
            state.log.suite and state.log.suite.append(mutants.entries, novel),
        )
        # A parent without a valid mutant has had its turn too, unless the budget ended first.
        had_turn = (shard.parents.quotas > 0) & ~shard.busy & (is_mutant.sum() < left)
        ids = jnp.where(
            jnp.r_[had_turn, judged], jnp.r_[shard.parents.ids, mutants.parent], len(state.mutated)
        )
        return state._replace(
            feed=_record_seeds(state.feed, mutants.entries.root, found, is_seed),
            corpus=state.corpus.add(mutants.entries, kept),
            schedule=scheduler.record(schedule, state.corpus, jnp.where(valid, mutants.parent, -1), kept),
            coverage=coverage,
            failures=failures,
            mutated=state.mutated.at[ids].set(True, mode="drop"),
            barren=jnp.where(is_mutant.any(), 0, state.barren + (left > 0)),
            log=log,
        )

    def _pick_parents(self, state: FuzzState) -> tuple[FuzzState, Parents]:
        corpus, scheduler = state.corpus, self.parts.scheduler
        key, for_picks, for_mutants = hashing.bits(hashing.folded(state.key, corpus.queued), (3,))
        picking = (state.budget > RoundCounts(*state.log.counts).evaluations) & (corpus.queued > 0)
        wanted = jnp.full(self.layout.parents, picking)
        if self.parts.seeds_first:
            seeds = len(state.mutated)
            done = ((corpus.picks[:seeds] > 0) & (jnp.arange(seeds) < corpus.seeds)).sum(dtype=jnp.int32)
            in_turn, opening = done + jnp.arange(len(wanted), dtype=jnp.int32), done < corpus.seeds
            schedule, ids, picked = scheduler.pick(state.schedule, corpus, for_picks, wanted & ~opening)
            ids = jnp.where(opening, in_turn, ids)
            picked = jnp.where(opening, wanted & (in_turn < corpus.seeds), picked)
        else:
            schedule, ids, picked = scheduler.pick(state.schedule, corpus, for_picks, wanted)
        entries = corpus.get(ids)
        corpus = corpus._replace(picks=corpus.picks.at[corpus.slots(ids)].add(picked.astype(jnp.int32)))
        quotas = scheduler.quotas(picked, lambda: self.parts.mutator.potential(entries.genomes))
        # The key waits for the first pick, so that no mutant depends on how many seeds were checked.
        state = state._replace(corpus=corpus, schedule=schedule, key=jnp.where(picking, key, state.key))
        return state, Parents(jnp.maximum(ids, 0), entries, quotas, for_mutants)

    def _deal_seeds(self, feed: SeedFeed, corpus: Corpus) -> tuple[SeedFeed, Mutants]:
        """Takes the next seeds from their slots. Queuing one overwrites no slot that has yet to be dealt."""
        places = feed.dealt + jnp.arange(self.layout.batch_size, dtype=jnp.int32)
        valid, zeros = places < feed.size, jnp.zeros_like(places)
        entries = take_rows(corpus.entries, jnp.where(valid, feed.rows[places], 0))
        return feed._replace(dealt=feed.dealt + valid.sum()), Mutants(entries, zeros - 1, zeros, valid)


def _record_seeds(feed: SeedFeed, root: Int[Array, " b"], found: Assessment, is_seed: Flags) -> SeedFeed:
    rows = jnp.where(is_seed, root, len(feed.rows))
    return feed._replace(
        absorbed=feed.absorbed + is_seed.sum(),
        answers=feed.answers.at[rows].set(found.answers, mode="drop"),
        finite_neurons=feed.finite_neurons.at[rows].set(found.finite_neurons, mode="drop"),
    )
