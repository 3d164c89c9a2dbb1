"""Criteria on each neuron's range [lo, hi] over the training set (Ma et al., "DeepGauge", ASE 2018).

Values move by about 1e-6 with the batch, so one lies beyond a bound only if it passes it by the profile's
`margin`. The graded variants are those of DeepHunter's program (Xie et al., ISSTA 2019).
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.options import NOT_NEGATIVE, whole
from jaxcov.coverage.criteria.bits import DenseBits, Hits, SparseBits
from jaxcov.coverage.criterion import Criterion, derived, setting
from jaxcov.coverage.profile import ROUNDING, Profile
from jaxcov.coverage.reading import NEURONS, Activations

Values = Float[Array, "b n"]
SECTIONS = whole(1, 10**6)


class Ranged(Criterion):
    needs_profile = True
    low: Float[Array, "1 n"] = derived()
    high: Float[Array, "1 n"] = derived()
    margin: Float[Array, "1 n"] = derived()

    @property
    def deviations(self) -> float:
        """The number of standard deviations by which the range is widened at each end."""
        return 0.0

    def fit(self, profile: Profile) -> Self:
        ranges = profile.of(dict(self.widths))
        wider, margin = self.deviations * ranges.std, profile.margin(dict(self.widths))
        low, high = (ranges.low - wider)[None], (ranges.high + wider)[None]
        return self.replace(low=np.float32(low), high=np.float32(high), margin=np.float32(margin[None]))

    def below(self, a: Values) -> Bool[Array, "b n"]:
        return a < self.low - self.margin

    def above(self, a: Values) -> Bool[Array, "b n"]:
        return a > self.high + self.margin


class Multisection(Ranged, SparseBits):
    """KMNC: a value in [lo, hi] sets section min(⌊k·(a − lo)/(hi − lo)⌋, k − 1) of its neuron's k.

    A constant neuron sets nothing, and stays in the total.
    """

    about = "Sections reached, of k in each neuron's range"
    k: int = setting(SECTIONS, 1000, static=True)

    @property
    def depth(self) -> int:
        return self.k

    def observe(self, activations: Activations) -> Hits:
        a, width = activations[NEURONS], self.high - self.low
        varies = width > ROUNDING * jnp.abs(self.high)
        section = jnp.clip((a - self.low) * (self.k / width), 0, self.k - 1).astype(jnp.int32)
        return self.graded(section, varies & (a >= self.low - self.margin) & ~self.above(a))


class StrongActivation(Ranged, DenseBits):
    """SNAC: a neuron is covered once a > hi + c·σ."""

    about = "Neurons that rise c deviations above their range"
    c: float = setting(NOT_NEGATIVE, 0.0)

    @property
    def deviations(self) -> float:
        return self.c

    def observe(self, activations: Activations) -> Bool[Array, "b bits"]:
        return self.above(activations[NEURONS])


class NeuronBoundary(StrongActivation):
    """NBC: one bit for a < lo − c·σ, and one for a > hi + c·σ."""

    about = "Corners reached, c deviations below and above each range"

    @property
    def depth(self) -> int:
        return 2

    def observe(self, activations: Activations) -> Bool[Array, "b bits"]:
        return jnp.concatenate([self.below(activations[NEURONS]), self.above(activations[NEURONS])], axis=1)


class GradedStrongActivation(Ranged, SparseBits):
    """a > hi sets bit min(⌊(a − hi)/u⌋, k) of k + 1, where u = (hi − lo)/1000, or 0.05 if that is 0."""

    about = "DeepHunter's SNAC: k + 1 grades of overshoot for each neuron"
    k: int = setting(SECTIONS, 10, static=True)

    @property
    def depth(self) -> int:
        return self.k + 1

    def grade(self, a: Values) -> Int[Array, "b n"]:
        unit = jnp.where(self.high > self.low, (self.high - self.low) / 1000, 0.05)
        return jnp.clip(jnp.maximum(a - self.high, self.low - a) / unit, 0, self.k).astype(jnp.int32)

    def observe(self, activations: Activations) -> Hits:
        return self.graded(self.grade(activations[NEURONS]), self.above(activations[NEURONS]))


class GradedBoundary(GradedStrongActivation):
    """2(k + 1) bits a neuron, but both corners write to the first half, as in the published tables."""

    about = "DeepHunter's NBC: both corners share k + 1 grades, so 50% is the most"

    @property
    def depth(self) -> int:
        return 2 * (self.k + 1)

    def observe(self, activations: Activations) -> Hits:
        a = activations[NEURONS]
        return self.graded(self.grade(a), self.below(a) | self.above(a))
