"""The engine of `auto`: a table of slots, from which each shard takes a batch that is at one stage.

A slot is one attempt on a seed. With F families, the stages 0 to F − 1 are their attacks, the next F shrink
their failures, and the next F hold those for the host. So batches are full, and no failure is ever lost.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jaxcov.core.buffers import make_zeros, select_rows, take_rows
from jaxcov.core.engine import Engine, EngineState
from jaxcov.core.motion import Motion
from jaxcov.graph.layout import in_stages
from jaxcov.search.auto.packing import Words, count_words, unpack_rows
from jaxcov.search.auto.schedule import ALREADY_FAILING, CHANGED, BanditStats, PatienceStats, SeedQueue
from jaxcov.search.auto.slots import Families, Orders, SeedRows, StepResult
from jaxcov.search.confirmation import realise_bytes
from jaxcov.search.gradient.update_rules import FAILED, IDLE, RUNNING
from jaxcov.search.oracles import Expected

FREE, DEALT = -1, -2  # the stages of a slot that is empty, and of one that a shard has

_GRADIENT_COST = 3  # forward passes
_HEAD_START = 4  # gradients for each slot, before a later family under the same bound has its first turn
_LEAST_BATCHES = 2  # of a stage under way, beyond which only full ones are dealt
_FORWARD_STEPS = 4  # between two exchanges, each of which would be a large part of one such step
_LEAST_RUNNING = 0.75  # a batch is exchanged early once less than this share of its slots is running
_FAILURE_WORDS = 2**24  # in the failures of one round, unless half the slots take more


class SlotTable(NamedTuple):
    stage: Int[Any, " slots"]
    seed: Int[Any, " slots"]  # in the window
    number: Int[Any, " slots"]  # of the attempt
    contents: Words


class RoundState(NamedTuple):
    """The limits that the host sets for a round, and the round's counts."""

    budget: Int[Any, ""]  # evaluations, which are never exceeded
    quota: Int[Any, ""]  # evaluations, after which it only shrinks its failures
    most_attempts: Int[Any, ""]  # on a seed; with 1, none begins once the required first attempts have ended
    neurons: Int[Any, " neurons"]  # the first `uncovered` are those that a restart may wake
    uncovered: Int[Any, ""]
    evaluations: Int[Any, " families"]
    attempts: Int[Any, ""] = np.int32(0)
    has_work: Bool[Any, ""] = np.True_  # some attempt is under way or could begin
    is_running: Bool[Any, ""] = np.True_


class AutoState(NamedTuple):
    seeds: SeedRows  # a window of the data, with one batch at least
    queue: SeedQueue
    round: RoundState
    table: SlotTable
    bandit: BanditStats
    patience: PatienceStats
    dealt_batches: Int[Any, " stages"]
    dealt_slots: Int[Any, " stages"]
    reserved: Int[Any, ""] = np.int32(0)  # the most evaluations that those may take


class StageBatch(NamedTuple):
    stage: Int[Any, ""]
    places: Int[Any, " b"]  # in the table
    seed: Int[Any, " b"]
    orders: Orders
    contents: Words
    outcome: StepResult
    steps: Int[Any, ""]  # the most that it may take,
    taken: Int[Any, ""]  # and how many it has


class Failures(NamedTuple):
    change: Shaped[Any, "b values"]  # or the changed input, if the domain `is_exact_on_device`
    expected: Expected
    steps: Int[Any, " b"]
    records: list[dict[str, Any]]  # by family, and valid for its own failures
    motion: Motion | None  # if the expected answer, which is still the seed's, must follow the image


