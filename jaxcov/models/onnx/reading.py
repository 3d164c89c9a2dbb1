"""From an ONNX file to a blueprint."""

from pathlib import Path

from jaxcov.errors import InputError
from jaxcov.files import reading
from jaxcov.models.blueprint import Blueprint
from jaxcov.models.graph import Graph
from jaxcov.models.module import Params
from jaxcov.models.ops import Shape


def onnx_blueprint(path: Path) -> Blueprint:
    try:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from onnx.checker import ValidationError
    except ImportError:
        raise InputError("reading ONNX needs the onnx package: pip install 'jaxcov[onnx]'") from None
    from jaxcov.models.onnx.file import read_program
    from jaxcov.models.onnx.interface import Interface

    with reading(path, "an ONNX model", DecodeError, ValidationError):
        interface = Interface(read_program(path))

    def build(shape: Shape) -> tuple[Graph, Params]:
        try:
            return interface.build(shape)
        except InputError as error:
            raise type(error)(f"{path}: {error}") from None

    return Blueprint(interface.input_shape, build)
