"""Joins several processes into one run. All run the same loop, and the first alone writes and prints."""

import json
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxcov.core.errors import InputError
from jaxcov.core.options import SWITCH, TEXT, Options, option, whole
from jaxcov.core.terminal import Terminal


@dataclass(frozen=True)
class HostOptions(Options):
    distributed: bool = option(
        SWITCH, False, "Run on all hosts of a Slurm job or TPU pod, as JAX detects them."
    )
    coordinator: str | None = option(
        TEXT, None, "Or name them: HOST:PORT at which process 0 listens for the others."
    )
    processes: int | None = option(whole(1), None, "With --coordinator, how many processes there are.")
    process_index: int | None = option(whole(0), None, "With --coordinator, this one's number, from 0.")


def _check_free(host: str, port: int) -> None:
    """Refuses an address that is in use, since JAX crashes where it cannot listen."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port), family=family).close()
    except OSError as error:
        raise InputError(f"process 0 cannot listen at --coordinator={host}:{port}: {error}") from None


def join(options: HostOptions) -> None:
    """Connects this process to the others, if any are named. It must come before JAX does any work."""
    named = (options.coordinator, options.processes, options.process_index)
    if not options.distributed and named == (None, None, None):
        return
    if not options.distributed and None in named:
        raise InputError("give --coordinator, --processes and --process_index together, or --distributed")
    host, _, port = (options.coordinator or "host:1").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--coordinator takes HOST:PORT, got {options.coordinator!r}")
    if options.processes and (options.process_index or 0) >= options.processes:
        raise InputError(f"--process_index must be below --processes={options.processes}")
    if options.coordinator and options.process_index == 0:
        _check_free(host, int(port))
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow every SIGTERM
    try:
        # JAX would listen on every interface, whichever address the coordinator has.
        detection = None if options.distributed else "deactivate"
        jax.distributed.initialize(
            *named, cluster_detection_method=detection, coordinator_bind_address=named[0]
        )
    except ValueError as error:
        raise InputError(
            f"JAX detects no cluster; give --coordinator, --processes and --process_index ({error})"
        ) from None


def leads() -> bool:
    """Tells whether this is the process that writes and prints."""
    return jax.process_index() == 0


def several() -> bool:
    """Tells whether the run has more than one process."""
    return jax.process_count() > 1


def _gather(value: Any) -> np.ndarray:
    """Returns each host's value. All must ask at the same point of their loops."""
    return multihost_utils.process_allgather(value) if several() else np.array([value])


def terminal(verbose: bool) -> Terminal:
    return Terminal(quiet=not (verbose and leads()))


def anywhere(flag: bool) -> bool:
    """Tells whether a flag is true on any host."""
    return bool(_gather(np.bool_(flag)).any()) if several() else flag


def require_alike(things: Mapping[str, Any]) -> None:
    """Refuses hosts that differ in any of these things, whose keys name them in the message."""
    sums = [zlib.crc32(json.dumps(thing, sort_keys=True).encode()) for thing in things.values()]
    for name, each in zip(things, _gather(np.array(sums, np.uint32)).T, strict=True):
        if len(set(each)) > 1:
            raise InputError(f"all processes must have the same {name}, and they do not")
