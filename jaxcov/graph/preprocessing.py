"""The scaling that a model expects of its input."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.core.errors import InputError


def _parse_numbers(name: str, value: ArrayLike, *, nonzero: bool) -> tuple[float, ...]:
    try:
        numbers = np.asarray(value, float).ravel()
    except (TypeError, ValueError):
        raise InputError(f"--{name} takes numbers, got {value!r}") from None
    if not numbers.size or not np.isfinite(numbers).all() or (nonzero and (numbers <= 0).any()):
        raise InputError(f"--{name} takes finite numbers{' above 0' if nonzero else ''}, got {value!r}")
    return tuple(numbers.tolist())


@dataclass(frozen=True)
class Preprocessing:
    """The model sees (x / divide − mean) / std, after x's channels are reversed if `bgr`.

    `mean` and `std` hold one number, or one per channel or feature in the model's order. If `divide` is
    None it is 255 for 8-bit data and 1 for any other.
    """

    divide: float | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False

    def override(
        self,
        divide: float | None = None,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
        bgr: bool | None = None,
    ) -> "Preprocessing":
        """Returns a copy in which each setting that is not None is checked and replaced."""
        changes: dict[str, Any] = {} if bgr is None else {"bgr": bool(bgr)}
        if divide is not None:
            changes["divide"], *more = _parse_numbers("divide", divide, nonzero=True)
            if more:
                raise InputError(f"--divide takes one number, got {divide!r}")
        if mean is not None:
            changes["mean"] = _parse_numbers("mean", mean, nonzero=False)
        if std is not None:
            changes["std"] = _parse_numbers("std", std, nonzero=True)
        return dataclasses.replace(self, **changes)


def split_preprocessing(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits settings into those that are about preprocessing, and the others."""
    names = {field.name for field in dataclasses.fields(Preprocessing)}
    ours = {name: value for name, value in settings.items() if name in names}
    return ours, {name: value for name, value in settings.items() if name not in names}
