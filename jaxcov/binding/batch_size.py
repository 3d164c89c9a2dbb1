"""Chooses how many inputs go through some models at once."""

import math
from collections.abc import Sequence

from jaxcov.backends.batches import (
    accelerator_batch_size,
    forward_batch_size,
    gradient_batch_size,
    recurrent_batch_size,
)
from jaxcov.backends.compiling import is_cpu
from jaxcov.backends.cpu.forward import is_mostly_wide
from jaxcov.binding.bound_model import BoundModel


def default_batch_size(
    subjects: Sequence[BoundModel], rows: float = math.inf, *, gradients: bool = True
) -> int:
    """Returns how many inputs the device in use should take through these models at once."""
    graphs = [subject.graph for subject in subjects]
    weights = sum(graph.size for graph in graphs)
    # A recurrent layer keeps some vectors for each step, and all its gates for a gradient.
    unfolded = sum(
        graph.shapes[node.inputs[0]][0] * getattr(node.op, "units", 0) * (8 if gradients else 2)
        for graph in graphs
        for node in graph.recurrent.values()
    )
    activations = sum(graph.activations for graph in graphs) + unfolded
    if not is_cpu():
        return accelerator_batch_size(activations, weights, rows)
    if unfolded:
        return recurrent_batch_size(activations, weights, rows)
    if not gradients:
        largest = max(math.prod(shape) for graph in graphs for shape in graph.shapes.values())
        return forward_batch_size(largest, weights, rows, by_pixels=all(map(is_mostly_wide, graphs)))
    return gradient_batch_size(activations, weights, rows)
