"""Methods by the name that `--method` takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxcov.methods import deepxplore
from jaxcov.options import Options
from jaxcov.search.step import Search


class Method(NamedTuple):
    settings: type[Options]
    compose: Callable[
        ..., tuple[Search, Any]
    ]  # (subjects, domain, settings) to a search and the settings in force


METHODS = {"deepxplore": Method(deepxplore.Settings, deepxplore.compose)}
