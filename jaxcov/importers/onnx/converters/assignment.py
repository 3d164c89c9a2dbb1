"""Converts assignment to fixed places, as in `y[:, t] = h`, into a gather from the two operands."""

import math
from dataclasses import replace

import numpy as np

from jaxcov.core.inputs import MAX_EXACT
from jaxcov.graph.ops import Concatenate
from jaxcov.importers.onnx.converters.indexing import gather
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.registry import converts, require
from jaxcov.importers.onnx.views import MIXES, BatchAxis, Operand, Unsupported, View, full_shape

_SHARED = -1


def _labels(value: Operand, start: int) -> np.ndarray:
    """Labels each number of the batch with its place within one input, that input, and its value if known."""
    places = np.arange(start, start + value.size).reshape(value.shape)
    if isinstance(value, np.ndarray) or not value.batch:
        known = value if isinstance(value, np.ndarray) else places
        return np.stack(np.broadcast_arrays(places, _SHARED, known), axis=-1)
    axis, inner, size = value.batch
    at = np.arange(value.full_shape[axis])
    places = places.take(at // (inner * size) * inner + at % inner, axis)
    owners = np.expand_dims(at // inner % size, tuple(range(1, value.ndim - axis)))
    return np.stack(np.broadcast_arrays(places, owners, places), axis=-1)


def _batch_among(owners: np.ndarray, size: int) -> BatchAxis:
    for axis, n in enumerate(owners.shape):
        along = np.moveaxis(owners, axis, -1)
        if n == size and ((along == np.arange(n)) | (along == _SHARED)).all():
            return BatchAxis(axis, 1, size)
    raise Unsupported(MIXES)


@converts("ScatterND")
def scatter(
    net: Network, x: Operand, indices: np.ndarray, updates: Operand, *, reduction: str = "none"
) -> View:
    require("reduction", reduction, "none")
    if x.size > MAX_EXACT:
        raise Unsupported(f"assigning among more than {MAX_EXACT:,} values is not supported")
    net.reserve(math.prod(full_shape(x)))
    labels = _labels(x, 0).astype(float)
    labels[tuple(np.moveaxis(indices, -1, 0))] = _labels(updates, x.size)
    places, owners, _ = np.moveaxis(labels, -1, 0)
    if batch := next((each.batch for each in (x, updates) if isinstance(each, View) and each.batch), None):
        batch = _batch_among(owners, batch.size)
        batch.take_one_input(
            np.stack([owners == _SHARED, labels[..., 2]], axis=-1)
        )  # raises unless all are alike
        places = places.take([0], batch.axis)
    parts = (net.reshape_node(net.lay_out(each, range(each.ndim)), (each.size,)) for each in (x, updates))
    both = View.of(net.add(Concatenate(), *parts), [0], 1, None)
    return replace(gather(net, both, places.astype(np.int64)), batch=batch)
