"""The words that a series spells over a window of steps: testRNN's sequence and temporal coverage."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.special import ndtri

from jaxcov.core.errors import InputError
from jaxcov.core.options import whole
from jaxcov.coverage.criteria.bits import Hits
from jaxcov.coverage.criterion import derived, setting
from jaxcov.coverage.profile import Profile
from jaxcov.coverage.reading import Activations
from jaxcov.coverage.recurrent.positions import WindowCriterion, step_setting
from jaxcov.coverage.recurrent.series import Series, Spread
from jaxcov.graph.ops import PRECISION

MAX_WORDS = 2**20

_SIGNS = {"positive": " +", "negative": " −", "sum": ""}
_FLAT = 0.01  # a window that deviates less is not standardised


class Spelt(NamedTuple):
    hits: Hits
    values: Float[Array, "b parts length"]  # infinite where a row spells no word


class _Words(WindowCriterion):
    """Counts the words that a series spells. The a symbols are intervals between normal quantiles."""

    targeted = True
    kinds: ClassVar[tuple[str, ...]] = ("positive", "negative")

    symbols: int = setting(whole(2, 26), 3, static=True)

    @property
    def tap(self) -> Series:
        return Series(self.layers, "h", self.kinds)

    @property
    def cuts(self) -> Float[np.ndarray, " cuts"]:
        return ndtri(np.arange(1, self.symbols) / self.symbols).astype(np.float32)

    @property
    @abc.abstractmethod
    def letters(self) -> int:
        """The number of symbols in a word."""

    @abc.abstractmethod
    def standardise(
        self, layer: int, values: Float[Array, "b size kinds"], real: Bool[Array, "b size"]
    ) -> tuple[Float[Array, "b letters kinds"], Bool[Array, " b"]]:
        """Returns the values that become symbols, and the rows that have them."""

    def parts(self) -> dict[str, int]:
        if (words := self.symbols**self.letters) > MAX_WORDS:
            raise InputError(f"it has more than {MAX_WORDS:,} words; use fewer symbols or shorter words")
        return {layer.name + _SIGNS[kind]: words for layer in self.layers for kind in self.kinds}

    def observe(self, activations: Activations) -> Spelt:
        spelt = (self.standardise(i, *self.window(rows)) for i, rows in enumerate(activations[self.tap.name]))
        values = jnp.concatenate([jnp.where(has[:, None, None], v, jnp.inf) for v, has in spelt], axis=2)
        values = values.swapaxes(1, 2)
        # A value on a cut takes the symbol nearer to 0, and on 0 the lower.
        symbol = sum((values > cut if cut >= 0 else values >= cut).astype(jnp.int32) for cut in self.cuts)
        place = self.symbols ** np.arange(self.letters, dtype=np.int32)[::-1]
        starts = np.array([[span.start for span in self.spans.values()]], np.int32)
        word = starts + (symbol * place[None, None]).sum(axis=2, dtype=jnp.int32)
        return Spelt(jnp.where(jnp.isfinite(values).all(axis=2), word, self.size), values)

    def losses(self, seen: Spelt) -> Float[Array, "b bits"]:
        """Returns for each word the summed distance of the values from its symbols' intervals."""
        edges, v = np.r_[-1e30, self.cuts, 1e30].astype(np.float32)[None, None, None], seen.values[..., None]
        away = jnp.maximum(edges[..., :-1] - v, 0) + jnp.maximum(v - edges[..., 1:], 0)
        total = away[:, :, 0]
        for letter in range(1, self.letters):
            total = (total[..., None] + away[:, :, letter, None]).reshape(*total.shape[:2], -1)
        return total.reshape(len(total), self.size)


class Sequence(_Words):
    """SQ+ and SQ−: a symbol for each step, once the window is standardised by its own mean and deviation."""

    about = "Words that the sums of h's positive and negative parts spell, step by step (testRNN's SQ)"
    symbols: int = setting(whole(2, 26), 2, static=True)
    first: int = step_setting(-5)

    @property
    def letters(self) -> int:
        if (self.first < 0) != (self.last < 0):
            raise InputError("first and last must both count from the start, or both from the end")
        return self.window.size(0)

    def standardise(self, layer: int, values: Array, real: Array) -> tuple[Array, Array]:
        mean, std = values.mean(axis=1, keepdims=True), values.std(axis=1, keepdims=True)
        return jnp.where(std < _FLAT, values, (values - mean) / std), real.all(axis=1)


class Temporal(_Words):
    """TC+ and TC−: the window is standardised as in training, and averaged down to `length` values (PAA)."""

    about = "Words of a given length that those sums spell, on the scale of training (testRNN's TC)"
    needs_profile = True
    length: int = setting(whole(1, 20), 5, static=True)
    mean: Float[Any, "layers kinds"] = derived()
    std: Float[Any, "layers kinds"] = derived()

    @property
    def letters(self) -> int:
        return self.length

    @property
    def statistic(self) -> Spread:
        return Spread(self.tap, self.window)

    def fit(self, profile: Profile) -> Self:
        spread = profile.statistic(self.statistic)
        return self.replace(mean=spread["mean"], std=np.where(spread["std"] > 0, spread["std"], 1))

    def standardise(self, layer: int, values: Array, real: Array) -> tuple[Array, Array]:
        count, rank = real.sum(axis=1)[:, None, None], (real.cumsum(axis=1) - 1)[:, None]
        # As if each value stood `length` times, and blocks of `count` were averaged.
        block = jnp.arange(self.length)[None, :, None]
        ends, starts = (
            jnp.minimum((rank + 1) * self.length, (block + 1) * count),
            jnp.maximum(rank * self.length, block * count),
        )
        shares = jnp.where(real[:, None], jnp.maximum(ends - starts, 0), 0) / jnp.maximum(count, 1)
        means = jnp.matmul(
            shares.astype(jnp.float32), jnp.where(real[..., None], values, 0), precision=PRECISION
        )
        return (means - self.mean[layer][None, None]) / self.std[layer][None, None], real.any(axis=1)


class ProgramsTemporal(Temporal):
    about = "TC as testRNN's program has it, on the absolute Σh"
    kinds = ("sum",)