class AutoEngine(Engine):
    """Runs until a round ends, when every shard is idle and, budget permitting, every failure is shrunk."""

    families: Families
    batch_size: int = struct.field(pytree_node=False)
    shards: int = struct.field(pytree_node=False)
    apart: bool = struct.field(pytree_node=False)  # a seed may fail once in each family, or else once in all
    thorough: bool = struct.field(pytree_node=False)  # all first attempts come before any second one
    makes_bytes: bool = struct.field(pytree_node=False)
    failure_slots: int | None = struct.field(pytree_node=False, default=None)  # by default as suits a round

    @property
    def most_attempts(self) -> Int[np.ndarray, " families"]:
        return np.array([attack.most_attempts for attack in self.families.attacks], np.int32)

    @property
    def required(self) -> Bool[np.ndarray, " families"]:
        """Flags the families whose first attempts on a window's seeds come before the next window."""
        return (np.arange(len(self.families)) == 0) | self.thorough

    @property
    def _step_costs(self) -> Int[np.ndarray, " families"]:
        return np.array([1 if attack.blind else _GRADIENT_COST for attack in self.families.attacks], np.int32)

    def _count_failure_slots(self, words: int) -> int:
        """Returns how many shrunk failures end a round."""
        slots = self.batch_size * self.shards
        return self.failure_slots or max(min(_FAILURE_WORDS // words, 4 * slots), -(-slots // 2))

    def init(self, seeds: SeedRows, queue: SeedQueue, first_round: RoundState) -> EngineState:
        """Returns the state in which every slot is free."""
        count, size, slots = len(self.families), self.batch_size, self.batch_size * self.shards
        width = count_words(self.families.describe_contents(seeds))
        capacity = count * (slots + size) + self._count_failure_slots(width)
        labels = (np.full(capacity, fill, np.int32) for fill in (FREE, 0, 0))
        table = SlotTable._make((*labels, np.zeros((capacity, width), np.int32)))
        head_start = (np.arange(count) > 0) * (0 if self.apart else _HEAD_START * _GRADIENT_COST * slots)
        bandit = BanditStats(np.float32(1 + head_start), np.zeros(count, np.float32))
        dealt = (np.zeros(2 * count, np.int32) for _ in range(2))
        shared = AutoState(seeds, queue, first_round, table, bandit, PatienceStats.empty(count), *dealt)
        flags, ints, floats = (np.zeros(size, kind) for kind in (bool, np.int32, np.float32))
        orders = Orders(flags, make_zeros(seeds, size), ints, ints, np.float32(0))
        outcome = StepResult(ints, ints, ints, floats, floats)
        zero = np.int32(0)
        idle = StageBatch(zero, ints, ints, orders, table.contents[:size], outcome, zero, zero)
        return EngineState.create(shared, idle, self.shards)

    def is_busy(self, shard: StageBatch) -> Bool[Array, ""]:
        running = (shard.outcome.status == RUNNING).sum()
        return (shard.taken < shard.steps) & (running > _LEAST_RUNNING * shard.orders.valid.sum())

    def advance(self, shard: StageBatch, scratch: Any) -> tuple[StageBatch, Any]:
        contents, outcome = self.families.advance(shard.stage, shard.orders, shard.contents, shard.outcome)
        return shard._replace(contents=contents, outcome=outcome, taken=shard.taken + 1), scratch

    def _update_queue(self, queue: SeedQueue, shard: StageBatch) -> tuple[SeedQueue, Bool[Array, " b"]]:
        """Records what a step of an attack has shown, and flags the first slot to fail each seed."""
        count, outcome, seed = len(self.families), shard.outcome, shard.seed
        family, attacked = shard.stage % count, (outcome.spent > 0) & (shard.stage < count)
        failed = attacked & (outcome.status == FAILED) & queue.open[family, seed]
        wrong, nowhere = failed & (outcome.evaluations == 1), queue.open.shape[1]
        # Attempts on one seed may overlap, and fail in the same step.
        order = jnp.arange(self.batch_size, dtype=jnp.int32)
        earliest = jnp.full(nowhere, self.batch_size, jnp.int32).at[jnp.where(failed, seed, nowhere)]
        found = failed & ~wrong & (earliest.min(order, mode="drop")[seed] == order)
        affected = (jnp.arange(count) == family) | (not self.apart)
        reached = jnp.where(wrong, ALREADY_FAILING, jnp.minimum(outcome.evaluations, CHANGED)) * attacked
        distance = jnp.where(attacked & (outcome.status != RUNNING), outcome.distance, jnp.inf)
        return queue._replace(
            open=queue.open.at[:, seed].min(~(wrong[None] | (found[None] & affected[:, None]))),
            reached=queue.reached.at[family, seed].max(reached.astype(jnp.int8)),
            distance=queue.distance.at[family, seed].min(distance),
        ), found

    def _retire(self, state: AutoState, shard: StageBatch) -> AutoState:
        """Takes a shard's slots back into the table, each at its next stage."""
        count, outcome, valid = len(self.families), shard.outcome, shard.orders.valid
        family, attacks = shard.stage % count, shard.stage < count
        queue, found = self._update_queue(state.queue, shard)
        goes_on = (outcome.status == RUNNING) & (queue.open[family, shard.seed] | ~attacks)
        shrinks = attacks & (jnp.asarray(self.families.shrinking_costs)[family] > 0)
        ended = jnp.where(found | ~attacks, family + jnp.where(shrinks, count, 2 * count), FREE)
        labels = jnp.where(goes_on, shard.stage, ended).astype(jnp.int32), shard.seed, shard.orders.number
        places = jnp.where(valid, shard.places, len(state.table.stage))
        table = jax.tree.map(
            lambda old, new: old.at[places].set(new, mode="drop"),
            state.table,
            SlotTable(*labels, shard.contents),
        )
        own, own_stage = jnp.arange(count) == family, jnp.arange(2 * count) == shard.stage
        spent, slots = outcome.spent.sum(), valid.sum()
        at_once = (outcome.status == FAILED) & (outcome.evaluations == 1)
        begun = attacks & (outcome.spent > 0) & (outcome.spent == outcome.evaluations) & ~at_once
        # The first step was charged as it was dealt, so that the other shards' choices knew of it.
        later = own_stage[:count] * jnp.maximum(spent - slots, 0) * self._step_costs
        return state._replace(
            queue=queue,
            table=table,
            round=state.round._replace(
                evaluations=state.round.evaluations + own * spent,
                attempts=state.round.attempts + begun.sum(),
            ),
            bandit=state.bandit.add(later, own * found.sum()),
            patience=state.patience.add(family, outcome.needed, found & (shard.orders.number == 0)),
            dealt_batches=state.dealt_batches - own_stage * (slots > 0),
            dealt_slots=state.dealt_slots - own_stage * slots,
            reserved=state.reserved - slots * shard.steps,
        )

    def _limit_attempts(self, state: AutoState) -> Int[Array, " families"]:
        """Returns the most attempts that each family may make on a seed for now."""
        lacking = in_stages(jnp.any, state.queue.lacks_first_attempt, 1)
        most = state.round.most_attempts
        while_lacking = jnp.minimum(most, 1) if self.thorough else most
        most = jnp.where((lacking & self.required).any(), while_lacking, jnp.where(most == 1, 0, most))
        return jnp.minimum(self.most_attempts, most)

    def _choose_stage(self, state: AutoState, ready: Int[Array, " families"]) -> tuple[Array, ...]:
        """Returns the next batch's stage, slots and steps, and whether any attack has work left."""
        count, size, table = len(self.families), self.batch_size, state.table
        stages = jnp.arange(FREE, 3 * count, dtype=jnp.int32)[:, None]
        free, waiting, shrunk = jnp.split((table.stage[None] == stages).sum(axis=1), [1, 1 + 2 * count])
        live, spent = waiting + state.dealt_slots, state.round.evaluations.sum()
        left, under_way = state.round.budget - spent - state.reserved, live[:count].sum()
        # The end of the budget goes to attempts under way, since a new one only judges its seed at first.
        ready = jnp.where(under_way > 0, jnp.clip((left - under_way) // 2, 0, ready), ready)
        has_work = live[:count] + ready > 0
        # Failures are shrunk while there are evaluations left to do that with.
        owed = (live[count:] * self.families.shrinking_costs).sum()
        is_full = shrunk.sum() >= self._count_failure_slots(table.contents.shape[1])
        is_short = (owed > 0) & (left < owed + size * self.shards)
        pauses = (spent >= state.round.quota) | is_full | is_short | ~has_work.any()
        # A batch with empty slots costs as much as a full one, so it waits while others may fill it.
        available = waiting + jnp.pad(jnp.minimum(ready, free), (0, count))
        is_ready = (available >= size) | ((available > 0) & (state.dealt_batches < _LEAST_BATCHES))
        shrinks = is_ready[count:] & (pauses | (waiting[count:] >= size))
        family = state.bandit.choose_family(has_work, apart=self.apart)
        stage = jnp.where(shrinks.any(), count + shrinks.argmax(), family).astype(jnp.int32)
        deals = shrinks.any() | (is_ready[family] & ~pauses)
        is_forward = (stage >= count) | (jnp.asarray(self._step_costs)[family] == 1)
        steps = jnp.where(is_forward, (left - owed) // (size * self.shards), 1).clip(1, _FORWARD_STEPS)
        return stage, deals * jnp.minimum(available[stage], left).clip(0, size), steps, has_work.any()

    def _deal(self, state: AutoState, shard: StageBatch) -> tuple[AutoState, StageBatch]:
        """Fills a shard with the slots that wait at one stage, and with new attempts in any room left."""
        count, size, table, queue = len(self.families), self.batch_size, state.table, state.queue
        most_attempts = self._limit_attempts(state)
        stage, slots, steps, has_work = self._choose_stage(state, queue.count_ready(most_attempts))
        family, order = stage % count, jnp.arange(size, dtype=jnp.int32)
        merit, places = lax.top_k(
            (2 * (table.stage == stage) + (table.stage == FREE)).astype("float32"), size
        )
        valid, waited = order < slots, merit == 2
        new = take_rows(queue.choose_attempts(family, most_attempts, size), order - waited.sum())
        seed, number = jnp.where(
            waited[None], jnp.stack([table.seed, table.number])[:, places], jnp.stack(new)
        )
        seeds = take_rows(state.seeds, seed)
        draw = seeds.make_keys(number)[:, 2] % state.round.uncovered.astype(jnp.uint32)
        orders = Orders(valid, seeds, number, state.round.neurons[draw], state.patience.estimate(family))
        contents = table.contents.at[jnp.where(waited, places, len(table.stage))].get(
            mode="fill", fill_value=0
        )
        outcome = shard.outcome._replace(status=jnp.where(valid, RUNNING, IDLE), spent=0 * order)

        own_stage = jnp.arange(2 * count) == stage
        dealt_slots = state.dealt_slots + own_stage * slots
        return state._replace(
            queue=queue._replace(attempts=queue.attempts.at[family, seed].add(valid & ~waited)),
            table=table._replace(
                stage=table.stage.at[jnp.where(valid, places, len(table.stage))].set(DEALT, mode="drop")
            ),
            round=state.round._replace(has_work=has_work, is_running=dealt_slots.any()),
            bandit=state.bandit.add(own_stage[:count] * slots * self._step_costs, 0),
            dealt_batches=state.dealt_batches + own_stage * (slots > 0),
            dealt_slots=dealt_slots,
            reserved=state.reserved + slots * steps,
        ), StageBatch(stage, places, seed, orders, contents, outcome, steps, 0)

    def exchange(self, shared: AutoState, shard: StageBatch) -> tuple[AutoState, StageBatch]:
        return self._deal(self._retire(shared, shard), shard)

    def can_continue(self, shared: AutoState) -> Bool[Array, ""]:
        return shared.round.is_running

    def read_failures(self, seeds: SeedRows, table: SlotTable, places: Int[Array, " b"]) -> Failures:
        """Returns the failures that these slots hold."""
        families, seeds = self.families, take_rows(seeds, table.seed[places])
        progress = unpack_rows(table.contents[places], families.describe_contents(seeds)).progress
        change = progress.change
        if self.makes_bytes:
            change = realise_bytes(families.searches[0].domain, seeds.x.astype(jnp.float32), change)
        records, motion = [], None
        for family, attack in enumerate(families.attacks):
            memory = families.read_memory(family, seeds, progress)
            records.append(attack.record(memory))
            own = families.find_motion(family, progress.change, memory)
            is_own = table.stage[places] % len(families) == family
            motion = own if motion is None else select_rows(is_own, own, motion)
        return Failures(change, progress.expected, progress.steps, records, motion)
