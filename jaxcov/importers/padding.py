"""Finds the token that an imported model takes for padding, where its source has no mask that says so."""

import re

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Dataset
from jaxcov.data.settings import NO_PADDING
from jaxcov.data.tokens.padding import after_the_end
from jaxcov.graph.graph import INPUT, Graph, Node
from jaxcov.graph.model import Model
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Mask, Recurrent

MASK_INPUTS = ("attention_mask", "input_mask")  # of an ONNX file, which jaxcov derives from the tokens
TYPE_INPUTS = ("token_type_ids", "segment_ids")

_TRIED = 16  # tokens at each end of the vocabulary


def _infer_padding_token(graph: Graph, params: Params, vocabulary: int) -> int | None:
    """Returns the one token that adds nothing to the length that the first masked layer is given."""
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


def record_padding(graph: Graph, params: Params, declared: int | None = None) -> Graph:
    """Records the padding token in a graph, as a mask of the input that jobs can find and no node reads."""
    if graph.inputs or not graph.vocabulary or any(isinstance(node.op, Mask) for node in graph.nodes):
        return graph
    if (
        token := _infer_padding_token(graph, params, graph.vocabulary) if declared is None else declared
    ) is None:
        return graph
    mask = Node("(padding)", Mask(float(token)), (INPUT,), graph.input_shape, inner=True)
    return graph.with_nodes((mask, *graph.nodes))


def assumed_mask(graph: Graph) -> Node | None:
    """Returns the node that derives a file's attention mask, if nothing in the file says that 0 pads."""
    name = re.compile(rf"({'|'.join(MASK_INPUTS)})(:\d+)?/mask")
    return next((node for node in graph.nodes if node.op == Mask(0.0) and name.fullmatch(node.name)), None)


def _find_doubt(x: np.ndarray) -> str | None:
    """Returns what in these rows of tokens speaks against 0 as their padding."""
    zero = x == 0
    leading, trailing = np.logical_and.accumulate(zero, axis=1), after_the_end(zero)
    if len(x) > 1 and (leading.sum(axis=1) == 1).all():
        return "every row starts with one 0"
    if trailing.any() or (leading.sum(axis=1) > 1).any():
        return None
    if (zero & ~leading).any():
        return "0 stands amid other tokens and ends no row"
    ends = after_the_end(x == x[:, -1:])
    fills = np.unique(x[ends.sum(axis=1) > 2, -1])
    return f"rows are filled up with {fills[0]:g}" if len(fills) == 1 and fills[0] not in x[~ends] else None


def mask_as_padded(model: Model, rows: Dataset, *, asks: bool = True) -> Model:
    """Makes an `assumed_mask` hide the token of --padding. Asks for the flag if the data leaves doubt."""
    if (node := assumed_mask(model.graph)) is None:
        return model
    if (given := rows.options.padding) is not None:
        token = NO_TOKEN if given == NO_PADDING else given
        return model.changed(graph=model.graph.with_ops({node.name: Mask(float(token))}))
    _, sample = next((rows.whole or rows).chunks())
    if asks and not rows.vocabulary and (doubt := _find_doubt(sample.reshape(len(sample), -1))):
        raise InputError(
            f"{model.name} must be told its padding. That is usually token 0, but in the data {doubt}; "
            f"give --padding=0, the number of another token, or --padding={NO_PADDING}"
        )
    return model
