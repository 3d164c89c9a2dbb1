"""Runs a sweep's tasks on Dask's distributed scheduler."""

import contextlib
import functools
import logging
import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxcov.errors import InputError
from jaxcov.workflows.sweep.tasks import Ended, Task, perform, told

try:
    import dask
    import distributed
except ImportError:
    raise InputError("--cluster needs Dask: pip install 'jaxcov[cluster]'") from None

LOCAL = "local"

_HOST = "127.0.0.1"
_CPU_WORKERS = 4  # at most, by default
_CACHE = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")
_ALONE = threading.Lock()


def _on_worker(task: Task, folder: Path) -> str | None:
    """One at a time, however many threads the worker has. Relative paths mean what they do to the caller."""
    with _ALONE, contextlib.chdir(folder):
        return perform(task)


class _Confined(distributed.WorkerPlugin):
    def __init__(self, cores: Sequence[int]) -> None:
        self.cores = cores

    def setup(self, worker: distributed.Worker) -> None:
        worker.http_server.stop()  # Dask starts it even without a dashboard
        if self.cores:
            os.sched_setaffinity(0, self.cores)


def _shares(workers: int | None) -> list[tuple[dict[str, str], list[int]]]:
    """Each local worker's environment and cores."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    places: list[dict[str, str]] = [{}] * (workers or min(len(cores) or os.cpu_count() or 1, _CPU_WORKERS))
    if jax.default_backend() == "gpu":
        named = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = (named.split(",") if named else range(jax.local_device_count()))[: jax.local_device_count()]
        if (workers or 0) > len(gpus):
            raise InputError(f"--workers={workers} needs a GPU for each, and there are {len(gpus)}")
        places = [{"CUDA_VISIBLE_DEVICES": str(gpu)} for gpu in gpus[:workers]]
    elif jax.default_backend() != "cpu":
        raise InputError(f"this process holds the {jax.default_backend()}, so leave out --cluster={LOCAL}")
    cache = {name.upper(): str(value) for name in _CACHE if (value := getattr(jax.config, name)) is not None}
    return [(cache | place, cores[index :: len(places)]) for index, place in enumerate(places)]


@contextlib.contextmanager
def local_cluster(workers: int | None, retries: int) -> Iterator[distributed.SpecCluster]:
    common = {"host": _HOST, "dashboard": False, "dashboard_address": f"{_HOST}:0"}
    each = common | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    nannies = {
        index: {"cls": distributed.Nanny, "options": each | {"env": env, "plugins": [_Confined(cores)]}}
        for index, (env, cores) in enumerate(_shares(workers))
    }
    config = {
        "distributed.scheduler.allowed-failures": retries,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        # Dask's would stay in this process's environment, and keep glibc from reusing scratch space.
        "distributed.nanny.pre-spawn-environ": {},
    }
    scheduler = {"cls": distributed.Scheduler, "options": common | {"port": 0}}
    with (
        dask.config.set(config),
        distributed.SpecCluster(nannies, scheduler, silence_logs=logging.CRITICAL) as cluster,
    ):
        cluster.loop.add_callback(cluster.scheduler.http_server.stop)
        yield cluster


def _connect(cluster: Any, stack: contextlib.ExitStack) -> distributed.Client:
    if isinstance(cluster, distributed.Client):
        return cluster
    try:
        return stack.enter_context(distributed.Client(cluster, set_as_default=False))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot reach a Dask scheduler at --cluster={cluster}: {error}") from None


def on_cluster(tasks: Sequence[Task], cluster: Any, workers: int | None, retries: int) -> Iterator[Ended]:
    """In the order in which they end. Closing it cancels those that have not begun."""
    with contextlib.ExitStack() as stack:
        if cluster == LOCAL:
            cluster = stack.enter_context(local_cluster(workers, retries))
        client, futures = _connect(cluster, stack), dict[distributed.Future, Task]()
        stack.callback(lambda: client.scheduler and client.cancel(list(futures)))

        def ended(some: Sequence[Task]) -> Iterator[tuple[Task, Any]]:
            for task in some:
                key = f"jaxcov-{uuid.uuid4().hex}"
                # Without a wrapper, Dask would search the task's tuples and dicts for work of its own.
                work = functools.partial(_on_worker, task, Path.cwd())
                futures[client.submit(work, key=key, retries=retries)] = task
            for future in distributed.as_completed(list(futures), loop=client.loop):
                try:
                    result = future.result()
                except Exception as error:
                    result = error
                yield futures.pop(future), result

        lost = []
        for task, result in ended(tasks):
            if isinstance(result, distributed.KilledWorker):
                lost.append(task)
            else:
                yield task, told(result) if isinstance(result, Exception) else result
        # Dask blames a death on the runs that were waiting at that worker too, so each gets a try alone.
        for task in lost:
            ((_, result),) = ended([task])
            yield task, told(result) if isinstance(result, Exception) else result
