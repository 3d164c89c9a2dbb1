"""Methods by the name that `--method` takes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxcov.methods import attacks, deephunter, deepstellar, deepxplore, dlfuzz, rnntest, testrnn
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
        name: Method(deephunter.Settings, functools.partial(deephunter.fuzzer, usual))
        for name, usual in deephunter.METHODS.items()
    },
    "dlfuzz": Method(dlfuzz.Settings, dlfuzz.compose),
    "deepstellar": Method(deepstellar.Settings, deepstellar.compose),
    "testrnn": Method(testrnn.Settings, testrnn.compose),
    "rnntest": Method(rnntest.Settings, rnntest.compose),
    **{
        name: Method(attacks.Settings, functools.partial(attacks.compose, name), plots=False)
        for name in attacks.NAMES
    },
}
