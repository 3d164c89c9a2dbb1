"""A pytest plug-in that checks the shapes and dtypes in jaxcov's annotations at each call or trace.

mypy checks the other types. JAX takes NumPy's arrays for its own, so either kind passes for the other.
The fields of dataclasses are not checked, since JAX rebuilds pytrees with batches and placeholders in them.
"""

import inspect
from typing import Any, get_args

import beartype
import jaxtyping

_jaxtyped = jaxtyping.jaxtyped
_FIRST_ITEMS = beartype.BeartypeConf(is_random=False)  # by default it checks a random item of each list


def _find_arrays(hint):
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        return [hint]
    return [array for part in get_args(hint) for array in _find_arrays(part)]


def check_shapes(function):
    """Has beartype check those annotations of the function that hold arrays."""
    for name, hint in function.__annotations__.items():
        arrays = _find_arrays(hint)
        function.__annotations__[name] = hint if arrays else Any
        for array in arrays:
            array.array_type = Any
    return beartype.beartype(function, conf=_FIRST_ITEMS)


def _wrap_if_shaped(*, typechecker):
    """Stands in for `jaxtyped`, which the import hook would put on every function and class."""

    def wrap(target):
        shaped = inspect.isfunction(target) and any(map(_find_arrays, target.__annotations__.values()))
        return _jaxtyped(target, typechecker=typechecker) if shaped else target

    return wrap


jaxtyping.jaxtyped = _wrap_if_shaped
jaxtyping.install_import_hook("jaxcov", f"{__name__}.check_shapes")
