"""Works out what a model's output means."""

from dataclasses import dataclass

from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import are_quantities
from jaxcov.data.tasks import CLASSES, CTC, REGRESSION, SEQUENCE_TASKS, TASKS
from jaxcov.errors import InputError, choose
from jaxcov.models.activations import ACROSS_CHANNELS
from jaxcov.models.decoding import Decoder
from jaxcov.models.model import Model
from jaxcov.options import NAME, Options, option


@dataclass(frozen=True)
class TaskOptions(Options):
    task: str | None = option(
        NAME, None, f"One of {', '.join(TASKS)}. By default the model and the labels tell."
    )

    def resolve(self, model: Model, data: Dataset) -> str:
        graph, given = model.graph, self.task or model.task
        head, shape = graph.head.activation if graph.head else None, graph.nodes[-1].shape
        if given:
            task = choose("--task", given, {name: name for name in TASKS})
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
                "--task=regression --nosign_change compares them one by one"
            )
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
