"""Works out what a model's output means."""

import math
from dataclasses import dataclass

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.options import NAME, Options, option
from jaxcov.core.task import find_task, list_tasks, task_named
from jaxcov.core.task_names import (
    BINARY_LOSS,
    CATEGORICAL_LOSS,
    CLASSES,
    EMBEDDING,
    FORECAST,
    MULTILABEL,
    NO_TOKEN,
    REGRESSION,
    REGRESSION_LOSS,
)
from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import every_label, is_distribution
from jaxcov.graph.activations import ACROSS_CHANNELS
from jaxcov.graph.model import Model
from jaxcov.tasks.decoding import Decoder
from jaxcov.tasks.tail import Tail
from jaxcov.tasks.vision.fitting import advise_vision_tasks, infer_vision_task

_ONE_BY_ONE = "--task=regression compares them one by one, and --task=forecast as the next steps of a series"
_STEPWISE = (
    "If they score each token at each step, give --task=next_token for a language model, --task=sequence "
    "for one that writes a token at each step, or --task=ctc. If they tag each word, give "
    f"--task=token_classes, and if they are an encoder's states, --pooling. Otherwise {_ONE_BY_ONE}"
)
_SEVERAL_OUTPUTS = {
    CLASSES: "the largest is its answer",
    MULTILABEL: "each says whether a label applies",
    EMBEDDING: "their direction says what the input is like",
    FORECAST: "they continue a series",
    REGRESSION: "they are quantities",
}
_ONE_OUTPUT = {CLASSES: "it tells two classes apart", REGRESSION: "it is a quantity"}


class UnclearTaskError(InputError):
    """The model and the labels fit several tasks, of which `likeliest` is the best guess."""

    def __init__(self, message: str, likeliest: str = REGRESSION) -> None:
        super().__init__(message)
        self.likeliest = likeliest


def _unclear_error(model: Model, evidence: str, *candidates: str) -> UnclearTaskError:
    meanings = _ONE_OUTPUT if model.graph.outputs == 1 else _SEVERAL_OUTPUTS
    choices = [f"--task={task} if {meanings[task]}" for task in candidates if task in meanings]
    return UnclearTaskError(
        f"{model.name} {evidence}, so its task is unknown. Give {', '.join(choices[:-1])}, or {choices[-1]}",
        candidates[0],
    )


def _infer_from_labels(model: Model, data: Dataset) -> str:
    """Infers the task from the labels, for a vector of outputs that does not end in a softmax."""
    y, outputs = every_label(data), model.graph.outputs
    binary = bool(np.isin(y, (0, 1)).all())
    if y.shape[1] == 1:
        distinct = np.unique(y)
        if data.classes or binary or (outputs > 1 and not (y % 1).any()):
            return CLASSES
        distinct = np.array([-1, 1]) if distinct.tolist() == [-1] else distinct
        if outputs == 1 and len(y) > 4 and len(distinct) == 2:
            names = ",".join(f"{value:g}" for value in distinct)
            raise UnclearTaskError(
                f"{model.name} gives one number and the labels take only the values {names}. "
                f"Give --task={CLASSES} --class_names={names} if a high output means the second, "
                f"or --task={REGRESSION}"
            )
        if outputs == 1 and np.isin(y, (0, 1)).mean() > 0.9 and min((y == 0).mean(), (y == 1).mean()) > 0.02:
            stray = y[~np.isin(y, (0, 1))][0]
            raise UnclearTaskError(
                f"{model.name} gives one number and nearly all labels are 0 or 1, but one is {stray:g}. "
                f"Correct those if it tells two classes apart, or give --task={REGRESSION}"
            )
        return REGRESSION
    if binary:
        return CLASSES if is_distribution(y).all() else MULTILABEL
    if is_distribution(y).all():
        raise _unclear_error(model, "has no softmax, and each row's labels add up to 1", CLASSES, REGRESSION)
    return REGRESSION


def _infer_from_loss(model: Model, data: Dataset) -> str:
    outputs, y = model.graph.outputs, None if data.y is None else every_label(data)
    # Several outputs may be fitted one against the rest, by any loss, to labels that name one class.
    if model.loss == CATEGORICAL_LOSS or (outputs > 1 and y is not None and y.shape[1] == 1):
        return CLASSES
    if model.loss == REGRESSION_LOSS:
        return REGRESSION
    if outputs == 1:
        return CLASSES
    # A binary loss also fits values between 0 and 1, as in an autoencoder.
    if y is not None:
        return MULTILABEL if np.isin(y, (0, 1)).all() else REGRESSION
    if outputs == math.prod(data.shape):
        raise _unclear_error(
            model, "gives as many numbers as it takes, as an autoencoder does", REGRESSION, MULTILABEL
        )
    return MULTILABEL


