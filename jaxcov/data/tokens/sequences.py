"""Fits arrays of tokens, steps or sound to a model, and labels that are sequences to its vocabulary."""

import dataclasses
import math
from pathlib import Path

import numpy as np
from jaxtyping import Int

from jaxcov.core.errors import InputError
from jaxcov.core.task import find_task
from jaxcov.core.task_names import CTC, NEXT_TOKEN, NO_TOKEN, SEQUENCE
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.sound import as_sound
from jaxcov.data.settings import LEFT, DataOptions
from jaxcov.data.tokens.corpus import is_prose
from jaxcov.data.tokens.encoding import known_vocabulary, written
from jaxcov.data.tokens.padding import after_the_end, padded, stated_padding, strip_padding, token_padding
from jaxcov.data.tokens.spoken import drop_punctuation
from jaxcov.data.tokens.tokenising import tokenise
from jaxcov.data.tokens.vocabularies import build_vocabulary, extend_vocabulary, read_vocabulary
from jaxcov.data.tokens.vocabulary import CHARACTERS, MAX_TOKENS, Vocabulary

Tokens = Int[np.ndarray, "rows length"]


def check_tokens(data: Dataset, size: int, taker: str = "the model") -> None:
    for first_row, x in data.chunks():
        tokens = x.reshape(len(x), -1)
        if (wrong := (tokens < 0) | (tokens >= size) | (tokens % 1 != 0)).any():
            raise InputError(
                f"row {first_row + wrong.any(axis=1).argmax()} of the data holds {tokens[wrong][0]}, "
                f"but {taker} takes token numbers from 0 to {size - 1}"
            )


def _repad(data: Dataset, fill: float | None, length: int | None, options: DataOptions) -> Dataset:
    if length in (None, data.shape[0]) and not options.padding_side:
        return data.noting(**options.only("length", "truncate").given())
    x = data.take(slice(None))
    leading = (x[:, 0] == fill).reshape(len(x), -1).all(axis=1).any()
    way = dataclasses.replace(options, padding_side=options.padding_side or (LEFT if leading else None))
    rows = [strip_padding(row, fill) for row in x]
    x = padded(rows, fill, x.dtype, length or data.shape[0], way, name=data.describe_row)
    return data.derived(x).noting(**options.only("length", "truncate", "padding_side").given())


def _as_tokens(data: Dataset, options: DataOptions, wanted: InputSpec) -> Dataset:
    """Fits an array that is tokenised already to the model's vocabulary, padding and length."""
    data = data.noting(**options.only("padding", "tokens").given())
    vocabulary = known_vocabulary(data.options, wanted, data.vocabulary)
    if vocabulary and data.vocabulary and vocabulary.tokens[: len(data.vocabulary)] != data.vocabulary.tokens:
        raise InputError(f"{data.source or 'the data'} is tokenised with another vocabulary than the model's")
    if data.x.dtype != np.int32 or len(data.shape) > 1:
        x = data.take(slice(None)).reshape(len(data), -1)
        if (np.abs(x) > MAX_TOKENS).any() or (x % 1 != 0).any():
            return data  # which the check of its tokens refuses
        data = data.derived(x.astype(np.int32))
    data = dataclasses.replace(data, vocabulary=vocabulary, features=None)
    return _repad(data, token_padding(data, wanted.padding), wanted.length(options.length), options)


def as_sequences(data: Dataset, options: DataOptions, wanted: InputSpec) -> Dataset:
    """Fits sound, tokens or padded steps to the model, and leaves other data as it is."""
    if data.texts or data.sparse:
        return data
    one_axis = max(data.shape) == math.prod(data.shape)
    if one_axis and (data.sample_rate or wanted.rate(options)):
        return as_sound(data, options, wanted)
    if one_axis and (wanted.tokens or wanted.vocabulary or data.vocabulary or wanted.meaning.predicts_next):
        return _as_tokens(data, options, wanted)
    data = dataclasses.replace(data, sample_rate=None)  # features of sound are no sound
    if len(data.shape) != 2 and (len(data.shape) > 2 or wanted.tokens == 0):
        return data
    data = data.noting(**options.only("padding").given())
    if (fill := stated_padding(data.options, wanted.padding, None)) is None:
        return data
    same_steps = wanted.shape and wanted.shape[1:] == data.shape[1:]
    return _repad(
        data, fill, options.length or (wanted.shape[0] if wanted.shape and same_steps else None), options
    )


def sequence_task(data: Dataset, wanted: InputSpec) -> str | None:
    """Returns the sequential task that the labels are for, if any.

    Whatever the task, labels that are sentences or that a model spells out are no classes.
    """
    task = wanted.task or (data.texts and data.texts.wanted.task)
    if find_task(task).sequential:
        return task
    labels = (
        written(data.y)
        if not find_task(task).single_class and (data.sample_rate or data.vocabulary)
        else None
    )
    if labels and (wanted.outputs or (not wanted.has_model and is_prose(labels))):
        return CTC if data.sample_rate else SEQUENCE
    return None


def _as_texts(data: Dataset) -> list[str] | None:
    """Returns the labels as texts: a class as its name, and a number, such as a spoken digit, as digits."""
    if data.y is None or data.y.ndim != 1 or data.y.dtype.kind not in "ui":
        return written(data.y)
    names = dict(enumerate(data.classes or ()))
    return [names.get(label, str(label)) for label in data.y.tolist()]


