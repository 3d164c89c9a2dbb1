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
    "auto": Method(auto.AutoSettings, auto.compose),
    "deepxplore": Method(deepxplore.DeepXploreSettings, deepxplore.compose, plots=False),
    **{
        name: Method(deephunter.DeepHunterSettings, functools.partial(deephunter.fuzzer, usual))
        for name, usual in deephunter.METHODS.items()
    },
    "dlfuzz": Method(dlfuzz.DLFuzzSettings, dlfuzz.compose),
    "deepstellar": Method(deepstellar.DeepStellarSettings, deepstellar.compose),
    "testrnn": Method(testrnn.TestRNNSettings, testrnn.compose, unguided={"generation": "random"}),
    "rnntest": Method(rnntest.RNNTestSettings, rnntest.compose),
    **{
        name: Method(
            attacks.AttackSettings, functools.partial(attacks.compose, name), plots=False, unguided={}
        )
        for name in attacks.NAMES
    },
}
