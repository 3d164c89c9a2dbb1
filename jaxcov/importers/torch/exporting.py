"""Opens a PyTorch module as a `ModelBuilder`, and checks each graph's outputs against the module's own."""

import contextlib
import functools
import importlib.util
import zlib
from typing import Any

import numpy as np
import torch

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input
from jaxcov.graph.graph import Graph, MisfitError
from jaxcov.graph.model_builder import ModelBuilder, Output, Sizes
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Shape
from jaxcov.graph.parity import ReferenceModule, run_graph
from jaxcov.importers.outputs import make_builder
from jaxcov.importers.padding import record_padding
from jaxcov.importers.signatures import Signature
from jaxcov.importers.torch.isolation import evaluating
from jaxcov.importers.torch.probing import (
    WorkingInput,
    agree,
    for_each,
    has_steps_first,
    list_outputs,
    probe,
    probe_output,
    probe_several,
    run_rows,
)

_MOST_CHANNELS = 4


def translate_module(module: torch.nn.Module, found: WorkingInput, dynamo: bool) -> tuple[Graph, Params]:
    """Exports a module to ONNX, and converts the export to a graph with the module's layer names."""
    from jaxcov.importers.onnx.interface import Interface, Modules
    from jaxcov.importers.torch.loops import find_chained_cells
    from jaxcov.importers.torch.naming import Namer
    from jaxcov.importers.torch.tracing import export

    try:
        exported = export(module, found.traced, found.output, dynamo=dynamo)
    except Exception as error:  # an exporter fails in many ways
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch.onnx.export fails: {cause}") from error
    namer = Namer(exported, find_chained_cells(module, found.traced))
    shape = None if found.y is None else found.y.shape[1:]
    modules = Modules(exported.learnt, namer.tensors, namer, shape, namer.done) if exported.calls else None
    if isinstance(found.x, dict):
        inputs = tuple(Input.like(name, rows) for name, rows in found.rows.items())
        return Interface(exported.program, 0, derives=False).build(inputs, modules)
    graph, params = Interface(exported.program, found.batch_axis).build(tuple(found.x.shape[1:]), modules)
    table = dict(module.named_modules()).get(graph.embedding.name) if graph.embedding else None
    declared = getattr(table, "padding_idx", None)
    return graph if declared is None else record_padding(graph, params, declared), params


def _checksum(module: torch.nn.Module) -> int:
    tensors = (each.detach() for each in (*module.parameters(), *module.buffers()) if not each.is_sparse)
    arrays = (each.cpu().flatten().contiguous().view(torch.uint8).numpy() for each in tensors)
    return functools.reduce(lambda crc, array: zlib.crc32(array.data, crc), arrays, 0)


class _TorchImporter:
    """Imports one output of a module, and runs the module to judge the result."""

    def __init__(self, module: torch.nn.Module, first: WorkingInput, output: str | None) -> None:
        self._module, self._first, self._output = module, first, output
        self._is_whole = not isinstance(first.x, dict) and not first.x.is_floating_point()

    @functools.cached_property
    def _found(self) -> WorkingInput:
        with evaluating(self._module) as ready:
            return probe_output(ready, self._first, self._output)

    def _run(self, rows: Any) -> np.ndarray:
        found = self._found
        with evaluating(self._module) as ready:
            return run_rows(ready, found, rows)

    def reference(self) -> ReferenceModule:
        rows = for_each(lambda x: x[:1], self._found.rows)
        checksum, then = _checksum(self._module), self._run(rows)

        def is_current() -> bool:
            return _checksum(self._module) == checksum and np.allclose(self._run(rows), then, equal_nan=True)

        return ReferenceModule(self._run, whole=self._is_whole, is_current=is_current)

    def _import(self, dynamo: bool) -> tuple[Graph, Params]:
        found = self._found
        with evaluating(self._module) as ready:
            graph, params = translate_module(ready, found, dynamo)
        if found.y is None:
            raise InputError("its output for one input depends on the others in the batch, or on chance")
        if not agree(y := run_graph(graph, params, found.rows), found.y):
            same = y.size == found.y.size
            gap = f"by up to {np.abs(y.reshape(found.y.shape) - found.y).max():.2g}" if same else "in shape"
            raise InputError(f"the outputs of its export differ from its own {gap}")
        ReferenceModule(self._run, whole=self._is_whole).check_extremes(graph, params)
        return graph, params

    def build(self) -> tuple[Graph, Params]:
        """Tries the tracing exporter, and then dynamo's."""
        errors = []
        for dynamo in (False, True) if self._found.y is not None else (False,):
            try:
                return self._import(dynamo)
            except InputError as error:
                errors.append(error)
        # A failure of the exporter itself names no layer, so it tells the least.
        clearest = min(errors, key=lambda error: error.__cause__ is not None)
        raise InputError(f"{type(self._module).__name__}: {clearest}") from clearest


