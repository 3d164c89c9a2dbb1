"""What ONNX itself tells of one node: its settings, its outputs' types, and their values if constant."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from jaxcov.models.onnx.file import as_array
from jaxcov.models.onnx.views import Doubtful, Unsupported, Value, full_shape
from jaxcov.models.ops import Shape

_FOLDED = """Abs Add And ArgMax ArgMin Cast CastLike Ceil Clip Concat ConstantOfShape Cos CumSum
DequantizeLinear Div Einsum Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Greater
GreaterOrEqual IsInf IsNaN Less LessOrEqual Log MatMul Max Min Mod Mul Neg NonZero Not OneHot Or Pad Pow Range
Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Reshape Resize Round ScatterElements
ScatterND Sign Sin Slice Split Sqrt Squeeze Sub Sum Tile Transpose Trilu Unsqueeze Where Xor"""
FOLDED = frozenset(_FOLDED.split())
_LONGEST_SETTING = 1024  # a longer constant cannot decide a shape


class Type(NamedTuple):
    shape: Shape | None
    dtype: np.dtype


def attributes(node: NodeProto, path: Path | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, TensorProto):
            return as_array(value, path)
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode() if isinstance(value, bytes) else value

    return {each.name: plain(helper.get_attribute_value(each)) for each in node.attribute}


def constant(settings: dict[str, Any]) -> np.ndarray:
    ((name, value),) = settings.items()
    if name not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise Unsupported(f"the attribute {name} is not supported")
    return np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else None)


def declared(proto: TypeProto) -> tuple[int | None, ...] | None:
    """The shape, with None for an open size."""
    dims = proto.tensor_type.shape.dim
    sizes = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in dims)
    return sizes if proto.tensor_type.HasField("shape") else None


def _type(proto: TypeProto | None) -> Type | None:
    if proto is None or not proto.tensor_type.elem_type:
        return None
    shape: Any = declared(proto)
    dtype = helper.tensor_dtype_to_np_dtype(proto.tensor_type.elem_type)
    return Type(None if shape is None or None in shape else shape, dtype)


def infer(node: NodeProto, inputs: Mapping[str, Value], opset: int) -> list[Type | None]:
    """Also checks the node against the operation's definition."""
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


def fold(node: NodeProto, inputs: Mapping[str, Value], opset: int) -> list[np.ndarray]:
    taken, given = (list(map(helper.make_empty_tensor_value_info, names)) for names in (inputs, node.output))
    graph = helper.make_graph([node], "constant", taken, given)
    opset = max(opset, 19) if node.op_type == "DequantizeLinear" else opset  # the first that ONNX can run
    with np.errstate(all="ignore"):
        outputs = ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(inputs))
    return [np.asarray(output) for output in outputs]
