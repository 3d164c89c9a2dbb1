"""Asks ONNX about one node: its attributes, its outputs' types, and their values if they are constant."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from jaxcov.graph.ops import Shape
from jaxcov.importers.onnx.file import as_array
from jaxcov.importers.onnx.views import Doubtful, Operand, Unsupported, full_shape

_FOLDED = """Abs Add And ArgMax ArgMin Cast CastLike Ceil Clip Concat ConstantOfShape Cos CumSum
DequantizeLinear Div Einsum Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Greater
GreaterOrEqual IsInf IsNaN Less LessOrEqual Log MatMul Max Min Mod Mul Neg NonZero Not OneHot Or Pad Pow Range
Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Reshape Resize Round ScatterElements
ScatterND Sign Sin Slice Split Sqrt Squeeze Sub Sum Tile Transpose Trilu Unsqueeze Where Xor"""
FOLDED = frozenset(_FOLDED.split())
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_LONGEST_SETTING = 1024  # a longer constant cannot decide a shape


class Type(NamedTuple):
    shape: Shape | None
    dtype: np.dtype


def read_attributes(node: NodeProto, path: Path | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, TensorProto):
            return as_array(value, path)
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode() if isinstance(value, bytes) else value

    return {each.name: plain(helper.get_attribute_value(each)) for each in node.attribute}


def read_constant(settings: dict[str, Any]) -> np.ndarray:
    ((name, value),) = settings.items()
    if name not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise Unsupported(f"the attribute {name} is not supported")
    return np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else None)


def read_shape(proto: TypeProto) -> tuple[int | None, ...] | None:
    """Returns the shape that a type declares, with None for an open size."""
    dims = proto.tensor_type.shape.dim
    sizes = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in dims)
    return sizes if proto.tensor_type.HasField("shape") else None


def _type(proto: TypeProto | None) -> Type | None:
    if proto is None or not proto.tensor_type.elem_type:
        return None
    shape: Any = read_shape(proto)
    dtype = helper.tensor_dtype_to_np_dtype(proto.tensor_type.elem_type)
    return Type(None if shape is None or None in shape else shape, dtype)


def infer(node: NodeProto, inputs: Mapping[str, Operand], opset: int) -> list[Type | None]:
    """Infers the types of a node's outputs, and checks the node against the operation's definition."""
    if node.op_type in ("Squeeze", "Unsqueeze"):
        opset = max(opset, 11)  # before it ONNX skips negative axes, which runtimes count from the end
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), full_shape(value))
        for name, value in inputs.items()
    }
    known = {
        name: numpy_helper.from_array(value, name)
        for name, value in inputs.items()
        if isinstance(value, np.ndarray) and value.size <= _LONGEST_SETTING
    }
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        found = shape_inference.infer_node_outputs(
            schema, node, types, known, opset_imports=[helper.make_opsetid("", opset)]
        )
    except (onnx.defs.SchemaError, onnx.checker.ValidationError) as error:
        raise Doubtful(f"it is not valid in opset {opset}: {str(error).splitlines()[0]}") from None
    except shape_inference.InferenceError as error:
        shapes = " and ".join(str(full_shape(value)) for value in inputs.values())
        raise ValueError(f"it cannot take {shapes}: {str(error).rpartition('] ')[2].strip()}") from None
    return [_type(found.get(name)) for name in node.output]


def slice_ranges(
    shape: Shape, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> dict[int, range]:
    """Returns what Slice takes of each axis. Unlike Python, it moves a start before the axis onto it."""
    axes = axes if axes is not None and len(axes) else range(len(starts))
    steps = steps if steps is not None and len(steps) else [1] * len(starts)
    given = zip(axes, starts, ends, steps, strict=True)
    ranges = {}
    for axis, start, end, step in given:
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            raise Unsupported(f"ONNX and its runtime disagree on the end {end} with a negative step")
        ranges[axis % len(shape)] = range(shape[axis])[max(start, -shape[axis]) : end : step]
    return ranges


def _slice(x: np.ndarray, *inputs: Any, **settings: Any) -> np.ndarray:
    ranges = slice_ranges(x.shape, *inputs, **settings)
    every = (ranges.get(axis, range(n)) for axis, n in enumerate(x.shape))
    return x[*(slice(r.start, None if r.stop < 0 else r.stop, r.step) if r else slice(0) for r in every)]


def _evaluate(node: NodeProto, inputs: Mapping[str, Any], opset: int) -> list[np.ndarray]:
    """Runs a node in ONNX's reference implementation, with its inputs in the one form that it gets right."""
    node, values = NodeProto.FromString(node.SerializeToString()), [inputs.get(name) for name in node.input]
    if node.op_type == "OneHot":
        values[:2] = (np.asarray(value).astype(np.int64) for value in values[:2])
    elif node.op_type == "CumSum":
        values[1] = np.asarray(values[1]).reshape(())
    elif node.op_type == "DequantizeLinear":
        opset = max(opset, 19)  # the first that it can run
    node.input[:] = ["" if value is None else f"input {index}" for index, value in enumerate(values)]
    feeds = {name: value for name, value in zip(node.input, values, strict=True) if name}
    taken, given = (list(map(helper.make_empty_tensor_value_info, names)) for names in (feeds, node.output))
    graph = helper.make_graph([node], "constant", taken, given)
    with np.errstate(all="ignore"):
        outputs = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
    return [np.asarray(output) for output in outputs]


def fold(
    node: NodeProto, inputs: Mapping[str, Any], opset: int, types: Sequence[Type | None]
) -> list[np.ndarray]:
    """Computes a node whose inputs are constants. `types` are those that `infer` gives for them."""
    shapes, values = [each and each.shape for each in types], [inputs.get(name) for name in node.input]
    x: Any = values[0]
    keeps_order = node.op_type in _RESHAPES or (node.op_type == "Resize" and shapes[0] == x.shape)
    if keeps_order and shapes[0] is not None:
        return [x.reshape(shapes[0])]
    if node.op_type == "Slice":
        results = [_slice(x, *values[1:], **read_attributes(node, None))]
    else:
        results = _evaluate(node, inputs, opset)
    for result, shape in zip(results, shapes, strict=True):
        if shape not in (None, result.shape):
            raise ValueError(f"it should give shape {shape}, but gives {result.shape}")
    return results
