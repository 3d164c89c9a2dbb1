"""Cuts a table of readings, with a row for each moment, into windows and the steps that follow them."""

import contextlib
import dataclasses
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.core.task_names import FORECAST
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.text import some
from jaxcov.data.settings import NO_COLUMN, listed
from jaxcov.data.tables.columns import find_column, one_column
from jaxcov.data.tables.numeric import read_numbers
from jaxcov.data.tables.table import DataTable

_DATE = re.compile(r"\d{4}-\d\d(-\d\d.*)?|\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}([ T].*)?")
_TIME_NAME = re.compile(r"(?i)(date|time|date[-_ ]?time|time[-_ ]?(stamp|step|idx))s?|ds|ts|step")
_GAP = 1.5  # times the longest usual step, which is a weekend's among working days


def _find_dates(table: DataTable) -> list[int]:
    columns = zip(*table.head.rows, strict=True)
    return [
        place
        for place, cells in enumerate(columns)
        if np.mean([*map(bool, map(_DATE.fullmatch, cells))]) > 0.5
    ]


def holds_readings(table: DataTable, wanted: InputSpec) -> bool:
    """Tells whether a table is to be cut into windows, and asks if it looks so but the task is not known."""
    options, steps = table.options, [size for size in wanted.shape or () if size != 1]
    if wanted.meaning.reads_series:
        return not options.row_shape
    is_narrow = len(steps) == 2 and table.layout.width < math.prod(size or 0 for size in steps)
    if options.time_column or (not wanted.task and is_narrow and _find_dates(table)):
        raise InputError(f"it has a row for each moment; --task={FORECAST} cuts such readings into windows")
    return False


def _find_time_column(table: DataTable) -> int | None:
    names, given = table.head.names, table.options.time_column
    if given:
        return None if given.lower() == NO_COLUMN else find_column("time_column", given, names)
    ignored = {find_column("ignore_columns", spec, names) for spec in listed(table.options.ignore_columns)}
    named = [place for place, name in enumerate(names) if _TIME_NAME.fullmatch(name)]
    choices = ([place for place in own if place not in ignored] for own in (_find_dates(table), named))
    if (found := one_column("time_column", "time", names, *choices)) is None:
        raise InputError(
            f"no column is known to hold the time; name it with --time_column, or give --time_column="
            f"{NO_COLUMN} if the rows are evenly spaced and in order"
        )
    return found


def _flag_breaks(times: Float[np.ndarray, " moments"]) -> Bool[np.ndarray, " steps"]:
    """Flags the steps at which time stands still, runs back or leaps."""
    steps = np.diff(times)
    usual = np.quantile(steps[steps > 0], 0.9, method="lower") if (steps > 0).any() else 0
    return (steps <= 0) | (steps > _GAP * usual)


def _parse_times(cells: Sequence[Any]) -> Float[np.ndarray, " moments"]:
    """Returns times as numbers. Of the ways to read a date, that with the most even steps is taken."""
    import pandas as pd

    texts, readings = pd.Series(cells).astype(str), []
    with contextlib.suppress(ValueError):
        readings.append(pd.to_numeric(texts).to_numpy(float))
    for way in ({"format": "ISO8601"}, {"dayfirst": False}, {"dayfirst": True}):
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            moments = pd.to_datetime(texts, utc=True, **way)
            readings.append((moments - moments.min()).dt.total_seconds().to_numpy(float))
    if not (readings := [times for times in readings if np.isfinite(times).all()]):
        raise InputError(
            f"its times, such as {texts[0]!r}, are not all dates or all numbers; correct them, or "
            f"leave their column out with --ignore_columns and give --time_column={NO_COLUMN}"
        )
    # Dates that are written as whole numbers leap at the end of each month.
    return min(readings, key=lambda times: np.count_nonzero(_flag_breaks(np.unique(times))))


def _order_in_time(times: Float[np.ndarray, " moments"]) -> Int[np.ndarray, " moments"]:
    """Returns the rows in order. Several series that stand one after the other stay so."""
    if len(np.unique(times)) == len(times):
        return np.argsort(times)
    for order in (np.arange(len(times)), np.arange(len(times))[::-1]):
        if np.mean(np.diff(times[order]) > 0) > 0.9:
            return order
    raise InputError("many rows have the same time; give each series columns of its own, or a file")


