"""Measures how many seconds a job and each of its parts take."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator


class Clock:
    def __init__(self) -> None:
        self._started, self._parts = time.perf_counter(), collections.defaultdict[str, float](float)

    @contextlib.contextmanager
    def __call__(self, part: str, compiling: Callable[[], float] = float) -> Iterator[None]:
        """Adds the duration of a block to `part`.

        `compiling` returns the seconds spent compiling so far. Those go to the part "compile" instead.
        """
        started, before = time.perf_counter(), compiling()
        yield
        self._parts["compile"] += (compiled := compiling() - before)
        self._parts[part] += time.perf_counter() - started - compiled

    def seconds(self) -> dict[str, float]:
        return {"total": time.perf_counter() - self._started, **self._parts}
