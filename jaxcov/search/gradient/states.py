"""RNN-Test's objective: an orientation, plus λ times a term that leads to uncovered states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.domain import Batch
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.coverage.recurrent.steps import align_steps
from jaxcov.coverage.recurrent.units import CELL_CUTS, GATE_CUTS, UnitCriterion
from jaxcov.graph.ops import Steps
from jaxcov.graph.trace import Trace
from jaxcov.search.gradient.objectives import Objective
from jaxcov.search.transcripts import LostCorrection
from jaxcov.tasks.base import Task
from jaxcov.tasks.decoding import Decoder

ORIENTATIONS = ("inconsistency", "cost", "boundary", "none")
GUIDES = ("hidden_state", "cell_state", "gate_state", "unrolled")

_FOCUS = 3  # steps of a continuous input
_ACTIVE = 0.3  # an h above this may become the largest

Flags = Bool[Any, "b steps"]


class Draw(NamedTuple):
    uniform: Float[Any, " b"]
    marks: Bool[Any, "b sides positions"]  # those that the guide aims at, as far as they are covered


class Aim(NamedTuple):
    """The goal that the seed's own pass settles for all later steps."""

    focus: Flags  # the steps that the orientation is taken at
    open: Flags  # the tokens that may change
    targets: Int[Any, "b n"]  # among the guide's values
    signs: Float[Any, "b n"]  # 1 to raise, −1 to lower, 0 for no target


def measure_inconsistency(steps: Steps) -> Float[Array, "b steps"]:
    """Returns Σ (h_{t−1} + c_t − h_t) over the units. A cell without c has the other two terms."""
    h = steps.vectors["h"].sum(axis=2)
    before = jnp.pad(h, ((1, 1), (0, 0)))[2:] if steps.reverse else jnp.pad(h, ((1, 0), (0, 0)))[:-1]
    total = before - h + (steps.vectors["c"].sum(axis=2) if "c" in steps.vectors else 0)
    return (total if steps.real is None else jnp.where(steps.real, total, 0)).T


def sum_runners_up(scores: Float[Array, "... classes"]) -> Float[Array, "..."]:
    """Returns the sum of the second and third largest scores, less the largest."""
    total, left, classes = jnp.zeros(scores.shape[:-1]), lax.stop_gradient(scores), scores.shape[-1]
    for sign in (-1, 1, 1)[:classes]:
        own = jax.nn.one_hot(left.argmax(axis=-1), classes, dtype=bool)
        total, left = total + sign * jnp.where(own, scores, 0).sum(axis=-1), jnp.where(own, -jnp.inf, left)
    return total


def _stretch(flags: Flags, steps: int) -> Float[Array, "b other_steps"]:
    """Maps flags onto a layer that has more or fewer steps."""
    if flags.shape[1] == steps:
        return flags.astype(jnp.float32)
    places = np.arange(flags.shape[1]) * steps // flags.shape[1]
    return jnp.zeros((len(flags), steps), jnp.float32).at[:, places].max(flags.astype(jnp.float32))


def _keep_nth(flags: Flags, shares: Float[Array, "#b n"]) -> Flags:
    """Keeps only the flags that stand these shares of the way through each row's flags."""
    ranks = jnp.floor(shares * flags.sum(axis=1, keepdims=True)) + 1
    return flags & (flags.cumsum(axis=1)[..., None] == ranks[:, None]).any(axis=2)


