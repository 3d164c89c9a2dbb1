"""Methods by the name that `--method` takes."""

import abc
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxcov.core.plugins import METHOD, choose_part, list_plugins
from jaxcov.methods import attacks, auto, deephunter, deepstellar, deepxplore, dlfuzz, rnntest, testrnn
from jaxcov.methods.common import Context, SearchSettings
from jaxcov.search.driver import Strategy


class Method(abc.ABC):
    """A way to search, as a choice of parts for one of the engines. A subclass must define `compose`.

    `settings` is the dataclass of its flags. `jaxcov.parts` has the engines and their parts.

    >>> import jaxcov
    >>> from jaxcov import parts
    >>> class Steps(jaxcov.Method):
    ...     settings = parts.GradientSettings
    ...     def compose(self, context, given):
    ...         s = given.within({"criterion": "nc", "step": 1, "linf": 8, "steps": 10})
    ...         objective, rule = parts.Loss(context.subjects[0].meaning), parts.Sign(s.step, s.linf)
    ...         own = objective, rule, parts.changed_answer(context, 0), s.steps
    ...         return parts.GradientSearch(context.subjects, context.domain, *own), s
    >>> "linf" in Steps.settings.names()
    True
    """

    settings: type[SearchSettings] = SearchSettings
    plots: bool = True  # its coverage and failures over time
    unguided: Mapping[str, Any] = {}  # the settings of its baseline; none if nothing guides it

    def choose_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns values for settings of any group, which those that were `given` override."""
        return {}

    @abc.abstractmethod
    def compose(self, context: Context, given: Any) -> tuple[Strategy, Any]:
        """Returns the search, and its `settings` as they are in force, with one criterion at least."""


@dataclass
class Published(Method):
    settings: type[SearchSettings] = field()
    function: Callable[[Context, Any], tuple[Strategy, Any]]
    plots: bool = True
    unguided: Mapping[str, Any] = field(default_factory=lambda: {"guided": False})

    def compose(self, context: Context, given: Any) -> tuple[Strategy, Any]:
        return self.function(context, given)


METHODS: dict[str, Method] = {
    "auto": Published(auto.AutoSettings, auto.compose),
    "deepxplore": Published(deepxplore.DeepXploreSettings, deepxplore.compose, plots=False),
    **{
        name: Published(deephunter.DeepHunterSettings, functools.partial(deephunter.compose, usual))
        for name, usual in deephunter.METHODS.items()
    },
    "dlfuzz": Published(dlfuzz.DLFuzzSettings, dlfuzz.compose),
    "deepstellar": Published(deepstellar.DeepStellarSettings, deepstellar.compose),
    "testrnn": Published(testrnn.TestRNNSettings, testrnn.compose, unguided={"generation": "random"}),
    "rnntest": Published(rnntest.RNNTestSettings, rnntest.compose),
    **{
        name: Published(
            attacks.AttackSettings, functools.partial(attacks.compose, name), plots=False, unguided={}
        )
        for name in attacks.NAMES
    },
}


def find_method(name: str) -> Method:
    return choose_part(METHOD, name, METHODS, "--method")


def list_methods() -> dict[str, Method]:
    """Returns the built-in methods and the users'."""
    return METHODS | {plugin.name: plugin.part for plugin in list_plugins(METHOD)}
