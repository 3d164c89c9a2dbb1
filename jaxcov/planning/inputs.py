"""The models and data of a job, loaded, fitted to each other and checked before any work starts."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxcov.binding.bind import bind
from jaxcov.binding.bound_model import BoundModel
from jaxcov.binding.checks import check_parity
from jaxcov.binding.class_order import ClassOrderOptions, align_classes
from jaxcov.binding.domains import shared_domain
from jaxcov.binding.layers import BY_BLOCKS, LayerOptions
from jaxcov.binding.pairing import load_paired
from jaxcov.binding.scalings import with_divisors, with_pixel_scale
from jaxcov.binding.speech import SpeechOptions, add_processor_settings, fit_speech
from jaxcov.binding.varying import InputOptions, find_candidates, require_choice
from jaxcov.core.domain import SERIES
from jaxcov.core.errors import InputError
from jaxcov.core.task import find_task
from jaxcov.core.task_names import REGRESSION
from jaxcov.data.dataset import DataOptions, Dataset
from jaxcov.data.domains.inference import DomainOptions, Inferred
from jaxcov.data.loading import Data
from jaxcov.graph.model import Model
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Opened, Spec, list_specs, open_model, share_tokenizer
from jaxcov.importers.outputs import OutputOptions
from jaxcov.methods.common import predict_rows
from jaxcov.planning.text import PoolingOptions, fit_text
from jaxcov.planning.vision import fit_vision
from jaxcov.tasks.arrays import ArrayTask
from jaxcov.tasks.base import Task
from jaxcov.tasks.inference import TaskOptions, UnclearTaskError
from jaxcov.tasks.vision.fitting import VisionOptions

GROUPS = (
    DataOptions,
    DomainOptions,
    TaskOptions,
    VisionOptions,
    SpeechOptions,
    PoolingOptions,
    InputOptions,
    OutputOptions,
    LayerOptions,
)


@dataclass(frozen=True)
class Inputs:
    models: Sequence[Model]
    data: Dataset
    inferred: Inferred
    subjects: Sequence[BoundModel]
    settings: dict[str, Any]  # all that are in force, defaults included
    calibration: Any = field(default=None, kw_only=True)  # what an `ArrayTask` has learnt, once `calibrated`

    @property
    def task(self) -> str:
        return self.subjects[0].task

    @property
    def meaning(self) -> Task:
        return self.subjects[0].meaning

    def calibrated(self) -> "Inputs":
        """Returns the inputs with what the task learns from the data, for which the first model may run."""
        if not isinstance(task := self.meaning, ArrayTask):
            return self
        predict = functools.partial(predict_rows, self.subjects[0], self.inferred.domain, self.data)
        return dataclasses.replace(self, calibration=task.calibrate(self.data, predict))

    def require_varied(self) -> None:
        """Stops a search unless it is known which of the model's inputs it may change."""
        require_choice(self.models[0], self.data, InputOptions.among(self.settings))

    @property
    def names(self) -> list[str]:
        """The models' names, numbered where they are alike."""
        names = [model.name for model in self.models]
        return [f"{name}#{index}" if names.count(name) > 1 else name for index, name in enumerate(names)]


def _find_shared_task(models: Sequence[Model], data: Dataset, options: TaskOptions) -> str:
    tasks = [options.resolve(model, data) for model in models]
    widths = [find_task(task).width(m.graph.outputs) for m, task in zip(models, tasks, strict=True)]
    if len(set(zip(tasks, widths, strict=True))) > 1:
        described = ", ".join(
            f"{m.name} has {n} outputs ({task})" for m, n, task in zip(models, widths, tasks, strict=True)
        )
        raise InputError(f"the models must serve one task, but {described}")
    if data.y is not None:
        task = find_task(tasks[0]).sized(models[0].graph.nodes[-1].shape)
        task.targets(data, widths[0])  # which refuses labels that do not suit it
    return tasks[0]


def _guess_task(model: Model, data: Dataset, options: TaskOptions) -> tuple[str, bool]:
    """Returns the likeliest task, and whether it is known. Most criteria do not depend on it."""
    try:
        task = options.resolve(model, data)
    except UnclearTaskError as error:
        return error.likeliest if data.y is None else REGRESSION, False
    except InputError:
        if options.task or find_task(model.task).sequential or find_task(model.task).structured:
            raise
        return REGRESSION, False
    return _find_shared_task([model], data, options) if find_task(task).discrete else task, True


