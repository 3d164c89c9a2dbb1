"""The attack that tries the mutations that users wrote."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxcov.core.domain import Batch, Domain
from jaxcov.data.dataset import Rows
from jaxcov.search import hashing
from jaxcov.search.auto.attack import Attack, Flags, running
from jaxcov.search.auto.margin import Attempt
from jaxcov.search.gradient.update_rules import Slots, Update
from jaxcov.search.mutators.custom import BoundMutation, draw_changes, is_legal

_STEPS = 16  # of an attempt


class Sampled(Attack):
    """Applies one mutation to the seed at each step. A failure is not shrunk, which might make it unfair."""

    blind = True

    mutations: Sequence[BoundMutation]
    linf: float

    def bound(self, domain: Domain) -> str:
        return f"one draw of {' or '.join(each.name for each in self.mutations)}"

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        return super().plan(number, number.__array_namespace__().minimum(_STEPS, most_steps), rivals)

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> Int[Array, " b"]:
        return jnp.zeros(len(seeds), jnp.int32)

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        keys = hashing.folded(slots.key[:, 0], slots.steps)
        choices = (hashing.folded(keys, 0) % len(self.mutations)).astype(jnp.int32)
        change = draw_changes(self.mutations, keys, choices, slots.seed)
        is_within = (jnp.abs(change) <= self.linf * domain.unit * domain.scale).all(axis=1, keepdims=True)
        # A slot that fails must remember the mutation that it failed with.
        return running(slots, jnp.where(is_within, change, 0), jnp.where(slots.fails, slots.memory, choices))

    def record(self, memory: Int[Array, " b"]) -> dict[str, Array]:
        return {"custom": memory}

    def describe(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return {"change": np.array([each.name for each in self.mutations])[columns["custom"]]}

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        is_within = np.abs(domain.difference(seed, x)) <= self.linf * domain.unit * (1 + 1e-6)
        return is_legal(domain, seed, x) & is_within.all(axis=1)
