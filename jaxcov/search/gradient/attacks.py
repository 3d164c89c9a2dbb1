"""The steps and objectives of the usual attacks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.graph.trace import Trace
from jaxcov.search.gradient.constraints import Constraint
from jaxcov.search.gradient.objectives import Objective
from jaxcov.search.gradient.update_rules import FAILED, RUNNING, SPENT, Slots, Update
from jaxcov.search.oracles import TIE
from jaxcov.tasks.base import Task, pick
from jaxcov.tasks.decoding import Decoder

_DECAYS = 0.9, 0.999  # Adam's


class Loss(Objective):
    """Ascends the task's loss for the expected answer."""

    task: Task = struct.field(pytree_node=False)

    def __call__(self, traces: Sequence[Trace], expected: Any, goal: Any) -> Float[Array, " b"]:
        return self.task.attack_loss(traces[0], expected)


class TowardsPhrase(Objective):
    """Descends the loss for the attacker's phrase."""

    decoder: Decoder = struct.field(pytree_node=False)

    def __call__(self, traces: Sequence[Trace], expected: Any, goal: Any) -> Float[Array, " b"]:
        return -self.decoder.loss(traces[0], expected.baseline)


class Gaps(Objective):
    """Gives z_j − z_y for the best `rivals` other classes, less the margin that a finding needs."""

    rivals: int = struct.field(pytree_node=False)

    def __call__(self, traces: Sequence[Trace], expected: Any, goal: Any) -> Float[Array, "b rivals"]:
        logits, fixed = traces[0].logits, lax.stop_gradient(traces[0].logits)
        own = jnp.arange(logits.shape[1])[None] == expected[:, None]
        rivals = lax.top_k(jnp.where(own, -jnp.inf, fixed), self.rivals)[1]
        level = pick(logits, expected) + 2 * TIE * jnp.maximum(jnp.abs(fixed).max(axis=1), 1)
        return jnp.stack([pick(logits, column) - level for column in rivals.T], axis=1)


class Sign(Constraint):
    """Steps along the gradient's sign, as FGSM and BIM do."""

    def heading(self, domain: Domain, slots: Slots) -> Batch:
        return jnp.nan_to_num(jnp.sign(slots.gradient))


class RawGradient(Constraint):
    """Steps along the gradient as it is, without normalising it."""

    def heading(self, domain: Domain, slots: Slots) -> Batch:
        return jnp.nan_to_num(slots.gradient * domain.unit, posinf=0, neginf=0)


class Noise(Constraint):
    """Steps at random, as far as a normalised gradient would. It is the unguided baseline."""

    def heading(self, domain: Domain, slots: Slots) -> Batch:
        def draw(key: Array, step: Array) -> Array:
            return jax.random.normal(jax.random.fold_in(key, step), (domain.size,), jnp.float32)

        keys = jax.random.wrap_key_data(slots.key, impl="threefry2x32")
        return jax.vmap(draw)(keys, slots.steps) * domain.real(slots.seed)


class NearestBoundary(Constraint):
    """Takes DeepFool's step |f_j|·w_j/‖w_j‖², for the `Gaps` f_j and gradient w_j of least |f_j|/‖w_j‖.

    `step` is 1 plus the overshoot.
    """

    def heading(self, domain: Domain, slots: Slots) -> Batch:
        w, gaps = slots.gradient * jnp.broadcast_to(domain.unit, (1, 1, domain.size)), jnp.abs(slots.value)
        squares = jnp.square(w).sum(axis=2)
        nearest = jnp.where(squares > 0, gaps * lax.rsqrt(squares), jnp.inf).argmin(axis=1)
        ways = jnp.nan_to_num(w * (gaps / squares)[..., None], posinf=0, neginf=0)
        return ways[jnp.arange(len(w)), nearest]


class AdamState(NamedTuple):
    first: Batch
    second: Batch
    best: Batch  # the smallest change that has failed
    successes: Int[Any, " b"]
    last: Int[Any, " b"]  # the step of the latest


class ShrinkingCap(Constraint):
    """Runs Carlini and Wagner's audio attack: Adam at the rate `step`, under a cap that starts at `linf`.

    Each success lowers the cap to 0.8 of that change. The finding is the last: that of `successes`, or the
    one after which a tenth of the steps bring no other.
    """

    successes: int = 1
    l2_weight: float = 0.0  # of the change's mean square

    def memory(self, domain: Domain, rows: int) -> AdamState:
        zeros: Any = np.zeros((rows, domain.size), np.float32)
        return AdamState(zeros, zeros, zeros, *np.zeros((2, rows), np.int32))

    def __call__(self, domain: Domain, slots: Slots, limit: Int[Array, ""] | int) -> Update:
        raw, real, steps = domain.unit * domain.scale, domain.real(slots.seed), slots.steps + 1
        best, count = (
            select_rows(slots.fails, slots.change, slots.memory.best),
            slots.memory.successes + slots.fails,
        )
        cap = jnp.where(count > 0, 0.8 * jnp.abs(domain.snap(best) / raw).max(axis=1), self.linf)

        pull = 2 * self.l2_weight * slots.change / raw / jnp.maximum(real.sum(axis=1, keepdims=True), 1)
        gradient = jnp.where(real, jnp.nan_to_num(slots.gradient * domain.unit, posinf=0, neginf=0) - pull, 0)
        moments = [
            decay * old + (1 - decay) * (gradient * domain.span) ** power
            for power, (decay, old) in enumerate(zip(_DECAYS, slots.memory, strict=False), 1)
        ]
        first, second = (
            m / (1 - jnp.float32(decay) ** steps[:, None].astype(jnp.float32))
            for m, decay in zip(moments, _DECAYS, strict=True)
        )
        heading = first / (jnp.sqrt(second) + 1e-8)
        change = self.replace(linf=cap[:, None]).move(domain, slots.seed, slots.change, heading, slots.key)

        last = jnp.where(slots.fails, slots.steps, slots.memory.last)
        done = (steps > limit) | (count >= self.successes) | (slots.fails & slots.fresh)
        done |= (count > 0) & (slots.steps - last > limit // 10)
        status = jnp.where(done, jnp.where(count > 0, FAILED, SPENT), RUNNING)
        change = select_rows(done, select_rows(count > 0, best, slots.change), change)
        return Update(
            change,
            jnp.where(status == FAILED, last, steps - done),
            AdamState(moments[0], moments[1], best, count, last),
            status,
        )

    def salvage(self, progress: Any) -> Any:
        saved, memory = (progress.status == RUNNING) & (progress.memory.successes > 0), progress.memory
        return progress._replace(
            status=jnp.where(saved, FAILED, progress.status),
            change=jnp.where(saved[:, None], memory.best, progress.change),
            steps=jnp.where(saved, memory.last, progress.steps),
        )
