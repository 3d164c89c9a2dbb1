"""The parts that users have written, by role and name.

Settings hold only names, so that they can be stored. A name means the plug-in that was last defined,
loaded or passed under it. `jaxcov.plugins` does that, and the folders before it only look names up.
"""

import dataclasses
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxcov.core.code_hash import CodeHash, is_installed
from jaxcov.core.errors import InputError

CRITERION, MUTATION, ORACLE, CONSTRAINT = "criterion", "mutation", "oracle", "constraint"
SCHEDULER, OPERATOR, TASK, METHOD, LAYER = "scheduler", "operator", "task", "method", "layer"


@dataclasses.dataclass(eq=False, repr=False)
class Plugin:
    """A user's part with its name. A decorator returns one, which can still be called as the function."""

    role: str
    name: str
    part: Any  # an instance of the role's base class
    source: Callable[..., Any]  # the user's function or class
    # As of the last `activate`.
    sha256: str = dataclasses.field(default="", compare=False)
    modules: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.source(*args, **keywords)

    def __repr__(self) -> str:
        return f"the {self.role} {self.name}"

    @property
    def module(self) -> str:
        """The name of the module in which it was written."""
        function = inspect.unwrap(getattr(self.source, "func", self.source))
        return getattr(function, "__module__", None) or "__main__"

    @property
    def origin(self) -> str | None:
        """What `--plugin` must be given to load it, unless it was written in a script or a notebook."""
        if self.module == "__main__":
            return None
        file = getattr(sys.modules.get(self.module), "__file__", None)
        is_loose = file and "." not in self.module and not is_installed(self.module)
        return str(file).removesuffix("/__init__.py") if is_loose else self.module

    def hash_code(self, root: Any = None) -> CodeHash:
        return CodeHash(self.part if root is None else root, self.module.partition(".")[0])


_ACTIVE: dict[tuple[str, str], Plugin] = {}
_BY_HASH: dict[tuple[str, str], Plugin] = {}  # the latest, so that a run replays after its name is reused
_REMEMBERED = 256
_TRACED: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()  # each source's hash


def register(plugin: Plugin) -> None:
    """Makes its name mean this plug-in."""
    earlier, _ACTIVE[plugin.role, plugin.name] = _ACTIVE.get((plugin.role, plugin.name)), plugin
    if plugin.role == TASK and earlier and earlier.sha256 and earlier.part != plugin.part:
        jax.clear_caches()  # a kernel knows a model's task by its name alone


def activate(plugin: Plugin) -> Plugin:
    """Registers a plug-in that is about to run, and hashes its code as it is now."""
    register(plugin)
    whole, source = plugin.hash_code(), plugin.hash_code(plugin.source).sha256
    if _TRACED.setdefault(plugin.source, source) != source:
        jax.clear_caches()  # JAX would keep the value that a global had when the code was first traced
        _TRACED[plugin.source] = source
    plugin.sha256, plugin.modules = whole.sha256, frozenset(whole.modules)
    _BY_HASH.pop((plugin.role, plugin.sha256), None)
    _BY_HASH[plugin.role, plugin.sha256] = plugin
    if len(_BY_HASH) > _REMEMBERED:
        del _BY_HASH[next(iter(_BY_HASH))]
    return plugin


def find_plugin(role: str, name: Any) -> Plugin | None:
    return _ACTIVE.get((role, name.lower())) if isinstance(name, str) else None


def find_by_hash(role: str, sha256: str) -> Plugin | None:
    return _BY_HASH.get((role, sha256))


def list_plugins(role: str | None = None) -> Iterator[Plugin]:
    return (plugin for plugin in list(_ACTIVE.values()) if role in (None, plugin.role))


def choose_part(role: str, name: str, built_in: Mapping[str, Any], what: str | None = None) -> Any:
    """Returns the built-in entry or the user's part of that name, or raises an error that lists both."""
    if (key := str(name).lower()) in built_in:
        return built_in[key]
    if plugin := find_plugin(role, key):
        return plugin.part
    names = ", ".join([*built_in, *(plugin.name for plugin in list_plugins(role))])
    raise InputError(f"unknown {what or role} {name!r}; choose from {names}, or load your own with --plugin")


def require_shape(who: str, what: str, value: Any, shape: tuple[int | None, ...], kinds: str = "biuf") -> Any:
    """Returns a plug-in's result if it is an array of that shape, in which None stands for any length."""
    got = getattr(value, "shape", None)
    fits = got is not None and len(got) == len(shape)
    if fits and all(n in (None, m) for n, m in zip(shape, value.shape, strict=True)):
        kind = "f" if jax.dtypes.issubdtype(value.dtype, jax.numpy.floating) else value.dtype.kind
        if kind in kinds:
            return value
    described = f"a {type(value).__name__}" if got is None else f"{value.dtype} of shape {tuple(got)}"
    raise InputError(
        f"{who} must return {what}, of shape {str(shape).replace('None', 'k')}, but gave {described}"
    )


def require_same_form(who: str, before: Any, after: Any) -> None:
    """Refuses a new state that a compiled loop could not carry in place of the old one."""

    def describe(state: Any) -> Any:
        shapes = jax.eval_shape(lambda same: same, state)
        return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", shapes)

    if describe(before) != describe(after):
        raise InputError(
            f"{who} must keep the form of its state, {describe(before)}, but gave {describe(after)}"
        )


def name_function(function: Any) -> str:
    """Returns the name of the plug-in that was made from a function, or else the function's own."""
    own = (plugin.name for plugin in list_plugins() if plugin.source is function)
    return next(own, getattr(function, "__name__", ""))
