"""Surprise adequacy and its coverage (Kim, Feldt and Yoo, ICSE 2019; MDSA: Kim, Ju, Feldt and Yoo, FSE 2020).

z is the vector of a layer's neuron values, and Z_c the n training vectors for which the model gave the same
class as for z. A regression has one class.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.core.options import FINITE, NOT_NEGATIVE, TEXT, whole
from jaxcov.coverage.criteria.bits import SparseBits
from jaxcov.coverage.criteria.neighbours import Candidates, block_of, pad_to_blocks
from jaxcov.coverage.criteria.whitening import Whitening, whiten
from jaxcov.coverage.criterion import Coverage, Flags, derived, setting
from jaxcov.coverage.profile import Profile
from jaxcov.coverage.reading import LOGITS, NEURONS, Activations

MOST = 1e9  # also the surprise of a class that the profile never got

Vectors = Float[Array, "b d"]
Classes = Int[Array, " b"]
Values = Float[Array, " b"]

_TILE = 128  # queries that visit the profile together


class Surprises(NamedTuple):
    bucket: Int[Array, "b 1"]
    value: Values


class Tally(NamedTuple):
    table: Any
    outside: Any  # inputs that reached no bucket
    least: Any
    most: Any


class Grouped(NamedTuple):
    """A profile's vectors in order of class, each in the coordinates of its class."""

    vectors: Float[Any, "rows d"]
    classes: Int[Any, " rows"]  # −1 for padding
    starts: Int[Any, " classes+1"]

    @classmethod
    def of(cls, groups: list[np.ndarray]) -> "Grouped":
        sizes = list(map(len, groups))
        classes = np.arange(len(groups), dtype=np.int32).repeat(sizes)
        return cls(
            pad_to_blocks(np.concatenate(groups, dtype=np.float32)),
            pad_to_blocks(classes, -1),
            np.cumsum([0, *sizes]),
        )

    def same_class(self, classes: Classes) -> Candidates:
        def block(start: Array) -> tuple[Array, Array]:
            return block_of(self.vectors, start), block_of(self.classes, start)[:, None] == classes[None]

        starts = jnp.asarray(self.starts)
        return Candidates(block, starts[classes.min()], starts[classes.max() + 1])


def _map_tiles(function: Callable[[Vectors, Classes], Values], z: Vectors, classes: Classes) -> Values:
    """Maps `function` over tiles of queries, sorted by class so that each needs few blocks of the profile."""
    order = jnp.pad(jnp.argsort(classes), (0, -len(z) % _TILE), mode="edge")
    tiles = z[order].reshape(-1, _TILE, z.shape[1]), classes[order].reshape(-1, _TILE)
    return jnp.zeros(len(z), jnp.float32).at[order].set(lax.map(lambda tile: function(*tile), tiles).ravel())


class Surprise(SparseBits):
    """Surprise coverage cuts (low, u] into equal buckets, and counts those that some input reaches."""

    needs = (NEURONS, LOGITS)
    needs_profile = True
    by_neuron = False
    efficient_rows = 8 * _TILE
    low: float = setting(FINITE, 0.0)
    u: float = setting(FINITE, 2.0)
    buckets: int = setting(whole(1, 10**7), 1000, static=True)
    layer: str | None = setting(TEXT, None, static=True)
    chosen: tuple[str, ...] = derived((), static=True)
    classes: int = derived(1, static=True)
    sizes: Int[Array, " classes"] = derived()

    @property
    def size(self) -> int:
        return self.buckets

    @property
    def profiled_layers(self) -> tuple[str, ...]:
        return self.chosen

    def bound(self, subject: BoundModel) -> Self:
        if self.low >= self.u:
            raise InputError(f"u must be above low, {self.low:g}")
        criterion, classes = super().bound(subject), subject.classes if subject.meaning.single_class else 1
        return criterion.replace(chosen=criterion.named(self.layer or subject.last_hidden), classes=classes)

    def fit(self, profile: Profile) -> Self:
        groups = profile.by_class(self.chosen, self.classes)
        return self.replace(sizes=np.array(list(map(len, groups))), **self.learn(groups))

    @abc.abstractmethod
    def learn(self, groups: list[Float[np.ndarray, "_ d"]]) -> dict[str, Any]:
        """Computes the derived fields from each class's training vectors."""

    @abc.abstractmethod
    def surprise(self, z: Vectors, classes: Classes) -> Values: ...

    def observe(self, activations: Activations) -> Surprises:
        z = jnp.asarray(activations[NEURONS])[:, self.columns(self.chosen)]
        classes = (
            jnp.argmax(activations[LOGITS], axis=1) if self.classes > 1 else jnp.zeros(len(z), jnp.int32)
        )
        value = jnp.where(
            jnp.asarray(self.sizes)[classes] > 0, jnp.minimum(self.surprise(z, classes), MOST), MOST
        )
        place = jnp.ceil((value - self.low) * (self.buckets / (self.u - self.low))) - 1
        bucket = jnp.clip(place, 0, self.buckets - 1).astype(jnp.int32)
        return Surprises(jnp.where((value > self.low) & (value <= self.u), bucket, self.size)[:, None], value)

    def init(self) -> Tally:
        return Tally(super().init(), np.int32(0), np.float32(np.inf), np.float32(-np.inf))

    def update(self, state: Tally, seen: Surprises, counts: Flags) -> tuple[Tally, Flags]:
        table, new = super().update(state.table, seen, counts)
        outside = (counts & (seen.bucket[:, 0] == self.size)).sum(dtype=jnp.int32)
        least, most = (
            seen.value.min(where=counts, initial=np.inf),
            seen.value.max(where=counts, initial=-np.inf),
        )
        return self.merge(state, Tally(table, outside, least, most)), new

    def merge(self, state: Tally, other: Tally) -> Tally:
        extremes = jnp.minimum(state.least, other.least), jnp.maximum(state.most, other.most)
        return Tally(state.table | other.table, state.outside + other.outside, *extremes)

    def hits(self, seen: Surprises) -> Any:
        return seen.bucket

    def value(self, state: Tally, name: str = "") -> Coverage:
        table, outside, least, most = map(np.asarray, state)
        score, bounds = (int(table.sum()), self.size), f"({float(self.low):g}, {float(self.u):g}]"
        note = (
            f"surprise runs from {least:.4g} to {most:.4g}, with {outside:,} of the inputs outside {bounds}"
        )
        return Coverage(name, *score, {" + ".join(self.chosen): score}, note if outside else "")


