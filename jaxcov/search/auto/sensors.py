"""Natural changes of a series: what goes wrong with a sensor, in each channel's own deviation."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Bool

from jaxcov.core.domain import Batch, Domain
from jaxcov.search import hashing
from jaxcov.search.auto.transforms import Amounts, Transforms

NOISE, DRIFT, DROPPED = "noise", "drift", "dropped"

# The most of each: the deviation of noise and the last step's drift in deviations, and a share of the steps.
SENSOR_LIMITS = {NOISE: 0.1, DRIFT: 0.25, DROPPED: 0.1}

_LARGEST_JUMP = 0.5  # deviations. A reading that leaps further may be the very event that the model is for.


def find_smooth_channels(domain: Domain) -> Bool[np.ndarray, " channels"]:
    """Flags the channels that hold measurements, and not flags, categories, constants or coarse counts."""
    fine = ~domain.integer | (domain.grid <= SENSOR_LIMITS[NOISE] * domain.spread)
    free = fine & domain.can_grow & domain.can_shrink & (domain.spread > 0)
    free = np.broadcast_to(free, domain.size).reshape(domain.shape[:2])
    return np.asarray(free.all(axis=1 - domain.channel_axis))


class SensorFaults(Transforms):
    """Adds noise to all smooth channels or a ramp to one, or repeats the reading before a dropped one.

    The noise and the dropped steps follow fixed patterns, which the amount's sign chooses between. So the
    amounts alone make a finding again, and a smaller amount is a part of the same change.
    """

    strength: float
    smooth: Bool[Any, " channels"]
    drifting: tuple[int, ...] = struct.field(pytree_node=False)  # the channel of each of the last `kinds`

    @classmethod
    def over(cls, domain: Domain, kinds: Sequence[str], names: Sequence[str], strength: float) -> Transforms:
        smooth = find_smooth_channels(domain)
        drifting = tuple(np.flatnonzero(smooth).tolist()) if DRIFT in kinds else ()
        drifts = (f"{DRIFT}_{names[channel] if names else channel}" for channel in drifting)
        return cls((*(kind for kind in kinds if kind != DRIFT), *drifts), strength, smooth, drifting)

    def describe_amount(self, domain: Domain, kind: str, amount: float) -> str:
        value = amount * self.strength * SENSOR_LIMITS[kind.partition("_")[0]]
        if kind == DROPPED:
            return f"up to {100 * abs(value):.2g}% of the readings"
        return f"{abs(value):.2g} deviations" if kind == NOISE else f"{value:+.2g} deviations"

    def bound(self, domain: Domain) -> str:
        kinds = dict.fromkeys(kind.partition("_")[0] for kind in self.kinds)
        limits = ", ".join(f"{kind} {self.describe_amount(domain, kind, 1)}" for kind in kinds)
        return limits.replace(f"{DRIFT} +", f"one channel's {DRIFT} ±")

    def __call__(self, domain: Domain, seeds: Batch, amounts: Amounts) -> Batch:
        def by_step(rows: Any) -> Any:
            return jnp.moveaxis(rows.reshape(len(rows), *domain.shape[:2]), 1 + domain.channel_axis, 2)

        def size(kind: str) -> Any:
            return amounts[:, self.kinds.index(kind), None, None] * (self.strength * SENSOR_LIMITS[kind])

        x, real = by_step(seeds), by_step(domain.real(seeds))
        spread = by_step(jnp.broadcast_to(domain.spread, (1, domain.size)).astype(jnp.float32))
        steps, channels = x.shape[1:]
        moved = x
        if DROPPED in self.kinds:
            luck = hashing.uniform(jnp.uint32(1), (1, steps, 1))
            luck = jnp.where(size(DROPPED) < 0, 1 - luck, luck)
            # The last reading stays, since a forecast rightly follows it.
            inner = real & jnp.roll(real, 1, axis=1) & jnp.roll(real, -1, axis=1)
            inner &= (np.arange(steps) % max(steps - 1, 1) > 0)[None, :, None]
            earlier = jnp.roll(x, 1, axis=1)
            lost = (luck < jnp.abs(size(DROPPED))) & inner & (jnp.abs(x - earlier) <= _LARGEST_JUMP * spread)
            moved = jnp.where(lost, earlier, x)
        if NOISE in self.kinds:
            moved += size(NOISE) * spread * hashing.normal(jnp.uint32(2), (1, steps, channels)).clip(-3, 3)
        if self.drifting:
            ends = jnp.zeros((len(x), channels), jnp.float32)
            ends = ends.at[:, np.array(self.drifting)].set(amounts[:, -len(self.drifting) :])
            ramp = np.arange(1, steps + 1, dtype=np.float32)[None, :, None] / steps
            moved += ends[:, None] * (self.strength * SENSOR_LIMITS[DRIFT]) * ramp * spread
        moved = jnp.where(real & self.smooth[None, None], moved, x)
        return jnp.moveaxis(moved, 2, 1 + domain.channel_axis).reshape(seeds.shape).astype(jnp.float32)
