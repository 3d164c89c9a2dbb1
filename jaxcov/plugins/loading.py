"""Imports the modules that `--plugin` names, and registers the parts in them."""

import importlib
import inspect
import os
import sys
import types
from pathlib import Path
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.core.plugins import Plugin, activate, register
from jaxcov.plugins.roles import as_plugin, find_role, wrap_instance


def _import(spec: str) -> types.ModuleType:
    """Takes a module's name or its path. The working folder is searched last."""
    path = Path(spec).expanduser().absolute()
    is_path = spec.endswith(".py") or os.sep in spec
    if is_path and not path.exists():
        raise InputError(f"--plugin={spec} does not exist")
    if (folder := str(path.parent if is_path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(path.stem if is_path else spec)
    except InputError as error:
        raise InputError(f"--plugin={spec}: {error}") from None
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise InputError(f"--plugin={spec} failed with {type(error).__name__}: {error}") from error
    if is_path and not Path(module.__file__ or "").resolve().is_relative_to(path.resolve()):
        raise InputError(f"--plugin={spec} has the name of another module, {module.__file__}; rename it")
    return module


def _list_parts(module: types.ModuleType) -> list[Plugin]:
    """Returns its decorated functions, its subclasses of the base classes, and its instances of those."""
    found = []
    for name, value in vars(module).items():
        if isinstance(value, Plugin):
            found.append(value)
        elif (role := find_role(value)) and not name.startswith("_"):
            kind = value if isinstance(value, type) else type(value)
            if value is not kind:
                found.append(wrap_instance(role, value, name))
            elif not kind.__module__.startswith("jaxcov.") and _can_be_made(kind):
                found.append(wrap_instance(role, kind))
    return found


def _can_be_made(kind: type) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    return not inspect.isabstract(kind) and all(each.default is not each.empty for each in parameters)


def load_plugins(given: Any) -> None:
    """Registers the parts of one module or several, given by name, path or object, or single parts."""
    for each in given if isinstance(given, list | tuple) else [given]:
        if role := find_role(each):
            activate(as_plugin(role, each))
        elif isinstance(each, str | os.PathLike | types.ModuleType):
            module = each if isinstance(each, types.ModuleType) else _import(os.fspath(each))
            if not (parts := _list_parts(module)):
                raise InputError(
                    f"--plugin={module.__name__} holds no decorated function and no subclass of a base class"
                )
            for part in parts:
                register(part)
        elif each is not None:
            raise InputError(f"--plugin takes modules, by name or path, or parts; got {each!r}")
