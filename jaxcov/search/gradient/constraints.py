"""Constraints decide how a normalised gradient may move an input, and check that a finding obeyed."""

import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Real, UInt32

from jaxcov.backends.cpu.tiled import Box
from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import IMAGE, Batch, Domain
from jaxcov.core.plugins import name_function, require_shape
from jaxcov.data.dataset import Rows
from jaxcov.graph.layout import stored
from jaxcov.search.gradient.update_rules import (
    RUNNING,
    SPENT,
    STALLED,
    Slots,
    Update,
    UpdateRule,
    end_on_failure,
)
from jaxcov.search.hashing import call_with_key

Bits = UInt32[Array, "b 2"]  # random, and fresh at each step
Difference = Float[np.ndarray, "b values"]

_RANDOM_STEPS = 5  # the most that one evaluation serves
_OFF_GRID = 0.02  # of a step, by which a seed may miss a grid that was fitted to the data


def normalise(gradient: Batch, values: Real[Array, "b 1"] | None = None) -> Batch:
    """Returns g / (RMS(g) + 1e-5) for each row, or zeros where that is not finite.

    `values` is the number of values that the mean is taken over, if that is not the whole row.
    """
    rms = jnp.sqrt(
        jnp.square(gradient).sum(axis=1, keepdims=True) / (gradient.shape[1] if values is None else values)
    )
    return jnp.where(jnp.isfinite(rms), gradient / (rms + 1e-5), 0)


