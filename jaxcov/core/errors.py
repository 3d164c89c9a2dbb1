"""The errors that tell the user what to change."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TypeVar

from jaxcov.core.spelling import respell

T = TypeVar("T")


class InputError(ValueError):
    """Reports a fault in what the user gave. The command line prints its message and exits with status 2.

    The message names a setting as the caller types it: as a keyword in Python, and as a flag in a command.

    Example:
        >>> jaxcov.load_data(np.eye(3), rows="1:9")
        Traceback (most recent call last):
        jaxcov.core.errors.InputError: rows='1:9' must name at least one row, within 0:3
    """

    renamed: Mapping[str, str] = {}

    def __str__(self) -> str:
        return respell(super().__str__(), self.renamed)


class UntranslatableError(InputError):
    """Reports a sound model that jaxcov has no layers for, and that may still run as a black box."""


@contextlib.contextmanager
def naming(**keywords: str) -> Iterator[None]:
    """Decorates a function whose keywords differ from its command's flags, so that its errors name them.

    The outermost call decides, so a job that calls such a function is decorated too, with no keywords.
    """
    try:
        yield
    except InputError as error:
        error.renamed = keywords
        raise


class OutOfMemoryError(MemoryError):
    """Reports that a job ran out of the host's or the device's memory, and names the settings that help."""

    def __str__(self) -> str:
        return respell(super().__str__())


@contextlib.contextmanager
def explaining_memory(*settings: str) -> Iterator[None]:
    """Decorates a job, so that running out of memory names these `settings` as the ones to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        advice = f"; give a smaller {' or '.join(f'--{name}' for name in settings)}" if settings else ""
        raise OutOfMemoryError(f"the job does not fit in memory{advice}") from error


def choose(what: str, name: str, choices: Mapping[str, T]) -> T:
    """Returns the entry of that name in any letter case, or raises an error that lists the names."""
    if str(name).lower() not in choices:
        raise InputError(f"unknown {what} {name!r}; choose from {', '.join(choices)}")
    return choices[name.lower()]
