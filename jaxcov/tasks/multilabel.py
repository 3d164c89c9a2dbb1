"""Any number of labels for one input. Each output says by its sign whether its label applies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcov.core.task_names import MULTILABEL
from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import label_sets
from jaxcov.graph.trace import Trace
from jaxcov.tasks.base import DiscreteTask, finite_log


@dataclass(frozen=True)
class MultiLabel(DiscreteTask):
    """An answer is a row of zeros and ones. It is right if all of them are."""

    name = MULTILABEL

    def chance(self, outputs: int) -> float:
        return 0.5**outputs

    def differs(self, got: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return (got != expected).any(axis=-1)

    def scores(self, values: Float[Array, "b labels"]) -> Float[Array, "b labels"]:
        return finite_log(values) - finite_log(1 - values) if self.probabilities else values

    def targets(self, data: Dataset, outputs: int | None) -> Int[np.ndarray, "rows labels"]:
        return label_sets(data, outputs)

    def answers(self, trace: Trace) -> Int[Array, "b labels"]:
        return (trace.logits > 0).astype(jnp.int32)

    def training_loss(self, trace: Trace, targets: Int[Array, "b labels"]) -> Float[Array, ""]:
        """Returns the binary cross-entropy."""
        return jax.nn.softplus(self.margins(trace, targets, 0)).mean()

    def rivals(self, outputs: int) -> int:
        return outputs

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b labels"]:
        return jnp.where(expected > 0, -trace.logits, trace.logits)

    def support(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        return -self.attack_loss(trace, expected)

    def describe(self, answer: np.ndarray, names: Sequence[str]) -> str:
        labels = np.flatnonzero(answer).tolist()
        return (
            " + ".join(names[label] if label < len(names) else str(label) for label in labels) or "no label"
        )
