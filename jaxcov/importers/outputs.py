"""Chooses which of a network's outputs is tested: by name, by what can be an answer, or by the labels."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input
from jaxcov.core.options import TEXT, Options, option
from jaxcov.core.task import TaskTraits, find_task
from jaxcov.core.task_names import DETECTION, REGRESSION_LOSS
from jaxcov.data.dataset import Dataset
from jaxcov.graph.graph import Graph
from jaxcov.graph.model import Model
from jaxcov.graph.model_builder import ModelBuilder, OpenShape, Output, Sizes, as_inputs
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Shape
from jaxcov.graph.parity import draw_inputs
from jaxcov.importers.detectors import find_listing, join_outputs, pair_outputs

FIRST = "first"  # takes the output named logits, or else the first, without asking

_NO_FIT, _POSSIBLE, _EXACT = range(3)


@dataclass(frozen=True)
class OutputOptions(Options):
    output: str | None = option(
        TEXT._replace(
            parse=lambda value: str(value) if type(value) is int else TEXT.parse(value), hint="str | int"
        ),
        None,
        "Which of several outputs to test: its name, or its position from 0. For several models, one for "
        "all or A,B. By default the one named logits, or the only one that the labels fit.",
    )

    def for_models(self, count: int) -> list[str | None]:
        """Returns the output that is asked of each model."""
        parts = (self.output or "").split(",")
        return [part or None for part in parts] if len(parts) == count else [self.output] * count

    @classmethod
    def of(cls, models: Sequence[Model]) -> "OutputOptions":
        """Returns the setting that repeats the choices which were made for these models."""
        names = [model.output or "" for model in models]
        distinct = set(names) - {""}
        return cls(",".join(names) if len(distinct) > 1 else next(iter(distinct), None))


def named_parts(result: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of what a module returns, under names such as `0`, `scores` and `1.hidden`."""
    parts: Mapping[Any, Any]
    if isinstance(result, Mapping):
        parts = result
    elif isinstance(result, tuple | list):
        parts = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    elif dataclasses.is_dataclass(type(result)) and not hasattr(result, "dtype"):
        parts = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif not prefix and hasattr(result, "__dict__") and not hasattr(result, "dtype"):
        parts = {name: part for name, part in vars(result).items() if not name.startswith("_")}
    else:
        yield prefix.removesuffix(".") or "0", result
        return
    if not prefix and "logits" not in parts and hasattr(result, "logits"):  # a property
        parts = {**parts, "logits": result.logits}
    for key, part in parts.items():
        yield from named_parts(part, f"{prefix}{key}.")


def resolve_name(asked: str, names: Sequence[str]) -> str | None:
    """Returns the name that `asked` is, or whose position it is."""
    if asked in names:
        return asked
    return names[int(asked)] if asked.isdecimal() and int(asked) < len(names) else None


def _find_shape(output: Output) -> Shape | None:
    if output.shape is None and output.build:
        with contextlib.suppress(InputError):
            return output.build()[0].nodes[-1].shape
    return output.shape


def _can_be_built(output: Output) -> bool:
    try:
        output.build_graph()
    except InputError:
        return False
    return True


def _describe_outputs(outputs: Sequence[Output]) -> str:
    shapes = ((output.name, _find_shape(output)) for output in outputs)
    return ", ".join(
        name if shape is None else f"{name} (shape {'×'.join(map(str, shape or (1,)))})"
        for name, shape in shapes
    )


def _class_fit(width: int, data: Dataset, y: np.ndarray) -> int:
    """Rates an output's width against class labels. A wider one is possible, since classes may not occur."""
    if y.min() < 0 or (y % 1).any():
        return _NO_FIT
    classes, width = max(len(data.classes or ()), int(y.max()) + 1), max(width, 2)
    return _EXACT if width == classes else _POSSIBLE if width > classes else _NO_FIT


def _fit(shape: Shape | None, data: Dataset | None, task: TaskTraits) -> int:
    """Tells how well an output of this shape suits the task and the labels."""
    if shape is None:
        return _POSSIBLE
    size, stepwise = math.prod(shape), len(shape) == 2 and min(shape) > 1
    if task.structured:
        return _POSSIBLE if task.suits(shape) else _NO_FIT
    if task.sequential:
        return _POSSIBLE if stepwise else _NO_FIT
    is_vector = size == max(shape, default=1)
    if task.single_class and not is_vector:
        return _NO_FIT
    if data is None or data.y is None or data.y.dtype.kind not in "buif":
        return _POSSIBLE
    every = data.whole.y if data.whole and data.whole.y is not None else data.y
    y = every.reshape(len(every), -1).astype(float)
    if y.shape[1] > 1 or task.continuous:
        return _EXACT if size == y.shape[1] else _POSSIBLE if stepwise and not task.name else _NO_FIT
    as_classes = _class_fit(size, data, y[np.isfinite(y)]) if is_vector and np.isfinite(y).any() else _NO_FIT
    as_quantity = size == 1 and not task.single_class and not data.classes
    return max(as_classes, _POSSIBLE if as_quantity else _NO_FIT)


