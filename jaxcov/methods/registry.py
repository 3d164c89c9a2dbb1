"""Methods by the name that `--method` takes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxcov.methods import deephunter, deepxplore, dlfuzz
from jaxcov.methods.common import Context
from jaxcov.options import Options
from jaxcov.search.fuzz.step import Fuzz
from jaxcov.search.step import Search


class Method(NamedTuple):
    settings: type[Options]
    compose: Callable[[Context, Any], tuple[Search | Fuzz, Any]]  # also gives the settings in force
    plots: bool = True  # its coverage and failures over time


METHODS = {
    "deepxplore": Method(deepxplore.Settings, deepxplore.compose, plots=False),
    **{
        name: Method(deephunter.Settings, functools.partial(deephunter.compose, name))
        for name in deephunter.METHODS
    },
    "dlfuzz": Method(dlfuzz.Settings, dlfuzz.compose),
}
