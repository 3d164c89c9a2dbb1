"""Objectives: what a gradient search ascends."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jaxcov.core.domain import Batch
from jaxcov.core.pytree import PyTreeNode
from jaxcov.coverage.reading import SCALED
from jaxcov.graph.trace import Trace
from jaxcov.tasks.base import Task, pick

CHOICES = ("often", "seldom", "weights", "threshold")


class Objective(PyTreeNode, metaclass=abc.ABCMeta):
    """The function that a search ascends. Each seed may have a goal of its own, such as a neuron."""

    by_neuron: ClassVar[bool] = False  # its goals are neurons that the first criterion has not covered

    def draws(self, models: int) -> int:
        """Returns how many random numbers a goal takes."""
        return 0

    def draw(self, uniform: Float[np.ndarray, "b draws"], hits: Sequence[np.ndarray]) -> Any:
        """Returns each seed's goal, from its random numbers and each model's `Criterion.guidance`.

        An array that is the same for all seeds may have one row.
        """
        return ()

    def memory(self, rows: int) -> Any:
        """Returns NumPy arrays with the shapes that `pinned` gives, if it gives any."""
        return ()

    def pinned(self, traces: Sequence[Trace], expected: Any, goal: Any, x: Batch) -> Any:
        """Returns the goal as the seed's own forward pass settles it, if that has a say."""
        return ()

    def at(self, goal: Any, steps: Int[Array, " b"]) -> Any:
        """Returns the goal that holds after so many steps."""
        return goal

    @abc.abstractmethod
    def __call__(self, traces: Sequence[Trace], expected: Any, goal: Any) -> Float[Array, "b ..."]:
        """Returns one value for each slot, or several for a rule that weighs several gradients."""


class JointGoal(NamedTuple):
    target: Int[ArrayLike, " b"]  # the model to lead astray
    neurons: Int[ArrayLike, "b models"]  # one to wake in each model


def list_uncovered(hits: Shaped[np.ndarray, " n"]) -> Int[np.ndarray, " some"]:
    """Returns the neurons that are not covered, or all once none is left."""
    return np.flatnonzero(hits == 0) if not hits.all() else np.arange(max(len(hits), 1))


def _choose_uniformly(
    among: Int[np.ndarray, " some"], uniform: Float[np.ndarray, " b"]
) -> Int[np.ndarray, " b"]:
    return among[(uniform * len(among)).astype(int)].astype(np.int32)


class JointObjective(Objective):
    """J(x) = Σ_{i≠j} F_i(x)[c] − λ1·F_j(x)[c] + λ2·Σ_i a_{n_i}(x) (DeepXplore, SOSP 2017).

    F is the logit vector, c the class that all models gave the seed, j the target model, and a_{n_i} the
    unscaled value of a neuron that model i has not covered. In regression F[c] is the output before any
    closing activation, summed if there are several.
    """

    by_neuron = True

    lambda1: float
    lambda2: float
    task: Task = struct.field(pytree_node=False)
    target: int | None = None  # drawn for each seed if None

    def draws(self, models: int) -> int:
        return 1 + models

    def draw(
        self, uniform: Float[np.ndarray, "b draws"], hits: Sequence[Shaped[np.ndarray, " _neurons"]]
    ) -> JointGoal:
        targets = np.arange(len(hits)) if self.target is None else np.array([self.target])
        neurons = map(_choose_uniformly, map(list_uncovered, hits), uniform.T[1:])
        return JointGoal(_choose_uniformly(targets, uniform[:, 0]), np.stack(list(neurons), axis=1))

    def __call__(self, traces: Sequence[Trace], expected: Any, goal: JointGoal) -> Float[Array, " b"]:
        neurons = jnp.asarray(goal.neurons)
        total = jnp.zeros(len(neurons), jnp.float32)
        for index, trace in enumerate(traces):
            score = self.task.support(trace, expected)
            total += jnp.where(goal.target == index, -self.lambda1, 1) * score
            total += self.lambda2 * pick(trace.neurons(), neurons[:, index])
        return total


class RivalsObjective(Objective):
    """J(x) = Σ_{next classes} F(x)[i] − F(x)[c] + λ·Σ_n a_n(x) (DLFuzz, FSE 2018), on logits.

    By `choice` the neurons are drawn in proportion to how `often` they were covered, to how much more
    `seldom` than the most covered, or to their `weights` among the heaviest tenth; or they are those whose
    value is now nearest the `threshold`.
    """

    by_neuron = True

    weight: float
    threshold: float
    weights: Float[np.ndarray, " n"]
    rivals: int = struct.field(pytree_node=False)
    neurons: int = struct.field(pytree_node=False)
    choice: str = struct.field(pytree_node=False)
    values: str = struct.field(pytree_node=False)  # the part of a reading that the threshold applies to

    def draws(self, models: int) -> int:
        return self.neurons

    def draw(
        self, uniform: Float[np.ndarray, "b draws"], hits: Sequence[Shaped[np.ndarray, " _neurons"]]
    ) -> Int[np.ndarray, "b m"]:
        heavy = np.where(self.weights >= np.quantile(self.weights, 0.9), self.weights, 0)
        odds = {"often": hits[0], "seldom": hits[0].max() - hits[0]}.get(self.choice, heavy)
        ends = np.cumsum(odds if odds.any() else np.ones(len(odds)), dtype=float)
        return np.searchsorted(ends, uniform[:, : self.neurons] * ends[-1], side="right").astype(np.int32)

    def __call__(
        self, traces: Sequence[Trace], expected: Shaped[Array, "b ..."], goal: Any
    ) -> Float[Array, " b"]:
        (trace,), values = traces, traces[0].neurons()
        if self.choice == "threshold":
            distances = jnp.abs(
                lax.stop_gradient(trace.neurons(scaled=self.values == SCALED)) - self.threshold
            )
            goal = lax.top_k(-jnp.nan_to_num(distances, nan=jnp.inf), self.neurons)[1]
        own = jnp.arange(trace.logits.shape[1])[None] == expected[:, None]
        rivals = lax.top_k(jnp.where(own, -jnp.inf, lax.stop_gradient(trace.logits)), self.rivals)[1]
        raised = [
            sum(pick(table, column) for column in columns.T)
            for table, columns in ((trace.logits, rivals), (values, goal))
        ]
        return raised[0] - pick(trace.logits, expected) + self.weight * raised[1]
