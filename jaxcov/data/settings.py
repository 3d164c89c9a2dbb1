"""How to read a data set. Readers record what they infer here too, so that a run can be repeated."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any

from jaxcov.core.options import FINITE, PATH, SWITCH, TEXT, Kind, Options, one_of, option, pair, whole
from jaxcov.data.tokens.vocabulary import CHARACTERS, WORDS

NO_COLUMN = NO_PADDING = "none"
LEFT, RIGHT, START, END = "left", "right", "start", "end"
BY_NUMBER, BY_TEXT = "number", "text"
DOWN = "down"
LIST_FILES = (".txt", ".json")

# Each answers a question that only some data raises, so it is no error to give it for other data.
ANSWERS = (
    "class_order",
    "comments",
    "footer",
    "renamed_columns",
    "bit_depth",
    "file_types",
    "allow_truncated",
)

SIZING = ("resize", "short_side", "keep_aspect")
GEOMETRY = (*SIZING, "size_multiple", "resample", "crop_rounding", "channels")

Hint = tuple[int | None, ...] | None  # a model's input shape: channels last, no batch, None where open

_SIDE = whole(1, 2**14)
_COLUMN = Kind("a name or a number", lambda value: str(value).strip(), "str | int")


def usual_split(training: bool) -> str:
    return "train" if training else "test"


def listed(names: str | None) -> list[str]:
    """Returns the names in a setting such as --ignore_columns."""
    return [name.strip() for name in next(csv.reader([names or ""], skipinitialspace=True))]


def _parse_rows(value: Any) -> str:
    if isinstance(value, slice | range) and value.step in (None, 1):
        value = f"{value.start or 0}:{'' if value.stop is None else value.stop}"
    start, stop = (part.strip() for part in value.split(":")) if isinstance(value, str) else map(str, value)
    if not all(part.isdecimal() for part in (start, stop) if part):
        raise ValueError
    return f"{start or 0}:{stop}"


def _parse_names(value: Any) -> str:
    """Returns names as one line of CSV, so that a name with a comma survives a flag file."""
    if re.search("[\r\n]", value if isinstance(value, str) else ""):
        raise ValueError
    names = listed(str(value)) if isinstance(value, str | int) else [str(name) for name in value]
    if not names or not all(names):
        raise ValueError
    csv.writer(line := io.StringIO(), lineterminator="").writerow(names)
    return line.getvalue()


def _parse_classes(value: Any) -> str:
    return PATH.parse(value) if str(value).lower().endswith(LIST_FILES) else _parse_names(value)


def _parse_suffixes(value: Any) -> str:
    return ",".join(name.lower().lstrip("*.") for name in listed(_parse_names(value)))


def _parse_shape(value: Any) -> tuple[int, ...]:
    parts = re.split("[,x×]", str(value)) if isinstance(value, str | int) else list(value)
    if not 1 <= len(parts) <= 3:
        raise ValueError
    return tuple(map(whole(1).parse, parts))


def _parse_padding(value: Any) -> float | str:
    if str(value).lower() == NO_PADDING:
        return NO_PADDING
    return int(number) if (number := FINITE.parse(value)).is_integer() else number


@dataclass(frozen=True)
class DataOptions(Options):
    split: str | None = option(
        TEXT,
        None,
        "The part of an .npz, a folder, a workbook or a named set. By default test, or train for training.",
    )
    rows: str | None = option(
        Kind("START:STOP, such as 0:2000", _parse_rows, "str | slice | range | Sequence[int]"),
        None,
        "Rows to use, as START:STOP.",
    )
    x_key: str | None = option(TEXT, None, "The array of inputs in an .npz, if it is not x.")
    y_key: str | None = option(TEXT, None, "The array of labels in an .npz, if it is not y.")
    resize: tuple[int, int] | None = option(
        pair(_SIDE, repeat=True), None, "Scales images to HEIGHT,WIDTH. Image files default to the model's."
    )
    short_side: int | None = option(
        _SIDE, None, "Scales an image's shorter side to this and crops the centre, instead of stretching."
    )
    keep_aspect: tuple[int, int] | None = option(
        pair(_SIDE),
        None,
        "Scales images until their sides reach SHORT or LONG, in the set's median proportions.",
    )
    size_multiple: int | None = option(
        _SIDE, None, "Rounds the sides that --keep_aspect gives down to a multiple of this."
    )
    resample: str | None = option(
        one_of("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"),
        None,
        "The filter that scales images. By default that of the model's processor, or bilinear.",
    )
    crop_rounding: str | None = option(
        one_of("even", DOWN),
        None,
        f"Rounds a crop's offset to even as torchvision does, or {DOWN} as transformers does.",
    )
    channels: int | None = option(one_of(1, 3), None, "Converts images to grey (1) or RGB (3).")
    bit_depth: int | None = option(
        whole(1, 16), None, "The bits that images of more than 8 use, such as 12 if 4095 is white."
    )
    file_types: str | None = option(
        Kind("suffixes, such as png,jpg", _parse_suffixes, "str | Sequence[str]"),
        None,
        "Reads only the images or sounds of a folder that have these suffixes, such as png,jpg.",
    )
    label_column: str | None = option(
        _COLUMN,
        None,
        f"A table's column of labels: a name, a number (0 is the first, -1 the last), or {NO_COLUMN}.",
    )
    ignore_columns: str | None = option(
        Kind("names or numbers, as A,B", _parse_names), None, "A table's columns to leave out, as A,B."
    )
    header: bool | None = option(SWITCH, None, "Whether a table has a line of column names.")
    footer: int | None = option(whole(0), None, "The lines at the end of a table that are no rows of data.")
    comments: bool | None = option(SWITCH, None, "Whether a table's rows that begin with '# ' are left out.")
    renamed_columns: bool | None = option(
        SWITCH, None, "Takes a table's columns by position if their names are not those that the model knows."
    )
    decimal: str | None = option(one_of(".", ","), None, "A table's decimal mark, to settle 1,234 or 1.234.")
    row_shape: tuple[int, ...] | None = option(
        Kind("one to three sizes, such as 28,28", _parse_shape, "int | Sequence[int]"),
        None,
        "The shape of each row of a table, such as 28,28 for pixels.",
    )
    label_file: str | None = option(
        PATH,
        None,
        "Labels kept apart: an .npy or IDX file, one on each line, a folder of masks or boxes, or COCO JSON.",
    )
    class_names: str | None = option(
        Kind("names, as A,B, or a .txt or .json file", _parse_classes),
        None,
        "The model's classes in order, as A,B or a .txt or .json file. By default those that it was saved "
        "with, or else the data's, sorted.",
    )
    class_order: str | None = option(
        one_of(BY_NUMBER, BY_TEXT),
        None,
        f"For numbered class folders: {BY_NUMBER} if the name is the class, or {BY_TEXT} if the names are "
        "sorted as text (0, 1, 10, 2, ...), as Keras and torchvision do.",
    )
    ignore_labels: bool | None = option(SWITCH, None, "Reads the inputs alone.")
    text_column: str | None = option(
        _COLUMN, None, "A table's column of texts: a name or a number, or two as A,B for sentence pairs."
    )
    tokens: str | None = option(
        one_of(WORDS, CHARACTERS), None, f"Whether a token is one of a text's {WORDS} or {CHARACTERS}."
    )
    vocabulary_size: int | None = option(
        whole(3, 2**24), None, "The most tokens that a vocabulary built from the data holds."
    )
    label_vocabulary: str | None = option(
        PATH, None, "The tokens that a model writes, if not those of --domain."
    )
    length: int | None = option(
        whole(1, 2**28), None, "Pads sequences to this length. By default the model's, or the longest row's."
    )
    truncate: str | None = option(
        one_of(START, END), None, f"Cuts the {START} or the {END} off a sequence that is too long."
    )
    window: int | None = option(
        whole(1, 2**20),
        None,
        "Tokens or readings in each input of a language model or a forecast. By default the model's, or 10.",
    )
    time_column: str | None = option(
        _COLUMN, None, f"The column of times in a table of readings to forecast, or {NO_COLUMN}."
    )
    horizon: int | None = option(whole(1, 2**20), None, "The steps of a forecast. By default the model's.")
    stride: int | None = option(
        whole(1, 2**30), None, "The readings from one window's start to the next. By default the horizon."
    )
    padding: float | str | None = option(
        Kind(f"a number or {NO_PADDING}", _parse_padding, "float | str"),
        None,
        f"The token or value that fills up a short sequence, or {NO_PADDING}. By default the model's.",
    )
    padding_side: str | None = option(
        one_of(LEFT, RIGHT), None, f"Where the padding goes: {LEFT} or, by default, {RIGHT}."
    )
    sample_rate: int | None = option(
        whole(1, 2**20), None, "Resamples sound to this rate, or states an array's. By default the model's."
    )
    allow_truncated: bool | None = option(
        SWITCH, None, "Reads what is left of a sound file that is cut short."
    )

    def only(self, *names: str) -> "DataOptions":
        return DataOptions(**{name: getattr(self, name) for name in names})
