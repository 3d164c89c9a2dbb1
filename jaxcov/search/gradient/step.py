"""One step of gradient search for a batch of slots, each working on its own seed."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxcov.backends.execution import Execution
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Domain
from jaxcov.core.errors import InputError
from jaxcov.core.motion import Motion
from jaxcov.core.pytree import PyTreeNode
from jaxcov.coverage.criterion import Criterion
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.data.dataset import FixedInputs, Rows
from jaxcov.graph.layout import stored
from jaxcov.graph.ops import Tensor
from jaxcov.search.gradient.objectives import Objective
from jaxcov.search.gradient.update_rules import RUNNING, Slots, UpdateRule
from jaxcov.search.oracles import TIE, Oracle

Memos = Sequence[Mapping[str, Tensor]]


class Search(PyTreeNode):
    """The parts that a method chooses. Every number in it is a traced argument of the step."""

    subjects: Sequence[BoundModel]
    domain: Domain
    objective: Objective
    constraint: UpdateRule
    oracle: Oracle
    steps: int
    # If set, a slot that ends with new coverage, within this share of its seed's L2 norm, gets a new goal.
    queue_l2: float | None = None
    # The last input of a seed that does not fail is a test too, for coverage and for the task's measure.
    every_test: bool = struct.field(pytree_node=False, default=False)
    margin: float = TIE  # the share of the outputs' size by which an input must fail

    @property
    def variants(self) -> tuple[str, ...]:
        return ()

    @property
    def covered_subjects(self) -> Sequence[BoundModel]:
        return self.subjects

    def with_oracle(self, oracle: Oracle) -> Self:
        return self.replace(oracle=oracle)

    def check_guide(self, method: str, name: str, criterion: Criterion) -> None:
        if self.objective.by_neuron and not criterion.by_neuron:
            raise InputError(
                f"--criterion={name} names no neurons, so it cannot guide {method}; give another before it"
            )

    def lowered(self, execution: Execution, *, gradients: bool = True) -> "Search":
        """Returns the search as `step` takes it, with the models as the device runs them fastest."""
        settings: dict[str, Any] = {"gradients": gradients, "precision": execution.precision}
        subjects = [subject.lowered(execution.batch_size, **settings) for subject in self.subjects]
        if patch := self.constraint.patch:
            subjects = [subject.restricted(patch, self.domain) for subject in subjects]
        return self.replace(subjects=subjects, domain=self.domain.centre())

    def make_tracker(self, criteria: Mapping[str, Criterion]) -> SuiteCoverage:
        return SuiteCoverage.counting(criteria, () if self.queue_l2 is None else (1,))

    def holds(self, seeds: Rows, findings: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        return self.constraint.holds(self.domain, seeds, findings["x"])


class Assignment(NamedTuple):
    """The seed and goal that a slot is given, and keeps until it is done."""

    seed: Float[Any, "b values"]
    goal: Any
    key: UInt32[Any, "b 2"]
    fixed: FixedInputs | None = None
    motion: Motion | None = None  # of this step's input, if the expected answer must follow it


class Progress(NamedTuple):
    """The state of each slot's search."""

    change: Float[Array, "b values"]  # in raw units
    expected: Any  # the models' answer to the seed
    steps: Int[Array, " b"]
    evaluations: Int[Array, " b"]  # the seed's own is the first
    status: Int[Array, " b"]
    pinned: Any = ()  # the objective's
    memory: Any = ()  # the rule's


def compute_memos(search: Search, task: Assignment) -> Memos:
    """Returns the activations beyond the reach of the constraint's patch, which no step can change."""
    return [subject(task.seed, fixed=task.fixed).memo for subject in search.subjects]


def step(search: Search, task: Assignment, progress: Progress, memos: Memos) -> tuple[Progress, Memos]:
    """Judges each running slot's input and, unless that ends its search, moves it.

    One forward pass serves the oracle and the gradient. The memos come back to be updated in place.
    """
    rule, oracle, objective = search.constraint, search.oracle, search.objective
    x, fresh = stored(search.domain.apply(task.seed, progress.change)), progress.evaluations == 0

    def evaluate(variable: Any, seeds: bool = True) -> tuple[Array, Any]:
        inputs, nudge = (x, variable) if rule.by_tokens else (variable, None)
        nudges = [nudge, *[None] * (len(memos) - 1)]  # another model has other embeddings
        traces = [
            subject(
                subject.mark_padding(inputs, progress.status == RUNNING), memo, nudge=own, fixed=task.fixed
            )
            for subject, memo, own in zip(search.subjects, memos, nudges, strict=True)
        ]
        expected, pinned = progress.expected, progress.pinned
        if seeds:
            expected = select_rows(fresh, oracle.expectation(traces, expected), expected)
        if seeds and pinned:
            pin = functools.partial(objective.pinned, traces, oracle.target(expected), task.goal, x)
            pinned = lax.cond(
                fresh.any(), lambda: select_rows(fresh, pin(), progress.pinned), lambda: progress.pinned
            )
        held_to = expected if task.motion is None else oracle.move(expected, task.motion)
        # A seed on which the models differ by a hair is no fair start either.
        fails = oracle.fails(traces, jnp.where(fresh, 0, jnp.float32(search.margin)), held_to)
        value = objective(traces, oracle.target(held_to), objective.at(pinned or task.goal, progress.steps))
        return value, (expected, pinned, fails, [trace.memo for trace in traces])

    def moved(value: Array, gradient: Any, rest: Any) -> tuple[Progress, Memos]:
        expected, pinned, fails, kept = rest
        own = task.seed, progress.change, progress.steps, progress.memory, task.key
        move = rule(search.domain, Slots(*own, fresh, fails, pinned, value, gradient), search.steps)
        running = progress.status == RUNNING
        change, steps = select_rows(running, move[:2], own[1:3])
        status = jnp.where(running, move.status, progress.status).astype(jnp.int32)
        # A slot that has ended stays in its batch until the burst does.
        memory = select_rows(running, move.memory, progress.memory)
        return Progress(change, expected, steps, progress.evaluations + running, status, pinned, memory), kept

    def ascend(variable: Array) -> tuple[Progress, Memos]:
        value, pull, rest = jax.vjp(evaluate, variable, has_aux=True)
        if value.ndim == 1:
            return moved(value, pull(jnp.ones_like(value))[0], rest)
        each = jnp.broadcast_to(
            jnp.eye(value.shape[1], dtype=value.dtype)[:, None], (value.shape[1], *value.shape)
        )
        return moved(value, lax.map(pull, each)[0].swapaxes(0, 1), rest)

    if rule.blind:
        value, rest = evaluate(x)
        return moved(value, None, rest)
    if not rule.by_tokens:
        return ascend(x)

    def only_judge() -> tuple[Progress, Memos]:
        value, rest = evaluate(None, seeds=False)
        return moved(value, None, rest)

    embedded: Any = search.subjects[0].graph.embedding
    nudge = jnp.zeros((len(x), *embedded.shape), jnp.float32)
    return lax.cond((fresh & (progress.status == RUNNING)).any(), lambda: ascend(nudge), only_judge)
