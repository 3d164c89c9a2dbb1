"""Large arrays, which are kept in files and never held whole."""

import math
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from jaxcov.core.errors import InputError

SMALL_BYTES = 2**25  # an array up to this size is simply held in memory
MAX_BYTES = 2**34  # of an array that must be unpacked; one that is mapped in place has no limit

_PIECE_VALUES = 2**22  # how much of an array is copied at once


def slices(shape: tuple[int, ...]) -> Iterator[slice]:
    size = max(1, _PIECE_VALUES // math.prod(shape[1:]))
    return (slice(start, start + size) for start in range(0, shape[0], size))


def release(x: Any) -> None:
    """Hands back the pages of a mapped file that were read, which would else count as the job's memory."""
    read_only = False
    while isinstance(x, np.ndarray):
        # Not so for a caller's copy-on-write map, which would lose its changes.
        read_only, x = getattr(x, "mode", None) == "r", x.base
    if read_only and isinstance(x, mmap.mmap) and len(x) > SMALL_BYTES and hasattr(mmap, "MADV_DONTNEED"):
        x.madvise(mmap.MADV_DONTNEED)


def pieces(x: np.ndarray) -> Iterator[np.ndarray]:
    for rows in slices(x.shape):
        release(x)
        yield x[rows]


def check_unpacked_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"an array unpacks to more than {MAX_BYTES >> 30} GiB; save it as an .npy file")


def gather_bytes(parts: Iterable[np.ndarray | bytes], dtype: Any) -> np.ndarray:
    """Joins the parts' bytes into one flat, read-only array. A large one lies in a temporary file."""
    with tempfile.SpooledTemporaryFile(SMALL_BYTES) as file:
        for part in parts:
            try:
                file.write(part if isinstance(part, bytes) else part.tobytes())
            except OSError as error:
                raise InputError(
                    f"cannot unpack it into {tempfile.gettempdir()}: {error.strerror}; set TMPDIR elsewhere"
                ) from error
            check_unpacked_size(file.tell())
        size = file.tell()
        file.seek(0)
        return np.memmap(file, dtype, "r") if size > SMALL_BYTES else np.frombuffer(file.read(), dtype)


def unpack(stream: IO[bytes] | Any, dtype: Any) -> np.ndarray:
    """Reads the rest of a compressed stream into an array, as `gather_bytes` does."""
    return gather_bytes(iter(lambda: stream.read(2**20), b""), dtype)