def _fits_shares(model: Model, data: Dataset) -> bool:
    """Tells whether a softmax was trained by a regression loss on proportions, and not on classes."""
    if model.loss != REGRESSION_LOSS or data.y is None:
        return False
    return data.y.size > len(data) and not np.isin(every_label(data), (0, 1)).all()


def _infer(model: Model, data: Dataset) -> str:
    graph, tail = model.graph, Tail(model.graph, model.params)
    head, shape = graph.head.activation if graph.head else None, graph.nodes[-1].shape
    if graph.outputs != (1, *shape)[-1]:
        if task := infer_vision_task(model, data):
            return task
        stepwise = len(shape) == 2
        reads_steps = graph.embedding or data.sample_rate or data.output_vocabulary
        if head not in ACROSS_CHANNELS and not (stepwise and reads_steps):
            y = None if data.y is None else every_label(data)
            measured = y is not None and y.shape[1] == graph.outputs and not np.isin(y, (0, 1)).all()
            if model.loss == REGRESSION_LOSS or (measured and not model.loss) or head in ("tanh", "angle"):
                return REGRESSION
        raise UnclearTaskError(
            f"{model.name} gives outputs of shape {shape}, not one vector of class scores. "
            + advise_vision_tasks(graph)
            + (_STEPWISE if stepwise else _ONE_BY_ONE)
        )
    if graph.outputs > 1 and tail.gives_distribution:
        return REGRESSION if _fits_shares(model, data) else CLASSES
    if model.loss in (REGRESSION_LOSS, CATEGORICAL_LOSS, BINARY_LOSS):
        return _infer_from_loss(model, data)
    if head == "angle":
        return REGRESSION
    if data.y is not None:
        return _infer_from_labels(model, data)
    if head == "tanh":
        return REGRESSION
    if tail.gives_probabilities:
        if graph.outputs == 1:
            return CLASSES
        evidence = f"ends in {graph.outputs} sigmoids and the data has no labels"
        raise _unclear_error(model, evidence, MULTILABEL, CLASSES, REGRESSION)
    if graph.outputs == 1:
        raise _unclear_error(model, "gives one bare number and the data has no labels", REGRESSION, CLASSES)
    evidence = f"gives {graph.outputs:,} bare numbers and the data has no labels"
    of_series = [FORECAST] if len(data.shape) == 2 else []
    raise _unclear_error(model, evidence, CLASSES, MULTILABEL, REGRESSION, EMBEDDING, *of_series)


def _check_sequences(model: Model, data: Dataset, task: str) -> None:
    steps, tokens = model.graph.nodes[-1].shape
    if find_task(task).predicts_next and (steps,) != data.shape:
        raise InputError(
            f"--task={task} needs a prediction after each token, but {model.name} gives {steps:,} "
            f"for inputs of shape {data.shape}"
        )
    if data.y is None:
        return
    if data.y.ndim != 2 or data.y.dtype.kind != "i" or data.y.max() >= tokens:
        raise InputError(f"--task={task} needs labels that are texts, or rows of numbers below {tokens:,}")
    if (sizes := (data.y != NO_TOKEN).sum(axis=1)).max() > steps:
        raise InputError(
            f"the label of {data.describe_row(int(sizes.argmax()))} has {sizes.max():,} tokens, "
            f"but {model.name} writes at most {steps:,}; leave it out, or give --ignore_labels"
        )


@dataclass(frozen=True)
class TaskOptions(Options):
    task: str | None = option(
        NAME, None, f"One of {', '.join(list_tasks())}. By default what the model and the labels leave."
    )

    def resolve(self, model: Model, data: Dataset) -> str:
        """Returns the task that the user, the model or the labels determine, and refuses if two fit."""
        task, shape = task_named(self.task or model.task) or _infer(model, data), model.graph.nodes[-1].shape
        if find_task(task).discrete and model.graph.outputs != (1, *shape)[-1]:
            raise InputError(
                f"{model.name} gives outputs of shape {shape}, not one vector of class scores. "
                + (_STEPWISE if len(shape) == 2 else _ONE_BY_ONE)
            )
        find_task(task).sized(shape)  # which refuses an output that it cannot read
        if decoder_of(model, task):
            _check_sequences(model, data, task)
        return task


def decoder_of(model: Model, task: str) -> Decoder | None:
    if not find_task(task).sequential:
        return None
    shape, known = model.graph.nodes[-1].shape, model.output_vocabulary
    if len(shape) != 2:
        raise InputError(
            f"--task={task} needs a score for each token at each step, but {model.name} gives shape {shape}"
        )
    marks = {name: getattr(known, name, None) for name in ("end", "padding", "blank", "space")}
    if find_task(task).has_blank and marks["blank"] is None:
        marks["blank"] = shape[1] - 1
    return Decoder(task, shape[1], **marks)
