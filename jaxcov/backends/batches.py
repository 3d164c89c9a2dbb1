"""How many inputs a kernel takes at once, and the host threads that keep the cores busy.

A library cannot add CPU devices once JAX has started, and XLA hardly spreads small kernels by itself, so
each core gets a host thread that calls the same compiled kernel on its own batch.
"""

import contextlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from jaxcov.backends.compiling import backend

T = TypeVar("T")
U = TypeVar("U")

_IN_CACHE = 2**22  # activations of one batch that a core's caches hold
_IN_MEMORY = 2**26  # activations of one batch at most
# On an accelerator: a few copies of a weight; and a value with its gradient, scratch space and half to spare.
_WEIGHT_BYTES, _ACTIVATION_BYTES = 12, 64
# Whole vectors, and no large power of two, whose rows would compete for the same cache sets.
_CPU_LANES = (1, 2, 4, 8, 24, 48, 96, 192)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    return count_cores() if backend() == "cpu" and jax.device_count() == 1 else 1


def _room(weights: int) -> int:
    """The activations of one batch that an accelerator has memory for, beside these weights."""
    if not (limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")):
        return 2 * _IN_MEMORY
    return (limit - _WEIGHT_BYTES * weights) // _ACTIVATION_BYTES


def lane_count(activations: int, weights: int, device: str, rows: float = math.inf) -> int:
    """For models that make `activations` numbers per input out of `weights`, and a job of `rows` inputs."""
    if device != "cpu":
        return (
            1
            << int(
                max(min(4096, _room(weights) // activations, 2 * rows / jax.device_count() - 1), 1)
            ).bit_length()
            - 1
        )
    # Few enough to stay in cache, unless it is the weights that do not fit and must be shared.
    wanted: float = max(_IN_CACHE // activations, min(weights // activations, 48), 8)
    # A job ends on batches that are partly empty, so a small job gets small batches.
    wanted = min(wanted, _IN_MEMORY // activations, max(rows / 10, 24))
    return max(lanes for lanes in _CPU_LANES if lanes == 1 or lanes <= min(wanted, max(rows, 8)))


def forward_lane_count(largest: int, weights: int, rows: float) -> int:
    """On a CPU, for a pass that drops each layer once it is used. `largest` is the widest layer's size."""
    # In cache unless the weights must be shared, and with scratch space that glibc reuses.
    wanted = min(max(2**19, weights // 4), 7 * 2**18) // largest
    return max(lanes for lanes in (*_CPU_LANES, 384, 768) if lanes <= max(min(wanted, max(rows / 4, 8)), 1))


def recurrent_lane_count(activations: int, weights: int, rows: float) -> int:
    """On a CPU. Each step is a product of its own, which needs many rows to pay for reading the weights."""
    heavy = 1 + (weights > _IN_CACHE)
    wanted = min(
        max(_IN_CACHE // activations, 24), heavy * _IN_MEMORY // activations, max(heavy * rows / 8, 8)
    )
    return max(lanes for lanes in _CPU_LANES if lanes <= max(wanted, 1))


def burst_length(steps: int, overhead: float) -> int:
    """Returns the cheapest number of steps in a burst, if each burst costs `overhead` steps more.

    A slot that ends within a burst idles until its end. Half the slots are taken to run all `steps`, and
    the others to end at any step alike.
    """

    def cost(length: int) -> float:
        return (math.ceil(steps / length) * length + (steps + length) / 2) * (1 + overhead / length)

    return min(range(1, min(steps, 16) + 1), key=cost)


def limit_on_cpu(batch_size: int, most: int) -> int:
    """Applies a limit to a batch size that costs a CPU little, and would leave an accelerator idle."""
    return min(batch_size, most) if backend() == "cpu" else batch_size


def reuse_scratch() -> None:
    """Each kernel call allocates its scratch space anew. Once glibc has seen a block of this size freed, it
    keeps such blocks for reuse, rather than mapping them and faulting them in on every call."""
    np.empty(31 * 2**20, np.uint8)


@contextlib.contextmanager
def pool() -> Iterator[ThreadPoolExecutor]:
    """One thread per core. Work that has not started when the block is left is dropped."""
    reuse_scratch()
    threads = ThreadPoolExecutor(workers(), thread_name_prefix="jaxcov")
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def spread(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map` over all cores, in order, reading only a little ahead."""
    with pool() as threads:
        flying: deque[Future[U]] = deque()
        for item in items:
            flying.append(threads.submit(function, item))
            if len(flying) > 2 * workers():
                yield flying.popleft().result()
        yield from (future.result() for future in flying)


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """Yields the items, each of which a thread has made while the caller worked on the one before."""
    remaining, end = iter(items), object()
    with ThreadPoolExecutor(1, thread_name_prefix="jaxcov-prefetch") as thread:
        ahead: Future[Any] = thread.submit(next, remaining, end)
        while (item := ahead.result()) is not end:
            ahead = thread.submit(next, remaining, end)
            yield item
