"""Criteria on which neurons lead their layer (Ma et al., "DeepGauge", ASE 2018). Ties go to the lower index.

BKNC and the graded variants are DeepHunter's (Xie et al., ISSTA 2019).
"""

import itertools
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.options import whole
from jaxcov.coverage import keyset
from jaxcov.coverage.criteria.bits import Hits, SparseBits
from jaxcov.coverage.criterion import Coverage, Criterion, Flags, setting
from jaxcov.coverage.keyset import Keys, KeySet
from jaxcov.coverage.reading import NEURONS, Activations

RANKS = whole(1, 10**6)


def top_neurons(
    a: Float[Array, "b n"], spans: dict[str, slice], k: int
) -> tuple[Int[Array, "b slots"], Int[np.ndarray, " slots"]]:
    """Returns the indices of the k largest neurons of each layer, and the rank of each column."""
    a = jnp.where(a == 0, 0, a)  # or −0 would rank below 0
    neurons, ranks = [jnp.zeros((len(a), 0), jnp.int32)], [np.zeros(0, np.int32)]
    # Layers of one width are ranked together, which keeps the kernel of a deep model small.
    by_width = sorted(spans.values(), key=lambda span: span.stop - span.start)
    for width, group in itertools.groupby(by_width, key=lambda span: span.stop - span.start):
        layers = list(group)
        best = lax.top_k(jnp.stack([a[:, span] for span in layers], axis=1), min(k, width))[1]
        neurons.append((best + np.array([[[span.start] for span in layers]], np.int32)).reshape(len(a), -1))
        ranks.append(np.tile(np.arange(min(k, width), dtype=np.int32), len(layers)))
    return jnp.concatenate(neurons, axis=1), np.concatenate(ranks)


class TopK(SparseBits):
    """TKNC: a neuron is covered once it is among the k largest of its layer."""

    about = "Neurons that were among the k largest of their layer"
    sign: ClassVar[int] = 1
    k: int = setting(RANKS, 3, static=True)

    def observe(self, activations: Activations) -> Hits:
        neurons, ranks = top_neurons(self.sign * activations[NEURONS], self.spans, self.k)
        return neurons + (ranks % self.depth * self.neurons)[None]


class BottomK(TopK):
    """BKNC: a neuron is covered once it is among the k smallest. After a ReLU, ties decide nearly all."""

    about = "Neurons that were among the k smallest of their layer"
    sign = -1


class GradedTopK(TopK):
    """The neuron of rank r < k sets its bit r. The total is k·N even where a layer is narrower than k."""

    about = "DeepHunter's TKNC: a bit for each neuron and each of the top k ranks"
    k: int = setting(RANKS, 10, static=True)

    @property
    def depth(self) -> int:
        return self.k


class GradedBottomK(GradedTopK):
    about = "DeepHunter's BKNC: the same for the bottom k ranks"
    sign = -1


class TopKPatterns(Criterion):
    """TKNP: the number of distinct patterns, a pattern being every layer's set of k largest neurons.

    A pattern is kept as a 63-bit hash. Among a million, two collide with a chance of 1 in 18 million.
    """

    about = "Distinct patterns of all layers' k largest neurons; a count"
    k: int = setting(RANKS, 1, static=True)

    def init(self) -> KeySet:
        return keyset.empty()

    def has_room(self, state: KeySet, rows: int) -> Bool[Array, ""]:
        return keyset.has_room(state, rows)

    def reserve(self, state: KeySet, rows: int) -> KeySet:
        return keyset.reserve(state, rows)

    def observe(self, activations: Activations) -> Keys:
        codes = np.random.default_rng(0).integers(2**32, size=(self.neurons, 2), dtype=np.uint32)
        return jnp.asarray(codes)[top_neurons(activations[NEURONS], self.spans, self.k)[0]].sum(
            axis=1, dtype=jnp.uint32
        )

    def update(self, state: KeySet, seen: Keys, counts: Flags) -> tuple[KeySet, Flags]:
        return keyset.insert(state, seen, counts)

    def merge(self, state: KeySet, other: KeySet) -> KeySet:
        return keyset.union(state, other)

    def value(self, state: KeySet, name: str = "") -> Coverage:
        return Coverage(name, int(np.asarray(state.size)), None, {})
