"""A tactic is a rule that also plans its attempts, and can make a failure of its own smaller."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.backends.compiling import kernel, on_device
from jaxcov.core.buffers import pad_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.data.dataset import Rows
from jaxcov.search.auto.margin import NEAREST, Attempt
from jaxcov.search.gradient.update_rules import RUNNING, SPENT, Move, Slots, UpdateRule, ended

# A failure as its tactic holds it. All zeros are the seed.
Vectors = Float[np.ndarray, "b n"]
Flags = Bool[np.ndarray, " b"]

_BATCH_VALUES = 2**16  # changed at once for the host


class Walk(NamedTuple):
    """What a tactic without gradients remembers: its best change so far, and its latest."""

    kept: Any
    tried: Any


class Trail(NamedTuple):
    first: Float[Any, " b"]  # the seed's margin
    best: Float[Any, " b"]
    pace: Float[Any, " b"]  # the gains in `best`, each halved at every later step
    needed: Float[Any, " b"]  # the least patience with which it would have come this far
    own: Any  # the tactic's


class Attack(UpdateRule):
    """`moved` is traceable. The other methods run on the host."""

    halvings: ClassVar[int] = 0  # of the interval in which a failure's least scale lies
    drops: ClassVar[int] = 0  # tries at leaving out one of its parts

    @property
    def most_attempts(self) -> float:
        """The attempts after which a seed has nothing new to show."""
        return np.inf

    @property
    def keeps_answer(self) -> bool:
        """Whether its changes leave the right answer as it is, so that another answer is a fault."""
        return True

    @abc.abstractmethod
    def bound(self, domain: Domain) -> str:
        """In words."""

    def plan(self, number: Int[np.ndarray, " b"], most_steps: int, rivals: int) -> Attempt:
        """Its `patience` multiplies the one that first attempts have been seen to need."""
        zeros = np.zeros_like(number)
        return Attempt(number, zeros + most_steps, zeros + np.inf, zeros, zeros, zeros + NEAREST)

    def start(self, domain: Domain, seeds: Rows) -> Any:
        """What new slots remember."""
        return ()

    @abc.abstractmethod
    def moved(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Move:
        """`improved` are the slots whose input has the best margin so far."""

    def __call__(self, domain: Domain, slots: Slots, limit: Int[Array, ""] | int) -> Move:
        trail, attempt, value = slots.memory, slots.goal, slots.value
        improved = (value > trail.best) | (slots.steps <= attempt.wandering)
        best = jnp.where(improved, value, trail.best)
        pace = jnp.where(slots.steps <= attempt.wandering, 0, trail.pace / 2 + best - trail.best)
        move = self.moved(domain, slots._replace(memory=trail.own), improved)
        behind = jnp.where((slots.steps > attempt.wandering) & (best < 0), -best / pace, 0)
        needed = jnp.maximum(trail.needed, behind)
        status = jnp.where((needed > attempt.patience) | (slots.steps >= attempt.steps), SPENT, move.status)
        memory = Trail(jnp.where(slots.fresh, value, trail.first), best, pace, needed, move.memory)
        return ended(slots, move._replace(memory=memory, status=status))

    def vectors(self, progress: Any) -> Vectors:
        return progress.change

    def changes(self, domain: Domain, seeds: Rows, vectors: Vectors) -> Float[np.ndarray, "b values"]:
        return vectors

    def resolution(self, domain: Domain, vectors: Vectors) -> Float[np.ndarray, " b"]:
        """Two scales that are this close need not be told apart."""
        return np.zeros(len(vectors))

    def without(
        self, domain: Domain, seeds: Rows, vectors: Vectors, part: Int[np.ndarray, " b"]
    ) -> tuple[Vectors, Flags]:
        """Each with its `part`-th left out, and whether it has that part and another."""
        ranks = np.where(vectors != 0, (vectors != 0).cumsum(axis=1), 0)
        return np.where(ranks == part[:, None] + 1, 0, vectors), ranks.max(axis=1) > np.maximum(part, 1)

    def described(self, domain: Domain, seeds: Rows, vectors: Vectors) -> dict[str, np.ndarray]:
        """Columns for its findings, if it has more to say than its family's name."""
        return {}

    def follows(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Flags:
        """Whether stored findings are what their columns say, and within the bound."""
        return self.holds(domain, seeds, columns["x"])


def in_batches(
    change: Callable[..., Batch], tactic: Attack, domain: Domain, seeds: Rows, vectors: Vectors
) -> Vectors:
    """Runs a tactic's traceable `change(tactic, domain, seeds, vectors)` on any number of rows of data."""
    size, constants = max(_BATCH_VALUES // domain.size, 1), on_device((tactic, domain.centred()))
    batches = (
        pad_rows((domain.view(seeds[at : at + size]), vectors[at : at + size].astype(np.float32)), size)
        for at in range(0, max(len(seeds), 1), size)
    )
    return np.concatenate([kernel(change)(*constants, *batch) for batch in batches])[: len(seeds)]


def running(slots: Slots, change: Float[Array, "b values"], memory: Any = ()) -> Move:
    return Move(change, slots.steps + 1, memory, jnp.full_like(slots.steps, RUNNING))
