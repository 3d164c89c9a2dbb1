"""The attack for flags, categories and whole numbers: it makes the smallest change to one of them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.data.dataset import Rows
from jaxcov.data.domains.base import NO_GROUP, Choices
from jaxcov.search.auto.attack import Attack, Flags, running
from jaxcov.search.auto.margin import Attempt
from jaxcov.search.gradient.update_rules import STALLED, Slots, Update

_NONE = -1  # fills up a list of choices
_CLOSE = 1e-4  # of a value's size, within which two values are the same


class OneChoice(Attack):
    """Tries every choice once, in the order of the gain that the seed's gradient predicts.

    An attempt takes the next `page` of them. The targets of `choices` are centred as `Domain.view` is.
    """

    choices: Choices
    page: int = struct.field(pytree_node=False)

    @property
    def most_attempts(self) -> int:
        return math.ceil(len(self.choices.place) / self.page)

    @property
    def keeps_answer(self) -> bool:
        return False

    def bound(self, domain: Domain) -> str:
        return "one flag or category is switched, or one whole number moves by one step"

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        return super().plan(number, self.page, rivals)

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> Int[Array, "b page"]:
        return jnp.zeros((len(seeds), self.page), np.int32)

    def _cleared(self, domain: Domain, seeds: Batch) -> Batch:
        """Returns the seeds with every one-hot group emptied."""
        return jnp.where(self.choices.group[None] != NO_GROUP, jnp.reshape(domain.low, (1, -1)), seeds)

    def _targets(
        self, domain: Domain, seeds: Batch
    ) -> tuple[Float[Array, "b choices"], Bool[Array, "b choices"]]:
        """Returns the value that each choice sets, and whether that is legal and a change."""
        place, target, relative, _ = jax.tree.map(lambda part: jnp.asarray(part)[None], self.choices)
        low, high = (jnp.broadcast_to(bound, domain.size)[place] for bound in (domain.low, domain.high))
        old = seeds[:, place[0]]
        new, close = jnp.where(relative, old + target, target), _CLOSE * jnp.abs(target)
        return new, (jnp.abs(new - old) > close) & (new >= low - close) & (new <= high + close)

    def _ranked(self, domain: Domain, slots: Slots) -> Int[Array, "b page"]:
        slope, place, group = jnp.nan_to_num(slots.gradient), self.choices.place, self.choices.group
        cleared, (new, legal) = self._cleared(domain, slots.seed), self._targets(domain, slots.seed)
        by_group = jax.ops.segment_sum(
            (slope * (cleared - slots.seed)).T, group - NO_GROUP, domain.size + 1
        ).T
        gain = by_group[:, group[place] - NO_GROUP] + slope[:, place] * (new - cleared[:, place])
        order = jnp.argsort(jnp.where(legal, -gain, jnp.inf), axis=1).astype(jnp.int32)
        ranks = slots.goal.number[:, None] * self.page + jnp.arange(self.page, dtype=jnp.int32)[None]
        chosen = jnp.take_along_axis(order, ranks, axis=1, mode="clip")
        return jnp.where(ranks < legal.sum(axis=1, keepdims=True), chosen, _NONE)

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        ranked = lax.cond(
            slots.fresh.any(),
            lambda: select_rows(slots.fresh, self._ranked(domain, slots), slots.memory),
            lambda: slots.memory,
        )
        choice = jnp.take_along_axis(ranked, slots.steps[:, None], axis=1, mode="clip")
        place, target, relative = (part[choice] for part in self.choices[:3])
        group = self.choices.group
        x = jnp.where(group[None] == group[place], self._cleared(domain, slots.seed), slots.seed)
        here = jnp.arange(domain.size)[None] == place
        change = jnp.where(here, target - jnp.where(relative, 0, slots.seed), x - slots.seed)
        move = running(slots, change * domain.scale, ranked)
        return move._replace(status=jnp.where(choice[:, 0] == _NONE, STALLED, move.status))

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        (place, target, relative, group), moved = self.choices, domain.difference(seed, x)
        after = domain.arrange(x) - domain.origin
        reached = np.where(relative, moved[:, place], after[:, place])
        made = (moved[:, place] != 0) & np.isclose(reached, target, rtol=0.01, atol=1e-6)
        # Whatever else has changed is a member of the same group that was cleared.
        sets = relative | (target + np.broadcast_to(domain.origin - domain.low, domain.size)[place] > 1e-6)
        chosen = place[(made * (1 + sets)).argmax(axis=1)][:, None]
        cleared = (
            (group == group[chosen])
            & (group != NO_GROUP)
            & np.isclose(domain.arrange(x), domain.low, atol=1e-5)
        )
        return made.any(axis=1) & ((moved == 0) | cleared | (np.arange(domain.size) == chosen)).all(axis=1)
