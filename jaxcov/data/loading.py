"""From what `--data` says to a data set."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.data.classes import numbered
from jaxcov.data.corpus import Texts
from jaxcov.data.dataset import Dataset
from jaxcov.data.encoding import SETTINGS as TEXT_SETTINGS
from jaxcov.data.encoding import encoded
from jaxcov.data.objects import as_labels, from_object
from jaxcov.data.resizing import resized
from jaxcov.data.sequences import as_sequences, sequence_task, with_sequence_labels
from jaxcov.data.settings import DataOptions, Hint
from jaxcov.data.sources import read_labels, read_source
from jaxcov.data.tasks import SEQUENCE_TASKS, task_named
from jaxcov.data.vocabulary import Vocabulary
from jaxcov.data.wanted import Wanted
from jaxcov.errors import InputError
from jaxcov.files import PathLike, as_path
from jaxcov.options import refuse_unknown

Data = Dataset | PathLike | ArrayLike | tuple[Any, Any]

_GEOMETRY = ("resize", "short_side", "channels")


def _fitted(data: Dataset, options: DataOptions) -> Dataset:
    """Resizes arrays of images. The reader of image files has done so already."""
    asked, done = (any(getattr(each, name) for name in _GEOMETRY) for each in (options, data.options))
    if not asked or done or len(data.shape) not in (2, 3):
        return data
    return _throughout(data, lambda rows: resized(rows, options))


def _given_labels(labels: ArrayLike | None, options: DataOptions, wanted: Wanted) -> np.ndarray:
    return read_labels(Path(options.label_file or "")) if labels is None else as_labels(labels, wanted.task)


def _labelled(data: Dataset, labels: ArrayLike | None, options: DataOptions, wanted: Wanted) -> Dataset:
    new = {name: value for name, value in options.given().items() if getattr(data.options, name) != value}
    if "ignore_labels" in new and options.ignore_labels:
        data = dataclasses.replace(data, y=None, classes=None, classes_sorted=False)
    elif not options.ignore_labels and (labels is not None or "label_file" in new):
        y = _given_labels(labels, options, wanted)
        texts = None if data.output_vocabulary or wanted.task in SEQUENCE_TASKS else data.texts
        data = dataclasses.replace(data, y=y, classes=None, classes_sorted=False, texts=texts)
    elif "class_names" in new and data.y is not None and data.y.dtype.kind == "i" and data.classes_sorted:
        data = dataclasses.replace(data, y=np.array(data.classes, object)[data.y])  # to be numbered anew
    elif data.options.class_names:
        return data
    noted = {name: new[name] for name in ("label_file", "class_names", "ignore_labels") if name in new}
    if task := sequence_task(data, wanted):
        return _throughout(data, lambda rows: with_sequence_labels(rows, options, wanted, task)).noting(
            **noted
        )
    return numbered(data, options.class_names or data.options.class_names).noting(**noted)


def _check_applied(data: Dataset, options: DataOptions) -> None:
    for name, value in options.given().items():
        used = getattr(data.options, name)
        if name == "rows" or used == value:
            continue
        flag = f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        cause = "" if used is None else f", which was loaded with {name}={used!r}; load it again"
        raise InputError(f"{flag} does not apply to {data.source or 'an array'}{cause}")


def _tokenised(texts: Texts, labels: ArrayLike | None, options: DataOptions, wanted: Wanted) -> Dataset:
    """Labels come first, since their words may go into the vocabulary."""
    if options.ignore_labels:
        texts = texts._replace(y=None).noting(ignore_labels=True)
    elif labels is not None or options.label_file:
        texts = texts._replace(y=_given_labels(labels, options, wanted)).noting(label_file=options.label_file)
    return encoded(texts, options, wanted)


def _retokenised(data: Dataset, options: DataOptions, wanted: Wanted) -> Dataset:
    """Texts that were loaded for another model, or for none, as this one reads them."""
    before, asked = data.texts.wanted, options.only(*TEXT_SETTINGS, "window", "label_vocabulary").given()
    told = wanted.has_model or wanted.vocabulary or wanted.domain or wanted.task
    if not asked and (not told or wanted == before):
        return data
    if not (wanted.vocabulary or wanted.domain):
        own = wanted.output_vocabulary or data.output_vocabulary
        wanted = wanted._replace(vocabulary=data.vocabulary, output_vocabulary=own)
    wanted, texts = wanted._replace(task=wanted.task or before.task), data.texts.noting(vocabulary_size=None)
    kept = texts.options.given() | data.options.only("rows", "class_names", "label_vocabulary").given()
    again = read_data(texts, None, wanted, kept | asked).noting(**asked)
    if sequence_task(again, wanted) or data.output_vocabulary:
        return again
    return dataclasses.replace(again, y=data.y, classes=data.classes, classes_sorted=data.classes_sorted)


def _throughout(data: Dataset, change: Callable[[Dataset], Dataset]) -> Dataset:
    """Also of the set that it was cut from, which a run may save."""
    return dataclasses.replace(change(data), whole=data.whole and change(data.whole))


def read_data(
    data: Data | Texts,
    labels: ArrayLike | PathLike | None,
    wanted: Wanted,
    settings: Mapping[str, Any],
    *,
    training: bool = False,
    lenient: bool = False,
    deferred: Collection[str] = (),
) -> Dataset:
    """`load_data`, with all that a model tells. The `deferred` settings need not apply yet."""
    refuse_unknown(settings, DataOptions)
    options = DataOptions(**({**settings, "label_file": None} if lenient else settings))
    if isinstance(labels, str | os.PathLike):
        options, labels = dataclasses.replace(options, label_file=os.fspath(labels)), None
    if isinstance(data, str | os.PathLike):
        data = read_source(os.fspath(data), options, training, wanted)
    elif isinstance(data, Dataset):
        data = _retokenised(data, options, wanted) if data.texts else data
    elif not isinstance(data, Texts):
        data = from_object(data, options, wanted)
    if isinstance(data, Texts):
        data, labels = _tokenised(data, labels, options, wanted), None
    data = _throughout(_fitted(data, options), lambda rows: as_sequences(rows, options, wanted))
    data = _labelled(data, labels, options, wanted)
    if not lenient:
        _check_applied(data, dataclasses.replace(options, **dict.fromkeys(deferred)))
    if data.source is None:
        data = unsourced(data)
    data = data.narrowed(options.rows)
    data.check_finite()
    return data


def unsourced(data: Dataset) -> Dataset:
    """A run saves such data as it now is, so reading that again must not repeat the steps."""
    return dataclasses.replace(data, source=None, options=data.options.only("rows", "padding"))


def load_data(
    data: Data,
    labels: ArrayLike | PathLike | None = None,
    *,
    training: bool = False,
    input_shape: Hint = None,
    lenient: bool = False,
    task: str | None = None,
    vocabulary: Vocabulary | PathLike | None = None,
    output_vocabulary: Vocabulary | None = None,
    **settings: Any,
) -> Dataset:
    """Reads a file, a folder or a named set, or wraps an array, a tensor, a frame, a list or a pair (x, y).

    The settings are the fields of `DataOptions`, such as `split`, `rows`, `resize` and `label_column`.
    For `training` the default split is train. `input_shape` is the model's, channels last: image files are
    fitted to it, and it tells pixels and labels in a table. With `lenient`, for settings that were meant for
    another data set, those that do not apply to this kind of data are passed over, and so is `label_file`.

    Texts become padded int32 rows in `vocabulary`, which may be a file as `--domain` takes it. Without one
    it is built from the texts, by `tokens` and `vocabulary_size`: `<pad>`, `<unk>`, then `<eos>` for the
    `task` next_token or sequence, then the most frequent first. Sound becomes padded int16 rows. For the
    tasks next_token, sequence and ctc the labels become int32 rows in `output_vocabulary`, filled up with
    -1. By default that is the texts' vocabulary; for sound it is built from the transcripts' characters.
    """
    known, file = (
        (vocabulary, None) if isinstance(vocabulary, Vocabulary | None) else (None, as_path(vocabulary))
    )
    wanted = Wanted(input_shape, task_named(task), known, output_vocabulary, domain=file)
    return read_data(data, labels, wanted, settings, training=training, lenient=lenient)
