"""What one attempt on a seed is told, and the margin that it ascends."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.data.domain import Batch
from jaxcov.models.decoding import Decoder
from jaxcov.models.trace import Trace
from jaxcov.search.attacks import loss
from jaxcov.search.objectives import Objective, pick

NEAREST = -1


class Attempt(NamedTuple):
    number: Int[Any, " b"]  # of the earlier ones on this seed
    steps: Int[Any, " b"]
    patience: Float[Any, " b"]  # it gives up once the margin left is this many times its latest gains
    wandering: Int[Any, " b"]  # steps that lead away from the seed before the ascent begins
    neuron: Int[Any, " b"]  # the one that those steps wake
    rival: Int[Any, " b"]  # `NEAREST`, or a rank among the seed's gaps, which its own pass turns into a place


@jax.custom_jvp
def _with_slope(value: Float[Array, " b"], of: Float[Array, " b"]) -> Float[Array, " b"]:
    """`value`, with the gradient of another, which then need not be computed itself."""
    return value


_with_slope.defjvp(lambda values, slopes: (values[0], slopes[1]))


class Margin(Objective):
    """Below 0 until an input fails: z_j − z_y for a rival class j, or ±(output − the seed's) − `max_gap`.

    For a sequence it is the loss, which does not tell how far a failure is. While an attempt wanders, the
    gradient is its neuron's.
    """

    max_gap: float
    decoder: Decoder | None = struct.field(pytree_node=False)
    guided: bool = struct.field(pytree_node=False)

    @property
    def by_neuron(self) -> bool:  # type: ignore[override]
        return self.guided

    def memory(self, rows: int) -> Attempt:
        zeros = np.zeros(rows, np.int32)
        return Attempt(zeros, zeros, zeros.astype(np.float32), zeros, zeros, zeros)

    def _gaps(self, trace: Trace, expected: Any) -> Float[Array, "b rivals"]:
        if jnp.issubdtype(expected.dtype, jnp.integer):
            own = jnp.arange(trace.logits.shape[1])[None] == expected[:, None]
            return jnp.where(own, -jnp.inf, trace.logits - pick(trace.logits, expected)[:, None])
        moved = trace.output - lax.stop_gradient(expected).reshape(len(expected), -1)
        return jnp.stack([moved, -moved], axis=2).reshape(len(moved), -1) - self.max_gap

    def pinned(self, traces: Sequence[Trace], expected: Any, goal: Attempt, x: Batch) -> Attempt:
        if self.decoder:
            return goal
        order = jnp.argsort(-lax.stop_gradient(self._gaps(traces[0], expected)), axis=1)
        place = jnp.take_along_axis(order, goal.rival[:, None], axis=1, mode="clip")[:, 0]
        return goal._replace(rival=jnp.where(goal.rival == NEAREST, NEAREST, place).astype(jnp.int32))

    def at(self, goal: Attempt, steps: Int[Array, " b"]) -> tuple[Attempt, Bool[Array, " b"]]:
        return goal, steps < goal.wandering

    def __call__(self, traces: Sequence[Trace], expected: Any, goal: Any) -> Float[Array, " b"]:
        (trace,), (attempt, wandering) = traces, goal
        if self.decoder:
            margin = ascended = loss(trace, expected, self.decoder).astype(jnp.float32)
        else:
            gaps, nearest = self._gaps(trace, expected), attempt.rival == NEAREST
            margin = pick(gaps, jnp.where(nearest, gaps.argmax(axis=1), attempt.rival))
            # Weighing all near classes finds the one that is easiest to reach, which need not be the first.
            soft = nearest & jnp.issubdtype(expected.dtype, jnp.integer)
            ascended = jnp.where(soft, jax.nn.logsumexp(gaps, axis=1), margin)
        lead = pick(trace.neurons(), attempt.neuron) if self.guided else jnp.zeros_like(margin)
        return _with_slope(margin, jnp.where(wandering, lead, ascended))
