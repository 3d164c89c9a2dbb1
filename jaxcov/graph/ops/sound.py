"""Turns a waveform into features by reshapes and matrix products, which are cheap to differentiate."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcov.core.errors import InputError
from jaxcov.graph.ops.base import PRECISION, Op, Shape, Tensor, Weights

RATES = range(4_000, 192_001)
_HIGHEST = 8_000  # Hz; speech has little above
_QUIET = 2**-12  # the RMS of white noise at which the logarithm levels off: 8 steps of 16-bit sound


def _count_steps(shape: Shape, stride: int) -> int:
    if len(shape) != 1:
        raise InputError(f"it takes one channel of sound, got shape {shape}")
    return -(-shape[0] // stride)


def _split_blocks(x: Float[Array, "b samples"], count: int, size: int) -> Float[Array, "b count size"]:
    return jnp.pad(x, ((0, 0), (0, count * size - x.shape[1]))).reshape(len(x), count, size)


@dataclass(frozen=True)
class LogMel(Op):
    """Computes log(1 + E / E₀) / 4 for the mean power E in each mel band of a Hann window of two hops.

    Samples run from -1 to 1. E₀ is the power of faint noise, so silence gives 0 and a finite gradient.
    A step holds `stacked` frames in a row.
    """

    sample_rate: int
    bands: int = 32
    stacked: int = 2
    has_neurons = False

    @property
    def hop(self) -> int:
        return round(self.sample_rate * 0.016)

    @property
    def stride(self) -> int:
        return self.hop * self.stacked

    def shape(self, *inputs: Shape) -> Shape:
        if self.sample_rate not in RATES:
            raise InputError(
                f"it takes {RATES[0]:,} to {RATES[-1]:,} samples a second, got {self.sample_rate}"
            )
        return _count_steps(inputs[0], self.stride), self.stacked * self.bands

    def _matrices(self) -> tuple[Float[np.ndarray, "window waves"], Float[np.ndarray, "waves bands"]]:
        """Returns the windowed cosines and sines, and the weight of each one's square in each band."""
        size, top = 2 * self.hop, min(self.sample_rate / 2, _HIGHEST)
        hertz = np.arange(1, int(top * size / self.sample_rate) + 1) * self.sample_rate / size
        window = np.sin(np.pi * np.arange(size) / size) ** 2
        angles = 2 * np.pi * np.outer(np.arange(size), hertz) / self.sample_rate
        waves = np.hstack([np.cos(angles), np.sin(angles)]) * window[:, None] / np.linalg.norm(window)
        place = np.log1p(hertz / 700) / np.log1p(top / 700) * (self.bands + 1)
        triangles = np.maximum(1 - np.abs(place[:, None] - np.arange(1, self.bands + 1)), 0)
        means = np.tile(triangles / np.maximum(triangles.sum(axis=0), 1e-9), (2, 1))
        return (waves / _QUIET).astype(np.float32), means.astype(np.float32)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        (steps, width), (waves, means) = self.shape(x[0].shape[1:]), self._matrices()
        blocks = _split_blocks(x[0], steps * self.stacked + 1, self.hop)
        frames = jnp.concatenate([blocks[:, :-1], blocks[:, 1:]], axis=2).reshape(-1, len(waves))
        power = jnp.matmul(
            jnp.square(jnp.matmul(frames, waves, precision=PRECISION)), means, precision=PRECISION
        )
        return (jnp.log(1 + power) / 4).reshape(len(blocks), steps, width)


@dataclass(frozen=True)
class SoundMask(Op):
    """Flags each step of `stride` samples that starts at or before the last non-zero sample."""

    stride: int
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return (_count_steps(inputs[0], self.stride),)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        (steps,) = self.shape(x[0].shape[1:])
        heard, places = (
            (_split_blocks(x[0], steps, self.stride) != 0).any(axis=2),
            jnp.arange(1, steps + 1)[None],
        )
        return (places <= jnp.where(heard, places, 0).max(axis=1, keepdims=True)).astype(jnp.float32)
