"""Compiling kernels for the back end in use."""

import contextlib
import functools
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


def backend() -> str:
    return jax.default_backend()


@functools.cache
def kernel(function: Callable[..., Any], *, threaded: bool = True, donate: tuple[int, ...] = ()) -> Any:
    """`jax.jit(function)`, tuned for the back end. A `threaded` kernel is called by one thread per core."""
    if backend() != "cpu":
        return jax.jit(function, donate_argnums=donate)
    # The first pass drops optimisation barriers, without which XLA recomputes whole layers inside the
    # loops of later ones. The second splits loops over the cores, which the host threads fill already.
    skipped = ["cse_barrier_expander", *["cpu-parallel-task-assigner"] * threaded]
    options = {
        "xla_disable_hlo_passes": ",".join(skipped),
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",  # keeps scratch in cache
        # Beside the host threads YNNPACK is slower than Eigen, and its sums break pooling ties.
        "xla_cpu_experimental_ynn_fusion_type": "",
    }
    return jax.jit(function, donate_argnums=donate, compiler_options=options)


def make_room() -> None:
    """Between jobs. A CPU kernel holds many memory maps, and a process that runs out of those crashes."""
    with contextlib.suppress(OSError):  # Linux alone has the limit
        most = int(Path("/proc/sys/vm/max_map_count").read_text())
        if Path("/proc/self/maps").read_bytes().count(b"\n") > most // 2:
            jax.clear_caches()
            gc.collect()


def on_device(tree: T) -> T:
    """Arrays and numbers as device arrays of 32 bits at most, whether or not JAX's 64-bit mode is on."""

    def narrow(leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        return leaf.astype(f"{leaf.dtype.kind}4") if leaf.dtype.itemsize > 4 else leaf

    return jax.device_put(jax.tree.map(narrow, tree))


def compile_all(*jobs: Callable[[], T]) -> list[T]:
    """Runs jobs that each compile a kernel. XLA releases the interpreter lock, so they overlap."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: job(), jobs))
