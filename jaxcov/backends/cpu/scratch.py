"""Makes glibc keep a kernel's scratch space from one call to the next, up to the 64 MB of a thread's heap.

Faulting its pages in again can take a quarter of a call.
"""

import contextlib
import ctypes
import platform
import threading
from collections.abc import Iterator

from jaxcov.backends.batches import REUSED_BYTES, reuse_scratch

_HEAP_BYTES = 2**26
# The numbers of M_TOP_PAD and M_MMAP_MAX, each with the value that keeps a heap, and its default.
_SETTINGS = {-2: (_HEAP_BYTES, 2**17), -4: (0, 65536)}

_keeping = threading.Lock()  # held by the outermost loop


@contextlib.contextmanager
def keeping_scratch(size: int) -> Iterator[None]:
    """Reuses scratch space of so many bytes. Afterwards the allocator has its defaults, and returns it."""
    reuse_scratch()
    gains = REUSED_BYTES < size < _HEAP_BYTES and platform.libc_ver()[0] == "glibc"
    if not (gains and _keeping.acquire(blocking=False)):
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        for number, (value, _) in _SETTINGS.items():
            libc.mallopt(number, value)
        yield
    finally:
        for number, (_, default) in _SETTINGS.items():
            libc.mallopt(number, default)
        libc.malloc_trim(0)
        _keeping.release()
