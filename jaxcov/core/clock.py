"""The seconds of a job, and of its parts."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator


class Clock:
    def __init__(self) -> None:
        self._started, self._parts = time.perf_counter(), collections.defaultdict[str, float](float)

    @contextlib.contextmanager
    def __call__(self, part: str, compiling: Callable[[], float] = float) -> Iterator[None]:
        """Times a block. `compiling` tells the seconds so far that count as the part "compile" instead."""
        started, before = time.perf_counter(), compiling()
        yield
        self._parts["compile"] += (compiled := compiling() - before)
        self._parts[part] += time.perf_counter() - started - compiled

    def seconds(self) -> dict[str, float]:
        return {"total": time.perf_counter() - self._started, **self._parts}
