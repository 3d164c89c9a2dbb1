"""A recurrent layer as a Markov chain over the cells of a grid.

Du, Xie, Li, Ma, Liu and Zhao, "DeepStellar", ESEC/FSE 2019.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path
from jaxcov.coverage.profile import ROUNDING, Profile, read_profile
from jaxcov.coverage.recurrent.projection import MAX_WIDTH, StateSampler
from jaxcov.coverage.recurrent.steps import Direction, join_names
from jaxcov.coverage.statistics import Arrays, TrainingSet

START = -1  # the node that every trace leaves first
MAX_BOUNDARY = 2**22  # cells

Cells = Int[np.ndarray, "_n _k"]

_KIND = "abstraction"
_FAR = 2**30


def locate_cells(z: Any, low: Any, high: Any, m: int) -> Any:
    """Returns the cells ⌊m·(z − low)/(high − low)⌋, for NumPy and JAX arrays alike, also beyond the grid.

    The bounds themselves, and what passes them by rounding alone, lie inside.
    """
    xp = z.__array_namespace__()
    scale = 1 / xp.where(high > low, high - low, 1)  # a product rounds alike in NumPy and in every kernel
    share = (z - xp.broadcast_to(low, z.shape)) * xp.broadcast_to(scale, z.shape)
    cells = xp.clip(xp.floor(m * share), -_FAR, _FAR).astype(np.int32)
    return xp.where((share > -ROUNDING) & (share < 1 + ROUNDING), xp.clip(cells, 0, m - 1), cells)


def number_rows(rows: Int[np.ndarray, "n k"]) -> tuple[Cells, Int[np.ndarray, " n"]]:
    """Returns the sorted distinct rows and each row's place among them: a quick `np.unique(axis=0)`."""
    keys = np.zeros(len(rows), np.int64)
    for column in rows.T.astype(np.int64):
        column = column - column.min(initial=0)
        if (int(keys.max(initial=0)) + 1) * (size := int(column.max(initial=0)) + 1) >= 2**62:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * size + column
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first], places


def list_traces(traces: Any) -> list[Cells]:
    """Returns one trace or several as a list."""
    return [traces] if isinstance(traces, np.ndarray) and traces.ndim == 2 else list(map(np.asarray, traces))


def list_transitions(states: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " traces"]) -> Cells:
    """Returns the pairs (from, to) of traces that stand one after the other."""
    before = np.roll(states, 1)
    before[(lengths.cumsum() - lengths)[lengths > 0]] = START
    return np.stack([before, states], axis=1)


@dataclass(frozen=True, eq=False)
class Abstraction:
    """A Markov chain on a grid of a recurrent layer's states, as `abstract` builds it.

    Attributes:
        states: The cells that training visited, and `visits` how often.
        transitions: Pairs of numbers of states, or `START`, and `counts` how often each was taken.

    Example:
        >>> model = jaxcov.train("gru", "digits", units=8, epochs=3, learning_rate=0.02)
        >>> abstraction = jaxcov.abstract(model, "digits", k=2, m=5)
        >>> int(abstraction.visits.sum()) == 8 * abstraction.inputs  # an image is read in 8 steps
        True
    """

    layers: tuple[str, ...]
    k: int
    m: int
    correct: bool  # only the inputs that the model classifies correctly were profiled
    inputs: int
    mean: Float[np.ndarray, " width"] = field(repr=False)
    components: Float[np.ndarray, "k width"] = field(repr=False)
    explained: Float[np.ndarray, " k"] = field(repr=False)  # shares of the variance
    low: Float[np.ndarray, " k"] = field(repr=False)
    high: Float[np.ndarray, " k"] = field(repr=False)
    states: Cells = field(repr=False)
    visits: Int[np.ndarray, " states"] = field(repr=False)
    transitions: Int[np.ndarray, "pairs 2"] = field(repr=False)
    counts: Int[np.ndarray, " pairs"] = field(repr=False)
    origin: Mapping[str, Any] = field(repr=False, default_factory=dict)  # as a profile's

    @classmethod
    def of(cls, arrays: Arrays, origin: Mapping[str, Any]) -> "Abstraction":
        fields: Any = {name: value if value.ndim else value.item() for name, value in arrays.items()}
        return cls(**fields | {"layers": tuple(arrays["layers"].tolist())}, origin=origin)

    @property
    def profile(self) -> Profile:
        """A profile that holds this abstraction alone."""
        arrays = {f.name: np.asarray(getattr(self, f.name)) for f in dataclasses.fields(self)[:-1]}
        name = _name("+".join(self.layers), self.k, self.m, self.correct)
        return Profile(self.inputs, {}, {}, None, self.origin, statistics={name: arrays})

    def save(self, path: PathLike) -> None:
        """Writes a new file at `path`, which `load_abstraction` and `--profile` read."""
        self.profile.save(path)

    def cells(self, z: Float[np.ndarray, "n k"]) -> Cells:
        """Returns the cell of each projected state."""
        return locate_cells(z, self.low, self.high, self.m)

    def index(self, cells: Cells) -> Int[np.ndarray, " n"]:
        """Returns each cell's number among `states`, or `len(states)` for one that training never visited."""
        places = number_rows(np.concatenate([self.states, cells]))[1]
        known = np.full(places.max() + 1, len(self.states))
        known[places[: len(self.states)]] = np.arange(len(self.states))
        return known[places[len(self.states) :]]

    def probabilities(self) -> csr_array:
        """Returns the chain's matrix P(s → s′), by the states' numbers. The last row is the start's."""
        source, target = self.transitions[:, 0] % (len(self.states) + 1), self.transitions[:, 1]
        shares = self.counts / np.bincount(source, self.counts)[source]
        return csr_array((shares, (source, target)), (len(self.states) + 1, len(self.states)))

    def boundary(self, n: int) -> Cells:
        """Returns the other cells within n steps along the axes from a state, in rising order."""
        moves = np.concatenate([np.eye(self.k, dtype=np.int32), -np.eye(self.k, dtype=np.int32)])
        reached = edge = self.states
        for _ in range(n):
            if len(reached) + len(edge) * len(moves) > 8 * MAX_BOUNDARY or len(reached) > MAX_BOUNDARY:
                raise InputError(f"the boundary has more than {MAX_BOUNDARY:,} cells; lower n, k or m")
            cells, places = number_rows(
                np.concatenate([reached, (edge[:, None] + moves).reshape(-1, self.k)])
            )
            reached, edge = cells, np.delete(cells, places[: len(reached)], axis=0)
        return reached[self.index(reached) == len(self.states)]

    def plot(self, path: PathLike, traces: Sequence[Cells] = (), labels: Sequence[str] = ()) -> None:
        """Draws the chain on its first two axes.

        Args:
            path: A new `.png`, `.svg` or `.pdf` file.
            traces: Traces to draw over the chain.
            labels: Their names in the legend.
        """
        from jaxcov.coverage.recurrent.drawing import draw_chain

        draw_chain(as_path(path), self, list_traces(traces), labels)


