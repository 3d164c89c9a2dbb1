"""How trainings use the devices: the steps in one call, and several trainings side by side."""

import functools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxcov.backends.batches import workers
from jaxcov.backends.compiling import backend, is_cpu, on_device
from jaxcov.backends.cpu.rules import lower
from jaxcov.backends.loops import DEVICE_AXIS, device_mesh
from jaxcov.graph.graph import Graph
from jaxcov.graph.ops.base import HALF_PRECISION

T = TypeVar("T")
U = TypeVar("U")

_MOST_STEPS, _MOST_VALUES = 64, 2**23  # in one call on an accelerator, and in the inputs of that call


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


def map_trainings(function: Callable[[T], U], items: Iterable[T]) -> Generator[U, None, None]:
    """Maps in order, on every core of one CPU. With threads, hosts could reorder their collectives."""
    if workers() == 1:
        yield from map(function, items)
        return
    threads = ThreadPoolExecutor(workers(), thread_name_prefix="jaxcov")
    try:
        yield from threads.map(function, items)
    finally:
        threads.shutdown(cancel_futures=True)


def shard_runs(tree: T) -> T:
    """Gives each device its share of the first axis. Each host must hold the same NumPy values."""
    if jax.device_count() == 1:
        return on_device(tree)
    sharding = NamedSharding(device_mesh(), PartitionSpec(DEVICE_AXIS))

    def place(leaf: Any) -> jax.Array:
        leaf = np.asarray(leaf, f"{leaf.dtype.kind}4" if leaf.dtype.itemsize > 4 else leaf.dtype)
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(place, tree)


@functools.cache
def map_over_devices(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that each device applies to its share of all arguments but the first."""
    if jax.device_count() == 1:
        return function

    def mapped(common: Any, *shares: Any) -> Any:
        share = PartitionSpec(DEVICE_AXIS)
        specs = PartitionSpec(), *[share] * len(shares)
        return jax.shard_map(function, mesh=device_mesh(), in_specs=specs, out_specs=share, check_vma=False)(
            common, *shares
        )

    return mapped


@jax.jit
def _gather(tree: T) -> T:
    gather = functools.partial(lax.all_gather, axis_name=DEVICE_AXIS, tiled=True)
    share, whole = PartitionSpec(DEVICE_AXIS), PartitionSpec()
    return jax.shard_map(gather, mesh=device_mesh(), in_specs=share, out_specs=whole, check_vma=False)(tree)


def gather_runs(tree: T) -> T:
    """Returns all devices' shares as NumPy arrays, on every host."""
    return jax.device_get(tree if jax.device_count() == 1 else _gather(tree))
