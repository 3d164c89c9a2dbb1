"""One step of gradient search for a batch of lanes, each working on its own seed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, Shaped, UInt32

from jaxcov.data.domain import Batch, Domain
from jaxcov.models.layout import stored
from jaxcov.models.ops import Tensor
from jaxcov.models.subject import Subject
from jaxcov.models.trace import Trace
from jaxcov.search.constraints import Constraint
from jaxcov.search.objectives import Objective
from jaxcov.search.oracles import TIE, Oracle

# What became of a lane. Padding is all zeros, and so idle.
IDLE, RUNNING, FAILED, SPENT, STALLED = range(5)

Memos = Sequence[Mapping[str, Tensor]]


class Search(struct.PyTreeNode):
    """The parts that a method chooses. Every number in it is a traced argument of the step."""

    subjects: Sequence[Subject]
    domain: Domain
    objective: Objective
    constraint: Constraint
    oracle: Oracle
    steps: int


class Task(NamedTuple):
    """What a lane is given, and keeps until it is done."""

    seed: Float[Array, "b values"]
    goal: Any
    key: UInt32[Array, "b 2"]


class Progress(NamedTuple):
    change: Float[Array, "b values"]  # in raw units
    expected: Shaped[Array, "b ..."]  # the models' answer to the seed
    evaluations: Int[Array, " b"]  # the seed's own is the first
    status: Int[Array, " b"]


def _where(rows: Array, new: Any, old: Any) -> Array:
    return jnp.where(rows.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def normalise(gradient: Batch) -> Batch:
    """g / (RMS(g) + 1e-5), input by input. A gradient that is not finite points nowhere."""
    rms = jnp.sqrt(jnp.square(gradient).mean(axis=1, keepdims=True))
    return jnp.where(jnp.isfinite(rms), gradient / (rms + 1e-5), 0)


def step(
    search: Search, task: Task, progress: Progress, memos: Memos | None = None
) -> tuple[Progress, Memos]:
    """Judges each running lane's input and, unless that ends its search, moves it.

    One forward pass serves the oracle and the gradient. The next step on the same lanes may take
    the memos of this one, to skip what the constraint's patch cannot change.
    """
    domain, fresh = search.domain, progress.evaluations == 0
    seed, change = task.seed, progress.change

    def ascend(x: Batch) -> tuple[Array, tuple[Array, Array, Memos]]:
        given: Sequence[Any] = memos or [None] * len(search.subjects)
        traces: list[Trace] = [subject(x, memo) for subject, memo in zip(search.subjects, given, strict=True)]
        expected = _where(fresh, search.oracle.consensus(traces), progress.expected)
        # A seed on which the models differ by a hair is no fair start either.
        fails = search.oracle.fails(traces, jnp.where(fresh, 0, jnp.float32(TIE)))
        return search.objective(traces, expected, task.goal).sum(), (
            expected,
            fails,
            [t.memo for t in traces],
        )

    gradient, (expected, fails, kept) = jax.grad(ascend, has_aux=True)(stored(domain.apply(seed, change)))
    keys = jax.vmap(jax.random.fold_in)(
        jax.random.wrap_key_data(task.key, impl="threefry2x32"), progress.evaluations
    )
    # The 1e-5 in the normaliser is meant for inputs of the order of 1.
    moved = search.constraint.move(
        domain, seed, change, normalise(stored(gradient * domain.unit * domain.span)), keys
    )

    running = progress.status == RUNNING
    stalled = (moved == change).all(axis=1) & (not search.constraint.random)
    ending = jnp.where(
        fails,
        FAILED,
        jnp.where(progress.evaluations >= search.steps, SPENT, jnp.where(stalled, STALLED, RUNNING)),
    )
    status = jnp.where(running, ending, progress.status).astype(jnp.int32)
    after = Progress(
        _where(status == RUNNING, moved, change), expected, progress.evaluations + running, status
    )
    return after, kept
