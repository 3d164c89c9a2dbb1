"""What a legal input is, how to snap to one, and how far it lies from its seed.

A search holds an input as its seed plus a *change* in raw units (grey levels, counts, seconds), and rounds
the change, never the sum: float32 cannot hold a timestamp to the second, but it holds a whole change.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Shaped
from rapidfuzz.distance import Levenshtein

from jaxcov.data.dataset import Rows, typed

IMAGE, TABLE, BINARY, TEXT, AUDIO = "image", "table", "binary", "text", "audio"

Batch = Float[Array, "b values"]
PerValue = Float[np.ndarray, "..."]  # one number, or one for each feature


def _static(default: Any) -> Any:
    return struct.field(pytree_node=False, default=default)


class Domain(struct.PyTreeNode):
    """Kernels see an input as one flat row of float32, in the order of `shape`, less `origin`.

    Flat, because loops whose innermost axis is an image's few channels are not vectorised.
    """

    low: PerValue  # in the data's units
    high: PerValue
    origin: PerValue  # centres 64-bit data before it is narrowed to float32
    scale: PerValue  # raw units in one unit of the data
    unit: PerValue  # units of the data in one unit of --step and --linf
    span: float  # an image's range, or the order of a table's spread, in units of --step
    integer: Bool[np.ndarray, "..."]  # in raw units
    can_grow: Bool[np.ndarray, "..."]
    can_shrink: Bool[np.ndarray, "..."]
    kind: str = _static(IMAGE)
    shape: tuple[int, ...] = _static(())  # an image's is (height, width, channels)
    channels_first: bool = _static(False)  # in the data
    eight_bit: bool = _static(False)
    # Fills up a short sequence: a token, a sample after the last sound, or each value of a step.
    padding: float | None = _static(None)
    usable: Bool[np.ndarray, " tokens"] | None = None  # the tokens that a change may bring into a text

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def arranged(self, x: Rows) -> Shaped[np.ndarray, "b values"]:
        return (np.moveaxis(x, 1, -1) if self.channels_first else x).reshape(len(x), self.size)

    def view(self, x: Rows) -> Float[np.ndarray, "b values"]:
        """Rows of data as kernels take them."""
        x = self.arranged(x)
        return np.ascontiguousarray(x - self.origin if self.origin.any() else x, np.float32)

    def packed(self, x: Rows) -> Shaped[np.ndarray, "b values"]:
        """As `view`, but bytes stay bytes: they are a quarter as much to copy, and a kernel converts them."""
        return self.arranged(x) if self.eight_bit else self.view(x)

    def blank(self, rows: int) -> Shaped[np.ndarray, "rows values"]:
        """Of the shape and type that `packed` gives."""
        return np.zeros((rows, self.size), np.uint8 if self.eight_bit else np.float32)

    def real(self, x: Any) -> Any:
        """Which values of rows from `view` are not padding, for NumPy and JAX arrays alike."""
        xp = x.__array_namespace__()
        if self.padding is None:
            return xp.ones(x.shape, dtype=bool)
        differs, places = x != self.padding, np.arange(1, self.size + 1, dtype=np.int32)[None]
        if self.kind == AUDIO:
            return places <= xp.where(differs, places, 0).max(axis=1, keepdims=True)
        steps = differs.reshape(len(x), self.shape[0], self.size // self.shape[0]).any(axis=2)
        return xp.repeat(steps, self.size // self.shape[0], axis=1)

    def centred(self) -> "Domain":
        """The domain of the inputs that `view` gives."""
        return self.replace(low=self.low - self.origin, high=self.high - self.origin, origin=np.zeros(()))

    def snap(self, change: Any) -> Any:
        """The nearest change that integer features allow, for NumPy and JAX arrays alike."""
        return change.__array_namespace__().where(self.integer, change.round(), change)

    def apply(self, seed: Any, change: Any) -> Any:
        """The legal input for a change. A seed that lies out of bounds may stay there."""
        xp = change.__array_namespace__()
        moved = seed + self.snap(change) / self.scale
        return xp.clip(moved, xp.minimum(self.low, seed), xp.maximum(self.high, seed))

    def confine(self, seed: Batch, change: Batch) -> Batch:
        """Cuts a change to the room that the bounds leave, so that steps beyond them are not saved up."""
        down, up = (self.snap((bound - seed) * self.scale) for bound in (self.low, self.high))
        return jnp.clip(change, jnp.minimum(down, 0), jnp.maximum(up, 0))

    def realise(self, seed: Rows, change: Float[np.ndarray, "b values"]) -> Rows:
        """`apply` in float64, giving rows of the data's own type and layout."""
        before = self.arranged(seed)
        after = self.apply(before.astype(float), change)
        return self.restored(np.where(self.snap(change) == 0, before, typed(after, seed.dtype)), seed)

    def restored(self, values: Shaped[np.ndarray, "b values"], like: Rows) -> Rows:
        """Undoes `arranged`, giving the type and layout of the rows `like`."""
        x = typed(values, like.dtype).reshape(len(values), *self.shape)
        return np.moveaxis(x, -1, 1) if self.channels_first else x.reshape(len(x), *like.shape[1:])

    def difference(self, seed: Rows, x: Rows) -> Float[np.ndarray, "b values"]:
        """x − seed in the data's units and the kernels' order."""
        return self.arranged(x).astype(float) - self.arranged(seed)

    def distances(self, seed: Rows, x: Rows) -> dict[str, Float[np.ndarray, " b"]]:
        """L∞ (as `distance`) and L2 in the units of --linf, and the number of values changed.

        The `distance` of a text is the number of tokens that are replaced, dropped or inserted.
        """
        if self.kind == TEXT:
            before, after = (
                [row[row != self.padding].tolist() for row in self.arranged(v)] for v in (seed, x)
            )
            return {"distance": np.array(list(map(Levenshtein.distance, before, after)), float)}
        size = np.abs(self.difference(seed, x) / self.unit)
        return {
            "distance": size.max(axis=1),
            "l2": np.linalg.norm(size, axis=1),
            "l0": (size > 0).sum(axis=1),
        }
