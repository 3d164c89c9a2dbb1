"""A model's named, typed inputs."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.errors import InputError

FLOAT, INTEGER, BOOLEAN = "float32", "int32", "bool"
MAX_EXACT = 2**24  # float32 holds every whole number up to this


class Input(NamedTuple):
    """One input of a model. Its shape is that of the source framework, without the batch."""

    name: str
    shape: Any  # until the model is built, None stands for a size that is left open, or for the whole shape
    dtype: str = FLOAT
    channels_first: bool = False

    @classmethod
    def like(cls, name: str, batch: Any) -> "Input":
        """Returns the input of which this array is a batch. Bytes count as floats, as in an image."""
        return cls(name, tuple(batch.shape[1:]), FLOAT if batch.dtype == np.uint8 else type_name(batch.dtype))

    @property
    def graph_shape(self) -> tuple[int, ...]:
        """The input's shape in a graph, where the channels are last and a scalar has one axis."""
        return (*self.shape[1:], self.shape[0]) if self.channels_first else self.shape or (1,)

    def is_transposed(self, stored: tuple[int, ...]) -> bool:
        """Tells whether rows of this shape are images whose channels a graph must move to the end."""
        *sides, channels = self.graph_shape
        return (
            len(sides) == 2 and stored == (channels, *sides) and (self.channels_first or stored != self.shape)
        )

    def fits(self, stored: tuple[int, ...]) -> bool:
        """Tells whether rows of this shape are this input, up to axes of size 1 and the channels' place."""
        same = [n for n in stored if n > 1] == [n for n in self.graph_shape if n > 1]
        is_flat_grey = len(stored) == 3 and stored[2] == 1 and self.graph_shape == (math.prod(stored),)
        return same or is_flat_grey or self.is_transposed(stored)

    def arrange(self, x: Any) -> Any:
        """Returns a NumPy or JAX batch with its rows in `graph_shape`."""
        if not self.fits(stored := x.shape[1:]):
            raise InputError(f"the input {self.name!r} takes rows of shape {self.shape}, got {stored}")
        x = x.transpose(0, 2, 3, 1) if self.is_transposed(stored) else x
        return x.reshape(len(x), *self.graph_shape)

    def describe(self) -> str:
        size = "any shape" if self.shape is None else "×".join(str(n or "any") for n in self.shape or (1,))
        return f"{self.name} ({size}, {self.dtype})"


def is_mask(spec: Input) -> bool:
    return spec.dtype == BOOLEAN or "mask" in spec.name.lower()


def type_name(dtype: Any) -> str:
    """Returns `FLOAT`, `INTEGER` or `BOOLEAN` for a type of NumPy, Keras or PyTorch."""
    return BOOLEAN if "bool" in str(dtype) else INTEGER if "int" in str(dtype) else FLOAT


def quote_names(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def check_names(wanted: Iterable[str], given: Mapping[str, Any], what: str) -> None:
    """Refuses a dictionary that lacks one of the `wanted` inputs."""
    if missing := [name for name in wanted if name not in given]:
        raise InputError(
            f"{what} has no array for the model's input{'s' if len(missing) > 1 else ''} "
            f"{quote_names(missing)}; it holds {quote_names(given) or 'nothing'}"
        )


def is_instance(value: object, package: str, name: str) -> bool:
    """Tests for a class of a package without importing it, since no instance exists before the import."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def as_numpy(value: Any) -> np.ndarray:
    """Returns an array or a tensor as a NumPy array, without importing its framework."""
    if hasattr(value, "detach"):  # a torch tensor; NumPy lacks its narrow floats
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    return np.asarray(value)


def narrow(x: np.ndarray) -> np.ndarray:
    """Returns an array in a type that a kernel takes: 64-bit floats and integers become 32-bit ones."""
    return x.astype(type_name(x.dtype)) if x.itemsize > 4 else x


def split_row(x: Any, layout: Iterable[Input]) -> dict[str, Any]:
    """Splits flat rows, which hold several inputs end to end, into a dictionary of those inputs."""
    parts, start = {}, 0
    for each in layout:
        stop = start + math.prod(each.shape)
        parts[each.name], start = x[:, start:stop].reshape(len(x), *each.shape), stop
    return parts
