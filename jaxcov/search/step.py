"""One step of gradient search for a batch of lanes, each working on its own seed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped, UInt32

from jaxcov.data.dataset import Rows
from jaxcov.data.domain import Batch, Domain
from jaxcov.devices.bursts import Stepper
from jaxcov.models.layout import stored
from jaxcov.models.ops import Tensor
from jaxcov.models.subject import Subject
from jaxcov.search.constraints import Constraint
from jaxcov.search.objectives import Objective
from jaxcov.search.oracles import TIE, Oracle

# What became of a lane. Padding is all zeros, and so idle.
IDLE, RUNNING, FAILED, SPENT, STALLED = range(5)

Memos = Sequence[Mapping[str, Tensor]]

_RANDOM_STEPS = 5  # the most that one evaluation serves


class Search(struct.PyTreeNode):
    """The parts that a method chooses. Every number in it is a traced argument of the step."""

    subjects: Sequence[Subject]
    domain: Domain
    objective: Objective
    constraint: Constraint
    oracle: Oracle
    steps: int
    # If set, a lane that ends with new coverage, within this share of its seed's L2 norm, gets a new goal.
    queue_l2: float | None = None

    @property
    def variants(self) -> tuple[str, ...]:
        return ()

    def holds(self, seeds: Rows, findings: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        return self.constraint.holds(self.domain, seeds, findings["x"])


class Task(NamedTuple):
    """What a lane is given, and keeps until it is done."""

    seed: Float[Array, "b values"]
    goal: Any
    key: UInt32[Array, "b 2"]


class Progress(NamedTuple):
    change: Float[Array, "b values"]  # in raw units
    expected: Shaped[Array, "b ..."]  # the models' answer to the seed
    steps: Int[Array, " b"]
    evaluations: Int[Array, " b"]  # the seed's own is the first
    status: Int[Array, " b"]


def _where(rows: Array, new: Any, old: Any) -> Array:
    return jnp.where(rows.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def normalise(gradient: Batch) -> Batch:
    """g / (RMS(g) + 1e-5), input by input. A gradient that is not finite points nowhere."""
    rms = jnp.sqrt(jnp.square(gradient).mean(axis=1, keepdims=True))
    return jnp.where(jnp.isfinite(rms), gradient / (rms + 1e-5), 0)


def _move(search: Search, task: Task, progress: Progress, gradient: Batch) -> tuple[Batch, Int[Array, " b"]]:
    """The next change, and the steps spent by then.

    After a random step that changes nothing the gradient still holds, so the next step is taken at once.
    """
    change, steps, constraint = progress.change, progress.steps, search.constraint
    draws = _RANDOM_STEPS if constraint.random else 1

    def lookahead(key: PRNGKeyArray, step: Array) -> UInt32[Array, "draws 2"]:
        return jax.vmap(lambda n: jax.random.bits(jax.random.fold_in(key, n), (2,), jnp.uint32))(
            step + jnp.arange(draws)
        )

    bits = jax.vmap(lookahead)(jax.random.wrap_key_data(task.key, impl="threefry2x32"), steps)
    for draw in range(draws):
        free = (change == progress.change).all(axis=1) & (steps < search.steps)
        moved = constraint.move(search.domain, task.seed, progress.change, gradient, bits[:, draw])
        change, steps = _where(free, moved, change), steps + free
    return change, steps


def remember(search: Search, task: Task) -> Memos:
    """What no step on these seeds can change, because it lies beyond the reach of the constraint's patch."""
    return [subject(task.seed).memo for subject in search.subjects]


def step(search: Search, task: Task, progress: Progress, memos: Memos) -> tuple[Progress, Memos]:
    """Judges each running lane's input and, unless that ends its search, moves it.

    One forward pass serves the oracle and the gradient. The memos come back to be updated in place.
    """
    domain, fresh = search.domain, progress.evaluations == 0

    def ascend(x: Batch) -> tuple[Array, tuple[Array, Array, Memos]]:
        traces = [subject(x, memo) for subject, memo in zip(search.subjects, memos, strict=True)]
        expected = _where(fresh, search.oracle.expectation(traces, progress.expected), progress.expected)
        # A seed on which the models differ by a hair is no fair start either.
        fails = search.oracle.fails(traces, jnp.where(fresh, 0, jnp.float32(TIE)), expected)
        total = search.objective(traces, expected, task.goal).sum()
        return total, (expected, fails, [trace.memo for trace in traces])

    x = stored(domain.apply(task.seed, progress.change))
    gradient, (expected, fails, kept) = jax.grad(ascend, has_aux=True)(x)
    # The 1e-5 in the normaliser is meant for inputs of the order of 1.
    moved, steps = _move(search, task, progress, normalise(stored(gradient * domain.unit * domain.span)))

    running, still = progress.status == RUNNING, (moved == progress.change).all(axis=1)
    ending = jnp.where(steps >= search.steps, SPENT, RUNNING if search.constraint.random else STALLED)
    ending = jnp.where(fails, FAILED, jnp.where(still, ending, RUNNING))
    status = jnp.where(running, ending, progress.status).astype(jnp.int32)
    change = _where(status == RUNNING, moved, progress.change)
    steps = _where(status == RUNNING, steps, progress.steps)
    return Progress(change, expected, steps, progress.evaluations + running, status), kept


def _running(progress: Progress) -> int:
    return int(np.count_nonzero(np.asarray(progress.status) == RUNNING))


STEPPER = Stepper(remember, step, _running)