class StateObjective(Objective):
    """RNN-Test's objective. With `retry` it gives a second value, whose orientation sums over all steps."""

    weight: float
    criterion: UnitCriterion | None  # whose positions the coverage term aims at
    changeable: Bool[Any, " tokens"] | None  # None unless the input is text
    corrector: LostCorrection | None  # if only the words that the model corrects may change
    orientation: str = struct.field(pytree_node=False)
    guide: str = struct.field(pytree_node=False)
    count: int = struct.field(pytree_node=False)  # of states in the coverage term
    uncovered: bool = struct.field(pytree_node=False)  # or else it ignores the marks, as the program does
    layers: tuple[str, ...] = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)  # of a text, or else of the first recurrent layer
    task: Task = struct.field(pytree_node=False)
    decoder: Decoder | None = struct.field(pytree_node=False)
    retry: bool = struct.field(pytree_node=False)

    def draws(self, models: int) -> int:
        return 1

    def draw(self, uniform: Float[np.ndarray, "b draws"], hits: Sequence[np.ndarray]) -> Draw:
        marks = np.zeros((1, 1), bool)
        if self.criterion is not None:
            # Sections come in fives, of which the outer two are aimed at.
            table = hits[0].reshape(-1, min(len(hits[0]), 5), hits[0].shape[1])
            marks = np.stack([table[:, -1].T.ravel(), table[:, 0].T.ravel()]) & self.uncovered
        return Draw(uniform[:, 0].astype(np.float32), marks[None])

    def memory(self, rows: int) -> Aim:
        flags: Any = np.zeros((rows, self.steps), bool)
        shape = rows, self.count
        return Aim(flags, flags, np.zeros(shape, np.int32), np.zeros(shape, np.float32))

    def _values(self, trace: Trace) -> tuple[Float[Array, "b values"], Bool[Array, "b values"]]:
        """Returns the guide's value at each position, gates innermost, and flags of the real positions."""
        criterion: Any = self.criterion
        values, real = [], []
        for layer in criterion.layers:
            steps = trace.steps[layer.name]
            v, has = criterion.window(
                align_steps(steps, jnp.stack([steps.vectors[n] for n in criterion.vectors], 3))
            )
            values.append(v.reshape(len(v), -1))
            real.append(has.repeat(values[-1].shape[1] // has.shape[1], axis=1))
        return jnp.concatenate(values, axis=1), jnp.concatenate(real, axis=1)

    def _targets(self, trace: Trace, draw: Draw) -> tuple[Int[Array, "b n"], Float[Array, "b n"]]:
        values, real = self._values(trace)
        high, low = (real & ~marks for marks in draw.marks.swapaxes(0, 1))

        def least(costs: Array, among: Array, n: int, sign: float) -> tuple[Array, Array]:
            best, places = lax.top_k(jnp.where(among, -costs, -jnp.inf), n)
            return places, jnp.where(jnp.isfinite(best), sign, 0).astype(jnp.float32)

        if self.guide == "unrolled":
            drawn = _keep_nth(high, draw.uniform[:, None])
            return drawn.argmax(axis=1, keepdims=True).astype(jnp.int32), drawn.any(axis=1)[:, None] * 1.0
        if self.guide == "hidden_state":
            active = high & (values > _ACTIVE)
            return least(values, jnp.where(active.any(axis=1, keepdims=True), active, high), self.count, 1)
        cuts, v = (CELL_CUTS, jnp.tanh(values)) if self.guide == "cell_state" else (GATE_CUTS, values)
        raised = least(cuts[-1] - v, high & (v < cuts[-1]), self.count - self.count // 2, 1)
        lowered = least(v - cuts[0], low & (v >= cuts[0]), self.count // 2, -1)
        return jnp.hstack([raised[0], lowered[0]]), jnp.hstack([raised[1], lowered[1]])

    def _focus(self, trace: Trace, expected: Any, draw: Draw, x: Batch) -> tuple[Flags, Flags]:
        if self.changeable is not None:
            tokens = x.astype(jnp.int32)
            free = self.changeable[tokens]
            if self.corrector is None:
                later = free & (free.cumsum(axis=1) > 1)
                return _keep_nth(
                    jnp.where(later.any(axis=1, keepdims=True), later, free), draw.uniform[:, None]
                ), free
            typed = jnp.where(tokens == self.corrector.decoder.padding, NO_TOKEN, tokens)
            free &= self.corrector.exposed(trace, expected, typed)
            first_word = free & (((free.cumsum(axis=1) > 0) & ~free).cumsum(axis=1) == 0)
            return _keep_nth(first_word, draw.uniform[:, None]), free
        own = trace.steps[self.layers[0]].real
        real = jnp.ones((len(x), self.steps), bool) if own is None else own.T
        evenly = _keep_nth(real, jnp.array([(np.arange(_FOCUS) + 1.0) / (_FOCUS + 1)], jnp.float32))
        if not self.decoder or not self.decoder.traits.has_blank:
            return evenly, real
        # Where the transcript's first words begin, filled up with the evenly spaced steps.
        spoken = _stretch(self.decoder.word_starts(trace), self.steps) > 0
        spoken &= spoken.cumsum(axis=1) <= _FOCUS
        return spoken | (evenly & (evenly.cumsum(axis=1) > spoken.sum(axis=1, keepdims=True))), real

    def pinned(self, traces: Sequence[Trace], expected: Any, goal: Draw, x: Batch) -> Aim:
        (trace,) = traces
        targets = self.memory(len(x))[2:] if self.criterion is None else self._targets(trace, goal)
        return lax.stop_gradient(Aim(*self._focus(trace, expected, goal, x), *targets))

    def _oriented(self, trace: Trace, expected: Any, focus: Flags) -> Float[Array, " b"]:
        if self.orientation == "inconsistency":
            terms = [measure_inconsistency(trace.steps[name]) for name in self.layers]
            return jnp.hstack([term * _stretch(focus, term.shape[1]) for term in terms]).sum(axis=1)
        if self.orientation == "cost":
            return self.task.attack_loss(trace, expected)
        if self.orientation == "none":
            return jnp.zeros(len(focus), jnp.float32)
        if self.decoder is None:
            return sum_runners_up(trace.logits)
        gaps = sum_runners_up(self.decoder.scores(trace))
        if self.decoder.traits.has_end and self.changeable is not None:
            # Its answer starts at once, wherever the input's padding is.
            first = trace.steps[self.layers[0]]
            own, length = align_steps(
                first._replace(reverse=False), _stretch(focus, len(first.vectors["h"])).T
            )
            own = jnp.where(jnp.arange(own.shape[1])[None] < length[:, None], own, 0)[:, : gaps.shape[1]]
            return (gaps[:, : own.shape[1]] * own).sum(axis=1)
        return (gaps * _stretch(focus, gaps.shape[1])).sum(axis=1)

    def __call__(self, traces: Sequence[Trace], expected: Any, goal: Aim) -> Float[Array, "b ..."]:
        (trace,), term = traces, 0.0
        if self.criterion is not None:
            chosen = jnp.take_along_axis(self._values(trace)[0], goal.targets, axis=1)
            term = self.weight * (goal.signs * chosen).sum(axis=1)
        values = [self._oriented(trace, expected, focus) + term for focus in goal[: 1 + self.retry]]
        return jnp.stack(values, axis=1) if self.retry else values[0]
