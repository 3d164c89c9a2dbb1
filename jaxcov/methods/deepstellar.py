"""DeepStellar's guided testing (Du et al., ESEC/FSE 2019): DeepHunter's loop, under the chain's criteria.

docs/deepstellar.md lists where this departs from the paper and from its program, and why.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from jaxcov.core.options import one_of, option
from jaxcov.methods import deephunter
from jaxcov.methods.common import Context
from jaxcov.search.fuzz.strategy import Fuzz

_USUAL: dict[str, Any] = {
    "criterion": ("btcov:k=3,m=10", "bscov:k=3,m=10"),
    "scheduler": "deepstellar",
    "grouping": "code",
    "beta": 0.3,
}
_UNROLLED = "unrolled:t=0.5"
_BASELINES: dict[str, dict[str, Any]] = {
    "random": {"scheduler": "uniform", "guided": False},
    "seeds": {"scheduler": "seeds", "guided": False},
    "deeptest": {"scheduler": "deeptest"},
}


@dataclass(frozen=True)
class DeepStellarSettings(deephunter.DeepHunterSettings):
    baseline: str | None = option(
        one_of(*_BASELINES),
        None,
        "deepstellar's rivals: random queues every mutant, seeds mutates the seeds alone, and deeptest "
        "follows the unrolled network's neurons.",
    )


def compose(context: Context, given: DeepStellarSettings) -> tuple[Fuzz, DeepStellarSettings]:
    """Returns the fuzzer, and the settings in force."""
    criteria = given.criterion or _USUAL["criterion"]
    if given.baseline == "deeptest" and not criteria[0].lower().startswith("unrolled"):
        given = dataclasses.replace(given, criterion=(_UNROLLED, *criteria))
    return deephunter.compose(
        _USUAL | _BASELINES.get(given.baseline or "", {}), context, given, "deepstellar"
    )