def _refuse_black_boxes(models: Sequence[Model | Opened], job: str | None) -> None:
    for model in models:
        if job and isinstance(model, Model):
            model.require_white_box(job, "a model's layers")


def load_inputs(
    specs: Sequence[Spec] | Spec,
    data: Data,
    labels: Any,
    settings: dict[str, Any],
    *,
    judged: bool = True,
    training: bool = False,
    deep: bool = True,
    white_box_job: str | None = None,
) -> Inputs:
    """Loads and checks a job's models and data, and binds them to each other.

    A job that is `judged` compares outputs, and so must know what they mean. `deep` is as for `bind`.
    `white_box_job` names a job that refuses black boxes, as all do that are not judged.
    """
    legal, layers = DomainOptions.among(settings), LayerOptions.among(settings)
    if not (specs := list_specs(specs)):
        raise InputError("no model was given")
    how = split_preprocessing(settings)[0] | {"tokenizer": settings.get("tokenizer")}
    opened = share_tokenizer([open_model(spec, **how) for spec in specs])
    _refuse_black_boxes(opened, job := white_box_job or (None if judged else "coverage"))
    tasks = TaskOptions.among(settings := add_processor_settings(opened, settings))
    models, rows = load_paired(opened, data, labels, {}, settings, training=training)
    _refuse_black_boxes(models, job)  # a file with open sizes shows only now that it cannot be translated
    # A module cannot change during the job, so it too may be sized again, for a profile of another length.
    models = [
        model.changed(builder=each.builder.select_output(model.output))
        if isinstance(each, Opened) and each.is_open and not (model.graph.inputs or model.is_black_box)
        else with_divisors(model, rows)
        for model, each in zip(models, opened, strict=True)
    ]
    models, speech = fit_speech(opened, models, rows, settings)
    models = align_classes(models, rows.classes, order := ClassOrderOptions.among(settings))
    # Of a convolutional and a dense model, the first tells how to read the data.
    graph = max((model.graph for model in models), key=lambda graph: len(graph.input_shape))
    if find_task(tasks.task or models[0].task).reads_series and len(rows.shape) < 3 and not rows.layout:
        legal = dataclasses.replace(legal, data_kind=legal.data_kind or SERIES)
    inferred = shared_domain(rows, graph, models[0].preprocessing, legal)
    # A wrong shape explains more than the wrong labels that come with it, so it is checked first.
    for model in models:
        bind(model, inferred.domain, REGRESSION, layers)
    pooled = PoolingOptions.among(settings)
    if (task := pooled.imply_task(tasks.task)) or judged:
        task, known = task or _find_shared_task(models, rows, tasks), True
    else:
        task, known = _guess_task(models[0], rows, tasks)
    labelled = rows if known else dataclasses.replace(rows, y=None)
    models = [with_pixel_scale(model, inferred.domain, labelled, task) for model in models]
    bound_as = REGRESSION if pooled.pooling else task  # states are bare values until they are pooled
    subjects = [bind(model, inferred.domain, bound_as, layers, deep=deep) for model in models]
    for model, subject in zip(models, subjects, strict=True):
        check_parity(model, subject, inferred.domain, rows)
    subjects, vision = (
        fit_text(subjects, inferred.domain, rows, pooled.pooling),
        VisionOptions.among(settings),
    )
    if judged:
        subjects, rows = fit_vision(models, subjects, inferred.domain, rows, vision)
    path = legal.path or inferred.rules
    is_chosen = rows.layout and (
        InputOptions.among(settings).vary or len(find_candidates(models[0].graph, rows)) == 1
    )
    neurons = (layers.neurons or BY_BLOCKS) if any(subject.blocks for subject in subjects) else None
    groups = (
        rows.options,
        dataclasses.replace(legal, domain=str(path) if path else None),
        TaskOptions(task if known else None),
        vision,
        speech,
        pooled,
        InputOptions(tuple(each.name for each in rows.layout) if is_chosen else None),
        OutputOptions.of(models),
        order,
        dataclasses.replace(layers, neurons=neurons),
    )
    in_force = {name: value for group in groups for name, value in group.given().items()}
    return Inputs(models, rows, inferred, subjects, in_force)
