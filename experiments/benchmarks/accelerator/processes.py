"""Runs tasks in processes of their own, which warm up side by side and are then timed one at a time.

The processes are forked, which spares each the imports. So the parent must never start a JAX back end.
"""

import contextlib
import math
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax

Result = dict[str, Any]
Measure = Callable[[], Result]

_EXIT_SECONDS = 5.0


class Task(NamedTuple):
    """One measurement."""

    key: tuple[str, ...]  # where its result goes in the report
    prepare: Callable[[], Measure]  # does all that need not have the machine to itself
    on_cpu: bool = False  # whether JAX is kept from the accelerator
    check: Callable[[Result], Result] | None = None  # finishes the result, in a process that has only the CPU


def _serve(task: Task, parent: Connection) -> None:
    if task.on_cpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    try:
        measure = task.prepare()
        parent.send(None)
        parent.recv()
        parent.send(measure())
    except Exception as error:
        traceback.print_exc()
        parent.send({"error": f"{type(error).__name__}: {error}"})


class _Worker:
    def __init__(self, task: Task) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, child = context.Pipe()
        self._process = context.Process(target=_serve, args=(task, child))
        self._process.start()
        child.close()

    def receive(self, until: float, doing: str) -> Any:
        """Returns None once the task is warm. Otherwise it returns a result, and ends the process."""
        try:
            if self._pipe.poll(None if until == math.inf else max(until - time.monotonic(), 0)):
                if (message := self._pipe.recv()) is None:
                    return None
                self._process.join(_EXIT_SECONDS)
            else:
                message = {"skipped": f"its time ran out while it was {doing}"}
        except (EOFError, ConnectionError):
            self._process.join(_EXIT_SECONDS)
            message = {
                "error": f"its process ended with status {self._process.exitcode} while it was {doing}"
            }
        self.stop()
        return message

    def measure(self, until: float) -> Result:
        with contextlib.suppress(ConnectionError):  # which `receive` reports
            self._pipe.send(None)
        return self.receive(until, "measured")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _run_wave(tasks: Sequence[Task], deadline: float) -> Iterator[tuple[Task, Result]]:
    def allow(share: float) -> float:
        """Returns the time by which a step must end, so that one that hangs leaves time for the others."""
        return time.monotonic() + share * (deadline - time.monotonic())

    with contextlib.ExitStack() as stack:
        workers = []
        for task in tasks if time.monotonic() < deadline else ():
            workers.append(_Worker(task))
            stack.callback(workers[-1].stop)
        warm_by = allow(0.6)
        early = [worker.receive(warm_by, "warming up") for worker in workers]
        for index, task in enumerate(tasks):
            if not workers:
                yield task, {"skipped": "the deadline had passed"}
            else:
                yield task, early[index] or workers[index].measure(allow(0.4))


def run_tasks(
    tasks: Sequence[Task], together: int, deadline: float = math.inf
) -> Iterator[tuple[Task, Result]]:
    """Yields each task with its result, `together` of them at a time. The deadline is by `time.monotonic`.

    The result of a task that failed holds `error`, and that of one that had no time `skipped`.
    """
    waiting, checks = list(tasks), list[Task]()
    while waiting or checks:
        wave, waiting = checks + waiting[:together], waiting[together:]
        checks = []
        for task, result in _run_wave(wave, deadline):
            if task.check and not result.keys() & {"error", "skipped"}:
                checks.append(Task(task.key, untimed(task.check, result), on_cpu=True))
            else:
                yield task, result


def untimed(function: Callable[..., Result], *arguments: Any) -> Callable[[], Measure]:
    """Returns the `prepare` of a task that may do all its work beside others."""
    return lambda: function(*arguments).copy
