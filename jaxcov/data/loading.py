"""Turns what `--data` names, or what a caller holds, into a labelled data set."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, Unpack

from numpy.typing import ArrayLike

from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path
from jaxcov.core.keywords import DataKeywords
from jaxcov.core.options import refuse_unknown
from jaxcov.core.task import task_named
from jaxcov.data.classes import check_folder_numbers, in_folder_order, numbered
from jaxcov.data.dataset import Dataset, Labels
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.annotations import holds_annotations, read_annotations
from jaxcov.data.readers.arrays import is_snapshot
from jaxcov.data.readers.objects import as_labels, from_object, with_labels
from jaxcov.data.readers.sources import read_labels, read_source
from jaxcov.data.readers.streams import collect
from jaxcov.data.resizing import resized
from jaxcov.data.settings import ANSWERS, GEOMETRY, DataOptions, Hint
from jaxcov.data.several import select_inputs
from jaxcov.data.tables.typed import with_form
from jaxcov.data.tokens.corpus import Texts
from jaxcov.data.tokens.encoding import SETTINGS as TEXT_SETTINGS
from jaxcov.data.tokens.encoding import encoded
from jaxcov.data.tokens.sequences import as_sequences, sequence_task, with_sequence_labels
from jaxcov.data.tokens.tags import with_tags
from jaxcov.data.tokens.vocabulary import Vocabulary


class Indexed(Protocol):
    """A data set in PyTorch's sense, which gives its rows by number."""

    def __getitem__(self, index: int, /) -> Any: ...


Data = Dataset | PathLike | ArrayLike | Iterable[Any] | Indexed


def _resize_arrays(data: Dataset, options: DataOptions) -> Dataset:
    """Resizes arrays of images. The reader of image files has done so already."""
    asked, done = (any(getattr(each, name) for name in GEOMETRY) for each in (options, data.options))
    if not asked or done or len(data.shape) not in (2, 3):
        return data
    return _change_with_whole(data, lambda rows: resized(rows, options))


def _read_given_labels(
    data: Any, labels: ArrayLike | None, options: DataOptions, wanted: InputSpec
) -> Labels | None:
    """Returns the labels that replace those of the data, if any do."""
    if options.ignore_labels:
        return None
    if labels is not None:
        return as_labels(labels, wanted.task)
    is_read = isinstance(data, Dataset) and data.options.label_file == options.label_file
    is_list = options.label_file and not holds_annotations(options.label_file)
    return read_labels(Path(options.label_file or "")) if is_list and not is_read else None


def _find_annotations(data: Dataset, options: DataOptions, wanted: InputSpec) -> Path | None:
    """Returns the masks or the COCO file to read. A model may number the latter's classes anew."""
    place = options.label_file or data.options.label_file
    if options.ignore_labels or not place or not holds_annotations(place):
        return None
    may_differ = Path(place).is_file() and (wanted.classes or wanted.task or options.class_names)
    is_read = data.source_labels is not None and place == data.options.label_file
    return None if is_read and (data.relabelled or not may_differ) else Path(place)


def _attach_labels(data: Dataset, labels: Labels | None, options: DataOptions, wanted: InputSpec) -> Dataset:
    """Returns the data with its final labels: numbers of classes, quantities, or tokens."""
    if options.ignore_labels and not data.options.ignore_labels:
        data = dataclasses.replace(data, y=None, classes=None, classes_sorted=False)
    elif labels:
        is_stale = data.output_vocabulary or wanted.meaning.sequential or wanted.meaning.by_word
        texts = None if is_stale else data.texts
        data = dataclasses.replace(with_labels(data, labels), texts=texts).noting(ignore_labels=None)
    data = data.noting(
        **options.only("label_file", "class_names", "ignore_labels", "renamed_columns").given()
    )
    if wanted.meaning.by_word:
        return with_tags(data, wanted)
    if task := sequence_task(data, wanted):
        return with_sequence_labels(dataclasses.replace(data, folder_numbers=None), options, wanted, task)
    if not data.options.class_names and not wanted.classes:
        data = in_folder_order(data, options.class_order)
    return numbered(data, data.options.class_names, wanted)


def _resolve_unclear_labels(data: Dataset, wanted: InputSpec, training: bool) -> Dataset:
    """Raises the questions about the labels that no model is there to settle."""
    if training and not wanted.has_model and (column := data.guessed_column):
        raise InputError(
            f"no column of {data.source or 'the frame'} is called label, class, target or y, and {column!r} "
            "may or may not hold the labels; name their column with --label_column, and leave out what is "
            "no input with --ignore_columns"
        )
    names = data.folder_numbers or ()
    if wanted.has_model or wanted.meaning.continuous or len(names) <= 10:
        return data
    if not training:
        check_folder_numbers(data, len(names))
        return data
    # Either order suits a new model, which keeps its classes' names and so needs no question later.
    count = max(map(int, names)) + 1
    return (
        dataclasses.replace(data, classes=tuple(map(str, range(count)))) if count <= 2 * len(names) else data
    )


