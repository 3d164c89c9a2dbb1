"""Moves failures towards their seeds: each part is left out in turn, and then the scale is bisected."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Domain
from jaxcov.search.auto.attack import Attack, Vectors


class Room(NamedTuple):
    """What there is to shrink in each failure."""

    parts: Int[Array, " b"]
    most_drops: Int[Array, " b"]
    resolution: Float[Array, " b"]  # of its scale


class Shrinking(NamedTuple):
    """The progress of shrinking each failure, which starts from zeros."""

    drops: Int[Any, " b"]  # tries at leaving out a part
    needed_parts: Int[Any, " b"]  # the first so many cannot be left out
    low: Float[Any, " b"]  # the greatest scale that passed
    cut: Float[Any, " b"]  # by which the scale of the failure has fallen from 1

    @property
    def middle(self) -> Float[Array, " b"]:
        return (self.low + 1 - self.cut) / 2

    def can_drop(self, room: Room) -> Bool[Array, " b"]:
        return (room.parts > jnp.maximum(self.needed_parts, 1)) & (self.drops < room.most_drops)

    def can_continue(self, room: Room) -> Bool[Array, " b"]:
        return self.can_drop(room) | (1 - self.cut - self.low > room.resolution)

    def propose(self, attack: Attack, domain: Domain, vectors: Vectors) -> tuple[Vectors, Room]:
        """Returns the smaller changes to try next. They are valid where it `can_continue`."""
        high, zeros = 1 - self.cut, jnp.zeros_like(self.drops)
        dropped, parts = attack.without(vectors, self.needed_parts) if attack.drops else (vectors, zeros)
        resolution = jnp.maximum(attack.resolution(domain, vectors) * high, 2.0**-attack.halvings)
        room = Room(parts, zeros + attack.drops, resolution.astype(jnp.float32))
        if not attack.halvings:
            return dropped, room
        return select_rows(self.can_drop(room), dropped, vectors * (self.middle / high)[:, None]), room

    def update(self, room: Room, fails: Bool[Array, " b"]) -> tuple["Shrinking", Bool[Array, " b"]]:
        """Returns the state after the proposals were judged, and whether each has more to try."""
        drops = self.can_drop(room)
        state = Shrinking(
            self.drops + drops,
            self.needed_parts + (drops & ~fails),
            jnp.where(drops | fails, self.low, self.middle),
            jnp.where(drops | ~fails, self.cut, 1 - self.middle),
        )
        return state, state.can_continue(room._replace(parts=room.parts - (drops & fails)))
