"""Several steps between two visits to the host's scheduler."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxcov.devices.compiling import backend, compile_all, kernel

# step(constants, task, state, memo=None) -> (state, memo). A memo makes the next step cheaper.
Step = Callable[..., tuple[Any, Any]]

_LEAST_BUSY = 0.7  # a burst ends early once this share of its lanes is left


def burst_length(steps: int, overhead: float) -> int:
    """The cheapest number of steps in a burst, if each burst costs `overhead` steps more.

    A lane that ends within a burst idles until its end. Half the lanes are taken to run all `steps`, and
    the others to end at any step alike.
    """

    def cost(length: int) -> float:
        return (math.ceil(steps / length) * length + (steps + length) / 2) * (1 + overhead / length)

    return min(range(1, min(steps, 16) + 1), key=cost)


@functools.cache
def fused(step: Step) -> Callable[..., Any]:
    """A whole burst as one program, so that an accelerator does not wait for the host between steps."""

    def burst(constants: Any, task: Any, state: Any, length: int) -> Any:
        return lax.fori_loop(0, length, lambda _, state: step(constants, task, state)[0], state)

    return burst


class Burst:
    """Calls `step` several times on one batch, and returns the state as NumPy arrays.

    On a CPU the host makes each call, because XLA's loops run the same step several times slower.
    """

    def __init__(self, step: Step, constants: Any, steps: int, running: Callable[[Any], int]) -> None:
        self.step, self.constants, self.steps, self.running = step, constants, steps, running
        self.on_host = backend() == "cpu"

    def compile(self, task: Any, state: Any) -> None:
        if not self.on_host:
            self.length = burst_length(self.steps, overhead=1.0)
            self._first = kernel(fused(self.step)).lower(self.constants, task, state, self.length).compile()
            return
        first = kernel(self.step).lower(self.constants, task, state)
        memo = first.out_info[1]
        if jax.tree.leaves(memo):
            self.length = burst_length(self.steps, overhead=0.4)
            later = kernel(self.step, donate=(3,)).lower
            self._first, self._later = compile_all(
                first.compile, lambda: later(self.constants, task, state, memo).compile()
            )
        else:
            self.length = burst_length(self.steps, overhead=0.1)
            self._first, self._later = first.compile(), None

    def __call__(self, task: Any, state: Any) -> Any:
        if not self.on_host:
            return jax.device_get(self._first(self.constants, task, state, self.length))
        task, enough = jax.device_put(task), _LEAST_BUSY * self.running(state)
        state, memo = self._first(self.constants, task, state)
        for _ in range(self.length - 1):
            if self.running(state) < enough:
                break
            if self._later:
                state, memo = self._later(self.constants, task, state, memo)
            else:
                state, _ = self._first(self.constants, task, state)
        return jax.tree.map(np.asarray, state)
