"""Works out how to call a PyTorch or Flax module that has several named inputs."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input, as_numpy, quote_names


class Signature(NamedTuple):
    """The parameters of a module's `forward` or `__call__` that may take arrays."""

    names: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    takes_keywords: bool = False  # any others too

    @classmethod
    def of(cls, function: Callable[..., Any], ignored: Collection[str] = ()) -> "Signature":
        if schema := getattr(function, "schema", None):  # TorchScript, whose first argument is the module
            arguments = schema.arguments[1:]
            required = (each.name for each in arguments if not each.has_default_value())
            return cls(tuple(each.name for each in arguments), tuple(required))
        every = inspect.signature(function).parameters.values()
        named = [
            p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in ignored
        ]
        required = (each.name for each in named if each.default is each.empty)
        keywords = any(each.kind == each.VAR_KEYWORD for each in every)
        return cls(tuple(each.name for each in named), tuple(required), keywords)

    def takes_by_name(self, names: Collection[str]) -> bool:
        return set(self.required) <= set(names) and (self.takes_keywords or set(names) <= set(self.names))

    def arguments(self, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the arguments for a batch. A dictionary gives keywords, or is the only argument."""
        return ((), dict(x)) if isinstance(x, Mapping) and self.takes_by_name(x) else ((x,), {})

    def read_example(self, example: Any, module: str) -> tuple[tuple[Input, ...], Any]:
        """Returns the module's inputs, and the example: a bare batch for one, or NumPy arrays by name."""
        if not isinstance(example, Mapping):
            if example is not None and len(self.required) > 1:
                raise InputError(
                    f"{module} takes {quote_names(self.required)}; give the example as a dictionary of those"
                )
            return tuple(Input(name, None, "") for name in self.required or self.names[:1]), example
        if len(example) == 1 and len(self.required) < 2:
            ((name, batch),) = example.items()
            return (Input(name, None, ""),), batch
        if not self.takes_by_name(example) and (len(self.required) != 1 or self.required[0] in example):
            raise InputError(
                f"{module} takes {quote_names(self.names)}, but the example holds {quote_names(example)}"
            )
        order = [name for name in dict.fromkeys([*self.names, *example]) if name in example]
        arrays = {name: as_numpy(example[name]) for name in order}
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf" or not array.ndim or not np.size(array):
                raise InputError(f"the example's {name!r} must be a batch, got {array.dtype} {array.shape}")
        return tuple(Input.like(name, array) for name, array in arrays.items()), arrays
