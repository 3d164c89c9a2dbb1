"""Exports a module with each layer's input and output as extra outputs, by which the layers are named."""

import ast
import contextlib
import functools
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from jaxcov.importers.onnx.file import Program, as_program
from jaxcov.importers.outputs import named_parts
from jaxcov.importers.torch.naming import Export, LayerCall
from jaxcov.importers.torch.probing import call_module, first_tensor, for_each, output_tensor
from jaxcov.importers.torch.respelling import Respelling
from jaxcov.importers.torch.spectra import RealSpectra

_OPSET = 20  # the last that the tracing exporter writes
_RECURRENT = (nn.RNN.forward, nn.GRU.forward, nn.LSTM.forward)
_TO_PYTHON = frozenset(
    {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"}
    | {"__contains__", "is_nonzero", "equal", "allclose"}
)


def list_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, each in module.named_modules():
        leaf = all(child == "parametrizations" for child, _ in each.named_children())
        if (leaf or isinstance(each, nn.MultiheadAttention)) and not isinstance(each, torch.jit.ScriptModule):
            yield name or type(each).__name__, each


def _name_directions(layer: nn.Module) -> tuple[str, ...]:
    if not isinstance(layer, nn.RNNBase):
        return ()
    depths = [f":l{depth}" for depth in range(layer.num_layers)] if layer.num_layers > 1 else [""]
    sides = (":forward", ":backward") if layer.bidirectional else ("",)
    return tuple(depth + side for depth in depths for side in sides)


class _Escapes(TorchFunctionMode):
    def __init__(self, note: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self.note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _TO_PYTHON:
            for tensor in filter(torch.is_tensor, args):
                self.note(tensor)
        return func(*args, **(kwargs or {}))


class _Log:
    """Records which output is which, apart from the module, since dynamo undoes changes to its lists."""

    calls: list[tuple[str, int | None, int]]
    escapes: dict[int, str]


class _Tapped(nn.Module):
    def __init__(self, module: nn.Module, output: str | None, watch: bool, names: tuple[str, ...]) -> None:
        super().__init__()
        self.input_names = names  # if there are several
        self.m, self.output, self.watch, self.log = module, output, watch, _Log()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x = dict(zip(self.input_names, inputs, strict=True)) if self.input_names else inputs[0]
        kept: list[Any] = [None]
        stack: list[tuple[str, int | None]] = [(type(self.m).__name__, None)]
        recurrent = [name for name, layer in list_layers(self.m) if type(layer).forward in _RECURRENT]
        self.log.calls, self.log.escapes = [], {}

        def keep(value: Any) -> int | None:
            if (tensor := first_tensor(value)) is not None:
                kept.append(tensor.clone())  # a later operation may work in place
            return None if tensor is None else len(kept) - 1

        def before(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
            packed = any(isinstance(each, PackedSequence) for each in args)
            stack.append((name, None if packed else keep((*args, *kwargs.values()))))

        def after(_: nn.Module, args: Any, output: Any) -> None:
            name, taken = stack.pop()
            if isinstance(output, tuple) and isinstance(output[0], PackedSequence):
                output = pad_packed_sequence(output[0])
            if given := keep(output):
                self.log.calls.append((name, taken, given))

        def note_escape(tensor: torch.Tensor) -> None:
            if stack[-1][0] not in recurrent:  # these read the batch's size from a packed sequence
                self.log.escapes[keep(tensor) or 0] = stack[-1][0]

        with contextlib.ExitStack() as hooks:
            for name, layer in list_layers(self.m):
                hooks.enter_context(
                    layer.register_forward_pre_hook(functools.partial(before, name), with_kwargs=True)
                )
                hooks.enter_context(layer.register_forward_hook(after))
            hooks.enter_context(Respelling())  # first, so that what it reads is no escape
            if self.watch:
                hooks.enter_context(_Escapes(note_escape))
                hooks.enter_context(RealSpectra())
            kept[0] = output_tensor(call_module(self.m, x), self.output)
        return tuple(kept)


@contextlib.contextmanager
def _silencing_stderr() -> Iterator[None]:
    """Silences file descriptor 2, on which the exporter's C++ code warns of packed sequences."""
    with Path(os.devnull).open("wb") as nowhere, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def _arguments(x: Any) -> dict[str, Any]:
    """Returns the arguments by which an exporter learns of the inputs."""
    return {"args": tuple(x.values()), "input_names": list(x)} if isinstance(x, dict) else {"args": (x,)}


@_silencing_stderr()
def _export_by_tracing(module: nn.Module, x: Any, open_axes: Sequence[int] = ()) -> onnx.ModelProto:
    """Runs the tracing exporter. An operation that ONNX lacks keeps its name, to be refused later."""
    torch.onnx.export(
        module,
        **_arguments(x),
        f=(file := io.BytesIO()),
        dynamo=False,
        opset_version=_OPSET,
        dynamic_axes={name: list(open_axes) for name in x} if open_axes else None,
        export_params=isinstance(module, torch.jit.ScriptModule),  # otherwise they are read in place
        do_constant_folding=False,
        keep_initializers_as_inputs=True,  # otherwise weights that happen to be equal become one
        operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
    )
    return onnx.load_from_string(file.getvalue())


def _drop_packing(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Replaces packing with identities: an exported packed sequence is the padded one and its lengths."""
    for node in nodes:
        if node.op_type in ("PackPadded", "PadPacked"):
            for taken, given in zip(node.input, node.output, strict=False):
                yield onnx.helper.make_node("Identity", [taken], [given], node.name)
        else:
            yield node


def _find_scope(node: onnx.NodeProto) -> str:
    """Returns the path of the module in which a node was made."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return ["", *ast.literal_eval(entry.value)[:-1]][-1].partition(".")[2]
    path: list[str] = []
    for part in node.name.split("/")[2:-1]:  # an item of a container repeats the container's name
        path = [*path[:-1], part] if path and part.startswith(f"{path[-1]}.") else [*path, part]
    return re.sub(r"^m(\.|$)", "", ".".join(path))


def _export_script(module: nn.Module, x: Any, output: str | None) -> Program:
    """Exports a TorchScript module, and keeps one of its outputs: all that it returns are there, in order."""
    program, result = as_program(_export_by_tracing(module, x)), call_module(module, for_each(torch.clone, x))
    tensors = [part for _, part in named_parts(result) if isinstance(part, torch.Tensor)]
    wanted = output_tensor(result, output)
    index = next(i for i, tensor in enumerate(tensors) if tensor is wanted)
    return program._replace(outputs=[program.outputs[index]])


def export(
    module: nn.Module, x: Any, output: str | None, *, dynamo: bool, open_axes: Sequence[int] = ()
) -> Export:
    """Exports a module to ONNX, by the tracing exporter or by dynamo's.

    The tracing exporter is quick and keeps recurrent layers whole. Dynamo knows more operations.
    The tracing exporter leaves the sizes of `open_axes` open, in each of a dictionary of inputs.
    """
    if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
        return Export(_export_script(module, x, output), [], {}, set())
    tapped = _Tapped(module, output, not dynamo, tuple(x) if isinstance(x, dict) else ()).eval()
    if dynamo:
        model = torch.onnx.export(
            tapped, **_arguments(x), dynamo=True, optimize=False, verbose=False
        ).model_proto
    else:
        model = _export_by_tracing(tapped, x, open_axes)
    for node in model.graph.node:
        node.name = f"{_find_scope(node)}/{node.op_type}".lstrip("/")
    program = as_program(model)
    state = dict(
        (*tapped.named_parameters(remove_duplicate=False), *tapped.named_buffers(remove_duplicate=False))
    )
    state |= tapped.state_dict()
    program = program._replace(
        nodes=list(_drop_packing(program.nodes)),
        inputs=[each for each in program.inputs if each.name not in state],
        outputs=program.outputs[:1],
        constants=program.constants
        | {each.name: state[each.name].detach().numpy() for each in program.inputs if each.name in state},
    )
    names, counts = [output.name for output in model.graph.output], Counter[str]()
    calls, runs = [], {name: _name_directions(layer) for name, layer in list_layers(module)}
    for layer, taken, given in tapped.log.calls:
        counts[layer] += 1
        suffix = f"#{counts[layer]}" if counts[layer] > 1 else ""
        calls.append(LayerCall(layer + suffix, names[taken] if taken else None, names[given], runs[layer]))
    learnt = {name for name, _ in tapped.named_parameters(remove_duplicate=False)}
    return Export(program, calls, {names[i]: where for i, where in tapped.log.escapes.items()}, learnt)
