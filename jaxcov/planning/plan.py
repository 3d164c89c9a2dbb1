"""Everything that a search needs, loaded and checked before any work starts."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.backends.execution import Execution, ExecutionOptions
from jaxcov.binding.class_order import ClassOrderOptions
from jaxcov.binding.varying import blaming_joined
from jaxcov.core.errors import InputError
from jaxcov.core.options import POSITIVE, SEED, SHARE, Options, option, refuse_unknown, whole
from jaxcov.core.plugins import ORACLE, TASK, Plugin, find_plugin
from jaxcov.coverage.criterion import Criterion
from jaxcov.data.loading import Data
from jaxcov.graph.ops.base import FULL_PRECISION
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec
from jaxcov.methods.auto import GUIDE
from jaxcov.methods.common import Context, in_unit
from jaxcov.methods.registry import find_method
from jaxcov.planning import black_boxes, inputs
from jaxcov.planning.accuracy import SkillOptions
from jaxcov.planning.gates import CoverageGate, FailureGate
from jaxcov.planning.inputs import Inputs, load_inputs
from jaxcov.planning.profiling import ProfileOptions, bind_criteria, has_training
from jaxcov.planning.resume_options import ResumeOptions
from jaxcov.planning.sampling import count_affordable
from jaxcov.plugins.naming import resolve
from jaxcov.search.auto.portfolio import Portfolio
from jaxcov.search.custom_oracles import CustomOracle, MarginOracle
from jaxcov.search.driver import Strategy


@dataclass(frozen=True)
class RunOptions(SkillOptions, CoverageGate, FailureGate):
    seed: int = option(SEED, 0, "Decides every random choice.")
    evaluations: int | None = option(
        whole(1),
        None,
        "Stop after judging this many. Without --seconds, 100,000 for a fuzzer and 100 a seed for auto.",
    )
    seconds: float | None = option(
        POSITIVE, None, "Stop after searching this long; loading and compiling are extra."
    )
    until_coverage: float | None = option(
        SHARE, None, "Stop after the round in which the first model's first criterion reaches this share."
    )
    round_size: int | None = option(
        whole(1),
        None,
        "Seeds, or a fuzzer's mutants, under way before their coverage is known.",
    )
    survey_rows: int | None = option(
        whole(0),
        None,
        "For auto, how many evenly spaced rows the coverage starts from, or 0 for all. By default all, "
        "unless the model is too heavy for --seconds.",
    )


GROUPS: tuple[type[Options], ...] = (
    *inputs.GROUPS,
    ClassOrderOptions,
    ProfileOptions,
    RunOptions,
    ExecutionOptions,
    ResumeOptions,
)


@dataclass(frozen=True)
class Plan(Inputs):
    method: str
    search: Strategy
    criteria: list[dict[str, Criterion]]  # by model, then by name as typed; not fitted yet
    options: RunOptions
    execution: Execution
    unused: list[str]  # given, but without effect

    @property
    def names(self) -> list[str]:
        return [*super().names, *self.search.variants]

    @property
    def compares(self) -> bool:
        """Whether it is `auto`'s comparison of two models."""
        return _compares(self.search)


def _compares(search: Strategy) -> bool:
    return isinstance(search, Portfolio) and len(search.subjects) > 1


def _with_custom_verdicts(search: Strategy, oracle: Plugin | None, loaded: Inputs, chosen: Any) -> Strategy:
    """Returns the search in which the user's oracle decides what fails, or else the user's task."""
    if _compares(search) and (own := oracle or find_plugin(TASK, loaded.task)):
        raise InputError(f"{own} judges one model, so it cannot compare two; leave out --{own.role}")
    if oracle:
        known = search.subjects, search.domain, loaded.data
        return search.with_oracle(CustomOracle.create(oracle.name, oracle.part, search.oracle, *known))
    if not find_plugin(TASK, loaded.task) or loaded.meaning.sequential or loaded.meaning.structured:
        return search
    if getattr(chosen, "oracle", None) == "not_finite":
        return search
    max_gap = np.array(chosen.max_gap or 0.0)
    return search.with_oracle(MarginOracle(search.oracle, max_gap, loaded.meaning, loaded.task))


def make_plan(
    method: str,
    models: Sequence[Spec],
    data: Data,
    labels: Any,
    settings: dict[str, Any],
    *,
    profiled: bool = False,
) -> Plan:
    recipe = find_method(method)
    if own := recipe.choose_defaults(settings):
        settings = resolve(own) | {name: value for name, value in settings.items() if value is not None}
    if oracle := find_plugin(ORACLE, settings.get("oracle")):  # which takes the place of any method's own
        settings = {name: value for name, value in settings.items() if name != "oracle"}
    refuse_unknown(split_preprocessing(settings)[1], *GROUPS, recipe.settings)
    given, run = recipe.settings.among(settings), RunOptions.among(settings)
    loaded = load_inputs(models, data, labels, settings)
    black_boxes.check_settings(method, recipe, loaded.models, settings, profiled=profiled)
    loaded.require_varied()
    loaded = loaded.calibrated()
    has_neurons = not loaded.models[0].is_black_box
    profiled = has_neurons and (profiled or has_training(loaded.data, settings))
    inferred, unit = loaded.inferred, given.bound_unit or given.usual_unit(loaded.inferred)
    relative = in_unit(inferred.domain, unit)
    context = Context(
        loaded.subjects,
        relative or inferred.domain,
        run.seed,
        profiled,
        loaded.models[0],
        loaded.data,
        inferred.choices,
        run.max_failing_seeds is not None,
        run.evaluations,
        calibration=loaded.calibration,
    )
    with blaming_joined(method, loaded.data):
        search, chosen = recipe.compose(context, given)
    black_boxes.check_search(method, search, loaded.models)
    if not has_neurons:
        chosen = dataclasses.replace(chosen, criterion=(GUIDE,))  # which then counts nothing
    search = _with_custom_verdicts(search, oracle, loaded, chosen)
    if given.bound_unit or (relative and given.records_bound):
        chosen = dataclasses.replace(chosen, bound_unit=unit)
    criteria = [bind_criteria(chosen.criterion, subject) for subject in search.covered_subjects]
    search.check_guide(method, *next(iter(criteria[0].items())))
    seeds = len(loaded.data)
    execution = search.choose_execution(seeds, ExecutionOptions.among(settings), run.round_size)
    if context.gated and execution.precision != FULL_PRECISION:
        raise InputError(
            f"--precision={execution.precision} can miss failures, so it cannot earn a pass of "
            "--max_failing_seeds; leave one of them out"
        )
    affordable = seeds if run.min_coverage else count_affordable(loaded, run.seconds)
    usual = search.default_settings(seeds, execution, timed=bool(run.seconds), affordable=affordable)
    run = RunOptions(**usual | run.given())
    in_force = loaded.settings | chosen.given() | run.given() | execution._asdict()
    in_force |= {"oracle": oracle.name} if oracle else {}
    if not has_neurons:
        del in_force["criterion"]
    unused = [name for name in given.given() if name not in (*in_force, "threshold") and name in settings]
    fields = vars(loaded) | {"settings": in_force}
    return Plan(
        **fields,
        method=method.lower(),
        search=search,
        criteria=criteria,
        options=run,
        execution=execution,
        unused=unused,
    )
