"""Calls a module a few times to learn the type and layout of the input that it takes, and what it gives."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from jaxcov.core.inputs import FLOAT, INTEGER, Input, is_mask
from jaxcov.graph.graph import MisfitError
from jaxcov.graph.model_builder import Output
from jaxcov.graph.ops import Shape
from jaxcov.graph.parity import TOLERANCE, in_batches
from jaxcov.importers.outputs import named_parts
from jaxcov.importers.signatures import Signature

_ROWS = 3
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class WorkingInput(NamedTuple):
    """A batch on which a module runs, with the module's output and the layout that it takes."""

    x: Any  # a tensor with the batch first, or a dictionary of several
    y: np.ndarray | None  # likewise; None if the module mixes the inputs of a batch
    batch_axis: int  # of the module's input
    batch: int = 1  # how many inputs to export it with
    output: str | None = None  # the name of `y` among the module's results; None for `first_tensor`

    @property
    def traced(self) -> Any:
        return for_each(lambda x: x[: self.batch].movedim(0, self.batch_axis).contiguous().clone(), self.x)

    @property
    def rows(self) -> Any:
        """The batch `x` as NumPy arrays."""
        return for_each(torch.Tensor.numpy, self.x)


def for_each(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies a function to a batch, or to each batch of a dictionary."""
    return {name: function(part) for name, part in x.items()} if isinstance(x, dict) else function(x)


def call_module(module: nn.Module, x: Any) -> Any:
    args, kwargs = Signature.of(module.forward).arguments(x) if isinstance(x, dict) else ((x,), {})
    return module(*args, **kwargs)


def first_tensor(value: Any) -> torch.Tensor | None:
    """Returns the logits, or else the first tensor of a tuple, a dictionary or a packed sequence."""
    if isinstance(value, torch.Tensor):
        return value
    named = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    parts = value if isinstance(value, tuple | list) else named.values()
    logits = named.get("logits", getattr(value, "logits", None))
    tensors = (
        first_tensor(part) for part in (logits, *parts) if isinstance(part, torch.Tensor | tuple | list)
    )
    return next((tensor for tensor in tensors if tensor is not None), None)


def output_tensor(result: Any, name: str | None) -> torch.Tensor | None:
    """Returns the part of a module's result that has this name, or by default its `first_tensor`."""
    parts = {key: part for key, part in named_parts(result) if isinstance(part, torch.Tensor)}
    if name is None and (first := first_tensor(result)) is not None:
        return first
    return parts.get(name or next(iter(parts), ""))


def agree(a: np.ndarray, b: np.ndarray) -> bool:
    """Tells whether two outputs are equal up to rounding, wherever `b` is not masked."""
    if a.size != b.size:
        return False
    a, b = a.ravel()[~np.ma.getmaskarray(b).ravel()], np.ma.compressed(b)
    scale = np.abs(b[np.isfinite(b)]).max(initial=1e-3)
    return np.allclose(a, b, 0, TOLERANCE * scale, equal_nan=True)


def _require_batch_axis(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Refuses a batch that lacks an axis, which these layers would take for a single input."""
    rank = layer.weight.ndim if isinstance(layer, _CONVOLUTIONS) else 3
    if inputs and isinstance(inputs[0], torch.Tensor) and inputs[0].ndim != rank:
        raise ValueError(f"its {type(layer).__name__} takes {rank} axes, got {tuple(inputs[0].shape)}")


def _call(module: nn.Module, x: Any, axis: int, guessing: bool, output: str | None = None) -> np.ndarray:
    with contextlib.ExitStack() as hooks:
        for layer in module.modules() if guessing else ():
            if isinstance(layer, (*_CONVOLUTIONS, nn.RNNBase, nn.MultiheadAttention)):
                hooks.enter_context(layer.register_forward_pre_hook(_require_batch_axis))
        y = output_tensor(
            call_module(module, for_each(lambda t: t.movedim(0, axis).contiguous().clone(), x)), output
        )
    if y is None:
        raise TypeError("it gives no tensor")
    return y.float().numpy()


def _draw_batches(module: nn.Module, shape: Shape, row: np.ndarray | None) -> Iterator[torch.Tensor]:
    """Yields batches of random numbers and of tokens, the likelier first, ending in the example's row."""
    rng, size = np.random.default_rng(0), (_ROWS, *shape)
    tables = [each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    counts = [each.num_embeddings for each in tables]
    counts = counts or [3]  # without a table, a module may still make its input one-hot
    tokens, given = [], (tables[0].padding_idx or 0) if tables else 0
    for count in dict.fromkeys(counts[:1] + sorted(counts)[:1]):
        x, padding = rng.integers(min(count - 1, 1), count, size), given % count
        x[x == padding] = 0
        x[1, 1 + len(x[1]) // 2 :] = padding  # which a module may treat in a way of its own
        tokens.append(x)
    numbers: list[Any] = [rng.random(size, np.float32)]
    floats_first = not tables or (row is not None and row.dtype.kind == "f")
    for x in numbers + tokens if floats_first else tokens + numbers:
        if row is not None:
            x[-1] = row
        yield torch.from_numpy(x)


def _stack_ragged(outputs: list[np.ndarray]) -> np.ndarray:
    """Stacks outputs, and masks the ends of those that `pad_packed_sequence` cut at their last real step."""
    stack = np.ma.masked_all((len(outputs), *map(max, *(y.shape for y in outputs))), np.float32)
    for i, y in enumerate(outputs):
        stack[i, *map(slice, y.shape)] = y
    return stack


def _probe(module: nn.Module, x: Any, axis: int, guessing: bool, output: str | None = None) -> WorkingInput:
    count = len(next(iter(x.values())) if isinstance(x, dict) else x)
    rows = (for_each(operator.itemgetter(slice(row, row + 1)), x) for row in range(count))
    alone = _stack_ragged([_call(module, row, axis, guessing, output) for row in rows])
    try:
        together = _call(module, x, axis, guessing, output)
    except Exception:  # its code has a batch of one written into it
        return WorkingInput(x, alone[:, 0] if alone.shape[1:2] == (1,) else alone, axis)
    for i in sorted(range(together.ndim), key=lambda i: i != axis):
        if together.shape[i] == count and agree(y := np.moveaxis(together, i, 0), alone):
            return WorkingInput(x, y, axis)
    # The batch may be flattened together with the steps, before or behind them.
    apart = agree(together, alone) or (alone.ndim > 2 and agree(together, alone.swapaxes(0, 1)))
    return WorkingInput(x, alone, axis) if apart else WorkingInput(x, None, axis, count)


def probe(module: nn.Module, shape: Shape, axis: int, example: np.ndarray | None = None) -> WorkingInput:
    """Probes a module on inputs of this shape, a guess if there is no example, with the batch on `axis`."""
    errors, row = [], None if example is None else example.take(0, axis)
    for x in _draw_batches(module, shape, row):
        try:
            return _probe(module, x, axis, row is None and not isinstance(module, torch.jit.ScriptModule))
        except Exception as error:  # the user's code may raise anything
            errors.append(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
    if example is not None and axis == 0 and example.dtype.kind == "f":
        with contextlib.suppress(Exception):  # its code may have the example's batch size written into it
            x = torch.from_numpy(np.random.default_rng(0).random(example.shape, np.float32))
            return WorkingInput(x, _call(module, x, axis, False), axis, len(x))
    raise MisfitError(f"{type(module).__name__} fails on an input of shape {shape} with {errors[0]}")


def _draw(spec: Input, example: np.ndarray | None, rng: np.random.Generator) -> torch.Tensor:
    """Returns a few rows of one of several inputs. Only an example shows which ids are legal."""
    size = (_ROWS, *spec.shape)
    if spec.dtype == FLOAT and not is_mask(spec):
        x: Any = rng.random(size, np.float32)
        x[-1] = x[-1] if example is None else example[0]
    elif example is not None:
        x = np.resize(example, size)
    else:
        x = np.ones(size) if is_mask(spec) or not spec.shape else rng.integers(2, size=size)
    return torch.from_numpy(x.astype(np.int64 if spec.dtype == INTEGER else spec.dtype))


def probe_several(
    module: nn.Module, inputs: Sequence[Input], example: Mapping[str, np.ndarray]
) -> WorkingInput:
    """Probes a module with several inputs, all of which have the batch first."""
    rng = np.random.default_rng(0)
    x = {each.name: _draw(each, example.get(each.name), rng) for each in inputs}
    try:
        return _probe(module, x, 0, not example and not isinstance(module, torch.jit.ScriptModule))
    except Exception as error:  # the user's code may raise anything
        described, cause = (
            ", ".join(each.describe() for each in inputs),
            str(error).strip().partition("\n")[0],
        )
        raise MisfitError(
            f"{type(module).__name__} fails on {described} with {type(error).__name__}: {cause}"
        ) from error


def probe_output(module: nn.Module, found: WorkingInput, output: str | None) -> WorkingInput:
    """Repeats a probe for the output of that name."""
    if output is None:
        return found
    if found.batch > 1 and found.y is not None:  # its code has that batch size written into it
        return found._replace(y=_call(module, found.x, found.batch_axis, False, output), output=output)
    return _probe(module, found.x, found.batch_axis, False, output)._replace(output=output)


def run_rows(module: nn.Module, found: WorkingInput, rows: Any) -> np.ndarray:
    """Returns the module's flat output for each row, with NaNs for what it rejects or leaves out."""
    assert found.y is not None
    size = found.y[0].size

    def call(x: Any) -> np.ndarray:
        if isinstance(x, dict):
            x = {
                name: torch.tensor(x[name]).to(like.dtype).reshape(-1, *like.shape[1:])
                for name, like in found.x.items()
            }
        else:
            x = torch.tensor(x).to(found.x.dtype)
        return _call(module, x, found.batch_axis, False, found.output)

    def run(batch: Any) -> np.ndarray:
        unknown = np.full((found.batch, size), np.nan)
        try:
            y = call(batch)
        except Exception:  # the user's code may raise anything
            return unknown
        if y.size == unknown.size:
            return y
        whole = _stack_ragged([y, call(for_each(lambda x: x[: found.batch], found.rows))])[0].filled(np.nan)
        return whole if whole.size == unknown.size else unknown

    return in_batches(run, rows, found.batch)


def _memory(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()


def list_outputs(
    module: nn.Module, found: WorkingInput, importer: Callable[[str | None], Any]
) -> list[Output]:
    """Lists what the module returns.

    `importer` takes an output's name, or None for the one that was probed, and returns its importer.
    """
    states: list[torch.Tensor] = []

    def note(layer: nn.Module, _: Any, given: Any) -> None:
        last = given[1:] if isinstance(layer, nn.RNNBase) and isinstance(given, tuple) else given
        states.extend(part for _, part in named_parts(last) if isinstance(part, torch.Tensor))

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
                hooks.enter_context(layer.register_forward_hook(note))
        result = call_module(module, found.traced)
    outputs, first, memory = [], output_tensor(result, None), set(map(_memory, states))
    for name, part in named_parts(result):
        if not isinstance(part, torch.Tensor):
            outputs.append(Output(name, None))
            continue
        batch = next((i for i in (found.batch_axis, 0, 1) if part.shape[i : i + 1] == (found.batch,)), None)
        shape = tuple(n for axis, n in enumerate(part.shape) if axis != batch)
        is_score = part.is_floating_point() and not isinstance(part, nn.Parameter)
        is_loss = part.ndim == 0 and _is_one_number(module, found, name)
        aside = not is_score or is_loss or _memory(part) in memory
        own = importer(None if part is first else name)
        outputs.append(Output(name, own.build, shape, aside, part is first, reference=own.reference))
    return outputs


def _is_one_number(module: nn.Module, found: WorkingInput, output: str) -> bool:
    """Tells whether an output is one number for a whole batch, as a loss is and a squeezed score is not."""
    try:
        return _call(module, found.x, found.batch_axis, False, output).ndim == 0
    except Exception:  # its code has a batch of one written into it
        return False


def has_steps_first(module: nn.Module) -> bool:
    return any(getattr(each, "batch_first", True) is False for each in module.modules())
