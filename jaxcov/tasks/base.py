"""The interface through which searches, training and reports read a model's output."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxcov.core.task import TaskTraits
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.graph.trace import Trace

_TINY = float(np.finfo(np.float32).tiny)


def pick(values: Float[Array, "b n"], index: Int[Any, " b"]) -> Float[Array, " b"]:
    """Returns each row's value at its index."""
    # The gradient of a mask is a vectorised select; that of an index would be a scatter.
    return jnp.where(jnp.arange(values.shape[1])[None] == jnp.asarray(index)[:, None], values, 0).sum(axis=1)


def finite_log(p: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns the logarithm of probabilities, which stays finite at 0 and lets a NaN through."""
    return jnp.log(jnp.where(p < _TINY, _TINY, p))


@dataclass(frozen=True)
class Task(TaskTraits, abc.ABC):
    """A task says what a model's output means. Its methods that take a trace are compiled.

    `expected` is the answer that each row should get. A new task is best derived from `Classes`, `MultiLabel`
    or `Regression` in `jaxcov.parts`, and then needs only `margins`, which decide what fails.

    >>> import jax.numpy as jnp
    >>> from jaxcov.parts import Regression
    >>> class Relative(Regression):
    ...     def margins(self, trace, expected, max_gap):
    ...         return jnp.abs(trace.output / expected.reshape(len(expected), -1) - 1) - 0.1
    >>> Relative().continuous
    True
    """

    def bound(self, decoder: Any, probabilities: bool) -> "Task":
        """Returns the task for one model, which has that decoder or whose head gives probabilities."""
        return self

    def sized(self, shape: tuple[int, ...]) -> "Task":
        """Returns the task for a model whose output has that shape, or refuses the shape."""
        return self

    def width(self, outputs: int) -> int:
        """Returns the number of scores that a trace presents for a graph with so many outputs."""
        return outputs

    def count_outputs(self, data: Dataset) -> int:
        """Returns the number of outputs that a new model needs for these labels."""
        return self.targets(data, None).shape[1]

    def chance(self, outputs: int) -> float:
        """Returns the share of rows that guessing gets right."""
        return 0.0

    def differs(self, got: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Tells whether stored integer answers differ from the expected ones, over the last axis."""
        return (got[..., :1] != expected[..., :1]).any(axis=-1)

    def scores(self, values: Float[Array, "b n"]) -> Float[Array, "b scores"]:
        """Returns the logits that a trace presents, from the values before the graph's head."""
        return values

    @abc.abstractmethod
    def targets(self, data: Dataset, outputs: int | None) -> Rows:
        """Returns the labels in the form of `answers`, or raises an error if they do not suit the model."""

    @abc.abstractmethod
    def answers(self, trace: Trace) -> Shaped[Array, "b ..."]:
        """Returns the model's prediction for each row."""

    @abc.abstractmethod
    def training_loss(self, trace: Trace, targets: Shaped[Array, "b ..."]) -> Float[Array, ""]:
        """Returns the mean loss of a batch."""

    @abc.abstractmethod
    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        """Returns a value that rises as the answer leaves the expected one."""

    def rivals(self, outputs: int) -> int:
        """Returns the number of ways in which an answer can go wrong, which is that of the `margins`."""
        return 1

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b rivals"]:
        """Returns a value for each way to fail. An input fails once any of them is above 0."""
        return self.attack_loss(trace, expected)[:, None]

    def support(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        """Returns how strongly the model holds the expected answer: F(x)[c] in DeepXplore's objective."""
        return trace.logits.sum(axis=1)

    def describe(self, answer: np.ndarray, names: Sequence[str]) -> str:
        """Returns one answer in words."""
        return " ".join(f"{value:.6g}" for value in np.ravel(answer))


@dataclass(frozen=True)
class DiscreteTask(Task):
    discrete = True

    probabilities: bool = False  # the graph gives those, and has no logits before them

    def bound(self, decoder: Any, probabilities: bool) -> Task:
        return replace(self, probabilities=probabilities)

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        """Returns the log-sum-exp of the margins, which for classes is log Σ_{j≠y} e^{z_j} − z_y.

        Its gradient points as the cross-entropy's does, but does not vanish when the model is sure.
        """
        return jax.nn.logsumexp(self.margins(trace, expected, 0), axis=1)
