"""Cluster coverage (Odena, Olsson, Andersen and Goodfellow, "TensorFuzz", ICML 2019)."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.options import NOT_NEGATIVE, TEXT
from jaxcov.coverage.criteria.neighbours import BLOCK, Candidates, block_of
from jaxcov.coverage.criterion import Coverage, Criterion, Flags, derived, setting
from jaxcov.coverage.reading import NEURONS, Activations

Vectors = Float[Array, "b d"]


class Members(NamedTuple):
    vectors: Any  # (room, d), of which the first `size` are in use
    size: Any


class Clusters(Criterion):
    """An input joins a list when its vector lies further than t from every member; the value is the length.

    The distance is Euclidean, between the neuron values of `layer`, by default the last that counts.
    """

    about = "Inputs further than t from all those kept before them; a count"
    ordered = True
    efficient_rows = BLOCK
    t: float = setting(NOT_NEGATIVE, 1.0)
    layer: str | None = setting(TEXT, None, static=True)
    chosen: tuple[str, ...] = derived((), static=True)

    def bound(self, subject: BoundModel) -> Self:
        criterion = super().bound(subject)
        return criterion.replace(chosen=criterion.named(self.layer or subject.layers[-1]))

    def init(self) -> Members:
        return Members(
            np.zeros((16 * BLOCK, len(self.columns(self.chosen))), np.float32), np.zeros((), np.int32)
        )

    def has_room(self, state: Members, rows: int) -> Bool[Array, ""]:
        return jnp.asarray(state.size) + rows <= len(state.vectors)

    def reserve(self, state: Members, rows: int) -> Members:
        while int(state.size) + rows > len(state.vectors):
            state = state._replace(vectors=np.pad(state.vectors, ((0, 3 * len(state.vectors)), (0, 0))))
        return state

    def observe(self, activations: Activations) -> Vectors:
        return activations[NEURONS][:, self.columns(self.chosen)]

    def update(self, state: Members, seen: Vectors, counts: Flags) -> tuple[Members, Flags]:
        vectors, rows = jnp.asarray(state.vectors), jnp.arange(len(seen))
        origin = vectors[:1]  # so that a large common offset costs no digits

        def block(start: Array) -> tuple[Vectors, Array]:
            return block_of(vectors, start) - origin, start + jnp.arange(BLOCK)[:, None] < state.size

        def far(others: Float[Array, "#b d"]) -> Flags:
            return jnp.linalg.norm(seen - others, axis=1) > self.t

        def admit(carry: tuple[Flags, Flags]) -> tuple[Flags, Flags]:
            waiting, new = carry
            first = waiting.argmax()
            return waiting & far(jnp.asarray(seen)[first][None]), new | (rows == first)

        nearest = vectors[Candidates(block, 0, state.size).nearest(seen - origin)]
        waiting = counts & (far(nearest) | (state.size == 0))
        _, new = lax.while_loop(lambda carry: carry[0].any(), admit, (waiting, jnp.zeros_like(waiting)))
        places = jnp.where(new, state.size + new.cumsum() - 1, len(vectors))
        return Members(vectors.at[places].set(seen, mode="drop"), state.size + new.sum(dtype=jnp.int32)), new

    def merge(self, state: Members, other: Members) -> Members:
        """Adds the other state's members as if they were new inputs, in their order."""
        counts = jnp.arange(len(other.vectors)) < other.size
        return self.update(self.reserve(state, int(other.size)), other.vectors, counts)[0]

    def value(self, state: Members, name: str = "") -> Coverage:
        size = int(state.size)
        return Coverage(name, size, None, {" + ".join(self.chosen): (size, None)})
