"""Turns the parts that a caller passed into names, which is all that a job's settings hold."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax

from jaxcov.core.errors import InputError
from jaxcov.core.plugins import CRITERION, Plugin, activate, find_plugin, list_plugins
from jaxcov.coverage.registry import spell_settings
from jaxcov.graph.host_call import blaming_black_boxes
from jaxcov.plugins.loading import load_plugins
from jaxcov.plugins.roles import ROLES, as_plugin

P = ParamSpec("P")
T = TypeVar("T")

_ROLE_OF = {keyword: role for role, entry in ROLES.items() for keyword in entry.keywords}
_UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def _is_several(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | type)


def _find_named(role: str, value: Any) -> Iterator[Plugin]:
    """Yields the plug-ins that a setting names."""
    for text in value if _is_several(value) else [value]:
        if isinstance(text, str):
            names = [text.partition(":")[0]] if role == CRITERION else text.split(",")
            yield from filter(None, (find_plugin(role, name.strip()) for name in names))


def list_used(settings: Mapping[str, Any]) -> list[Plugin]:
    """Returns the plug-ins that these settings name."""
    named = (_find_named(_ROLE_OF[key], value) for key, value in settings.items() if key in _ROLE_OF)
    return list(dict.fromkeys(plugin for each in named for plugin in each))


def split_part(role: str, part: Any) -> tuple[Plugin, str]:
    """Returns a part's plug-in, and the settings that follow its name if it is a criterion's instance."""
    plugin, settings = as_plugin(role, part), ""
    if role == CRITERION and plugin is not part:
        plugin.part, settings = spell_settings(plugin.part)
    return plugin, settings


def name_parts(role: str, value: Any) -> Any:
    """Returns a setting with a name in place of each part, and makes all that it names ready to run."""
    passed: dict[str, str] = {}

    def name(part: Any) -> Any:
        if part is None or isinstance(part, str):
            return part
        plugin, settings = split_part(role, part)
        activate(plugin)
        if passed.setdefault(plugin.name, plugin.sha256) != plugin.sha256:
            raise InputError(f"two different parts are both {plugin}; give each a name of its own")
        return plugin.name + settings

    value = list(value) if _is_several(value) else value
    for plugin in list(_find_named(role, value)):
        activate(plugin)
    return list(map(name, value)) if _is_several(value) else name(value)


def resolve(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Loads `plugin`, and returns the other settings with names in place of parts."""
    load_plugins(settings.get("plugin"))
    return {
        key: name_parts(_ROLE_OF[key], value) if key in _ROLE_OF else value
        for key, value in settings.items()
        if key != "plugin"
    }


@contextlib.contextmanager
def blaming_plugins() -> Iterator[None]:
    """Turns an error that arose in a plug-in's code into a message that names the part and the line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        owners = {code: each for each in list_plugins() if each.sha256 for code in each.hash_code().code}
        frames = traceback.walk_tb(error.__traceback__)
        if not (own := [(frame.f_code, line) for frame, line in frames if frame.f_code in owners]):
            # A function with the wrong parameters is never entered, so only the message names it.
            called = [each for code, each in owners.items() if str(error).startswith(f"{code.co_qualname}()")]
            if not (called and isinstance(error, TypeError)):
                raise
            part = called[-1]
            guide = ROLES[part.role].base.__name__ if isinstance(part.source, type) else f"as_{part.role}"
            raise InputError(f"{part} has the wrong parameters: {error}; see help(jaxcov.{guide})") from error
        (code, line), cause = own[-1], str(error).strip().partition("\n")[0]
        where = f"{owners[own[0][0]]} failed at {Path(code.co_filename).name}:{line}"
        advice = ""
        if isinstance(error, _UNTRACEABLE):
            advice = ". It is compiled, so write it in jax.numpy, with jnp.where in place of if"
        raise InputError(f"{where} with {type(error).__name__}: {cause.rstrip('.')}{advice}") from error


def accepts_plugins(job: Callable[P, T]) -> Callable[P, T]:
    """Lets a public function take `plugin=`, and parts as objects wherever it takes their names."""
    positional = list(inspect.signature(job).parameters)

    @functools.wraps(job)
    def run(*args: Any, **keywords: Any) -> T:
        keywords = resolve(keywords)
        named = [
            name_parts(_ROLE_OF[key], value) if key in _ROLE_OF else value
            for key, value in zip(positional, args, strict=False)
        ]
        with blaming_plugins(), blaming_black_boxes():
            return job(*named, *args[len(named) :], **keywords)

    return run
