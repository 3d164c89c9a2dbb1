"""Describes the legal inputs, snaps a changed input to a legal one, and measures its distance from the seed.

A search holds an input as its seed plus a *change* in raw units (grey levels, counts, seconds), and rounds
the change, never the sum: float32 cannot hold a timestamp to the second, but it holds a whole change.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped
from rapidfuzz.distance import Levenshtein

from jaxcov.core.inputs import Input
from jaxcov.core.pytree import PyTreeNode

IMAGE, SERIES, TABLE, BINARY, TEXT, AUDIO = "image", "series", "table", "binary", "text", "audio"

SERIES_SPAN = 6.0  # the standard deviations that the range of a series' channel is taken to cover

Rows = Shaped[np.ndarray, "rows ..."]
Batch = Float[Array, "b values"]
PerValue = Float[np.ndarray, "..."]  # one number, or one for each feature


def cast_rounding(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts an array to `dtype`, and rounds where `astype` would truncate."""
    return (values.round() if values.dtype.kind == "f" != dtype.kind else values).astype(dtype, copy=False)


def ends_word(binds: Any, tokens: Array) -> Bool[Array, "..."] | bool:
    """Flags the tokens that the next one is not written on to. `binds` is a `Domain`'s."""
    if binds is None:
        return True
    bound = jnp.asarray(binds)[tokens] & (tokens >= 0)
    return ~jnp.concatenate([bound[..., 1:], jnp.zeros_like(bound[..., :1])], axis=-1)


def _static(default: Any) -> Any:
    return struct.field(pytree_node=False, default=default)


