"""Several steps between two visits to the host's scheduler."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxcov.backends import mesh
from jaxcov.backends.batches import burst_length
from jaxcov.backends.compiling import backend, compile_all

_LEAST_BUSY = 0.7  # a burst ends early once less than this share of its lanes is left


class Stepper(NamedTuple):
    remember: Callable[[Any, Any], Any]  # (constants, task) to a memo: what all steps on a batch share
    step: Callable[[Any, Any, Any, Any], tuple[Any, Any]]  # (constants, task, state, memo) to (state, memo)
    running: Callable[[Any], int]  # lanes of a state, counted on the host


@functools.cache
def fused(stepper: Stepper) -> Callable[..., Any]:
    """A whole burst as one program, so that an accelerator does not wait for the host between steps."""

    def burst(constants: Any, task: Any, state: Any, length: int) -> Any:
        start = state, stepper.remember(constants, task)
        return lax.fori_loop(0, length, lambda _, carried: stepper.step(constants, task, *carried), start)[0]

    return burst


class Burst:
    """Steps a batch on each device several times, and returns their states as NumPy arrays.

    On a CPU the host makes each call, because XLA's loops run the same step several times slower. Every
    step runs the same kernel, so where a burst happens to end changes no result.
    """

    def __init__(self, stepper: Stepper, constants: Any, steps: int, lanes: int) -> None:
        self.stepper, self.constants, self.steps = stepper, mesh.shared(constants), steps
        self.on_host = backend() == "cpu"
        # Many lanes mean cheap inputs. There a core that waits for its next step loses more than one
        # step too many does, so the decision to go on is taken from the step before.
        self.queue_ahead = lanes >= 48
        self.halt = threading.Event()  # once it is set, the host's bursts end with the step under way

    def compile(self, task: Any, state: Any) -> None:
        task, state = mesh.dealt([(task, state)])
        if not self.on_host:
            self.length = burst_length(self.steps, overhead=1.0)
            burst = mesh.across(fused(self.stepper), (0, 3))
            self._burst = burst.lower(self.constants, task, state, self.length).compile()
            return
        remember = mesh.across(self.stepper.remember, (0,)).lower(self.constants, task)
        memo = mesh.described(remember.out_info)
        step = mesh.across(self.stepper.step, (0,), (3,)).lower(self.constants, task, state, memo)
        self.length = burst_length(self.steps, overhead=0.5 if jax.tree.leaves(memo) else 0.2)
        self._remember, self._step = compile_all(remember.compile, step.compile)

    def __call__(self, batches: Sequence[tuple[Any, Any]]) -> list[Any]:
        """Each is a task and its state."""
        (task, state), count = mesh.dealt(batches), len(batches)
        if not self.on_host:
            return jax.device_get(
                mesh.collected(self._burst(self.constants, task, state, self.length), count)
            )
        task = jax.device_put(task) if mesh.width() == 1 else task  # once, for all its steps
        now, ended = [own for _, own in batches], dict[int, Any]()
        memo = self._remember(self.constants, task)
        enough = [_LEAST_BUSY * self.stepper.running(own) for own in now]
        for _ in range(self.length):
            state, memo = self._step(self.constants, task, state, memo)
            before, now = now, mesh.collected(state, count)
            # Each ends where it would alone, though its device steps on.
            for index, own in enumerate(before if self.queue_ahead else now):
                if index not in ended and self.stepper.running(own) < enough[index]:
                    ended[index] = now[index]
            if len(ended) == count or self.halt.is_set():
                break
        return jax.tree.map(np.asarray, [ended.get(index, own) for index, own in enumerate(now)])
