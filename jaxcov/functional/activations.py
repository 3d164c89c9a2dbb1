"""The values that a model's layers take on a batch."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input, narrow
from jaxcov.core.pytree import outside_trace
from jaxcov.coverage.criterion import match_layers
from jaxcov.functional.batches import (
    BYTES,
    FLOATS,
    bind_by_storage,
    classify_storage,
    list_inputs,
    name_arrays,
)
from jaxcov.graph.blocks.finding import find_blocks
from jaxcov.graph.blocks.neurons import list_parts
from jaxcov.graph.blocks.states import show_blocks
from jaxcov.graph.graph import Graph
from jaxcov.graph.model import Batches, Model
from jaxcov.graph.module import GraphModule
from jaxcov.graph.preprocessing import Preprocessing
from jaxcov.graph.trace import Trace
from jaxcov.importers.loading import Spec, load_model

LayerValues = Array | dict[str, Array]


def _load(spec: Spec, x: Batches) -> Model:
    """Returns the model at the batch's size."""
    if not isinstance(spec, Model):
        example = jax.tree.map(
            lambda a: np.ones(a.shape, a.dtype) if isinstance(a, jax.core.Tracer) else a, x
        )
        has_example = isinstance(spec, tuple) and hasattr(spec[-1], "shape")
        return outside_trace(load_model, spec, None if has_example else example)
    arrays = name_arrays(spec.graph, x)
    if all(each.fits(arrays[each.name].shape[1:]) for each in list_inputs(spec.graph)):
        return spec
    stored = {name: Input.like(name, array) for name, array in arrays.items()}
    return spec.sized(stored if spec.graph.inputs else stored["x"].shape)


def _choose_layers(graph: Graph, layers: Any) -> tuple[str, ...]:
    names = [node.name for node in graph.nodes if not node.inner or node.name in graph.recurrent]
    if layers is None or layers is ...:
        return tuple(names)
    patterns: list[Any] = (
        list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    )
    if not all(isinstance(each, str) for each in patterns):
        raise InputError(f"layers takes a name, a regular expression or a list of those, got {layers!r}")
    parts = [*names, *list_parts(find_blocks(graph))]
    found = (match_layers(each, parts if "block" in each else names, "layers") for each in patterns)
    return tuple(dict.fromkeys(name for some in found for name in some))


def _read_layer(trace: Trace, name: str) -> LayerValues:
    output = trace.layers[name].tiled(None).array
    if name not in trace.steps:
        return output
    vectors, real, _ = trace.steps[name]
    real = jnp.ones(vectors["h"].shape[:2], bool) if real is None else real
    return {"output": output, "real": real.T} | {key: own.swapaxes(0, 1) for key, own in vectors.items()}


@functools.partial(jax.jit, static_argnums=2)
def _read_layers(subject: BoundModel, arrays: dict[str, Array], names: tuple[str, ...]) -> list[LayerValues]:
    graph = subject.graph
    varied = next(each for each in list_inputs(graph) if each.name not in graph.further)
    x = varied.arrange(arrays[varied.name]).astype(jnp.float32)
    fed = subject.feed(x.reshape(len(x), -1), {name: arrays[name] for name in graph.further})
    trace: Any = GraphModule(graph).apply({"params": subject.params}, fed)
    trace = trace._replace(layers=show_blocks(trace, subject.blocks, names).layers)
    return [_read_layer(trace, name) for name in names]


def _bind_preprocessed(model: Model, arrays: dict[str, Any]) -> BoundModel:
    as_bytes = [each.name for each in model.inputs if each.dtype == "float32"]
    further = [name for name in model.graph.further if name in as_bytes and arrays[name].dtype == jnp.uint8]
    storage = classify_storage(arrays[model.graph.varied or "x"].dtype)
    if not further and (subject := bind_by_storage(model, storage)):
        return subject
    which = f"the input {further[0]!r} is" if further else "the inputs are"
    raise InputError(
        f"{which} {BYTES}, which {model.name} may take as they are or divided by 255; give floats"
        + ("" if further else ", or load the model with divide=")
    )


def activations(
    model: Spec, x: Batches, layers: str | Sequence[str] | None = None, *, preprocess: bool = True
) -> dict[str, LayerValues]:
    """Returns the values of a model's layers on a batch.

    With a `Model` it is a pure function of the weights and of `x`, so it can be jitted and differentiated.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        x: A batch or, for a model with several inputs, a dictionary with a batch of each.
        layers: A layer's name, a regular expression that is searched in the names, or a list of those.
            By default all layers. A transformer also has `block1.attention`, `block1.feed_forward`,
            `block1.output` and so on.
        preprocess: Whether the model's `divide`, `mean`, `std` and `bgr` apply to `x`, as in `measure`.
            Without a `divide`, 8-bit images are divided by 255, integer sound by 32768, and floats by 1.
            If False, `x` is taken as `model(x)` takes it.

    Returns:
        By layer, an array with one row for each input and with its channels last. Each direction of a
        recurrent layer gives a dictionary: its `output`; the flags `real` (rows, steps), which are False
        where it skipped padding; and arrays (rows, steps, units) in the input's order. Those are `h`, and
        also `c`, `i`, `f` and `o` for an LSTM, or `z` and `r` for a GRU.

    Example:
        >>> import jaxcov, numpy as np
        >>> values = jaxcov.activations("lstm", np.zeros((2, 5, 28), np.float32))
        >>> values["lstm_1"]["c"].shape, values["predictions"].shape
        ((2, 5, 128), (2, 10))
    """
    model = _load(model, x)
    model.require_white_box("activations", "neurons")
    arrays, names = name_arrays(model.graph, x, model.features), _choose_layers(model.graph, layers)
    if preprocess:
        subject: Any = _bind_preprocessed(model, arrays)
    else:
        subject = bind_by_storage(model.changed(preprocessing=Preprocessing(divide=1)), FLOATS)
    arrays = {name: own if isinstance(own, jax.Array) else narrow(own) for name, own in arrays.items()}
    return dict(zip(names, _read_layers(subject, arrays, names), strict=True))
