"""One pass over any number of rows, as an engine. The rows go to the device a window at a time."""

import abc
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxcov.backends.batches import prefetch, round_up_capacity, workers
from jaxcov.backends.execution import HOST, Execution
from jaxcov.core.buffers import join_rows, make_zeros, pad_rows, take_rows
from jaxcov.core.engine import Engine, EngineState
from jaxcov.core.pytree import PyTreeNode

# Of a window's rows and outputs, unless two batches for each shard take more. The device loop needs long
# windows for few dispatches, while the host loop starts sooner on short ones.
_DEVICE_WINDOW_BYTES, _HOST_WINDOW_BYTES = 2**25, 2**21
_SHARD_BYTES = 2**27  # of all shards, unless one for each core or device takes more


class Pass(PyTreeNode, metaclass=abc.ABCMeta):
    """The work that a stream does on each batch. It is a pytree of its parameters."""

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
    """The rows on the device. Shards may still hold rows of the window before, so that none waits."""

    inputs: Any
    outputs: Any  # of the rows that were absorbed since these inputs came
    carry: Any
    counts: Int[Any, " 4"]


# The places in `counts`, which is one array since the host sets it for each window.
_SIZE = 0  # the window's rows that are not padding,
_DEALT = 1  # those that have gone to a shard,
_ABSORBED = 2  # the rows in `outputs`,
_DUE = 3  # and how many those must be at the end: 0 in any window but the last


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
        batch = make_zeros(like, self.batch_size)
        observed, outputs = _try_batch.eval_shape(self.job, carry, batch)
        shard = _Shard(batch, observed, np.int32(0), np.False_)
        # Zeros that were never written take no memory, unlike stacked ones.
        shards = jax.tree.map(lambda leaf: np.zeros((self.shards, *leaf.shape), leaf.dtype), shard)
        state = EngineState(_Window(like, outputs, carry, np.zeros(4, np.int32)), shards)
        return self.resize(state, window)

    def resize(self, state: EngineState, window: int) -> EngineState:
        """Returns the state with an empty window of so many rows."""
        inputs = make_zeros(state.shared.inputs, window)
        outputs = make_zeros(state.shared.outputs, window + self.batch_size * self.shards)
        return state._replace(shared=state.shared._replace(inputs=inputs, outputs=outputs))

    def is_busy(self, shard: _Shard) -> Bool[Array, ""]:
        return shard.busy

    def advance(self, shard: _Shard, scratch: Any) -> tuple[_Shard, Any]:
        return shard._replace(observed=_observe(self.job, shard.batch), busy=False), scratch

    def exchange(self, shared: _Window, shard: _Shard) -> tuple[_Window, _Shard]:
        size, dealt, absorbed, due = shared.counts

        def absorb() -> tuple[Any, Any]:
            valid = jnp.arange(self.batch_size) < shard.rows
            carry, outputs = _absorb(self.job, shared.carry, shard.observed, valid)
            return carry, jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, absorbed, 0),
                shared.outputs,
                outputs,
            )

        carry, outputs = lax.cond(shard.rows > 0, absorb, lambda: (shared.carry, shared.outputs))
        rows = jnp.minimum(size - dealt, self.batch_size)
        batch = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, dealt, self.batch_size), shared.inputs)
        counts = jnp.stack([size, dealt + rows, absorbed + shard.rows, due])
        return _Window(shared.inputs, outputs, carry, counts), _Shard(batch, shard.observed, rows, rows > 0)

    def can_continue(self, shared: _Window) -> Bool[Array, ""]:
        return _has_work(shared.counts) & self.job.has_room(shared.carry, self.batch_size * self.shards)


def _has_work(counts: Int[Any, " 4"]) -> Any:
    return (counts[_DEALT] < counts[_SIZE]) | (counts[_ABSORBED] < counts[_DUE])


# Compiled functions, so that finding the shapes and compiling the engine trace the models once.
@jax.jit
def _observe(job: Pass, batch: Any) -> Any:
    return job.observe(batch)


@jax.jit
def _absorb(job: Pass, carry: Any, observed: Any, valid: Bool[Array, " b"]) -> tuple[Any, Any]:
    return job.absorb(carry, observed, valid)


