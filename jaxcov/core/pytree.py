"""The base class of the dataclasses that kernels take as arguments."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax
from flax import struct


@dataclass_transform(field_specifiers=(struct.field,))
class PyTreeNode:
    """A frozen dataclass and a pytree, whose fields are leaves unless `struct.field(pytree_node=False)`.

    It stands in for Flax's class of that name, under which JAX takes the structures of two classes with the
    same fields for equal. A kernel that was compiled for one criterion could then be run for another.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        traced = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        static = [field.name for field in fields if field.name not in traced]

        def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(node, name) for name in traced], (cls, *(getattr(node, name) for name in static))

        def unflatten(settings: tuple[Any, ...], children: Any) -> Any:
            return cls(**dict(zip((*static, *traced), (*settings[1:], *children), strict=True)))

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
