"""Infers which inputs are legal, from the data and from the way a model reads it."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcov.binding.pairing import mask_padding
from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.domains.inference import DomainOptions, Inferred, infer_domain
from jaxcov.data.domains.joined import join_domains
from jaxcov.graph.graph import Graph
from jaxcov.graph.ops import Recurrent, Shape, Transpose, Windowed
from jaxcov.graph.preprocessing import Preprocessing


def tile_to_values(flag: str, values: tuple[float, ...], shape: Shape) -> Float[np.ndarray, " values"]:
    if len(values) not in (1, shape[-1], math.prod(shape)):
        raise InputError(
            f"--{flag} has {len(values)} numbers; give one, or {shape[-1]}, one for each channel or feature"
        )
    return np.array(values) if len(values) == 1 else np.tile(values, math.prod(shape) // len(values))


def starts_by_transposing(graph: Graph) -> bool:
    return any(isinstance(node.op, Transpose) for node in graph.reached[:1])


def _channel_axis(graph: Graph) -> int | None:
    """Returns the axis of its input that a model which reads steps takes for their channels."""
    if len(graph.input_shape) != 2 or not any(isinstance(n.op, Recurrent | Windowed) for n in graph.reached):
        return None
    if any(isinstance(node.op, Windowed) and len(node.op.size) > 1 for node in graph.reached):
        return None
    return 0 if starts_by_transposing(graph) else 1


def shared_domain(data: Dataset, graph: Graph, scaling: Preprocessing, options: DomainOptions) -> Inferred:
    """Returns the domain. If `scaling` standardises a table, --linf counts in those standard deviations."""
    if len(data.layout) > 1:
        first, *others = (each.name for each in data.layout)
        own = shared_domain(data.part(first), graph, scaling, options)
        return join_domains(
            data.layout, [own, *(infer_alone(data.part(name), graph, name) for name in others)]
        )
    if len(data.shape) == 1 and len(scaling.std) == data.shape[0] > 1:
        mean, divide = tile_to_values("mean", scaling.mean, data.shape), scaling.divide or 1.0
        return infer_domain(data, graph.input_shape, options, mean * divide, np.array(scaling.std) * divide)
    reads: dict[str, Any] = {"tokens": graph.vocabulary, "masked": mask_padding(graph)}
    # One measurement for each step is a series, not a table, however it is stored.
    series = (
        graph.recurrent and graph.input_shape == (*data.shape, 1) and not (graph.vocabulary or options.domain)
    )
    shape = (*graph.input_shape, 1) if series and len(data.shape) == 1 else graph.input_shape
    # A model may add the channel axis of an image itself.
    if len(shape) == 2 and any(isinstance(n.op, Windowed) and len(n.op.size) == 2 for n in graph.reached):
        shape = (*shape, 1)
    reads |= {"channels_first": graph.channels_first, "channel_axis": _channel_axis(graph)}
    return infer_domain(data, shape, options, **reads)


def infer_alone(data: Dataset, graph: Graph, name: str) -> Inferred:
    """Returns the domain that one of several inputs has if no flag describes it."""
    return shared_domain(data, graph.with_varied_input(name), Preprocessing(), DomainOptions())
