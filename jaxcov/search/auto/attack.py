"""An attack is an update rule that also plans its attempts, and can make a failure of its own smaller."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.backends.compiling import kernel, on_device
from jaxcov.core.buffers import pad_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.core.motion import Motion, make_still
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.search.auto.margin import NEAREST, Attempt
from jaxcov.search.comparing.bisection import narrow
from jaxcov.search.gradient.update_rules import RUNNING, SPENT, Slots, Update, UpdateRule, end_on_failure

# Failures as their attack holds them. Unless it says otherwise, they are rows whose zeros are the seed.
Vectors = Any
Flags = Bool[np.ndarray, " b"]

UNLIMITED = 2**30

_BATCH_VALUES = 2**16  # changed at once in a replay


class Walk(NamedTuple):
    """What an attack without gradients remembers: its best change so far, and its latest."""

    kept: Any
    tried: Any


class Trail(NamedTuple):
    """A record of how the margin of an attempt has risen."""

    first: Float[Any, " b"]  # the seed's margin
    best: Float[Any, " b"]
    pace: Float[Any, " b"]  # the gains in `best`, each halved at every later step
    needed: Float[Any, " b"]  # the least patience with which it would have come this far
    own: Any  # the attack's memory
    bracket: Any = ()  # in a comparison of two models


class Attack(UpdateRule):
    """One family of changes. Methods that take `Rows` run on the host, and the others are traceable."""

    halvings: ClassVar[int] = 0  # of the interval in which a failure's least scale lies
    drops: ClassVar[int] = 0  # tries at leaving out one of its parts

    @property
    def most_attempts(self) -> int:
        """The number of attempts after which more would find nothing new on a seed."""
        return UNLIMITED

    @property
    def keeps_answer(self) -> bool:
        """Whether its changes leave the right answer as it is, so that another answer is a fault."""
        return True

    @abc.abstractmethod
    def bound(self, domain: Domain) -> str:
        """Returns the limits of its changes, in words."""

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        """Returns the settings of the attempts with these numbers, for NumPy and JAX arrays alike.

        Their `patience` multiplies the one that first attempts have been seen to need.
        """
        zeros = 0 * number
        return Attempt(number, zeros + most_steps, zeros + np.inf, zeros, zeros, zeros + NEAREST)

    def encode(self, domain: Domain, seeds: Rows) -> Any:
        """Returns what `start` needs to know of each seed beyond its values."""
        return ()

    def encode_rows(self, domain: Domain, data: Dataset, rows: Int[np.ndarray, " b"], seeds: Rows) -> Any:
        """Does what `encode` does, for an attack that must know which rows of the data the seeds are."""
        return self.encode(domain, seeds)

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> Any:
        """Returns the memory of new attempts."""
        return ()

    @abc.abstractmethod
    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        """Returns the next inputs. `improved` flags the slots whose input has the best margin so far."""

    def __call__(self, domain: Domain, slots: Slots, limit: Int[Array, ""] | int) -> Update:
        trail, attempt, value = slots.memory, slots.goal, slots.value
        improved = (value > trail.best) | (slots.steps <= attempt.wandering)
        best = jnp.where(improved, value, trail.best)
        pace = jnp.where(slots.steps <= attempt.wandering, 0, trail.pace / 2 + best - trail.best)
        move = self.move(domain, slots._replace(memory=trail.own), improved)
        behind = jnp.where((slots.steps > attempt.wandering) & (best < 0), -best / pace, 0)
        needed = jnp.maximum(trail.needed, behind)
        status = jnp.where((needed > attempt.patience) | (slots.steps >= attempt.steps), SPENT, move.status)
        memory = Trail(jnp.where(slots.fresh, value, trail.first), best, pace, needed, move.memory)
        move = move._replace(memory=memory._replace(bracket=trail.bracket), status=status)
        bisects = trail.bracket and self.halvings
        return end_on_failure(slots, narrow(self, domain, slots, move) if bisects else move)

    def vectors(self, change: Batch, memory: Any) -> Vectors:
        """Returns the failures of slots that ended with this change and memory, in a form that can shrink."""
        return change

    def hold(self, vectors: Vectors, change: Batch, memory: Any) -> tuple[Batch, Any]:
        """Undoes `vectors`: returns the change and the memory, one of which now holds these failures."""
        return vectors, memory

    def render(self, domain: Domain, seeds: Batch, change: Batch, memory: Any) -> Batch:
        """Returns the change to judge. A blind attack moves in its memory, and makes the change from that."""
        return change

    def find_motion(self, domain: Domain, change: Batch, memory: Any) -> Motion:
        """Returns how the change that `render` gives moves an image."""
        return make_still(len(change))

    def resolution(self, domain: Domain, vectors: Vectors) -> Float[Array, " b"] | float:
        """Returns the share of each failure below which two scales need not be told apart."""
        return 0.0

    def without(self, vectors: Vectors, part: Int[Array, " b"]) -> tuple[Vectors, Int[Array, " b"]]:
        """Returns each failure with its `part`-th left out, and the number of parts that it had."""
        ranks = (vectors != 0).cumsum(axis=1, dtype=jnp.int32)
        return jnp.where(ranks == part[:, None] + 1, 0, vectors), ranks[:, -1]

    def record(self, memory: Any) -> dict[str, Array]:
        """Returns the columns from which a replay makes the findings again, if it needs any."""
        return {}

    def write_texts(
        self, rows: Int[np.ndarray, " b"], record: Mapping[str, Any], own: Flags
    ) -> dict[int, Any]:
        """Returns the raw text of each of its `own` failures by place, if it changes raw text."""
        return {}

    def describe(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Returns columns that describe findings in words, if there is more to say than the family's name."""
        return {}

    def follows(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Flags:
        """Tells whether stored findings are what their columns say, and within the bound."""
        return self.holds(domain, seeds, columns["x"])


def remake_changes(attack: Any, domain: Domain, seeds: Rows, vectors: Vectors) -> Float[np.ndarray, "b n"]:
    """Runs an attack's traceable `changes(domain, seeds, vectors)` on any number of rows of data."""
    size, constants = max(_BATCH_VALUES // domain.size, 1), on_device((attack, domain.centre()))
    batches = (
        pad_rows((domain.view(seeds[at : at + size]), vectors[at : at + size].astype(np.float32)), size)
        for at in range(0, max(len(seeds), 1), size)
    )
    changes = [kernel(type(attack).changes)(*constants, *batch) for batch in batches]
    return np.concatenate(changes)[: len(seeds)]


def running(slots: Slots, change: Float[Array, "b values"], memory: Any = ()) -> Update:
    return Update(change, slots.steps + 1, memory, jnp.full_like(slots.steps, RUNNING))
