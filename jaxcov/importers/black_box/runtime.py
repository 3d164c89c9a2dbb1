"""Runs an ONNX file that cannot be translated in ONNX Runtime."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from jaxcov.core.domain import cast_rounding
from jaxcov.core.errors import InputError, UntranslatableError
from jaxcov.core.inputs import quote_names
from jaxcov.core.task_names import CLASSES, REGRESSION
from jaxcov.graph.host_call import BlackBox
from jaxcov.graph.model import Model
from jaxcov.importers.black_box.answers import as_table, follow_labels, name_classes
from jaxcov.importers.black_box.wrapping import make_model
from jaxcov.importers.detectors import find_listing, read_yolo_record
from jaxcov.importers.onnx.file import parse_model, read_metadata
from jaxcov.importers.onnx.folding import read_shape
from jaxcov.importers.onnx.interface import DERIVED
from jaxcov.importers.refusals import AS_BLACK_BOX

ML = "ai.onnx.ml"

_ENCODERS = ("OneHotEncoder", "LabelEncoder", "CategoryMapper")
_CARRIERS = ("Concat", "Gather", "Slice", "Cast", "Reshape", "Identity", "Imputer", "ArrayFeatureExtractor")
_MOST_CAUSE = 300


def _walk(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _walk(attribute.g)


def _dtype(info: ValueInfoProto) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type or 1)


def _sizes(info: ValueInfoProto) -> tuple[int | None, ...] | None:
    sizes = read_shape(info.type)
    return sizes and tuple(n if n and n > 0 else None for n in sizes)


def _read_lists(nodes: Sequence[NodeProto], *prefixes: str) -> list[list[Any]]:
    """Returns the lists of strings or whole numbers in the attributes with such names."""
    attributes = (each for node in nodes for each in node.attribute if each.name.startswith(prefixes))
    return [own for each in attributes if (own := [*map(bytes.decode, each.strings), *each.ints])]


def _reaches_encoder(nodes: Sequence[NodeProto], name: str) -> bool:
    """Tells whether an input's values go, as they are, into an encoder of categories."""
    names = {name}
    for node in nodes:
        if not names.isdisjoint(node.input):
            if node.op_type in _ENCODERS:
                return True
            names.update(node.output if node.op_type in _CARRIERS else ())
    return False


def _explain(nodes: Sequence[NodeProto], types: set[np.dtype], error: UntranslatableError) -> str:
    kinds = defaultdict(list)
    for kind, domain in sorted({(node.op_type, node.domain) for node in nodes}):
        quantised = "Quant" in kind or "Dequant" in kind or "Integer" in kind or kind.startswith("QLinear")
        kinds["quantised" if quantised else domain].append(kind)
    if kinds["quantised"]:
        return f"it is quantised ({', '.join(kinds['quantised'])})"
    if kinds[ML]:
        return f"it has operations of {ML} ({', '.join(kinds[ML])})"
    if np.dtype(np.float16) in types:
        return "it computes in float16"
    causes = [line.strip() for line in str(error).splitlines() if line.startswith(" ")] or [str(error)]
    return f"it cannot be translated ({'; '.join(causes)[:_MOST_CAUSE]})"


