"""Compiles kernels for the back end in use."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

_CHECK_SPACING = 20  # compiling takes this many times as long as counting the memory maps in between


def backend() -> str:
    return jax.default_backend()


def is_cpu() -> bool:
    return backend() == "cpu"


@functools.cache
def kernel(
    function: Callable[..., Any],
    *,
    threaded: bool = True,
    looping: bool = False,
    donate: tuple[int, ...] = (),
) -> Any:
    """Returns `jax.jit(function)`, tuned for the back end.

    A `threaded` kernel is called by one thread per core. A `looping` one runs whole models inside loops.
    """
    if backend() != "cpu":
        return jax.jit(function, donate_argnums=donate)
    guard_memory_maps()
    # The first pass drops optimisation barriers, without which XLA recomputes whole layers inside the
    # loops of later ones. The second splits loops over the cores, which the host threads fill already.
    skipped = ["cse_barrier_expander", "cpu-parallel-task-assigner"] if threaded else ["cse_barrier_expander"]
    if looping:  # XLA would fuse the loop over a tiny model into one function, which can hold no barrier
        skipped += ["small-while-loop-hoisting", "while-loop-invariant-code-motion"]
    options = {
        "xla_disable_hlo_passes": ",".join(skipped),
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",  # keeps scratch in cache
        # Beside the host threads YNNPACK is slower than Eigen, and its sums break pooling ties.
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_cpu_prefer_vector_width": 512,  # where the processor has such vectors; XLA stops at 256
    }
    return jax.jit(function, donate_argnums=donate, compiler_options=options)


def make_room(share: float = 0.5) -> None:
    """Drops all compiled kernels if the process holds more than this share of the memory maps that it may.

    A CPU kernel holds many maps, and a process that runs out of them crashes.
    """
    with contextlib.suppress(OSError):  # Linux alone has the limit
        if _count_maps() > share * _read_map_limit():
            jax.clear_caches()
            gc.collect()


def _count_maps() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def _read_map_limit() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())


class _MapGuard:
    """Makes room as kernels are compiled or loaded, whichever job or call they are for."""

    def __init__(self) -> None:
        self.seconds_until_check = 0.0

    def __call__(self, event: str, duration_secs: float, **kwargs: str | int) -> None:
        if event != "/jax/core/compile/backend_compile_duration":
            return
        self.seconds_until_check -= duration_secs
        if self.seconds_until_check <= 0:
            started = time.thread_time()
            # Late, since the job under way must then compile some of its kernels again.
            make_room(0.75)
            self.seconds_until_check = min(_CHECK_SPACING * (time.thread_time() - started), 1.0)


_MAP_GUARD = _MapGuard()


@functools.cache
def guard_memory_maps() -> None:
    """Keeps this process from running out of memory maps from now on."""
    jax.monitoring.register_event_duration_secs_listener(_MAP_GUARD)


def on_device(tree: T) -> T:
    """Puts a pytree on the device in types of 32 bits at most, whether or not JAX's 64-bit mode is on."""

    def narrow(leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        return leaf.astype(f"{leaf.dtype.kind}4") if leaf.dtype.itemsize > 4 else leaf

    leaves, structure = jax.tree.flatten(jax.tree.map(narrow, tree))
    # Even an array that is there already would cost 30 µs.
    placed = iter(jax.device_put([leaf for leaf in leaves if not isinstance(leaf, jax.Array)]))
    return jax.tree.unflatten(structure, [x if isinstance(x, jax.Array) else next(placed) for x in leaves])


def compile_all(*jobs: Callable[[], T]) -> list[T]:
    """Runs jobs that each compile a kernel. XLA releases the interpreter lock, so they overlap."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: job(), jobs))
