"""The choices of a fuzzer that depend on the device."""

import jax

from jaxcov.backends.compiling import is_cpu

_PIECE_WORK = 2**37  # multiplications, about a second of a core
_LIGHT_WORK = 2**21  # of one input, beside which an exchange still counts
_HOST_CORPUS_BYTES = 2**32


def widen_batch(batch_size: int, work: int) -> int:
    """Returns a fuzzer's batch size from that of a forward pass, whose rows take `work` multiplications.

    Each batch costs an exchange, so where inputs are cheap it pays to make it larger.
    """
    if not is_cpu() or batch_size < 48:
        return batch_size
    return min((4 if work <= _LIGHT_WORK else 2) * batch_size, 384)


def choose_piece_size(batch_size: int, work: int) -> int:
    """Returns how many rows of a batch, of `work` multiplications each, one call takes. It divides the batch.

    A CPU takes a heavy model's batch in pieces, since a search can stop only between two calls.
    """
    most = min(max(_PIECE_WORK // work, 1), batch_size) if is_cpu() else batch_size
    return max(size for size in range(1, most + 1) if batch_size % size == 0)


def choose_model_rows(piece_size: int, fastest: int) -> int:
    """Returns how many rows of a piece the models take at once. A CPU's cache holds the `fastest` number."""
    return fastest if is_cpu() and piece_size >= 3 * fastest else piece_size


def mutates_at_once() -> bool:
    """Tells whether to mutate parents together. A CPU takes them in turn, so that none waits for another."""
    return not is_cpu()


def limit_corpus_bytes() -> int:
    """Returns how large a corpus may be: half of an accelerator's memory, or 4 GiB of the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2 * _HOST_CORPUS_BYTES) // 2
