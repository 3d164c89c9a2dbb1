"""The rows to learn from and the rows to judge by, which never overlap."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxcov.core.buffers import take_rows
from jaxcov.core.errors import InputError
from jaxcov.core.terminal import format_count
from jaxcov.data.dataset import Dataset
from jaxcov.data.mapped import slices
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.profiling import Training, has_training, open_profile

_HELD_OUT = 5  # one row in this many, of data without splits


class Split(NamedTuple):
    """The rows to train on and the rows to hold out."""

    training: Dataset
    usable: Int[np.ndarray, " rows"]  # of `training`
    held_out: Dataset
    remarks: list[str]


def take_subset(data: Dataset, rows: Int[np.ndarray, " rows"]) -> Dataset:
    """Returns the data set of these rows, which must be distinct and in rising order."""
    if len(rows) == len(data):
        return data
    y, fixed = take_rows((data.y, data.fixed), rows)
    some = dataclasses.replace(data, x=data.x[rows], y=y, fixed=fixed)
    return dataclasses.replace(some, whole=data.whole or data)  # which tells the range of the values


def _hash_rows(data: Dataset) -> Iterator[bytes]:
    """Yields a hash of all inputs of each row, which ignores their type and any padding at either end."""
    is_padded = data.vocabulary or data.sample_rate
    for rows in slices(data.x.shape):
        arrays = jax.tree.leaves((data.take(rows), data.take_fixed(rows)))
        for x, *fixed in zip(*(each.reshape(len(each), -1) for each in arrays), strict=True):
            values = np.concatenate([np.trim_zeros(x) if is_padded else x, *fixed], dtype=np.float32)
            yield hashlib.sha1(values.tobytes()).digest()


def split_rows(inputs: Inputs, profile: Any, seed: int, settings: dict[str, Any]) -> Split:
    """Splits the data, unless there is separate training data. No copy of a held-out row is trained on."""
    data, remarks = inputs.data, []
    if profile is not None or has_training(data, settings):
        source = open_profile(profile, inputs, {}, settings, wanted=True)
        if not isinstance(source, Training):
            raise InputError("--profile must be the training data itself, since the model learns from it")
        training, held_out, rows = source.data, data, np.arange(len(source.data))
    else:
        if len(data) < _HELD_OUT:
            raise InputError(
                f"{format_count(len(data), 'row')} cannot be split; give the training data as --profile"
            )
        order, cut = np.random.default_rng(seed).permutation(len(data)), len(data) // _HELD_OUT
        training, held_out, rows = data, take_subset(data, np.sort(order[:cut])), np.sort(order[cut:])
        remarks.append(
            f"There is no separate training data, so {cut:,} of the {len(data):,} rows are held out at "
            "random. If the model was trained on those, its figures flatter it; --profile gives training data"
        )
    known = set(_hash_rows(held_out))
    usable = rows[np.array([digest not in known for digest in _hash_rows(training)])[rows]]
    if not len(usable):
        raise InputError(
            "every training row is also among the held-out rows; give other rows as --data, "
            "or leave out --profile to have some held out"
        )
    if repeated := len(rows) - len(usable):
        remarks.append(
            f"Left out of the training, as copies of held-out rows: {format_count(repeated, 'row')}"
        )
    return Split(training, usable, held_out, remarks)
