"""The commands that a sweep can run, behind one signature."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxcov.core.errors import InputError
from jaxcov.core.options import TEXTS, Options, refuse_unknown
from jaxcov.core.plugins import LAYER, ORACLE, Plugin, activate, find_plugin, list_plugins
from jaxcov.core.terminal import Terminal
from jaxcov.coverage.registry import parse_criterion
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec, list_specs, open_model
from jaxcov.jobs import coverage_job
from jaxcov.jobs import prioritize as ranking
from jaxcov.jobs.detection import job as detection
from jaxcov.jobs.generate import generate
from jaxcov.jobs.measure import measure
from jaxcov.jobs.mutate import settings as mutation_settings
from jaxcov.jobs.mutate.job import mutate
from jaxcov.jobs.mutate.mutation_job import MutationJob
from jaxcov.jobs.sweep.grid import Keywords
from jaxcov.methods.registry import find_method
from jaxcov.planning import plan
from jaxcov.planning.gates import CoverageGate
from jaxcov.planning.inputs import Inputs, load_inputs
from jaxcov.planning.profiling import Source, open_profile
from jaxcov.plugins.naming import list_used, resolve

GENERATE = "generate"

_RESERVED = ("out", "verbose", "resume", "save_profile", "subset", "detector")


class PerModel(tuple[Any, ...]):
    """Values of `divide`, `mean`, `std` or `bgr`, one for each model."""


class Call(NamedTuple):
    """A point's keywords, sorted for a command's function."""

    specs: list[tuple[Spec, dict[str, Any]]]  # each with its preprocessing
    data: Any
    labels: Any
    own: dict[str, Any]  # that are no field of any `Options`, but for the profile
    settings: dict[str, Any]
    parsed: dict[str, Any]  # the settings in one spelling, with the defaults that need no data
    plugins: tuple[Plugin, ...] = ()  # that the settings name

    def models(self) -> list[Spec]:
        return [open_model(spec, **preprocessing) for spec, preprocessing in self.specs]


Loaded = tuple[Inputs, Source]


class Command(NamedTuple):
    groups: tuple[type[Options], ...]
    own: dict[str, Any]  # with their defaults
    load: Callable[[Call, list[Spec]], Loaded]  # with the checks that precede the work
    run: Callable[[Call, Path], Any]
    plotted: tuple[str, ...]
    resumes: bool = False


def _load_search(call: Call, models: list[Spec]) -> Loaded:
    settings = dict(call.settings)
    profile = settings.pop("profile", None)
    made = plan.make_plan(
        call.own["method"], models, call.data, call.labels, settings, profiled=profile is not None
    )
    return made, open_profile(profile, made, made.criteria[0], settings)


def _generate(call: Call, out: Path) -> None:
    generate(call.own["method"], call.models(), call.data, call.labels, out=out, resume=True, **call.settings)


def _load_coverage(call: Call, models: list[Spec]) -> Loaded:
    own = *ranking.RankingOptions.names(), *CoverageGate.names()
    settings = {name: value for name, value in call.settings.items() if name not in own}
    made = coverage_job.CoverageJob(models[0], call.data, call.labels, call.own["criterion"], settings)
    if "seed" in call.parsed:  # as a ranking alone has
        ranking.choose_strategy(made, call.parsed.get("strategy"))
    return made.inputs, made.source


def _make_coverage_runner(job: Callable[..., Any]) -> Callable[[Call, Path], Any]:
    return lambda call, out: job(
        call.models()[0], call.data, call.own["criterion"], labels=call.labels, out=out, **call.settings
    )


def _load_mutation(call: Call, models: list[Spec]) -> Loaded:
    mutation_job = MutationJob(models[0], call.data, call.labels, call.settings, Terminal(quiet=True))
    return mutation_job.inputs, mutation_job.training


def _load_detection(call: Call, models: list[Spec]) -> Loaded:
    inputs = load_inputs(models, call.data, call.labels, call.settings)
    needing_profile = {"bscov": parse_criterion("bscov")}
    return inputs, open_profile(call.settings.get("profile"), inputs, needing_profile, call.settings)


def _make_runner(job: Callable[..., Any]) -> Callable[[Call, Path], Any]:
    return lambda call, out: job(
        call.models()[0], call.data, call.labels, out=out, **call.own, **call.settings
    )


COMMANDS = {
    GENERATE: Command(
        plan.GROUPS,
        {"method": "deepxplore"},
        _load_search,
        _generate,
        ("findings", "failing_seeds", "coverage"),
        True,
    ),
    "coverage": Command(
        (*coverage_job.GROUPS, CoverageGate),
        {"criterion": "nc"},
        _load_coverage,
        _make_coverage_runner(measure),
        ("coverage",),
    ),
    "prioritize": Command(
        (*coverage_job.GROUPS, ranking.RankingOptions),
        {"criterion": ranking.CRITERION},
        _load_coverage,
        _make_coverage_runner(ranking.prioritize),
        ("apfd", "subset"),
    ),
    "mutate": Command(
        mutation_settings.GROUPS,
        {},
        _load_mutation,
        _make_runner(functools.partial(mutate, resume=True)),
        ("mutation_score", "kept"),
        True,
    ),
    "detect": Command(
        detection.GROUPS,
        {"adversarial": None},
        _load_detection,
        _make_runner(detection.detect),
        ("auroc", "accuracy"),
    ),
}


def _specs(models: list[Spec], preprocessing: dict[str, Any]) -> list[tuple[Spec, dict[str, Any]]]:
    for name, values in preprocessing.items():
        if isinstance(values, PerModel) and len(values) != len(models):
            raise InputError(f"--{name} is given {len(values)} times for {len(models)} models")
    return [
        (spec, {name: v[index] if isinstance(v, PerModel) else v for name, v in preprocessing.items()})
        for index, spec in enumerate(models)
    ]


def make_call(name: str, keywords: Keywords) -> Call:
    """Sorts a point's keywords for a command, and makes every check that needs no file."""
    command, (preprocessing, settings) = COMMANDS[name], split_preprocessing(resolve(keywords))
    if reserved := [key for key in _RESERVED if key in settings]:
        raise InputError(f"--{reserved[0]} cannot be set for the runs of a sweep")
    models, data, labels = (
        list_specs(settings.pop("model", [])),
        *(settings.pop(k, None) for k in ("data", "labels")),
    )
    own = {key: settings.pop(key, default) for key, default in command.own.items()}
    groups = command.groups
    if name == GENERATE:
        method, own["method"] = find_method(own["method"]), own["method"].lower()
        groups, settings = (*groups, method.settings), resolve(method.choose_defaults(settings)) | settings
        if find_plugin(ORACLE, settings.get("oracle")):  # which any method takes
            own["oracle"] = settings["oracle"].lower()
    refuse_unknown((key for key in settings if key != "profile" and key not in own), *groups)
    if not models or data is None:
        raise InputError(f"--{'data' if models else 'model'} is required, in the base or in the grid")
    if len(models) > 1 and name != GENERATE:
        raise InputError(f"{name} takes one --model, got {len(models)}")
    parsed = {key: value for group in groups for key, value in group.among(settings).given().items()}
    if "reuse" in parsed:  # the mutants are given, so the seed is the earlier run's
        del parsed["seed"]
    if "criterion" in own:
        try:
            own["criterion"] = TEXTS.parse(own["criterion"])
        except (TypeError, ValueError):
            raise InputError(f"--criterion takes {TEXTS.wanted}, got {own['criterion']!r}") from None
    for text in (parsed | own).get("criterion", ()):
        parse_criterion(text)
    used = (*list_used(settings | own), *map(activate, list_plugins(LAYER)))  # which a model's file may name
    return Call(_specs(models, preprocessing), data, labels, own, settings, parsed, used)
