"""The oracles of every task whose answer is a whole array. The task says what is too far."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Shaped

from jaxcov.data.dataset import Dataset
from jaxcov.graph.trace import Trace
from jaxcov.search.oracles import Margin, Oracle
from jaxcov.tasks.arrays import ArrayTask, ExpectedAnswer


class ChangedArray(Oracle):
    """An input fails if a model's answer lies too far from the seed's label, or else the seed's answer."""

    kind = "changed"

    task: ArrayTask = struct.field(pytree_node=False)
    labelled: bool = struct.field(pytree_node=False)
    max_gap: Any
    calibration: Any  # the task's, which is kept out of the rows that slots and findings hold

    def answers(self, traces: Sequence[Trace], expected: Any = None) -> Shaped[Array, "b models ..."]:
        return jnp.stack([self.task.answers(trace) for trace in traces], axis=1)

    def given(self, data: Dataset, outputs: int) -> ExpectedAnswer:
        return self.task.given(data, self.labelled)

    def own(self, traces: Sequence[Trace]) -> ExpectedAnswer:
        answers = self.task.answers(traces[0])
        return ExpectedAnswer(answers, jnp.zeros(len(answers), jnp.float32))

    def target(self, expected: ExpectedAnswer | None) -> ExpectedAnswer | None:
        return None if expected is None else expected._replace(calibration=self.calibration)

    def _expect(self, seed: Trace, given: Any) -> Any:
        return self.task.expect(seed, given._replace(calibration=self.calibration), self.labelled)

    def expectation(self, traces: Sequence[Trace], given: ExpectedAnswer) -> ExpectedAnswer:
        return self._expect(traces[0], given)._replace(calibration=None)

    @property
    def moves(self) -> bool:
        return self.task.moves

    def move(self, expected: ExpectedAnswer, motion: Any) -> ExpectedAnswer:
        return self.task.move(expected, motion)

    def columns(self, expected: ExpectedAnswer) -> dict[str, np.ndarray]:
        return {"expected": expected.answer, "baseline": expected.baseline}

    def stored(self, columns: Mapping[str, np.ndarray]) -> ExpectedAnswer:
        return ExpectedAnswer(columns["expected"], columns["baseline"])

    def _any_fails(self, traces: Sequence[Trace], margin: Margin, expected: Any) -> Bool[Array, " b"]:
        return jnp.stack([self.task.fails(each, expected, self.max_gap, margin) for each in traces]).any(0)

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        return self._any_fails(traces, margin, self.target(expected))


class DifferentArrays(ChangedArray):
    """An input fails if another model's answer to it lies too far from the first model's."""

    kind = "disagreement"

    @property
    def moves(self) -> bool:
        return False

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        return self._any_fails(traces[1:], margin, self._expect(traces[0], expected))


class AnyArray(ChangedArray):
    """Only an output that is not finite fails."""

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        return jnp.zeros(len(margin), bool)
