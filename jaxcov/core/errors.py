"""The one error that bad usage or bad input raises."""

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


@contextlib.contextmanager
def naming(**keywords: str) -> Iterator[None]:
    """Decorates a function whose keywords differ from its command's flags, so that its errors name them."""
    try:
        yield
    except InputError as error:
        error.renamed = keywords
        raise


def choose(what: str, name: str, choices: Mapping[str, T]) -> T:
    """Returns the entry of that name in any letter case, or raises an error that lists the names."""
    if str(name).lower() not in choices:
        raise InputError(f"unknown {what} {name!r}; choose from {', '.join(choices)}")
    return choices[name.lower()]
