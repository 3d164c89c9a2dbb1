"""Orders of test inputs, and how early an order exposes faults."""

import numpy as np
from jaxtyping import Bool, Float, Int, Real
from scipy.sparse import csr_array
from scipy.special import entr, softmax

Order = Int[np.ndarray, " rows"]
Scores = Real[np.ndarray, " rows"]


def order_by_score(scores: Scores) -> Order:
    """Orders rows by falling score, the lower index first on ties: the coverage-total method (CTM)."""
    return np.argsort(-scores, kind="stable")


def cover_greedily(bits: csr_array) -> Int[np.ndarray, " chosen"]:
    """Keeps taking the row that adds most bits, the lowest on ties, while any adds one."""
    used, columns = (
        np.unique(bits.indices, return_inverse=True) if bits.shape[1] > bits.nnz else (None, bits.indices)
    )
    width = bits.shape[1] if used is None else len(used)
    holders = csr_array((bits.data, columns, bits.indptr), (bits.shape[0], width)).tocsc()
    gains, covered, chosen = np.diff(bits.indptr).astype(np.int32), np.zeros(width, bool), []
    # Gains only fall, so the rows at the top gain can be tried in order, without a search for each.
    while best := gains.max():
        for row in np.flatnonzero(gains == best).tolist():
            if gains[row] == best:
                own = columns[bits.indptr[row] : bits.indptr[row + 1]]
                new = own[~covered[own]]
                covered[new] = True
                starts, sizes = holders.indptr[new], holders.indptr[new + 1] - holders.indptr[new]
                places = np.arange(sizes.sum()) + (starts - sizes.cumsum() + sizes).repeat(sizes)
                np.subtract.at(gains, holders.indices[places], np.int32(1))
                chosen.append(row)
    return np.array(chosen, int)


def order_by_additional(chosen: Int[np.ndarray, " chosen"], scores: Scores) -> Order:
    """Puts the `chosen` rows first and the rest by falling score: the coverage-additional method (CAM)."""
    rest = order_by_score(scores)
    return np.concatenate([chosen, rest[~np.isin(rest, chosen)]])


def drop_redundant(bits: csr_array, chosen: Int[np.ndarray, " chosen"]) -> Int[np.ndarray, " kept"]:
    """Drops, from the last backwards, each row all of whose bits other rows set too."""
    own = bits[chosen]
    _, columns, holders = np.unique(own.indices, return_inverse=True, return_counts=True)
    kept = np.ones(len(chosen), bool)
    for index in reversed(range(len(chosen))):
        if (holders[mine := columns[own.indptr[index] : own.indptr[index + 1]]] > 1).all():
            holders[mine] -= 1
            kept[index] = False
    return chosen[kept]


def measure_uncertainty(logits: Float[np.ndarray, "b classes"]) -> dict[str, Float[np.ndarray, " b"]]:
    """Returns the Gini impurity 1 − Σ p² (Feng et al., "DeepGini", ISSTA 2020) and the entropy."""
    p = softmax(np.nan_to_num(logits).astype(float), axis=1)
    return {"gini": (p * (1 - p)).sum(axis=1), "entropy": entr(p).sum(axis=1)}


def apfd(order: Order, faults: Bool[np.ndarray, " rows"]) -> float:
    """Returns the average percentage of faults detected (APFD).

    That is 1 − Σ r_i/(f·n) + 1/(2n) for f faults at ranks r_i, from 1, among n rows.
    """
    ranks = np.flatnonzero(faults[order]) + 1
    return float(1 - (ranks.mean() - 0.5) / len(order))
