"""testRNN's targeted generation: a population evolves towards one unmet condition after another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.search import hashing
from jaxcov.search.fuzz.corpus import Corpus, Ids
from jaxcov.search.fuzz.schedulers import BatchLayout, Seeds
from jaxcov.search.hashing import Key

MAX_CONDITIONS = 2**14


class Evolution(NamedTuple):
    cursor: Int[Any, ""]  # among the seeds
    closest: Int[Any, "conditions population"]  # the entries that have come closest, best first
    losses: Float[Any, "conditions population"]
    met: Bool[Any, " conditions"]
    criterion: Int[Any, " conditions"]  # of each, by number
    tries: Int[Any, " conditions"]  # as the target
    target: Int[Any, ""]
    left: Int[Any, ""]  # mutants that the target may still have


class Genetic(Seeds):
    """Half of a batch's parents are seeds in turn, and half the best `population` tests for the target.

    Those are chosen anew among parents and mutants after each batch. A failure is no parent. The criteria
    take turns to give the target: the unmet condition of least loss, which doubles with each try.
    """

    targeted = True

    patience: int = 1  # mutants for one target
    population: int = struct.field(pytree_node=False, default=1)

    def layout(self, batch_size: int) -> BatchLayout:
        return super().layout(max(batch_size, 2 * self.mutants))

    def init(self, capacity: int, conditions: Sequence[int] = ()) -> Evolution:
        criterion, zero = np.arange(len(conditions), dtype=np.int32).repeat(conditions), np.int32(0)
        closest, tries = np.zeros((len(criterion), self.population), np.int32), np.zeros_like(criterion)
        losses, last = np.full(closest.shape, np.inf, np.float32), np.int32(len(criterion) - 1)
        return Evolution(zero, closest, losses, tries > 0, criterion, tries, last, zero)

    def admit(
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
            enters, corpus.next_ids(kept)[rows], jnp.take_along_axis(state.closest, places, 1, mode="clip")
        )
        return state._replace(closest=ids, losses=-best, met=met), kept

    def pick(
        self, state: Evolution, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        half, unmet = len(wanted) // 2, ~state.met & jnp.isfinite(state.losses[:, 0])
        stays = (unmet[state.target] & (state.left > 0)) | ~unmet.any()
        wait = (state.criterion - state.criterion[state.target] - 1) % (state.criterion[-1] + 1)
        due = unmet & (wait == jnp.where(unmet, wait, len(wait)).min())
        nearest = jnp.where(due, jnp.log2(state.losses[:, 0]) + state.tries, jnp.inf).argmin()
        target = jnp.where(stays, state.target, nearest).astype(jnp.int32)
        state = state._replace(tries=state.tries.at[target].add(1 - stays.astype(jnp.int32)))
        left = jnp.maximum(jnp.where(stays, state.left, self.patience) - half * self.mutants * wanted[0], 0)
        members = hashing.below(key, wanted.shape, jnp.isfinite(state.losses[target]).sum().clip(1))
        best = state.closest[target, members]
        evolves = (jnp.arange(len(wanted)) >= len(wanted) - half) & unmet[target] & corpus.holds(best)
        cursor, seeds, _ = super().pick(state.cursor, corpus, key, wanted & ~evolves)
        state = state._replace(cursor=cursor, target=target, left=left.astype(jnp.int32))
        return state, jnp.where(evolves, best, seeds), wanted
