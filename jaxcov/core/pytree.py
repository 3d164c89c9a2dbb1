"""The base class of the dataclasses that kernels take as arguments, and a way out of a JAX trace."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar, dataclass_transform

import jax
from flax import struct

T = TypeVar("T")


def outside_trace(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function that needs concrete values, such as an importer, even within the caller's jit."""
    if not isinstance(jax.lax.add(0, 0), jax.core.Tracer):
        return function(*arguments)
    with ThreadPoolExecutor(1) as thread:  # a trace belongs to one thread
        return thread.submit(function, *arguments).result()


@functools.cache  # on first use, since a class that was sent to a worker gets its fields after it is made
def _sort_fields(kind: type) -> tuple[list[str], list[str]]:
    """Returns the traced and the static fields. In a user's class, whole numbers and texts are static."""
    fields, is_own = dataclasses.fields(kind), kind.__module__.startswith("jaxcov.")
    traced = [
        f.name
        for f in fields
        if f.metadata.get("pytree_node", is_own or not isinstance(f.default, int | str))
    ]
    return traced, [field.name for field in fields if field.name not in traced]


@dataclass_transform(field_specifiers=(struct.field,))
class PyTreeNode:
    """A frozen dataclass and a pytree, whose fields are leaves unless `struct.field(pytree_node=False)`.

    It stands in for Flax's class of that name, under which JAX takes the structures of two classes with the
    same fields for equal. A kernel that was compiled for one criterion could then be run for another.
    """

    def __init_subclass__(cls) -> None:
        kind: Any = dataclasses.dataclass(frozen=True)(cls)

        def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
            traced, static = _sort_fields(kind)
            return [getattr(node, name) for name in traced], (cls, *(getattr(node, name) for name in static))

        def unflatten(settings: tuple[Any, ...], children: Any) -> Any:
            traced, static = _sort_fields(kind)
            return cls(**dict(zip((*static, *traced), (*settings[1:], *children), strict=True)))

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
