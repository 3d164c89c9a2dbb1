"""Opens an ONNX file as a `ModelBuilder`."""

import functools
from pathlib import Path
from typing import Any

from jaxcov.core.errors import InputError, UntranslatableError
from jaxcov.core.files import reading
from jaxcov.core.inputs import quote_names
from jaxcov.graph.graph import Graph
from jaxcov.graph.model_builder import ModelBuilder, Output, Sizes
from jaxcov.graph.module import Params
from jaxcov.importers.detectors import read_yolo_record
from jaxcov.importers.outputs import FIRST, make_builder, resolve_name


def open_onnx(path: Path, tokenizer: Any = None) -> ModelBuilder:
    try:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from onnx.checker import ValidationError
    except ImportError:
        raise InputError("reading ONNX needs the onnx package: pip install 'jaxcov[onnx]'") from None
    from jaxcov.importers.onnx.file import read_program

    with reading(path, "an ONNX model", DecodeError, ValidationError):
        program = read_program(path)._replace(tokenizer=tokenizer)
    builder = _open_program(path, program, None)
    _refuse_early(program, builder)
    return builder


def _refuse_early(program: Any, builder: ModelBuilder) -> None:
    """Tries a file that is unlikely to translate, since data is read otherwise for a black box."""
    from jaxcov.importers.onnx.interface import has_floats
    from jaxcov.importers.onnx.translation import looks_translatable

    if sum(map(has_floats, program.outputs)) < 2 and not looks_translatable(program):
        try:
            builder.first_fit(None, builder.build)
        except UntranslatableError:
            raise
        except InputError:
            pass  # the data may cure it


def _open_program(path: Path, program: Any, asked: str | None) -> ModelBuilder:
    """Returns the builder whose inputs are those of the output that is `asked` for, or of the likeliest."""
    from jaxcov.importers.onnx import folding, roles
    from jaxcov.importers.onnx.interface import Interface, any_interface, first_output, has_floats

    inputs, names = ([each.name for each in infos] for infos in (program.inputs, program.outputs))
    with reading(path, "an ONNX model"):
        aside = roles.side_outputs(program.nodes, inputs, names)
        likely = [name for name in (first_output(program), *names) if name not in aside or asked == FIRST]
        interface = any_interface(
            program, [resolve_name(asked or "", names) or (likely or names)[0], *likely]
        )

    def build(name: str, sizes: Sizes) -> tuple[Graph, Params]:
        try:
            own = interface if name == interface.output else Interface(program, output=name)
            if own.ports.keys() != interface.ports.keys() and len(own.ports) + len(interface.ports) > 2:
                raise InputError(
                    f"output {name!r} reads other inputs than {interface.output!r}, namely "
                    f"{quote_names(own.ports)}; to test it, give --output={name}"
                )
            return own.build(sizes)
        except InputError as error:
            raise type(error)(f"{path}: {error}") from None

    def outputs(shape: Sizes) -> list[Output]:
        found = []
        for info in program.outputs:
            sizes = (folding.read_shape(info.type) or (None, None))[1:]
            stated = tuple(filter(None, sizes))
            record = read_yolo_record(program.metadata) if len(sizes) == 2 else None
            found.append(
                Output(
                    info.name,
                    functools.partial(build, info.name, shape),
                    stated if stated == sizes and not interface.batch_axis else None,
                    aside=info.name in aside or not has_floats(info),
                    first=info.name == first_output(program),
                    usual=bool(record),
                    record=record,
                )
            )
        return found

    builder = make_builder(interface.inputs[0].shape, outputs, interface.inputs)
    if len(inputs) > 1:
        builder = builder._replace(for_output=functools.partial(_open_program, path, program))
    return builder
