"""Everything that a search needs, loaded and checked before any work starts."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxcov.coverage.criterion import Criterion
from jaxcov.data.loading import Data
from jaxcov.errors import InputError, choose
from jaxcov.methods.registry import METHODS
from jaxcov.models.loading import Spec
from jaxcov.models.preprocessing import split_preprocessing
from jaxcov.options import POSITIVE, SEED, Options, option, refuse_unknown, whole
from jaxcov.runs import inputs
from jaxcov.runs.accuracy import SkillOptions
from jaxcov.runs.inputs import Inputs, load_inputs
from jaxcov.runs.profiling import ProfileOptions, bound_criteria
from jaxcov.search.gradient import default_round_size
from jaxcov.search.step import Search


@dataclass(frozen=True)
class RunOptions(SkillOptions):
    seed: int = option(SEED, 0, "Decides every random choice.")
    evaluations: int | None = option(whole(1), None, "Stop after judging this many inputs.")
    seconds: float | None = option(
        POSITIVE, None, "Stop after searching this long; loading and compiling are extra."
    )
    round_size: int | None = option(whole(1), None, "Seeds between two updates of the coverage tables.")


GROUPS: tuple[type[Options], ...] = (*inputs.GROUPS, ProfileOptions, RunOptions)


@dataclass(frozen=True)
class Plan(Inputs):
    method: str
    search: Search
    criteria: list[dict[str, Criterion]]  # by model, then by name as typed; not fitted yet
    options: RunOptions
    unused: list[str]  # given, but without effect


def make_plan(method: str, models: Sequence[Spec], data: Data, labels: Any, settings: dict[str, Any]) -> Plan:
    recipe = choose("--method", method, METHODS)
    refuse_unknown(split_preprocessing(settings)[1], *GROUPS, recipe.settings)
    given, run = recipe.settings.among(settings), RunOptions.among(settings)
    loaded = load_inputs(models, data, labels, settings)
    search, chosen = recipe.compose(loaded.subjects, loaded.inferred.domain, given)
    criteria = [bound_criteria(chosen.criterion, subject) for subject in loaded.subjects]
    if not criteria[0][chosen.criterion[0]].by_neuron:
        raise InputError(
            f"--criterion={chosen.criterion[0]} names no neurons, so it cannot guide {method}; "
            "give another before it"
        )
    run = dataclasses.replace(run, round_size=run.round_size or default_round_size(search, len(loaded.data)))
    in_force = loaded.settings | chosen.given() | run.given()
    unused = [name for name in given.given() if name not in (*in_force, "threshold")]
    fields = vars(loaded) | {"settings": in_force}
    return Plan(**fields, method=method.lower(), search=search, criteria=criteria, options=run, unused=unused)
