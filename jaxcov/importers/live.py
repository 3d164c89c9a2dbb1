"""Models that are Python objects: PyTorch and Flax modules, and functions that return them."""

import importlib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.graph.model_builder import ModelBuilder
from jaxcov.importers.signatures import Signature

_FRAMEWORKS = ("flax.linen", "flax.nnx", "torch.nn")


def is_factory(spec: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", spec)) and not Path(spec).exists()


def call_factory(spec: str) -> Any:
    """What the function package.module:function returns. The working folder is searched last.

    The name may also be that of a module, or of a tuple, that is made already.
    """
    module, _, function = spec.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found: Any = importlib.import_module(module.removesuffix(".py"))
        for name in function.split("."):
            found = getattr(found, name)
        is_made = isinstance(found, tuple) or any(_is(found, package, "Module") for package in _FRAMEWORKS)
        return found if is_made else found()
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise InputError(f"--model={spec} failed with {type(error).__name__}: {error}") from error


def _is(value: object, package: str, name: str) -> bool:
    """Without importing the package, since an instance cannot exist before it is imported."""
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


@dataclass(frozen=True)
class Live:
    name: str
    module: Any  # PyTorch's, or Flax's as a `Pure`
    example: Any

    @property
    def is_torch(self) -> bool:
        return _is(self.module, "torch.nn", "Module")


def _is_nested(part: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Mapping) for value in part.values())


def _are_variables(part: Any, module: Any) -> bool:
    """Tells variables from an example, which is a flat dictionary under the names of parameters."""
    if not isinstance(part, Mapping):
        return False
    is_linen = _is(module, "flax.linen", "Module") and callable(module)
    return _is_nested(part) or (is_linen and set(part).isdisjoint(Signature.of(module.__call__).names))


def taken_apart(spec: Any) -> Live:
    """From a module, or a tuple of it with its variables, an example or both."""
    module, *rest = spec if isinstance(spec, tuple) and spec else (spec,)
    if isinstance(module, Live):
        return module
    variables = [part for part in rest if _are_variables(part, module)]
    if len(variables) > 1 or (variables and getattr(module, "scope", None) is not None):
        variables = [part for part in variables if _is_nested(part)] or variables[: len(variables) - 1]
    examples = [part for part in rest if part is not None and not any(part is each for each in variables)]
    if max(len(variables), len(examples)) > 1:
        raise InputError("a module may come with one example batch and, for Flax linen, one set of variables")
    example, name = examples[0] if examples else None, type(module).__name__
    if _is(module, "flax.linen", "Module"):
        from jaxcov.importers.flax.linen import pure_linen

        return Live(name, pure_linen(module, variables[0] if variables else None), example)
    if variables:
        raise InputError(f"only a Flax linen module takes variables, got a {name}")
    if _is(module, "flax.nnx", "Module"):
        from jaxcov.importers.flax.nnx import pure_nnx

        return Live(name, pure_nnx(module), example)
    if _is(module, "torch.nn", "Module"):
        return Live(name, module, example)
    hint = "; save a Keras model with model.save('NAME.keras')" * _is(module, "keras", "Model")
    raise InputError(
        f"a model is a path, a zoo name, a jaxcov.Model, or a PyTorch or Flax module, got a {name}{hint}"
    )


def open_live(spec: Any) -> tuple[ModelBuilder, str]:
    """From what `taken_apart` takes. Also gives the module's name."""
    from jaxcov.importers.writing.modules import defer_tying

    live = taken_apart(spec)
    return _import_module(live)._replace(tying=defer_tying(live)), live.name


def _import_module(live: Live) -> ModelBuilder:
    if live.is_torch:
        from jaxcov.importers.torch.exporting import open_torch

        return open_torch(live.module, live.example)
    from jaxcov.importers.flax.importing import open_flax

    return open_flax(live.module, live.example)
