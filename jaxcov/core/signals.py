"""Lets a run shut down cleanly on Ctrl-C or SIGTERM."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax

from jaxcov.core.terminal import printable


class Stopped(KeyboardInterrupt):
    """Raised on every host at the same point of the run, once any host is asked to stop."""


def _terminate(error: BaseException | None) -> None:
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:  # so nothing runs after it
        if error is None or isinstance(error, Stopped):
            jax.distributed.shutdown()  # or JAX would take this process for lost, and abort the others
        elif isinstance(error, Exception):  # such as a checkpoint that could not be written
            print(f"jaxcov: {printable(error)}", file=sys.stderr, flush=True)
    signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def defer_signals() -> Iterator[threading.Event]:
    """Defers Ctrl-C and SIGTERM within a block, and yields an event that the first of them sets.

    A second signal acts at once. A deferred SIGTERM takes its usual course when the block ends.
    """
    asked, received = threading.Event(), list[int]()
    usual: dict[int, Any] = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    usual = {number: handler for number, handler in usual.items() if handler not in (None, signal.SIG_IGN)}
    if threading.current_thread() is not threading.main_thread():
        usual = {}

    def note(number: int, _: object) -> None:
        received.append(number)
        asked.set()
        signal.signal(number, usual[number])

    for number in usual:
        signal.signal(number, note)
    error = None
    try:
        yield asked
    except BaseException as raised:
        error = raised
        raise
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        if signal.SIGTERM in received:
            _terminate(error)
