"""What an attempt ascends to make two models differ. A model without gradients adds nothing to the slope."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float

from jaxcov.core.domain import Batch
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.graph.trace import Trace
from jaxcov.search.auto.margin import Attempt, Margin, with_slope
from jaxcov.search.comparing.bisection import Bracket
from jaxcov.tasks.arrays import ArrayTask


class CrossingMargin(Margin):
    """Leads the models across the boundary of the seed's answer, for answers that are the same or not.

    It is that of the nearer model: below 0 until one has crossed, and above 0 once both have. An attack that
    cannot scale its change climbs it `folded` at 0, and so is drawn back to the boundary from either side.
    """

    sloped: tuple[int, ...] = struct.field(pytree_node=False)  # the models that have gradients
    folded: bool = struct.field(pytree_node=False)

    def bracket(self, rows: int) -> Bracket:
        floats = np.zeros(rows, np.float32)
        return Bracket(floats, floats, floats, floats, floats, np.zeros(rows, np.int32))

    def _measure(self, trace: Trace, expected: Any, attempt: Attempt) -> tuple[Float[Array, " b"], ...]:
        """Returns what `aim` does, and then a margin that is above 0 if the answer has changed in any way."""
        aimed, ascended = self.aim(trace, expected, attempt)
        if not self.task.sequential:
            return aimed, ascended, self.task.margins(trace, expected, self.max_gap).max(axis=1)
        # A loss does not tell where the boundary lies, so it gives only the size.
        changed = (self.task.answers(trace) != expected.tokens).any(axis=1)
        signed = jnp.where(changed, 1 + aimed, -1 / (1 + aimed))
        return signed, ascended, signed

    def __call__(self, traces: Sequence[Trace], expected: Any, goal: Any) -> Float[Array, " b"]:
        attempt = goal[0]
        measures = [self._measure(trace, expected, attempt) for trace in traces]
        aimed, ascended, passed = (
            jnp.stack(each).astype(jnp.float32) for each in zip(*measures, strict=True)
        )
        crossed = passed > 0
        # If only one has crossed and yet they do not differ, one lies on its boundary and the other decides.
        value = jnp.where(crossed.any(axis=0), passed.mean(axis=0), aimed.max(axis=0))
        value = jnp.where(crossed.all(axis=0), passed.min(axis=0), value)
        slope = ascended[self.sloped[0] if self.sloped else 0]
        if len(self.sloped) > 1:  # the nearer, and then each in turn, since their logits need not be alike
            turn = attempt.number % 3
            slope = jnp.select([turn == 1, turn == 2], list(ascended), jax.nn.logsumexp(ascended, axis=0))
        side = jnp.where(self.folded & (value > 0), -1, 1)
        return with_slope(side * value, self.wander(traces[0], goal, side * slope))


class GapMargin(Margin):
    """The task's margin of the second model's answer against the first's, which may lie --max_gap apart."""

    def _hold_to_first(self, traces: Sequence[Trace], expected: Any) -> tuple[Trace, Any]:
        """Returns the second trace with the slope of its difference from the first, and what is expected."""
        first, second = traces
        logits, output = (
            own + (lax.stop_gradient(other) - other) for own, other in zip(second[:2], first[:2], strict=True)
        )
        if isinstance(self.task, ArrayTask):
            expected = self.task.expect(first, expected, False)
        else:
            expected = self.task.answers(first)
        return second._replace(logits=logits, output=output), expected

    def pinned(self, traces: Sequence[Trace], expected: Any, goal: Attempt, x: Batch) -> Attempt:
        trace, expected = self._hold_to_first(traces, expected)
        return super().pinned([trace], expected, goal, x)

    def __call__(self, traces: Sequence[Trace], expected: Any, goal: Any) -> Float[Array, " b"]:
        margin, ascended = self.aim(*self._hold_to_first(traces, expected), goal[0])
        return with_slope(margin, self.wander(traces[0], goal, ascended))


class PerplexityMargin(Margin):
    """The logarithm of the ratio of two language models' perplexities, less that which --max_gap allows."""

    def __call__(self, traces: Sequence[Trace], expected: Any, goal: Any) -> Float[Array, " b"]:
        first, second = (self.task.attack_loss(trace, expected) for trace in traces)
        count = jnp.maximum((expected.tokens != NO_TOKEN).sum(axis=1), 1)
        margin = (jnp.abs(first - second) / count - jnp.log1p(self.max_gap)).astype(jnp.float32)
        return with_slope(margin, self.wander(traces[0], goal, margin))