def _name(layers: str, k: int, m: int, correct: bool) -> str:
    return f"{_KIND} of {layers}, k={k}, m={m}" + ("" if correct else ", of all inputs")


class Grid(NamedTuple):
    """Says which abstraction is wanted, and makes it."""

    layers: tuple[Direction, ...]
    k: int
    m: int
    correct: bool

    @property
    def name(self) -> str:
        return _name(join_names(self.layers), *self[1:])

    def checked(self) -> "Grid":
        if len({layer.steps for layer in self.layers}) > 1:
            raise InputError(f"{join_names(self.layers)} differ in their steps; choose one with layer=")
        if not self.k <= (width := sum(layer.units for layer in self.layers)) <= MAX_WIDTH:
            raise InputError(f"the state must be from k={self.k} to {MAX_WIDTH:,} wide, but is {width:,}")
        return self

    @property
    def sampler(self) -> StateSampler:
        return StateSampler(self.layers, self.correct)

    def result(self, training: TrainingSet) -> Arrays:
        made = self.sampler.project(self.k, training)
        projected = {
            "mean": made["mean"],
            **{name: made[name][: self.k] for name in ("components", "explained")},
        }
        z, lengths = made["z"][:, : self.k], made["lengths"]
        low, high = z.min(axis=0), z.max(axis=0)
        states, visited = number_rows(locate_cells(z, low, high, self.m))
        transitions, taken = number_rows(list_transitions(visited.astype(np.int32), lengths))
        chain = {"states": states, "visits": np.bincount(visited), "transitions": transitions}
        settings = self._asdict() | {"layers": [layer.name for layer in self.layers], "inputs": len(lengths)}
        arrays = projected | chain | settings | {"counts": np.bincount(taken), "low": low, "high": high}
        return {name: np.asarray(value) for name, value in arrays.items()}


def find_abstraction(profile: Profile, k: int | None, m: int | None) -> Abstraction:
    """Returns the one abstraction of the profile that has this grid. None stands for any."""
    every = (arrays for name, arrays in profile.statistics.items() if name.startswith(_KIND))
    held = [Abstraction.of(arrays, profile.origin) for arrays in every]
    fitting = [each for each in held if k in (None, each.k) and m in (None, each.m)]
    if len(fitting) != 1:
        listing = "; ".join(f"k={each.k}, m={each.m}" for each in held) or "none"
        raise InputError(
            f"{profile.path or 'the profile'} must hold one such abstraction, but holds: {listing}"
        )
    return fitting[0]


def load_abstraction(path: PathLike, k: int | None = None, m: int | None = None) -> Abstraction:
    """Reads a saved abstraction.

    Args:
        path: The file of an abstraction, or of a profile or detector that holds one.
        k: The number of axes, if the file holds several grids.
        m: The number of intervals, likewise.

    Returns:
        The abstraction.

    Example:
        >>> model = jaxcov.train("gru", "digits", units=8, epochs=3, learning_rate=0.02)
        >>> jaxcov.abstract(model, "digits", k=2, m=5).save("grid.npz")
        >>> jaxcov.load_abstraction("grid.npz").k
        2
    """
    return find_abstraction(read_profile(as_path(path)), k, m)
