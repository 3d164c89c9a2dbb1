"""What a call costs: dispatches and busy time from a profiler trace, the host's CPU time, and memory."""

import gc
import resource
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import jax
import numpy as np
from jax.profiler import ProfileData

T = TypeVar("T")

# PjRt records these once for each compiled call: the first in its own clients, the second for any plugin.
_DISPATCHES = "CommonPjRtLoadedExecutable::ExecuteHelperOnSingleDevice", "PjRtCApiLoadedExecutable::Execute"
_CALL = "benchmarked call"
_MOST_GPU_EVENTS = 2**21  # CUPTI drops those after its default limit


class HostTime(NamedTuple):
    """CPU seconds."""

    calling: float  # of the calling thread
    python: float  # of that, and of the Python threads that ran within the call


def time_host(call: Callable[[], T]) -> tuple[T, HostTime]:
    """Returns the call's result and its CPU time, without that of XLA's own threads."""
    ended, run = [], threading.Thread.run

    def run_and_record(thread: threading.Thread) -> None:
        try:
            run(thread)
        finally:
            ended.append(time.thread_time())

    # A full collection of what earlier calls left would take longer than the cost that is sought.
    gc.collect()
    gc.freeze()
    try:
        with mock.patch.object(threading.Thread, "run", run_and_record):
            start = time.thread_time()
            result = call()
            calling = time.thread_time() - start
    finally:
        gc.unfreeze()
    return result, HostTime(calling, calling + sum(ended))


def record_trace(call: Callable[[], T]) -> tuple[T, ProfileData]:
    """Returns the call's result and its trace."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options), jax.profiler.TraceAnnotation(_CALL):
            result = call()
        return result, ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))


def _read_events(
    trace: ProfileData, plane: str, keep: Callable[[str], bool] = lambda _: True
) -> Iterator[Any]:
    found = trace.find_plane_with_name(plane)
    return (event for line in (found.lines if found else ()) if keep(line.name) for event in line.events)


def _read_python_events(trace: ProfileData) -> Iterator[Any]:
    return _read_events(trace, "/host:CPU", lambda line: not line.startswith("tf_XLA"))


def count_dispatches(trace: ProfileData) -> int:
    """Counts the compiled calls of all Python threads, eager operations included."""
    names = Counter(event.name for event in _read_python_events(trace))
    return max(names[name] for name in _DISPATCHES)


def check_dispatch_count() -> None:
    """Raises unless a known number of calls is counted, since the events' names are XLA's to change."""
    calls, x, step = 5, jax.device_put(np.zeros(8, np.float32)), jax.jit(lambda x: x + 1)
    step(x)
    counted = count_dispatches(
        record_trace(lambda: jax.block_until_ready([step(x) for _ in range(calls)]))[1]
    )
    if counted != calls:
        raise RuntimeError(f"a trace of {calls} compiled calls shows {counted} of {' or '.join(_DISPATCHES)}")


def _read_cpu_operations(trace: ProfileData) -> Iterator[Any]:
    is_operation: dict[str, bool] = {}  # by name, since reading an event's stats is slow
    for event in _read_events(trace, "/host:CPU"):
        if event.name not in is_operation:
            is_operation[event.name] = "hlo_op" in dict(event.stats)
        if is_operation[event.name]:
            yield event


def _measure_union(spans: Iterable[tuple[float, float]]) -> float:
    total = reached = 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def measure_busy_share(trace: ProfileData, platform: str) -> dict[str, Any]:
    """Returns the share of the call in which a kernel or a copy ran on the first GPU, or else on a CPU core.

    XLA launches a GPU's kernels one by one while it is profiled, with no CUDA graph, which lowers the share.
    """
    if platform == "cpu":
        events = _read_cpu_operations(trace)
    else:
        events = _read_events(trace, "/device:GPU:0", lambda line: line.startswith("Stream #"))
    spans = [(event.start_ns, event.end_ns) for event in events]
    if not spans:
        raise RuntimeError(
            "the trace shows no operation on the device, which must be a CPU or a GPU with CUPTI"
        )
    seconds = next(event for event in _read_python_events(trace) if event.name == _CALL).duration_ns / 1e9
    return {
        "share": _measure_union(spans) / 1e9 / seconds,
        "traced_seconds": seconds,
        "operations": len(spans),
        "truncated": platform != "cpu" and len(spans) > 0.9 * _MOST_GPU_EVENTS,
    }


def read_peak_memory() -> dict[str, float | None]:
    """Returns this process's peaks in GB. The device's is of arrays and scratch space, and None on a CPU."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {"peak_host_gb": host / 1e9, "peak_device_gb": device and device / 1e9}
