"""Data for a model with several inputs: arrays by name, of which some are varied and the others fixed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input, check_names, quote_names
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.mapped import gather_bytes, slices


def _check_arrays(arrays: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if array.dtype.kind not in "buif" or not array.ndim or not array.size:
            raise InputError(f"the input {name!r} must be rows of numbers, got {array.dtype} {array.shape}")
    if len({len(array) for array in arrays.values()}) > 1:
        sizes = ", ".join(f"{name!r} has {len(array):,}" for name, array in arrays.items())
        raise InputError(f"every input needs the same number of rows, but {sizes}")


def _join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns flat rows that hold the arrays' rows one after the other, in a type that loses nothing."""
    dtype = np.result_type(np.float32, *arrays)
    shape = len(arrays[0]), sum(array[0].size for array in arrays)
    pieces = (
        np.hstack([array[rows].reshape(-1, array[0].size) for array in arrays], dtype=dtype)
        for rows in slices(shape)
    )
    return gather_bytes(pieces, dtype).reshape(shape)


def arrange_inputs(arrays: Mapping[str, np.ndarray], varied: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the fields `x`, `layout` and `fixed` of a `Dataset`. By default the first array is varied."""
    _check_arrays(arrays)
    own = {name: arrays[name] for name in varied or list(arrays)[:1]}
    first = next(iter(own.values()))
    x = _join(list(own.values())) if len(own) > 1 else first[:, None] if first.ndim == 1 else first
    if len(arrays) == 1:
        return {"x": x, "layout": (), "fixed": {}}
    # A search is not held to the values of float16 within a wider row.
    widened = {"float16": "float32"} if len(own) > 1 else {}
    layout = tuple(
        Input(name, a.shape[1:], widened.get(a.dtype.name, a.dtype.name)) for name, a in own.items()
    )
    return {"x": x, "layout": layout, "fixed": {name: a for name, a in arrays.items() if name not in own}}


def select_inputs(data: Dataset, wanted: InputSpec) -> Dataset:
    """Returns the data with just the model's inputs, and with the varied ones as `x`."""
    what = data.source or "the data"
    if not data.layout:
        if len(wanted.inputs) > 1:
            raise InputError(
                f"the model takes the inputs {quote_names(wanted.inputs)}, but {what} is one array; "
                "give an .npz file, or in Python a dictionary, with an array under each name"
            )
        return data
    held = [each.name for each in data.layout]
    is_ready = {*held, *data.fixed} == set(wanted.inputs) and held == list(wanted.varied or held)
    if is_ready or not wanted.has_model:
        return data
    arrays = data.named_arrays()
    if not wanted.inputs:
        raise InputError(f"the model takes one input, but {what} holds {quote_names(arrays)}")
    check_names(wanted.inputs, arrays, what)
    fields = arrange_inputs({name: arrays[name] for name in wanted.inputs}, wanted.varied)
    whole = data.whole and select_inputs(data.whole, wanted)
    return dataclasses.replace(data, **fields, recorded=fields["x"], whole=whole, vocabulary=None)
