"""Reads an ONNX file as nodes and arrays. External tensors are read from the file's own folder only."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, inliner, numpy_helper

from jaxcov.core.errors import InputError, UntranslatableError
from jaxcov.importers.onnx.limits import check_functions

FIRST_OPSET = 7
STANDARD = ("", "ai.onnx")


class Program(NamedTuple):
    nodes: list[NodeProto]
    inputs: list[ValueInfoProto]  # without the initializers, which old files list here too
    outputs: list[ValueInfoProto]
    constants: dict[str, np.ndarray]
    opset: int
    path: Path | None
    metadata: Mapping[str, str] = {}
    tokenizer: Any = None  # a `SubwordVocabulary`, which tells a text's padding and its token types


def data_file(tensor: TensorProto, path: Path | None) -> Path:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    if path and not Path(location).is_absolute():
        file = (path.parent / location).resolve()
        # A model hub's cache links the model and its data into one other folder.
        if file.is_relative_to(path.parent.resolve()) or (
            file.parent == path.resolve().parent and ".." not in Path(location).parts
        ):
            if not file.is_file():
                raise InputError(f"its weights are in {location!r}, which is not beside it")
            return file
    raise InputError(f"tensor {tensor.name!r} lies in {location!r}, outside the model's folder")


def as_array(tensor: TensorProto, path: Path | None) -> np.ndarray:
    if min(tensor.dims, default=0) < 0:
        raise InputError(f"tensor {tensor.name!r} declares the shape {tuple(tensor.dims)}")
    if tensor.data_location != TensorProto.EXTERNAL:
        try:
            return numpy_helper.to_array(tensor)
        except ValueError:
            raise InputError(
                f"tensor {tensor.name!r} does not hold the {tuple(tensor.dims)} numbers that it declares"
            ) from None
    file, entries = data_file(tensor, path), {entry.key: entry.value for entry in tensor.external_data}
    dtype, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims)
    offset, length = int(entries.get("offset", 0)), count * dtype.itemsize
    if int(entries.get("length", length)) != length or not 0 <= offset <= file.stat().st_size - length:
        raise InputError(f"{file.name} does not hold the whole of tensor {tensor.name!r}; is it cut short?")
    return np.fromfile(file, dtype, count, offset=offset).reshape(tensor.dims)


def initializers(graph: GraphProto, path: Path | None) -> dict[str, np.ndarray]:
    if graph.sparse_initializer:
        raise InputError(
            f"tensor {graph.sparse_initializer[0].values.name!r} is sparse, which is not supported"
        )
    return {tensor.name: as_array(tensor, path) for tensor in graph.initializer}


def parse_model(path: Path) -> ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)


def data_files(path: Path) -> list[Path]:
    """Returns the external files that hold the model's weights."""
    graph = parse_model(path).graph
    tensors = (*graph.initializer, *(each.t for node in graph.node for each in node.attribute))
    return sorted({data_file(t, path) for t in tensors if t.data_location == TensorProto.EXTERNAL})


def as_program(model: ModelProto, path: Path | None = None) -> Program:
    """Converts an ONNX model into a `Program`, and removes the weights from `model` to save memory."""
    if not model.graph.node or not model.graph.output:
        raise InputError("it holds no ONNX graph; is it empty or cut short?")
    opset = next((each.version for each in model.opset_import if each.domain in STANDARD), None)
    if opset is None:
        kind = UntranslatableError if model.opset_import else InputError
        raise kind("it names no version of the ONNX operations; is it cut short?")
    known = onnx.defs.onnx_opset_version()
    if not FIRST_OPSET <= opset <= known:
        hint = "upgrade onnx" if opset > known else "convert it with onnx.version_converter"
        raise UntranslatableError(f"it has opset {opset}, and {FIRST_OPSET} to {known} can be read; {hint}")
    constants = initializers(model.graph, path)
    model.graph.ClearField("initializer")
    # A message frees no memory while any part of it is held, so the nodes are kept from a copy.
    model = ModelProto.FromString(model.SerializeToString())
    if model.functions:
        check_functions(model)
        model = inliner.inline_local_functions(model)
    graph = model.graph
    inputs = [each for each in graph.input if each.name not in constants]
    return Program(list(graph.node), inputs, list(graph.output), constants, opset, path, read_metadata(model))


def read_metadata(model: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def read_program(path: Path) -> Program:
    return as_program(parse_model(path), path)
