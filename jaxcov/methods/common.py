"""Settings that several methods share, and what a method is told beside its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxcov.data.domain import IMAGE, Domain
from jaxcov.errors import InputError
from jaxcov.models.subject import Subject
from jaxcov.options import LIMIT, NOT_NEGATIVE, POSITIVE, TEXTS, Options, option, whole


class Context(NamedTuple):
    subjects: Sequence[Subject]
    domain: Domain
    seed: int
    profiled: bool  # a profile was given, or the data has a training split


@dataclass(frozen=True)
class SearchSettings(Options):
    criterion: tuple[str, ...] | None = option(
        TEXTS, None, "Repeatable; the first guides the search. See below."
    )
    max_gap: float | None = option(
        NOT_NEGATIVE, None, "Regression outputs may lie this far apart. By default 0.2."
    )


@dataclass(frozen=True)
class GradientSettings(SearchSettings):
    step: float | None = option(POSITIVE, None, "Step size in the data's units, such as grey levels.")
    steps: int | None = option(whole(1, 10**6), None, "The most steps for one seed: 50, or 3 for dlfuzz.")
    linf: float | None = option(LIMIT, None, "The largest change of any one value, in the units of --step.")


def usual_linf(domain: Domain, given: GradientSettings, default: float) -> float:
    """A bound that lets whole numbers change."""
    if domain.kind != IMAGE or not domain.integer:
        return default
    if (given.linf or 1) < 1:
        raise InputError(f"--linf={given.linf:g} allows no change to whole numbers; it counts in grey levels")
    return max(default, 1)
