"""The one Flax module, which runs any graph, plain or lowered."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcov.backends.cpu.patch import Patched, memo_of
from jaxcov.backends.cpu.pixel_layout import Pixels, Reduction, per_pixel
from jaxcov.backends.cpu.pixels import OnPixels
from jaxcov.backends.cpu.tiled import Lowered
from jaxcov.graph.activations import ACROSS_CHANNELS, activation
from jaxcov.graph.graph import INPUT, Graph
from jaxcov.graph.layout import Value, stored
from jaxcov.graph.ops import AttentionDecoder, Op, Recurrent, Stochastic, Tensor, Weight, Weights
from jaxcov.graph.trace import Trace

Params = Mapping[str, Weights]  # by layer, then by weight, under their source names

_FLOOR = 50.0


def _initial(key: PRNGKeyArray, weights: dict[str, Weight]) -> Weights:
    return {
        name: weight.init(jax.random.fold_in(key, index), weight.shape, "float32")
        for index, (name, weight) in enumerate(weights.items())
    }


def operate(op: Op, w: Weights, given: list[Value | Pixels]) -> Any:
    """In the layout of the inputs where the operation allows it."""
    if isinstance(op, OnPixels):
        return op.run(w, Pixels.of(given[0]))
    if result := per_pixel(op, w, given):
        return result
    inputs = [x.tiled(None) if isinstance(x, Pixels) else x for x in given]
    if isinstance(op, Lowered):
        return op.run(w, inputs[0])
    tile = next((value.tile for value in inputs if value.tile), None)
    if tile and op.elementwise and len({value.shape for value in inputs}) == 1:
        per_channel = {name: weight[None, :, None] for name, weight in w.items()}
        return Value(op(per_channel, *(value.tiled(tile).array for value in inputs)), inputs[0].shape, tile)
    return Value.plain(op(w, *(value.tiled(None).array for value in inputs)))


def activate(name: str, y: Value | Pixels) -> Value | Pixels:
    if name == "linear":
        return y
    if isinstance(y, Pixels):
        return Pixels.kept(activation(name)(y.array), y.shape, y.tile)
    y = y.tiled(None) if name in ACROSS_CHANNELS else y
    return y._replace(array=activation(name)(y.array))


def _floored_softmax(y: Value | Pixels) -> Value:
    """A softmax whose probabilities below e⁻⁵⁰ fall ever more slowly, so that each keeps a gradient."""
    plain = y.tiled(None)
    logs = jax.nn.log_softmax(plain.array)
    below = jnp.where(logs < -_FLOOR, -_FLOOR - logs, 0)
    return plain._replace(array=jnp.exp(jnp.where(below > 0, -_FLOOR - 2 * jnp.log1p(below / 2), logs)))


class GraphModule(nn.Module):
    """In training it draws from the `dropout` stream and puts new batch statistics in `statistics`."""

    graph: Graph
    training: bool = False
    # What the trace will be asked for. XLA would leave these reductions to the end, and keep every layer.
    counted: Collection[str] = ()
    reductions: Sequence[Reduction] = ()
    frozen: Collection[str] = ()  # layers that run as in inference even in training
    taught: Int[Array, "b steps"] | None = None  # in training, the tokens that a decoder should write

    def initialise(self) -> None:
        # `self.param` would trace every initialiser again on each call, only to check shapes.
        for name, weights in self.graph.weights.items():
            self.put_variable("params", name, _initial(self.make_rng("params"), weights))

    def __call__(
        self, x: Float[Array, "b ..."], memo: Mapping[str, Tensor] | None = None, nudge: Tensor | None = None
    ) -> Trace:
        """`memo` is that of a pass over inputs that differ from `x` inside the graph's patch alone.

        `nudge` is added to the tokens' embeddings, so that there is something to take a gradient by.
        """
        if self.is_initializing():
            self.initialise()
        values: dict[str, Any] = {INPUT: Value.plain(x)}
        waiting: dict[str, list[Tensor]] = {}
        kept, masks, steps, logits = {}, {}, {}, None
        for node in self.graph.nodes:
            w: Weights = self.get_variable("params", node.name) or self.get_variable(
                "params", node.tied or "", {}
            )
            inputs = [values[name] for name in node.inputs]
            if waiting and isinstance(node.op, OnPixels) and isinstance(inputs[0], Pixels):
                array, waiting = stored((inputs[0].array, waiting))
                inputs[0] = dataclasses.replace(inputs[0], array=array)
                for name in list(waiting):
                    values[name] = values[name].knowing(
                        dict(zip(self.reductions, waiting.pop(name), strict=True))
                    )
            if self.training and isinstance(node.op, Stochastic) and node.owner not in self.frozen:
                array, statistics = node.op.train(w, self.make_rng("dropout"), inputs[0].tiled(None).array)
                self.put_variable("statistics", node.owner, statistics)
                y = Value.plain(array)
            elif self.taught is not None and isinstance(node.op, AttentionDecoder):
                y = Value.plain(node.op.taught(w, self.taught, *(each.tiled(None).array for each in inputs)))
            elif isinstance(node.op, Patched):
                y = operate(node.op.conv, w, inputs)
                y = y if memo is None else node.op.refresh(w, inputs[0], y, memo[node.name])
                kept[node.name] = memo_of(y)
            elif isinstance(node.op, Recurrent):
                array, steps[node.name] = node.op.unfolded(w, *(each.tiled(None).array for each in inputs))
                y = Value.plain(array)
            else:
                y = operate(node.op, w, inputs)
            if nudge is not None and node is self.graph.embedding:
                y = Value.plain(y.array + nudge)
            if node is self.graph.head:
                logits = y
            done = values[node.name] = (
                _floored_softmax(y) if node.name in self.graph.floored else activate(node.activation, y)
            )
            if isinstance(done, Pixels) and node.name in self.counted and not node.mask:
                waiting[node.name] = [done.reduced(reduce) for reduce in self.reductions]
            if node.mask:
                masks[node.name] = values[node.mask].tiled(None).array
        del values[INPUT]
        output = values[self.graph.nodes[-1].name]
        flat = [
            value.tiled(None).array.reshape(len(x), math.prod(value.shape))
            for value in (logits or output, output)
        ]
        directions = {name: steps[node.name] for name, node in self.graph.recurrent.items()}
        answered = masks.get(self.graph.nodes[-1].name)
        return Trace(flat[0], flat[1], values, kept, masks, directions, answered)


def initial_params(graph: Graph, seed: int) -> Params:
    return GraphModule(graph).init(jax.random.key(seed), method="initialise").get("params", {})
