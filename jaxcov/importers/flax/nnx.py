"""Turns a Flax NNX module into a pure function whose layers are marked."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxcov.importers.flax.importing import INFERENCE, Pure, Variable, inference_arguments, read_signature
from jaxcov.importers.flax.taps import tap

_NOT_WEIGHTS = nnx.Any(nnx.RngState, nnx.Intermediate)


@functools.cache
def _make_tapped_class(kind: type, path: tuple[Any, ...], pytree: bool) -> type:
    """Returns a subclass whose methods mark their results, since NNX has no interceptors."""

    def method(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(kind, name))
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(getattr(super(subclass, self), name), *args, **kwargs)
            return tap(self, path, nnx, run, (args, kwargs) if name == "__call__" else None)

        return call

    def is_tapped(name: str) -> bool:
        own = not name.startswith("_") and not hasattr(nnx.Module, name)
        return name == "__call__" or (own and inspect.isfunction(inspect.getattr_static(kind, name)))

    methods = {name: method(name) for name in filter(is_tapped, dir(kind))}
    subclass: Any = types.new_class(kind.__name__, (kind,), {"pytree": pytree}, lambda it: it.update(methods))
    return subclass


def pure_nnx(module: nnx.Module) -> Pure:
    name, arguments, module = type(module).__name__, inference_arguments(module), nnx.clone(module)
    rngs = inspect.signature(module.__call__).parameters.get("rngs")
    signature = read_signature(module)
    module.eval()
    for path, part in list(nnx.iter_modules(module)):
        if isinstance(part, nnx.List | nnx.Dict):
            continue
        for key, value in INFERENCE.items():
            if isinstance(vars(part).get(key), bool):
                setattr(part, key, value)
        # A clone shares plain containers, to which the module's code may add.
        vars(part).update({k: v.copy() for k, v in vars(part).items() if type(v) in (list, dict, set)})
        pytree = not jax.tree_util.all_leaves([part])
        object.__setattr__(part, "__class__", _make_tapped_class(type(part), tuple(path), pytree))
    structure, (others, state) = nnx.graphdef(module), nnx.state(module, _NOT_WEIGHTS, ...)
    tree, variables = jax.tree.structure(state), []
    for path, each in nnx.to_flat_state(state):
        keys, leaves = tuple(map(str, path)), jax.tree.leaves(each)
        for index, leaf in enumerate(leaves):
            stored = "/".join(keys) + (f"/{index}" if len(leaves) > 1 else "")
            variables.append(Variable(keys, leaf, stored, isinstance(each, nnx.Param)))

    def apply(values: list[Any], x: Any) -> tuple[Any, list[Any]]:
        args, kwargs = signature.arguments(x)
        fresh: Any = nnx.merge(structure, others, jax.tree.unflatten(tree, values), copy=True)
        keys = {"rngs": nnx.Rngs(0)} if rngs and rngs.default is rngs.empty else {}
        result = fresh(*args, **kwargs, **arguments, **keys)
        after = dict(nnx.to_flat_state(nnx.state(fresh)))
        return result, jax.tree.leaves([after[path] for path, _ in nnx.to_flat_state(state)])

    return Pure(name, variables, apply, signature, has_rngs=True)