def _output_vocabulary(
    data: Dataset, options: DataOptions, wanted: InputSpec, task: str
) -> Vocabulary | None:
    listed = Path(options.label_vocabulary) if options.label_vocabulary else None
    listed = listed or (None if data.vocabulary else wanted.domain)
    known = wanted.output_vocabulary or (listed and read_vocabulary(listed, options.tokens, wanted.outputs))
    known = known or data.output_vocabulary
    if (
        not known
        and data.vocabulary
        and (wanted.outputs or len(data.vocabulary)) - len(data.vocabulary) in (0, find_task(task).has_blank)
    ):
        known = data.vocabulary
    if not known and not wanted.has_model and any(labels := _as_texts(data) or []):
        known = build_vocabulary(labels, options.tokens or CHARACTERS, options, task)
    if known and wanted.outputs and len(known) > wanted.outputs:
        raise InputError(f"the labels have {len(known):,} tokens, but the model has {wanted.outputs:,}")
    return extend_vocabulary(known, wanted.outputs, task) if known else None


def _mark_padding(y: Tokens, task: str, known: Vocabulary | None, outputs: int | None) -> Tokens:
    """Puts NO_TOKEN in place of whatever padded the rows, and of an end token."""
    absent = y < 0
    if known:
        absent |= np.isin(y, [n for n in (known.padding, known.blank, known.start) if n is not None])
        absent |= np.logical_or.accumulate(y == known.end, axis=1)
    elif not absent.any():
        absent = after_the_end(y == outputs - 1) if find_task(task).has_blank and outputs else absent
        if not absent.any() and y.shape[1] > 1 and ((y == 0) == after_the_end(y == 0)).all():
            absent = y == 0
    return np.take_along_axis(
        np.where(absent, NO_TOKEN, y), np.argsort(absent, axis=1, kind="stable"), axis=1
    )


def _numbers(data: Dataset, y: np.ndarray, task: str, outputs: int | None) -> Tokens:
    y = y.argmax(axis=2) if y.ndim == 3 and y.shape[2] > 1 else y.reshape(len(y), -1)  # one-hot
    if y.dtype.kind not in "uif":
        raise InputError(f"--task={task} needs labels that are texts or token numbers, got {y.dtype}")
    if (wrong := (y % 1 != 0) | (y >= (outputs or MAX_TOKENS))).any():
        raise InputError(
            f"the label of {data.describe_row(int(wrong.any(axis=1).argmax()))} holds {y[wrong][0]:g}, "
            "which is not a token's number" + (f", from 0 to {outputs - 1}" if outputs else "")
        )
    return np.where(y < 0, np.int32(NO_TOKEN), y).astype(np.int32)


def _following(data: Dataset, wanted: InputSpec) -> Tokens:
    x, fill = data.take(slice(None)), token_padding(data, wanted.padding)
    if x.ndim != 2 or x.dtype != np.int32:
        raise InputError(
            f"--task={NEXT_TOKEN} needs text or token numbers, but the inputs are {x.dtype} {data.shape}"
        )
    if data.y is None:
        y = np.pad(x[:, 1:], ((0, 0), (0, 1)), constant_values=NO_TOKEN)
    elif (y := _numbers(data, data.y, NEXT_TOKEN, wanted.outputs)).shape != x.shape:
        raise InputError(
            f"--task={NEXT_TOKEN} needs a label for each of {x.shape[1]} steps, but the labels have shape "
            f"{data.y.shape}; with --ignore_labels they are the inputs' next tokens"
        )
    return np.where((x == fill) | (y == fill), np.int32(NO_TOKEN), y)


def with_sequence_labels(data: Dataset, options: DataOptions, wanted: InputSpec, task: str) -> Dataset:
    known, y, remark = _output_vocabulary(data, options, wanted, task), data.y, None
    labels, before = _as_texts(data) if known else written(y), data.output_vocabulary
    if y is not None and known and before and known.tokens[: len(before)] != before.tokens and not labels:
        labels = list(map(before.decode, y))
    if find_task(task).predicts_next:
        y = _following(data, wanted)
    elif labels and not any(labels):
        y = None  # a column left to be filled in
    elif labels:
        if not known:
            raise InputError(
                "the labels are texts, but the tokens that the model writes are not known; "
                "list them in --label_vocabulary=FILE, or give --ignore_labels"
            )
        if "" in labels:
            raise InputError(f"the label of {data.describe_row(labels.index(''))} is missing")
        labels = drop_punctuation(labels, known) if find_task(task).has_blank else labels
        rows, remark = tokenise(labels, known, "labels")
        y = _mark_padding(padded(rows, NO_TOKEN, np.int32), task, known, wanted.outputs)
    elif y is not None:
        y = _mark_padding(_numbers(data, y, task, wanted.outputs), task, known, wanted.outputs)
    noted = options.only("label_vocabulary", "tokens", *([] if wanted.has_model else ["vocabulary_size"]))
    remarks = (*data.remarks, remark) if remark else data.remarks
    data = dataclasses.replace(
        data, y=y, output_vocabulary=known, classes=None, classes_sorted=False, remarks=remarks
    )
    return data.noting(**noted.given())
