"""Chooses which rows share a batch, so that recurrent layers on a CPU can skip the most steps."""

import numpy as np
from jaxtyping import Int, Shaped

from jaxcov.backends.compiling import is_cpu
from jaxcov.core.domain import Domain
from jaxcov.graph.graph import Graph

_SORTED_BATCHES, _SORTED_BYTES = 16, 2**24


def count_sorted_batches(graph: Graph, batch_bytes: int) -> int:
    """Returns how many consecutive batches are worth sorting together. One means that no row should move."""
    if not graph.recurrent or not is_cpu():
        return 1
    return int(np.clip(_SORTED_BYTES // batch_bytes, 1, _SORTED_BATCHES))


def order_by_length(domain: Domain, x: Shaped[np.ndarray, "rows values"]) -> Int[np.ndarray, " rows"]:
    """Returns the order of rows by their length or, without padding, by that of their constant start."""
    lengths = (x != x[:, :1]).argmax(axis=1) if domain.padding is None else domain.real(x).sum(axis=1)
    return lengths.argsort(kind="stable")
