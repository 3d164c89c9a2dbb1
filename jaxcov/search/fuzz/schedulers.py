"""Schedulers choose the parents of a batch. None of them takes longer as the corpus grows."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.core.plugins import name_function, require_same_form, require_shape
from jaxcov.core.pytree import PyTreeNode
from jaxcov.search import hashing
from jaxcov.search.fuzz.corpus import Corpus, Entries, Ids
from jaxcov.search.hashing import Key

_LOOKS = 16  # entries that are examined for each one that a walk must accept


class BatchLayout(NamedTuple):
    parents: int  # of a batch
    most: int  # mutants of one parent
    batch_size: int  # mutants of a batch


class Scheduler(PyTreeNode, metaclass=abc.ABCMeta):
    """Chooses the entries that a fuzzer mutates next. A subclass must define `pick`, which is compiled.

    `corpus.size` entries are held, and `corpus.at(positions)` gives their ids, from the oldest at position 0.
    The `key` is one 32-bit word, of which `jax.random.key` makes a JAX key.

    >>> import jax.numpy as jnp, jaxcov
    >>> class Newest(jaxcov.Scheduler):
    ...     def pick(self, state, corpus, key, wanted):
    ...         return state, corpus.at(jnp.full(len(wanted), corpus.size - 1)), wanted
    >>> Newest(mutants=10).layout(40).parents
    4
    """

    targeted: ClassVar[bool] = False  # `admit` is given each mutant's losses by condition

    mutants: int = struct.field(pytree_node=False, default=20)  # of each parent

    def layout(self, batch_size: int) -> BatchLayout:
        """Returns the layout of a batch of about this many mutants."""
        parents = max(1, round(batch_size / self.mutants))
        return BatchLayout(parents, self.mutants, parents * self.mutants)

    def init(self, capacity: int, conditions: Sequence[int] = ()) -> Any:
        """Returns the first state. `conditions` has the number of targetable conditions of each criterion."""
        return ()

    @abc.abstractmethod
    def pick(
        self, state: Any, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        """Returns the new state, the parents' ids, and which are valid. Either all are `wanted` or none."""

    def quotas(
        self, picked: Bool[Array, " n"], potential: Callable[[], Float[Array, " n"]]
    ) -> Int[Array, " n"]:
        return self.mutants * picked.astype(jnp.int32)

    def admit(
        self,
        state: Any,
        corpus: Corpus,
        losses: Float[Array, "b conditions"],
        counted: Bool[Array, " b"],
        passed: Bool[Array, " b"],
        kept: Bool[Array, " b"],
    ) -> tuple[Any, Bool[Array, " b"]]:
        """Returns the new state of a `targeted` scheduler, and the rows to keep with those that it adds."""
        return state, kept

    def record(self, state: Any, corpus: Corpus, parents: Ids, kept: Bool[Array, " b"]) -> Any:
        """Notes a batch before it joins the corpus. A seed or an invalid mutant has the parent −1."""
        return state


def check_scheduler(who: str, scheduler: Scheduler) -> None:
    """Traces one pick from a small corpus, and refuses results of the wrong form."""
    count, state = scheduler.layout(7 * scheduler.mutants).parents, scheduler.init(16)
    corpus = Corpus.create(Entries((), (), np.zeros(16, np.int32)))
    result = jax.eval_shape(
        type(scheduler).pick, scheduler, state, corpus, np.uint32(0), np.ones(count, bool)
    )
    if not isinstance(result, tuple) or len(result) != 3:
        raise InputError(f"{who} must return its state, the parents' ids, and which of them there are")
    require_same_form(who, state, result[0])
    require_shape(who, "an id for each parent", result[1], (count,), "iu")
    require_shape(who, "a flag for each parent", result[2], (count,), "b")