def _fit_window(channels: Sequence[str], asked: int | None, wanted: InputSpec) -> tuple[int, bool]:
    """Returns the steps of a window, and whether the model takes the channels before the steps."""
    shape, count = wanted.shape or (None, len(channels)), len(channels)
    shape = (*shape, 1) if len(shape) == 1 else shape
    fits = [
        axis
        for axis in (1, 0)
        if len(shape) == 2 and shape[axis] == count and asked in (None, shape[1 - axis] or asked)
    ]
    if not fits:
        raise InputError(
            f"it has {count} channels ({some(channels)}), but the model takes inputs of shape {wanted.shape}"
            + (f" and --window is {asked}" if asked else "")
            + "; leave out what is no input with --ignore_columns"
        )
    if not (steps := shape[1 - fits[0]] or asked):
        raise InputError("the model does not state how many steps it reads; give --window")
    return steps, fits[0] == 0


def _fit_horizon(channels: Sequence[str], table: DataTable, wanted: InputSpec) -> tuple[list[int], int, bool]:
    """Returns the channels that are forecast, the horizon, and whether the channels come first."""
    asked, given = table.options.horizon, table.options.label_column
    sizes = [size for size in wanted.output_shape or () if size != 1]
    chosen = [find_column("label_column", name, channels) for name in listed(given)] or [
        *range(len(channels))
    ]
    if wanted.output_shape is None:
        if not asked:
            raise InputError("the model does not state how many steps it forecasts; give --horizon")
        return chosen, asked, False
    count = len(chosen)
    horizon, rest = divmod(math.prod(sizes), count)
    # A flat output may hold many steps of one channel as well as few steps of all.
    is_clear = count in sizes if len(sizes) == 2 else count == 1 or given or asked
    if rest or not is_clear or asked not in (None, horizon):
        raise InputError(
            f"the model's forecast has shape {wanted.output_shape}; say which of the columns "
            f"{some(channels)} it continues with --label_column=A,B, so that those and --horizon fill it"
        )
    return chosen, horizon, len(sizes) == 2 and sizes[1] != count


def read_readings(table: DataTable, wanted: InputSpec) -> Dataset:
    """Returns windows of the table's readings, each with the horizon after it as its label.

    No window spans a gap in time or holds a missing reading.
    """
    options, time = table.options, _find_time_column(table)
    time_name = NO_COLUMN if time is None else table.head.names[time] or str(time)
    # The times are read as the labels of a plain table would be.
    plain = dataclasses.replace(options, label_column=time_name)
    rows = read_numbers(dataclasses.replace(table, options=plain), InputSpec())
    channels = rows.features or tuple(map(str, range(rows.shape[0])))
    steps, channels_first = _fit_window(channels, options.window, wanted)
    unlabelled = options.ignore_labels or (not wanted.seeks_labels and not options.label_column)
    chosen, horizon, turned = ([], 0, False) if unlabelled else _fit_horizon(channels, table, wanted)
    times = np.arange(len(rows), dtype=float) if rows.y is None else _parse_times(rows.y.tolist())
    order, span = _order_in_time(times), steps + horizon
    values, stride = np.asarray(rows.x)[order], options.stride or horizon or options.horizon or steps
    starts = np.arange(0, len(values) - span + 1, stride)
    breaks = np.r_[0, _flag_breaks(times[order]).cumsum()]
    missing = np.r_[0, np.isnan(values).any(axis=1).cumsum()]
    whole = (breaks[starts] == breaks[starts + span - 1]) & (missing[starts] == missing[starts + span])
    if not whole.any():
        raise InputError(
            f"none of its {len(values):,} rows begins {span:,} in a row without a gap in time or a missing "
            "reading, as a window and its horizon need"
        )
    places = starts[whole, None] + np.arange(span)[None]
    x, y = values[places[:, :steps]], values[:, chosen][places[:, steps:]]
    x = x[..., 0] if len(wanted.shape or ()) == 1 else x.swapaxes(1, 2) if channels_first else x
    left_out = f"{np.count_nonzero(~whole):,} windows with a gap or a missing reading are left out"
    used = options.only("label_column", "horizon", "stride").given()
    return Dataset(
        np.ascontiguousarray(x),
        None if unlabelled else np.ascontiguousarray(y.swapaxes(1, 2) if turned else y),
        options=dataclasses.replace(
            rows.options.only("ignore_columns", "header", "decimal"),
            time_column=time_name,
            window=steps,
            **used,
        ),
        lines=None if rows.lines is None else rows.lines[order][places[:, 0]],
        remarks=() if whole.all() else (left_out,),
        channels=channels,
        forecast_channels=tuple(channels[place] for place in chosen),
    )
