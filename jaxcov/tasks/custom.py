"""A task that a user has written as one function, which gives the margin by which an input fails."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcov.core.errors import choose
from jaxcov.core.plugins import name_function, require_shape
from jaxcov.core.task_names import CLASSES, REGRESSION
from jaxcov.graph.trace import Trace
from jaxcov.tasks.base import Task
from jaxcov.tasks.classes import Classes
from jaxcov.tasks.regression import Regression


@dataclass(frozen=True)
class _ByFunction(Task):
    function: Any = None

    def rivals(self, outputs: int) -> int:
        return 1

    def _apply(self, output: Float[Array, " outputs"], expected: Array) -> Float[Array, " 1"]:
        margin = self.function(output, expected)
        margin = margin[0] if getattr(margin, "shape", None) == (1,) else margin
        return require_shape(f"the task {name_function(self.function)}", "one number", margin, (), "f")[None]

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b 1"]:
        if self.discrete:
            return jax.vmap(self._apply)(trace.logits, jnp.asarray(expected))
        return jax.vmap(self._apply)(trace.output, lax.stop_gradient(expected).reshape(len(expected), -1))

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        return self.margins(trace, expected, 0)[:, 0]


@dataclass(frozen=True)
class FunctionClasses(_ByFunction, Classes):
    pass


@dataclass(frozen=True)
class FunctionRegression(_ByFunction, Regression):
    gap = ""  # its margin takes no --max_gap


def make_margin_task(function: Callable[..., Any], like: str = REGRESSION) -> Task:
    """Returns the task whose labels and answers are those of the built-in one that it is `like`."""
    kinds: dict[str, Any] = {CLASSES: FunctionClasses, REGRESSION: FunctionRegression}
    return choose("like=", like, kinds)(function=function)
