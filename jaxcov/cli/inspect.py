"""jaxcov inspect"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.binding.layers import BY_LAYERS, LayerOptions
from jaxcov.cli.common import MODEL_HELP, Flags
from jaxcov.cli.main import DONE
from jaxcov.core.options import SHAPE, Options, option
from jaxcov.core.terminal import Terminal, format_count
from jaxcov.graph.blocks.finding import TransformerBlock, find_blocks
from jaxcov.graph.blocks.neurons import KINDS, parse_part
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.model_builder import OpenShape
from jaxcov.graph.ops import Activate
from jaxcov.importers.loading import find_architecture, load_model
from jaxcov.importers.outputs import OutputOptions
from jaxcov.reporting.blocks import HEADINGS, MOST_NAMED

Row = tuple[Any, ...]


@dataclass(frozen=True)
class ShapeOptions(Options):
    input_shape: tuple[int, ...] | None = option(
        SHAPE, None, "One input's shape, such as 3,224,224, for a model that leaves it open."
    )


def define(flags: Flags) -> None:
    flags.texts("model", MODEL_HELP)
    flags.options(OutputOptions, LayerOptions, ShapeOptions)


def _describe_operation(node: Node) -> str:
    if isinstance(node.op, Activate):
        return node.activation
    name = type(node.op).__name__
    return name if node.activation == "linear" else f"{name}, {node.activation}"


def _format_shape(shape: OpenShape) -> str:
    return "×".join(str(n or "any") for n in shape)


def _load_graph(spec: str, shape: tuple[int, ...] | None, output: str | None) -> tuple[Graph, str]:
    """Returns the graph, and a description of its input and of which output it gives."""
    if (known := find_architecture(spec)) and not output:  # which spares drawing its weights
        return known.graph(shape), _format_shape(shape or known.input_shape)
    model = load_model(spec, shape and np.broadcast_to(0, (1, *shape)), output=output)
    model.require_white_box("inspect", "a model's layers")
    stated, size = model.builder and model.builder.input_shape, _format_shape(model.graph.source_shape)
    size = f"{_format_shape(stated)}, shown for {size}" if stated else size
    if model.graph.inputs:
        shapes = [each.shape for each in (model.builder or model).inputs]
        pairs = zip(model.inputs, shapes, strict=True)
        size = " and ".join(each._replace(shape=shape).describe() for each, shape in pairs)
        if model.builder:
            size += f", shown for {' and '.join(_format_shape(each.shape or (1,)) for each in model.inputs)}"
    if model.output and model.output_names:
        size += f", output {model.output} (of {', '.join(model.output_names)})"
    return model.graph, size


def _count_weights(graph: Graph) -> dict[str, int]:
    """Counts the weights of each layer. Those of an inner step go to the layer that follows it."""
    counts, waiting = {}, 0
    for node in graph.nodes:
        waiting += graph.weight_count(node.name)
        if not node.inner:
            counts[node.name], waiting = waiting, 0
    return counts


def _leave_out_blocks(rows: Sequence[Row], blocks: Sequence[TransformerBlock]) -> Iterator[Row]:
    """Yields the rows of the layers, with one for each stretch of blocks or of many other layers."""
    within = frozenset().union(*(block.nodes for block in blocks))
    for is_within, stretch in itertools.groupby(rows, lambda row: row[0] in within):
        own = list(stretch)
        if is_within or len(own) > MOST_NAMED:
            sums = (sum(row[column] or 0 for row in own) or "" for column in (3, 4))
            yield f"({format_count(len(own), 'layer')})", "in blocks" if is_within else "", own[-1][2], *sums
        else:
            yield from own


def _print_blocks(terminal: Terminal, blocks: Sequence[TransformerBlock], neurons: dict[str, int]) -> None:
    rows = (
        [f"block{number}", block.closing, *(neurons.get(f"block{number}.{kind}", "") for kind in KINDS)]
        for number, block in enumerate(blocks, 1)
    )
    terminal.say()
    terminal.table(["block", "last projection", *HEADINGS], rows, text_columns=2)


def run(flags: Flags) -> int:
    terminal, specs, settings = Terminal(), flags.required("model"), flags.settings()
    shape, layers = ShapeOptions.among(settings).input_shape, LayerOptions.among(settings)
    outputs = OutputOptions.among(settings).for_models(len(specs))
    graphs = [_load_graph(spec, shape, output) for spec, output in zip(specs, outputs, strict=True)]
    for spec, (graph, size) in zip(specs, graphs, strict=True):
        blocks = find_blocks(graph)
        neurons, weights = layers.count_neurons(graph, blocks), _count_weights(graph)
        is_short = bool(blocks) and not layers.layers and layers.neurons != BY_LAYERS
        rows = [
            (
                node.name,
                _describe_operation(node),
                _format_shape(node.shape),
                weights[node.name] or "",
                neurons.get(node.name, ""),
            )
            for node in graph.nodes
            if not node.inner
        ]
        terminal.say(f"{spec}, input {size}")
        shown = _leave_out_blocks(rows, blocks) if is_short else rows
        terminal.table(["layer", "operation", "shape", "weights", "neurons"], shown, text_columns=3)
        if any(map(parse_part, neurons)):
            _print_blocks(terminal, blocks, neurons)
        totals = {"layer": len(rows), "weight": graph.size, "neuron": sum(neurons.values())}
        terminal.say(", ".join(format_count(count, noun) for noun, count in totals.items()))
        if is_short:
            terminal.say("--neurons=layers lists every layer.")
        if graph.recurrent:
            terminal.say(f"Recurrent, for layer=: {', '.join(graph.recurrent)}")
    return DONE
