"""The protocol of every engine: a pure state machine, which either loop of `backends` can drive."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxcov.core.pytree import PyTreeNode


class EngineState(NamedTuple):
    """All that an engine holds. Its shapes are fixed, and it is what a checkpoint stores."""

    shared: Any  # queues, coverage, the corpus, the findings buffer and counters
    shards: Any  # the batches under way, stacked along a first axis
    turn: Int[ArrayLike, ""] = np.int32(
        0
    )  # the next shard to exchange, if the host loop paused within a step

    @classmethod
    def create(cls, shared: Any, idle_shard: Any, shards: int) -> "EngineState":
        """Returns the state in which each of so many shards is idle."""
        return cls(shared, jax.tree.map(lambda leaf: np.stack([np.asarray(leaf)] * shards), idle_shard))


def cast_like(new: Any, old: Any) -> Any:
    """Returns `new` with the types of `old`, so that one kernel serves every step."""
    return jax.tree.map(lambda leaf, like: lax.convert_element_type(leaf, like.dtype), new, old)


class Engine(PyTreeNode, metaclass=abc.ABCMeta):
    """A job as pure functions. The engine itself is the pytree of their parameters, weights included.

    One step has two phases. First every shard runs its batch through the models. A shard reads nothing but
    itself, so threads or devices do that side by side. Then each shard in turn exchanges its results for
    new work. So a result depends on the number of shards, and never on where they ran.
    """

    @property
    def period(self) -> int:
        """The most calls of `advance` between two exchanges."""
        return 1

    @abc.abstractmethod
    def is_busy(self, shard: Any) -> Bool[Array, ""]:
        """Tells whether the shard needs a further `advance` before its next exchange."""

    def prepare(self, shard: Any) -> Any:
        """Returns scratch values that the calls of `advance` between two exchanges share."""
        return ()

    @abc.abstractmethod
    def advance(self, shard: Any, scratch: Any) -> tuple[Any, Any]:
        """Runs the models once on the shard's batch, and returns the new shard and scratch values."""

    @abc.abstractmethod
    def exchange(self, shared: Any, shard: Any) -> tuple[Any, Any]:
        """Absorbs the shard's results and gives it new work. Returns the new shared state and shard.

        The shard is still busy only when a search that must stop calls `Loop.flush`.
        """

    @abc.abstractmethod
    def can_continue(self, shared: Any) -> Bool[Array, ""]:
        """Tells whether a whole further step fits, before the host must feed, drain or enlarge the state."""

    def evaluate(self, shard: Any) -> Any:
        """Advances the shard for as long as it is busy."""

        def run(shard: Any) -> Any:
            return lax.while_loop(
                lambda carry: self.is_busy(carry[0]),
                lambda carry: cast_like(self.advance(*carry), carry),
                (shard, self.prepare(shard)),
            )[0]

        return lax.cond(self.is_busy(shard), run, lambda shard: shard, shard)

    def evaluate_all(self, shards: Any, axis_name: str | None = None) -> Any:
        """Evaluates every shard. Under `shard_map`, each device of the named axis takes its share of them."""
        if axis_name is None:
            return lax.map(self.evaluate, shards)
        count = len(jax.tree.leaves(shards)[0])
        each = -(-count // lax.axis_size(axis_name))
        own = jnp.minimum(lax.axis_index(axis_name) * each + jnp.arange(each), count - 1)
        evaluated = lax.map(self.evaluate, jax.tree.map(lambda leaf: leaf[own], shards))
        return jax.tree.map(lambda leaf: lax.all_gather(leaf, axis_name, tiled=True)[:count], evaluated)

    def exchange_all(self, state: EngineState) -> EngineState:
        """Exchanges with each shard in turn."""
        shared, shards = lax.scan(lambda *both: cast_like(self.exchange(*both), both), *state[:2])
        return EngineState(shared, shards, state.turn)

    def step(self, state: EngineState) -> EngineState:
        """Returns the state after one whole step. It may be taken while `can_continue(state.shared)`."""
        return self.exchange_all(state._replace(shards=self.evaluate_all(state.shards)))
