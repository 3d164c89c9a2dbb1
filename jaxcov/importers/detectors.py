"""What importers know of detectors: outputs that together make one answer, and the record of a YOLO file."""

import ast
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcov.core.inputs import as_numpy
from jaxcov.core.task_names import DETECTION
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.host_call import BlackBoxError
from jaxcov.graph.model_builder import Output
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Concatenate, Reshape, Shape

_MOST_RECORD = 10**6  # characters
_MOST_LISTED = 100  # boxes of one image, as in COCO's evaluation
_LISTED = [
    re.compile(f"(?i)(pred_|det_)?({part})") for part in ("b?boxes", "scores|confs?", "labels|classes")
]
_LIST = "boxes+scores+labels"

BoxList = Float[np.ndarray, "_boxes 6"]  # left, top, right, bottom, confidence and class


def find_listing(names: Iterable[Any]) -> list[str] | None:
    """Returns the names of the boxes, of their scores and of their classes, if each is among these."""
    found = [[name for name in map(str, names) if part.fullmatch(name)] for part in _LISTED]
    return [own[0] for own in found] if all(len(own) == 1 for own in found) else None


def is_box_list(rows: np.ndarray) -> bool:
    """Tells whether the last axis could hold a box's corners, its confidence and its class."""
    if rows.shape[-1:] != (6,) or rows.dtype.kind != "f" or (rows[..., 5] % 1).any():
        return False
    is_ordered = (rows[..., 2:4] >= rows[..., :2]).all(axis=-1)  # which a box that shows nothing need not be
    return bool((np.abs(rows[..., 4] - 0.5) < 0.501).all() and is_ordered.sum() >= 0.9 * is_ordered.size)


def _read_box_list(row: Any) -> BoxList | None:
    if isinstance(row, Mapping):
        if not (names := find_listing(row)):
            return None
        boxes, *others = (as_numpy(row[name]) for name in names)
        if any(4 * each.size != boxes.size or each.dtype.kind not in "uif" for each in others):
            raise BlackBoxError(f"{', '.join(names)} must hold four corners and two numbers for each box")
        return np.column_stack([boxes.reshape(-1, 4), *map(np.ravel, others)]).astype(float)
    if isinstance(row, list) and row and isinstance(row[0], Mapping) and "box" in row[0]:
        raise BlackBoxError(
            "a detector must give each image rows of (left, top, right, bottom, score, class)"
        )
    try:
        table = as_numpy(row)
    except ValueError:  # it is ragged
        return None
    return table.reshape(-1, 6) if not table.size or (table.ndim == 2 and is_box_list(table)) else None


def tabulate_boxes(result: Any) -> dict[str, np.ndarray] | None:
    """Returns a detector's outputs with equally many boxes for each image, if it gives a list for each."""
    if isinstance(result, Mapping) and (names := find_listing(result)):
        rows = zip(*(result[name] for name in names), strict=False)
        result = [dict(zip(names, row, strict=True)) for row in rows]
    if not isinstance(result, list) or not result or _read_box_list(result[0]) is None:
        return None
    table = np.zeros((len(result), _MOST_LISTED, 6), np.float32)
    for padded, own in zip(table, map(_read_box_list, result), strict=True):
        if own is None:
            return None
        padded[: len(own)] = own[np.argsort(-own[:, 4], kind="stable")[:_MOST_LISTED]]
    return {_LIST: table, "boxes": table[..., :4], "scores": table[..., 4]}


def pair_outputs(shapes: Mapping[str, Shape]) -> tuple[str, str] | None:
    """Returns the names of the boxes and of their scores, if just one pair of outputs could be those."""
    pairs = [
        (boxes, scores)
        for (boxes, own), (scores, other) in itertools.permutations(shapes.items(), 2)
        if len(own) == len(other) == 2 and own == (other[0], 4)
    ]
    for fits in (lambda pair: "box" in pair[0].lower(), lambda pair: "logits" in pair[1].lower()):
        pairs = list(filter(fits, pairs)) or pairs
    return pairs[0] if len(pairs) == 1 else None


def is_named_pair(name: str) -> bool:
    """Tells whether the name of an output shows it to be boxes that were joined with their scores."""
    return "box" in name.rpartition("+")[0].lower()


def _join_graphs(name: str, *built: tuple[Graph, Params]) -> tuple[Graph, Params]:
    """Returns one graph that gives the outputs of these side by side, and runs their common layers once."""
    nodes: dict[str, Node] = {}
    params: dict[str, Any] = {}
    by_inputs: dict[tuple[str, ...], list[Node]] = {}
    ends: list[Node] = []
    for graph, weights in built:
        earlier, names = set(nodes), dict[Any, Any]()
        for old in graph.nodes:
            inputs, own = tuple(names.get(each, each) for each in old.inputs), weights.get(old.name, {})
            node = dataclasses.replace(old, inputs=inputs, mask=names.get(old.mask), tied=names.get(old.tied))
            twins = (
                each.name
                for each in by_inputs.get(inputs, ())
                if each.name in earlier
                and each == dataclasses.replace(node, name=each.name)
                and all(np.array_equal(value, params[each.name][key]) for key, value in own.items())
            )
            numbered = itertools.chain([old.name], (f"{old.name}#{n}" for n in itertools.count(2)))
            new = names[old.name] = next(twins, None) or next(n for n in numbered if n not in nodes)
            if new not in nodes:
                nodes[new] = dataclasses.replace(node, name=new)
                by_inputs.setdefault(inputs, []).append(nodes[new])
                params |= {new: own} if own else {}
        if len((end := nodes[names[graph.nodes[-1].name]]).shape) == 1:
            column = f"{name}#{len(ends)}"
            end = nodes[column] = Node(column, Reshape((-1, 1)), (end.name,), (*end.shape, 1), inner=True)
        ends.append(end)
    shape = (ends[0].shape[0], sum(end.shape[1] for end in ends))
    last = Node(name, Concatenate(), tuple(end.name for end in ends), shape, inner=True)
    return built[0][0].with_nodes([*nodes.values(), last]), params


def join_outputs(outputs: Mapping[str, Output], parts: Sequence[str] | None) -> list[Output]:
    """Returns the output that holds these `parts` side by side, such as `BOXES+SCORES`, if there are any."""
    if not parts:
        return []
    name = "+".join(parts)

    def build() -> tuple[Graph, Params]:
        return _join_graphs(name, *(outputs[part].build_graph() for part in parts))

    return [Output(name, build, aside=True, usual=is_named_pair(name), record={"task": DETECTION})]


def read_yolo_record(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Returns the fields of `Model` that the metadata of a detector from Ultralytics gives."""
    if metadata.get("task", "detect") != "detect" or not {"names", "stride"} <= metadata.keys():
        return {}
    with contextlib.suppress(ValueError, TypeError, SyntaxError, LookupError, RecursionError, MemoryError):
        names = ast.literal_eval(metadata["names"][:_MOST_RECORD])
        return {"task": DETECTION, "classes": tuple(str(names[number]) for number in range(len(names)))}
    return {}
