"""The gradient engine: each slot searches from one seed, and is refilled from a queue when it ends.

The queue holds two rounds of seeds, so that slots need not drain while the host confirms the older one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped

from jaxcov.core.buffers import make_zeros, select_rows, take_rows
from jaxcov.core.engine import Engine, EngineState
from jaxcov.search.confirmation import realise_bytes
from jaxcov.search.gradient.step import Assignment, Memos, Progress, Search, compute_memos, step
from jaxcov.search.gradient.update_rules import IDLE, RUNNING
from jaxcov.search.oracles import Expected

NO_BUDGET = 2**30  # evaluations, more than two rounds are taken to spend

_LEAST_SHARDS = 2  # that stay busy while searches are parked
_LEAST_BUSY = 0.7  # a shard is refilled early once less than this share of its running slots is left


class Outcomes(NamedTuple):
    """How each search of a round ended. Until then, `expected` and `change` hold what it starts from."""

    status: Int[Any, " seeds"]
    evaluations: Int[Any, " seeds"]
    steps: Int[Any, " seeds"]
    expected: Expected
    change: Shaped[Any, "seeds values"]  # or the changed input, if the engine `makes_bytes`


class SeedRound(NamedTuple):
    """Seeds that wait or are under way. The arrays have one capacity in every round."""

    assignments: Assignment  # with packed seeds; a goal's leaf with one row is every seed's
    outcomes: Outcomes
    size: Int[Any, ""]
    resumed: Int[Any, ""]  # the first so many go on from an earlier change
    parity: Int[Any, ""]  # tells the two open rounds apart
    admitted: Int[Any, ""] = np.int32(0)
    ended: Int[Any, ""] = np.int32(0)
    spent: Int[Any, ""] = np.int32(0)  # evaluations of the searches that have ended


class Searches(NamedTuple):
    """The search that each slot of a batch holds."""

    parity: Int[Any, " b"]
    place: Int[Any, " b"]  # in its round
    assignments: Assignment
    progress: Progress

    @property
    def running(self) -> Bool[Array, " b"]:
        return self.progress.status == RUNNING

    def vacate(self, slots: Bool[Any, "*b"]) -> "Searches":
        return self._replace(
            progress=self.progress._replace(status=jnp.where(slots, IDLE, self.progress.status))
        )


class GradientState(NamedTuple):
    rounds: tuple[SeedRound, ...]  # two, the older first
    parked: Searches  # those of a shard that has gone idle, until the others have room for them
    busy_shards: Int[Any, ""] = np.int32(0)
    budget: Int[Any, ""] = np.int32(NO_BUDGET)  # no seed is admitted once both rounds have spent this much
    closing: Bool[Any, ""] = np.False_  # every slot ends at its next exchange


class SlotBatch(NamedTuple):
    searches: Searches
    steps_left: Int[Any, ""]
    running_at_first: Int[Any, ""]


class GradientEngine(Engine):
    """Takes a burst of steps on each batch of slots, and then refills those that have ended."""

    search: Search  # with lowered models and a centred domain
    burst: int  # the most steps between two refills
    batch_size: int = struct.field(pytree_node=False)
    makes_bytes: bool = struct.field(pytree_node=False)

    @property
    def period(self) -> int:
        return self.burst

    def init(self, rounds: tuple[SeedRound, ...], shards: int) -> EngineState:
        """Returns the state in which every slot is idle."""
        blank = make_zeros(jax.eval_shape(self._start, rounds[0], np.zeros(self.batch_size, np.int32)))
        idle = SlotBatch(blank, np.int32(0), np.int32(0))
        return EngineState.create(GradientState(rounds, blank), idle, shards)

    def is_busy(self, shard: SlotBatch) -> Bool[Array, ""]:
        return (shard.steps_left > 0) & (shard.searches.running.sum() > _LEAST_BUSY * shard.running_at_first)

    def prepare(self, shard: SlotBatch) -> Memos:
        return compute_memos(self.search, shard.searches.assignments)

    def advance(self, shard: SlotBatch, scratch: Memos) -> tuple[SlotBatch, Memos]:
        progress, memos = step(self.search, shard.searches.assignments, shard.searches.progress, scratch)
        searches = shard.searches._replace(progress=progress)
        return shard._replace(searches=searches, steps_left=shard.steps_left - 1), memos

    def _start(self, source: SeedRound, places: Int[Array, " b"]) -> Searches:
        """Returns those searches of a round as they begin."""
        search, zeros = self.search, jnp.zeros_like(places)
        assignments, expected = jax.tree.map(
            lambda leaf: jnp.asarray(leaf).at[places].get(mode="clip"),
            (source.assignments, source.outcomes.expected),
        )
        seed, resumed = assignments.seed.astype(jnp.float32), places < source.resumed
        change = jnp.zeros_like(seed)
        if search.queue_l2 is not None:
            change = select_rows(resumed, jnp.asarray(source.outcomes.change)[places], change)
        memories = take_rows(
            jax.tree.map(
                jnp.asarray, (search.objective.memory(1), search.constraint.memory(search.domain, 1))
            ),
            zeros,
        )
        # A resumed search counts from 1, which shows that its input is no seed.
        progress = Progress(change, expected, zeros, zeros + resumed, zeros + RUNNING, *memories)
        return Searches(zeros + source.parity, places, assignments._replace(seed=seed), progress)

    def _retire(self, state: GradientState, searches: Searches, ends: Bool[Array, " b"]) -> GradientState:
        progress = self.search.constraint.salvage(searches.progress)
        change = progress.change
        if self.makes_bytes:
            change = realise_bytes(self.search.domain, searches.assignments.seed, change)
        ended = Outcomes(progress.status, progress.evaluations, progress.steps, progress.expected, change)

        def record(source: SeedRound) -> SeedRound:
            own = ends & (searches.parity == source.parity)
            places = jnp.where(own, searches.place, len(source.outcomes.status))
            return source._replace(
                outcomes=jax.tree.map(
                    lambda old, new: jnp.asarray(old).at[places].set(new, mode="drop"), source.outcomes, ended
                ),
                ended=source.ended + own.sum(),
                spent=source.spent
                + jnp.where(own, progress.evaluations - (searches.place < source.resumed), 0).sum(),
            )

        return state._replace(rounds=tuple(map(record, state.rounds)))

    def _admits(self, state: GradientState) -> Bool[Array, ""]:
        spent = state.rounds[0].spent + state.rounds[1].spent
        return ~state.closing & ((state.budget == NO_BUDGET) | (spent < state.budget))

    def _admit(self, state: GradientState, searches: Searches) -> tuple[GradientState, Searches]:
        """Begins the next seeds in the free slots."""
        rounds, admits = [], self._admits(state)
        for source in state.rounds:
            free = ~searches.running & admits
            places = source.admitted + free.cumsum(dtype=jnp.int32) - 1
            begins = free & (places < source.size)
            searches = select_rows(begins, self._start(source, places), searches)
            rounds.append(source._replace(admitted=source.admitted + begins.sum()))
        return state._replace(rounds=tuple(rounds)), searches

    def _adopt(
        self, parked: Searches, searches: Searches, free: Bool[Array, " b"]
    ) -> tuple[Searches, Searches]:
        """Moves as many parked searches as fit into the free slots."""
        (places,), ranks = jnp.nonzero(parked.running, size=self.batch_size), free.cumsum() - 1
        searches = select_rows(
            free & (ranks < parked.running.sum()), take_rows(parked, places[ranks]), searches
        )
        return parked.vacate(parked.running.cumsum() <= free.sum()), searches

    def exchange(self, shared: GradientState, shard: SlotBatch) -> tuple[GradientState, SlotBatch]:
        searches, was_busy = shard.searches, shard.running_at_first > 0
        ends = (searches.progress.status != IDLE) & (~searches.running | shared.closing)
        state, searches = self._retire(shared, searches, ends), searches.vacate(ends)
        parked, searches = self._adopt(state.parked, searches, ~searches.running & was_busy)
        state, searches = self._admit(state, searches)

        # A batch with empty slots costs as much as a full one, so a shard goes idle if the others have room.
        others, under_way = (
            state.busy_shards - was_busy,
            sum(own.admitted - own.ended for own in state.rounds),
        )
        parks = (others >= _LEAST_SHARDS) & (under_way <= others * self.batch_size) & ~state.closing
        parks &= ~parked.running.any() & ~searches.running.all()
        parked, searches = select_rows(parks[None], searches, parked), searches.vacate(parks)
        running = searches.running.sum()
        state = state._replace(parked=parked, busy_shards=others + (running > 0))
        return state, SlotBatch(searches, self.burst, running)

    def can_continue(self, shared: GradientState) -> Bool[Array, ""]:
        older = shared.rounds[0]
        return (older.ended < older.admitted) | ((older.admitted < older.size) & self._admits(shared))
