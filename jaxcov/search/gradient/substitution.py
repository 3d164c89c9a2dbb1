"""Turns a gradient by the embeddings into a legal token (RNN-Test). Exactly one token of a seed changes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Domain, ends_word
from jaxcov.data.dataset import Rows
from jaxcov.graph.ops import PRECISION
from jaxcov.search.gradient.update_rules import (
    RUNNING,
    SPENT,
    STALLED,
    Slots,
    Update,
    UpdateRule,
    end_on_failure,
)

Choice = tuple[Int[Array, " b"], Float[Array, " b"]]  # a token, and ‖w − e‖; infinite if there is none


class Tries(NamedTuple):
    """The replacements to try, in order. A place of −1 ends the list."""

    places: Int[Any, "b tries"]
    tokens: Int[Any, "b tries"]


class Substitution(UpdateRule):
    """Replaces one token: at the goal's `focus`, as in the paper, and with `retry` then at its `open` places.

    Along e + s·g, a token w becomes nearer than e at s = ‖w − e‖² / (2·g·(w − e)). So two products with the
    table serve all scales.
    """

    by_tokens = True

    table: Float[Any, "tokens features"]
    columns: Float[Any, "features tokens"]  # its transpose
    squares: Float[Any, " tokens"]  # of its rows' norms
    allowed: Bool[Any, " tokens"]
    scales: Float[Any, " 3"]  # the first, the stride and the last
    retry: bool = struct.field(pytree_node=False)
    guided: bool = struct.field(pytree_node=False)  # or else tokens, and the order of retries, are random

    @classmethod
    def over(cls, table: Float[np.ndarray, "tokens features"], *settings: Any) -> "Substitution":
        return cls(table, np.ascontiguousarray(table.T), np.square(table).sum(axis=1), *settings)

    def memory(self, domain: Domain, rows: int) -> Tries:
        zeros = np.zeros((rows, 1 + domain.size * self.retry), np.int32)
        return Tries(zeros, zeros)

    def nearest(self, own: Int[Array, " b"], g: Float[Array, "b features"], *, endless: bool) -> Choice:
        """Returns the token nearest to e + s·g, at the first of the scales where that is not `own`."""
        e = self.table[own]
        apart = self.squares[None] + self.squares[own, None]
        apart = jnp.maximum(apart - 2 * jnp.matmul(e, self.columns, precision=PRECISION), 0)
        ahead = 2 * (jnp.matmul(g, self.columns, precision=PRECISION) - (g * e).sum(axis=1, keepdims=True))
        others = self.allowed[None] & (jnp.arange(len(self.table))[None] != own[:, None]) & (ahead > 0)
        first, stride, last = self.scales
        crossing = jnp.where(others, apart / ahead, jnp.inf).min(axis=1)
        scale = first + stride * jnp.maximum(jnp.floor((crossing - first) / stride) + 1, 0)
        token = jnp.where(others, apart - scale[:, None] * ahead, jnp.inf).argmin(axis=1).astype(jnp.int32)
        found = jnp.isfinite(scale) if endless else scale <= last
        return token, jnp.where(found, jnp.linalg.norm(self.table[token] - e, axis=1), jnp.inf)

    def _random(self, own: Int[Array, " b"], uniform: Float[Array, "b 2"]) -> Choice:
        ranks = self.allowed.cumsum()
        rank = jnp.floor(uniform[:, 0] * (ranks[-1] - self.allowed[own])).astype(ranks.dtype) + 1
        rank += self.allowed[own] & (rank >= ranks[own])
        token = jnp.searchsorted(ranks, rank).astype(jnp.int32)
        return token, jnp.where(token < len(ranks), uniform[:, 1], jnp.inf)

    def planned(self, slots: Slots) -> Tries:
        x, rows, focus = jnp.asarray(slots.seed, jnp.int32), jnp.arange(len(slots.seed)), slots.goal.focus
        gradient, chosen = (
            slots.gradient.reshape(len(x), -1, *x.shape[1:], self.table.shape[1]),
            focus.argmax(1),
        )
        keys = jax.random.wrap_key_data(slots.key, impl="threefry2x32")

        def choose(at: Int[Array, " b"], retry: bool) -> Choice:
            if self.guided:
                return self.nearest(x[rows, at], gradient[rows, -int(retry), at], endless=retry)
            # By a token's rank in its text, so that padding changes no draw.
            numbers = (slots.goal.open.cumsum(axis=1)[rows, at] + 1) * retry
            draw = jax.vmap(lambda key, n: jax.random.uniform(jax.random.fold_in(key, n), (2,), jnp.float32))
            return self._random(x[rows, at], draw(keys, numbers))

        token, size = choose(chosen, retry=False)
        places, tokens = chosen[:, None].astype(jnp.int32), token[:, None]
        sizes = jnp.where(focus.any(axis=1) & jnp.isfinite(size), -1.0, jnp.inf)[:, None]
        if self.retry:

            def at_place(place: Int[Array, ""]) -> Choice:
                wanted = slots.goal.open[:, place] & slots.fresh
                blank = jnp.zeros_like(token), jnp.zeros_like(size)
                own, cost = lax.cond(
                    wanted.any(), lambda: choose(jnp.full(len(x), place), True), lambda: blank
                )
                repeated = (place == chosen) & (own == token) & (sizes[:, 0] < 0)
                return own, jnp.where(wanted & ~repeated, cost, jnp.inf)

            every = jnp.arange(x.shape[1], dtype=jnp.int32)
            more = jnp.tile(every, (len(x), 1)), *(part.T for part in lax.map(at_place, every))
            places, tokens, sizes = (
                jnp.hstack(pair) for pair in zip((places, tokens, sizes), more, strict=True)
            )
        sizes, places, tokens = lax.sort((sizes, places, tokens), dimension=1)
        return Tries(jnp.where(jnp.isfinite(sizes), places, -1), tokens)

    def __call__(self, domain: Domain, slots: Slots, limit: Int[Array, ""] | int) -> Update:
        tries = slots.memory
        if slots.gradient is not None:
            goal, whole = slots.goal, ends_word(domain.binds, slots.seed.astype(jnp.int32))
            goal = goal._replace(focus=goal.focus & whole, open=goal.open & whole)
            tries = select_rows(slots.fresh, self.planned(slots._replace(goal=goal)), tries)
        count = (tries.places >= 0).sum(axis=1)
        place, token = (jnp.take_along_axis(part, slots.steps[:, None], 1, mode="clip") for part in tries)
        change = jnp.where(jnp.arange(domain.size)[None] == place, token - slots.seed, 0)
        status = jnp.where(
            slots.steps < jnp.minimum(count, limit), RUNNING, jnp.where(count > 0, SPENT, STALLED)
        )
        return end_on_failure(slots, Update(change, slots.steps + 1, tries, status))

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Bool[np.ndarray, " b"]:
        before, after = (domain.arrange(rows).astype(int) for rows in (seed, x))
        allowed = np.append(self.allowed, False)
        legal = allowed[before] & allowed[after.clip(-1, len(self.allowed))]
        return ((before != after).sum(axis=1) <= 1) & ((before == after) | legal).all(axis=1)
