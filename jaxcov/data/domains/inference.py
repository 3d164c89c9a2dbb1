"""Works out a data set's domain from the data, a model's input shape and what the user says."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from jaxcov.core.domain import AUDIO, IMAGE, SERIES, TABLE, PerValue
from jaxcov.core.domain import TEXT as TOKENS
from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.data.dataset import Dataset, Rows, evenly_spaced
from jaxcov.data.domains import kinds, version1
from jaxcov.data.domains.base import ONE, ZERO, DomainOptions, Inferred, outer_bounds, uniform_domain
from jaxcov.data.domains.columns import ENOUGH_ROWS, ColumnStatistics, column_statistics
from jaxcov.data.domains.features import rules_file, series_domain, table_domain
from jaxcov.data.domains.images import GREY_LEVELS, ImageStatistics, image_domain, image_statistics
from jaxcov.data.domains.typed import typed_statistics
from jaxcov.data.lazy import LazyRows
from jaxcov.data.readers.arrays import open_npz
from jaxcov.data.tokens.padding import stated_padding, token_padding
from jaxcov.data.tokens.subwords import SubwordVocabulary
from jaxcov.data.tokens.vocabularies import extend_vocabulary, usable

__all__ = ["DomainOptions", "Inferred", "infer_domain", "statistics_arrays", "statistics_file"]

Statistics = ImageStatistics | ColumnStatistics
ImageLayout = tuple[
    tuple[int, ...], bool
]  # (height, width, channels), and whether the data has its channels first

_SAMPLED_VALUES, _MOST_ROWS = 2**18, 10_000


def _sample(data: Dataset, least_rows: int) -> Rows:
    """Returns finite rows from all over the source, since a few seeds show little of a domain."""
    source = data.whole or data
    count = min(max(_SAMPLED_VALUES // math.prod(data.shape), least_rows), _MOST_ROWS)
    x = source.take(evenly_spaced(len(source), count))
    finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
    return x[finite] if finite.any() else data.take(slice(count))


def statistics_file(source: Path) -> Path:
    """Returns where a run that saves some rows of its data keeps the statistics of all."""
    return source.with_suffix(".statistics.npz")


def statistics_arrays(inferred: Inferred) -> dict[str, Any]:
    """Returns the contents of such a file."""
    return {
        "kind": np.array(inferred.domain.kind),
        "shape": np.array(inferred.domain.shape),
        **inferred.statistics._asdict(),
    }


def _read_stored_statistics(data: Dataset) -> tuple[str, tuple[int, ...], Statistics] | None:
    if not data.source or not (path := statistics_file(Path(data.source))).is_file():
        return None
    with reading(path, "the statistics of a run's data"), open_npz(path) as archive:
        kind = str(archive["kind"])
        form: Any = ImageStatistics if kind == IMAGE else ColumnStatistics
        return kind, tuple(archive["shape"].tolist()), form(*(archive[name] for name in form._fields))


def _image_layout(shape: tuple[int, ...], wanted: tuple[int, ...], first: bool) -> ImageLayout | None:
    """Returns (height, width, channels) and whether the data has its channels first; None for a table."""
    if len(shape) == 1:
        is_flattened_grey = len(wanted) == 3 and wanted[2] == 1 and math.prod(wanted) == shape[0]
        return (wanted, False) if is_flattened_grey else None
    if len(shape) > 3:
        if wanted not in (shape, (*shape, 1)):
            raise InputError(f"the model takes inputs of shape {wanted}, but the data's are {shape}")
        return (math.prod(wanted[:-2]), *wanted[-2:]), False  # frames or slices, one below the other
    if len(shape) == 3 and (first or shape != wanted) and wanted == (*shape[1:], shape[0]):
        return wanted, True
    return (*shape, 1)[:3], False


def _text(data: Dataset, options: DomainOptions, size: int, masked: float | None) -> Inferred:
    if options.bounds:
        raise InputError("--bounds does not apply to text")
    known, padding = data.vocabulary, token_padding(data, masked)
    if padding is not None and (padding % 1 or not 0 <= padding < size):
        raise InputError(f"--padding={padding:g} is not a token's number, from 0 to {size - 1}")
    allowed = np.arange(size) != padding
    if known:
        allowed &= usable(extend_vocabulary(known, size))[:size]
    domain = uniform_domain(
        0, size - 1, integer=True, kind=TOKENS, shape=data.shape, padding=padding, usable=allowed
    )
    if isinstance(known, SubwordVocabulary):
        domain = domain.replace(binds=known.binds)
    details = [f"{size:,} tokens", "no padding" if padding is None else f"padding {padding:g}", *data.remarks]
    return Inferred(
        domain, f"texts of up to {data.shape[0]:,} {known.unit if known else 'tokens'} ({'; '.join(details)})"
    )


def _sound(data: Dataset, options: DomainOptions, rate: int) -> Inferred:
    integer = data.x.dtype.kind != "f"
    low, high = outer_bounds(data, options.bounds) if integer or options.bounds else (-1, 1)
    domain = uniform_domain(low, high, integer=integer, kind=AUDIO, shape=data.shape, padding=0.0)
    details = [
        f"{rate:,} Hz",
        f"{'whole numbers' if integer else 'values'} from {low:g} to {high:g}",
        *data.remarks,
    ]
    return Inferred(domain, f"sounds of up to {data.shape[0] / rate:.3g} s ({'; '.join(details)})")


def _flat(x: Rows, channels_first: bool) -> Rows:
    return (np.moveaxis(x, 1, -1) if channels_first else x).reshape(len(x), -1)


def _image_statistics(data: Dataset, layout: ImageLayout, x: Rows) -> ImageStatistics:
    seen = image_statistics(_flat(x, layout[1]), layout[0])
    # A few dim images do not show that bytes are no grey levels.
    return GREY_LEVELS if data.x.dtype == np.uint8 and len(x) < ENOUGH_ROWS else seen


def _as_image(
    data: Dataset, layout: ImageLayout | None, options: DomainOptions, *, convolved: bool
) -> tuple[ImageLayout, ImageStatistics] | None:
    """Returns the layout and the statistics of the images that the data holds, or None if it holds none."""
    stated = options.data_kind == IMAGE or convolved or len(data.shape) > 2
    if layout and isinstance(data.x, LazyRows) and data.x.dtype == np.uint8:
        return layout, GREY_LEVELS
    if layout is None and not stated and (data.features or not kinds.may_be_flattened(data.shape[0])):
        return None
    own = layout or ((data.shape[0], 1, 1), False)
    x = _sample(data, ENOUGH_ROWS if data.x.dtype == np.uint8 else 2)
    seen, flat = _image_statistics(data, own, x), x.reshape(len(x), -1)
    if layout is None and (shape := kinds.flattened_shape(flat, seen)):
        return (shape, False), seen
    return (own, seen) if stated or (layout and kinds.is_grey_image(flat, seen, *layout[0][:2])) else None


def _series(
    data: Dataset, options: DomainOptions, axis: int | None, padding: float | None, seen: Any = None
) -> Inferred:
    """Infers the domain of a series from a sample, or from the statistics `seen` that a run has stored.

    `axis` holds the channels, if the model tells.
    """
    if options.domain and not data.output_vocabulary:
        raise InputError(f"--domain gives rules for a table, but the inputs are series of shape {data.shape}")
    shape = (*data.shape, 1)[:2]
    if seen is not None:
        stored_axis = int(len(seen.whole) == shape[1])
        return series_domain(data, seen, options, axis if axis is not None else stored_axis, padding)
    x = _sample(data, ENOUGH_ROWS).reshape(-1, *shape)
    axis = int(shape[1] == len(data.channels)) if data.channels else axis
    axis = 1 if padding is not None else kinds.channel_axis(x) if axis is None else axis
    steps = np.moveaxis(x, axis + 1, 2).reshape(-1, shape[axis])
    if padding is not None and (real := (steps != padding).any(axis=1)).any():
        steps = steps[real]
    return series_domain(data, column_statistics(steps), options, axis, padding)


def _table_statistics(data: Dataset, options: DomainOptions, unit: PerValue) -> ColumnStatistics:
    if data.sparse:
        return ColumnStatistics.unstructured(*(np.full(data.shape, value) for value in (0.0, 1.0, True)))
    if options.domain_version == 1:
        return version1.column_statistics(data, unit)
    if data.form:
        return typed_statistics(_sample(data, 10 * ENOUGH_ROWS), data.features, data.form)
    return column_statistics(_sample(data, 10 * ENOUGH_ROWS), data.features)


def _image(data: Dataset, layout: ImageLayout, seen: Any, options: DomainOptions) -> Inferred:
    if options.domain and not data.output_vocabulary:
        raise InputError(f"--domain gives rules for a table, but the inputs are images of shape {data.shape}")
    return image_domain(data, seen, *layout, options)


def _check_kind(data: Dataset, kind: str | None) -> None:
    if len(data.shape) > {TABLE: 1, SERIES: 2}.get(kind or IMAGE, math.inf):
        raise InputError(f"--data_kind={kind} does not suit inputs of shape {data.shape}")


def _of_numbers(
    data: Dataset,
    input_shape: tuple[int, ...],
    options: DomainOptions,
    standardisation: tuple[PerValue, PerValue],
    *,
    channels_first: bool,
    masked: float | None,
    channel_axis: int | None,
) -> Inferred:
    """Returns the domain of images, series or a table, whichever the user names or the values show."""
    kind, layout = options.data_kind, _image_layout(data.shape, input_shape, channels_first)
    padding = stated_padding(data.options, masked, None) if len(data.shape) == 2 else None
    if options.domain_version == 1 and layout:
        found = _image(data, layout, version1.image_statistics(data, padding), options)
        grey_levels = data.x.dtype == np.uint8
        return found._replace(domain=found.domain.replace(padding=padding, grey_levels=grey_levels))
    _check_kind(data, kind)
    seen: Any = None
    if stored := _read_stored_statistics(data):
        kind, shape, seen = stored
        if kind == IMAGE:
            return _image(data, layout or (shape, False), seen, options)
    ruled = layout is None and (
        data.sparse or data.form or options.domain_version == 1 or options.domain or rules_file(data, options)
    )
    if kind == IMAGE or (kind is None and padding is None and not ruled):
        convolved = len(input_shape) > 2 and channel_axis is None
        if found_image := _as_image(data, layout, options, convolved=convolved):
            return _image(data, *found_image, options)
    if kind == SERIES or (layout and kind != TABLE):
        return _series(data, options, channel_axis, padding, seen)
    seen = seen or _table_statistics(data, options, standardisation[1])
    return table_domain(data, seen, options, *standardisation)


def infer_domain(
    data: Dataset,
    input_shape: tuple[int, ...],
    options: DomainOptions,
    origin: PerValue = ZERO,
    unit: PerValue = ONE,
    *,
    channels_first: bool = False,
    tokens: int | None = None,
    masked: float | None = None,
    channel_axis: int | None = None,
) -> Inferred:
    """Returns the legal inputs for a model that takes `input_shape`.

    `origin` and `unit` are the centre and deviation by which the model standardises a table. Where the shape
    fits both ways, the data has its channels where the model's framework has them. `tokens` is the size of
    the model's embedding, and `masked` the padding that it looks for. `channel_axis` is the axis, 0 or 1,
    that a model which reads steps takes for their channels.
    """
    if len(data.shape) == 1 and data.sample_rate:
        found = _sound(data, options, data.sample_rate)
    elif len(data.shape) == 1 and (size := tokens or len(data.vocabulary or ())):
        found = _text(data, options, size, masked)
    else:
        found = _of_numbers(
            data,
            input_shape,
            options,
            (origin, unit),
            channels_first=channels_first,
            masked=masked,
            channel_axis=channel_axis,
        )
    return found._replace(domain=found.domain.replace(half_precision=data.x.dtype == np.float16))