class Likelihood(Surprise):
    """LSA = −log[(1/n) Σ_i Normal(z; z_i, H)], with H = n^(−2/(d+4))·Cov(Z_c) by Scott's rule.

    Each class keeps, of its neurons with a variance of at least `variance`, the `most` that vary most. If
    their covariance is singular, d is its rank and the density is that within its span.
    """

    about = "Buckets of (low, u] reached by likelihood-based surprise, LSA"
    u: float = setting(FINITE, 2000.0)
    variance: float = setting(NOT_NEGATIVE, 1e-5)
    most: int = setting(whole(1), 300, static=True)
    whitening: Whitening = derived()
    grouped: Grouped = derived()
    offsets: Float[Array, " classes"] = derived()

    def learn(self, groups: list[Float[np.ndarray, "_ d"]]) -> dict[str, Any]:
        whitening, spectra = whiten(groups, self.variance, self.most)
        offsets = np.zeros(len(groups), np.float32)
        for index, (n, spectrum) in enumerate(zip(map(len, groups), spectra, strict=True)):
            if len(spectrum):
                factor = n ** (-2 / (len(spectrum) + 4)) * n / (n - 1)
                whitening.matrices[index] /= math.sqrt(factor)
                offsets[index] = np.log(2 * math.pi * factor * spectrum).sum() / 2
            offsets[index] += math.log(n or 1)
        white = [whitening.of_class(group, index) for index, group in enumerate(groups)]
        return {"whitening": whitening, "grouped": Grouped.of(white), "offsets": offsets}

    def surprise(self, z: Vectors, classes: Classes) -> Values:
        sums = _map_tiles(
            lambda q, c: self.grouped.same_class(c).log_kernel_sum(q), self.whitening(z, classes), classes
        )
        return jnp.asarray(self.offsets)[classes] - sums


class Distance(Surprise):
    """DSA = ‖z − z_a‖ / ‖z_a − z_b‖: z_a is nearest z in Z_c, and z_b nearest z_a in any other class."""

    about = "Buckets of (low, u] reached by distance-based surprise, DSA"
    grouped: Grouped = derived()
    means: Float[Array, "classes d"] = derived()

    def bound(self, subject: BoundModel) -> Self:
        if not subject.meaning.single_class:
            raise InputError(
                "it compares classes, and this model has none; use lsc or mdsc, or --task=classes"
            )
        return super().bound(subject)

    def learn(self, groups: list[Float[np.ndarray, "_ d"]]) -> dict[str, Any]:
        if sum(len(group) > 0 for group in groups) < 2:
            raise InputError("it compares classes, but the model gives every row of the profile the same one")
        means = np.array([group.sum(axis=0, dtype=float) / (len(group) or 1) for group in groups], np.float32)
        return {
            "grouped": Grouped.of([group - mean for group, mean in zip(groups, means, strict=True)]),
            "means": means,
        }

    def surprise(self, z: Vectors, classes: Classes) -> Values:
        vectors, labels, means = map(jnp.asarray, (*self.grouped[:2], self.means))
        centred = means - means[labels[:1]]

        def ratio(z: Vectors, classes: Classes) -> Values:
            def other_classes(start: Array) -> tuple[Array, Array]:
                theirs = block_of(labels, start)
                allowed = (theirs[:, None] != classes[None]) & (theirs[:, None] >= 0)
                return block_of(vectors, start) + centred[theirs], allowed

            z = z - means[classes]
            near = vectors[self.grouped.same_class(classes).nearest(z)]
            b = Candidates(other_classes, 0, len(vectors)).nearest(near + centred[classes])
            gaps = z - near, near - vectors[b] + (means[classes] - means[labels[b]])
            own, other = (jnp.linalg.norm(gap, axis=1) for gap in gaps)
            return jnp.where(own > 0, own / other, 0)

        return _map_tiles(ratio, z, classes)


class Mahalanobis(Surprise):
    """MDSA = √((z − μ_c)ᵀ Σ_c⁺ (z − μ_c)), where Σ_c has divisor n and ⁺ is the pseudo-inverse."""

    about = "Buckets of (low, u] reached by Mahalanobis surprise, MDSA"
    u: float = setting(FINITE, 100.0)
    whitening: Whitening = derived()

    def learn(self, groups: list[Float[np.ndarray, "_ d"]]) -> dict[str, Any]:
        return {"whitening": whiten(groups)[0]}

    def surprise(self, z: Vectors, classes: Classes) -> Values:
        return jnp.linalg.norm(self.whitening(z, classes), axis=1)
