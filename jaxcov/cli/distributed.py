"""The flags that make one run of several processes."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxcov.cli.common import Flags
from jaxcov.cli.main import BAD_INPUT
from jaxcov.devices import hosts
from jaxcov.errors import InputError
from jaxcov.terminal import printable


def define(flags: Flags) -> None:
    flags.options(hosts.HostOptions)


@contextlib.contextmanager
def joined(flags: Flags) -> Iterator[dict[str, Any]]:
    """Yields the job's own settings."""
    settings = flags.settings()
    hosts.join(hosts.HostOptions.among(settings))
    try:
        yield {name: value for name, value in settings.items() if name not in hosts.HostOptions.names()}
    except InputError as error:
        if not jax.distributed.is_initialized():
            raise
        # An orderly exit waits for the other processes, which may be waiting for this one.
        print(f"jaxcov: {printable(error)}", file=sys.stderr, flush=True)
        os._exit(BAD_INPUT)
