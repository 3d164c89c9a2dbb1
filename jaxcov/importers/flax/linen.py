"""Turns a Flax linen module into a pure function whose layers are marked."""

from collections.abc import Callable, Mapping
from typing import Any

import flax
import flax.linen as nn
import jax

from jaxcov.core.errors import InputError
from jaxcov.importers.flax.importing import (
    INFERENCE,
    Pure,
    Variable,
    inference_arguments,
    not_in_inference,
    read_signature,
)
from jaxcov.importers.flax.taps import tap

_MISSING = (
    flax.errors.ScopeParamNotFoundError,
    flax.errors.ScopeVariableNotFoundError,
    flax.errors.ScopeCollectionNotFound,
)


def _intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    if context.method_name == "setup" or context.module.scope is None:
        return method(*args, **kwargs)
    given = (args, kwargs) if context.method_name == "__call__" else None
    return tap(context.module, context.module.path, nn, lambda: method(*args, **kwargs), given)


def pure_linen(module: nn.Module, variables: Mapping[str, Any] | None) -> Pure:
    name = type(module).__name__
    if module.scope is not None:
        module, bound = module.unbind()
        variables = bound if variables is None else variables
    if variables is None:
        raise InputError(
            f"{name} is a linen module, which holds no weights; give (module, variables), or a bound module"
        )
    if not {"params", "batch_stats"} & set(variables):
        variables = {"params": variables}
    leaves, tree = jax.tree.flatten_with_path(nn.unbox(flax.core.unfreeze(dict(variables))))
    # Flax refuses a mode that is given both as an attribute and as an argument.
    modes = {key: value for key, value in INFERENCE.items() if isinstance(getattr(module, key, None), bool)}
    arguments = {key: value for key, value in inference_arguments(module).items() if key not in modes}
    fields: dict[str, Any] = {key: value for key, value in modes.items() if key in vars(module)}
    module = module.clone(**fields)

    signature = read_signature(module)

    def apply(values: list[Any], x: Any) -> tuple[Any, list[Any]]:
        args, kwargs = signature.arguments(x)
        try:
            with nn.intercept_methods(_intercept):
                return module.apply(jax.tree.unflatten(tree, values), *args, **kwargs, **arguments), values
        except flax.errors.InvalidRngError as error:
            raise not_in_inference(name, "draws random numbers") from error
        except flax.errors.ModifyScopeVariableError as error:
            raise not_in_inference(name, "changes its variables") from error
        except _MISSING as error:
            raise InputError(
                f"the variables of {name} are incomplete; give all that init gave, batch_stats too. "
                + str(error).partition(" (https://")[0]
            ) from error

    named = [(tuple(jax.tree_util.keystr((k,), simple=True) for k in path), v) for path, v in leaves]
    return Pure(
        name,
        [Variable(path[1:], v, "/".join(path), path[0] == "params") for path, v in named],
        apply,
        signature,
    )
