"""Random search within the gradient attack's bound, for models that give no gradient.

For images it is the Square attack (Andriushchenko, Croce, Flammarion and Hein, ECCV 2020).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import AUDIO, IMAGE, Batch, Domain
from jaxcov.graph.layout import in_stages, stored
from jaxcov.search import hashing
from jaxcov.search.auto.ascent import Additions, Ascent
from jaxcov.search.auto.attack import Attack, running
from jaxcov.search.auto.margin import Attempt
from jaxcov.search.gradient.constraints import Constraint
from jaxcov.search.gradient.update_rules import Slots, Update
from jaxcov.search.hashing import Key

MOST_STEPS = 5000  # the default of --steps

Row = Float[Array, " values"]
Number = Float[Array, ""]

_FIRST_STEPS, _STEPS_PER_VALUE = 200, 4
_GROWTH = 4  # of the steps from one attempt to the next
_FIRST_SHARE, _HALF_LIFE = 0.5, 12  # of the values that a step draws anew, and the steps until that is half


class Incumbent(NamedTuple):
    """The best change of an attempt so far."""

    change: Batch
    margin: Float[Any, " b"]
    stale: Int[Any, " b"]  # steps since the margin last differed from it


def _keep_best(slots: Slots) -> Incumbent:
    """Keeps a change that is no worse, so that the search walks across the plateaus of trees and labels."""
    old: Incumbent = slots.memory
    change, margin = select_rows(
        (slots.value >= old.margin) | (slots.steps <= 1), (slots.change, slots.value), old[:2]
    )
    return Incumbent(change, margin, jnp.where(slots.value == old.margin, old.stale + 1, 0))


def _start(seeds: Batch) -> Incumbent:
    return Incumbent(jnp.zeros_like(seeds), jnp.zeros(len(seeds), jnp.float32), jnp.zeros(len(seeds), int))


def _signs(key: Key, shape: tuple[int, ...]) -> Float[Array, "..."]:
    return jnp.where(hashing.uniform(key, shape) < 0.5, -1.0, 1.0)


def _flag_window(key: Key, length: int, side: Number) -> Bool[Array, " length"]:
    """Flags a stretch of about this side, at a random place."""
    size = jnp.clip(side.round(), 1, length).astype(jnp.int32)
    offset = jnp.arange(length) - hashing.below(key, (), length - size + 1)
    return (offset >= 0) & (offset < size)


class SquareSearch(Ascent):
    """Sets a random window to the bound, with a sign for each channel, and keeps it if the margin holds.

    The window is a square of an image, a stretch of some channels of a series, or a stretch of a sound, which
    gets a square wave. It shrinks as the attempt goes on, unless the scores are flat: then any size may come.
    """

    blind = True

    def bound(self, domain: Domain) -> str:
        return f"{super().bound(domain)}; searched without gradients"

    @property
    def first_steps(self) -> Any:
        return _FIRST_STEPS

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        xp = number.__array_namespace__()
        steps = xp.minimum(self.first_steps * _GROWTH ** xp.minimum(number, 6), most_steps)
        return Attack.plan(self, number, steps, rivals)

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> Incumbent:  # type: ignore[override]
        return _start(seeds)

    def draw(self, domain: Domain, key: Key, share: Number, length: Number) -> tuple[Row, Row]:
        """Returns flags of about this share of the first `length` values, and their changes from -1 to 1."""
        keys = hashing.bits(key, (4,))
        if domain.kind == AUDIO:
            places, luck = jnp.arange(domain.size), hashing.uniform(keys[0], (3,))
            start, pitch = luck[0] * (1 - share) * length, np.pi * 200.0 ** -luck[1]
            inside = (places >= start) & (places <= start + share * length)
            return inside * 1.0, jnp.sign(jnp.sin(pitch * (places - start) + 2 * np.pi * luck[2]))
        height, width, channels = domain.shape
        if domain.kind == IMAGE:
            side = jnp.maximum(jnp.sqrt(share * height * width), share * max(height, width))
            down, across = _flag_window(keys[0], height, side), _flag_window(keys[1], width, side)
            # The first step draws vertical stripes, to which convolutions are sensitive.
            signs = jnp.where(share < 1, _signs(keys[2], (1, channels)), _signs(keys[2], (width, channels)))
        else:
            # Either axis of a series may be its time.
            split = jnp.where(share < 1, hashing.uniform(keys[3], ()), 0) if min(height, width) > 1 else 0
            along = split if height < width else 1 - split
            down = _flag_window(keys[0], height, height * share**along)
            across = _flag_window(keys[1], width, width * share ** (1 - along))
            signs = _signs(keys[2], (width, channels) if height >= width else (height, 1, channels))
        inside = down[:, None] & jnp.repeat(across, channels)[None]
        return inside.ravel() * 1.0, jnp.broadcast_to(signs, domain.shape).ravel()

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        best, keys = _keep_best(slots), hashing.folded(slots.key[:, 0], slots.steps)
        share = _FIRST_SHARE / (1 + slots.steps / _HALF_LIFE)
        luck = jax.vmap(lambda key: hashing.uniform(key, ()))(hashing.folded(keys, 1))
        share = jnp.where(slots.steps == 0, 1, share ** jnp.where(best.stale > 1, luck, 1))
        real = domain.real(slots.seed)
        length = in_stages(jnp.sum, real.astype(jnp.float32), 1)
        inside, signs = stored(jax.vmap(lambda *own: self.draw(domain, *own))(keys, share, length))

        def propose(signs: Batch) -> Batch:
            change = signs * self.linf * domain.unit * domain.scale
            change = jnp.where(jnp.where(change > 0, domain.can_grow, domain.can_shrink) & real, change, 0)
            change = Constraint(0, self.linf).within(domain, slots.seed, change)
            return jnp.where(inside > 0, change, best.change)

        drawn = propose(signs)
        is_new = in_stages(jnp.any, drawn != best.change, 1)
        return running(slots, select_rows(is_new, drawn, propose(-signs)), best)


class ColumnSearch(SquareSearch):
    """The same search for a table, whose window is a random set of the columns that can change.

    A tree's answer may change and change back within the bound, so some draws stop short of it. A failure is
    also shrunk column by column.
    """

    drops = 16

    free: Bool[np.ndarray, " values"]

    @property
    def first_steps(self) -> Any:
        return (_STEPS_PER_VALUE * self.free.sum()).clip(16, _FIRST_STEPS).astype(np.int32)

    def draw(self, domain: Domain, key: Key, share: Number, length: Number) -> tuple[Row, Row]:
        keys = hashing.bits(key, (4,))
        luck = jnp.where(self.free, hashing.uniform(keys[0], (domain.size,)), math.inf)
        short = (hashing.uniform(keys[1], ()) < 0.2) & (share < 1)
        sizes = jnp.where(short, hashing.uniform(keys[2], (domain.size,)), 1)
        return (luck <= jnp.maximum(share, luck.min())) * 1.0, sizes * _signs(keys[3], (domain.size,))


class RandomAdditions(Additions):
    """Adds as many random binary features as it may, and then swaps some of them for others at each step."""

    blind = True

    def bound(self, domain: Domain) -> str:
        return f"{super().bound(domain)}; searched without gradients"

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        return SquareSearch(1.0).plan(number, most_steps, rivals)

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> Incumbent:
        return _start(seeds)

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        best, keys = _keep_best(slots), hashing.folded(slots.key[:, 0], slots.steps)
        luck = jax.vmap(lambda key: hashing.uniform(key, (domain.size,)))(keys)
        rate, count = 0.3 / (1 + slots.steps / _HALF_LIFE) + 1 / self.most, best.change.sum(axis=1)
        kept = (best.change > 0) & (luck > rate[:, None])
        free = (slots.seed + best.change == 0) & domain.can_grow
        # At most half of what is free at once, so that a table of few columns gets to try its subsets.
        room = jnp.minimum(self.most - kept.sum(axis=1), jnp.maximum(rate * count, free.sum(axis=1) / 2))
        ranks = jnp.argsort(jnp.argsort(jnp.where(free, luck, math.inf), axis=1), axis=1)
        return running(slots, (kept | (free & (ranks < room[:, None]))) * 1.0, best)


def make_random_search(domain: Domain, linf: float) -> SquareSearch:
    """Returns the search that suits a domain of values that vary smoothly."""
    if len(domain.shape) == 3 or domain.kind == AUDIO:
        return SquareSearch(linf)
    least = np.where(domain.integer, domain.grid / (domain.unit * domain.scale), 0)
    free = (domain.can_grow | domain.can_shrink) & (domain.low < domain.high) & (least <= linf * (1 + 1e-6))
    return ColumnSearch(linf, np.broadcast_to(free, domain.size))
