"""What the user may say about a domain, and what inferring one gives."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.core.domain import IMAGE, SERIES, TABLE, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.files import as_path
from jaxcov.core.options import FINITE, TEXT, Options, one_of, option, pair, whole
from jaxcov.data.dataset import Dataset
from jaxcov.data.readers.drebin import read_vocabulary

ZERO, ONE, YES = np.zeros(()), np.ones(()), np.ones((), bool)
NO_GROUP = -1


@dataclass(frozen=True)
class DomainOptions(Options):
    bounds: tuple[float, float] | None = option(
        pair(FINITE), None, "The legal range of every value, as LOW,HIGH."
    )
    domain: str | None = option(
        TEXT,
        None,
        "A table's feature rules (.csv, .tsv or .npz), the names of binary features (.txt), "
        "or a model's vocabulary (.txt or .json).",
    )
    data_kind: str | None = option(
        one_of(IMAGE, SERIES, TABLE),
        None,
        f"What an input is: an {IMAGE}, a {SERIES} or a row of a {TABLE}. By default its values tell.",
    )
    domain_version: int | None = option(
        whole(1, 2), None, "1 infers the domain as jaxcov 0.1.0 did, which its runs need. By default 2."
    )

    @property
    def path(self) -> Path | None:
        return as_path(self.domain).absolute() if self.domain else None

    def vocabulary(self) -> tuple[str, ...] | None:
        return read_vocabulary(self.path) if self.path and self.path.suffix.lower() == ".txt" else None


class Choices(NamedTuple):
    """The smallest changes that discrete values allow. Each sets one value of an input."""

    place: Int[Any, " choices"]  # of that value
    target: Float[Any, " choices"]  # its new value in the data's units or, if `relative`, what is added to it
    relative: Bool[Any, " choices"]
    group: Int[Any, " values"]  # of each value: the one-hot group whose other members are then cleared


class Inferred(NamedTuple):
    domain: Domain
    description: str
    features: tuple[str, ...] | None = None  # a name for each value
    rules: Path | None = None  # the file of rules in force
    choices: Choices | None = None
    standardised: bool = False  # the rules give each column's deviation, and --step counts in those
    statistics: Any = None  # of the data, from which the rest follows


def uniform_domain(
    low: float, high: float, *, integer: bool, kind: str, shape: tuple[int, ...], **more: Any
) -> Domain:
    """Returns a domain with the same range for every value."""
    limits, span = (np.array(low, float), np.array(high, float)), float(high - low)
    return Domain(
        *limits, ZERO, ONE, ONE, span, np.array(integer), YES, YES, kind, shape, spread=span, **more
    )


def outer_bounds(data: Dataset, given: tuple[float, float] | None) -> tuple[float, float]:
    """Returns the range that the data's type can hold, narrowed by --bounds."""
    low, high = given or (-math.inf, math.inf)
    if given:
        ends = [(0, 1)] if data.sparse else [(x.min(), x.max()) for _, x in data.chunks()]
        least, most = float(np.min(ends)), float(np.max(ends))
        if not low <= least <= most <= high or low == high:
            raise InputError(
                f"--bounds={low:g},{high:g} must be a range that holds the data, "
                f"which runs from {least:g} to {most:g}"
            )
    if data.x.dtype.kind == "f":
        largest = float(np.finfo(np.float16).max) if data.x.dtype == np.float16 else math.inf
        return max(low, -largest), min(high, largest)
    least, most = (0, 1) if data.x.dtype == bool else (np.iinfo(data.x.dtype).min, np.iinfo(data.x.dtype).max)
    return math.ceil(max(low, least)), math.floor(min(high, most))
