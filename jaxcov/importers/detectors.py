"""What importers know of detectors: boxes and logits that make one answer, and the record of a YOLO file."""

import ast
import contextlib
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcov.core.task_names import DETECTION
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.model_builder import Output
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Concatenate, Shape

_MOST_RECORD = 10**6  # characters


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
    ends = []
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
        ends.append(nodes[names[graph.nodes[-1].name]])
    shape = (ends[0].shape[0], sum(end.shape[1] for end in ends))
    last = Node(name, Concatenate(), tuple(end.name for end in ends), shape, inner=True)
    return built[0][0].with_nodes([*nodes.values(), last]), params


def join_outputs(outputs: Mapping[str, Output]) -> list[Output]:
    """Returns the output `BOXES+SCORES`, if there is such a pair among these, whose shapes are known."""
    if not (pair := pair_outputs({name: each.shape or () for name, each in outputs.items()})):
        return []
    name = "+".join(pair)

    def build() -> tuple[Graph, Params]:
        return _join_graphs(name, *(outputs[part].build_graph() for part in pair))

    return [Output(name, build, aside=True, usual=is_named_pair(name), record={"task": DETECTION})]


def read_yolo_record(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Returns the fields of `Model` that the metadata of a detector from Ultralytics gives."""
    if metadata.get("task", "detect") != "detect" or not {"names", "stride"} <= metadata.keys():
        return {}
    with contextlib.suppress(ValueError, TypeError, SyntaxError, LookupError, RecursionError, MemoryError):
        names = ast.literal_eval(metadata["names"][:_MOST_RECORD])
        return {"task": DETECTION, "classes": tuple(str(names[number]) for number in range(len(names)))}
    return {}
