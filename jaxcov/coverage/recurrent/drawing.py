"""The picture of an abstraction: its chain on the first two axes, with traces over it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from jaxcov.core.errors import InputError
from jaxcov.core.files import check_new, writing

if TYPE_CHECKING:
    from jaxcov.coverage.recurrent.abstraction import Abstraction, Cells

_MOST_LINES = 3000
_FORMATS = ("png", "svg", "pdf")


def _place_cells(cells: "Cells", m: int) -> np.ndarray:
    """Returns the cells' places in the plane. A third axis shifts a cell within its square."""
    cells = np.pad(cells, ((0, 0), (0, max(3 - cells.shape[1], 0))))
    return cells[:, :2] + 0.15 + 0.7 * (cells[:, 2:3].clip(0, m - 1) + 0.5) / m


def draw_chain(path: Path, chain: "Abstraction", traces: Sequence["Cells"], labels: Sequence[str]) -> None:
    if (kind := path.suffix.lower()[1:]) not in _FORMATS:
        raise InputError(f"a plot is saved as {', '.join(_FORMATS)}, got {str(path)!r}")
    check_new(path)
    figure, places = Figure((7, 7), layout="constrained"), _place_cells(chain.states, chain.m)
    axes, (source, target) = figure.subplots(), chain.transitions.T
    moves = np.flatnonzero((source >= 0) & (source != target))
    moves = moves[np.argsort(-chain.counts[moves])[:_MOST_LINES]]
    widths = 2.5 * np.sqrt(chain.counts[moves] / chain.counts[moves].max(initial=1))
    axes.add_collection(
        LineCollection(list(places[chain.transitions[moves]]), colors="0.75", linewidths=widths)
    )
    axes.scatter(
        places[:, 0], places[:, 1], s=2 + 120 * np.sqrt(chain.visits / chain.visits.max()), c="0.45", zorder=2
    )
    for index, trace in enumerate(traces):
        path_, colour = _place_cells(np.asarray(trace), chain.m), f"C{index % 10}"
        label = labels[index] if index < len(labels) else f"trace {index}"
        axes.plot(*path_.T, ".-", color=colour, label=" " + str(label).replace("$", r"\$"), zorder=3)
        axes.plot(*path_[-1:].T, "s", color=colour, markersize=9, zorder=3)
    title = (
        f"{len(chain.states):,} states and {len(chain.transitions):,} transitions, k={chain.k}, m={chain.m}"
    )
    axes.set(title=title, xlabel="interval on the first axis", ylabel="interval on the second axis")
    if 0 < len(traces) <= 10:
        axes.legend(title="a square ends a trace")
    with writing(path) as partial:
        figure.savefig(partial, format=kind)
