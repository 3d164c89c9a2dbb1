"""Expands a base and a grid into points, each with a label on every axis."""

import itertools
import math
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.plugins.naming import split_part
from jaxcov.plugins.roles import find_role

MOST_RUNS = 10_000

Keywords = Mapping[str, Any]
Axis = Sequence[Any] | np.ndarray | Mapping[Any, Keywords]  # one setting's values, or settings by label


class Point(NamedTuple):
    labels: dict[str, str]  # by axis
    keywords: Keywords

    def __str__(self) -> str:
        return ", ".join(f"{axis}={text}" for axis, text in self.labels.items()) or "the base"


def label(value: Any) -> str:
    if value is None:
        return "default"
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if role := find_role(value):
        plugin, settings = split_part(role, value)
        return plugin.name + settings
    if isinstance(value, list | tuple):
        return (" + " if any(not isinstance(v, numbers.Real) for v in value) else ",").join(map(label, value))
    if isinstance(value, str | os.PathLike | numbers.Real):
        return str(value)
    return str(
        getattr(value, "name", None)
        or getattr(value, "source", None)
        or getattr(value, "__name__", None)
        or type(value).__name__
    )


def check_size(lengths: Iterable[int], repeats: int) -> None:
    if (runs := math.prod(lengths) * repeats) > MOST_RUNS:
        raise InputError(f"the grid and --repeats make {runs:,} runs; a sweep takes {MOST_RUNS:,} at most")


def _choices(name: str, axis: Axis) -> dict[str, Keywords]:
    pairs = list(axis.items()) if isinstance(axis, Mapping) else [(value, {name: value}) for value in axis]
    if not all(isinstance(keywords, Mapping) for _, keywords in pairs):
        raise InputError(f"the grid's {name!r} is a dict, so it must map each label to a dict of settings")
    texts = [label(value) for value, _ in pairs]
    counts = Counter(texts)
    return {
        (f"{text}#{index}" if counts[text] > 1 else text): keywords
        for index, (text, (_, keywords)) in enumerate(zip(texts, pairs, strict=True))
    }


def points(base: Keywords, grid: Mapping[str, Axis], repeats: int) -> list[Point]:
    """Lists the grid's points, the last axis varying fastest.

    A setting replaces the base's value whole, and None restores its default.
    """
    if not isinstance(base, Mapping) or not isinstance(grid, Mapping):
        raise InputError("the base and the grid must be dicts, by the names of settings")
    for name, axis in grid.items():
        if isinstance(axis, str) or not np.iterable(axis) or not hasattr(axis, "__len__") or not len(axis):
            raise InputError(f"the grid's {name!r} takes a list of one value or more, got {axis!r}")
    check_size(map(len, grid.values()), repeats)
    axes, owners = {name: _choices(name, axis) for name, axis in grid.items()}, dict[str, str]()
    for name, choices in axes.items():
        for setting in itertools.chain.from_iterable(choices.values()):
            if owners.setdefault(setting, name) != name:
                raise InputError(f"the grid's {owners[setting]!r} and {name!r} both set --{setting}")

    def point(texts: Sequence[str]) -> Point:
        labels, keywords = dict(zip(axes, texts, strict=True)), dict(base)
        for name, text in labels.items():
            keywords |= axes[name][text]
        return Point(labels, {name: value for name, value in keywords.items() if value is not None})

    return list(map(point, itertools.product(*axes.values())))


def refuse_hopeless(every: Sequence[Point], errors: Mapping[int, str]) -> None:
    """Refuses a grid with a value that works at no point. `errors` are by the points' positions."""
    if len(set(errors.values())) == 1 and len(errors) == len(every):
        raise InputError(errors[0])
    working = {
        pair for index, point in enumerate(every) if index not in errors for pair in point.labels.items()
    }
    for index, error in sorted(errors.items()):
        if not working.issuperset(every[index].labels.items()):
            raise InputError(f"at {every[index]}: {error}")
