"""Brings a caller's batch, which may be traced, into the form that a bound model takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcov.binding.bind import bind
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import AUDIO, IMAGE, TABLE
from jaxcov.core.errors import InputError
from jaxcov.core.inputs import FLOAT, Input, as_numpy, check_names, is_instance, quote_names
from jaxcov.core.task_names import REGRESSION
from jaxcov.data.dataset import find_column_order
from jaxcov.data.domains.base import uniform_domain
from jaxcov.graph.graph import Graph
from jaxcov.graph.model import Batches, Model

BYTES, INTEGERS, FLOATS = STORAGES = ("bytes", "integers", "floats")


def classify_storage(dtype: Any) -> str:
    """Returns which of the `STORAGES` an array's type is. The usual scaling depends on that alone."""
    dtype = np.dtype(dtype)
    return BYTES if dtype == np.uint8 else INTEGERS if dtype.kind in "biu" else FLOATS


def list_inputs(graph: Graph) -> tuple[Input, ...]:
    """Returns the graph's inputs. A lone one is called x."""
    return graph.inputs or (Input("x", graph.source_shape, FLOAT, graph.channels_first),)


def _read_frame(frame: Any, features: Sequence[str] | None) -> np.ndarray:
    """Returns a pandas frame's values. Where both have names, its columns are matched to the features."""
    is_named = all(isinstance(name, str) for name in frame.columns)
    order = find_column_order(features, list(frame.columns), False) if features and is_named else None
    return np.column_stack([frame.iloc[:, index] for index in order or range(frame.shape[1])])


def name_arrays(graph: Graph, x: Batches, features: Sequence[str] | None = None) -> dict[str, Any]:
    """Returns a NumPy or JAX batch of each of the graph's inputs, by the names of `list_inputs`."""
    if is_instance(x, "pandas", "DataFrame"):
        x = _read_frame(x, features)
    names = [each.name for each in list_inputs(graph)]
    if not graph.inputs and isinstance(x, Mapping) and len(x) != 1:
        raise InputError(f"the model takes one input, but the dictionary holds {quote_names(x) or 'none'}")
    if not graph.inputs:
        x = {names[0]: next(iter(x.values())) if isinstance(x, Mapping) else x}
    if not isinstance(x, Mapping):
        raise InputError(f"the model takes a dictionary with a batch of each of {quote_names(names)}")
    check_names(names, x, "the dictionary")
    arrays: Any = {name: x[name] if isinstance(x[name], jax.Array) else as_numpy(x[name]) for name in names}
    for array in arrays.values():
        if array.dtype.kind in "OSU":
            raise InputError(f"a batch must be numbers, got {array.dtype}; load_data turns text into tokens")
    if len(sizes := {array.shape[:1] for array in arrays.values()}) > 1 or sizes & {(), (0,)}:
        shapes = ", ".join(f"{name!r} has shape {array.shape}" for name, array in arrays.items())
        raise InputError(f"each input must be a batch, with the same number of rows above 0, but {shapes}")
    return arrays


def bind_by_storage(model: Model, storage: str) -> BoundModel | None:
    """Returns the model with the scaling that is usual for such inputs, or None if their values must tell.

    Bytes are grey levels if the model takes images, and integers are 16-bit samples if it takes sound.
    """
    shape = model.graph.input_shape
    is_scaled = model.preprocessing.divide or model.graph.vocabulary or model.sample_rate
    if storage == BYTES and len(shape) < 3 and not is_scaled:
        return None
    # As in a data set, frames lie one below the other, and a series is a grey image.
    stacked = (int(np.prod(shape[:-2])), *shape[-2:]) if len(shape) > 2 else (*shape, 1)[: 2 * len(shape) - 1]
    kind = AUDIO if model.sample_rate else IMAGE if len(shape) > 2 else TABLE
    is_grey = kind == IMAGE and storage == BYTES
    domain = uniform_domain(0, 255, integer=storage != FLOATS, kind=kind, shape=stacked, grey_levels=is_grey)
    return bind(model if is_grey else model.changed(span=None), domain, REGRESSION)
