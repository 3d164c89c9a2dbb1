"""How alike two abstract traces are: the Jaccard index of their states (SBTSIM) or transitions (TBTSIM)."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array

from jaxcov.core.errors import choose
from jaxcov.coverage.recurrent.abstraction import Cells, list_traces, list_transitions, number_rows

MEASURES = {"sbtsim": False, "tbtsim": True}  # whether it compares transitions


def make_item_sets(traces: Sequence[Cells], measure: str, multiset: bool) -> csr_array:
    """Returns each trace's states or transitions as a row of ones. A multiset tells repeats apart."""
    lengths = np.array([len(trace) for trace in traces])
    items, rows = number_rows(np.concatenate(traces))[1], np.arange(len(traces)).repeat(lengths)
    if choose("measure", measure, MEASURES):
        items = number_rows(list_transitions(items, lengths))[1]
    held, places = number_rows(np.stack([rows, items], axis=1))
    visits = np.bincount(places) if multiset else np.ones(len(held), int)
    rows, items = held.repeat(visits, axis=0).T
    turn = np.arange(len(items)) - (visits.cumsum() - visits).repeat(visits)
    columns, items = number_rows(np.stack([items, turn], axis=1))
    return csr_array((np.ones(len(rows), np.int32), (rows, items)), (len(traces), len(columns)))


def jaccard(a: csr_array, b: csr_array) -> Float[np.ndarray, "a b"]:
    """Returns the Jaccard index of each pair of rows. Two empty rows are alike."""
    shared = (a @ b.T).toarray()
    either = np.diff(a.indptr)[:, None] + np.diff(b.indptr)[None] - shared
    return np.divide(shared, either, out=np.ones(shared.shape), where=either > 0)


def similarity(
    a: Sequence[Cells] | Cells, b: Sequence[Cells] | Cells, measure: str = "sbtsim", *, multiset: bool = False
) -> Float[np.ndarray, "a b"]:
    """Computes the Jaccard similarity of each trace in one list with each in another.

    Cells that training never visited count, and so does the step from the start.

    Args:
        a: Traces, as `traces` returns them.
        b: More traces.
        measure: "sbtsim" compares their states, and "tbtsim" their transitions.
        multiset: Whether a state or transition counts as often as it occurs.

    Returns:
        A matrix with a row for each of `a` and a column for each of `b`.

    Example:
        >>> jaxcov.similarity([np.array([[0], [1], [2]])], [np.array([[1], [2], [3]])])
        array([[0.5]])
    """
    a, b = list_traces(a), list_traces(b)
    sets = make_item_sets([*a, *b], measure, multiset)
    return jaccard(sets[: len(a)], sets[len(a) :])