@jax.jit
def _try_batch(job: Pass, carry: Any, batch: Any) -> tuple[Any, Any]:
    observed, valid = _observe(job, batch), jnp.zeros(len(jax.tree.leaves(batch)[0]), bool)
    return observed, _absorb(job, carry, observed, valid)[1]


def _count_window_batches(execution: Execution, rows: int, row_bytes: int) -> int:
    batches = round_up_capacity(-(-rows // execution.batch_size))
    room = _HOST_WINDOW_BYTES if execution.loop == HOST else _DEVICE_WINDOW_BYTES
    batches = min(batches, max(room // (row_bytes * execution.batch_size), 2 * execution.shards))
    return -(-batches // execution.shards) * execution.shards  # whole steps, which leave no shard idle


class Stream:
    """Runs a pass over rows with the shapes and types of `like`. `rows` is about how many a call brings.

    No result depends on the loop, the shards or the windows.
    """

    def __init__(self, job: Pass, like: Any, execution: Execution, rows: int, carry: Any = ()) -> None:
        engine = StreamEngine(job, execution.batch_size, execution.shards)
        state = engine.init(like, carry, 1)
        fitting = _SHARD_BYTES // sum(leaf[:1].nbytes for leaf in jax.tree.leaves(state.shards))
        if (shards := max(fitting, workers(), jax.device_count())) < execution.shards:
            execution, engine = execution._replace(shards=shards), engine.replace(shards=shards)
            state = state._replace(shards=take_rows(state.shards, slice(shards)))
        self.job, self.execution = job, execution
        row_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(state.shared[:2]))
        self.window = _count_window_batches(execution, rows, max(row_bytes, 1)) * execution.batch_size
        self._no_outputs = take_rows(state.shared.outputs, slice(0))
        self._idle_shards, self._is_idle = state.shards, True
        self.loop = execution.make_loop(engine, engine.resize(state, self.window))

    @property
    def carry(self) -> Any:
        """The carry after all rows whose outputs have been yielded. The next step uses its arrays up."""
        return self.loop.shared.carry

    @carry.setter
    def carry(self, carry: Any) -> None:
        self.loop.shared = self.loop.shared._replace(carry=carry)

    def compile(self) -> None:
        self.loop.compile()

    def run(
        self, take: Callable[[slice], Any], stop: int, start: int = 0
    ) -> Generator[tuple[int, Any], None, None]:
        """Streams the rows `start` to `stop`, which `take` reads while the device works on earlier ones.

        Several times a second it yields the next row to be absorbed, and NumPy outputs of the rows since its
        last yield. The caller may leave at any of them.
        """

        def upload(first: int) -> tuple[int, int, Any]:
            last = min(first + self.window, stop)
            return first, last, self.loop.place(pad_rows(take(slice(first, last)), self.window, repeat=True))

        if not self._is_idle:
            self.loop.restore(EngineState(self.loop.shared, self._idle_shards))
        self._is_idle, done = False, start
        with self.loop as loop:
            for first, last, inputs in prefetch(map(upload, range(start, stop, self.window))):
                counts = np.array([last - first, 0, 0, stop - done if last == stop else 0], np.int32)
                loop.shared = loop.shared._replace(inputs=inputs, counts=counts)
                while _has_work(counts):
                    needs_host, before = loop.run(), counts[_ABSORBED]
                    counts, outputs = jax.device_get((loop.shared.counts, loop.shared.outputs))
                    # Copies, since the loop cannot reuse an array of which the host holds a view.
                    new = slice(before, counts[_ABSORBED])
                    counts, outputs = jax.tree.map(np.copy, (counts, take_rows(outputs, new)))
                    if needs_host and _has_work(counts):
                        self.carry = self.job.reserve(self.carry, self.execution.under_way)
                    done += int(new.stop - new.start)
                    yield done, outputs
        self._is_idle = True

    def collect(self, take: Callable[[slice], Any], rows: int) -> Any:
        """Streams so many rows, and returns all their outputs."""
        return join_rows([self._no_outputs, *(outputs for _, outputs in self.run(take, rows))])
