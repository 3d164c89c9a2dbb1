"""Builds a zoo architecture with fresh weights, sized to a data set and its labels."""

import math
from typing import Any

import jax
import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.task import find_task
from jaxcov.core.task_names import (
    CLASSES,
    MULTILABEL,
    NO_TOKEN,
    REGRESSION,
)
from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import (
    every_label,
    is_distribution,
    sequence_targets,
    target_values,
)
from jaxcov.data.tokens.padding import stated_padding, token_padding
from jaxcov.data.tokens.sequences import check_tokens
from jaxcov.data.tokens.vocabularies import MAX_TOKENS
from jaxcov.graph.graph import Graph
from jaxcov.graph.model import Model
from jaxcov.graph.module import Params, initial_params
from jaxcov.graph.ops import Recurrent, Shape
from jaxcov.graph.zoo.feedforward import ZOO
from jaxcov.graph.zoo.recurrent import RECURRENT, Design, SizeOptions
from jaxcov.training.fitting import TrainOptions

_FEW_CLASSES = 100
_SPARE_TOKENS = 4  # that a decoder may write beyond the most that its training needs, the end included


def find_zoo_task(name: str, given: str | None) -> str | None:
    """Returns the task, as far as it is known without the labels."""
    own = RECURRENT[name].task if name in RECURRENT else None
    if given and given != own and (own or find_task(given).sequential):
        fitting = [other for other, family in RECURRENT.items() if family.task == given]
        advice = f"use --model={fitting[0]}" if fitting else "leave that flag out"
        raise InputError(f"{name} cannot be trained with --task={given}; {advice}")
    if given and not find_task(given).single_class and name in ZOO and ZOO[name].outputs > 1:
        raise InputError(f"{name} ends in softmax, so it cannot be trained with --task={given}")
    return own or given


def _image_shape(shape: Shape) -> Shape:
    first, *rest = (*shape, 1)[:3]
    return (*rest, first) if first <= 4 < rest[1] else (first, *rest)


def _look_like_classes(y: np.ndarray) -> bool:
    """Tells whether labels start near 0, leave few gaps and recur, unlike prices, ages and years."""
    if len(distinct := np.unique(y)) <= 2 or (y.min() >= 0 and y.max() < 10):
        return y.max() < _FEW_CLASSES
    return y.min() in (0, 1) and len(distinct) >= 0.9 * y.max() and len(distinct) <= max(len(y) / 4, 20)


def _infer_task(name: str, data: Dataset, options: TrainOptions) -> str:
    """Returns the task for a new model, which has only the labels to go by."""
    y = every_label(data)
    if data.classes or options.classes or (y.shape[1] > 1 and is_distribution(y).all()):
        return CLASSES
    if y.shape[1] > 1:
        return MULTILABEL if np.isin(y, (0, 1)).all() else REGRESSION
    if (y % 1).any():
        return REGRESSION
    if _look_like_classes(y):
        return CLASSES
    regress = (
        "give --task=regression" if name in RECURRENT else f"{name} cannot learn them, as it ends in softmax"
    )
    raise InputError(
        f"the labels are whole numbers from {y.min():,.0f} to {y.max():,.0f} with {len(np.unique(y)):,} "
        f"distinct values. If they are quantities, {regress}. "
        "If they are class numbers, give --task=classes"
    )


def _count_outputs(data: Dataset, options: TrainOptions, task: str) -> int:
    meaning = find_task(task)
    count = meaning.count_outputs(data)
    return options.classes or count if meaning.single_class else count


def build_feed_forward(name: str, data: Dataset, task: str | None, options: TrainOptions) -> Model:
    """Returns a new model of a feed-forward architecture."""
    architecture = ZOO[name]
    if len(architecture.input_shape) == 1:
        shape: Shape = (math.prod(data.shape),)
    elif len(data.shape) in (2, 3):
        shape = _image_shape(data.shape)
    else:
        raise InputError(f"{name} takes images, but the inputs have shape {data.shape}")
    if architecture.outputs > 1 and not task:
        _infer_task(name, data, options)  # which refuses whole numbers that may be quantities
    graph = architecture.graph(
        shape, _count_outputs(data, options, CLASSES if architecture.outputs > 1 else REGRESSION)
    )
    return Model(graph, initial_params(graph, options.seed), name=name)


def _step_shape(name: str, data: Dataset) -> Shape:
    """Returns the shape as steps of features: single numbers, the rows of an image, or as it is."""
    if len(data.shape) > 3:
        raise InputError(f"{name} takes steps of features, but the inputs have shape {data.shape}")
    shape = _image_shape(data.shape) if len(data.shape) == 3 else (*data.shape, 1)[:2]
    return shape[:2] if shape[2:] == (1,) else shape


def _choose_design(name: str, data: Dataset, size: SizeOptions) -> tuple[Design, Shape]:
    """Returns the parts of a recurrent architecture that the inputs decide, and its input's shape."""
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


def _initialise(graph: Graph, seed: int, task: str, data: Dataset) -> Params:
    """Draws weights with which an LSTM remembers, and the last layer gives the labels' mean or prior."""
    params: Any = jax.tree.map(np.array, initial_params(graph, seed))
    for node in graph.nodes:
        if isinstance(node.op, Recurrent) and node.op.cell == "lstm":
            params[node.name]["bias"][node.op.units : 2 * node.op.units] = 1
    last = params.get(graph.nodes[-1].name)
    if find_task(task).continuous:
        last["bias"][:] = target_values(data).mean(axis=0)
    elif find_task(task).predicts_next:
        y = sequence_targets(data, task)
        last["bias"][:] = np.log1p(np.bincount(y[y != NO_TOKEN], minlength=len(last["bias"])))
    return params


def build_recurrent(
    name: str, data: Dataset, task: str | None, options: TrainOptions, size: SizeOptions
) -> Model:
    """Returns a new model of a recurrent architecture."""
    design, shape = _choose_design(name, data, size)
    task = task or _infer_task(name, data, options)
    meaning = find_task(task)
    if meaning.predicts_next and size.bidirectional:
        raise InputError(
            "a language model cannot be --bidirectional: it would read the token that it predicts"
        )
    if meaning.sequential:
        y, written = sequence_targets(data, task), data.output_vocabulary
        if meaning.has_end and (not written or written.end is None):
            raise InputError(
                f"{name} needs a token that ends its answers; give texts, or a vocabulary that lists <eos>"
            )
        outputs = len(written) if written else max(int(y.max()) + 1 + meaning.has_blank, design.tokens or 0)
        if meaning.has_end:
            read = np.concatenate([(x != design.padding).sum(axis=1) for _, x in data.chunks()])
            design = design._replace(
                extra=max(int(((y != NO_TOKEN).sum(axis=1) - read).max()), 0) + _SPARE_TOKENS
            )
    else:
        design = design._replace(regression=not meaning.single_class)
        outputs = _count_outputs(data, options, task)
    graph = RECURRENT[name].architecture(design).graph(shape, outputs)
    # Pictures keep their height, to which image files are then scaled.
    pictures = data.x.dtype == np.uint8 and len(data.shape) > 1
    return Model(
        graph, _initialise(graph, options.seed, task, data), name=name, task=task, any_length=not pictures
    )
