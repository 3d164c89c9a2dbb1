"""jaxcov inspect"""

from jaxcov.cli.common import MODEL_HELP, Flags
from jaxcov.cli.main import DONE
from jaxcov.models.graph import Graph, Node
from jaxcov.models.loading import load_model, zoo_architecture
from jaxcov.models.ops import Activate, Shape
from jaxcov.models.subject import LayerOptions
from jaxcov.terminal import Terminal, counted


def define(flags: Flags) -> None:
    flags.texts("model", MODEL_HELP)
    flags.options(LayerOptions)


def _operation(node: Node) -> str:
    if isinstance(node.op, Activate):
        return node.activation
    return type(node.op).__name__ + f", {node.activation}" * (node.activation != "linear")


def _size(shape: Shape) -> str:
    return "×".join(map(str, shape))


def _graph(spec: str) -> Graph:
    known = zoo_architecture(spec)  # which spares drawing its weights
    return known.graph() if known else load_model(spec).graph


def run(flags: Flags) -> int:
    terminal, specs = Terminal(), flags.required("model")
    for spec, graph in zip(specs, [_graph(spec) for spec in specs], strict=True):
        neurons = graph.neurons(**flags.settings())
        rows = [
            (
                node.name,
                _operation(node),
                _size(node.shape),
                graph.weight_count(node.name) or "",
                neurons.get(node.name, ""),
            )
            for node in graph.nodes
        ]
        terminal.say(f"{spec}, input {_size(graph.input_shape)}")
        terminal.table(["layer", "operation", "shape", "weights", "neurons"], rows, text_columns=3)
        totals = {"layer": len(rows), "weight": graph.size, "neuron": sum(neurons.values())}
        terminal.say(", ".join(counted(count, noun) for noun, count in totals.items()))
    return DONE
