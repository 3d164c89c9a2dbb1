"""Methods by the name that `--method` takes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxcov.methods import attacks, auto, deephunter, deepstellar, deepxplore, dlfuzz, rnntest, testrnn
from jaxcov.methods.common import Context, SearchSettings
from jaxcov.search.driver import Strategy


class Method(NamedTuple):
    settings: type[SearchSettings]
    compose: Callable[[Context, Any], tuple[Strategy, Any]]  # also gives the settings in force
    plots: bool = True  # its coverage and failures over time
    unguided: Mapping[str, Any] = {"guided": False}  # the settings of its baseline; none if nothing guides it


METHODS = {
    "auto": Method(auto.Settings, auto.compose),
    "deepxplore": Method(deepxplore.Settings, deepxplore.compose, plots=False),
    **{
        name: Method(deephunter.Settings, functools.partial(deephunter.fuzzer, usual))
        for name, usual in deephunter.METHODS.items()
    },
    "dlfuzz": Method(dlfuzz.Settings, dlfuzz.compose),
    "deepstellar": Method(deepstellar.Settings, deepstellar.compose),
    "testrnn": Method(testrnn.Settings, testrnn.compose, unguided={"generation": "random"}),
    "rnntest": Method(rnntest.Settings, rnntest.compose),
    **{
        name: Method(attacks.Settings, functools.partial(attacks.compose, name), plots=False, unguided={})
        for name in attacks.NAMES
    },
}
