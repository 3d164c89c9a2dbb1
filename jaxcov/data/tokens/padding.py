"""Sequences of many lengths as one array, and what fills them up."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.data.mapped import MAX_BYTES
from jaxcov.data.settings import LEFT, NO_PADDING, START, DataOptions
from jaxcov.data.tokens.vocabulary import Vocabulary

NO_FILL = "no token is known to stand for padding; give its number as --padding"


def stated_padding(options: DataOptions, masked: float | None, vocabulary: Vocabulary | None) -> float | None:
    """Returns the padding that --padding, the model's mask or the vocabulary states."""
    if options.padding is not None:
        given = None if options.padding == NO_PADDING else float(options.padding)
        if masked not in (None, given):
            raise InputError(f"--padding={options.padding} does not suit the model, which masks {masked:g}")
        return given
    return masked if masked is not None or vocabulary is None else vocabulary.padding


def after_the_end(filled: Bool[np.ndarray, "rows length"]) -> Bool[np.ndarray, "rows length"]:
    """Flags the run of filled places that ends each row."""
    return np.logical_and.accumulate(filled[:, ::-1], axis=1)[:, ::-1]


def token_padding(data: Dataset, masked: float | None) -> float | None:
    """Returns the token that pads, if any does.

    If nothing states it, 0 pads if it stands only at the ends of rows, and somewhere twice in a row.
    """
    stated = stated_padding(data.options, masked, data.vocabulary)
    if stated is not None or data.options.padding is not None or data.vocabulary:
        return stated
    occurs = False
    for _, x in (data.whole or data).chunks():
        zero = x.reshape(len(x), -1) == 0
        if (zero != (after_the_end(zero) | np.logical_and.accumulate(zero, axis=1))).any():
            return None
        occurs |= bool((zero[:, 1:] & zero[:, :-1]).any())
    return 0.0 if occurs else None


def choose_length(
    sizes: Sequence[int],
    length: int | None,
    options: DataOptions,
    unit: str,
    name: Callable[[int], str],
    cost: int,
) -> int:
    """Chooses the array's length for rows of these sizes, whose steps each `cost` so many bytes."""
    longest = int(np.argmax(sizes))
    if length and sizes[longest] > length and not options.truncate:
        others = sum(size > length for size in sizes) - 1
        raise InputError(
            f"{name(longest)} has {sizes[longest]:,} {unit}, but an input holds {length:,}"
            + (f", and {others:,} more are too long" if others else "")
            + "; --truncate=end or --truncate=start says what to cut off"
        )
    length = length or max(sizes[longest], 1)
    if len(sizes) * length * cost > MAX_BYTES:
        raise InputError(
            f"{len(sizes):,} rows of {length:,} {unit} need more than {MAX_BYTES >> 30} GiB; the longest is "
            f"{name(longest)}. Cut them with --length and --truncate"
        )
    return length


def place(row: Any, into: np.ndarray, options: DataOptions) -> None:
    row = row[-len(into) :] if options.truncate == START else row[: len(into)]
    start = len(into) - len(row) if options.padding_side == LEFT else 0
    into[start : start + len(row)] = row


def padded(
    rows: Sequence[Any],
    fill: float | None,
    dtype: Any,
    length: int | None = None,
    options: DataOptions | None = None,
    unit: str = "steps",
    name: Callable[[int], str] = "row {}".format,
) -> Rows:
    options, sizes, step = options or DataOptions(), list(map(len, rows)), np.shape(rows[0])[1:]
    length = choose_length(sizes, length, options, unit, name, np.empty(step, dtype).nbytes)
    if fill is None and min(sizes) < length:
        raise InputError(
            f"{name(int(np.argmin(sizes)))} has {min(sizes):,} {unit} of {length:,}, but {NO_FILL}"
        )
    x = np.full((len(rows), length, *step), fill or 0, dtype)
    if x.flat[0] != np.float32(fill or 0) and x.flat[0] != (fill or 0):
        raise InputError(f"values of type {x.dtype} cannot be padded with {fill:g}")
    for row, into in zip(rows, x, strict=True):
        place(row, into, options)
    return x


def strip_padding(row: np.ndarray, fill: float | None) -> np.ndarray:
    """Returns a row without the padding at either end."""
    real = np.flatnonzero((row != fill).reshape(len(row), -1).any(axis=1))
    return row[real[0] : real[-1] + 1] if len(real) else row[:0]
