"""What an operator is given, and what it makes."""

import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from jaxtyping import Int

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import Domain
from jaxcov.core.options import PART, POSITIVE, SEED, Options, one_of, option, several, whole
from jaxcov.data.dataset import Rows
from jaxcov.graph.graph import Graph
from jaxcov.graph.module import Params
from jaxcov.graph.ops import EachStep, Op
from jaxcov.training.batches import Examples

T = TypeVar("T")

# NumPy promises that this class, unlike its successor, draws the same numbers in every version.
Random = np.random.RandomState


class NoSiteError(Exception):
    """The model has no place where the operator is legal. The message says what is missing."""


@dataclass(frozen=True)
class OperatorOptions(Options):
    """The settings that, with an operator and a key, determine a mutant."""

    ratio: float = option(
        PART,
        0.01,
        "The share of weights, neurons or training rows that is drawn; at least one is.",
    )
    scope: str | None = option(
        one_of("layer", "network"),
        None,
        "Draw from each layer in turn, or from the whole network. By default layer for gf, else network.",
    )
    sigma: float = option(POSITIVE, 0.2, "Deviation of the noise that gf adds to a weight.")
    relative_sigma: float = option(POSITIVE, 0.5, "Deviation of the factor in the recurrent _fuzz operators.")
    decimals: int = option(whole(0, 6), 2, "Decimals that the recurrent _round operators keep.")
    noise: float = option(
        POSITIVE, 1.0, "Deviation of the noise that np adds to inputs as the model sees them."
    )
    forms: tuple[str, ...] = option(
        several(one_of("global", "local")),
        ("global", "local"),
        "Data operators draw from all rows, from one class, or each way in turn.",
    )
    seed: int = option(SEED, 0, "Decides the mutants, their training, and the reduction.")


@dataclass(frozen=True, eq=False)
class Change:
    """How a mutant differs from the original."""

    what: str  # a description for the report
    weights: Params = field(default_factory=dict)  # the arrays that are replaced or new
    graph: Graph | None = None
    examples: Examples | None = None  # to be trained on

    def onto(self, params: Params) -> Params:
        return {**params, **{name: {**params.get(name, {}), **w} for name, w in self.weights.items()}}

    def checksum(self) -> int:
        """Returns a number that is the same for equal mutants of one operator."""
        arrays = [array for w in self.weights.values() for array in w.values()]
        if self.examples:
            arrays += [self.examples.rows, self.examples.y, *self.examples.noise.values()]  # type: ignore[list-item]
        start = zlib.crc32((repr(list(self.weights)) if arrays else self.what).encode())
        return functools.reduce(
            lambda crc, each: zlib.crc32(np.ascontiguousarray(each).data, crc), arrays, start
        )


Maker = Callable[[int, Random], Change]  # from a mutant's key and its own random numbers


@dataclass(frozen=True, eq=False)
class MutationTarget:
    subject: BoundModel  # with NumPy weights
    domain: Domain
    options: OperatorOptions
    open_to_change: Callable[[str], bool]  # tells whether the layer of that name may be mutated
    labels: Rows | None = None  # of the training data

    @property
    def graph(self) -> Graph:
        return self.subject.graph

    def weight(self, layer: str, name: str) -> np.ndarray:
        return np.asarray(self.subject.params[layer][name])

    def count(self, total: int, least: int = 1) -> int:
        """Returns how many of `total` items to draw, by `--ratio`."""
        return min(max(round(self.options.ratio * total), least), total)

    def in_turn(self, sites: Sequence[T], missing: str) -> Callable[[int], T]:
        """Returns a function from a key to a site, which gives every site once before it repeats any."""
        if not sites:
            raise NoSiteError(missing)
        order = Random(self.options.seed).permutation(len(sites))
        return lambda key: sites[order[key % len(sites)]]


def draw_indices(rng: Random, total: int, count: int) -> Int[np.ndarray, " count"]:
    """Draws `count` distinct indices below `total`, sorted, in a time that depends on `count` alone."""
    if 4 * count > total:
        return np.sort(rng.permutation(total)[:count])
    found = np.zeros(0, np.int64)
    while missing := count - len(found):
        found = np.sort(np.concatenate([found, rng.randint(total, size=missing, dtype=np.int64)]))
        found = found[np.concatenate([[True], found[1:] != found[:-1]])]
    return found


def unwrap_op(op: Op) -> Op:
    """Returns the operation itself, without any `EachStep` that applies it to each step."""
    return unwrap_op(op.op) if isinstance(op, EachStep) else op
