"""One class among several. A single output tells two classes apart by its sign."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcov.core.task_names import CLASSES, REGRESSION_LOSS
from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import class_labels, every_label
from jaxcov.graph.trace import Trace
from jaxcov.tasks.base import DiscreteTask, finite_log, pick


@dataclass(frozen=True)
class Classes(DiscreteTask):
    name = CLASSES
    single_class = True
    foreign_loss = REGRESSION_LOSS

    def width(self, outputs: int) -> int:
        return max(outputs, 2)

    def count_outputs(self, data: Dataset) -> int:
        labels, columns = class_labels(data), every_label(data).shape[1]
        return max(len(data.classes or ()) or (columns if columns > 1 else int(labels.max()) + 1), 2)

    def chance(self, outputs: int) -> float:
        return 1 / self.width(outputs)

    def scores(self, values: Float[Array, "b n"]) -> Float[Array, "b classes"]:
        if self.probabilities:
            return finite_log(
                jnp.concatenate([1 - values, values], axis=1) if values.shape[1] == 1 else values
            )
        return jnp.concatenate([-values, values], axis=1) / 2 if values.shape[1] == 1 else values

    def targets(self, data: Dataset, outputs: int | None) -> Int[np.ndarray, " rows"]:
        return class_labels(data, outputs and self.width(outputs))

    def answers(self, trace: Trace) -> Int[Array, " b"]:
        return trace.logits.argmax(axis=1).astype(jnp.int32)

    def training_loss(self, trace: Trace, targets: Int[Array, " b"]) -> Float[Array, ""]:
        return (jax.nn.logsumexp(trace.logits, axis=1) - pick(trace.logits, targets)).mean()

    def rivals(self, outputs: int) -> int:
        return max(outputs, 2) - 1

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b classes"]:
        """Returns z_j − z_y for each class j, and −∞ for y itself."""
        own = jnp.arange(trace.logits.shape[1])[None] == expected[:, None]
        return jnp.where(own, -jnp.inf, trace.logits - pick(trace.logits, expected)[:, None])

    def support(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        return pick(trace.logits, expected)

    def describe(self, answer: np.ndarray, names: Sequence[str]) -> str:
        return names[int(answer)] if 0 <= answer < len(names) else str(answer)
