"""Fits black boxes to a job's data: the form in which they take rows, and what their answers mean."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxcov.core.domain import cast_rounding
from jaxcov.core.errors import InputError
from jaxcov.core.task import find_task
from jaxcov.core.task_names import CLASSES, REGRESSION
from jaxcov.data.classes import numbered
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.tables.typed import simplify_name
from jaxcov.data.tokens.verbatim import is_verbatim, restore_texts
from jaxcov.data.tokens.vocabulary import Vocabulary
from jaxcov.graph.host_call import BlackBoxError, HostCall
from jaxcov.graph.model import Model
from jaxcov.graph.preprocessing import Preprocessing
from jaxcov.importers.black_box import answers
from jaxcov.importers.black_box.wrapping import NODE, make_graph
from jaxcov.importers.padding import MASK_INPUTS

OTHER = "another label"  # the class of any label that no row of the data has shown

_PROBED_VALUES, _FEWEST_ROWS, _MOST_ROWS = 2**19, 4, 64
_LABELLED_VALUES, _MOST_CLASSES = 2**20, 10_000
_RESTORED_VALUES = 2**20
_ROUNDING = 5e-5  # of an output, which is within the margin by which a finding must fail


def _takes_raw_data(model: Model) -> bool:
    box = model.black_box
    return box is not None and not box.is_scaled and model.preprocessing == Preprocessing(1.0)


def _derive_inputs(
    names: Sequence[str], tokens: Int[np.ndarray, "b length"], vocabulary: Vocabulary, *, is_open: bool
) -> dict[str, np.ndarray]:
    """Returns a text encoder's inputs as its tokenizer gives them: no longer than the longest text."""
    real = tokens != vocabulary.padding
    length = max(real.any(axis=0).nonzero()[0], default=0) + 1 if is_open else tokens.shape[1]
    is_separator = tokens == getattr(vocabulary, "separator", None)
    types = (is_separator.cumsum(axis=1) > is_separator) & real
    known = {names[0]: tokens, "position_ids": np.indices(tokens.shape)[1]} | dict.fromkeys(MASK_INPUTS, real)
    return {name: known.get(name, types)[:, :length] for name in names}


