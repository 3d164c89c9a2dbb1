"""Takes an attempt that has carried both models across a boundary back to where only one has crossed it.

Two models that are nearly equal differ only in a sliver along their boundaries, which any step jumps over.
But the line from the seed to the input beyond must pass through it.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.search import hashing
from jaxcov.search.gradient.update_rules import RUNNING, SPENT, Slots, Update

if TYPE_CHECKING:
    from jaxcov.search.auto.attack import Attack

MOST_TRIES = 16

_LEAST_CUT = 0.25  # of the interval, so that a margin that is far from linear still lets it shrink
_DITHER_KEY = 2**20  # beyond the steps, which an attack folds into its keys


class Bracket(NamedTuple):
    """Scales of a change between which the models cross, with the margins there. It starts from zeros."""

    low: Float[Any, " b"]
    below: Float[Any, " b"]
    high: Float[Any, " b"]  # 0 until both models have crossed
    above: Float[Any, " b"]
    scale: Float[Any, " b"]  # of the input that is being judged
    tries: Int[Any, " b"]

    def update(self, value: Float[Array, " b"], seed_value: Float[Array, " b"]) -> "Bracket":
        """Takes in the margin at `scale`, and aims at its zero by the rule of false position."""
        begins, crossed = self.high == 0, value > 0
        judged = jnp.where(begins, 1, self.scale), value
        low, below = select_rows(crossed, (self.low, jnp.where(begins, seed_value, self.below)), judged)
        high, above = select_rows(crossed, judged, (self.high, self.above))
        share = jnp.nan_to_num(below / (below - above), nan=0.5).clip(_LEAST_CUT, 1 - _LEAST_CUT)
        return Bracket(low, below, high, above, low + share * (high - low), self.tries + 1)


def _scale_on_grid(
    domain: Domain, slots: Slots, begins: Bool[Array, " b"], old: Float[Array, " b"], new: Float[Array, " b"]
) -> Batch:
    """Scales a change so that each value rounds to its next level at a scale of its own.

    Otherwise a change of 8 grey levels in every pixel would have only 8 places to stop at.
    """
    keys = hashing.folded(slots.key[:, 0], _DITHER_KEY)
    luck = jax.vmap(lambda key: hashing.uniform(key, (domain.size,)))(keys)
    change = select_rows(begins, domain.snap(slots.change), slots.change)
    dither = jnp.where(domain.integer & (change != 0), 0.98 * (luck - 0.5) * domain.grid, 0)
    return select_rows(begins, change, (change - dither) / old[:, None]) * new[:, None] + dither


def narrow(attack: "Attack", domain: Domain, slots: Slots, move: Update) -> Update:
    """Replaces the attack's `move` in the slots where both models have crossed, now or at an earlier step."""
    trail, begins = slots.memory, slots.memory.bracket.high == 0
    bracket, old = trail.bracket.update(slots.value, trail.first), jnp.where(begins, 1, trail.bracket.scale)
    if (vectors := attack.vectors(slots.change, trail.own)) is slots.change:
        vectors = _scale_on_grid(domain, slots, begins, old, bracket.scale)
    else:
        vectors *= (bracket.scale / old)[:, None]
    change, own = attack.hold(vectors, slots.change, trail.own)
    status = jnp.where(bracket.tries > MOST_TRIES, SPENT, RUNNING)
    narrowed = Update(change, slots.steps + 1, move.memory._replace(own=own, bracket=bracket), status)
    return select_rows((bracket.high > 0) & ~slots.fresh & ~slots.fails, narrowed, move)
