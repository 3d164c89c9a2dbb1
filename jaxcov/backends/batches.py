"""Chooses how many inputs a kernel takes at once on each kind of device, and the host's threads."""

import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from jaxcov.backends.compiling import is_cpu

T = TypeVar("T")

REUSED_BYTES = 31 * 2**20  # in the largest block that glibc reuses by itself
LEAST_FOLDED = 8  # rows, below which too much of the last sequence would stay empty

_IN_CACHE = 2**22  # activations of one batch that a core's caches hold
_IN_MEMORY = 2**26  # activations of one batch at most
# On an accelerator: a few copies of a weight; and a value with its gradient, scratch space and half to spare.
_WEIGHT_BYTES, _ACTIVATION_BYTES = 12, 64
# Whole vectors, and no large power of two, whose rows would compete for the same cache sets.
_CPU_SIZES = (1, 2, 4, 8, 24, 48, 96, 192)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    """Returns the host loop's threads: one for each core, since XLA hardly spreads a small kernel."""
    return count_cores() + 1 if is_cpu() else 1  # and one more, so that a call waits whenever a core ends one


def estimate_rate() -> int:
    """Returns the multiplications in a second of a small machine of this kind."""
    return 2**37 if is_cpu() else 2**42


def _count_affordable_activations(weights: int) -> int:
    """Returns the activations of one batch that an accelerator has memory for, beside these weights."""
    if not (limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")):
        return 2 * _IN_MEMORY
    return (limit - _WEIGHT_BYTES * weights) // _ACTIVATION_BYTES


def accelerator_batch_size(activations: int, weights: int, rows: float = math.inf) -> int:
    """Returns the batch size for `rows` inputs, each of which makes `activations` numbers from `weights`."""
    most = min(4096, _count_affordable_activations(weights) // activations, 2 * rows / jax.device_count() - 1)
    return 1 << int(max(most, 1)).bit_length() - 1


def gradient_batch_size(activations: int, weights: int, rows: float) -> int:
    """Returns a CPU's batch size for a pass that keeps every layer."""
    # Few enough to stay in cache, unless it is the weights that do not fit and must be shared.
    cached = max(_IN_CACHE // 4 // activations, min(_IN_CACHE // activations, 32))
    wanted: float = max(cached, min(weights // activations, 48), 8)
    # A job ends on batches that are partly empty, so a small job gets small batches.
    wanted = min(wanted, _IN_MEMORY // activations, max(rows / 10, 24))
    return max(size for size in (*_CPU_SIZES, 32) if size == 1 or size <= min(wanted, max(rows, 8)))


def forward_batch_size(largest: int, weights: int, rows: float, *, by_pixels: bool = False) -> int:
    """Returns a CPU's batch size for a pass that drops each layer. `largest` is the widest layer's size.

    Layers that run `by_pixels` fill vectors with channels and need more scratch, so they take fewer rows.
    """
    # In cache unless the weights must be shared, and with scratch space that glibc reuses.
    wanted = min(max(2**17 if by_pixels else 2**19, weights // 4), 7 * 2**18) // largest
    return max(size for size in (*_CPU_SIZES, 384, 768) if size <= max(min(wanted, max(rows / 4, 8)), 1))


def folded_batch_size(steps: int, rows: float) -> int:
    """Returns a CPU's batch size for rows that are folded into sequences, which many rows fill best."""
    wanted = max(min(9 * 2**9 // steps, rows / 4), LEAST_FOLDED)
    return max(size for size in (*_CPU_SIZES, 72) if size <= wanted)


def recurrent_batch_size(activations: int, weights: int, rows: float) -> int:
    """Returns a CPU's batch size for a recurrent model, whose every step must read the weights."""
    heavy = 1 + (weights > _IN_CACHE)
    wanted = min(
        max(_IN_CACHE // activations, 24), heavy * _IN_MEMORY // activations, max(heavy * rows / 8, 8)
    )
    return max(size for size in _CPU_SIZES if size <= max(wanted, 1))


def burst_length(steps: int, overhead: float) -> int:
    """Returns the cheapest number of steps in a burst, if each burst costs `overhead` steps more.

    A slot that ends within a burst idles until its end. Half the slots are taken to run all `steps`, and
    the others to end at any step alike.
    """

    def cost(length: int) -> float:
        return (math.ceil(steps / length) * length + (steps + length) / 2) * (1 + overhead / length)

    return min(range(1, min(steps, 16) + 1), key=cost)


def round_up_capacity(count: int) -> int:
    """Rounds a count up to a power of 4, so that jobs of about one size share a kernel."""
    return 4 ** (((max(count, 1) - 1).bit_length() + 1) // 2)


def limit_on_cpu(batch_size: int, most: int) -> int:
    """Applies a limit to a batch size that costs a CPU little, and would leave an accelerator idle."""
    return min(batch_size, most) if is_cpu() else batch_size


def reuse_scratch() -> None:
    """Makes glibc keep the scratch space of one kernel call for the next.

    Once it has seen a block of this size freed, it no longer maps such blocks and faults them in each time.
    """
    np.empty(REUSED_BYTES, np.uint8)


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """Yields the items, each of which a thread has made while the caller worked on the one before."""
    remaining, end = iter(items), object()
    with ThreadPoolExecutor(1, thread_name_prefix="jaxcov-prefetch") as thread:
        ahead: Future[Any] = thread.submit(next, remaining, end)
        while (item := ahead.result()) is not end:
            ahead = thread.submit(next, remaining, end)
            yield item
