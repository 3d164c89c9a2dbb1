"""One pass over any number of rows, as an engine. The rows go to the device a window at a time."""

import abc
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxcov.backends.batches import prefetch
from jaxcov.backends.execution import Execution
from jaxcov.core.buffers import join_rows, make_zeros, pad_rows, take_rows
from jaxcov.core.engine import Engine, EngineState

_WINDOW_BYTES = 2**25  # of a window's rows and outputs, unless two batches for each shard take more


class Pass(struct.PyTreeNode, metaclass=abc.ABCMeta):
    """What is done with each batch of a stream. A pytree of its parameters."""

    @abc.abstractmethod
    def observe(self, batch: Any) -> Any:
        """Does the work that needs no state, which batches do side by side."""

    def absorb(self, carry: Any, observed: Any, valid: Bool[Array, " b"]) -> tuple[Any, Any]:
        """Takes the batches in order. Returns the new carry, and an output for each row.

        Rows that are not `valid` are padding, and must leave the carry as it is.
        """
        return carry, observed

    def has_room(self, carry: Any, rows: int) -> Bool[Array, ""]:
        """Tells whether the carry can absorb this many more rows."""
        return jnp.bool_(True)

    def reserve(self, carry: Any, rows: int) -> Any:
        """Returns the carry with room for this many more rows. It runs on the host."""
        return carry


class _Window(NamedTuple):
    inputs: Any
    outputs: Any
    carry: Any
    size: Int[Any, ""]  # the rows that are not padding,
    dealt: Int[Any, ""]  # those that have gone to a shard,
    absorbed: Int[Any, ""]  # and those that have come back


class _Shard(NamedTuple):
    batch: Any
    observed: Any
    rows: Int[Any, ""]
    busy: Bool[Any, ""]


class StreamEngine(Engine):
    """Deals a window's rows to the shards, and absorbs them in the same order."""

    job: Pass
    batch_size: int = struct.field(pytree_node=False)
    shards: int = struct.field(pytree_node=False)

    def init(self, like: Any, carry: Any, window: int) -> EngineState:
        """Returns the state with an empty window, for rows with the shapes and types of `like`."""
        batch, zero = make_zeros(like, self.batch_size), np.int32(0)
        observed = jax.eval_shape(_observe, self.job, batch)
        outputs = jax.eval_shape(_absorb, self.job, carry, observed, np.zeros(self.batch_size, bool))[1]
        shared = _Window(make_zeros(like, window), make_zeros(outputs, window), carry, zero, zero, zero)
        return EngineState.create(shared, _Shard(batch, make_zeros(observed), zero, np.False_), self.shards)

    def is_busy(self, shard: _Shard) -> Bool[Array, ""]:
        return shard.busy

    def advance(self, shard: _Shard, scratch: Any) -> tuple[_Shard, Any]:
        return shard._replace(observed=_observe(self.job, shard.batch), busy=False), scratch

    def exchange(self, shared: _Window, shard: _Shard) -> tuple[_Window, _Shard]:
        def absorb() -> tuple[Any, Any]:
            valid = jnp.arange(self.batch_size) < shard.rows
            carry, outputs = _absorb(self.job, shared.carry, shard.observed, valid)
            return carry, jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, shared.absorbed, 0),
                shared.outputs,
                outputs,
            )

        carry, outputs = lax.cond(shard.rows > 0, absorb, lambda: (shared.carry, shared.outputs))
        rows = jnp.minimum(shared.size - shared.dealt, self.batch_size)
        batch = jax.tree.map(
            lambda inputs: lax.dynamic_slice_in_dim(inputs, shared.dealt, self.batch_size), shared.inputs
        )
        counts = shared.size, shared.dealt + rows, shared.absorbed + shard.rows
        return _Window(shared.inputs, outputs, carry, *counts), _Shard(batch, shard.observed, rows, rows > 0)

    def can_continue(self, shared: _Window) -> Bool[Array, ""]:
        return (shared.absorbed < shared.size) & self.job.has_room(
            shared.carry, self.batch_size * self.shards
        )


# Compiled functions, so that finding the shapes and compiling the engine trace the models once.
@jax.jit
def _observe(job: Pass, batch: Any) -> Any:
    return job.observe(batch)


@jax.jit
def _absorb(job: Pass, carry: Any, observed: Any, valid: Bool[Array, " b"]) -> tuple[Any, Any]:
    return job.absorb(carry, observed, valid)


class Stream:
    """Runs a pass over rows with the shapes and types of `like`. `rows` is about how many a call brings.

    No result depends on the loop, the shards or the windows.
    """

    def __init__(self, job: Pass, like: Any, execution: Execution, rows: int, carry: Any = ()) -> None:
        self.job, self.execution = job, execution
        engine = StreamEngine(job, execution.batch_size, execution.shards)
        one_batch = engine.init(like, carry, execution.batch_size).shared
        batch_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((one_batch.inputs, one_batch.outputs)))
        # A power of 4, so that jobs of about one size share a kernel.
        batches = 4 ** math.ceil(math.log(max(rows / execution.batch_size, 1), 4))
        batches = min(batches, max(_WINDOW_BYTES // max(batch_bytes, 1), 2 * execution.shards))
        self.window, self._no_outputs = batches * execution.batch_size, take_rows(one_batch.outputs, slice(0))
        state = engine.init(like, carry, self.window)
        self._idle_shards, self.loop = state.shards, execution.make_loop(engine, state)

    @property
    def carry(self) -> Any:
        """The carry after all rows whose outputs have been yielded. The next step uses its arrays up."""
        return self.loop.shared.carry

    @carry.setter
    def carry(self, carry: Any) -> None:
        self.loop.shared = self.loop.shared._replace(carry=carry)

    def compile(self) -> None:
        self.loop.compile()

    def run(self, take: Callable[[slice], Any], stop: int, start: int = 0) -> Iterator[tuple[int, Any]]:
        """Streams the rows `start` to `stop`, which `take` reads while the device works on earlier ones.

        Several times a second it yields the next row to be absorbed, and NumPy outputs of the rows since its
        last yield. The caller may leave at any of them.
        """

        def upload(first: int) -> tuple[int, int, Any]:
            last = min(first + self.window, stop)
            return first, last - first, self.loop.place(pad_rows(take(slice(first, last)), self.window))

        zero = np.int32(0)
        with self.loop as loop:
            for first, size, inputs in prefetch(map(upload, range(start, stop, self.window))):
                window = loop.shared._replace(inputs=inputs, size=np.int32(size), dealt=zero, absorbed=zero)
                loop.restore(EngineState(window, self._idle_shards))
                done = 0
                while done < size:
                    needs_host, before = loop.run(), done
                    done, outputs = jax.device_get((loop.shared.absorbed, loop.shared.outputs))
                    outputs = jax.tree.map(np.copy, take_rows(outputs, slice(before, done)))
                    if needs_host and done < size:
                        self.carry = self.job.reserve(self.carry, self.execution.under_way)
                    yield first + int(done), outputs

    def collect(self, take: Callable[[slice], Any], rows: int) -> Any:
        """Streams so many rows, and returns all their outputs."""
        return join_rows([self._no_outputs, *(outputs for _, outputs in self.run(take, rows))])
