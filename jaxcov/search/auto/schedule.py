"""Decides which family of changes and which seeds get the next attempts. It reads no clock."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.graph.layout import in_stages

UNSEEN, JUDGED, CHANGED, ALREADY_FAILING = range(4)  # how far a family has come with a seed
FAR = 4.0  # the greatest distance from failing

_NEAR = 0.02  # is added to each distance, so that no seed takes all attempts
_LEAST_SHARE = 0.2  # of the work, for a family that is reported apart
_AT_ONCE = 4  # attempts that one batch may begin on a seed
_FEW, _LATEST, _LEAST_PATIENCE = 16, 256, 0.25


class BanditStats(NamedTuple):
    """What each family has cost and found."""

    cost: Float[Any, " families"]  # in forward passes; a head start of the others counts too
    recent: Float[
        Any, " families"
    ]  # failing seeds, weighted by the square of how far into its work each came

    def add(self, cost: Any, found: Any) -> "BanditStats":
        return BanditStats(self.cost + cost, self.recent * (self.cost / (self.cost + cost)) ** 2 + found)

    def choose_family(self, has_work: Bool[Array, " families"], *, apart: bool) -> Int[Array, ""]:
        """Returns the family that has lately found the most for its cost.

        Each is credited with one more find, so that a family which has found nothing stays in play.
        """
        best = jnp.where(has_work, (self.recent + 1) / self.cost, -1).argmax()
        costs = jnp.where(has_work, self.cost, jnp.inf)
        is_starved = apart & (costs.min() < _LEAST_SHARE * jnp.where(has_work, self.cost, 0).sum())
        return jnp.where(is_starved, costs.argmin(), best).astype(jnp.int32)


class PatienceStats(NamedTuple):
    """The patience that each family's latest first attempts needed to find their failure."""

    needed: Float[Any, "families latest"]  # a ring, filled up with zeros
    added: Int[Any, " families"]

    @classmethod
    def empty(cls, families: int) -> "PatienceStats":
        return cls(np.zeros((families, _LATEST), np.float32), np.zeros(families, np.int32))

    def add(self, family: Any, needed: Float[Array, " b"], found: Bool[Array, " b"]) -> "PatienceStats":
        """Records the patience of new failures, except at a first step, which would lower the estimate."""
        counts = found & (needed > 0)
        ranks = counts.cumsum(dtype=jnp.int32)
        places = jnp.where(counts & (ranks <= _LATEST), (self.added[family] + ranks) % _LATEST, _LATEST)
        return PatienceStats(
            jnp.asarray(self.needed).at[family, places].set(needed, mode="drop"),
            jnp.asarray(self.added).at[family].add(jnp.minimum(ranks[-1], _LATEST)),
        )

    def estimate(self, family: Any) -> Float[Array, ""]:
        """Returns twice the patience that three in four recent failures needed.

        Where that cuts many attempts off, those that still succeed raise it.
        """
        count = jnp.minimum(self.added[family], _LATEST)
        usual = lax.top_k(self.needed[family], _LATEST // 4)[0][(count - 1) // 4]
        return jnp.where(count < _FEW, 1.0, jnp.maximum(2 * usual, _LEAST_PATIENCE))


def measure_distance(first: Float[Array, " b"], best: Float[Array, " b"]) -> Float[Array, " b"]:
    """Returns how far attempts are from failing: the margin left, over the margin gained."""
    return jnp.clip(jnp.nan_to_num(-best / jnp.maximum(best - first, 0), nan=FAR), 0, FAR)


class SeedQueue(NamedTuple):
    """Each family's record of each seed."""

    open: Bool[Any, "families seeds"]  # no failure is known
    reached: Int[Any, "families seeds"]
    attempts: Int[Any, "families seeds"]  # begun
    distance: Float[Any, "families seeds"]  # the least of its attempts, and inf until one has ended

    @classmethod
    def create(cls, families: int, seeds: int) -> "SeedQueue":
        fills = np.True_, np.int8(UNSEEN), np.int32(0), np.float32(np.inf)
        return cls._make(np.full((families, seeds), fill) for fill in fills)

    @property
    def lacks_first_attempt(self) -> Bool[Any, "families seeds"]:
        return self.open & (self.distance == np.inf)

    def rank(self, most_attempts: Int[Any, " families"]) -> Float[Any, "families seeds"]:
        """Returns priorities, lowest first, for NumPy and JAX arrays alike. A seed that must wait has inf.

        Each seed comes once, and then those that came closest for the attempts that they have had.
        """
        xp = self.distance.__array_namespace__()
        priority = (xp.where(self.attempts > 0, self.distance, 0) + _NEAR) * self.attempts.astype(np.float32)
        return xp.where(self.open & (self.attempts < most_attempts[:, None]), priority, np.inf)

    def count_ready(self, most_attempts: Int[Array, " families"]) -> Int[Array, " families"]:
        """Returns how many attempts each family could begin now."""
        each = jnp.where(self.attempts > 0, jnp.minimum(most_attempts[:, None] - self.attempts, _AT_ONCE), 1)
        return in_stages(jnp.sum, jnp.where(self.rank(most_attempts) < jnp.inf, each, 0), 1)

    def choose_attempts(
        self, family: Any, most_attempts: Int[Array, " families"], count: int
    ) -> tuple[Int[Array, " count"], Int[Array, " count"]]:
        """Returns the seeds and numbers of a family's next attempts. Only those that are ready are valid."""
        least, seeds = lax.top_k(-self.rank(most_attempts)[family], count)
        begun, distance = self.attempts[family, seeds][:, None], self.distance[family, seeds][:, None]
        numbers = begun + jnp.arange(_AT_ONCE, dtype=jnp.int32)[None]
        may_follow = (least[:, None] > -jnp.inf) & (begun > 0) & (numbers < most_attempts[family])
        later = jnp.where(may_follow, (distance + _NEAR) * numbers.astype(jnp.float32), jnp.inf)
        order = lax.top_k(jnp.where(numbers == begun, least[:, None], -later).ravel(), count)[1]
        return seeds[order // _AT_ONCE], numbers.ravel()[order]