class FunctionScheduler(Scheduler):
    """Draws each parent from a sample of the corpus, in proportion to the weights that a function gives."""

    function: Callable[..., Any] = struct.field(pytree_node=False, default=None)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "FunctionScheduler":
        return cls(function=function)

    def pick(
        self, state: Any, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        ids = corpus.at(hashing.below(key, (_LOOKS * len(wanted),), jnp.maximum(corpus.size, 1)))
        weights = self.function(corpus.picks[corpus.slots(ids)], corpus.queued - 1 - ids)
        require_shape(
            f"the scheduler {name_function(self.function)}", "a weight for each entry", weights, ids.shape
        )
        weights = jnp.nan_to_num(weights.astype(jnp.float32)).clip(0, 1e30)
        ends = jnp.where(weights.any(), weights, 1).cumsum()
        draws = hashing.uniform(hashing.folded(key, 0), wanted.shape) * ends[-1]
        return state, ids[(ends[None] < draws[:, None]).sum(axis=1)], wanted


class Uniform(Scheduler):
    def pick(
        self, state: Any, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        return state, corpus.at(hashing.below(key, wanted.shape, corpus.size)), wanted


class Seeds(Scheduler):
    """Picks the seeds in turn, so that no mutant is mutated again."""

    def init(self, capacity: int, conditions: Sequence[int] = ()) -> Any:
        return np.int32(0)

    def pick(
        self, state: Any, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        ends, seeds = state + wanted.cumsum(dtype=jnp.int32), jnp.maximum(corpus.seeds, 1)
        return ends[-1] % seeds, (ends - 1) % seeds, wanted


class Recent(Scheduler):
    """TensorFuzz's scheduler picks among the five newest entries and one that is drawn uniformly."""

    def pick(
        self, state: Any, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        age = hashing.below(key, wanted.shape, jnp.minimum(corpus.size, 5) + 1)
        anywhere = hashing.below(hashing.folded(key, 0), wanted.shape, corpus.size)
        return state, corpus.at(jnp.where(age == 0, anywhere, corpus.size - age)), wanted


class Probabilistic(Scheduler):
    """DeepHunter's scheduler walks round the queue.

    It takes an entry that has been picked g times with the chance max(1 − g/γ, p_min).
    """

    gamma: float = 20.0
    p_min: float = 0.5

    def init(self, capacity: int, conditions: Sequence[int] = ()) -> Any:
        return np.int32(0)

    def chances(self, picks: Int[Array, " n"]) -> Float[Array, " n"]:
        return jnp.maximum(1 - picks / self.gamma, self.p_min)

    def walk(
        self, cursor: Array, corpus: Corpus, key: Key, count: int, stride: int = 1
    ) -> tuple[Array, Array, Array]:
        """Walks in steps of `stride`. Returns where it ends, and up to `count` positions that it took."""
        stops = -(-jnp.maximum(corpus.size, 1) // stride)
        positions = (cursor + jnp.arange(_LOOKS * count, dtype=jnp.int32)) % stops
        picks = corpus.picks[corpus.slots(corpus.at(positions * stride))]
        taken = hashing.uniform(key, positions.shape) < self.chances(picks)
        (first,) = jnp.nonzero(taken, size=count, fill_value=len(positions) - 1)
        return positions[first[-1]] + 1, positions[first] * stride, jnp.arange(count) < taken.sum()

    def pick(
        self, state: Any, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        cursor, positions, found = self.walk(state, corpus, key, len(wanted))
        return jnp.where(wanted[0], cursor, state), corpus.at(positions), wanted & found


class Discouraged(Probabilistic):
    """DeepStellar's scheduler takes an entry with the chance 0.8.

    That falls to 0.8 − g/5 once the entry's g-th pick queues nothing, for g ≤ 3.
    """

    def init(self, capacity: int, conditions: Sequence[int] = ()) -> Any:
        return super().init(capacity), np.zeros(capacity, np.int32)

    def chances(self, picks: Int[Array, " n"]) -> Float[Array, " n"]:
        return 0.8 - picks / 5

    def pick(
        self, state: Any, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        cursor, ids, found = super().pick(state[0], corpus._replace(picks=state[1]), key, wanted)
        return (cursor, state[1]), ids, found

    def record(self, state: Any, corpus: Corpus, parents: Ids, kept: Bool[Array, " b"]) -> Any:
        (cursor, barren), slots, none = state, corpus.slots(parents), len(corpus.picks)
        picks, fertile = corpus.picks[slots], ((parents[:, None] == parents[None]) & kept[None]).any(axis=1)
        lowered = (parents >= 0) & corpus.holds(parents) & ~fertile & (picks <= 3)
        barren = barren.at[jnp.where(lowered, slots, none)].set(picks, mode="drop")
        return cursor, barren.at[jnp.where(kept, corpus.slots(corpus.next_ids(kept)), none)].set(
            0, mode="drop"
        )


class Pool(Probabilistic):
    """The scheduler of DeepHunter's preprint cuts the queue into batches, and takes a whole one.

    Its power schedule gives each entry ⌈K × its share of the batch's potential⌉ mutants, where K is
    `mutants` for each entry.
    """

    size: int = struct.field(pytree_node=False, default=10)

    def layout(self, batch_size: int) -> BatchLayout:
        return BatchLayout(self.size, self.size * self.mutants, self.size * (self.mutants + 1))

    def pick(
        self, state: Any, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        cursor, start, found = self.walk(state, corpus, key, 1, self.size)
        positions = start + jnp.arange(self.size, dtype=jnp.int32)
        return (
            jnp.where(wanted[0], cursor, state),
            corpus.at(positions),
            wanted & found & (positions < corpus.size),
        )

    def quotas(
        self, picked: Bool[Array, " n"], potential: Callable[[], Float[Array, " n"]]
    ) -> Int[Array, " n"]:
        power = jnp.where(picked, potential(), 0)
        power = jnp.where(power.any(), power, picked)
        # Less a hair, so that rounding cannot lift an exact share to the next whole number.
        quotas = jnp.ceil(self.mutants * picked.sum() * power / power.sum() * (1 - 1e-6))
        return jnp.where(picked, quotas, 0).astype(jnp.int32)


class Stack(NamedTuple):
    ids: Int[Any, " capacity"]  # a ring, whose bottom is lost if it overflows
    top: Int[Any, ""]
    depth: Int[Any, ""]


class DepthFirst(Scheduler):
    """DeepTest's scheduler picks the newest entry, and drops it once none of its mutants is queued."""

    def init(self, capacity: int, conditions: Sequence[int] = ()) -> Stack:
        return Stack(np.zeros(2 * capacity, np.int32), np.int32(0), np.int32(0))

    def pick(
        self, state: Stack, corpus: Corpus, key: Key, wanted: Bool[Array, " n"]
    ) -> tuple[Any, Ids, Bool[Array, " n"]]:
        # The newest comes last, so that its children end on top.
        below = jnp.arange(len(wanted), dtype=jnp.int32)[::-1]
        ids, popped = state.ids[(state.top - 1 - below) % len(state.ids)], wanted & (below < state.depth)
        count = popped.sum(dtype=jnp.int32)
        return (
            Stack(state.ids, (state.top - count) % len(state.ids), state.depth - count),
            ids,
            popped & corpus.holds(ids),
        )

    def record(self, state: Stack, corpus: Corpus, parents: Ids, kept: Bool[Array, " b"]) -> Stack:
        rows = jnp.arange(len(kept))
        later = (kept[None] & (parents[None] == parents[:, None]) & (rows[None] < rows[:, None])).any(axis=1)
        # A parent goes back just below its first child.
        ids, pushed = (
            jnp.stack([parents, corpus.next_ids(kept)], 1).ravel(),
            jnp.stack([kept & ~later & (parents >= 0), kept], 1).ravel(),
        )
        count, capacity = pushed.sum(dtype=jnp.int32), len(state.ids)
        places = jnp.where(pushed, (state.top + pushed.cumsum() - 1) % capacity, capacity)
        return Stack(
            state.ids.at[places].set(ids, mode="drop"),
            (state.top + count) % capacity,
            jnp.minimum(state.depth + count, capacity),
        )
