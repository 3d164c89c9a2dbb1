"""Oracles decide whether the models' answers to one input show a fault."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.core.motion import Motion
from jaxcov.core.pytree import PyTreeNode
from jaxcov.core.task import find_task
from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import class_labels, label_sets
from jaxcov.graph.trace import Trace

# A verdict must hold by this share of the outputs' magnitude, about a hundred times the rounding by which
# two frameworks or two batch sizes differ. Closer calls are not findings.
TIE = 1e-4

Expected = Any  # a pytree of rows
Margin = Float[Array, " b"]


def finite(traces: Sequence[Trace]) -> Bool[Array, " b"]:
    return jnp.isfinite(jnp.concatenate([part for t in traces for part in (t.logits, t.output)], axis=1)).all(
        axis=1
    )


def _slack(values: Float[Array, "b models k"], margin: Margin) -> Float[Array, "b models 1"]:
    return margin[:, None, None] * jnp.maximum(jnp.abs(values).max(axis=2, keepdims=True), 1)


def _lone_model(agree: Bool[np.ndarray, "b models models"]) -> Int[np.ndarray, " b"]:
    allies, models = agree.sum(axis=2), agree.shape[1]
    return np.where((allies.max(axis=1) == models - 1) & (models > 2), allies.argmin(axis=1), -1)


class Oracle(PyTreeNode, metaclass=abc.ABCMeta):
    """Decides which inputs are failures. A subclass must define `disagree`, which is compiled.

    It is given each model's trace, with `output`, `logits` and `neurons()`, and what `own` gave for the
    seeds: by default their outputs. A verdict must hold by `margin` times the outputs' size, so that rounding
    cannot turn it.

    >>> import jax.numpy as jnp, jaxcov
    >>> class Unsure(jaxcov.Oracle):
    ...     least: float = 0.4
    ...     def disagree(self, traces, margin, expected):
    ...         return traces[0].output.max(axis=1) < self.least - margin
    >>> Unsure(0.3).least
    0.3
    """

    kind: ClassVar[str] = "disagreement"  # of its findings

    def answers(self, traces: Sequence[Trace], expected: Any = None) -> Shaped[Array, "b models ..."]:
        """Returns what each model says."""
        return jnp.stack([trace.output for trace in traces], axis=1)

    def given(self, data: Dataset, outputs: int) -> Expected:
        """Returns what the labels say of each seed's answer, in the shape and type of `own`."""
        return np.broadcast_to(np.float32(0), (len(data), outputs))

    def own(self, traces: Sequence[Trace]) -> Expected:
        """Returns the models' shared answer, for inputs on which they agree."""
        return traces[0].output

    def target(self, expected: Expected) -> Expected:
        """Returns the part of an expectation that is the task's answer, from which a search leads away."""
        return expected

    def expectation(self, traces: Sequence[Trace], given: Expected) -> Expected:
        """Returns the answer that is expected of each seed's mutants."""
        return self.own(traces)

    @property
    def moves(self) -> bool:
        """Whether its expectation lies in the image, as a mask does, and so must `move` with it."""
        return False

    def move(self, expected: Expected, motion: Motion) -> Expected:
        """Returns what is expected of the seeds once they have been rotated, shifted, scaled or sheared."""
        return expected

    def columns(self, expected: Expected) -> dict[str, np.ndarray]:
        """Returns an expectation as the columns that findings store. `stored` reads them back."""
        return {"expected": expected}

    def stored(self, columns: Mapping[str, np.ndarray]) -> Expected:
        return columns["expected"]

    @abc.abstractmethod
    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        """Tells which inputs fail."""

    def odd_model(self, answers: Shaped[np.ndarray, "b models ..."]) -> Int[np.ndarray, " b"]:
        """Returns the one model that stands against all the others, or -1."""
        return np.full(len(answers), -1)

    def fails(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        return self.disagree(traces, margin, expected) | ~finite(traces)


class ClassOracle(Oracle):
    """An input fails if the models do not all predict the same class."""

    def answers(self, traces: Sequence[Trace], expected: Any = None) -> Int[Array, "b models"]:
        return jnp.stack([trace.logits for trace in traces], axis=1).argmax(axis=2).astype(jnp.int32)

    def own(self, traces: Sequence[Trace]) -> Int[Array, " b"]:
        return self.answers(traces)[:, 0]

    def given(self, data: Dataset, outputs: int) -> Int[np.ndarray, " rows"]:
        return np.full(len(data), -1, np.int32) if data.y is None else class_labels(data)

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        logits, answers = jnp.stack([trace.logits for trace in traces], axis=1), self.answers(traces)
        rivals = logits > logits.max(axis=2, keepdims=True) - _slack(logits, margin)
        return self.differs(answers, expected) & (rivals.sum(axis=2) <= 1).all(axis=1)

    def differs(self, answers: Int[Array, "b models"], expected: Any) -> Bool[Array, " b"]:
        return (answers != answers[:, :1]).any(axis=1)

    def odd_model(self, answers: Int[np.ndarray, "b models"]) -> Int[np.ndarray, " b"]:
        return _lone_model(answers[:, :, None] == answers[:, None])


class ChangedLabel(ClassOracle):
    """An input fails if a model's class is not the seed's label.

    Without labels, the class that the first model gave the seed takes its place.
    """

    kind = "changed"

    def expectation(self, traces: Sequence[Trace], given: Expected) -> Expected:
        return jnp.where(given >= 0, given, self.own(traces))

    def differs(self, answers: Int[Array, "b models"], expected: Any) -> Bool[Array, " b"]:
        return (answers != expected[:, None]).any(axis=1)


class AnyClass(ClassOracle):
    """Only an output that is not finite fails."""

    def differs(self, answers: Int[Array, "b models"], expected: Any) -> Bool[Array, " b"]:
        return jnp.zeros(len(answers), bool)


class LabelSetOracle(Oracle):
    """An input fails if the models do not all give the same labels."""

    def answers(self, traces: Sequence[Trace], expected: Any = None) -> Int[Array, "b models labels"]:
        return (jnp.stack([trace.logits for trace in traces], axis=1) > 0).astype(jnp.int32)

    def own(self, traces: Sequence[Trace]) -> Int[Array, "b labels"]:
        return self.answers(traces)[:, 0]

    def given(self, data: Dataset, outputs: int) -> Int[np.ndarray, "rows labels"]:
        return np.broadcast_to(np.int32(-1), (len(data), outputs)) if data.y is None else label_sets(data)

    def _sides(self, traces: Sequence[Trace], margin: Margin) -> tuple[Bool[Array, "b models labels"], ...]:
        """Marks the labels that are clearly given, and those that are clearly not."""
        logits = jnp.stack([trace.logits for trace in traces], axis=1)
        return logits > _slack(logits, margin), logits <= -_slack(logits, margin)

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        given, withheld = self._sides(traces, margin)
        return (given.any(axis=1) & withheld.any(axis=1)).any(axis=1)

    def odd_model(self, answers: Int[np.ndarray, "b models labels"]) -> Int[np.ndarray, " b"]:
        return _lone_model((answers[:, :, None] == answers[:, None]).all(axis=3))


class ChangedLabelSet(LabelSetOracle):
    """An input fails if a model's labels are not the seed's.

    Without labels, those that the first model gave the seed take their place.
    """

    kind = "changed"

    def expectation(self, traces: Sequence[Trace], given: Expected) -> Expected:
        return jnp.where(given >= 0, given, self.own(traces))

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        given, withheld = self._sides(traces, margin)
        return jnp.where(expected[:, None] > 0, withheld, given).any(axis=(1, 2))


class AnyLabelSet(LabelSetOracle):
    """Only an output that is not finite fails."""

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        return jnp.zeros(len(margin), bool)


class RegressionOracle(Oracle):
    """An input fails if two models lie more than `max_gap` apart on some output.

    With `sign_change`, they must also lie on different sides of 0.
    """

    max_gap: Any  # one number, or one for each output
    sign_change: bool

    def answers(self, traces: Sequence[Trace], expected: Any = None) -> Float[Array, "b models ..."]:
        outputs = jnp.stack([trace.output for trace in traces], axis=1)
        return outputs[..., 0] if outputs.shape[2] == 1 else outputs

    def own(self, traces: Sequence[Trace]) -> Float[Array, "b ..."]:
        return self.answers(traces).mean(axis=1)

    def given(self, data: Dataset, outputs: int) -> Float[np.ndarray, "rows ..."]:
        return np.broadcast_to(np.float32(0), (len(data), outputs) if outputs > 1 else len(data))

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        outputs = jnp.stack([trace.output for trace in traces], axis=1)
        slack = _slack(outputs, margin)
        low, high = (outputs + slack).min(axis=1), (outputs - slack).max(axis=1)
        straddle = (low <= 0) & (high >= 0)
        return ((high - low > self.max_gap) & (straddle | jnp.logical_not(self.sign_change))).any(axis=1)

    def odd_model(self, answers: Float[np.ndarray, "b models ..."]) -> Int[np.ndarray, " b"]:
        with np.errstate(invalid="ignore"):
            away = np.abs(answers - np.median(answers, axis=1, keepdims=True))
        furthest = away.max(axis=tuple(range(2, away.ndim))).argmax(axis=1)
        return furthest if answers.shape[1] > 2 else np.full(len(answers), -1)


class ChangedOutput(RegressionOracle):
    """An input fails if an output lies more than `max_gap` from that for the seed."""

    kind = "changed"

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        outputs = jnp.stack([trace.output for trace in traces], axis=1)
        gaps = jnp.abs(outputs - expected.reshape(len(outputs), 1, -1)) - _slack(outputs, margin)
        return (gaps > self.max_gap).any(axis=(1, 2))


def _choose(task: str, for_class: type[Oracle], for_labels: type[Oracle]) -> Oracle | None:
    """Returns the oracle of a task whose answer is one class or a set of labels."""
    traits = find_task(task)
    return (for_class() if traits.single_class else for_labels()) if traits.discrete else None


def disagreement(task: str, max_gap: Any = 0.0, sign_change: bool = False) -> Oracle:
    """Returns the oracle that compares several models with each other."""
    return _choose(task, ClassOracle, LabelSetOracle) or RegressionOracle(np.array(max_gap), sign_change)


def change(task: str, max_gap: Any = 0.0) -> Oracle:
    """Returns the oracle that compares a changed input's answer with its seed's."""
    return _choose(task, ChangedLabel, ChangedLabelSet) or ChangedOutput(np.array(max_gap), False)


def not_finite(task: str) -> Oracle:
    """Returns the oracle for which only a NaN or an infinity is a failure."""
    return _choose(task, AnyClass, AnyLabelSet) or RegressionOracle(np.array(np.inf), False)
