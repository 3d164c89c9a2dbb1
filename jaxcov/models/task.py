"""Works out what a model's output means."""

from dataclasses import dataclass

from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import are_quantities
from jaxcov.data.tasks import (
    CLASSES,
    CTC,
    NEXT_TOKEN,
    NO_TOKEN,
    REGRESSION,
    SEQUENCE_TASKS,
    TASKS,
    task_named,
)
from jaxcov.errors import InputError
from jaxcov.models.activations import ACROSS_CHANNELS
from jaxcov.models.decoding import Decoder
from jaxcov.models.model import Model
from jaxcov.options import NAME, Options, option

_ONE_BY_ONE = "--task=regression --nosign_change compares them one by one"
_STEPWISE = (
    "If they score each token at each step, give --task=next_token for a language model, --task=sequence "
    f"for one that writes a token at each step, or --task=ctc. Otherwise {_ONE_BY_ONE}"
)


def _check_sequences(model: Model, data: Dataset, task: str) -> None:
    steps, tokens = model.graph.nodes[-1].shape
    if task == NEXT_TOKEN and (steps,) != data.shape:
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
        NAME, None, f"One of {', '.join(TASKS)}. By default the model and the labels tell."
    )

    def resolve(self, model: Model, data: Dataset) -> str:
        graph, given = model.graph, self.task or model.task
        head, shape = graph.head.activation if graph.head else None, graph.nodes[-1].shape
        stepwise = len(shape) == 2 and min(shape) > 1
        if given:
            task = task_named(given) or given
        elif stepwise and (
            head in ACROSS_CHANNELS or graph.embedding or data.sample_rate or data.output_vocabulary
        ):
            raise InputError(
                f"{model.name} gives outputs of shape {shape}, not one vector of class scores. {_STEPWISE}"
            )
        elif head == "sigmoid" and graph.outputs > 1:
            raise InputError(
                f"{model.name} ends in {graph.outputs} sigmoids. Give --task=classes if the largest is its "
                "answer, or --task=regression --nosign_change to compare the outputs one by one"
            )
        elif head in ACROSS_CHANNELS:
            task = CLASSES
        elif head == "sigmoid":
            task = REGRESSION if are_quantities(data) else CLASSES
        else:
            task = REGRESSION if head or graph.outputs == 1 or are_quantities(data) else CLASSES
        if task == CLASSES and graph.outputs != (1, *shape)[-1]:
            raise InputError(
                f"{model.name} gives outputs of shape {shape}, not one vector of class scores. "
                + (_STEPWISE if stepwise else _ONE_BY_ONE)
            )
        if decoder_of(model, task):
            _check_sequences(model, data, task)
        return task


def decoder_of(model: Model, task: str) -> Decoder | None:
    if task not in SEQUENCE_TASKS:
        return None
    shape, known = model.graph.nodes[-1].shape, model.output_vocabulary
    if len(shape) != 2:
        raise InputError(
            f"--task={task} needs a score for each token at each step, but {model.name} gives shape {shape}"
        )
    marks = {name: getattr(known, name, None) for name in ("end", "padding", "blank", "space")}
    if task == CTC and marks["blank"] is None:
        marks["blank"] = shape[1] - 1
    return Decoder(task, shape[1], **marks)
