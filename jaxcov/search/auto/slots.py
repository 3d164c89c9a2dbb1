"""One step of a batch of slots, each of which holds an attempt on a seed or shrinks its failure."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxcov.backends.execution import Execution
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import make_zeros, select_rows
from jaxcov.core.domain import Batch
from jaxcov.core.engine import cast_like
from jaxcov.core.motion import Motion
from jaxcov.core.pytree import PyTreeNode
from jaxcov.data.dataset import FixedInputs
from jaxcov.graph.layout import stored
from jaxcov.graph.ops.base import FULL_PRECISION
from jaxcov.search import hashing
from jaxcov.search.auto.attack import Attack, Trail
from jaxcov.search.auto.margin import Margin
from jaxcov.search.auto.packing import Words, count_words, pack_rows, unpack_rows
from jaxcov.search.auto.schedule import measure_distance
from jaxcov.search.auto.shrinking import Room, Shrinking
from jaxcov.search.gradient.step import Assignment, Progress, Search, step
from jaxcov.search.gradient.update_rules import FAILED, RUNNING
from jaxcov.search.oracles import TIE, Expected


class SeedRows(NamedTuple):
    """Rows of the data, with all that an attempt needs to know of them."""

    x: Shaped[Any, "seeds values"]  # as `Domain.packed` gives them
    fixed: FixedInputs
    given: Expected
    key: UInt32[Any, " seeds"]
    encoded: list[Any]  # by each attack

    def make_keys(self, number: Int[Array, " seeds"]) -> UInt32[Array, "seeds 3"]:
        """Returns the keys of the attempts of these numbers: two for its steps, and one for its neuron."""
        key = hashing.mixed(self.key + number.astype(jnp.uint32))
        return hashing.mixed(key[:, None] + np.arange(3, dtype=np.uint32)[None])


class Orders(NamedTuple):
    """The instructions for the slots of a batch."""

    valid: Bool[Any, " b"]
    seeds: SeedRows
    number: Int[Any, " b"]  # of the attempt
    neuron: Int[Any, " b"]  # for attempts that begin,
    patience: Float[Any, ""]  # and likewise


class Contents(NamedTuple):
    """The state that a slot holds. All zeros are a new attempt. The attack's memory is packed in words."""

    progress: Progress
    shrinking: Shrinking


class StepResult(NamedTuple):
    """What a batch's steps tell the schedule. A failure that has been shrunk has the status `FAILED`."""

    status: Int[Any, " b"]
    spent: Int[Any, " b"]  # evaluations in this batch,
    evaluations: Int[Any, " b"]  # and in the whole attempt
    distance: Float[Any, " b"]
    needed: Float[Any, " b"]

    def update(self, evaluated: Bool[Array, " b"], progress: Progress) -> "StepResult":
        trail = progress.memory
        distance = measure_distance(trail.first, trail.best)
        return StepResult(
            progress.status, self.spent + evaluated, progress.evaluations, distance, trail.needed
        )


def _with_own(progress: Progress, own: Any) -> Progress:
    return progress._replace(memory=progress.memory._replace(own=own))


