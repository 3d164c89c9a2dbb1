"""The interface of update rules, which turn a gradient into the next input."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxcov.backends.cpu.tiled import Box
from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.core.pytree import PyTreeNode
from jaxcov.data.dataset import Rows

# What became of a slot. Padding is all zeros, and so idle.
IDLE, RUNNING, FAILED, SPENT, STALLED = range(5)


class Slots(NamedTuple):
    """The state of each slot just after its input was judged."""

    seed: Batch
    change: Batch  # in raw units
    steps: Int[Array, " b"]
    memory: Any
    key: UInt32[Array, "b 2"]
    fresh: Bool[Array, " b"]  # the input was the seed
    fails: Bool[Array, " b"]
    goal: Any
    value: Float[Array, "b ..."]  # of the objective, which may give several
    gradient: Float[Array, "b ..."]  # of each, by the input or by its tokens' embeddings


class Update(NamedTuple):
    """The next state of each slot. If a slot ends, its `change` is the one to report."""

    change: Batch
    steps: Int[Array, " b"]
    memory: Any
    status: Int[Array, " b"]


def end_on_failure(slots: Slots, move: Update) -> Update:
    """Ends the slots whose input fails. Any slot that ends keeps the input that was judged."""
    status = jnp.where(slots.fails, FAILED, move.status).astype(jnp.int32)
    change, steps = select_rows(status == RUNNING, move[:2], (slots.change, slots.steps))
    return Update(change, steps, move.memory, status)


class UpdateRule(PyTreeNode, metaclass=abc.ABCMeta):
    """Turns each slot's gradient into its next input, and decides when its search ends."""

    # It needs the seed's gradient alone, and takes it by the embeddings.
    by_tokens: ClassVar[bool] = False
    blind: ClassVar[bool] = False  # it needs no gradient

    @property
    def patch(self) -> Box | None:
        """The only part of an image that can ever change."""
        return None

    def memory(self, domain: Domain, rows: int) -> Any:
        """Returns the memory of new slots, as NumPy arrays."""
        return ()

    @abc.abstractmethod
    def __call__(self, domain: Domain, slots: Slots, limit: Int[Array, ""] | int) -> Update:
        """Takes one step in every slot. `limit` is the most steps for one seed."""

    def salvage(self, progress: Any) -> Any:
        """Returns slots that may be stopped early, with any failure that they hold as their end."""
        return progress

    @abc.abstractmethod
    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Bool[np.ndarray, " b"]:
        """Tells whether this rule's steps can lead from the seeds to these stored rows."""
