"""Makes a `BoundModel`: fits the scaling of a model to the data, and finds its neurons and its logits."""

import dataclasses
import math

import numpy as np

from jaxcov.binding.bound_model import BoundModel
from jaxcov.binding.domains import starts_by_transposing, tile_to_values
from jaxcov.binding.layers import BY_LAYERS, LayerOptions
from jaxcov.core.domain import AUDIO, IMAGE, SERIES, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.task_names import CLASSES
from jaxcov.graph.blocks.finding import find_blocks
from jaxcov.graph.blocks.states import choose_states
from jaxcov.graph.graph import Graph
from jaxcov.graph.model import Model
from jaxcov.graph.ops import Shape
from jaxcov.tasks.inference import decoder_of
from jaxcov.tasks.tail import Tail
from jaxcov.tasks.unmasked import unmasked_frames


def _tile_by_channel(flag: str, values: tuple[float, ...], domain: Domain, graph: Graph) -> np.ndarray:
    """Spreads a mean or deviation over a row. A sequence may have its channels along either axis."""
    shape = graph.input_shape
    if len(shape) != 2 or domain.shape[-1] != 1:
        return tile_to_values(flag, values, domain.shape)
    if starts_by_transposing(graph) and len(values) == shape[0]:  # channels first
        return np.repeat(values, shape[1])
    return tile_to_values(flag, values, shape)


def _fits(shape: Shape, wanted: Shape) -> bool:
    """Tells whether shapes agree up to axes of size 1, a flattened grey image, or stacked frames."""
    wanted = (math.prod(wanted[:-2]), *wanted[-2:]) if len(wanted) > 3 else wanted
    same = [n for n in shape if n > 1] == [n for n in wanted if n > 1]
    return same or (shape[-1] == 1 and wanted == (math.prod(shape),))


def _choose_divisor(model: Model, domain: Domain) -> float:
    """Returns the default --divide. A trained model gets images in the range in which it learnt them."""
    if (learnt := model.span) and domain.kind in (IMAGE, SERIES):
        span = 255 if domain.eight_bit and domain.kind == SERIES else domain.span
        return min((1.0, 255.0, 1 / 255), key=lambda divide: abs(math.log(span / divide / learnt)))
    if domain.kind == AUDIO:
        return 32768.0 if domain.integer else 1.0
    return 255.0 if domain.grey_levels else 1.0


def _locate_logits(subject: BoundModel, *, deep: bool) -> BoundModel:
    """Returns a classifier whose traces hold its logits, whatever follows those in its graph."""
    found = Tail(subject.graph, subject.params).readout(
        independent=not subject.meaning.single_class, deep=deep
    )
    graph = dataclasses.replace(subject.graph, logits_at=found.node, floored=found.softmaxes)
    return subject.replace(graph=graph if found.node else subject.graph, probabilities=found.probabilities)


def bind(
    model: Model,
    domain: Domain,
    task: str = CLASSES,
    layers: LayerOptions | None = None,
    *,
    deep: bool = True,
) -> BoundModel:
    """Makes a model ready for a domain. Unless `deep`, no logits are sought before its usual head."""
    scaling, layers = model.preprocessing, layers or LayerOptions()
    layout, domain = domain.layout, next(iter(domain.parts), domain)  # the preprocessing is for the first
    if not _fits(domain.shape, model.graph.input_shape):
        raise InputError(
            f"{model.name} takes inputs of shape {model.graph.input_shape}, but the data's are {domain.shape}"
        )
    if scaling.bgr and (domain.kind != IMAGE or domain.shape[-1] != 3):
        raise InputError(f"--bgr needs images with 3 channels, but the inputs have shape {domain.shape}")
    divide = scaling.divide or _choose_divisor(model, domain)
    mean = _tile_by_channel("mean", scaling.mean, domain, model.graph) - domain.origin / divide
    std = _tile_by_channel("std", scaling.std, domain, model.graph)
    counted = tuple(layers.count_neurons(model.graph, blocks := find_blocks(model.graph)))
    cells = tuple(filter(layers.keep, model.graph.recurrent))
    if not model.graph.recurrent:
        cells = choose_states(model.graph, blocks, layers.keep, every=bool(layers.layers))
    subject = BoundModel(model.params, divide, mean, std, model.graph, counted, scaling.bgr, task)
    padding, frames = (None, unmasked_frames(model.graph)) if domain.kind == AUDIO else (domain.padding, None)
    subject = subject.replace(decoder=decoder_of(model, task), padding=padding, frames=frames, cells=cells)
    subject = subject.replace(layout=layout, divisors=model.divisors, blocks=blocks)
    subject = subject.replace(blocks_read=domain.kind if blocks and layers.neurons != BY_LAYERS else None)
    subject = subject.replace(class_places=model.class_places)
    return _locate_logits(subject, deep=deep) if subject.meaning.discrete else subject
