"""Which token an imported model takes for padding, where its source has no mask that says so."""

import numpy as np

from jaxcov.models.graph import INPUT, Graph, Node
from jaxcov.models.model import Model
from jaxcov.models.module import Params
from jaxcov.models.ops import Mask, Recurrent

_TRIED = 16  # tokens at each end of the vocabulary


def _uncounted(graph: Graph, params: Params, vocabulary: int) -> int | None:
    """The one token that adds nothing to the length that the first masked layer is given."""
    masks = (n.inputs[1] for n in graph.nodes if isinstance(n.op, Recurrent) and n.op.masked)
    if (
        not (mask := next(masks, None))
        or len(graph.input_shape) > 1
        or graph.shapes[mask] != graph.input_shape
    ):
        return None
    tokens = np.unique(np.arange(-_TRIED, _TRIED) % vocabulary)
    rows = np.repeat(tokens[:, None], graph.input_shape[0], axis=1)
    rows[:, 0] = (tokens + 1) % vocabulary
    nodes = graph.nodes[: list(graph.shapes).index(mask)]
    found = tokens[np.asarray(Model(Graph(graph.input_shape, nodes), params)(rows)).sum(axis=1) == 1]
    return found.item() if len(found) == 1 else None


def showing_padding(graph: Graph, params: Params, declared: int | None = None) -> Graph:
    """With a mask of the input that nothing reads, from which jobs learn the token."""
    if not graph.vocabulary or any(isinstance(node.op, Mask) for node in graph.nodes):
        return graph
    if (token := _uncounted(graph, params, graph.vocabulary) if declared is None else declared) is None:
        return graph
    mask = Node("(padding)", Mask(float(token)), (INPUT,), graph.input_shape, inner=True)
    return graph.with_nodes((mask, *graph.nodes))
