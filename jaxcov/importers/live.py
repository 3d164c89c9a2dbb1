"""Models that are Python objects: Keras models, PyTorch and Flax modules, and functions that return them."""

import importlib
import re
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import is_instance
from jaxcov.graph.model import Model
from jaxcov.graph.model_builder import ModelBuilder
from jaxcov.importers.black_box.estimators import is_estimator
from jaxcov.importers.huggingface.files import is_hub_spec
from jaxcov.importers.huggingface.opening import is_live_spec
from jaxcov.importers.signatures import Signature

_FRAMEWORKS = ("flax.linen", "flax.nnx", "torch.nn")


def is_factory(spec: str) -> bool:
    is_named = re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", spec) and not is_hub_spec(spec)
    return bool(is_named) and not Path(spec).exists()


def call_factory(spec: str) -> Any:
    """Calls the function package.module:function, and returns its model. The working folder is searched last.

    The name may also be that of a module, or of a tuple, that is made already.
    """
    module, _, function = spec.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found: Any = importlib.import_module(module.removesuffix(".py"))
        for name in function.split("."):
            found = getattr(found, name)
        is_made = (
            isinstance(found, tuple | Model)
            or is_live_spec(found)
            or any(is_instance(found, package, "Module") for package in _FRAMEWORKS)
        )
        return found if is_made or is_keras(found) or is_estimator(found) else found()
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise InputError(f"--model={spec} failed with {type(error).__name__}: {error}") from error


def is_keras(value: object) -> bool:
    return any(is_instance(value, package, "Model") for package in ("keras", "tf_keras"))


@dataclass(frozen=True)
class Live:
    name: str
    module: Any  # Keras's, PyTorch's, or Flax's as a `Pure`
    example: Any

    @property
    def is_torch(self) -> bool:
        return is_instance(self.module, "torch.nn", "Module")


def _is_nested(part: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Mapping) for value in part.values())


def _are_variables(part: Any, module: Any) -> bool:
    """Tells variables from an example, which is a flat dictionary under the names of parameters."""
    if not isinstance(part, Mapping):
        return False
    is_linen = is_instance(module, "flax.linen", "Module") and callable(module)
    return _is_nested(part) or (is_linen and set(part).isdisjoint(Signature.of(module.__call__).names))


def unpack_module(spec: Any) -> Live:
    """Unpacks a module, or a tuple of a module with its variables, an example or both."""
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
    if is_instance(module, "flax.linen", "Module"):
        from jaxcov.importers.flax.linen import pure_linen

        return Live(name, pure_linen(module, variables[0] if variables else None), example)
    if variables:
        raise InputError(f"only a Flax linen module takes variables, got a {name}")
    if is_instance(module, "flax.nnx", "Module"):
        from jaxcov.importers.flax.nnx import pure_nnx

        return Live(name, pure_nnx(module), example)
    if is_keras(module):
        return Live(module.name, module, example)
    if is_instance(module, "torch.nn", "Module"):
        return Live(name, module, example)
    raise InputError(
        f"a model is a path, a zoo name, a jaxcov.Model, or a Keras, PyTorch or Flax model, got a {name}"
        + ("; jaxcov.black_box makes a model of any function" if callable(module) else "")
    )


def _open_keras(model: Any) -> ModelBuilder:
    """Imports a Keras model from the file that it saves, so that one importer serves both."""
    from jaxcov.importers.keras.container import read_keras
    from jaxcov.importers.keras.reading import open_keras

    if not model.built:
        raise InputError(f"the Keras model {model.name} has no weights yet; call it on a batch first")
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save(path := Path(folder, "model.keras"))
        except Exception as error:  # the user's layers may raise anything
            raise InputError(f"Keras cannot save {model.name}: {type(error).__name__}: {error}") from error
        return open_keras(Path(model.name), None, read_keras(path), model)


def open_live(spec: Any) -> tuple[ModelBuilder, str]:
    """Imports whatever `unpack_module` takes, and returns its builder and its name."""
    from jaxcov.importers.writing.modules import defer_tying

    live = unpack_module(spec)
    if is_keras(live.module):
        return _open_keras(live.module), live.name
    return _import_module(live)._replace(tying=defer_tying(live)), live.name


def _import_module(live: Live) -> ModelBuilder:
    if live.is_torch:
        from jaxcov.importers.torch.exporting import open_torch

        return open_torch(live.module, live.example)
    from jaxcov.importers.flax.importing import open_flax

    return open_flax(live.module, live.example)
