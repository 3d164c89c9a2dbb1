"""Which columns of a table are inputs, which holds the labels, and which merely name the rows."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import feature_key
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.text import some
from jaxcov.data.settings import NO_COLUMN, DataOptions, listed
from jaxcov.data.tables.numerals import MISSING, Notation, is_number, is_wordy

MNIST_PIXELS = 784

LABEL = re.compile(r"labels?|class(es)?|targets?|(class|label)[-_ ]?(id|label)", re.IGNORECASE)
TEXT = re.compile(
    r"(\w+[-_])?(text|sentence|review|tweet|smiles)s?|content|message|noisy|source|src|input|sequence",
    re.IGNORECASE,
)
TARGET = re.compile(
    rf"{LABEL.pattern}|y|sentiment|polarity|category|clean|correct(ed)?|output|tgt", re.IGNORECASE
)
_PAIRED_OR_TAGGED = r"hypothesis|passage|(text|sentence|question)_?[2b]|text_?pair|(\w+_)?tags"
KNOWN_NAME = re.compile(f"{TEXT.pattern}|{TARGET.pattern}|{_PAIRED_OR_TAGGED}", re.IGNORECASE)
PROSE = re.compile("(note|remark|comment|description)s?", re.IGNORECASE)  # names of columns for people

_CONFIRMING_ROWS = 50
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # pandas' index, as saved and as saved again
_IDENTIFIER = re.compile(
    r"(?i:id|idx|index|#|no\.?|row|name|path|file|file_?(name|path)|.*[-_ .]id)|.*[a-z]I[dD]"
)


class Columns(NamedTuple):
    inputs: list[int]
    label: int | None
    features: tuple[str, ...] | None
    options: DataOptions  # with what was inferred
    guessed: str | None  # the column of labels, if neither its name nor the user says that it is one


def is_label_name(name: str, given: str | None) -> bool:
    """Returns whether a name is one that labels or row numbers have, beside columns that are numbered."""
    return name.lower() in ("y", "id", "index", (given or "y").lower()) or bool(LABEL.fullmatch(name))


def is_varied(cells: Sequence[str]) -> bool:
    return len(set(cells)) > len(cells) / 2


def mostly_words(cells: Sequence[str]) -> bool:
    return sum(map(is_wordy, cells)) > len(cells) / 2


def find_column(flag: str, spec: str, names: Sequence[str]) -> int:
    for spelt, among in ((spec, names), (spec.casefold(), [name.casefold() for name in names])):
        if spec and spelt in among:
            return among.index(spelt)
    if re.fullmatch(r"-?\d{1,9}", spec) and -len(names) <= int(spec) < len(names):
        return int(spec) % len(names)
    listing = f"its columns are {some(names)}" if any(names) else "it has no header"
    raise InputError(
        f"it has no column {spec!r} for --{flag}; {listing}, and numbers run from 0 to {len(names) - 1}"
    )


def one_column(flag: str, what: str, names: Sequence[str], *choices: list[int]) -> int | None:
    """Returns the column of the first choice that is not empty."""
    found = next(filter(None, choices), [])
    if len(found) > 1:
        listing = some([names[column] or str(column) for column in found])
        raise InputError(f"the {what} may be in any of the columns {listing}; choose with --{flag}")
    return found[0] if found else None


def _is_text(cells: Sequence[str]) -> bool:
    """Tells whether most cells are text, so that one typo does not turn numbers into names."""
    known = [cell for cell in cells if cell.lower() not in MISSING]
    return sum(map(is_number, known)) < len(known) / 2


def identifies(name: str, cells: Sequence[str]) -> bool:
    if not _IDENTIFIER.fullmatch(name) or len(set(cells)) < len(cells):
        return False
    return all(re.fullmatch(r"\d+([.,]0+)?", cell) for cell in cells) or _is_text(cells)


def _whole_numbers(cells: Sequence[str]) -> list[int] | None:
    """Returns the values of a column that holds only whole numbers, or truth values."""
    try:
        values = Notation().numbers(cells)
    except InputError:
        return None
    return list(map(int, values)) if (np.isfinite(values) & (values == values.round())).all() else None


def _may_be_classes(cells: Sequence[str], class_count: int | None) -> bool:
    """Returns whether a column holds names, or whole numbers that are few and small enough for classes."""
    if _is_text(cells):
        return True
    if (values := _whole_numbers(cells)) is None:
        return False
    if len(values) > 10 and values == [values[0] + row for row in range(len(values))]:
        return False  # it counts the rows
    if class_count:  # they may also count from 1, or be -1 and 1
        most = max(class_count, 2)
        return -1 <= min(values) <= max(values) <= most and len(set(values)) <= most
    return -1 <= min(values) < 10 and max(values) < 100


def _one_hot_columns(names: Sequence[str], cells: Sequence[Sequence[str]], free: list[int]) -> set[int]:
    """Returns the columns of groups such as colour_red and colour_blue, in which no row has two ones."""
    groups: dict[str, dict[int, list[int]]] = {}
    for column in free:
        values = _whole_numbers(cells[column]) if "_" in names[column] else None
        if values and set(values) <= {0, 1}:
            groups.setdefault(names[column].partition("_")[0], {})[column] = values
    return {
        column
        for group in groups.values()
        if len(group) > 1 and np.sum(list(group.values()), axis=0).max() == 1
        for column in group
    }


def find_named_label(names: Sequence[str], free: list[int], width: int | None) -> int | None:
    found = [column for column in free if LABEL.fullmatch(names[column])]
    if len(found) > 1:
        raise InputError(
            f"the labels may be in {' or '.join(repr(names[column]) for column in found)}; "
            "choose with --label_column, and leave out what is no input with --ignore_columns"
        )
    lower = {names[column].lower(): column for column in free}
    is_coordinate = "x" in lower and ("z" in lower or len(free) == width)
    return found[0] if found else None if is_coordinate else lower.get("y")


def _pixel_label(cells: Sequence[Sequence[str]], free: list[int]) -> list[int]:
    """Returns the ends of rows of pixels that may be labels. A corner pixel is nearly always 0."""
    ends = [column for column in (free[0], free[-1]) if _may_be_classes(cells[column], None)]
    return [end for end in ends if (_whole_numbers(cells[end]) or []).count(0) < 0.9 * len(cells[end])]


def _unnamed_label(
    names: Sequence[str],
    cells: Sequence[Sequence[str]],
    free: list[int],
    width: int | None,
    wanted: InputSpec,
) -> int | None:
    """Returns the one column that can hold labels, if a column is text or is too many for the model."""
    texts = [column for column in free if _is_text(cells[column])]
    is_mnist = len(free) == MNIST_PIXELS + 1
    if len(texts) > 1 or len(free) == width or not (texts or is_mnist or len(free) - 1 == width):
        return None
    classes = {name.casefold() for name in wanted.classes or ()}
    if texts and {cell.casefold() for cell in cells[texts[0]]} <= classes:
        return texts[0]
    one_hot = _one_hot_columns(names, cells, free)
    others = [column for column in free if column not in one_hot] or free
    if is_mnist or len(wanted.shape or ()) > 2:
        likely = texts or _pixel_label(cells, free)
    else:
        if all(re.fullmatch(r"\D*\d+|", names[column]) or column in texts for column in others[1:-1]):
            others = sorted({others[0], others[-1], *texts})  # labels do not stand amid numbered columns
        likely = [column for column in others if _may_be_classes(cells[column], wanted.class_count)]
        # Flags look like labels too. Labels usually come last, which the model's accuracy must confirm.
        if texts in ([], others[-1:]) and others[-1] in likely and len(cells[others[-1]]) >= _CONFIRMING_ROWS:
            likely = [others[-1]]
    # Any column may be a regression's target. That of a lone output is confirmed by `check_guessed_labels`.
    if (
        len(likely) == 1
        and wanted.class_count != 0
        and (wanted.class_count != 1 or likely[0] in (others[-1], *texts))
    ):
        return likely[0]
    cause = f"it has {len(free):,} columns for {len(free) - 1:,} inputs"
    if texts:
        cause = f"its column {names[texts[0]] or texts[0]!r} is text, which may or may not be the labels"
    raise InputError(
        f"{cause}; say which holds the labels with --label_column (a name, or 0 for the first and -1 for "
        "the last), or leave one out with --ignore_columns"
    )


def _beside_features(names: Sequence[str], free: list[int], wanted: InputSpec) -> list[int] | None:
    """Returns the columns that are no features of the model, if the table has all of those by name."""
    known = set(map(feature_key, wanted.features or ()))
    if not known or not known <= {feature_key(names[column]) for column in free}:
        return None
    return [column for column in free if feature_key(names[column]) not in known]


def choose_columns(
    header: Sequence[str] | None, cells: Sequence[Sequence[str]], options: DataOptions, wanted: InputSpec
) -> Columns:
    """Tells inputs from labels and the rest. `cells` holds the first rows, by column."""
    names, shape = header or [""] * len(cells), options.row_shape or wanted.shape
    width = math.prod(size or 0 for size in shape or [0]) or None
    ignored = {find_column("ignore_columns", spec, names) for spec in listed(options.ignore_columns)}
    given = options.label_column
    label = None if given is None or given.lower() == NO_COLUMN else find_column("label_column", given, names)
    for column, name in enumerate(names):
        is_index = header and _UNNAMED.fullmatch(name) and (name or not any(names[:column]))
        is_prose = PROSE.fullmatch(name) and not any(map(is_number, cells[column]))
        if is_index or is_prose or not (name or any(cells[column])):
            ignored.add(column)
    free = [column for column in range(len(names)) if column not in ignored and column != label]
    spare = _beside_features(names, free, wanted)
    if given is None:
        label = find_named_label(names, free if spare is None else spare, width)
        free = [column for column in free if column != label]
    identifiers = [column for column in free if identifies(names[column], cells[column])]
    if spare is not None:
        identifiers = [column for column in identifiers if column in spare]
    elif len(free) == width and not any(_is_text(cells[column]) for column in identifiers):
        identifiers = [column for column in identifiers if label is None and names[column].lower() == "id"]
    free, guessed = [column for column in free if column not in identifiers], None
    if given is None and label is None:
        if spare is not None and len(left := [column for column in free if column in spare]) < 2:
            label = next(iter(left), None)
        elif (label := _unnamed_label(names, cells, free, width, wanted)) is not None:
            guessed = names[label] or str(label)
    inputs = [column for column in free if column != label]
    if not inputs:
        raise InputError("it has no column of inputs")
    features = tuple(names[column] or f"column {column}" for column in inputs)
    inferred: dict[str, Any] = {
        "label_column": given or (NO_COLUMN if label is None else names[label] or label),
        "ignore_columns": options.ignore_columns or [names[column] for column in identifiers] or None,
    }
    named = header is not None and not all(map(str.isdecimal, features))
    return Columns(inputs, label, features if named else None, DataOptions(**inferred), guessed)
