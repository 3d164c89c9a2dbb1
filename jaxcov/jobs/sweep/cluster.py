"""Runs a sweep's tasks on Dask's distributed scheduler."""

import contextlib
import functools
import logging
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxcov.backends.kernel_cache import configure_cache, get_cache_settings
from jaxcov.core.code_hash import is_installed
from jaxcov.core.errors import InputError
from jaxcov.jobs.sweep.tasks import Ended, PointRun, describe_error, perform

try:
    import cloudpickle
    import dask
    import distributed
except ImportError:
    raise InputError("--cluster needs Dask: pip install 'jaxcov[cluster]'") from None

LOCAL = "local"

_HOST = "127.0.0.1"
_CPU_WORKERS = 4  # at most, by default
_ALONE = threading.Lock()


def _pack(task: PointRun) -> bytes:
    """Pickles a task's plug-ins with their code, so that a worker need not have their files."""
    names = {name for plugin in task.call.plugins for name in plugin.modules if not is_installed(name)}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    with contextlib.ExitStack() as stack:
        for module in (sys.modules[name] for name in names if name in sys.modules):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(task.call.plugins)


def _run_on_worker(task: PointRun, plugins: bytes, folder: Path) -> str | None:
    """Runs a task on a worker, one at a time however many threads it has.

    Relative paths mean what they do to the caller.
    """
    with _ALONE, contextlib.chdir(folder):
        return perform(task._replace(call=task.call._replace(plugins=pickle.loads(plugins))))


class _PinToCores(distributed.WorkerPlugin):
    def __init__(self, cores: Sequence[int]) -> None:
        self.cores, self.cache = cores, get_cache_settings()

    def setup(self, worker: distributed.Worker) -> None:
        worker.http_server.stop()  # Dask starts it even without a dashboard
        configure_cache(self.cache)  # JAX is imported before Dask sets the worker's environment
        if self.cores:
            os.sched_setaffinity(0, self.cores)


def _divide_machine(workers: int | None) -> list[tuple[dict[str, str], list[int]]]:
    """Returns each local worker's environment and cores."""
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
    return [(place, cores[index :: len(places)]) for index, place in enumerate(places)]


@contextlib.contextmanager
def local_cluster(workers: int | None, retries: int) -> Iterator[distributed.SpecCluster]:
    common = {"host": _HOST, "dashboard": False, "dashboard_address": f"{_HOST}:0"}
    each = common | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    nannies = {
        index: {"cls": distributed.Nanny, "options": each | {"env": env, "plugins": [_PinToCores(cores)]}}
        for index, (env, cores) in enumerate(_divide_machine(workers))
    }
    config = {
        "distributed.scheduler.allowed-failures": retries,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        # Dask's settings would keep glibc from reusing scratch space.
        "distributed.nanny.pre-spawn-environ": {},
    }
    scheduler = {"cls": distributed.Scheduler, "options": common | {"port": 0}}
    before, log = set(os.environ), logging.getLogger("distributed")
    level = log.level
    log.setLevel(logging.CRITICAL)  # `silence_logs` does not reach the root logger's handlers
    try:
        with (
            dask.config.set(config),
            distributed.SpecCluster(nannies, scheduler, silence_logs=logging.CRITICAL) as cluster,
        ):
            cluster.loop.add_callback(cluster.scheduler.http_server.stop)
            yield cluster
    finally:
        log.setLevel(level)
        for name in os.environ.keys() - before:  # that Dask set for its workers
            del os.environ[name]


class _Client(distributed.Client):
    def start(self, **settings: Any) -> None:
        try:
            super().start(**settings)
        except (OSError, ValueError) as error:
            self.close()  # or it would hold up the interpreter's exit
            raise InputError(f"cannot reach a Dask scheduler at --cluster: {error}") from None


def _message(result: Any) -> str | None:
    if isinstance(result, distributed.KilledWorker):
        return "its worker died at every try; it may need more memory"
    return describe_error(result) if isinstance(result, BaseException) else result


def _submit(
    client: distributed.Client, tasks: Sequence[PointRun], retries: int
) -> Generator[tuple[PointRun, Any], None, None]:
    """Submits the tasks, and yields each with what it returned or raised. Closing it cancels the rest."""
    futures: dict[distributed.Future, PointRun] = {}
    try:
        for task in tasks:
            # Without a wrapper, Dask would search the task's tuples and dicts for work of its own.
            bare = task._replace(call=task.call._replace(plugins=()))
            try:
                work = functools.partial(_run_on_worker, bare, _pack(task), Path.cwd())
                futures[client.submit(work, key=f"jaxcov-{uuid.uuid4().hex}", retries=retries)] = task
            except (TypeError, pickle.PicklingError):
                yield (
                    task,
                    "its model, data or plug-in cannot be pickled for a worker; give a file or a module",
                )
        for future in distributed.as_completed(list(futures), loop=client.loop):
            try:
                result = future.result()
            except Exception as error:
                result = error
            yield futures.pop(future), result
    finally:
        if futures and client.status == "running":
            client.cancel(list(futures))


def run_on_cluster(
    tasks: Sequence[PointRun], cluster: Any, workers: int | None, retries: int
) -> Iterator[Ended]:
    """Runs the tasks on a cluster, and yields them in the order in which they end."""
    with contextlib.ExitStack() as stack:
        if cluster == LOCAL:
            cluster = stack.enter_context(local_cluster(workers, retries))
        client, lost = cluster, []
        if not isinstance(cluster, distributed.Client):
            client = stack.enter_context(_Client(cluster, set_as_default=False))
        for task, result in stack.enter_context(contextlib.closing(_submit(client, tasks, retries))):
            if isinstance(result, distributed.KilledWorker):
                lost.append(task)
            else:
                yield task, _message(result)
        # Dask blames a death on the runs that were waiting at that worker too, so each is tried again alone.
        for task in lost:
            ((_, result),) = _submit(client, [task], retries)
            yield task, _message(result)
