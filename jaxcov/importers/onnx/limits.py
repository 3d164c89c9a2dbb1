"""Bounds on the work that a small file can ask for. Each is checked before that work is done."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import MAX_LAYERS

MAX_ADDED_NODES = 5 * MAX_LAYERS  # by functions or by loops. Most nodes that compute shapes give no layer.
MAX_MADE = 2**28  # numbers in constants, beyond those that the file holds

_MAX_ADDED_BYTES = 2**30
_PASSES = 8  # that folding may make over the file's own weights
_VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice"})
_IN_PYTHON = frozenset({"Erf", "GatherND", "Resize", "ScatterElements", "ScatterND"})
_PYTHON_COST = 32  # of a number, in numbers that NumPy makes
_FLOAT_PRODUCTS = 256  # that take as long as making one number


class _Size(NamedTuple):
    """The size of some nodes once their functions are expanded."""

    nodes: int = 0
    bytes: int = 0
    copies: int = 0  # of attributes that the caller passes, which may be whole graphs


def _total(sizes: Iterable[_Size]) -> _Size:
    return _Size(*map(sum, zip(*sizes, strict=True)))


def _measure_size(model: ModelProto, *, inline: bool) -> _Size:
    functions = {(each.domain, each.name, each.overload): each for each in model.functions if inline}

    def of_attribute(attribute: AttributeProto) -> _Size:
        graphs = [attribute.g] if attribute.HasField("g") else attribute.graphs
        inner = [node for graph in graphs for node in graph.node]
        own = attribute.ByteSize() - sum(node.ByteSize() for node in inner)
        return _total([_Size(0, own, int(bool(attribute.ref_attr_name))), *map(of_node, inner)])

    @functools.cache
    def of_function(key: tuple[str, str, str]) -> tuple[_Size, _Size]:
        function = functions[key]
        return _total(map(of_node, function.node)), _total(map(of_attribute, function.attribute_proto))

    def of_node(node: NodeProto) -> _Size:
        attributes = _total(map(of_attribute, node.attribute))
        if (key := (node.domain, node.op_type, node.overload)) not in functions:
            own = node.ByteSize() - sum(attribute.ByteSize() for attribute in node.attribute)
            return _total([_Size(1, own), attributes])
        body, defaults = of_function(key)
        passed = _Size(*(body.copies * n for n in _total([attributes, defaults])))
        return _total([_Size(1 + body.nodes, body.bytes), passed])

    return _total(map(of_node, model.graph.node))


def check_functions(model: ModelProto) -> None:
    """Refuses local functions that would expand to too much, without expanding them."""
    try:
        before, after = _measure_size(model, inline=False), _measure_size(model, inline=True)
    except RecursionError:
        raise InputError("its functions call themselves, or are nested too deeply") from None
    if after.nodes - before.nodes > MAX_ADDED_NODES:
        raise InputError(f"its functions expand to more than {MAX_ADDED_NODES:,} nodes, which is too many")
    if after.bytes - before.bytes > _MAX_ADDED_BYTES:
        raise InputError(f"its functions expand to more than {_MAX_ADDED_BYTES:,} bytes, which is too many")


def folding_allowance(stored: int) -> int:
    """Returns the total `folding_cost` that is allowed to a file which holds so many numbers."""
    return MAX_MADE + _PASSES * stored


def _products(node: NodeProto, inputs: Sequence[np.ndarray], size: int) -> int:
    if node.op_type == "MatMul":
        count = size * inputs[0].shape[-1]
        return count // _FLOAT_PRODUCTS if inputs[0].dtype in (np.float32, np.float64) else count
    if node.op_type != "Einsum":
        return 0
    terms = node.attribute[0].s.decode().replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str | int, int] = {}
    for term, array in zip(terms, inputs, strict=True):
        before, _, after = term.partition("...")
        spare = range(len(before) + len(after) - array.ndim, 0)
        for letter, n in zip((*before, *spare, *after), array.shape, strict=True):
            sizes[letter] = max(n, sizes.get(letter, 1))
    return math.prod(sizes.values())


def folding_cost(node: NodeProto, inputs: Sequence[np.ndarray], size: int) -> int:
    """Returns the memory and time that computing `size` numbers of a constant takes, counted in numbers."""
    if node.op_type in _VIEWS and (node.op_type != "Reshape" or inputs[0].flags.c_contiguous):
        return 0
    if node.op_type == "NonZero":
        size = inputs[0].size * inputs[0].ndim
    elif node.op_type.startswith(("Reduce", "Arg")):
        size = inputs[0].size
    return size * (_PYTHON_COST if node.op_type in _IN_PYTHON else 1) + _products(node, inputs, size)