def _fit_with_loss(output: Output, data: Dataset | None, task: TaskTraits) -> int:
    """Rates an output as `_fit` does, but also heeds the loss that it was trained with."""
    if output.loss and output.loss == task.foreign_loss:
        return _NO_FIT
    fit = _fit(output.shape, data, task)
    # Labels of 0 and 1 would suit one logit exactly, but this output is a quantity.
    return (
        min(fit, _POSSIBLE)
        if output.loss == REGRESSION_LOSS and output.shape == (1,) and not task.name
        else fit
    )


def _find_common_answer(outputs: Sequence[Output]) -> Output | None:
    """Returns the most telling output, if all are the same logits with or without a softmax or the like."""
    if len({_find_shape(output) for output in outputs}) > 1:
        return None
    try:
        models = [Model(*output.build_graph()) for output in outputs]
    except InputError:
        return None
    graph, rng = models[0].graph, np.random.default_rng(0)
    size = (4, *graph.source_shape)
    x: Any = rng.integers(graph.vocabulary, size=size) if graph.vocabulary else rng.random(size)
    x = draw_inputs(graph, 4) if graph.inputs else x
    first, *others = (np.asarray(model.logits(x)) for model in models)
    heads = {model.graph.head.activation: i for i, model in enumerate(models) if model.graph.head}
    if len(heads) > 1 or not first.any() or not all(np.allclose(first, y, 1e-5, 0) for y in others):
        return None
    return outputs[next(iter(heads.values()), 0)]


def list_answers(outputs: Sequence[Output]) -> list[Output]:
    """Returns the outputs that may be the network's answer. One named logits is the answer."""
    arrays = [output for output in outputs if output.build]
    found = [output for output in arrays if not output.aside] or arrays
    logits = [each for each in found if each.name.partition(":")[0].rpartition(".")[2].lower() == "logits"]
    return logits or found


@dataclass(frozen=True)
class Choice:
    """Everything that a job knows about which output it wants."""

    name: str | None = None
    required: bool = True  # if not, a network that has no output of that name is free to give another
    data: Dataset | None = None
    task: str | None = None
    provisional: bool = False  # any answer will do, since the labels have yet to be read

    def _find_named(self, outputs: Sequence[Output], model: str) -> Output | None:
        arrays = {output.name: output for output in outputs if output.build}
        name = self.name and resolve_name(self.name, [output.name for output in outputs])
        if name in arrays:
            return arrays[name]
        if self.name == FIRST:
            return next((output for output in arrays.values() if output.first), None)
        if self.name and self.required and len(arrays) > 1:
            given = _describe_outputs(list(arrays.values()))
            raise InputError(f"--output={self.name} is no output of {model}, which gives {given}")
        return None

    def pick(self, outputs: Sequence[Output], model: str) -> Output:
        """Returns the output to test, or raises an error that lists those which remain."""
        if named := self._find_named(outputs, model):
            return named
        known = [each for each in outputs if each.record]
        for each in known:
            if each.record and (self.task == each.record["task"] or (each.usual and not self.task)):
                return each
        if len(found := list_answers(outputs)) == 1:
            return found[0]
        found = [output._replace(shape=_find_shape(output)) for output in found]
        fits = [_fit_with_loss(output, self.data, find_task(self.task)) for output in found]
        best = [output for output, fit in zip(found, fits, strict=True) if fit == max(fits)]
        if self.provisional:  # the widest vector assumes the least of the labels that are read for it
            best.sort(
                key=lambda each: (len(each.shape), -math.prod(each.shape)) if each.shape else (math.inf,)
            )
            return next(filter(_can_be_built, best[:-1]), best[-1])
        if len(best) == 1:
            return best[0]
        if len(usual := [output for output in best if output.usual]) == 1:
            return usual[0]
        if same := _find_common_answer(best):
            return same
        labelled = self.data is not None and self.data.y is not None
        reason = f", and the labels fit {'several' if max(fits) else 'none'} of them" if labelled else ""
        raise InputError(
            f"{model} has several outputs{reason}: {_describe_outputs(found)}. "
            "Name the one to test with --output"
            + "".join(f", or give --task={DETECTION} to test {each.name}" for each in known[:1])
        )


def make_builder(
    input_shape: OpenShape | None, outputs: Callable[[Sizes], Sequence[Output]], inputs: Sequence[Input] = ()
) -> ModelBuilder:
    """Returns the builder of a network from a function that lists its outputs for an input's shape.

    That function raises `MisfitError` for a shape that the network cannot take.
    """

    @functools.cache
    def listed(shape: Sizes) -> Sequence[Output]:
        found = outputs(shape)
        arrays = [each for each in found if each.build and not each.aside]
        may_detect = len(arrays) == 2 or any("box" in each.name.lower() for each in arrays)
        if len(arrays) < 2 or not may_detect or len(as_inputs(shape)[0].shape) != 3:
            return found
        named = {each.name: each for each in found if each.build}
        parts = find_listing(named) or pair_outputs({each.name: _find_shape(each) or () for each in arrays})
        return [*found, *join_outputs(named, parts)]

    def build(shape: Sizes) -> tuple[Graph, Params]:
        return Choice().pick(listed(shape), "the model").build_graph()

    return ModelBuilder(input_shape, build, outputs=listed, inputs=tuple(inputs))
