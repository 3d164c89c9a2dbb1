"""From an ONNX file to a blueprint."""

import functools
from pathlib import Path

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.graph.graph import Graph
from jaxcov.graph.model_builder import ModelBuilder, Output
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Shape
from jaxcov.importers.outputs import blueprint_of


def onnx_blueprint(path: Path) -> ModelBuilder:
    try:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from onnx.checker import ValidationError
    except ImportError:
        raise InputError("reading ONNX needs the onnx package: pip install 'jaxcov[onnx]'") from None
    from jaxcov.importers.onnx import folding, roles
    from jaxcov.importers.onnx.file import read_program
    from jaxcov.importers.onnx.interface import Interface, any_interface, first_output, has_floats

    with reading(path, "an ONNX model", DecodeError, ValidationError):
        interface = any_interface(program := read_program(path))
    inputs, names = ([each.name for each in infos] for infos in (program.inputs, program.outputs))
    aside = roles.side_outputs(program.nodes, inputs, names)

    def build(name: str, shape: Shape) -> tuple[Graph, Params]:
        try:
            return (interface if name == interface.output else Interface(program, output=name)).build(shape)
        except InputError as error:
            raise type(error)(f"{path}: {error}") from None

    def outputs(shape: Shape) -> list[Output]:
        found = []
        for info in program.outputs:
            sizes = (folding.declared(info.type) or (None, None))[1:]
            stated = tuple(filter(None, sizes))
            found.append(
                Output(
                    info.name,
                    functools.partial(build, info.name, shape),
                    stated if stated == sizes and not interface.batch_axis else None,
                    aside=info.name in aside or not has_floats(info),
                    first=info.name == first_output(program),
                )
            )
        return found

    return blueprint_of(interface.input_shape, outputs)
