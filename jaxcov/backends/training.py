"""How trainings use the devices: the steps in one call, and several trainings side by side."""

import collections
import itertools
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

from jaxcov.backends import hosts
from jaxcov.backends.batches import workers
from jaxcov.backends.compiling import backend, is_cpu
from jaxcov.backends.cpu.rules import lower
from jaxcov.graph.graph import Graph
from jaxcov.graph.ops.base import HALF_PRECISION

T = TypeVar("T")
U = TypeVar("U")

_MOST_STEPS, _MOST_VALUES = 64, 2**23  # in one call on an accelerator, and in the inputs of that call
_POLL_SECONDS = 0.1


def lower_for_training(graph: Graph, batch_size: int, precision: str) -> Graph:
    """Returns the graph as the device trains it fastest. A CPU's rewrites work in float32 alone."""
    return graph if precision == HALF_PRECISION else lower(graph, backend(), batch_size)


def count_steps_per_call(values: int) -> int:
    """Returns how many batches of so many values a call learns from. XLA's loops are slow on a CPU."""
    return 1 if is_cpu() else min(max(_MOST_VALUES // values, 1), _MOST_STEPS)


def count_trainings_together(activations: int, weights: int) -> int:
    """Returns how many models train under one `vmap`, if a batch of each makes `activations` numbers."""
    if not is_cpu():
        return min(max(2**26 // (activations + weights), 1), 16)
    # It saves calls, which matters to a small model alone. A larger one gets a core to itself.
    return 8 if activations + weights <= 2**17 else 1


def _broadcast(tree: T, *, is_source: bool) -> T:
    """Returns one host's float32 arrays on all. They go as integers, whose sum with zeros keeps each bit."""
    bits = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32).view(np.int32), tree)
    return jax.tree.map(lambda leaf: leaf.view(np.float32), broadcast_one_to_all(bits, is_source))


def shard_trainings(
    train: Callable[[T, Callable[[], bool]], U],
    items: Sequence[T],
    make_blank: Callable[[T], U],
    asked: Callable[[], bool],
) -> Generator[U, None, None]:
    """Deals the items to all devices of all hosts, or to the cores of one CPU. Yields the results in order.

    `train` also gets a function that tells it to stop, once any host is `asked` to. `make_blank` gives
    arrays with the shapes of its result. Each device runs the kernels that a single one would: under
    `shard_map` XLA rounds otherwise, and a training amplifies that.
    """
    devices, stopped = jax.devices(), threading.Event()
    pools = {each: ThreadPoolExecutor(workers(), thread_name_prefix="jaxcov") for each in jax.local_devices()}

    def run(item: T, device: Any) -> U:
        with jax.default_device(device):
            return train(item, stopped.is_set)

    try:
        futures = collections.deque(
            pools[device].submit(run, item, device) if device in pools else None
            for item, device in zip(items, itertools.cycle(devices))
        )
        for item in items:
            future = futures.popleft()
            while hosts.anywhere(bool(future and wait([future], _POLL_SECONDS).not_done)):
                if hosts.anywhere(asked()):
                    stopped.set()
            result = future.result() if future else make_blank(item)
            yield _broadcast(result, is_source=bool(future)) if hosts.several() else result
    finally:
        stopped.set()  # or Ctrl-C would wait for the trainings under way
        for pool in pools.values():
            pool.shutdown(cancel_futures=True)
