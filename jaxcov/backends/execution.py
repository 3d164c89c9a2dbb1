"""The settings that say how an engine's steps are driven, and their defaults for the device in use."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxcov.backends import hosts
from jaxcov.backends.batches import count_cores
from jaxcov.backends.compiling import is_cpu
from jaxcov.backends.loops import DeviceLoop, HostLoop, Loop
from jaxcov.core.engine import Engine, EngineState
from jaxcov.core.errors import InputError
from jaxcov.core.options import Options, one_of, option, whole
from jaxcov.graph.ops.base import FULL_PRECISION, PRECISIONS

HOST, DEVICE = "host", "device"

_LEAST_SHARDS = 4


class Execution(NamedTuple):
    """`ExecutionOptions` with every default filled in. A run records these."""

    loop: str
    batch_size: int
    shards: int
    precision: str = FULL_PRECISION

    @property
    def under_way(self) -> int:
        """How many inputs all shards hold together."""
        return self.batch_size * self.shards

    def make_loop(self, engine: Engine, state: EngineState) -> Loop:
        return HostLoop(engine, state) if self.loop == HOST else DeviceLoop(engine, state)


def default_shards() -> int:
    """Returns one shard for each core or device, rounded up so that small machines give the same results."""
    units = max(jax.device_count(), count_cores() if is_cpu() and jax.device_count() == 1 else 1)
    return -(-units // _LEAST_SHARDS) * _LEAST_SHARDS


@dataclass(frozen=True)
class ExecutionOptions(Options):
    loop: str | None = option(
        one_of(HOST, DEVICE),
        None,
        "Whether the host calls each step, or the device takes many in one call. The results are the same. "
        "By default host on one CPU, and else device.",
    )
    batch_size: int | None = option(
        whole(1, 2**20), None, "Inputs that go through the models at once. By default as suits the device."
    )
    shards: int | None = option(
        whole(1, 2**10),
        None,
        "Batches under way. By default one for each core or device, rounded up to a multiple of 4.",
    )
    precision: str = option(
        one_of(*PRECISIONS),
        FULL_PRECISION,
        "Of the products in a search or a training. Findings are confirmed, and coverage and kills are "
        "counted, in float32.",
    )

    def resolve(self, batch_size: int, under_way: int | None = None) -> Execution:
        """Fills in the defaults from the batch size that suits the job, and any limit on inputs under way."""
        loop = self.loop or (HOST if is_cpu() and jax.device_count() == 1 else DEVICE)
        if loop == HOST and hosts.several():
            raise InputError("--loop=host uses one device, so several processes need --loop=device")
        shards = self.shards or default_shards()
        if under_way and not self.batch_size:
            batch_size = max(min(batch_size, under_way // shards), 1)
        batch_size = self.batch_size or batch_size
        if under_way and not self.shards:
            shards = max(min(shards, under_way // batch_size), 1)
        return Execution(loop, batch_size, shards, self.precision)
