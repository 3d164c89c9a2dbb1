"""Everything that a run needs, loaded and checked before any work starts."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxcov.coverage.criterion import Criterion
from jaxcov.coverage.registry import parse_criterion
from jaxcov.data.dataset import DataOptions, Dataset
from jaxcov.data.inference import DomainOptions, Inferred
from jaxcov.data.labels import class_labels, target_values
from jaxcov.data.loading import Data, load_data
from jaxcov.errors import InputError, choose
from jaxcov.files import PathLike
from jaxcov.methods.registry import METHODS
from jaxcov.models.loading import load_model
from jaxcov.models.model import Model
from jaxcov.models.preprocessing import split_preprocessing
from jaxcov.models.subject import CLASSES, LayerOptions, TaskOptions, bind, in_model_columns, shared_domain
from jaxcov.options import POSITIVE, SEED, SHARE, Options, option, refuse_unknown, whole
from jaxcov.search.gradient import default_round_size
from jaxcov.search.step import Search


@dataclass(frozen=True)
class RunOptions(Options):
    seed: int = option(SEED, 0, "Decides every random choice.")
    evaluations: int | None = option(whole(1), None, "Stop after judging this many inputs.")
    seconds: float | None = option(
        POSITIVE, None, "Stop after searching this long; loading and compiling are extra."
    )
    round_size: int | None = option(whole(1), None, "Seeds between two updates of the coverage tables.")
    min_accuracy: float | None = option(
        SHARE, None, "Stop if a model's accuracy on the seeds is lower. By default a little above chance."
    )


GROUPS = (DataOptions, DomainOptions, TaskOptions, LayerOptions, RunOptions)


@dataclass(frozen=True)
class Plan:
    method: str
    models: Sequence[Model]
    data: Dataset
    inferred: Inferred
    search: Search
    criteria: dict[str, Criterion]  # by name as typed
    options: RunOptions
    settings: dict[str, Any]  # all that are in force, defaults included
    unused: list[str]  # given, but without effect

    @property
    def task(self) -> str:
        return self.search.subjects[0].task

    @property
    def names(self) -> list[str]:
        """The models' names, numbered where they are alike."""
        names = [model.name for model in self.models]
        return [f"{name}#{index}" if names.count(name) > 1 else name for index, name in enumerate(names)]


def _shared_task(models: Sequence[Model], data: Dataset, options: TaskOptions) -> str:
    tasks = [options.resolve(model, data) for model in models]
    widths = [
        max(m.graph.outputs, 2 if task == CLASSES else 1) for m, task in zip(models, tasks, strict=True)
    ]
    if len(set(zip(tasks, widths, strict=True))) > 1:
        told = ", ".join(
            f"{m.name} has {n} outputs ({task})" for m, n, task in zip(models, widths, tasks, strict=True)
        )
        raise InputError(f"the models must serve one task, but {told}")
    if data.y is not None:
        (class_labels if tasks[0] == CLASSES else target_values)(data, widths[0])
    return tasks[0]


def make_plan(
    method: str, models: Sequence[Model | PathLike], data: Data, labels: Any, settings: dict[str, Any]
) -> Plan:
    recipe = choose("--method", method, METHODS)
    preprocessing, settings = split_preprocessing(settings)
    refuse_unknown(settings, *GROUPS, recipe.settings)
    given, run = recipe.settings.among(settings), RunOptions.among(settings)
    legal, layers = DomainOptions.among(settings), LayerOptions.among(settings)
    specs: Any = [models] if isinstance(models, Model | str | Path) else models
    loaded = [load_model(spec, **preprocessing) for spec in specs]
    if not loaded:
        raise InputError("no model was given")
    seeds = in_model_columns(load_data(data, labels, **DataOptions.among(settings).given()), loaded, legal)
    # Of a convolutional and a dense model, the first tells how to read the data.
    input_shape = max((model.graph.input_shape for model in loaded), key=len)
    inferred = shared_domain(seeds, input_shape, loaded[0].preprocessing, legal)
    for model in loaded:
        bind(model, inferred.domain)  # a wrong shape explains more than the wrong labels that come with it
    task = _shared_task(loaded, seeds, TaskOptions.among(settings))
    search, chosen = recipe.compose(
        [bind(model, inferred.domain, task, layers) for model in loaded], inferred.domain, given
    )
    criteria = {name: parse_criterion(name) for name in chosen.criterion}
    run = dataclasses.replace(run, round_size=run.round_size or default_round_size(search, len(seeds)))
    legal = dataclasses.replace(legal, domain=str(path) if (path := legal.path or inferred.rules) else None)
    groups = (seeds.options, legal, TaskOptions(task), layers, chosen, run)
    in_force = {name: value for group in groups for name, value in group.given().items()}
    unused = [name for name in given.given() if name not in (*in_force, "threshold")]
    return Plan(method.lower(), loaded, seeds, inferred, search, criteria, run, in_force, unused)
