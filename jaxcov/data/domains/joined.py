"""The domain of a row that holds several of a model's inputs, each with its own range, grid and unit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxcov.core.domain import AUDIO, IMAGE, TABLE, TEXT, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input
from jaxcov.data.domains.base import NO_GROUP, Choices, Inferred

# The share of an image's range that counts as its deviation. That is about true of photographs, and it makes
# the usual bound of a table, a tenth of a deviation, the usual bound of an image, 8 of 255 levels.
_IMAGE_DEVIATION = 80 / 255
_PER_VALUE = ("low", "high", "origin", "scale", "unit", "integer", "can_grow", "can_shrink", "grid", "spread")


def _stored_order(domain: Domain) -> Int[np.ndarray, " values"]:
    """Returns, for each value as it is stored, its place in the domain."""
    places = np.arange(domain.size).reshape(domain.shape)
    return (np.moveaxis(places, -1, 0) if domain.channels_first else places).ravel()


def _concatenate(domains: Sequence[Domain], field: str) -> np.ndarray:
    values = (np.nan if (value := getattr(each, field)) is None else value for each in domains)
    pairs = zip(values, domains, strict=True)
    return np.concatenate([np.broadcast_to(value, each.size)[_stored_order(each)] for value, each in pairs])


def _join_choices(parts: Sequence[Inferred]) -> Choices | None:
    found, start = [], 0
    for part in parts:
        none = Choices(np.zeros(0, int), np.zeros(0), np.zeros(0, bool), np.full(part.domain.size, NO_GROUP))
        own = part.choices or none
        # The numbers of a series' groups may exceed its size, so they are renumbered.
        group = np.where(
            own.group == NO_GROUP, NO_GROUP, start + np.unique(own.group, return_inverse=True)[1]
        )
        found.append(own._replace(place=own.place + start, group=group))
        start += part.domain.size
    return Choices(*map(np.concatenate, zip(*found, strict=True))) if any(p.choices for p in parts) else None


def _name_values(spec: Input, part: Inferred) -> list[str]:
    if math.prod(spec.shape) == 1:
        return [spec.name]
    if part.rules and part.features:
        return [f"{spec.name}: {name}" for name in part.features]
    return [f"{spec.name}{list(place)}" for place in np.ndindex(spec.shape)]


def join_domains(layout: Sequence[Input], parts: Sequence[Inferred]) -> Inferred:
    """Returns a table's domain with a column for each value of each part."""
    for spec, part in zip(layout, parts, strict=True):
        if part.domain.kind in (TEXT, AUDIO) or part.domain.padding is not None:
            raise InputError(
                f"--vary cannot join {spec.name!r} with other inputs, since it holds {part.description}; "
                "vary it alone"
            )
    own = [part.domain for part in parts]
    spread = [
        each.replace(spread=each.spread * _IMAGE_DEVIATION) if each.kind == IMAGE else each for each in own
    ]
    fields: dict[str, Any] = {field: _concatenate(spread, field) for field in _PER_VALUE}
    missing = _concatenate(own, "missing")
    domain = Domain(
        **fields,
        span=1.0,
        kind=TABLE,
        shape=(sum(each.size for each in own),),
        missing=missing if np.isfinite(missing).any() else None,
        parts=tuple(own),
        layout=tuple(layout),
    )
    pairs = list(zip(layout, parts, strict=True))
    description = " and ".join(f"{spec.name}, {part.description}" for spec, part in pairs)
    names = tuple(name for pair in pairs for name in _name_values(*pair))
    return Inferred(domain, description, names, parts[0].rules, _join_choices(parts))