@dataclasses.dataclass(frozen=True, eq=False)
class RuntimeSession:
    """A file as a function from a batch to its outputs."""

    path: Path
    inputs: Sequence[ValueInfoProto]
    blank: str  # what it knows a missing string as
    classes: Sequence[Any] = ()  # if it gives a label and scores, as scikit-learn's classifiers do
    lists_boxes: bool = False

    @functools.cached_property
    def session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised too
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # XLA needs the cores too
        return onnxruntime.InferenceSession(str(self.path), options, providers=["CPUExecutionProvider"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    def _convert(self, info: ValueInfoProto, values: Any) -> np.ndarray:
        import pandas as pd

        x, dtype, sizes = np.asarray(values), _dtype(info), _sizes(info)
        if dtype.kind == "O":
            x = np.where(pd.isna(x), self.blank, x).astype(str).astype(object)
        else:
            x = np.where(pd.isna(x), np.nan, x).astype(float) if x.dtype.kind == "O" else x
            if dtype.kind != "f" and x.dtype.kind == "f" and np.isnan(x).any():
                raise InputError(f"its input {info.name!r} takes whole numbers, and no missing value")
            x = cast_rounding(x, dtype)
        return x.reshape(len(x), *[1] * (len(sizes) - 1)) if sizes and x.size == len(x) else x

    def _feed(self, batch: Any) -> dict[str, np.ndarray]:
        """Takes an array, a dictionary with each input, or a frame with a column for each."""
        if len(self.inputs) == 1 and not isinstance(batch, Mapping):
            return {self.inputs[0].name: self._convert(self.inputs[0], batch)}
        return {each.name: self._convert(each, batch[each.name]) for each in self.inputs}

    def _run(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(as_table(each)) for each in self._order_maps(self.session.run(None, feed))]

    def _order_maps(self, results: list[Any]) -> Iterator[Any]:
        for result in results:
            is_map = self.classes and isinstance(result, list)
            yield [[row[label] for label in self.classes] for row in result] if is_map else result

    def __call__(self, batch: Any) -> Any:
        feed = self._feed(batch)
        rows = len(next(iter(feed.values())))
        # A batch of a fixed size is filled with copies.
        size = (_sizes(self.inputs[0]) or (None,))[0] or (1 if self.lists_boxes else rows)
        places = np.arange(-(-rows // size) * size).clip(max=rows - 1).reshape(-1, size)
        parts = [self._run({name: x[own] for name, x in feed.items()}) for own in places]
        names = [each.name for each in self.session.get_outputs()]
        if self.lists_boxes and size == 1:  # each image has its own number of boxes
            return [dict(zip(names, own, strict=True)) if own[1:] else own[0].reshape(-1, 6) for own in parts]
        results = [np.concatenate(list(map(np.atleast_1d, own))) for own in zip(*parts, strict=True)]
        results = [y[:rows] if len(y) == places.size else y for y in results]
        if self.classes:
            return follow_labels(results[0], results[1] if len(results) > 1 else None, self.classes)
        outputs = dict(zip(names, results, strict=True))
        return outputs if len(outputs) > 1 else results[0]


def _find_classes(graph: GraphProto, path: Path) -> list[Any]:
    """Returns a classifier's labels in the order of its scores, if its first output is the label."""
    from jaxcov.importers.onnx.file import as_array

    first = graph.output[0]
    if len(graph.output) > 2 or _dtype(first).kind == "f" or (_sizes(first) or ())[1:] not in ((), (1,)):
        return []
    stored = [as_array(each, path).tolist() for each in graph.initializer if each.name == "classes"]
    return next(iter([*stored, *_read_lists(graph.node, "classlabels", "class_labels")[::-1]]), [])


def _describe_inputs(
    inputs: Sequence[ValueInfoProto], nodes: Sequence[NodeProto], strings: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns what the `BlackBox` and what `make_model` are to know of the inputs."""
    own = [each for each in inputs if each.name not in DERIVED]
    if len(own) == 1 and _dtype(own[0]).kind == "i" and (len(inputs) > 1 or own[0].name == "input_ids"):
        names = (own[0].name, *(each.name for each in inputs if each.name in DERIVED))
        return {"token_inputs": names}, {"input_shape": (_sizes(own[0]) or (None, None))[1:]}
    if len(inputs) == 1:
        sizes, kind = _sizes(inputs[0]), _dtype(inputs[0]).kind
        shape = sizes and (sizes[1:] or (1,))
        # A scikit-learn pipeline does its own scaling.
        is_scaled = kind == "f" and all(node.domain != ML for node in nodes)
        if kind == "O" and any(node.op_type == "TfIdfVectorizer" for node in nodes):
            shape = None  # it takes texts
        categories = dict.fromkeys(map(str, range(shape[0] or 0)), strings) if shape and kind == "O" else {}
        return {"is_scaled": is_scaled, "takes_frames": False, "categories": categories}, {
            "input_shape": shape
        }
    if wide := [each.name for each in inputs if (_sizes(each) or (None, None))[1:] not in ((), (1,))]:
        raise InputError(
            f"a black box takes one input, or one for each column of a table, but it has several, "
            f"such as {quote_names(wide[:1])}; give jaxcov.black_box a function that supplies the others"
        )
    coded = {
        each.name: strings if _dtype(each).kind == "O" else None
        for each in inputs
        if _dtype(each).kind == "O" or _reaches_encoder(nodes, each.name)
    }
    features = tuple(each.name for each in inputs)
    return {"categories": coded}, {"input_shape": (len(inputs),), "features": features}


def open_in_runtime(path: Path, error: UntranslatableError) -> Model:
    """Returns the black box of a file whose translation ended in `error`, which stands if it cannot run."""
    graph = (proto := parse_model(path)).graph
    nodes, constants = list(_walk(graph)), {each.name for each in graph.initializer}
    # Copies, since a message frees no memory while any part of it is held.
    inputs = [
        ValueInfoProto.FromString(i.SerializeToString()) for i in graph.input if i.name not in constants
    ]
    strings = tuple(each for own in _read_lists(nodes, "cats_strings", "keys_strings") for each in own)
    kinds, names = {node.op_type for node in nodes}, [each.name for each in graph.output]
    is_table = (
        len(names) == 1 and "NonMaxSuppression" in kinds and (_sizes(graph.output[0]) or ())[-1:] == (6,)
    )
    blank, lists_boxes = "nan" if "nan" in strings else "", is_table or bool(find_listing(names))
    function = RuntimeSession(path.absolute(), inputs, blank, _find_classes(graph, path), lists_boxes)
    refusal = str(error).removesuffix(AS_BLACK_BOX).rstrip()
    try:
        _ = function.session
        facts, known = _describe_inputs(inputs, nodes, tuple(each for each in strings if each != "nan"))
    except ImportError:
        raise InputError(
            f"{refusal}\nTo run it as a black box in ONNX Runtime: pip install 'jaxcov[onnx]'"
        ) from None
    except Exception as cause:  # ONNX Runtime's errors have no base class of their own
        text = " ".join(str(cause).split())[:_MOST_CAUSE]
        raise InputError(f"{refusal}\nNor can it run in ONNX Runtime: {text}") from None
    if function.classes:
        known |= {"task": CLASSES, "classes": name_classes(function.classes)}
    elif len(graph.output) == 1 and any(kind.endswith("Regressor") for kind in kinds):
        known["task"] = REGRESSION
    elif len(_sizes(graph.output[0]) or ()) == 3:
        known |= read_yolo_record(read_metadata(proto))
    types = {helper.tensor_dtype_to_np_dtype(each.data_type) for each in graph.initializer}
    reason = f"{_explain(nodes, types | set(map(_dtype, inputs)), error)} and so runs in ONNX Runtime"
    # Dynamic quantisation takes its scale from the whole batch.
    row_by_row = any(kind.startswith("DynamicQuantize") for kind in kinds)
    return make_model(BlackBox(function, path.stem, reason, row_by_row=row_by_row, **facts), **known)
