"""Fits segmentation or detection to a job's models and data."""

from collections.abc import Sequence

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import IMAGE, Domain
from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.graph.model import Model
from jaxcov.methods.common import predict_rows
from jaxcov.tasks.vision import ObjectDetection, Segmentation
from jaxcov.tasks.vision.fitting import (
    VisionOptions,
    check_applies,
    fit_detection,
    fit_segmentation,
    number_categories,
)

_SAMPLE = 4  # images whose outputs show a detector's layout


def fit_vision(
    models: Sequence[Model],
    subjects: Sequence[BoundModel],
    domain: Domain,
    data: Dataset,
    given: VisionOptions,
) -> tuple[list[BoundModel], Dataset]:
    """Returns the models with the task that reads their layout, and the data with labels in their numbers."""
    first, task = subjects[0], subjects[0].meaning
    check_applies(given, task.name)
    if not isinstance(task, Segmentation | ObjectDetection):
        return list(subjects), data
    if domain.kind != IMAGE or len(first.graph.input_shape) > 3 or min(domain.shape[:2]) == 1:
        raise InputError(
            f"--task={task.name} needs flat images, but the inputs have shape {data.shape}; "
            "if they are images, give --data_kind=image"
        )
    if len({model.graph.nodes[-1].shape for model in models}) > 1:
        raise InputError(f"for --task={task.name} the models' outputs must have one shape")
    image, rows = (domain.shape[0], domain.shape[1]), evenly_spaced(len(data), _SAMPLE)
    if isinstance(task, Segmentation):
        task = fit_segmentation(models, image, given)
    else:
        task = fit_detection(models[0], image, given, lambda: predict_rows(first, domain, data, rows))
    if (data := number_categories(data, models[0], task.classes)).y is not None:
        task.targets(data, None)  # which refuses labels that do not suit it
    return [subject.replace(fitted_task=task) for subject in subjects], data
