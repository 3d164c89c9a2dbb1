"""What every coverage criterion is: pure functions over a state that the caller holds."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool

from jaxcov.models.trace import Trace

Table = Bool[Array, " bits"]


class Criterion(struct.PyTreeNode, metaclass=abc.ABCMeta):
    """Each input sets some bits, and a suite covers their union. Numeric settings are traced."""

    @abc.abstractmethod
    def bits(self, trace: Trace) -> Bool[Array, "b bits"]:
        """Asks the trace for what this criterion needs, and for nothing else."""

    def init(self, neurons: int) -> Table:
        return jax.device_put(np.zeros(neurons, bool))

    def update(
        self, table: Table, trace: Trace, counts: Bool[Array, " b"]
    ) -> tuple[Table, Bool[Array, " b"]]:
        """The table with the rows that count added, and which rows were the first to set a bit."""
        new = self.bits(trace) & ~table[None] & counts[:, None]
        first = new & (jnp.arange(len(new))[:, None] == new.argmax(axis=0)[None])
        return table | new.any(axis=0), first.any(axis=1)

    def merge(self, table: Table, other: Table) -> Table:
        return table | other

    def value(self, table: Table) -> tuple[int, int]:
        """Bits covered, and bits in all."""
        return int(np.count_nonzero(np.asarray(table))), table.size
