"""The one error that bad usage or bad input raises."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """A fault in what the user gave. The command line prints its message and exits with status 2."""


def choose(what: str, name: str, choices: Mapping[str, T]) -> T:
    """The entry of that name in any letter case, or an error that lists the names."""
    if str(name).lower() not in choices:
        raise InputError(f"unknown {what} {name!r}; choose from {', '.join(choices)}")
    return choices[name.lower()]
