"""A model without a mask runs through its padding. This finds those steps, so that they do not count."""

from collections.abc import Collection

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxcov.core.task import TaskTraits
from jaxcov.graph.graph import INPUT, Graph
from jaxcov.graph.trace import Trace

_ROUNDING = 1e-5


def reads_padding(graph: Graph) -> bool:
    return any(not getattr(node.op, "masked", False) for node in graph.recurrent.values())


def _apply_mask(graph: Graph, trace: Trace, layers: Collection[str], real: Bool[Array, "b steps"]) -> Trace:
    steps = {
        name: own._replace(real=real.T)
        if own.real is None and graph.recurrent[name].inputs[0] in layers
        else own
        for name, own in trace.steps.items()
    }
    return trace._replace(masks={**dict.fromkeys(layers, real), **trace.masks}, steps=steps)


def mask_padded_steps(
    graph: Graph, trace: Trace, differs: Bool[Array, "b values"], task: TaskTraits
) -> Trace:
    """Masks the steps that hold only padding. `differs` flags the input's values that are not padding."""
    real = differs.reshape(len(differs), graph.input_shape[0], -1).any(axis=2)
    if trace.answered is None and task.predicts_next and graph.nodes[-1].name in graph.stepwise:
        trace = trace._replace(answered=real)
    return _apply_mask(graph, trace, graph.stepwise, real)


def unmasked_frames(graph: Graph) -> str | None:
    """Returns the layer that feeds a sound's frames to the first recurrent layer, if a mask is lacking."""
    first = next((node for node in graph.reached if node.name in graph.recurrent), None)
    return first.inputs[0] if first and reads_padding(graph) and first.inputs[0] != INPUT else None


def mask_silent_steps(graph: Graph, frames: str, trace: Trace, silent: Trace) -> Trace:
    """Masks the frames after the last one that differs from what silence gives."""
    ours, theirs = (each.layers[frames].tiled(None).array for each in (trace, silent))
    heard = (jnp.abs(ours - theirs) > _ROUNDING * jnp.maximum(jnp.abs(theirs), 1)).any(axis=2)
    return _apply_mask(
        graph, trace, graph.in_step_with(frames), lax.cummax(heard.astype(jnp.int8), 1, reverse=True) > 0
    )
