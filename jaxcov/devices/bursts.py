"""Several steps between two visits to the host's scheduler."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxcov.devices.compiling import backend, compile_all, kernel

_LEAST_BUSY = 0.7  # a burst ends early once less than this share of its lanes is left


class Stepper(NamedTuple):
    remember: Callable[[Any, Any], Any]  # (constants, task) to a memo: what all steps on a batch share
    step: Callable[[Any, Any, Any, Any], tuple[Any, Any]]  # (constants, task, state, memo) to (state, memo)
    running: Callable[[Any], int]  # lanes of a state, counted on the host


def burst_length(steps: int, overhead: float) -> int:
    """The cheapest number of steps in a burst, if each burst costs `overhead` steps more.

    A lane that ends within a burst idles until its end. Half the lanes are taken to run all `steps`, and
    the others to end at any step alike.
    """

    def cost(length: int) -> float:
        return (math.ceil(steps / length) * length + (steps + length) / 2) * (1 + overhead / length)

    return min(range(1, min(steps, 16) + 1), key=cost)


@functools.cache
def fused(stepper: Stepper) -> Callable[..., Any]:
    """A whole burst as one program, so that an accelerator does not wait for the host between steps."""

    def burst(constants: Any, task: Any, state: Any, length: int) -> Any:
        start = state, stepper.remember(constants, task)
        return lax.fori_loop(0, length, lambda _, carried: stepper.step(constants, task, *carried), start)[0]

    return burst


class Burst:
    """Steps one batch several times, and returns its state as NumPy arrays.

    On a CPU the host makes each call, because XLA's loops run the same step several times slower. Every
    step runs the same kernel, so where a burst happens to end changes no result.
    """

    def __init__(self, stepper: Stepper, constants: Any, steps: int, lanes: int) -> None:
        self.stepper, self.constants, self.steps = stepper, constants, steps
        self.on_host = backend() == "cpu"
        # Many lanes mean cheap inputs. There a core that waits for its next step loses more than one
        # step too many does, so the decision to go on is taken from the step before.
        self.queue_ahead = lanes >= 48

    def compile(self, task: Any, state: Any) -> None:
        if not self.on_host:
            self.length = burst_length(self.steps, overhead=1.0)
            self._burst = (
                kernel(fused(self.stepper)).lower(self.constants, task, state, self.length).compile()
            )
            return
        remember = kernel(self.stepper.remember).lower(self.constants, task)
        step = kernel(self.stepper.step, donate=(3,)).lower(self.constants, task, state, remember.out_info)
        self.length = burst_length(self.steps, overhead=0.5 if jax.tree.leaves(remember.out_info) else 0.2)
        self._remember, self._step = compile_all(remember.compile, step.compile)

    def __call__(self, task: Any, state: Any) -> Any:
        if not self.on_host:
            return jax.device_get(self._burst(self.constants, task, state, self.length))
        task, enough = jax.device_put(task), _LEAST_BUSY * self.stepper.running(state)
        memo = self._remember(self.constants, task)
        for _ in range(self.length):
            before = state
            state, memo = self._step(self.constants, task, state, memo)
            if self.stepper.running(before if self.queue_ahead else state) < enough:
                break
        return jax.tree.map(np.asarray, state)
