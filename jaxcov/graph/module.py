"""The one Flax module, which runs any graph, plain or lowered."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, Shaped

from jaxcov.core.inputs import check_names
from jaxcov.graph.graph import INPUT, Graph, source_name
from jaxcov.graph.layout import LayoutOp, MemoOp, Reduction, Value
from jaxcov.graph.ops import AttentionDecoder, Op, Recurrent, Stochastic, Tensor, Weight, Weights
from jaxcov.graph.ops.attention import count_heads
from jaxcov.graph.trace import Trace

Params = Mapping[str, Weights]  # by layer, then by weight, under their source names

_FLOOR = 50.0


def _draw_weights(key: PRNGKeyArray, weights: dict[str, Weight]) -> Weights:
    return {
        name: weight.init(jax.random.fold_in(key, index), weight.shape, "float32")
        for index, (name, weight) in enumerate(weights.items())
    }


def operate(op: Op, w: Weights, given: list[Any]) -> Any:
    """Applies an operation, in the layout of its inputs where it allows that."""
    if isinstance(op, LayoutOp):
        return op.evaluate(w, given[0])
    for x in given:
        if result := x.apply_in_layout(op, w, given):
            return result
    inputs = [x.as_value() for x in given]
    tile = next((value.tile for value in inputs if value.tile), None)
    if tile and op.elementwise and len({value.shape for value in inputs}) == 1:
        per_channel = {name: weight[None, :, None] for name, weight in w.items()}
        return Value(op(per_channel, *(value.tiled(tile).array for value in inputs)), inputs[0].shape, tile)
    return Value.plain(op(w, *(value.tiled(None).array for value in inputs)))


def activate(name: str, y: Any) -> Any:
    """Applies the activation of that name to a value in any layout."""
    return y if name == "linear" else y.activate(name)


def feed_further(graph: Graph, batches: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns batches of the inputs other than `INPUT` as the nodes read them, under their `source_name`."""
    check_names(graph.further, batches, "the batch")
    fed = {}
    for name, each in graph.further.items():
        x, source = each.arrange(jnp.asarray(batches[name])), source_name(name)
        stays_whole = jnp.issubdtype(x.dtype, jnp.integer) and graph.looks_up(source)
        fed[source] = x.astype(jnp.int32 if stays_whole else jnp.float32)
    return fed


def _floored_softmax(y: Any) -> Value:
    """Returns a softmax whose values below e⁻⁵⁰ fall ever more slowly, so that each keeps a gradient."""
    plain = y.tiled(None)
    logs = jax.nn.log_softmax(plain.array)
    below = jnp.where(logs < -_FLOOR, -_FLOOR - logs, 0)
    return plain._replace(array=jnp.exp(jnp.where(below > 0, -_FLOOR - 2 * jnp.log1p(below / 2), logs)))


class GraphModule(nn.Module):
    """Runs a graph and returns its `Trace`.

    In training it draws from the `dropout` stream and puts new batch statistics in `statistics`.
    """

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
            self.put_variable("params", name, _draw_weights(self.make_rng("params"), weights))

    def __call__(
        self,
        x: Shaped[Array, "b ..."] | Mapping[str, Tensor],
        memo: Mapping[str, Tensor] | None = None,
        nudge: Tensor | None = None,
    ) -> Trace:
        """Runs the graph on a batch of `INPUT`, or on a batch of each of its `sources`.

        `memo` is that of a pass over inputs that differ from `x` inside the graph's patch alone.

        `nudge` is added to the tokens' embeddings, so that there is something to take a gradient by.
        """
        if self.is_initializing():
            self.initialise()
        sources = x if isinstance(x, Mapping) else {INPUT: x}
        values: dict[str, Any] = {name: Value.plain(array) for name, array in sources.items()}
        waiting: dict[str, list[Tensor]] = {}
        kept, masks, steps, heads, logits = {}, {}, {}, {}, None
        for node in self.graph.nodes:
            w: Weights = self.get_variable("params", node.name) or self.get_variable(
                "params", node.tied or "", {}
            )
            inputs = [values[name] for name in node.inputs]
            if waiting and isinstance(node.op, LayoutOp) and (settled := node.op.settle(inputs[0], waiting)):
                inputs[0], waiting = settled
                for name in list(waiting):
                    values[name] = values[name].knowing(
                        dict(zip(self.reductions, waiting.pop(name), strict=True))
                    )
            if self.training and isinstance(node.op, Stochastic) and node.owner not in self.frozen:
                array, statistics = node.op.train(w, self.make_rng("dropout"), inputs[0].tiled(None).array)
                self.put_variable("statistics", node.owner, statistics)
                y = Value.plain(array)
            elif self.taught is not None and isinstance(node.op, AttentionDecoder):
                y = Value.plain(
                    node.op.teacher_force(w, self.taught, *(each.tiled(None).array for each in inputs))
                )
            elif isinstance(node.op, MemoOp):
                y, kept[node.name] = node.op.recall(w, inputs[0], None if memo is None else memo[node.name])
            elif isinstance(node.op, Recurrent):
                array, steps[node.name] = node.op.unroll(w, *(each.tiled(None).array for each in inputs))
                y = Value.plain(array)
            else:
                y = operate(node.op, w, inputs)
            if count_heads(op := cast(Any, node.op)):  # XLA computes them once, for this and for `y`
                heads[node.name] = op.attend(w, *(each.tiled(None).array for each in inputs))
            if nudge is not None and node is self.graph.embedding:
                y = Value.plain(y.array + nudge)
            if node is self.graph.head:
                logits = y
            done = values[node.name] = (
                _floored_softmax(y) if node.name in self.graph.floored else activate(node.activation, y)
            )
            is_counted = node.name in self.counted and not node.mask
            if is_counted and (reduced := done.reduce_early(self.reductions)) is not None:
                waiting[node.name] = reduced
            if node.mask:
                masks[node.name] = values[node.mask].tiled(None).array
        values = {name: value for name, value in values.items() if name not in sources}
        output = values[self.graph.nodes[-1].name]
        flat = [
            value.tiled(None).array.reshape(len(sources[INPUT]), math.prod(value.shape))
            for value in (logits or output, output)
        ]
        directions = {name: steps[node.name] for name, node in self.graph.recurrent.items()}
        answered = masks.get(self.graph.nodes[-1].name)
        return Trace(flat[0], flat[1], values, kept, masks, directions, answered, heads)


def run_plainly(graph: Graph, params: Params, x: Any) -> Trace:
    """Runs a graph on a batch as its source framework takes it: an array, or a dictionary for several."""
    if graph.inputs:
        own = next(each for each in graph.inputs if each.name == graph.varied)
        x = {INPUT: own.arrange(x[own.name]).astype(jnp.float32)} | feed_further(graph, x)
    elif graph.channels_first:
        x = jnp.moveaxis(x, 1, -1)
    trace: Any = GraphModule(graph).apply({"params": params}, x)
    return trace


def initial_params(graph: Graph, seed: int) -> Params:
    """Returns untrained weights for the graph."""
    return GraphModule(graph).init(jax.random.key(seed), method="initialise").get("params", {})