class Constraint(UpdateRule):
    """Follows the gradient as far as the domain's rules allow: DeepXplore's constraint for tables.

    `step` and `linf` count in the domain's `unit`, and come from the settings of those names. A subclass
    defines `direction` on flat rows and, if a replay should check its rule, `allows`.

    >>> import jax.numpy as jnp, jaxcov
    >>> class Darken(jaxcov.Constraint):
    ...     def direction(self, domain, gradient, bits):
    ...         return jnp.minimum(gradient, 0)
    ...     def allows(self, domain, seed, moved, slack):
    ...         return moved <= 0
    >>> Darken().direction(None, jnp.array([[-1.0, 2.0]]), None).tolist()
    [[-1.0, 0.0]]
    """

    step: float = 1.0
    linf: float = math.inf

    # If False, a step that changes nothing will never change anything.
    random: ClassVar[bool] = False

    def heading(self, domain: Domain, slots: Slots) -> Batch:
        values = None if domain.padding is None else domain.real(slots.seed).sum(axis=1, keepdims=True)
        # The 1e-5 in the normaliser is meant for inputs of the order of 1.
        return normalise(stored(slots.gradient * domain.unit * domain.span), values)

    def __call__(self, domain: Domain, slots: Slots, limit: Int[Array, ""] | int) -> Update:
        """Takes one step.

        After a random step that changes nothing the gradient still holds, so the next is taken at once.
        """
        change, steps, draws = slots.change, slots.steps, _RANDOM_STEPS if self.random else 1
        if domain.padding is not None:
            real = domain.real(slots.seed)
            slots = slots._replace(
                gradient=slots.gradient * real.reshape(len(real), *[1] * (slots.value.ndim - 1), -1)
            )
        heading = self.heading(domain, slots)

        def lookahead(key: PRNGKeyArray, step: Array) -> UInt32[Array, "draws 2"]:
            return jax.vmap(lambda n: jax.random.bits(jax.random.fold_in(key, n), (2,), jnp.uint32))(
                step + jnp.arange(draws)
            )

        bits = jax.vmap(lookahead)(jax.random.wrap_key_data(slots.key, impl="threefry2x32"), steps)
        for draw in range(draws):
            free = (change == slots.change).all(axis=1) & (steps < limit)
            moved = self.move(domain, slots.seed, slots.change, heading, bits[:, draw])
            change, steps = select_rows(free, moved, change), steps + free
        idle = jnp.where(steps >= limit, SPENT, RUNNING if self.random else STALLED)
        status = jnp.where((change == slots.change).all(axis=1), idle, RUNNING)
        return end_on_failure(slots, Update(change, steps, (), status))

    def direction(self, domain: Domain, gradient: Batch, bits: Bits) -> Batch:
        return jnp.where(jnp.where(gradient > 0, domain.can_grow, domain.can_shrink), gradient, 0)

    def confine(self, domain: Domain, seed: Batch, change: Batch) -> Batch:
        return domain.confine(seed, change)

    def move(self, domain: Domain, seed: Batch, change: Batch, gradient: Batch, bits: Bits) -> Batch:
        """Returns the change after one more step. It is not rounded, so that small steps add up."""
        raw = domain.unit * domain.scale
        return self.within(domain, seed, change + self.step * raw * self.direction(domain, gradient, bits))

    def within(self, domain: Domain, seed: Batch, change: Batch) -> Batch:
        reach = self.linf * (domain.unit * domain.scale)
        # A bound such as 8/255 allows eight levels, however it was rounded.
        reach = jnp.where(domain.integer, jnp.floor(reach / domain.grid + 1e-4) * domain.grid, reach)
        return self.confine(domain, seed, jnp.clip(change, -reach, reach))

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Bool[np.ndarray, " b"]:
        """Tells whether stored rows obey this constraint and the domain, up to their type's rounding."""
        before, after, moved = domain.arrange(seed), domain.arrange(x), domain.difference(seed, x)
        slack = np.spacing(np.maximum(abs(before), abs(after))) if x.dtype.kind == "f" else 0.0
        raw = moved * domain.scale / domain.grid
        legal = (
            (moved == 0)
            | ((after >= domain.low - slack) & (moved < 0))
            | ((after <= domain.high + slack) & (moved > 0))
        )
        legal &= np.abs(moved) <= self.linf * domain.unit * (1 + 1e-6) + slack
        fitted = (domain.grid != 1) | (domain.kind == IMAGE and x.dtype.kind == "f")
        off_grid = 2 * slack * domain.scale / domain.grid + np.where(fitted, _OFF_GRID, 0)
        legal &= ~domain.integer | (np.abs(raw - raw.round()) <= off_grid)
        legal &= (moved == 0) | domain.real(before)
        legal &= self.allows(domain, before, moved, slack)
        return legal.all(axis=1)

    def allows(
        self, domain: Domain, seed: Rows, moved: Difference, slack: Difference | float
    ) -> Bool[np.ndarray, "b values"]:
        """Tells for each value whether steps in this constraint's directions can add up to `moved`."""
        return (moved == 0) | np.where(moved > 0, domain.can_grow, domain.can_shrink)


class FunctionConstraint(Constraint):
    """Steps in the direction that a function makes of one input's gradient, where the domain allows it."""

    function: Callable[..., Any] = struct.field(pytree_node=False, default=None)
    random: bool = struct.field(pytree_node=False, default=False)  # type: ignore[misc]
    shape: tuple[int, ...] = struct.field(pytree_node=False, default=())  # of one input of the data

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "FunctionConstraint":
        parameters = inspect.signature(function).parameters.values()
        return cls(function=function, random=sum(each.default is each.empty for each in parameters) > 1)

    def direction(self, domain: Domain, gradient: Batch, bits: Bits) -> Batch:
        def turn(row: Float[Array, " values"], key: Array) -> Float[Array, " values"]:
            slope = domain.unflatten(row, self.shape)
            own = (
                call_with_key(lambda own: self.function(own, slope), key)
                if self.random
                else self.function(slope)
            )
            require_shape(f"the constraint {name_function(self.function)}", "one direction", own, self.shape)
            return domain.flatten(own.astype(jnp.float32))

        return super().direction(domain, jnp.nan_to_num(jax.vmap(turn)(gradient, bits[:, 0])), bits)


