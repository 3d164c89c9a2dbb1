"""Writes a copy of an ONNX file in which only the numbers of some tensors differ."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from jaxcov.graph.graph import Graph
from jaxcov.graph.model_builder import Sizes
from jaxcov.graph.module import Params
from jaxcov.importers.onnx.file import as_array, as_program, data_file, parse_model
from jaxcov.importers.onnx.interface import Interface
from jaxcov.importers.writing.weight_store import Arrays, WeightStore

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_PAGE = 4096  # runtimes map a tensor that starts at one


def _walk_tensors(message: Any) -> Iterator[TensorProto]:
    """Yields a message's initializers and constants, in subgraphs and functions too."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        for part in () if not field.message_type else [value] if hasattr(value, "ListFields") else value:
            yield from _walk_tensors(part)


def _name_tensors(model: ModelProto) -> dict[str, TensorProto]:
    return {f"{index}:{tensor.name}": tensor for index, tensor in enumerate(_walk_tensors(model))}


def _find_external(model: ModelProto) -> dict[str, TensorProto]:
    return {
        name: each
        for name, each in _name_tensors(model).items()
        if each.data_location == TensorProto.EXTERNAL
    }


def _fill(tensor: TensorProto, array: np.ndarray) -> None:
    for field in ("float_data", "double_data", "int32_data", "external_data", "data_location"):
        tensor.ClearField(field)
    filled = numpy_helper.from_array(array)
    tensor.data_type, tensor.raw_data = filled.data_type, filled.raw_data


class OnnxStore(WeightStore):
    kind, suffixes = "an ONNX file", (".onnx",)

    def __init__(self, path: Path, shape: Sizes, output: str | None, tokenizer: object = None) -> None:
        self._tokenizer = tokenizer
        self._path, self._shape, self._output, self._model = path, shape, output, parse_model(path)
        tensors = _name_tensors(self._model).items()
        self.arrays = {name: as_array(each, path) for name, each in tensors if each.data_type in _FLOATS}

    def _copy(self) -> ModelProto:
        return ModelProto.FromString(self._model.SerializeToString())

    def import_with(self, arrays: Arrays) -> tuple[Graph, Params]:
        tensors = _name_tensors(model := self._copy())
        for name, array in arrays.items():  # a narrower type, which is cast before use, has no room for a tag
            _fill(tensors[name], array.astype(np.promote_types(self.arrays[name].dtype, np.float32)))
        program = as_program(model, self._path)._replace(tokenizer=self._tokenizer)
        return Interface(program, output=self._output).build(self._shape)

    def companions(self, path: Path) -> list[Path]:
        return [path.with_name(f"{path.name}.data")] if _find_external(self._model) else []

    def _write_external(self, tensors: dict[str, TensorProto], arrays: Arrays, path: Path) -> None:
        """Writes the source's external data files end to end into one, with the new values."""
        starts = {}
        with path.open("wb") as new:
            for file in dict.fromkeys(data_file(each, self._path) for each in tensors.values()):
                starts[file] = new.seek(-(-new.tell() // _PAGE) * _PAGE)
                with file.open("rb") as old:
                    shutil.copyfileobj(old, new)
            for name, tensor in tensors.items():
                entries = {entry.key: entry.value for entry in tensor.external_data}
                offset = starts[data_file(tensor, self._path)] + int(entries.get("offset", 0))
                length = entries.get("length") or as_array(tensor, self._path).nbytes
                if name in arrays:
                    new.seek(offset)
                    new.write(arrays[name].tobytes())
                tensor.ClearField("external_data")
                for key, value in (("location", path.name), ("offset", offset), ("length", length)):
                    tensor.external_data.add(key=key, value=str(value))

    def write(self, arrays: Arrays, path: Path) -> None:
        tensors, outside = _name_tensors(model := self._copy()), _find_external(model)
        stored = {name: array.astype(self.arrays[name].dtype) for name, array in arrays.items()}
        for companion in self.companions(path):
            self._write_external(outside, stored, companion)
        for name in stored.keys() - outside.keys():
            _fill(tensors[name], stored[name])
        path.write_bytes(model.SerializeToString())

    def spec(self, path: Path) -> Path:
        return path
