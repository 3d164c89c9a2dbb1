"""How alike two abstract traces are: the Jaccard index of their states (SBTSIM) or transitions (TBTSIM)."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array

from jaxcov.core.errors import choose
from jaxcov.coverage.recurrent.abstraction import Cells, listed_traces, numbered, steps_between

MEASURES = {"sbtsim": False, "tbtsim": True}  # whether it compares transitions


def item_sets(traces: Sequence[Cells], measure: str, multiset: bool) -> csr_array:
    """A row of ones for each trace. In a multiset an item's second visit is another item, and so on."""
    lengths = np.array([len(trace) for trace in traces])
    items, rows = numbered(np.concatenate(traces))[1], np.arange(len(traces)).repeat(lengths)
    if choose("measure", measure, MEASURES):
        items = numbered(steps_between(items, lengths))[1]
    held, places = numbered(np.stack([rows, items], axis=1))
    visits = np.bincount(places) if multiset else np.ones(len(held), int)
    rows, items = held.repeat(visits, axis=0).T
    turn = np.arange(len(items)) - (visits.cumsum() - visits).repeat(visits)
    columns, items = numbered(np.stack([items, turn], axis=1))
    return csr_array((np.ones(len(rows), np.int32), (rows, items)), (len(traces), len(columns)))


def jaccard(a: csr_array, b: csr_array) -> Float[np.ndarray, "a b"]:
    """Two empty traces are alike."""
    shared = (a @ b.T).toarray()
    either = np.diff(a.indptr)[:, None] + np.diff(b.indptr)[None] - shared
    return np.divide(shared, either, out=np.ones(shared.shape), where=either > 0)


def similarity(
    a: Sequence[Cells] | Cells, b: Sequence[Cells] | Cells, measure: str = "sbtsim", *, multiset: bool = False
) -> Float[np.ndarray, "a b"]:
    """Of each trace in `a` with each in `b`. Unknown cells count, and so does the step from the start."""
    a, b = listed_traces(a), listed_traces(b)
    sets = item_sets([*a, *b], measure, multiset)
    return jaccard(sets[: len(a)], sets[len(a) :])
