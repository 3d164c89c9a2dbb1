"""A criterion that a user has written as one function."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.core.plugins import require_shape
from jaxcov.coverage.criteria.bits import DenseBits, Table
from jaxcov.coverage.criterion import Coverage, derived
from jaxcov.coverage.profile import Profile
from jaxcov.coverage.reading import NEURONS, SCALED, Activations

_STATISTICS = ("low", "high", "mean", "std")  # the parameters that a profile fills


class FunctionCriterion(DenseBits):
    """Covers each condition that the function finds met. Its keywords with defaults are its settings."""

    function: Callable[..., Any] = derived(static=True)
    scaled: bool = derived(False, static=True)
    numbers: dict[str, float] = struct.field(default_factory=dict)  # settings that need no new kernel
    choices: tuple[tuple[str, Any], ...] = derived((), static=True)  # the other settings
    statistics: dict[str, Float[Any, "1 n"]] = struct.field(default_factory=dict)
    shape: tuple[int, ...] = derived((), static=True)  # of one input's conditions

    @classmethod
    def of(cls, function: Callable[..., Any], scaled: bool = False) -> Self:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        profiled = [
            each.name for each in parameters if each.name in _STATISTICS and each.default is each.empty
        ]
        if profiled and scaled:
            raise InputError(
                f"a profile holds unscaled values, so a scaled criterion cannot take {profiled[0]}"
            )
        made = cls(function=function, scaled=scaled, statistics=dict.fromkeys(profiled, np.zeros((1, 1))))
        simple = (each for each in parameters if isinstance(each.default, int | float | str))
        return made.configure({each.name: each.default for each in simple})

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.numbers, **dict(self.choices)}

    def configure(self, values: dict[str, Any]) -> Self:
        given = self.settings | values
        numbers = {name: value for name, value in given.items() if isinstance(value, float)}
        return self.replace(
            numbers=numbers, choices=tuple(item for item in given.items() if item[0] not in numbers)
        )

    @property
    def about(self) -> str:  # type: ignore[override]
        return (inspect.getdoc(self.function) or "A plug-in").partition("\n")[0].rstrip(".")

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return (SCALED if self.scaled else NEURONS,)

    @property
    def needs_profile(self) -> bool:  # type: ignore[override]
        return bool(self.statistics)

    @property
    def by_neuron(self) -> bool:  # type: ignore[override]
        return self.shape[:1] in ((), (self.neurons,))

    @property
    def depth(self) -> int:
        return int(np.prod(self.shape[1:]))

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def _apply(self, values: Float[Array, "b n"]) -> Any:
        return self.function(values, **self.statistics, **self.settings)

    def bound(self, subject: BoundModel) -> Self:
        blank = np.zeros((1, subject.neurons), np.float32)
        made = self.replace(widths=subject.widths, statistics=dict.fromkeys(self.statistics, blank))
        rows = subject.neurons + 3  # so that no axis can be taken for the other
        met = jax.eval_shape(
            type(self)._apply, made, jax.ShapeDtypeStruct((rows, subject.neurons), np.float32)
        )
        shape = (rows, subject.neurons, None) if len(getattr(met, "shape", ())) == 3 else (rows, None)
        require_shape(f"for {rows} inputs it", "true or false for each condition", met, shape, "b")
        return made.replace(shape=met.shape[1:]).check_size()

    def fit(self, profile: Profile) -> Self:
        if not self.statistics:
            return self
        ranges = profile.of(dict(self.widths))
        return self.replace(
            statistics={name: getattr(ranges, name).astype(np.float32)[None] for name in self.statistics}
        )

    def observe(self, activations: Activations) -> Bool[Array, "b bits"]:
        met = self._apply(activations[self.needs[0]])
        return jnp.moveaxis(met, 1, -1).reshape(len(met), self.size)

    def guidance(self, state: Table) -> Int[Array, " n"]:
        return super().guidance(state) if self.by_neuron else jnp.zeros(0, jnp.int32)

    def value(self, state: Table, name: str = "") -> Coverage:
        return super().value(state, name) if self.by_neuron else Coverage(name, int(np.sum(state)), self.size)