class Domain(PyTreeNode):
    """The legal values of an input: their bounds, their grid and the directions in which they may change.

    Kernels see an input as one flat row of float32, in the order of `shape`, less `origin`. It is flat
    because loops whose innermost axis is an image's few channels are not vectorised.
    """

    low: PerValue  # in the data's units
    high: PerValue
    origin: PerValue  # centres 64-bit data before it is narrowed to float32
    scale: PerValue  # raw units in one unit of the data
    unit: PerValue  # units of the data in one unit of --step and --linf
    span: float  # the range of an image or a series, or the order of a table's spread, in units of --step
    integer: Bool[np.ndarray, "..."]  # the value changes by whole multiples of `grid` alone
    can_grow: Bool[np.ndarray, "..."]
    can_shrink: Bool[np.ndarray, "..."]
    kind: str = _static(IMAGE)
    shape: tuple[int, ...] = _static(())  # an image's is (height, width, channels)
    channels_first: bool = _static(False)  # in the data
    channel_axis: int = _static(1)  # of a series' `shape`, whose other axis holds the steps
    eight_bit: bool = _static(False)  # the data is stored as bytes
    # Fills up a short sequence: a token, a sample after the last sound, or each value of a step.
    padding: float | None = _static(None)
    usable: Bool[np.ndarray, " tokens"] | None = None  # the tokens that a change may bring into a text
    binds: Bool[np.ndarray, " tokens"] | None = None  # the subwords that are one word with the token before
    grid: Any = 1.0  # the distance between two legal values where they are `integer`, in raw units
    # How much each value varies, in the data's units: the range of an image's channel, or the standard
    # deviation of a column or of a series' channel. It is 0 where the data does not show it.
    spread: Any = 1.0
    missing: Any = None  # for each value, a code such as −9999 that stands for "missing" and so stays, or NaN
    grey_levels: bool = _static(False)  # the values are pixels that count from 0 to 255
    half_precision: bool = _static(False)  # the data is stored as float16
    linf: float = math.inf  # the bound that rounding to the data's type must not carry a change past
    # If a search varies several inputs, a row holds them one after the other, each as it is stored.
    parts: tuple["Domain", ...] = ()  # the domain that each would have alone
    layout: tuple[Input, ...] = _static(())  # the name and the stored shape of each

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def least_steps(self) -> Float[np.ndarray, " free"]:
        """The smallest --linf that lets a value change, for each value that is free to change."""
        steps = np.where(self.integer, self.grid / (self.unit * self.scale), 0)
        free = (self.can_grow | self.can_shrink) & (self.low < self.high)
        return np.broadcast_to(steps, self.size)[np.broadcast_to(free, self.size)]

    def in_spreads(self) -> "Domain":
        """Returns the domain in which --step and --linf count in each value's own spread.

        That is a column's standard deviation. In an image it is the data's unit for the widest channel, and
        less in proportion for the others.
        """
        if self.kind == IMAGE:
            return self.replace(unit=np.asarray(self.spread / self.span))
        varies = np.asarray(self.spread) > 0
        return self.replace(
            unit=np.where(varies, self.spread, 1),
            span=SERIES_SPAN if self.kind == SERIES else 1.0,
            can_grow=self.can_grow & varies,
            can_shrink=self.can_shrink & varies,
        )

    def arrange(self, x: Rows) -> Shaped[np.ndarray, "b values"]:
        """Flattens rows of data into the kernels' order, which has the channels last."""
        return (np.moveaxis(x, 1, -1) if self.channels_first else x).reshape(len(x), self.size)

    def unflatten(self, row: Float[Array, " values"], shape: tuple[int, ...]) -> Float[Array, "..."]:
        """Returns one row of a kernel as the data stores it, in rows of that shape."""
        return jnp.moveaxis(row.reshape(self.shape), -1, 0) if self.channels_first else row.reshape(shape)

    def flatten(self, x: Float[Array, "..."]) -> Float[Array, " values"]:
        """Undoes `unflatten`."""
        return (jnp.moveaxis(x, 0, -1) if self.channels_first else x).ravel()

    def view(self, x: Rows) -> Float[np.ndarray, "b values"]:
        """Returns rows of data as kernels take them: flat, in float32, and less `origin`."""
        x = self.arrange(x)
        return np.ascontiguousarray(x - self.origin if self.origin.any() else x, np.float32)

    def pack(self, x: Rows) -> Shaped[np.ndarray, "b values"]:
        """Returns rows as `view` does, except that 8-bit data stays in bytes.

        Bytes are a quarter as much to copy, and a kernel converts them.
        """
        return self.arrange(x) if self.eight_bit else self.view(x)

    def blank(self, rows: int) -> Shaped[np.ndarray, "rows values"]:
        """Returns rows of zeros with the shape and type that `pack` gives."""
        return np.zeros((rows, self.size), np.uint8 if self.eight_bit else np.float32)

    def real(self, x: Any) -> Any:
        """Flags the values that are not padding in rows from `view`, for NumPy and JAX arrays alike."""
        xp = x.__array_namespace__()
        if self.padding is None:
            return xp.ones(x.shape, dtype=bool)
        differs, places = x != self.padding, np.arange(1, self.size + 1, dtype=np.int32)[None]
        if self.kind == AUDIO:
            return places <= xp.where(differs, places, 0).max(axis=1, keepdims=True)
        steps = differs.reshape(len(x), self.shape[0], self.size // self.shape[0]).any(axis=2)
        return xp.repeat(steps, self.size // self.shape[0], axis=1)

    def centre(self) -> "Domain":
        """Returns the domain shifted by `origin`, which is that of the rows that `view` gives."""
        missing = None if self.missing is None else self.missing - self.origin
        return self.replace(
            low=self.low - self.origin, high=self.high - self.origin, missing=missing, origin=np.zeros(())
        )

    def snap(self, change: Any) -> Any:
        """Returns the nearest change on the grid, for NumPy and JAX arrays alike."""
        on_grid = (change * (1 / self.grid)).round() * self.grid
        return change.__array_namespace__().where(self.integer, on_grid, change)

    def apply(self, seed: Any, change: Any) -> Any:
        """Returns the seed plus the change, snapped and clipped. A seed that is out of bounds may stay so."""
        xp = change.__array_namespace__()
        moved = seed + self.snap(change) / self.scale
        moved = moved if self.missing is None else xp.where(seed == self.missing, seed, moved)
        return self.round_as_stored(xp.clip(moved, xp.minimum(self.low, seed), xp.maximum(self.high, seed)))

    def round_as_stored(self, x: Any) -> Any:
        """Rounds inside a kernel as storing will, so that the model is judged on what a finding holds."""
        if self.half_precision and not isinstance(x, np.ndarray):
            return lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)
        return x

    def confine(self, seed: Batch, change: Batch) -> Batch:
        """Clips a change to the bounds, so that steps beyond them do not accumulate."""
        down, up = (self.snap((bound - seed) * self.scale) for bound in (self.low, self.high))
        change = change if self.missing is None else jnp.where(seed == self.missing, 0, change)
        return jnp.clip(change, jnp.minimum(down, 0), jnp.maximum(up, 0))

    def exact(self, change: Float[np.ndarray, "b values"]) -> Float[np.ndarray, "b values"]:
        """Returns a kernel's change in float64, on the grid, and within `linf` however float32 rounded it."""
        change, reach = self.snap(change.astype(float)), self.linf * self.unit * self.scale
        if np.all(np.abs(change) <= reach):
            return change
        reach = np.where(self.integer, np.floor(reach / self.grid + 1e-4) * self.grid, reach * (1 - 1e-12))
        return np.where(np.abs(change) > reach * (1 + 2e-12), np.sign(change) * reach, change)

    def realise(self, seed: Rows, change: Float[np.ndarray, "b values"]) -> Rows:
        """Applies a change in float64, and returns rows of the data's own type and layout."""
        before, change = self.arrange(seed), self.exact(change)
        after = self.apply(before.astype(float), change)
        if seed.dtype.kind == "f":
            after = self._round_within_linf(before, self._snap_to_levels(after))
        return self.restore(np.where(change == 0, before, cast_rounding(after, seed.dtype)), seed)

    def _snap_to_levels(self, x: Float[np.ndarray, "b values"]) -> Float[np.ndarray, "b values"]:
        """Removes the seed's own rounding from pixels, so that each is exactly one of the 256 levels."""
        return self.low + self.snap(x - self.low) if self.kind == IMAGE and np.all(self.integer) else x

    def _round_within_linf(self, seed: Rows, x: Float[np.ndarray, "b values"]) -> Rows:
        """Rounds to the seed's type, and towards the seed wherever the nearest number lies beyond `linf`."""
        exact, reach, stored = seed.astype(float), self.linf * self.unit, x.astype(seed.dtype)
        if not (beyond := np.abs(stored - exact) > reach).any():
            return stored
        edge = np.clip(x, exact - reach, exact + reach).astype(seed.dtype)
        edge = np.where(np.abs(edge - exact) > reach, np.nextafter(edge, seed), edge)
        if self.half_precision:  # where the next number is visibly off the grid
            back = x - np.sign(x - exact) * self.grid / self.scale
            edge = np.where(self.integer, back.astype(seed.dtype), edge)
        return np.where(beyond, edge, stored)

    def restore(self, values: Shaped[np.ndarray, "b values"], like: Shaped[np.ndarray, "..."]) -> Rows:
        """Undoes `arrange`, giving the type and layout of the rows `like`."""
        x = cast_rounding(values, like.dtype).reshape(len(values), *self.shape)
        return np.moveaxis(x, -1, 1) if self.channels_first else x.reshape(len(x), *like.shape[1:])

    def difference(self, seed: Rows, x: Rows) -> Float[np.ndarray, "b values"]:
        """Returns x − seed in the data's units and the kernels' order."""
        return self.arrange(x).astype(float) - self.arrange(seed)

    def distances(self, seed: Rows, x: Rows) -> dict[str, Float[np.ndarray, " b"]]:
        """Returns L∞ (as `distance`) and L2 in the units of --linf, and the number of values changed.

        The `distance` of a text is the number of tokens that are replaced, dropped or inserted.
        """
        if self.kind == TEXT:
            before, after = (
                [row[row != self.padding].tolist() for row in self.arrange(v)] for v in (seed, x)
            )
            return {"distance": np.array(list(map(Levenshtein.distance, before, after)), float)}
        size = np.abs(self.difference(seed, x) / self.unit)
        return {
            "distance": size.max(axis=1),
            "l2": np.linalg.norm(size, axis=1),
            "l0": (size > 0).sum(axis=1),
        }
