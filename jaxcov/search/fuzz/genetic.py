"""testRNN's targeted generation: a population evolves towards one unmet condition after another."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.search import hashing
from jaxcov.search.fuzz.corpus import Corpus, Ids
from jaxcov.search.fuzz.schedulers import Layout, Seeds
from jaxcov.search.hashing import Key

MAX_CONDITIONS = 2**14


class Evolution(NamedTuple):
    cursor: Int[Any, ""]  # among the seeds
    closest: Int[Any, "conditions population"]  # the entries that have come closest, best first
    losses: Float[Any, "conditions population"]
    met: Bool[Any, " conditions"]
    target: Int[Any, ""]
    left: Int[Any, ""]  # mutants that the target may still have


class Genetic(Seeds):
    """Half of a batch's parents are seeds in turn, and half the best `population` tests for the target.

    Those are chosen anew among parents and mutants after each batch. A failure is no parent.
    """

    targeted = True

    patience: int  # mutants for one target
    population: int = struct.field(pytree_node=False)

    def layout(self, lanes: int) -> Layout:
        return super().layout(max(lanes, 2 * self.mutants))

    def init(self, capacity: int, conditions: int = 0) -> Evolution:
        shape, zero = (conditions, self.population), np.int32(0)
        losses = np.full(shape, np.inf, np.float32)
        return Evolution(zero, np.zeros(shape, np.int32), losses, np.zeros(conditions, bool), zero, zero)

    def admitted(
        self,
        state: Evolution,
        corpus: Corpus,
        losses: Float[Array, "b conditions"],
        counted: Bool[Array, " b"],
        passed: Bool[Array, " b"],
        kept: Bool[Array, " b"],
    ) -> tuple[Evolution, Bool[Array, " b"]]:
        met = state.met | ((losses <= 0) & counted[:, None]).any(axis=0)
        held = jnp.where(corpus.holds(state.closest), state.losses, jnp.inf)
        rivals = jnp.hstack([held, jnp.where((passed & counted)[None], losses.T, jnp.inf)])
        best, places = lax.top_k(-rivals, self.population)
        enters, rows = (
            (places >= self.population) & jnp.isfinite(best) & ~met[:, None],
            places - self.population,
        )
        kept = kept.at[jnp.where(enters, rows, len(kept))].set(True, mode="drop")
        ids = jnp.where(
            enters, corpus.numbers(kept)[rows], jnp.take_along_axis(state.closest, places, 1, mode="clip")
        )
        return state._replace(closest=ids, losses=-best, met=met), kept

    def pick(
        self, state: Evolution, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        half, unmet = len(wanted) // 2, ~state.met & jnp.isfinite(state.losses[:, 0])
        stays, drawn = unmet[state.target] & (state.left > 0), hashing.uniform(key, unmet.shape)
        target = jnp.where(stays, state.target, jnp.where(unmet, drawn, 0).argmax()).astype(jnp.int32)
        left = jnp.where(stays, state.left, self.patience) - half * self.mutants * wanted[0]
        members = hashing.below(key, wanted.shape, jnp.isfinite(state.losses[target]).sum().clip(1))
        best = state.closest[target, members]
        evolves = (jnp.arange(len(wanted)) >= len(wanted) - half) & unmet[target] & corpus.holds(best)
        cursor, seeds, _ = super().pick(state.cursor, corpus, key, wanted & ~evolves)
        state = state._replace(cursor=cursor, target=target, left=left.astype(jnp.int32))
        return state, jnp.where(evolves, best, seeds), wanted
