"""The gradient engine: each slot searches from one seed, and is refilled from a queue when it ends.

The queue holds two rounds of seeds, so that slots need not drain while the host confirms the older one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.core.buffers import make_zeros, select_rows, take_rows
from jaxcov.core.engine import Engine, EngineState
from jaxcov.search.confirmation import realise_bytes
from jaxcov.search.gradient.step import Assignment, Memos, Progress, Search, remember, step
from jaxcov.search.gradient.update_rules import IDLE, RUNNING
from jaxcov.search.oracles import Expected

NO_BUDGET = 2**30  # evaluations, more than two rounds are taken to spend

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


class SeedQueue(NamedTuple):
    rounds: tuple[SeedRound, ...]  # two, the older first
    budget: Int[Any, ""]  # no seed is admitted once both rounds have spent this much
    closing: Bool[Any, ""] = np.False_  # every slot ends at its next exchange


class SlotBatch(NamedTuple):
    parity: Int[Any, " b"]
    place: Int[Any, " b"]  # in its round
    assignments: Assignment
    progress: Progress
    steps_left: Int[Any, ""]
    least_running: Float[Any, ""]


class GradientEngine(Engine):
    search: Search  # with lowered models and a centred domain
    burst: int  # the most steps between two refills
    batch_size: int = struct.field(pytree_node=False)
    makes_bytes: bool = struct.field(pytree_node=False)

    @property
    def period(self) -> int:
        return self.burst

    def init(self, queue: SeedQueue, shards: int) -> EngineState:
        """Returns the state in which every slot is idle."""
        first = queue.rounds[0]
        blank = jax.eval_shape(self._start, first, np.zeros(self.batch_size, np.int32))
        idle = SlotBatch._make((*make_zeros(blank), np.int32(0), np.float32(0)))
        return EngineState.create(queue, idle, shards)

    def is_busy(self, shard: SlotBatch) -> Bool[Array, ""]:
        running = (shard.progress.status == RUNNING).sum()
        return (shard.steps_left > 0) & (running > 0) & (running >= shard.least_running)

    def prepare(self, shard: SlotBatch) -> Memos:
        return remember(self.search, shard.assignments)

    def advance(self, shard: SlotBatch, scratch: Memos) -> tuple[SlotBatch, Memos]:
        progress, memos = step(self.search, shard.assignments, shard.progress, scratch)
        return shard._replace(progress=progress, steps_left=shard.steps_left - 1), memos

    def _start(self, source: SeedRound, places: Int[Array, " b"]) -> tuple[Any, ...]:
        """Returns the first four fields of a `SlotBatch` whose slots begin those searches of a round."""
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
        return zeros + source.parity, places, assignments._replace(seed=seed), progress

    def _retire(self, queue: SeedQueue, shard: SlotBatch, ends: Bool[Array, " b"]) -> list[SeedRound]:
        progress = self.search.constraint.salvage(shard.progress)
        change = progress.change
        if self.makes_bytes:
            change = realise_bytes(self.search.domain, shard.assignments.seed, change)
        ended = Outcomes(progress.status, progress.evaluations, progress.steps, progress.expected, change)

        def record(source: SeedRound) -> SeedRound:
            own = ends & (shard.parity == source.parity)
            places = jnp.where(own, shard.place, len(source.outcomes.status))
            return source._replace(
                outcomes=jax.tree.map(
                    lambda old, new: jnp.asarray(old).at[places].set(new, mode="drop"), source.outcomes, ended
                ),
                ended=source.ended + own.sum(),
                spent=source.spent
                + jnp.where(own, progress.evaluations - (shard.place < source.resumed), 0).sum(),
            )

        return list(map(record, queue.rounds))

    def _admits(self, queue: SeedQueue) -> Bool[Array, ""]:
        spent = queue.rounds[0].spent + queue.rounds[1].spent
        return ~queue.closing & ((queue.budget == NO_BUDGET) | (spent < queue.budget))

    def exchange(self, shared: SeedQueue, shard: SlotBatch) -> tuple[SeedQueue, SlotBatch]:
        status = shard.progress.status
        ends = (status != IDLE) & ((status != RUNNING) | shared.closing)
        rounds = self._retire(shared, shard, ends)
        slots = *shard[:3], shard.progress._replace(status=jnp.where(ends, IDLE, status))
        free = (ends | (status == IDLE)) & self._admits(shared._replace(rounds=tuple(rounds)))
        for index, source in enumerate(rounds):
            places = source.admitted + free.cumsum(dtype=jnp.int32) - 1
            begins = free & (places < source.size)
            slots, free = select_rows(begins, self._start(source, places), slots), free & ~begins
            rounds[index] = source._replace(admitted=source.admitted + begins.sum())
        least_running = _LEAST_BUSY * (slots[3].status == RUNNING).sum()
        return shared._replace(rounds=tuple(rounds)), SlotBatch(*slots, self.burst, least_running)

    def can_continue(self, shared: SeedQueue) -> Bool[Array, ""]:
        older = shared.rounds[0]
        return (older.ended < older.admitted) | ((older.admitted < older.size) & self._admits(shared))