class AddOnly(Constraint):
    """Turns on every binary feature that may be added and whose gradient is positive."""

    def direction(self, domain: Domain, gradient: Batch, bits: Bits) -> Batch:
        return ((gradient > 0) & domain.can_grow).astype(gradient.dtype)

    def allows(
        self, domain: Domain, seed: Rows, moved: Difference, slack: Difference | float
    ) -> Bool[np.ndarray, "b values"]:
        return (moved == 0) | ((moved == 1) & domain.can_grow)


class Light(Constraint):
    """Adds gain × mean(gradient) to every value."""

    gain: float = 1.0

    def direction(self, domain: Domain, gradient: Batch, bits: Bits) -> Float[Array, "b 1"]:
        return self.gain * gradient.mean(axis=1, keepdims=True)

    def confine(self, domain: Domain, seed: Batch, change: Batch) -> Batch:
        # One offset for all pixels, even saturated ones, or a step back would leave the lighting uneven.
        return jnp.clip(change, -domain.span, domain.span)

    def allows(
        self, domain: Domain, seed: Rows, moved: Difference, slack: Difference | float
    ) -> Bool[np.ndarray, "b values"]:
        extremes = (reduce(moved, axis=1, keepdims=True) for reduce in (np.max, np.min))
        offset = sum(
            extreme.clip(*side) for extreme, side in zip(extremes, [(0, None), (None, 0)], strict=True)
        )
        # Channels that have grids of their own each round the offset to theirs.
        rounding = np.max(domain.grid) * (1 if np.ndim(domain.grid) else _OFF_GRID) * np.all(domain.integer)
        apart = np.abs(np.clip(seed + offset, domain.low, domain.high) - seed - moved)
        return apart <= 4 * np.max(slack, initial=0) + rounding


def _rectangle(domain: Domain, top: Any, left: Any, size: tuple[int, int]) -> Any:
    """Returns a rectangle's mask over flat rows. Corners are numbers, or columns of NumPy or JAX arrays."""
    rows, columns, _ = np.indices(domain.shape, np.int32).reshape(3, 1, -1)
    return (top <= rows) & (top + size[0] > rows) & (left <= columns) & (left + size[1] > columns)


class Occlusion(Constraint):
    """Follows the gradient inside one fixed rectangle."""

    corner: tuple[int, int] = struct.field(pytree_node=False, default=(0, 0))
    size: tuple[int, int] = struct.field(pytree_node=False, default=(1, 1))

    @property
    def patch(self) -> Box:
        return tuple((start, start + n) for start, n in zip(self.corner, self.size, strict=True))

    def direction(self, domain: Domain, gradient: Batch, bits: Bits) -> Batch:
        return jnp.where(_rectangle(domain, *self.corner, self.size), gradient, 0)

    def allows(
        self, domain: Domain, seed: Rows, moved: Difference, slack: Difference | float
    ) -> Bool[np.ndarray, "b values"]:
        return (moved == 0) | _rectangle(domain, *self.corner, self.size)


class Blackout(Constraint):
    """Draws a rectangle at each step, and darkens it if the gradient's mean over it is negative."""

    size: tuple[int, int] = struct.field(pytree_node=False, default=(1, 1))
    random = True

    def direction(self, domain: Domain, gradient: Batch, bits: Bits) -> Batch:
        places = np.array([domain.shape[:2]], np.uint32) - np.array([self.size], np.uint32) + 1
        corner = stored(bits % places).astype(jnp.int32)
        inside = _rectangle(domain, corner[:, :1], corner[:, 1:], self.size)
        darken = jnp.where(inside, gradient, 0).sum(axis=1, keepdims=True) < 0
        return -(inside & darken).astype(gradient.dtype)

    def allows(
        self, domain: Domain, seed: Rows, moved: Difference, slack: Difference | float
    ) -> Bool[np.ndarray, "b values"]:
        return moved <= 0
