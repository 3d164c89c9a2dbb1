"""Rows of inputs, with their labels and a record of where they came from."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxcov.core.domain import Rows, cast_rounding
from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input, narrow, split_row
from jaxcov.data.lazy import LazyRows
from jaxcov.data.mapped import gather_bytes, pieces, release, slices
from jaxcov.data.settings import DataOptions
from jaxcov.data.tables.form import TableForm
from jaxcov.data.tokens.vocabulary import Vocabulary

FixedInputs = dict[str, Any]  # by name, rows of a model's further inputs, which no search changes

_LARGEST = np.finfo(np.float32).max


class Labels(NamedTuple):
    """Labels as they were given, with the order of their classes if that came with them."""

    y: np.ndarray
    classes: tuple[str, ...] | None = None
    first_row: int | None = None  # if they belong to only some rows of the data, as those that a run saves


@dataclass(frozen=True, eq=False)
class Dataset:
    """Holds rows of inputs with their labels, as `load_data` returns them.

    Attributes:
        x: A NumPy array, rows that are decoded on demand, or a SciPy sparse matrix. `take` reads any of them.
            For a model with several inputs it holds those that a search varies, and `fixed` the others.
        y: The labels, or None.
        classes: The names of the classes, by class number, or None.

    Example:
        >>> data = jaxcov.load_data(np.eye(3), ["cat", "dog", "cat"])
        >>> len(data), data.classes, data.y.tolist()
        (3, ('cat', 'dog'), [0, 1, 0])
        >>> data.take(slice(1, 2))
        array([[0., 1., 0.]])
    """

    x: Any = field(repr=False)
    y: Rows | None = field(default=None, repr=False)
    features: tuple[str, ...] | None = field(default=None, repr=False)
    first_row: int = 0  # of `x`, in the array that it was cut from
    source: str | None = None  # as `--data` takes it
    options: DataOptions = field(default_factory=DataOptions)
    whole: "Dataset | None" = field(default=None, repr=False)  # the set that `x` was read as or cut from
    classes: tuple[str, ...] | None = field(default=None, repr=False)  # names, by class number
    classes_sorted: bool = field(default=False, repr=False)  # numbered by sorting the names that occur
    lines: Int[np.ndarray, " rows"] | None = field(default=None, repr=False)  # in a table, of uncut rows
    vocabulary: Vocabulary | None = field(default=None, repr=False)  # if `x` holds its tokens' numbers
    output_vocabulary: Vocabulary | None = field(default=None, repr=False)  # likewise for `y`
    sample_rate: int | None = field(default=None, repr=False)  # if `x` holds sound
    names: tuple[str, ...] | None = field(default=None, repr=False)  # the files of uncut rows of sound
    channels: tuple[str, ...] | None = field(default=None, repr=False)  # of windows cut from a table
    forecast_channels: tuple[str, ...] | None = field(default=None, repr=False)  # those that `y` continues
    texts: Any = field(default=None, repr=False)  # the uncut `Texts`, to be tokenised anew for a model
    raw_texts: Any = field(default=None, repr=False)  # each row's text or pair, if a real tokenizer made `x`
    form: TableForm | None = field(default=None, repr=False)  # of a table whose strings `x` holds as codes
    remarks: tuple[str, ...] = field(default=(), repr=False)  # on what reading lost, for the user
    folder_numbers: tuple[str, ...] | None = field(default=None, repr=False)  # taken for classes, unconfirmed
    guessed_column: str | None = field(default=None, repr=False)  # taken for the labels, though not so named
    source_labels: Rows | None = field(default=None, repr=False)  # a copy of the `y` that the source gives
    fixed: FixedInputs = field(default_factory=dict, repr=False)
    layout: tuple[Input, ...] = field(default=(), repr=False)  # what `x` holds, if there are several inputs
    recorded: Any = field(default=None, repr=False)  # the `x` of which the source and row numbers are true

    def __post_init__(self) -> None:
        if self.recorded is not None and self.recorded is not self.x:
            # Rebuilt with other inputs, so it is not that file any more.
            vars(self).update(first_row=0, source=None, options=DataOptions(), whole=None, lines=None)
            vars(self).update(names=None, texts=None, channels=None, raw_texts=None, remarks=())
        vars(self).update(recorded=self.x)
        if self.x.dtype.kind not in "buif":
            raise InputError(f"the inputs must be numbers, got {self.x.dtype}")
        if self.x.ndim < 2 or not math.prod(self.x.shape):
            raise InputError(f"the inputs must be one or more rows of values, got shape {self.x.shape}")
        if self.y is not None and self.y.shape[:1] != (len(self),):
            raise InputError(f"there are {len(self):,} inputs but labels of shape {self.y.shape}")

    def __len__(self) -> int:
        return self.x.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape[1:]

    @property
    def sparse(self) -> bool:
        return not isinstance(self.x, np.ndarray | LazyRows)

    @property
    def relabelled(self) -> bool:
        """Whether the labels are others than reading the source with these options would give."""
        if self.y is None or self.source_labels is None:
            return self.y is not self.source_labels
        return not np.array_equal(self.y, self.source_labels, equal_nan=self.y.dtype.kind == "f")

    def take(self, rows: slice | Int[np.ndarray, " rows"]) -> Rows:
        """Returns dense rows, counted from this set's first."""
        release(self.x)
        return self.x[rows].toarray() if self.sparse else np.asarray(self.x[rows])

    def take_fixed(self, rows: slice | Int[np.ndarray, " rows"]) -> FixedInputs:
        """Returns those rows of the fixed inputs as kernels take them. Most models have none."""
        return {name: narrow(np.asarray(values[rows])) for name, values in self.fixed.items()}

    def split(self, x: Rows) -> dict[str, Rows]:
        """Returns, by name and in their own shapes and types, the inputs that rows like those of `x` hold."""
        if len(self.layout) == 1:
            return {self.layout[0].name: x.reshape(len(x), *self.layout[0].shape)}
        parts = split_row(x, self.layout)
        return {each.name: cast_rounding(parts[each.name], np.dtype(each.dtype)) for each in self.layout}

    def named_arrays(self, rows: Any = slice(None)) -> dict[str, Rows]:
        """Returns those rows of each of several inputs, as they were given."""
        return self.split(self.take(rows)) | {name: values[rows] for name, values in self.fixed.items()}

    def part(self, name: str) -> "Dataset":
        """Returns one of several inputs alone, without labels."""
        x = self.fixed[name] if name in self.fixed else self.split(self.x)[name]
        # A run saves only the rows that it used of a set in memory, and its replay must infer the same.
        whole = self.whole.part(name) if self.whole and self.source else None
        return Dataset(x[:, None] if x.ndim == 1 else x, first_row=self.first_row, whole=whole)

    def chunks(self) -> Iterator[tuple[int, Rows]]:
        """Yields each piece with the number of its first row in the source."""
        return ((self.first_row + rows.start, self.take(rows)) for rows in slices(self.x.shape))

    def row_names(self) -> Sequence[str] | None:
        """Returns the path of each row's file, counted from this set's first row."""
        if self.names:
            return self.names[self.first_row : self.first_row + len(self)]
        if not isinstance(self.x, LazyRows) or self.x.names is None:
            return None
        return [self.x.names[row] for row in self.x.rows]

    def describe_row(self, row: int) -> str:
        """Names a row for a message, by its number in the source and its file or line."""
        number = self.first_row + row
        if self.lines is not None:
            return f"row {number} (line {self.lines[number]})"
        return f"row {number} ({names[row]})" if (names := self.row_names()) else f"row {number}"

    def derived(self, x: Any, **changes: Any) -> "Dataset":
        """Returns a copy with other inputs, which reading the same source would give again."""
        return dataclasses.replace(self, x=x, recorded=x, **changes)

    def noting(self, **settings: Any) -> "Dataset":
        """Returns a copy that records these settings as the ones that it was read with."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **settings))

    def narrowed(self, rows: str | None) -> "Dataset":
        """Returns the rows START:STOP, which keep the numbers that they have in the source."""
        if rows is None:
            return self
        first, last = rows.split(":")
        start, stop = int(first), int(last or len(self))
        if not start < stop <= len(self):
            raise InputError(f"--rows={rows} must name at least one row, within 0:{len(self)}")
        first_row = self.first_row + start
        y, read = (None if labels is None else labels[start:stop] for labels in (self.y, self.source_labels))
        fixed = {name: values[start:stop] for name, values in self.fixed.items()}
        cut = self.derived(
            self.x[start:stop],
            fixed=fixed,
            raw_texts=None if self.raw_texts is None else self.raw_texts[start:stop],
            y=y,
            source_labels=read,
            first_row=first_row,
            whole=self.whole or self,
        )
        return cut.noting(rows=f"{first_row}:{first_row + stop - start}")

    def with_features(self, names: Sequence[str]) -> "Dataset":
        """Returns the data with these columns. Other sparse features are dropped, as no model sees them."""
        if not self.sparse:
            return self._reorder_columns(tuple(names))
        column = {name: index for index, name in enumerate(names)}
        moved = np.array([column.get(name, -1) for name in self.features or ()])
        if not (moved >= 0).any():
            raise InputError(
                f"none of the data's features is among the {len(names):,} expected, such as {names[0]!r}"
            )
        on = self.x.tocoo()
        known = moved[on.col] >= 0
        x = type(self.x)(
            (on.data[known], (on.row[known], moved[on.col[known]])), shape=(len(self), len(names))
        )
        return self.derived(x, features=tuple(names))

    def _reorder_columns(self, names: tuple[str, ...]) -> "Dataset":
        if self.shape != (len(names),):
            raise InputError(
                f"{len(names):,} features are named, but the inputs have shape {self.shape}"
                + _describe_unmatched(names, self.features or names)
            )
        if (order := find_column_order(names, self.features or names, self.options.renamed_columns)) is None:
            return dataclasses.replace(self, features=names)
        x = gather_bytes((piece[:, order] for piece in pieces(self.x)), self.x.dtype).reshape(self.x.shape)
        whole, form = (
            self.whole and self.whole._reorder_columns(names),
            self.form and self.form.reordered(order),
        )
        return self.derived(x, features=names, whole=whole, form=form)

    def check_finite(self) -> None:
        """Refuses a NaN, an infinity, or a value beyond the range of float32, in which models compute."""
        for name, values in self.named_arrays().items() if self.layout else ():
            source = f"the input {name!r} of {self.source or 'the data'}"
            Dataset(values.reshape(len(values), -1), first_row=self.first_row, source=source).check_finite()
        for first_row, x in self.chunks() if self.x.dtype.kind == "f" and not self.layout else ():
            if not (fits := (np.abs(x) <= _LARGEST).reshape(len(x), -1)).all():
                row, column = divmod(int(fits.argmin()), fits.shape[1])
                value = x[row].flat[column]
                fault = "a NaN (a missing value)" if np.isnan(value) else "an infinity"
                fault = f"{value:g}, which is beyond float32's range," if np.isfinite(value) else fault
                place = f"column {self.features[column]!r}" if self.features else f"position {column}"
                raise InputError(
                    f"{self.describe_row(first_row - self.first_row + row)} of {self.source or 'the data'} "
                    f"holds {fault} in {place}"
                )

    def sha256(self) -> str:
        """Hashes the inputs' type, shape, values and meaning, however they are stored."""
        digest = hashlib.sha256(f"{self.x.dtype} {self.x.shape}".encode())
        codes = self.form and self.form.codes
        for meaning in filter(None, (self.vocabulary, self.output_vocabulary, self.sample_rate, codes)):
            digest.update(json.dumps(meaning, default=dataclasses.astuple).encode())
        if self.sparse:
            digest.update(np.array(self.x.sorted_indices().nonzero(), np.int64).tobytes())
        for _, x in () if self.sparse else self.chunks():
            digest.update(x.tobytes())
        for name, values in sorted(self.fixed.items()):
            digest.update(f"{name} {values.dtype} {values.shape}".encode())
            for piece in pieces(values):
                digest.update(piece.tobytes())
        return digest.hexdigest()


