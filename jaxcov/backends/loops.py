"""The two loops that drive an engine. Both take the same steps, and so reach the same states."""

import abc
import contextlib
import functools
import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

import jax
import numpy as np
from flax import struct
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int

from jaxcov.backends import hosts
from jaxcov.backends.batches import workers
from jaxcov.backends.compiling import compile_all, is_cpu, kernel, on_device
from jaxcov.backends.cpu.scratch import keeping_scratch
from jaxcov.core.buffers import take_rows
from jaxcov.core.engine import Engine, EngineState, cast_like
from jaxcov.core.pytree import PyTreeNode

DEVICE_AXIS = "devices"

_HOST_CALL_SECONDS, _DEVICE_CALL_SECONDS = 0.1, 0.5  # after which the caller may look at clocks and signals
_LEAST_BATCHES = 16  # in one dispatch of the device loop


class Loop(abc.ABC):
    """Holds an engine's state on the device, and takes steps until the engine needs the host.

    Use it as a context manager, and call `run` until that returns True. Only then may the caller replace
    parts of `shared`, since the other returns depend on the clock.
    """

    def __init__(self, engine: Engine, state: EngineState) -> None:
        self.engine = self.place(engine)
        self.restore(state)

    def place(self, tree: Any) -> Any:
        """Returns the arrays on the loop's devices. A thread may call it to upload inputs ahead of time."""
        return on_device(tree)

    @property
    def shared(self) -> Any:
        """The shared state, as device arrays that the next `run` uses up. Set it to feed or drain it."""
        return self._shared

    @shared.setter
    def shared(self, shared: Any) -> None:
        self._shared = self.place(shared)

    @abc.abstractmethod
    def snapshot(self) -> EngineState:
        """Returns the whole state as NumPy arrays."""

    @abc.abstractmethod
    def restore(self, state: EngineState) -> None: ...

    @abc.abstractmethod
    def compile(self) -> None:
        """Compiles the kernels for the state's present shapes. Otherwise `run` does."""

    @abc.abstractmethod
    def run(self) -> bool:
        """Takes steps for a fraction of a second. Returns whether the engine cannot continue by itself."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Ends a search that must stop: exchanges once with every shard, busy or not, and advances none."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:  # noqa: B027
        pass


class _Flattened(PyTreeNode):
    """An engine as a list of arrays, since flattening its many dataclasses would cost more than a call."""

    leaves: list[Array]
    structure: Any = struct.field(pytree_node=False)

    @property
    def engine(self) -> Engine:
        return self.structure.unflatten(self.leaves)


def _status(flat: _Flattened, shared: Any, shard: Any) -> Bool[Array, " 2"]:
    return jax.numpy.stack([flat.engine.can_continue(shared), flat.engine.is_busy(shard)])


def _prepare(flat: _Flattened, shard: Any) -> Any:
    return flat.engine.prepare(shard)


def _advance(flat: _Flattened, shard: Any, scratch: Any) -> tuple[Any, Any, Array]:
    engine = flat.engine
    shard, scratch = cast_like(engine.advance(shard, scratch), (shard, scratch))
    return shard, scratch, engine.is_busy(shard)


def _exchange(flat: _Flattened, shared: Any, shard: Any) -> tuple[Any, Any, Array]:
    engine = flat.engine
    shared, shard = cast_like(engine.exchange(shared, shard), (shared, shard))
    return shared, shard, _status(flat, shared, shard)


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


class HostLoop(Loop):
    """Calls one kernel at a time, from a thread for each core, because XLA's loops are slow on a CPU.

    A shard goes to a thread as soon as it has been exchanged, so no core waits for a step to end. The state
    holds each shard as it was sent.
    """

    def __init__(self, engine: Engine, state: EngineState) -> None:
        self._threads: ThreadPoolExecutor | None = None
        self._halt, self._scratch = threading.Event(), contextlib.ExitStack()
        self._compiled_for: list[tuple[int, ...]] | None = None
        super().__init__(engine, state)
        self._flat = _Flattened(*jax.tree.flatten(self.engine))

    def restore(self, state: EngineState) -> None:
        count = len(jax.tree.leaves(state.shards)[0])
        self.shared, self._turn = state.shared, int(np.asarray(state.turn))
        self._shards = self.place([take_rows(state.shards, index) for index in range(count)])
        self._under_way: dict[int, Future[Any]] = {}
        self._busy: list[bool] = []  # by shard, once `run` has asked
        self._cut_by_clock = False

    def snapshot(self) -> EngineState:
        shared, shards = jax.device_get((self._shared, self._shards))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *shards)
        return EngineState(shared, stacked, np.int32(self._turn))

    def compile(self) -> None:
        if (shapes := _shapes(self._shared)) == self._compiled_for:
            return
        flat, shared, shard = self._flat, self._shared, self._shards[0]
        prepare = kernel(_prepare).lower(flat, shard)
        self._needs_scratch = bool(jax.tree.leaves(prepare.out_info))
        self._no_scratch = prepare.out_info
        kernels: list[Any] = compile_all(
            lambda: kernel(_advance, donate=(2,)).lower(flat, shard, prepare.out_info).compile(),
            lambda: kernel(_exchange, donate=(1,)).lower(flat, shared, shard).compile(),
            lambda: kernel(_status).lower(flat, shared, shard).compile(),
            prepare.compile if self._needs_scratch else lambda: None,
        )
        self._advance, self._exchange, self._status, self._prepare = kernels
        self._scratch_bytes = self._advance.memory_analysis().temp_size_in_bytes if is_cpu() else 0
        self._compiled_for = shapes

    def _evaluate(self, shard: Any) -> Any:
        busy = not self._halt.is_set()
        scratch = self._prepare(self._flat, shard) if self._needs_scratch and busy else self._no_scratch
        while busy and not self._halt.is_set():
            shard, scratch, flag = self._advance(self._flat, shard, scratch)
            busy = bool(np.asarray(flag))
        return shard

    def _send(self, index: int) -> None:
        if self._threads is None:
            self._scratch.enter_context(keeping_scratch(self._scratch_bytes))
            self._threads = ThreadPoolExecutor(workers(), thread_name_prefix="jaxcov")
        self._under_way[index] = self._threads.submit(self._evaluate, self._shards[index])

    def _take_turn(self, shard: Any) -> bool:
        """Exchanges with the next shard, and tells whether the engine can continue."""
        self._shared, self._shards[self._turn], flags = self._exchange(self._flat, self._shared, shard)
        can_continue, self._busy[self._turn] = np.asarray(flags).tolist()
        self._turn = (self._turn + 1) % len(self._shards)
        return can_continue

    def _start(self) -> bool:
        """Makes the loop ready for the state as it is now, and tells whether the engine can continue."""
        self.compile()
        asked = self._shards[:1] if self._busy else self._shards
        flags = [np.asarray(self._status(self._flat, self._shared, shard)).tolist() for shard in asked]
        self._busy = self._busy or [is_busy for _, is_busy in flags]
        return flags[0][0]

    def run(self) -> bool:
        can_continue, busy = self._start(), self._busy
        for index in np.roll(np.arange(len(busy)), -self._turn).tolist():
            if busy[index] and index not in self._under_way and (can_continue or self._turn):
                self._send(index)
        deadline, self._cut_by_clock = time.perf_counter() + _HOST_CALL_SECONDS, True
        while can_continue or self._turn:
            index, shard = self._turn, self._shards[self._turn]
            if future := self._under_way.get(index):
                if wait([future], _HOST_CALL_SECONDS).not_done:
                    return False
                shard = self._under_way.pop(index).result()
            can_continue = self._take_turn(shard)
            if busy[index]:
                self._send(index)
            if (can_continue or self._turn) and time.perf_counter() > deadline:
                return False
        self._cut_by_clock = False
        return True

    def _recall(self) -> dict[int, Any]:
        """Ends the threads with the kernels under way, and returns how far each of their shards has come."""
        self._halt.set()
        if self._threads:
            self._threads.shutdown()
        self._halt.clear()
        self._scratch.close()
        under_way, self._under_way, self._threads = self._under_way, {}, None
        return {index: future.result() for index, future in under_way.items()}

    def flush(self) -> None:
        self._start()
        # How far the threads have come depends on the clock, so that counts only if the clock ended the run.
        advanced = self._recall()
        for _ in self._shards:
            sent = self._shards[self._turn]
            self._take_turn(advanced.get(self._turn, sent) if self._cut_by_clock else sent)

    def __exit__(self, *_: object) -> None:
        self._recall()


def take_steps(
    engine: Engine,
    state: EngineState,
    most: Int[Array, ""],
    flushing: Bool[Array, ""],
    axis_name: str | None = None,
) -> tuple[EngineState, Int[Array, ""], Bool[Array, ""]]:
    """Takes up to `most` steps. Returns the state, the steps taken, and whether the engine can continue."""

    def can_continue(state: EngineState) -> Bool[Array, ""]:
        flag = engine.can_continue(state.shared)
        # Devices that disagreed would wait for each other for ever.
        return flag if axis_name is None else lax.pmin(flag.astype(np.int32), axis_name) > 0

    def step(carry: Any) -> Any:
        state, taken, _ = carry
        evaluate = functools.partial(engine.evaluate_all, axis_name=axis_name)
        shards = lax.cond(flushing, lambda shards: shards, evaluate, state.shards)
        state = engine.exchange_all(state._replace(shards=shards))
        return state, taken + 1, can_continue(state)

    start: Any = state, np.int32(0), can_continue(state)
    return lax.while_loop(lambda carry: (carry[1] < most) & (carry[2] | flushing), step, start)


@functools.cache
def device_mesh() -> Mesh:
    """Returns all devices of all hosts, along `DEVICE_AXIS`."""
    return Mesh(np.array(jax.devices()), DEVICE_AXIS)


def replicate(tree: Any) -> Any:
    """Returns a copy of the arrays on every device. Each host must hold the same values."""
    if jax.device_count() == 1:
        return on_device(tree)
    everywhere = NamedSharding(device_mesh(), PartitionSpec())

    def copy(leaf: Any) -> Array:
        if isinstance(leaf, jax.Array) and leaf.sharding.is_equivalent_to(everywhere, leaf.ndim):
            return leaf
        values = jax.device_get(on_device(leaf))
        return jax.make_array_from_callback(values.shape, everywhere, lambda index: values[index])

    return jax.tree.map(copy, tree)


def _take_sharded_steps(*arguments: Any) -> Any:
    steps, whole = functools.partial(take_steps, axis_name=DEVICE_AXIS), PartitionSpec()
    return jax.shard_map(steps, mesh=device_mesh(), in_specs=whole, out_specs=whole, check_vma=False)(
        *arguments
    )


class DeviceLoop(Loop):
    """Takes many steps in one call, on a donated state.

    With several devices each holds the whole state and evaluates its share of the shards. An all-gather
    joins those, and every device then makes the same exchanges.
    """

    def __init__(self, engine: Engine, state: EngineState) -> None:
        super().__init__(engine, state)
        self._kernel = kernel(
            take_steps if jax.device_count() == 1 else _take_sharded_steps, looping=True, donate=(1,)
        )
        batches = len(jax.tree.leaves(state.shards)[0]) * engine.period
        self._most_steps = math.ceil(_LEAST_BATCHES / batches)

    def place(self, tree: Any) -> Any:
        return replicate(tree)

    def restore(self, state: EngineState) -> None:
        self._shared, self._shards, self._turn = self.place(state)

    def snapshot(self) -> EngineState:
        return jax.device_get(EngineState(self._shared, self._shards, self._turn))

    def _arguments(self, most: int, flushing: bool) -> tuple[Any, ...]:
        state = EngineState(self._shared, self._shards, self._turn)
        return self.engine, state, *self.place((np.int32(most), np.bool_(flushing)))

    def compile(self) -> None:
        self._kernel.lower(*self._arguments(0, False)).compile()

    def _call(self, most: int, *, flushing: bool = False) -> tuple[int, bool]:
        (self._shared, self._shards, self._turn), *ended = self._kernel(*self._arguments(most, flushing))
        taken, can_continue = jax.device_get(ended)
        return int(taken), bool(can_continue)

    def run(self) -> bool:
        started = time.perf_counter()
        taken, can_continue = self._call(self._most_steps)
        slow = time.perf_counter() - started > _DEVICE_CALL_SECONDS / 2
        if taken == self._most_steps and not hosts.anywhere(slow):
            self._most_steps *= 2
        return not can_continue

    def flush(self) -> None:
        self._call(1, flushing=True)
