"""The settings of one attempt on a seed, and the margin that it ascends."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.domain import Batch
from jaxcov.graph.trace import Trace
from jaxcov.search.gradient.objectives import Objective
from jaxcov.tasks.base import Task, pick
from jaxcov.tasks.sequences import Sequences

NEAREST = -1


class Attempt(NamedTuple):
    number: Int[Any, " b"]  # of the earlier ones on this seed
    steps: Int[Any, " b"]
    patience: Float[Any, " b"]  # it gives up once the margin left is this many times its latest gains
    wandering: Int[Any, " b"]  # steps that lead away from the seed before the ascent begins
    neuron: Int[Any, " b"]  # the one that those steps wake
    rival: Int[Any, " b"]  # `NEAREST`, or a rank among the seed's gaps, which its own pass turns into a place


@jax.custom_jvp
def with_slope(value: Float[Array, " b"], of: Float[Array, " b"]) -> Float[Array, " b"]:
    """Returns `value` with the gradient of `of`, whose own value then need not be computed."""
    return value


with_slope.defjvp(lambda values, slopes: (values[0], slopes[1]))


class Margin(Objective):
    """The task's margin against one rival, or against the nearest. It is below 0 until an input fails.

    While an attempt wanders, the gradient is its neuron's.
    """

    max_gap: Any  # one number, or one for each output
    task: Task = struct.field(pytree_node=False)
    guided: bool = struct.field(pytree_node=False)

    @property
    def by_neuron(self) -> bool:  # type: ignore[override]
        return self.guided

    def memory(self, rows: int) -> Attempt:
        zeros = np.zeros(rows, np.int32)
        return Attempt(zeros, zeros, zeros.astype(np.float32), zeros, zeros, zeros)

    def pinned(self, traces: Sequence[Trace], expected: Any, goal: Attempt, x: Batch) -> Attempt:
        if isinstance(self.task, Sequences):  # whose only margin is costly
            return goal
        order = jnp.argsort(-lax.stop_gradient(self.task.margins(traces[0], expected, self.max_gap)), axis=1)
        place = jnp.take_along_axis(order, goal.rival[:, None], axis=1, mode="clip")[:, 0]
        return goal._replace(rival=jnp.where(goal.rival == NEAREST, NEAREST, place).astype(jnp.int32))

    def at(self, goal: Attempt, steps: Int[Array, " b"]) -> tuple[Attempt, Bool[Array, " b"]]:
        return goal, steps < goal.wandering

    def bracket(self, rows: int) -> Any:
        """Returns NumPy arrays with the shapes of a `Bracket`, if attempts bisect where it is above 0."""
        return ()

    def aim(self, trace: Trace, expected: Any, attempt: Attempt) -> tuple[Float[Array, " b"], Array]:
        """Returns the margin against the attempt's rival, and the value whose gradient it follows."""
        margins = self.task.margins(trace, expected, self.max_gap).astype(jnp.float32)
        nearest = (attempt.rival == NEAREST) | (margins.shape[1] == 1)
        margin = pick(margins, jnp.where(nearest, margins.argmax(axis=1), attempt.rival))
        # Weighing all near classes finds the one that is easiest to reach, which need not be the first.
        return margin, jnp.where(nearest & self.task.discrete, jax.nn.logsumexp(margins, axis=1), margin)

    def wander(self, trace: Trace, goal: Any, ascended: Float[Array, " b"]) -> Float[Array, " b"]:
        """Returns the attempt's neuron while it wanders, and then `ascended`."""
        attempt, wandering = goal
        lead = pick(trace.neurons(), attempt.neuron) if self.guided else jnp.zeros_like(ascended)
        return jnp.where(wandering, lead, ascended)

    def __call__(self, traces: Sequence[Trace], expected: Any, goal: Any) -> Float[Array, " b"]:
        margin, ascended = self.aim(traces[0], expected, goal[0])
        return with_slope(margin, self.wander(traces[0], goal, ascended))
