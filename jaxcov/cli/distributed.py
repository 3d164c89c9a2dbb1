"""The flags that make one run of several processes."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import jax

from jaxcov.backends import hosts
from jaxcov.cli.common import Flags
from jaxcov.cli.main import BAD_INPUT, FAILED, INTERRUPTED
from jaxcov.core.errors import InputError
from jaxcov.core.signals import Stopped
from jaxcov.core.terminal import printable


def define(flags: Flags) -> None:
    flags.options(hosts.HostOptions)


@contextlib.contextmanager
def join_hosts(flags: Flags) -> Iterator[dict[str, Any]]:
    """Joins the run's other processes, if it has any, and yields the job's own settings."""
    settings = flags.settings()
    hosts.join(hosts.HostOptions.among(settings))
    try:
        yield {name: value for name, value in settings.items() if name not in hosts.HostOptions.names()}
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, Stopped) or not jax.distributed.is_initialized():
            raise
        # An orderly exit waits for the other processes, which may be waiting for this one.
        if isinstance(error, KeyboardInterrupt):
            os._exit(INTERRUPTED)
        known = isinstance(error, InputError | OSError)
        print(f"jaxcov: {printable(error)}" if known else traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(BAD_INPUT if known else FAILED)
