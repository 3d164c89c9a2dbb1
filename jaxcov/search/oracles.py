"""Oracles: when do several models' answers to one input show a fault?"""

import abc
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.models.trace import Trace

# A verdict must hold by this share of the outputs' magnitude, about a hundred times the rounding by which
# two frameworks or two batch sizes differ. Closer calls are not findings.
TIE = 1e-4

Margin = Float[Array, " b"]


def finite(traces: Sequence[Trace]) -> Bool[Array, " b"]:
    return jnp.isfinite(jnp.concatenate([part for t in traces for part in (t.logits, t.output)], axis=1)).all(
        axis=1
    )


def _slack(values: Float[Array, "b models k"], margin: Margin) -> Float[Array, "b models 1"]:
    return margin[:, None, None] * jnp.maximum(jnp.abs(values).max(axis=2, keepdims=True), 1)


class Oracle(struct.PyTreeNode, metaclass=abc.ABCMeta):
    @abc.abstractmethod
    def answers(self, traces: Sequence[Trace]) -> Shaped[Array, "b models ..."]:
        """What each model says."""

    @abc.abstractmethod
    def consensus(self, traces: Sequence[Trace]) -> Shaped[Array, "b ..."]:
        """What the models say together, on an input where they agree."""

    @abc.abstractmethod
    def blank(self, outputs: int) -> Shaped[np.ndarray, "1 ..."]:
        """One row of the shape and type of `consensus`."""

    @abc.abstractmethod
    def disagree(self, traces: Sequence[Trace], margin: Margin) -> Bool[Array, " b"]: ...

    @abc.abstractmethod
    def odd_model(self, answers: Shaped[np.ndarray, "b models ..."]) -> Int[np.ndarray, " b"]:
        """The one model that stands against all the others, or -1."""

    def fails(self, traces: Sequence[Trace], margin: Margin) -> Bool[Array, " b"]:
        return self.disagree(traces, margin) | ~finite(traces)


class ClassOracle(Oracle):
    """The models do not all predict the same class."""

    def answers(self, traces: Sequence[Trace]) -> Int[Array, "b models"]:
        return jnp.stack([trace.logits for trace in traces], axis=1).argmax(axis=2).astype(jnp.int32)

    def consensus(self, traces: Sequence[Trace]) -> Int[Array, " b"]:
        return self.answers(traces)[:, 0]

    def blank(self, outputs: int) -> Int[np.ndarray, " 1"]:
        return np.zeros(1, np.int32)

    def disagree(self, traces: Sequence[Trace], margin: Margin) -> Bool[Array, " b"]:
        logits, answers = jnp.stack([trace.logits for trace in traces], axis=1), self.answers(traces)
        rivals = logits > logits.max(axis=2, keepdims=True) - _slack(logits, margin)
        return (answers != answers[:, :1]).any(axis=1) & (rivals.sum(axis=2) <= 1).all(axis=1)

    def odd_model(self, answers: Int[np.ndarray, "b models"]) -> Int[np.ndarray, " b"]:
        allies = (answers[:, :, None] == answers[:, None]).sum(axis=2)
        lone = (allies.max(axis=1) == answers.shape[1] - 1) & (answers.shape[1] > 2)
        return np.where(lone, allies.argmin(axis=1), -1)


class RegressionOracle(Oracle):
    """On some output two models lie more than `max_gap` apart and, if `sign_change`, not on one side of 0."""

    max_gap: float
    sign_change: bool

    def answers(self, traces: Sequence[Trace]) -> Float[Array, "b models ..."]:
        outputs = jnp.stack([trace.output for trace in traces], axis=1)
        return outputs[..., 0] if outputs.shape[2] == 1 else outputs

    def consensus(self, traces: Sequence[Trace]) -> Float[Array, "b ..."]:
        return self.answers(traces).mean(axis=1)

    def blank(self, outputs: int) -> Float[np.ndarray, "1 ..."]:
        return np.zeros((1, outputs) if outputs > 1 else 1, np.float32)

    def disagree(self, traces: Sequence[Trace], margin: Margin) -> Bool[Array, " b"]:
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