def _probe_layouts(module: torch.nn.Module, shape: Shape, example: np.ndarray | None = None) -> WorkingInput:
    """Probes with the batch first, and then with the steps first if the module mixed its inputs."""
    results: list[WorkingInput] = []
    errors = []
    for axis in (0, 1) if has_steps_first(module) else (0,):
        try:
            shape = shape if example is None else example.take(0, axis).shape
            results.append(probe(module, shape, axis, example))
        except MisfitError as error:
            errors.append(error)
        if results and results[-1].y is not None:
            return results[-1]
    if results:
        return results[0]
    raise errors[0]


def probe_shape(module: torch.nn.Module, shape: Shape) -> WorkingInput:
    """Probes a module that has no example, for inputs of this shape."""
    found = _probe_layouts(module, shape)
    if len(shape) == 3 and 1 < shape[2] <= _MOST_CHANNELS < shape[0]:
        # A module that flattens an image runs on either layout, and PyTorch's own is the one meant.
        with contextlib.suppress(MisfitError):
            found = probe(module, (shape[2], *shape[:2]), 0)
    if tuple(found.x.shape[1:]) != shape:
        raise MisfitError(f"{type(module).__name__} takes images with their channels first, got {shape}")
    return found


def probe_example(module: torch.nn.Module, example: Any) -> WorkingInput:
    """Probes a module with the user's example."""
    example = Signature.of(module.forward).read_example(example, type(module).__name__)[1]
    if isinstance(example, torch.Tensor):
        example = (example.float() if example.is_floating_point() else example).numpy(force=True)
    x = np.asarray(example)
    if x.ndim < 2 or not x.size or x.dtype.kind not in "biuf":
        raise InputError(f"an example is a batch of inputs, got an array of {x.dtype} and shape {x.shape}")
    with evaluating(module) as ready:
        return _probe_layouts(ready, x.shape[1:], x)


def probe_module(module: torch.nn.Module, sizes: Sizes, example: Any) -> WorkingInput:
    """Probes a module on its example if it has one, and else on random inputs of these sizes."""
    inputs, example = Signature.of(module.forward).read_example(example, type(module).__name__)
    if len(inputs) > 1:
        return probe_several(module, sizes, example or {})
    return probe_shape(module, sizes) if example is None else probe_example(module, example)


def open_torch(module: torch.nn.Module, example: Any) -> ModelBuilder:
    if missing := [name for name in ("onnx", "onnxscript") if not importlib.util.find_spec(name)]:
        raise InputError(f"a PyTorch module needs the {missing[0]} package: pip install 'jaxcov[torch]'")
    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.LSTM) and layer.proj_size:
            raise InputError(f"layer {name or 'LSTM'!r}: an LSTM with proj_size is not supported")
    inputs, example = Signature.of(module.forward).read_example(example, type(module).__name__)
    found = None if example is None or len(inputs) > 1 else probe_example(module, example)

    def outputs(sizes: Sizes) -> list[Output]:
        with evaluating(module) as ready:
            probed = found or probe_module(ready, sizes, example)
            return list_outputs(ready, probed, functools.partial(_TorchImporter, module, probed))

    return make_builder(found and tuple(found.x.shape[1:]), outputs, inputs)