class _Caller:
    """Calls a black box on rows of the graph's input, which it first gives the data's own form."""

    def __init__(self, model: Model, data: Dataset) -> None:
        assert model.black_box
        self.box, self.graph, self.output = model.black_box, model.graph, ""
        self.dtype = data.x.dtype if _takes_raw_data(model) else np.dtype(np.float32)
        self.shape = self.graph.source_shape if self.box.is_scaled or model.builder is None else data.shape
        self.row_by_row, self.exact = self.box.row_by_row, np.zeros(0)
        self.form, self.vocabulary, self.has_features = data.form, data.vocabulary, bool(model.features)
        self.features, self.is_open = (
            model.features or (None if data.form else data.features),
            bool(model.builder),
        )
        is_table = bool(data.form and not data.form.array_type) or bool(self.features and not data.sparse)
        self.gives_frames = self.box.takes_frames and is_table and len(self.shape) == 1
        if self.dtype.itemsize > 4:
            some = data.take(evenly_spaced(len(data), max(_RESTORED_VALUES // math.prod(data.shape), 1)))
            self.exact = np.unique(some[some != some.astype(np.float32)])
        self.rounded = self.exact.astype(np.float32)

    def _restore(self, x: Float[np.ndarray, "b ..."]) -> Any:
        """Returns rows as the box takes them. A value of the data that float32 rounded is exact again."""
        x = (np.moveaxis(x, -1, 1) if self.graph.channels_first else x).reshape(len(x), *self.shape)
        if len(self.exact):
            place = self.rounded.searchsorted(x).clip(max=len(self.exact) - 1)
            x = np.where(self.rounded[place] == x, self.exact[place], x)
        return np.array(cast_rounding(x, self.dtype), order="C")  # a copy, which the box may write to

    def _present(self, x: np.ndarray) -> Any:
        """Returns rows as texts, as a frame, or as the inputs of a text encoder, if the box takes those."""
        if self.vocabulary and is_verbatim(self.vocabulary):
            return restore_texts(self.vocabulary, x)
        if self.vocabulary and self.box.token_inputs:
            return _derive_inputs(self.box.token_inputs, x, self.vocabulary, is_open=self.is_open)
        if not (self.form or self.gives_frames):
            return x
        import pandas as pd

        frame = self.form.decode(x) if self.form else pd.DataFrame(x)
        if not self.gives_frames:
            return frame.to_numpy(self.form and self.form.array_type)
        if own := self.box.columns:
            return frame.iloc[:, list(own.values())].set_axis(list(own), axis=1)
        return frame.set_axis(self.features, axis=1) if self.features else frame

    def call(self, x: Float[np.ndarray, "b ..."]) -> Any:
        return self.box(self._present(self._restore(x)))

    def call_first(self, x: Float[np.ndarray, "b ..."]) -> Any:
        """Calls the box, and learns whether a function takes a table of numbers as a frame or an array."""
        try:
            return self.call(x)
        except BlackBoxError as error:
            if not self.gives_frames or self.has_features or (self.form and self.form.codes):
                raise
            self.gives_frames = False
            with contextlib.suppress(BlackBoxError):
                return self.call(x)
            raise error from error.__cause__

    def _select(self, x: Float[np.ndarray, "b ..."]) -> np.ndarray:
        y = answers.list_outputs(result := self.call(x)).get(self.output, np.array(None))
        y = y[None] if len(x) == 1 and y.shape[:1] != (1,) and result is not None else y  # it was squeezed
        if y.shape[:1] != (len(x),) or not y.size or y.dtype.kind not in "buifOUST":
            got = f"an array of shape {y.shape}" if y.ndim else f"a {type(result).__name__}"
            raise BlackBoxError(f"{self.box.name} must give an answer for each of {len(x)} rows, got {got}")
        if self.box.token_inputs and y.ndim > 2 and y.shape[1] < self.shape[0]:  # for texts without padding
            y = np.pad(y, [(0, 0), (0, self.shape[0] - y.shape[1]), *[(0, 0)] * (y.ndim - 2)], "edge")
        return y.reshape(len(x), -1) if y.size == len(x) else y

    def __call__(self, x: Float[np.ndarray, "b ..."]) -> np.ndarray:
        """Returns the chosen output, with one axis at least for each row."""
        return np.concatenate([self._select(row[None]) for row in x]) if self.row_by_row else self._select(x)


def _are_alike(a: np.ndarray, b: np.ndarray) -> bool:
    if a.size != b.size or a.dtype.kind != "f":
        return np.array_equal(a.ravel(), b.ravel())
    slack = _ROUNDING * max(float(np.abs(a[np.isfinite(a)]).max(initial=0)), 1)
    return np.allclose(a.ravel(), b.ravel(), 0, slack, equal_nan=True)


class _Probe:
    """The answers of a black box to a sample of the data."""

    def __init__(self, model: Model, data: Dataset, task: str | None, output: str | None) -> None:
        self.model, self.data, self.task = model, data, task or model.task
        self.caller, self.size = _Caller(model, data), math.prod(data.shape)
        x = self._read(min(max(_PROBED_VALUES // self.size, _FEWEST_ROWS), _MOST_ROWS))
        first = self.caller.call_first(x[:2])
        self.outputs = answers.list_outputs(first)
        self.caller.output = answers.choose_output(self.outputs, output, model.name)
        self.columns = answers.name_classes(getattr(answers.as_table(first), "columns", ()))
        self.y = self.caller(x)
        alone = np.concatenate([self.caller(row[None]) for row in x[:_FEWEST_ROWS]])
        if not _are_alike(alone, self.y[:_FEWEST_ROWS]):
            self.caller.row_by_row = True
            self.y = self.caller(x)
            if not _are_alike(alone, self.y[:_FEWEST_ROWS]):
                raise BlackBoxError(
                    f"{model.name} gives one row two different answers, so no finding could be confirmed; "
                    "switch off its dropout or sampling, or fix its random seed"
                )
        self.gives_labels = self._gives_labels()

    def _read(self, count: int) -> Float[np.ndarray, "b ..."]:
        """Returns so many rows as the graph takes them, scaled as far as is known by now."""
        graph, scaling = self.model.graph, self.model.preprocessing
        x = self.data.take(evenly_spaced(len(self.data), count))
        if x.shape[1:] == graph.source_shape and graph.channels_first:
            x = np.moveaxis(x, 1, -1)
        if x[0].size != math.prod(graph.input_shape):
            raise InputError(
                f"{self.model.name} takes inputs of shape {graph.source_shape}, but the data's are "
                f"{self.data.shape}"
            )
        divide = scaling.divide or (255 if x.dtype == np.uint8 and len(graph.input_shape) > 1 else 1)
        x = x.reshape(len(x), -1)
        mean, std = (np.resize(part, x.shape[1]) for part in (scaling.mean, scaling.std))
        return ((x / divide - mean) / std).astype(np.float32).reshape(len(x), *graph.input_shape)

    def _gives_labels(self) -> bool:
        y, name, meaning = self.y, self.model.name, find_task(self.task)
        if y.dtype.kind in "OUST":
            if y.shape[1:] != (1,) or (self.task and not meaning.single_class):
                wanted = f"numbers for --task={self.task}" if y.shape[1:] == (1,) else "numbers or one label"
                raise BlackBoxError(f"{name} must give {wanted} for each row, got {y[0].tolist()!r:.80}")
            return True
        if y.shape[1:] != (1,) or (y % 1 != 0).any() or (self.task and not meaning.single_class):
            return False
        if y.dtype.kind == "f" and answers.are_shares(y):  # a tree's probabilities may all be 0 or 1
            return False
        if self.task or self.data.classes or answers.are_shares(y):
            return True
        labels = self.data.y
        if labels is not None and (labels % 1).any():
            return False
        are_few = labels is not None and len(np.unique(labels)) <= max(len(labels) // 5, 10)
        if y.dtype.kind != "f" and are_few and np.mean(np.isin(y, np.asarray(labels))) > 0.9:
            return True
        raise InputError(
            f"{name} gives one whole number for each row, so its task is unknown. "
            f"Give --task={CLASSES} if it is a label, or --task={REGRESSION} if it is a quantity"
        )

    def list_labels(self) -> set[str]:
        """Returns the labels that it gives to a larger sample."""
        x = self._read(max(min(_LABELLED_VALUES // self.size, _MOST_CLASSES), len(self.y)))
        return set(answers.name_classes(set(self.caller(x).ravel().tolist())))

    def find_head(self) -> str:
        """Returns the activation whose values the outputs are, if they are probabilities."""
        y, labels, meaning = (
            self.y[np.isfinite(self.y).reshape(len(self.y), -1).all(axis=1)],
            self.data.y,
            None,
        )
        if not len(y) or not answers.are_shares(y) or (meaning := find_task(self.task)).continuous:
            return "linear"
        if answers.are_distributions(y) and (meaning.single_class or not meaning.discrete):
            return "softmax"
        has_flags = labels is not None and bool(np.isin(labels, (0, 1)).all())
        if y.shape[1:] == (1,) or not (meaning.single_class or self.data.classes):
            return "sigmoid" if meaning.discrete or (has_flags and not self.task) else "linear"
        return "softmax"


def _is_count(name: str) -> bool:
    return name.isdecimal() and int(name) < _MOST_CLASSES


def _find_flag_words(given: set[str]) -> tuple[str, ...] | None:
    """Returns the two words that these labels are among, if the readers take those for 0 and 1."""
    spelt = {name.casefold(): name for name in given}
    pairs = (pair for pair in (("no", "yes"), ("false", "true")) if spelt.keys() <= set(pair))
    return next((tuple(spelt.get(word, word) for word in pair) for pair in pairs), None)


def _add_classes(data: Dataset, given: set[str], width: int | None, model: str) -> Dataset:
    """Returns the data with a class for each label that is `given`. `width` fixes how many there are."""
    if names := data.classes:
        known = {name.casefold() for name in names}
        if not any(name.casefold() in known for name in given) and all(map(_is_count, given)):
            given = set()  # they are class numbers
        names += tuple(sorted(name for name in given if name.casefold() not in known and not width))
    else:
        own = set() if data.y is None or data.y.size > len(data) else set(answers.name_classes(data.y.flat))
        if all(map(_is_count, given | own)):
            names = answers.name_classes(range(width or max(map(int, given | own)) + 1))
        elif own <= {"0", "1"} and (pair := _find_flag_words(given)):
            names = pair
        elif own and own.isdisjoint(given):
            raise InputError(
                f"{model} gives labels such as {min(given)!r}, but the data's are numbers; "
                "list the labels in the order of those numbers in --class_names"
            )
        else:
            names = tuple(sorted(given | own))
            data = numbered(dataclasses.replace(data, classes_sorted=True), None, InputSpec(classes=names))
            is_read = data.source_labels is not None and data.y is not None
            data = dataclasses.replace(data, source_labels=np.array(data.y) if is_read else None)
    return dataclasses.replace(data, classes=names if width or OTHER in names else (*names, OTHER))


@dataclasses.dataclass(frozen=True, eq=False)
class _BoxLogits:
    """A black box as a function from the graph's input to its logits."""

    caller: _Caller
    shape: tuple[int, ...]
    head: str
    numbers: Mapping[str, int] | None = None  # of the classes by name, if it gives bare labels

    def convert(self, y: np.ndarray) -> Float[np.ndarray, "b ..."]:
        name = self.caller.box.name
        if self.numbers is not None and y.size == len(y):
            found = answers.number_labels(y.ravel(), self.numbers)
            if OTHER not in self.numbers and (found < 0).any():
                label = answers.name_label(y.flat[found.argmin()])
                raise BlackBoxError(f"{name} gives the label {label!r}, which is none of the classes")
            y = np.where(found < 0, self.numbers.get(OTHER, 0), found)[:, None] == np.arange(self.shape[0])
        if y.dtype.kind not in "buif" or y[0].size != math.prod(self.shape):
            raise BlackBoxError(
                f"{name} gave numbers of shape {self.shape} for each row, but now {y.dtype} of {y.shape[1:]}"
            )
        return answers.undo_head(y.reshape(len(y), *self.shape).astype(float), self.head)

    def __call__(self, x: Float[np.ndarray, "b ..."]) -> Float[np.ndarray, "b ..."]:
        return self.convert(self.caller(x))


def _fit(probe: _Probe, data: Dataset) -> Model:
    model, caller, task = probe.model, probe.caller, probe.model.task
    if probe.gives_labels:
        names = data.classes or ()
        numbers = {str(n): n for n in range(len(names))} | {
            name.casefold(): n for n, name in enumerate(names)
        }
        answer, task = _BoxLogits(caller, (max(len(names), 2),), "softmax", numbers), CLASSES
    else:
        answer = _BoxLogits(caller, probe.y.shape[1:], probe.find_head())
    # Labels hide the small effect of a batch on a network. A table's model is slow on single rows.
    is_suspect = probe.gives_labels and (len(data.shape) > 1 or data.vocabulary is not None)
    call = HostCall(caller.box, answer.shape, answer, caller.row_by_row, is_suspect)
    # Its answers stand in for weights, so that a checksum tells it from another function.
    fraction, exponent = np.frexp(np.nan_to_num(answer.convert(probe.y)[: 4 * _FEWEST_ROWS]).round(3) + 0.0)
    marks = np.ldexp(fraction.round(3), exponent).reshape(len(fraction), -1)[:, :_FEWEST_ROWS]
    model = model.changed(
        graph=make_graph(call, model.graph.source_shape, answer.head),
        params={NODE: {"answers": marks.astype(np.float32)}},
        task=task,
        output=caller.output if len(probe.outputs) > 1 else None,
        output_names=tuple(probe.outputs),
    )
    return model.changed(source=model.source and model.source._replace(checksum=model.checksum()))


def fit_black_boxes(
    models: Sequence[Model], data: Dataset, task: str | None, outputs: Sequence[str | None]
) -> tuple[list[Model], Dataset]:
    """Returns the models with each black box ready to run, and the data with the classes that they name."""
    probes = {
        index: _Probe(model, data, task, asked or model.output)
        for index, (model, asked) in enumerate(zip(models, outputs, strict=True))
        if model.is_black_box
    }
    fitted = [
        _fit(probes[index], data) if index in probes and not probes[index].gives_labels else model
        for index, model in enumerate(models)
    ]
    for probe in probes.values():
        if len(probe.columns) > 1 and not probe.model.classes and probe.find_head() == "softmax":
            data = numbered(data, None, InputSpec(classes=probe.columns))
    if labelling := {index: probe for index, probe in probes.items() if probe.gives_labels}:
        widths = [max(m.graph.outputs, 2) for i, m in enumerate(fitted) if i not in labelling or m.classes]
        widths += [data.y[0].size] if data.y is not None and data.y.size > len(data) else []
        given = set[str]().union(*(probe.list_labels() for probe in labelling.values()))
        data = _add_classes(data, given, max(widths, default=None), models[min(labelling)].name)
    return [_fit(labelling[i], data) if i in labelling else m for i, m in enumerate(fitted)], data


def share_columns(models: Sequence[Any]) -> list[Any]:
    """Lets black boxes that name different columns of a table each take their own, from the rows of all."""
    if not all(isinstance(model, Model) and model.is_black_box for model in models):
        return list(models)
    if len(lists := dict.fromkeys(model.features for model in models if model.features)) < 2:
        return list(models)
    shared = list(next(iter(lists)))

    def find_place(name: str, own: Sequence[str]) -> int:
        alike = (
            other for other in shared if simplify_name(other) == simplify_name(name) and other not in own
        )
        if (name := name if name in shared else next(alike, name)) not in shared:
            shared.append(name)
        return shared.index(name)

    places = {own: {name: find_place(name, own) for name in own} for own in lists}

    def widen(model: Model) -> Model:
        assert model.black_box and model.features
        box, own = model.black_box, places[model.features]
        categories = {shared[own[name]]: known for name, known in box.categories.items() if name in own}
        call = HostCall(dataclasses.replace(box, columns=own, categories=categories), (model.graph.outputs,))
        return model.changed(graph=make_graph(call, (len(shared),)), features=tuple(shared))

    return [widen(model) if model.features else model for model in models]


def describe_wanted(wanted: InputSpec, models: Sequence[Any]) -> InputSpec:
    """Corrects what the readers know of the models, since a black box shows little before the data."""
    if not all(isinstance(model, Model) and model.is_black_box for model in models):
        return wanted
    count = 0 if wanted.meaning.continuous else len(wanted.classes or ()) or None
    wanted = wanted._replace(class_count=count, outputs=None, stepwise=False)
    has_tokenizer = wanted.vocabulary and not is_verbatim(wanted.vocabulary)
    if takers := [model for model in models if model.black_box.token_inputs or has_tokenizer]:
        if not (has_tokenizer or wanted.domain):
            raise InputError(f"{takers[0].name} takes tokens; give its tokenizer as --tokenizer")
        return wanted._replace(tokens=None)
    categories = {name: known for model in models for name, known in model.black_box.categories.items()}
    is_raw = all(map(_takes_raw_data, models))
    return wanted._replace(tokens=0, vocabulary=None, categories=categories if is_raw else None)
