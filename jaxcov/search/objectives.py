"""Objectives: what a gradient search ascends."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jaxcov.models.trace import Trace


class Objective(struct.PyTreeNode, metaclass=abc.ABCMeta):
    @abc.abstractmethod
    def draw(self, uniform: Float[np.ndarray, "b draws"], covered: Sequence[Bool[np.ndarray, " n"]]) -> Any:
        """Each seed's goal, a pytree of rows, from its random numbers and each model's coverage."""

    @abc.abstractmethod
    def __call__(
        self, traces: Sequence[Trace], expected: Shaped[Array, "b ..."], goal: Any
    ) -> Float[Array, " b"]: ...


class JointGoal(NamedTuple):
    target: Int[ArrayLike, " b"]  # the model to lead astray
    neurons: Int[ArrayLike, "b models"]  # one to wake in each model


def _pick(values: Float[Array, "b n"], index: Int[ArrayLike, " b"]) -> Float[Array, " b"]:
    # The gradient of a mask is a vectorised select; that of an index would be a scatter.
    return jnp.where(jnp.arange(values.shape[1])[None] == jnp.asarray(index)[:, None], values, 0).sum(axis=1)


class JointObjective(Objective):
    """J(x) = Σ_{i≠j} F_i(x)[c] − λ1·F_j(x)[c] + λ2·Σ_i a_{n_i}(x) (DeepXplore, SOSP 2017).

    F is the logit vector, c the class that all models gave the seed, j the target model, and a_{n_i} the
    unscaled value of a neuron that model i has not covered. In regression F[c] is the output before any
    closing activation, summed if there are several.
    """

    lambda1: float
    lambda2: float
    target: int | None = None  # drawn for each seed if None

    def draw(
        self, uniform: Float[np.ndarray, "b draws"], covered: Sequence[Bool[np.ndarray, " n"]]
    ) -> JointGoal:
        def choose(among: np.ndarray, u: np.ndarray) -> np.ndarray:
            return among[(u * len(among)).astype(int)].astype(np.int32)

        targets = np.arange(len(covered)) if self.target is None else np.array([self.target])
        candidates = [
            np.flatnonzero(~table) if not table.all() else np.arange(max(len(table), 1)) for table in covered
        ]
        return JointGoal(
            choose(targets, uniform[:, 0]), np.stack(list(map(choose, candidates, uniform.T[1:])), axis=1)
        )

    def __call__(
        self, traces: Sequence[Trace], expected: Shaped[Array, "b ..."], goal: JointGoal
    ) -> Float[Array, " b"]:
        is_class, neurons = jnp.issubdtype(expected.dtype, jnp.integer), jnp.asarray(goal.neurons)
        total = jnp.zeros(len(expected), jnp.float32)
        for index, trace in enumerate(traces):
            score = _pick(trace.logits, expected) if is_class else trace.logits.sum(axis=1)
            total += jnp.where(goal.target == index, -self.lambda1, 1) * score
            total += self.lambda2 * _pick(trace.neurons(), neurons[:, index])
        return total
