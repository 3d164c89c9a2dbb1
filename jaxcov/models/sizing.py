"""A zoo architecture with fresh weights, sized to a data set and its labels."""

import math
from typing import Any

import jax
import numpy as np

from jaxcov.data.dataset import Dataset, Rows
from jaxcov.data.labels import are_quantities, class_labels, target_values
from jaxcov.data.padding import stated_padding, token_padding
from jaxcov.data.sequences import check_tokens
from jaxcov.data.tasks import CLASSES, CTC, NEXT_TOKEN, NO_TOKEN, REGRESSION, SEQUENCE, SEQUENCE_TASKS
from jaxcov.data.vocabularies import MAX_TOKENS
from jaxcov.errors import InputError
from jaxcov.models.fitting import TrainOptions
from jaxcov.models.graph import Graph
from jaxcov.models.model import Model
from jaxcov.models.module import Params, initial_params
from jaxcov.models.ops import Recurrent, Shape
from jaxcov.models.recurrent_zoo import RECURRENT, Design, SizeOptions
from jaxcov.models.zoo import ZOO

_SPARE_TOKENS = 4  # that a decoder may write beyond the most that its training needs, the end included


def zoo_task(name: str, given: str | None) -> str | None:
    """The task, as far as it is known without the labels."""
    own = RECURRENT[name].task if name in RECURRENT else None
    if given and given != own and (own or given in SEQUENCE_TASKS):
        fitting = [other for other, family in RECURRENT.items() if family.task == given]
        advice = f"use --model={fitting[0]}" if fitting else "leave that flag out"
        raise InputError(f"{name} cannot be trained with --task={given}; {advice}")
    if given == REGRESSION and name in ZOO and ZOO[name].outputs > 1:
        raise InputError(f"{name} ends in softmax, so it cannot be trained with --task=regression")
    return own or given


def _image_shape(shape: Shape) -> Shape:
    first, *rest = (*shape, 1)[:3]
    return (*rest, first) if first <= 4 < rest[1] else (first, *rest)


def _outputs(data: Dataset, options: TrainOptions, *, regression: bool) -> int:
    if regression:
        return target_values(data).shape[1]
    return options.classes or max(len(data.classes or ()) or int(class_labels(data).max()) + 1, 2)


def feed_forward(name: str, data: Dataset, options: TrainOptions) -> Model:
    architecture = ZOO[name]
    if len(architecture.input_shape) == 1:
        shape: Shape = (math.prod(data.shape),)
    elif len(data.shape) in (2, 3):
        shape = _image_shape(data.shape)
    else:
        raise InputError(f"{name} takes images, but the inputs have shape {data.shape}")
    graph = architecture.graph(shape, _outputs(data, options, regression=architecture.outputs == 1))
    return Model(graph, initial_params(graph, options.seed), name=name)


def sequence_targets(data: Dataset, task: str) -> Rows:
    if data.y is None or data.y.ndim != 2 or data.y.dtype.kind != "i":
        raise InputError(
            f"--task={task} needs a sequence of tokens as each row's label, "
            f"which {data.source or 'the data'} does not have"
        )
    return data.y


def _step_shape(name: str, data: Dataset) -> Shape:
    """Steps of features: single numbers, the rows of an image, or as they are."""
    if len(data.shape) > 3:
        raise InputError(f"{name} takes steps of features, but the inputs have shape {data.shape}")
    shape = _image_shape(data.shape) if len(data.shape) == 3 else (*data.shape, 1)[:2]
    return shape[:2] if shape[2:] == (1,) else shape


def _design(name: str, data: Dataset, size: SizeOptions) -> tuple[Design, Shape]:
    """What the inputs decide."""
    usual, known = RECURRENT[name].design, data.vocabulary
    if data.sample_rate and not usual.tokens:
        if size.embedding:
            raise InputError("--embedding is for tokens, but the inputs are sound")
        return Design(size, sample_rate=data.sample_rate), data.shape
    if known:
        return Design(size, len(known), padding=known.padding), data.shape
    if not (size.embedding or usual.tokens):
        return Design(size, padding=stated_padding(data.options, None, None)), _step_shape(name, data)
    if len(data.shape) != 1 or data.x.dtype.kind not in "iu" or data.sample_rate:
        reader = name if usual.tokens else f"with --embedding, {name}"
        raise InputError(
            f"{reader} takes text or rows of token numbers, got {data.x.dtype} of shape {data.shape}"
        )
    check_tokens(data, MAX_TOKENS, name)
    tokens = max(int(x.max()) for _, x in data.chunks()) + 1
    return Design(size, tokens, padding=token_padding(data, None)), data.shape


def _started(graph: Graph, seed: int, task: str, data: Dataset) -> Params:
    """An LSTM starts by remembering, and the last layer by giving the labels' mean or frequencies."""
    params: Any = jax.tree.map(np.array, initial_params(graph, seed))
    for node in graph.nodes:
        if isinstance(node.op, Recurrent) and node.op.cell == "lstm":
            params[node.name]["bias"][node.op.units : 2 * node.op.units] = 1
    last = params.get(graph.nodes[-1].name)
    if task == REGRESSION:
        last["bias"][:] = target_values(data).mean(axis=0)
    elif task == NEXT_TOKEN:
        y = sequence_targets(data, task)
        last["bias"][:] = np.log1p(np.bincount(y[y != NO_TOKEN], minlength=len(last["bias"])))
    return params


def recurrent(name: str, data: Dataset, task: str | None, options: TrainOptions, size: SizeOptions) -> Model:
    design, shape = _design(name, data, size)
    task = task or (REGRESSION if are_quantities(data) else CLASSES)
    if task == NEXT_TOKEN and size.bidirectional:
        raise InputError(
            "a language model cannot be --bidirectional: it would read the token that it predicts"
        )
    if task in SEQUENCE_TASKS:
        y, written = sequence_targets(data, task), data.output_vocabulary
        if task == SEQUENCE and (not written or written.end is None):
            raise InputError(
                f"{name} needs a token that ends its answers; give texts, or a vocabulary that lists <eos>"
            )
        outputs = len(written) if written else max(int(y.max()) + 1 + (task == CTC), design.tokens or 0)
        if task == SEQUENCE:
            read = np.concatenate([(x != design.padding).sum(axis=1) for _, x in data.chunks()])
            design = design._replace(
                extra=max(int(((y != NO_TOKEN).sum(axis=1) - read).max()), 0) + _SPARE_TOKENS
            )
    else:
        design = design._replace(regression=task == REGRESSION)
        outputs = _outputs(data, options, regression=design.regression)
    graph = RECURRENT[name].architecture(design).graph(shape, outputs)
    # Pictures keep their height, to which image files are then scaled.
    pictures = data.x.dtype == np.uint8 and len(data.shape) > 1
    return Model(
        graph, _started(graph, options.seed, task, data), name=name, task=task, any_length=not pictures
    )