def feature_key(name: str) -> str:
    """Returns a column's name without its letter case and its way of parting words."""
    return re.sub(r"[\s_]+", " ", name.casefold())


def _describe_unmatched(wanted: Sequence[str], names: Sequence[str]) -> str:
    """Returns a clause for a message, with the first name on either side that the other side lacks."""
    clause = ""
    for own, others, fault in ((wanted, names, "is missing"), (names, wanted, "is unknown")):
        known = set(map(feature_key, others))
        if odd := [name for name in own if feature_key(name) not in known]:
            clause += f"; the column {odd[0]!r} {fault}"
    return clause


def find_column_order(wanted: Sequence[str], names: Sequence[str], renamed: bool | None) -> list[int] | None:
    """Returns where each wanted feature stands among `names`, or None if the columns stay as they are.

    Columns with unknown names are taken by position only if the user says that they were `renamed`.
    """
    order: list[int] = []
    for key in (str, feature_key):
        place = {key(name): index for index, name in enumerate(names)}
        order = [place.get(key(name), -1) for name in wanted]
        if sorted(order) == list(range(len(names))):
            return None if order == sorted(order) else order
    if any(found not in (-1, index) for index, found in enumerate(order)):
        raise InputError(
            f"the features stand in another order than expected{_describe_unmatched(wanted, names)}"
        )
    if not renamed:
        raise InputError(
            f"the columns have other names than expected{_describe_unmatched(wanted, names)}. "
            "Correct the names or, if the columns are the same and in the same order, give --renamed_columns"
        )
    return None


def evenly_spaced(rows: int, most: int) -> Int[np.ndarray, " rows"]:
    return np.linspace(0, rows - 1, min(rows, most)).astype(int)
