"""Attacks that follow the margin's gradient: for values that vary smoothly, binary features, and tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import IMAGE, SERIES, Batch, Domain
from jaxcov.data.dataset import Rows
from jaxcov.graph.layout import in_stages, stored
from jaxcov.search import hashing
from jaxcov.search.auto.attack import Attack, Flags, Vectors, running
from jaxcov.search.auto.margin import NEAREST, Attempt
from jaxcov.search.gradient.constraints import AddOnly, Constraint
from jaxcov.search.gradient.substitution import Substitution
from jaxcov.search.gradient.update_rules import STALLED, Slots, Update

_MOST_RIVALS = 9
_MOMENTUM = 0.5
_FIRST_STEPS, _LATER_STEPS = 10, 20
_WANDERING = 2


def _by_rival(attempt: Attempt, rivals: int) -> tuple[Attempt, Int[Any, " b"]]:
    """Aims later attempts at the nearest rival and then at each in turn. Also counts their full laps."""
    xp = attempt.number.__array_namespace__()
    lap, turn = divmod(attempt.number - 1, 1 + min(rivals, _MOST_RIVALS) if rivals > 1 else 1)
    return attempt._replace(rival=xp.where(attempt.number == 0, NEAREST, turn + NEAREST)), lap


def _slope(domain: Domain, slots: Slots) -> Float[Array, "b values"]:
    return stored(jnp.nan_to_num(slots.gradient * domain.unit, posinf=0, neginf=0))


class Ascent(Attack):
    """Takes sign steps with momentum. The first goes all the way to the bound, and they decay by a cosine."""

    halvings = 5

    linf: float

    def bound(self, domain: Domain) -> str:
        description = f"no value changes by more than {self.linf:g}"
        if domain.kind == IMAGE:
            return (
                description
                if np.all(domain.unit == 1)
                else f"{description}, or less in a channel of a smaller range"
            )
        if np.any(domain.unit != 1):
            description += f" standard deviations of its {'channel' if domain.kind == SERIES else 'column'}"
        if fixed := domain.size - int((domain.least_steps <= self.linf * (1 + 1e-6)).sum()):
            description += f", and {fixed:,} of the {domain.size:,} values stay as they are"
        return description

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        attempt, lap = _by_rival(super().plan(number, most_steps, rivals), rivals)
        xp = number.__array_namespace__()
        return attempt._replace(
            steps=xp.minimum(xp.where(number == 0, _FIRST_STEPS, _LATER_STEPS * (lap + 1)), most_steps),
            patience=4.0 ** xp.minimum(lap + 1, 8),
            wandering=xp.where(number > 1, xp.minimum(_WANDERING, most_steps - 1), 0),
        )

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> Batch:
        return jnp.zeros_like(seeds)

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        attempt, slope = slots.goal, _slope(domain, slots)
        length = in_stages(jnp.sum, jnp.abs(slope), 1)[:, None]
        velocity = select_rows(slots.steps > attempt.wandering, _MOMENTUM * slots.memory, 0 * slope)
        velocity += slope / jnp.where(length > 0, length, 1)
        # Chance leads where the gradient cannot: from a dead neuron, or on a model that hides its slopes.
        keys = hashing.folded(slots.key[:, 0], slots.steps)
        noise = jax.vmap(lambda key: hashing.uniform(key, (domain.size,)))(keys) - 0.5
        lost = (length == 0) | (slots.steps < attempt.wandering)[:, None]
        heading = jnp.sign(jnp.where(lost & (slope == 0), noise, velocity)) * domain.real(slots.seed)
        done = jnp.maximum(slots.steps - attempt.wandering, 0) / (attempt.steps - attempt.wandering)
        step = self.linf * (1 + jnp.cos(np.pi * done.astype(jnp.float32)))[:, None] / 2
        change = jnp.clip(
            slots.change + step * domain.unit * domain.scale * heading,
            jnp.where(domain.can_shrink, -jnp.inf, 0),
            jnp.where(domain.can_grow, jnp.inf, 0),
        )
        return running(slots, Constraint(0, self.linf).within(domain, slots.seed, change), velocity)

    def resolution(self, domain: Domain, vectors: Vectors) -> Float[Array, " b"]:
        levels = in_stages(jnp.max, jnp.abs(vectors / domain.grid), 1)
        return jnp.all(domain.integer) / jnp.maximum(levels, 1)

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        return Constraint(0, self.linf).holds(domain, seed, x)


class Additions(Attack):
    """Turns on one binary feature a step: of those that may be added, the one with the steepest gradient."""

    drops = 32

    most: int
    fair: bool = struct.field(pytree_node=False, default=True)  # only harmless features may be added

    @property
    def keeps_answer(self) -> bool:
        return self.fair

    def bound(self, domain: Domain) -> str:
        return f"at most {self.most} features are added"

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        xp = number.__array_namespace__()
        attempt, lap = _by_rival(super().plan(number, xp.minimum(self.most, most_steps), rivals), rivals)
        return attempt._replace(wandering=xp.where(lap > 0, xp.minimum(attempt.steps - 1, 1), 0))

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        free, slope = (slots.seed + slots.change == 0) & domain.can_grow, _slope(domain, slots)
        luck = jax.vmap(lambda key: hashing.uniform(key, (domain.size,)))(slots.key[:, 0])
        merit = jnp.where((slope == 0).all(axis=1, keepdims=True), luck, slope)
        added = free & (jnp.arange(domain.size)[None] == jnp.where(free, merit, -jnp.inf).argmax(1)[:, None])
        move = running(slots, slots.change + added)
        return move._replace(status=jnp.where(free.any(axis=1), move.status, STALLED))

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        return AddOnly(1, 1).holds(domain, seed, x) & (domain.distances(seed, x)["l0"] <= self.most)


class _Places(NamedTuple):
    focus: Bool[Any, "b steps"]
    open: Bool[Any, "b steps"]


class Replacement(Attack):
    """Tries RNN-Test's substitution at each token of a text in turn."""

    by_tokens = True

    substitution: Substitution

    @property
    def most_attempts(self) -> int:
        return 1 + _MOST_RIVALS

    @property
    def keeps_answer(self) -> bool:
        return False

    def bound(self, domain: Domain) -> str:
        return "one token is replaced by any other"

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        attempt, xp = super().plan(number, most_steps, rivals), number.__array_namespace__()
        # It takes one gradient, so once the rivals are used up that is a neuron's.
        return attempt._replace(
            rival=xp.where(number < rivals, number, NEAREST), wandering=(number >= rivals).astype(np.int32)
        )

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> Any:
        return self.substitution.memory(domain, len(seeds))

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        free = self.substitution.allowed[slots.seed.astype(jnp.int32)]
        return self.substitution(domain, slots._replace(goal=_Places(free & False, free)), domain.size)

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        return self.substitution.holds(domain, seed, x)
