"""An engine that counts the steps of Collatz's sequence for each number of a range."""

import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxcov.core.buffers import Buffer, select_rows
from jaxcov.core.engine import Engine, EngineState


class Collatz(Engine):
    last: int
    slots: int = struct.field(pytree_node=False)
    shards: int = struct.field(pytree_node=False)

    @property
    def period(self):
        return 3

    def init(self):
        zeros = np.zeros(self.slots, np.int32)
        ended = Buffer.empty((zeros, zeros), 2 * self.slots * self.shards)
        shared = {"next": np.int32(1), "done": np.int32(0), "ended": ended}
        return EngineState.create(shared, ((zeros, zeros, zeros), np.int32(0)), self.shards)

    def is_busy(self, shard):
        (_, value, _), left = shard
        return (left > 0) & (value > 1).any()

    def advance(self, shard, scratch):
        (start, value, steps), left = shard
        following = jnp.where(value > 1, jnp.where(value % 2, 3 * value + 1, value // 2), value)
        return ((start, following, steps + (value > 1)), left - 1), scratch

    def exchange(self, shared, shard):
        (start, value, steps), _ = shard
        free = value <= 1
        new = shared["next"] + free.cumsum() - 1
        new = jnp.where(new <= self.last, new, 0)
        shared = {
            "next": shared["next"] + free.sum(),
            "done": shared["done"] + (value == 1).sum(),
            "ended": shared["ended"].append((start, steps), value == 1),
        }
        return shared, (select_rows(free, (new, new, 0 * new), (start, value, steps)), self.period)

    def can_continue(self, shared):
        return (shared["done"] < self.last) & shared["ended"].has_room(self.slots * self.shards)


def drive(loop, after_each_call=lambda loop: loop):
    """Returns each number with its steps, in the order in which they ended."""
    ended = []
    while len(ended) < np.asarray(loop.engine.last):
        if loop.run():
            rows, emptied = loop.shared["ended"].drain()
            loop.shared = loop.shared | {"ended": emptied}
            ended += np.column_stack(rows).tolist()
        loop = after_each_call(loop)
    return ended
