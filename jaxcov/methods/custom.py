"""A method that a user has written as one function, which chooses the settings of another method."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.core.options import FINITE, SWITCH, TEXT, option, whole
from jaxcov.methods.common import Context
from jaxcov.methods.registry import Method, find_method
from jaxcov.search.driver import Strategy

_KINDS = {bool: SWITCH, int: whole(-(2**63)), float: FINITE, str: TEXT}


@dataclasses.dataclass
class FunctionMethod(Method):
    """The function's keywords are the method's own flags."""

    function: Callable[..., Mapping[str, Any]]
    base: str = "deephunter"

    def __post_init__(self) -> None:
        base = find_method(self.base)
        self.plots, self.unguided = base.plots, base.unguided
        for name, default in self.own_defaults.items():
            if type(default) not in _KINDS:
                raise InputError(f"a method's setting {name} needs a number, a flag or a text as its default")

    @property
    def own_defaults(self) -> dict[str, Any]:
        return {name: each.default for name, each in inspect.signature(self.function).parameters.items()}

    @property
    def settings(self) -> Any:  # type: ignore[override]
        fields = [
            (name, Any, option(_KINDS[type(default)], default, "A setting of a plug-in method."))
            for name, default in self.own_defaults.items()
        ]
        return dataclasses.make_dataclass(
            "Own", fields, bases=(find_method(self.base).settings,), frozen=True
        )

    def choose_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        parsed = self.settings.among({name: given.get(name) for name in self.own_defaults})
        own = {name: getattr(parsed, name) for name in self.own_defaults}
        if not isinstance(chosen := self.function(**own), Mapping):
            raise InputError(f"a method's function must return a dictionary of settings, but gave {chosen!r}")
        return find_method(self.base).choose_defaults({**chosen, **given}) | dict(chosen) | own

    def compose(self, context: Context, given: Any) -> tuple[Strategy, Any]:
        base = find_method(self.base)
        search, chosen = base.compose(context, base.settings.among(given.given()))
        own = {name: getattr(given, name) for name in self.own_defaults}
        return search, self.settings(**own | chosen.given())
