"""Outputs that are quantities."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcov.core.task_names import CATEGORICAL_LOSS, REGRESSION
from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import target_values
from jaxcov.graph.trace import Trace
from jaxcov.tasks.base import Task


def _residuals(trace: Trace, expected: Any) -> Float[Array, "b outputs"]:
    return trace.output - lax.stop_gradient(expected).reshape(len(expected), -1)


@dataclass(frozen=True)
class Regression(Task):
    name = REGRESSION
    continuous = True
    foreign_loss = CATEGORICAL_LOSS
    gap = "a gap between outputs"

    def targets(self, data: Dataset, outputs: int | None) -> Float[np.ndarray, "rows outputs"]:
        return target_values(data, outputs)

    def answers(self, trace: Trace) -> Float[Array, "b outputs"]:
        return trace.output

    def training_loss(self, trace: Trace, targets: Float[Array, "b outputs"]) -> Float[Array, ""]:
        return jnp.square(trace.output - targets).mean()

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        residuals = _residuals(trace, expected)
        return jnp.where(residuals < 0, -residuals, residuals).sum(
            axis=1
        )  # unlike abs, it has a slope at the seed

    def rivals(self, outputs: int) -> int:
        return 2 * outputs

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b rivals"]:
        """Returns ±(output − expected) − `max_gap`, which is one number or one for each output."""
        residuals = _residuals(trace, expected)
        return (jnp.stack([residuals, -residuals], axis=2) - jnp.reshape(max_gap, (1, -1, 1))).reshape(
            len(residuals), -1
        )