def _check_applied(data: Dataset, options: DataOptions) -> None:
    for name, value in options.given().items():
        used = getattr(data.options, name)
        if name == "rows" or used == value or (name in ANSWERS and used is None):
            continue
        flag = f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        cause = "" if used is None else f", which was loaded with {name}={used!r}; load it again"
        raise InputError(f"{flag} does not apply to {data.source or 'an array'}{cause}")


def _tokenise(texts: Texts, labels: Labels | None, options: DataOptions, wanted: InputSpec) -> Dataset:
    """Labels come first, since their words may go into the vocabulary."""
    if options.ignore_labels:
        texts = texts._replace(y=None, classes=None).noting(ignore_labels=True)
    elif labels:
        texts = with_labels(texts, labels).noting(label_file=options.label_file)
    return encoded(texts, options, wanted)


def _retokenise(data: Dataset, options: DataOptions, wanted: InputSpec) -> Dataset:
    """Tokenises texts anew that were loaded for another model, or for none."""
    before, asked = data.texts.wanted, options.only(*TEXT_SETTINGS, "window", "label_vocabulary").given()
    has_hints = wanted.has_model or wanted.vocabulary or wanted.domain or wanted.task
    # What concerns the labels of classes alone is applied afterwards.
    before, wanted = (each._replace(classes=None, seeks_labels=True) for each in (before, wanted))
    if not asked and (not has_hints or wanted == before):
        return data
    if not (wanted.vocabulary or wanted.domain):
        own = wanted.output_vocabulary or data.output_vocabulary
        wanted = wanted._replace(vocabulary=data.vocabulary, output_vocabulary=own)
    wanted, texts = wanted._replace(task=wanted.task or before.task), data.texts.noting(vocabulary_size=None)
    kept = texts.options.given() | data.options.only("rows", "class_names", "label_vocabulary").given()
    again = read_data(texts, None, wanted, kept | asked | {"label_file": None})  # whose labels the texts hold
    again = again.noting(**asked, label_file=data.options.label_file)
    if sequence_task(again, wanted) or data.output_vocabulary or wanted.meaning.by_word:
        return again
    labelled = ("y", "classes", "classes_sorted")
    again = again.noting(ignore_labels=data.options.ignore_labels)
    return dataclasses.replace(again, **{name: getattr(data, name) for name in labelled})


def _locate_rows(data: Dataset, rows: str | None) -> str | None:
    """Returns `rows` as counted from the first row of a file that holds only the rows that a run used."""
    if rows is None or not data.first_row:
        return rows
    first, end = data.first_row, data.first_row + len(data)
    start, stop = (int(part or end) for part in rows.split(":"))
    if not first <= start < stop <= end:
        raise InputError(f"--rows={rows} must lie within {first}:{end}, the rows that {data.source} holds")
    return f"{start - first}:{stop - first}"


def _cut_to_saved_labels(data: Dataset, labels: Labels, rows: str | None) -> tuple[Dataset, Labels]:
    """Narrows the data to `rows`, and with it the labels that a run saved for the rows that it used."""
    first = labels.first_row or 0
    data = data.narrowed(rows)
    start, stop = data.first_row - first, data.first_row - first + len(data)
    if start < 0 or stop > len(labels.y):
        raise InputError(f"--label_file has the labels of --rows={first}:{first + len(labels.y)} alone")
    return data, labels._replace(y=labels.y[start:stop])


def _change_with_whole(data: Dataset, change: Callable[[Dataset], Dataset]) -> Dataset:
    """Changes the data and also the set that it was cut from, which shows the range of the values."""
    return dataclasses.replace(change(data), whole=data.whole and change(data.whole))


def _open(data: Data | Texts, options: DataOptions, wanted: InputSpec, training: bool) -> Dataset | Texts:
    """Returns the rows and labels as the reader for this kind of data gives them."""
    if isinstance(data, Dataset):
        return _retokenise(data, options, wanted) if data.texts else data
    if isinstance(data, Texts):
        return data
    if isinstance(data, str | os.PathLike):
        opened = read_source(os.fspath(data), options, training, wanted)
    else:
        opened = from_object(collect(data), options, wanted)
    return opened.noting(**options.only(*ANSWERS).given())


def _is_relabelled(data: Data | Texts, labels: ArrayLike | None, given: Labels | None) -> bool:
    """Returns whether the labels will be others than the source gives under the recorded options."""
    if labels is not None or not isinstance(data, Dataset):
        return labels is not None
    # A file of labels for a set that is cut already would not fit the source.
    return data.whole is not None if given else data.relabelled