class Families(PyTreeNode):
    """The search of each family of changes, with lowered models and a centred domain."""

    searches: Sequence[Search]
    shrink: bool = struct.field(pytree_node=False)
    forward: Sequence[BoundModel]  # for shrinking, unless there is a blind attack, whose models then serve

    @classmethod
    def lower(cls, searches: Sequence[Search], execution: Execution, *, shrink: bool) -> "Families":
        """Returns these searches, ready for the execution's batches."""
        # Only gradients are rounded. Shrinking ends at the boundary, where float32 would often disagree.
        exact = execution._replace(precision=FULL_PRECISION)
        lowered = [
            search.lowered(exact, gradients=False) if search.constraint.blind else search.lowered(execution)
            for search in searches
        ]
        families = cls(lowered, shrink, ())
        if families._blind is None and families.shrinking_costs.any():
            return families.replace(forward=searches[0].lowered(exact, gradients=False).subjects)
        return families

    def __len__(self) -> int:
        return len(self.searches)

    @property
    def attacks(self) -> list[Attack]:
        return [cast(Attack, search.constraint) for search in self.searches]

    @property
    def _blind(self) -> int | None:
        """The blind attack that shares the forward pass, which alone may `render` its changes."""
        blind = [family for family, attack in enumerate(self.attacks) if attack.blind]
        return min(blind, key=lambda i: type(self.attacks[i]).render is Attack.render, default=None)

    @property
    def shrinking_costs(self) -> Int[np.ndarray, " families"]:
        """The most evaluations that shrinking one failure takes."""
        return np.array([attack.drops + attack.halvings for attack in self.attacks], np.int32) * self.shrink

    def _start(self, family: int, seeds: SeedRows) -> Any:
        x = seeds.x.astype(jnp.float32)
        return self.attacks[family].start(self.searches[family].domain, x, seeds.encoded[family])

    def describe_contents(self, seeds: SeedRows) -> Contents:
        """Returns empty contents, with the shapes and types of those for such seeds."""
        starts = jax.eval_shape(lambda seeds: [self._start(i, seeds) for i in range(len(self))], seeds)
        search, ints, floats = self.searches[0], np.zeros(0, np.int32), np.zeros(0, np.float32)
        own = np.zeros((0, max(map(count_words, starts))), np.int32)
        change = np.zeros((0, search.domain.size), np.float32)
        bracket = cast(Margin, search.objective).bracket(0)
        memories = search.objective.memory(0), Trail(floats, floats, floats, floats, own, bracket)
        progress = Progress._make((change, make_zeros(seeds.given, 0), ints, ints, ints, *memories))
        return Contents(progress, Shrinking(ints, ints, floats, floats))

    def read_memory(self, family: int, seeds: SeedRows, progress: Progress) -> Any:
        """Returns the memory of slots that belong to this family's attack."""
        return unpack_rows(progress.memory.own, self._start(family, seeds))

    def find_motion(self, family: int, change: Batch, memory: Any) -> Motion | None:
        """Returns how this family's slots have moved their images, if the expected answer depends on that."""
        search = self.searches[family]
        if not search.oracle.moves:
            return None
        return jnp.asarray(self.attacks[family].find_motion(search.domain, change, memory), jnp.float32)

    def _attack(
        self, family: int, orders: Orders, contents: Contents, motion: Motion | None = None
    ) -> tuple[Contents, Bool[Array, " b"]]:
        search, seeds, before = self.searches[family], orders.seeds, contents.progress
        subject, fresh = search.subjects[0], orders.valid & (before.evaluations == 0)
        rivals = subject.meaning.rivals(subject.graph.outputs)
        goal = self.attacks[family].plan(orders.number, search.steps, rivals)
        patience = goal.patience * (jnp.inf if subject.decoder else orders.patience)
        goal = cast_like(goal._replace(neuron=orders.neuron, patience=patience), before.pinned)
        own = select_rows(fresh, self._start(family, seeds), self.read_memory(family, seeds, before))
        progress = _with_own(before, own)._replace(
            expected=select_rows(fresh, seeds.given, before.expected),
            evaluations=jnp.where(orders.valid, before.evaluations, 1),  # so that no empty slot is fresh
        )
        task = Assignment(seeds.x, goal, seeds.make_keys(orders.number)[:, :2], seeds.fixed, motion)
        progress = step(search, task, progress, [{} for _ in search.subjects])[0]
        progress = _with_own(progress, pack_rows(progress.memory.own, *before.memory.own.shape))
        return cast_like(contents._replace(progress=progress), contents), before.status == RUNNING

    def _propose(
        self, family: int, shrinks: Any, seeds: SeedRows, contents: Contents
    ) -> tuple[Batch, Words, Room, Motion | None]:
        """Returns the changes for a forward pass, their memory, what there is to shrink, and their motion."""
        attack, domain, (progress, shrinking) = self.attacks[family], self.searches[family].domain, contents

        def keep(*held: Any) -> tuple[Any, Room]:
            return held, Room(*jax.tree.map(jnp.zeros_like, shrinking[:3]))

        def reduce(*held: Any) -> tuple[Any, Room]:
            vectors, room = shrinking.propose(attack, domain, attack.vectors(*held))
            return cast_like(attack.hold(vectors, *held), held), room

        held = progress.change, self.read_memory(family, seeds, progress)
        if not self.shrinking_costs[family]:
            held, room = keep(*held)
        else:
            held, room = lax.cond(shrinks, reduce, keep, *held) if attack.blind else reduce(*held)
        change = select_rows(progress.evaluations > 0, attack.render(domain, seeds.x, *held), progress.change)
        own = pack_rows(held[1], *progress.memory.own.shape)
        return change.astype(jnp.float32), own, room, self.find_motion(family, *held)

    def _pass_forward(
        self, stage: Any, orders: Orders, contents: Contents
    ) -> tuple[Contents, Bool[Array, " b"]]:
        """Takes a step of the blind attack or of any shrinking, so that they share a compiled model."""
        search, seeds, (progress, shrinking) = self.searches[0], orders.seeds, contents
        shrinks, proposers = (
            stage >= len(self),
            [functools.partial(self._propose, i) for i in range(len(self))],
        )
        change, own, room, motion = lax.switch(stage % len(self), proposers, shrinks, seeds, contents)
        if self._blind is None:
            x = stored(search.domain.apply(seeds.x, change))
            traces = [each(each.mark_padding(x, orders.valid), fixed=seeds.fixed) for each in self.forward]
            margin = jnp.full(len(change), TIE, jnp.float32)
            attacked, fails = None, search.oracle.fails(traces, margin, progress.expected)
        else:
            attacked = self._attack(
                self._blind, orders, Contents(progress._replace(change=change), shrinking), motion
            )
            fails = attacked[0].progress.status == FAILED

        evaluated = (progress.status == RUNNING) & shrinking.can_continue(room)
        change, own = select_rows(fails & evaluated, (change, own), (progress.change, progress.memory.own))
        shrinking, goes_on = shrinking.update(room, fails)
        status = jnp.where(evaluated & goes_on, RUNNING, FAILED)
        progress = _with_own(progress, own)._replace(change=change, status=status)
        shrunk = cast_like(Contents(progress, shrinking), contents), evaluated
        return jax.tree.map(functools.partial(jnp.where, shrinks), shrunk, attacked) if attacked else shrunk

    def advance(
        self, stage: Int[Array, ""], orders: Orders, words: Words, outcome: StepResult
    ) -> tuple[Words, StepResult]:
        """Takes one step. The first stages are the families' attacks, and the next their shrinking."""
        like = self.describe_contents(orders.seeds)
        orders = orders._replace(seeds=orders.seeds._replace(x=stored(orders.seeds.x.astype(jnp.float32))))

        def take_step(move: Callable[..., tuple[Contents, Array]], family: Any) -> tuple[Words, StepResult]:
            progress, shrinking = unpack_rows(words, like)
            before = Contents(progress._replace(status=outcome.status), shrinking)
            after, evaluated = move(family, orders, before)
            return pack_rows(after, *words.shape), outcome.update(evaluated, after.progress)

        guided = [family for family in range(len(self)) if family != self._blind]
        branches = [functools.partial(take_step, self._attack, family) for family in guided]
        if self.forward or self._blind is not None:
            branches.append(functools.partial(take_step, self._pass_forward, stage))
        branch = jnp.append(stage == np.array(guided, np.int32), True).argmax()
        return lax.switch(branch, branches)
