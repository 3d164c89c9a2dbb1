"""Steps at which a series passes a threshold.

Huang, Sun, Huang and Sharp, "testRNN", arXiv 1906.08557, and Huang et al., arXiv 1911.01952.
"""

import abc
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcov.core.options import FINITE, NAME, one_of
from jaxcov.coverage.criterion import derived, setting
from jaxcov.coverage.profile import ROUNDING, Profile
from jaxcov.coverage.reading import Activations
from jaxcov.coverage.recurrent.positions import Positions, Seen
from jaxcov.coverage.recurrent.series import SERIES, Series, Spread
from jaxcov.coverage.recurrent.steps import find_vector

Limits = Float[Any, "layers depth"]


class _Thresholds(Positions):
    """Counts the steps at which a series meets an upper limit and, in a second row, perhaps a lower one."""

    strict: ClassVar[bool] = False  # a value on the limit does not meet it
    targeted = True

    of: str = setting(NAME, "h", static=True)
    kind: ClassVar[str]

    @property
    def tap(self) -> Series:
        for layer in self.layers:
            find_vector(layer, self.of)
        return Series(self.layers, self.of, (getattr(self, "series", None) or self.kind,))

    @abc.abstractmethod
    def limits(self) -> Limits: ...

    def observe(self, activations: Activations) -> Seen:
        sign, short, reached = np.array([1, -1], np.float32)[: self.depth], [], []
        for index, rows in enumerate(activations[self.tap.name]):
            values, real = self.window(rows)
            gaps = (self.limits()[index][None, :, None] - values.swapaxes(1, 2)) * sign[None, :, None]
            short.append(jnp.where(real[:, None], gaps, jnp.inf))
            reached.append(real)
        gaps = jnp.concatenate(short, axis=2).reshape(len(real), self.size)
        met, bits = gaps < 0 if self.strict else gaps <= 0, jnp.arange(self.size, dtype=jnp.int32)[None]
        return Seen(jnp.where(met, bits, self.size), jnp.concatenate(reached, axis=1), gaps)

    def losses(self, seen: Seen) -> Float[Array, "b bits"]:
        return seen.values


class Cell(_Thresholds):
    """CC: |ξ⁺_t − ξ⁺_{t−1}| + |ξ⁻_t − ξ⁻_{t−1}| > t, for the sums of h's positive and negative entries."""

    about = "Steps at which h changes by more than t (testRNN's CC)"
    kind, strict = "change", True
    t: float = setting(FINITE, 6.0)

    def limits(self) -> Limits:
        return jnp.full((len(self.layers), 1), self.t, jnp.float32)


class Gate(Cell):
    """GC: the forget gate's mean over the units is above t."""

    about = "Steps at which a gate's mean passes t (testRNN's GC)"
    kind = "mean"
    of: str = setting(NAME, "f", static=True)
    t: float = setting(FINITE, 0.8)


class StepWise(_Thresholds):
    """SC: the change of `Cell` reaches `high`, or else the share t of the way up its range in training."""

    about = "Steps at which h changes as much as it ever did in training (testRNN's SC)"
    kind = "change"
    t: float = setting(FINITE, 1.0)
    high: float | None = setting(FINITE, None, static=True)
    fitted: Limits = derived()

    @property
    def given(self) -> tuple[float | None, ...]:
        return (self.high,)

    @property
    def needs_profile(self) -> bool:  # type: ignore[override]
        return None in self.given

    @property
    def statistic(self) -> Spread | None:
        return Spread(self.tap, self.window) if self.needs_profile else None

    def fit(self, profile: Profile) -> Self:
        if self.statistic is None:
            return self
        low, high = (profile.statistic(self.statistic)[name] for name in ("low", "high"))
        # Less a hair, so that an extreme of training meets its own limit in any batch.
        way = self.t * (high - low) - ROUNDING * np.maximum(abs(low), abs(high))
        return self.replace(fitted=np.concatenate([low + way, high - way], axis=1))

    def limits(self) -> Limits:
        columns = (
            self.fitted[:, side] if limit is None else jnp.full(len(self.layers), limit, jnp.float32)
            for side, limit in enumerate(self.given)
        )
        return jnp.stack(list(columns), axis=1)


class Boundary(StepWise):
    """BC: a series reaches `high`, and falls to `low`; by default the extremes of training."""

    about = "Steps at which a gate's mean reaches its upper and lower bound in training (testRNN's BC)"
    depth, sections = 2, "bound, the upper first"
    of: str = setting(NAME, "f", static=True)
    series: str = setting(one_of(*SERIES), "mean", static=True)
    low: float | None = setting(FINITE, None, static=True)

    @property
    def given(self) -> tuple[float | None, ...]:
        return self.high, self.low


class ProgramsStepWise(StepWise):
    about = "SC as testRNN's program has it, on the change of Σh"
    kind = "sum_change"
    t: float = setting(FINITE, 0.6)


class ProgramsBoundary(StepWise):
    about = "BC as testRNN's program has it: the upper bound of the absolute Σh"
    kind = "sum"
    t: float = setting(FINITE, 0.8)