def read_data(
    data: Data | Texts,
    labels: ArrayLike | PathLike | None,
    wanted: InputSpec,
    settings: Mapping[str, Any],
    *,
    training: bool = False,
    lenient: bool = False,
    deferred: Collection[str] = (),
) -> Dataset:
    """Reads data as `load_data` does, for the model that `wanted` describes.

    The `deferred` settings need not apply yet.
    """
    refuse_unknown(settings, DataOptions)
    options = DataOptions(**({**settings, "label_file": None} if lenient else settings))
    if isinstance(labels, str | os.PathLike):
        options, labels = dataclasses.replace(options, label_file=os.fspath(labels)), None
    is_file = isinstance(data, str | os.PathLike)
    if lenient and isinstance(data, str | os.PathLike) and is_snapshot(as_path(data)):
        options = options.only("rows", "padding", "renamed_columns")  # the others have been applied to it
    given = _read_given_labels(data, labels, options, wanted)
    relabelled, is_saved = _is_relabelled(data, labels, given), given and given.first_row is not None
    data = _open(data, options, wanted._replace(seeks_labels=False) if given or lenient else wanted, training)
    if isinstance(data, Texts) and is_saved:
        data = encoded(data._replace(y=None, classes=None), options, wanted)
    elif isinstance(data, Texts):
        data, given = _tokenise(data, given, options, wanted), None
    data = _change_with_whole(
        _resize_arrays(select_inputs(data, wanted), options), lambda rows: as_sequences(rows, options, wanted)
    )
    data = with_form(data, wanted)
    rows = _locate_rows(data, options.rows) if is_file else options.rows
    if labels is None and not lenient and (place := _find_annotations(data, options, wanted)):
        given, is_saved = read_annotations(place, data.narrowed(rows), options, wanted), True
    if given and is_saved:
        (data, given), rows = _cut_to_saved_labels(data, given, rows), None
    if data.guessed_column == options.label_column:
        data = dataclasses.replace(data, guessed_column=None)
    data = _resolve_unclear_labels(_attach_labels(data, given, options, wanted), wanted, training)
    if not lenient:
        _check_applied(data, dataclasses.replace(options, **dict.fromkeys(deferred)))
    if relabelled and data.y is None:
        data = data.noting(ignore_labels=True)
    if data.source is None:
        data = drop_source(data)
    data = data.narrowed(rows)
    data.check_finite()
    return dataclasses.replace(data, source_labels=None if relabelled or data.y is None else data.y.copy())


def drop_source(data: Dataset) -> Dataset:
    """Forgets the data's source and how it was read, since a run will save the rows as they now are."""
    cut = [] if data.raw_texts is None else ["truncate", "padding_side"]  # as a changed text needs
    return dataclasses.replace(
        data, source=None, options=data.options.only("rows", "padding", *cut, *ANSWERS)
    )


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
    **keywords: Unpack[DataKeywords],
) -> Dataset:
    """Reads data from files or from memory. Every job does this to its `data`.

    Texts become padded int32 rows, and sound padded int16 rows. For the tasks next_token, sequence and ctc
    the labels become int32 rows too, filled up with -1.

    Args:
        data: What `--data` takes; an array, a tensor, a frame, a list or a pair (x, y); a dictionary with a
            model's inputs by name, and perhaps `y` or `labels`; a PyTorch or Hugging Face data set; or a
            `DataLoader` or any other iterable of batches, which is read once and to its end.
        labels: An array or a file, unless the data holds them.
        training: Whether the default split is train, and not test.
        input_shape: The model's, with the channels last. Images are fitted to it, and it tells pixels from
            labels in a table.
        lenient: Passes over `label_file`, and the keywords that do not apply to this kind of data.
        task: What the labels mean, as for `--task`.
        vocabulary: The tokens of the texts, or a file as `--domain` takes it. By default `<pad>`, `<unk>`,
            `<eos>` for the tasks next_token and sequence, and then the texts' own, the most frequent first.
        output_vocabulary: The tokens of the labels. By default the texts', or the transcripts' characters.
        **keywords: The flags that say how data is read, such as `split`, `rows` and `label_column`.

    Returns:
        The data set.

    Example:
        >>> jaxcov.load_data("digits", rows="0:100").x.shape
        (100, 8, 8)
        >>> batches = ((np.ones((4, 2)), np.arange(4)) for _ in range(3))
        >>> jaxcov.load_data(batches).y.tolist()
        [0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3]
    """
    settings: dict[str, Any] = dict(keywords)
    known, file = (
        (vocabulary, None) if isinstance(vocabulary, Vocabulary | None) else (None, as_path(vocabulary))
    )
    wanted = InputSpec(input_shape, task_named(task), known, output_vocabulary, domain=file)
    return read_data(data, labels, wanted, settings, training=training, lenient=lenient)
