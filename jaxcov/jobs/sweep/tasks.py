"""One run of a sweep, done so that it may be killed and tried again."""

import contextlib
import shutil
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from jaxcov.backends.compiling import make_room
from jaxcov.core.errors import InputError
from jaxcov.core.spelling import command_line
from jaxcov.jobs.sweep.commands import COMMANDS, Call
from jaxcov.jobs.sweep.identity import Identity, activate_code
from jaxcov.store.folder import Run, load_run
from jaxcov.store.resuming import UNFINISHED, NotResumableError

RUNS, LOCKS = "runs", ".locks"


class PointRun(NamedTuple):
    command: str
    call: Call
    identity: Identity
    seed: int | None  # None for a command that has no random choices
    sweep: Path

    @property
    def folder(self) -> Path:
        seed = "" if self.seed is None else f"-seed{self.seed}"
        return self.sweep / RUNS / f"{self.identity.key}{seed}"

    def load_attempt(self) -> Run | None:
        """Returns the run that an earlier attempt left, finished or not, if it can be read."""
        with contextlib.suppress(InputError):
            return load_run(self.folder)
        return None

    def finished(self) -> Run | None:
        run = self.load_attempt()
        return (
            run if run and run.summary["stopped"] not in UNFINISHED and self.identity.matches(run) else None
        )


Ended = tuple[PointRun, str | None]  # with what went wrong


def _run(task: PointRun) -> None:
    """Runs the command from an earlier attempt's checkpoint if that serves, and else from the start."""
    command, seed = COMMANDS[task.command], {} if task.seed is None else {"seed": task.seed}
    call = task.call._replace(settings=task.call.settings | seed)
    if command.resumes and task.load_attempt():
        with contextlib.suppress(NotResumableError):
            command.run(call, task.folder)
            return
    if task.folder.exists():
        shutil.rmtree(task.folder)
    command.run(call, task.folder)


@command_line()  # the sweep, which may be in another process, respells the message for its caller
def perform(task: PointRun) -> str | None:
    """Runs a task unless it is finished.

    Bad input is returned as a message, since it would fail again. Other errors are raised.
    """
    # It waits, since a worker that was given up for lost may still be at this run.
    with filelock.FileLock(task.sweep / LOCKS / task.folder.name):
        if task.finished():
            return None
        if activate_code(task.call) != task.identity.code:
            return "jaxcov or a plug-in has changed since the sweep began, or differs on a worker"
        make_room()
        try:
            _run(task)
        except InputError as error:
            return str(error)
        if not task.identity.matches(load_run(task.folder)):
            return "a model or the data has changed since the sweep began"
    return None


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def _passing_on_interrupts() -> Iterator[None]:
    """Raises `KeyboardInterrupt` after the block if Ctrl-C came during it.

    A search takes Ctrl-C for itself, and leaves no sign of it if that comes as it ends anyway.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    receiver, sender = socket.socketpair()
    with receiver, sender:
        sender.setblocking(False)
        usual = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(usual)
        sender.close()
        if signal.SIGINT in receiver.recv(2**16):
            raise KeyboardInterrupt


def run_in_process(tasks: Sequence[PointRun]) -> Iterator[Ended]:
    for task in tasks:
        with _passing_on_interrupts():
            try:
                error = perform(task)
            except Exception as raised:  # one run's failure must not stop the rest
                error = describe_error(raised)
        if not error and not task.finished():  # by a SIGTERM whose handler returned
            raise KeyboardInterrupt
        yield task, error
