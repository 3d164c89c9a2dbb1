"""Works out a data set's domain from the data, a model's input shape and what the user says."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcov.data.dataset import Dataset
from jaxcov.data.domain import AUDIO, BINARY, IMAGE, TABLE, Domain, PerValue
from jaxcov.data.domain import TEXT as TOKENS
from jaxcov.data.drebin import may_be_added, read_vocabulary
from jaxcov.data.padding import stated_padding, token_padding
from jaxcov.data.rules import FeatureRules, holds_rules, read_rules
from jaxcov.data.vocabularies import extended, usable
from jaxcov.errors import InputError
from jaxcov.files import as_path
from jaxcov.options import FINITE, TEXT, Options, option, pair

_ZERO, _ONE, _YES = np.zeros(()), np.ones(()), np.ones((), bool)


@dataclass(frozen=True)
class DomainOptions(Options):
    bounds: tuple[float, float] | None = option(
        pair(FINITE), None, "The legal range of every value, as LOW,HIGH."
    )
    domain: str | None = option(
        TEXT,
        None,
        "A table's feature rules (.csv, .tsv or .npz), the names of binary features (.txt), "
        "or a model's vocabulary (.txt or .json).",
    )

    @property
    def path(self) -> Path | None:
        return as_path(self.domain).absolute() if self.domain else None

    def vocabulary(self) -> tuple[str, ...] | None:
        return read_vocabulary(self.path) if self.path and self.path.suffix.lower() == ".txt" else None


class Inferred(NamedTuple):
    domain: Domain
    description: str
    features: tuple[str, ...] | None = None
    rules: Path | None = None  # the file of rules in force


class _Columns(NamedTuple):
    least: Float[np.ndarray, "..."]
    most: Float[np.ndarray, "..."]
    whole: Bool[np.ndarray, "..."]


def _survey(data: Dataset, *, beyond: bool = False, padding: float | None = None) -> _Columns:
    """With `beyond`, also of some rows that --rows left out, since a few seeds show little of a domain."""
    if data.sparse:
        return _Columns(_ZERO, _ONE, _YES)
    least, most, whole = np.array(np.inf), np.array(-np.inf), _YES
    source = data.whole or data
    others = itertools.islice(source.chunks(), 1) if beyond and len(source) > len(data) else ()
    for _, x in itertools.chain(data.chunks(), others):
        x = x[np.isfinite(x).reshape(len(x), -1).all(axis=1)] if x.dtype.kind == "f" else x
        x = x if padding is None or (x == padding).all() else x[(x != padding).any(axis=2)]
        if len(x):
            least, most = np.minimum(least, x.min(axis=0)), np.maximum(most, x.max(axis=0))
            whole = whole & (x == x.round()).all(axis=0) if x.dtype.kind == "f" else whole
    return _Columns(least, most, whole)


def _bounds(data: Dataset, given: tuple[float, float] | None) -> tuple[float, float]:
    """What the data's type can hold, narrowed by --bounds."""
    low, high = given or (-math.inf, math.inf)
    if given and (not low <= (seen := _survey(data)).least.min() <= seen.most.max() <= high or low == high):
        raise InputError(
            f"--bounds={low:g},{high:g} must be a range that holds the data, "
            f"which runs from {seen.least.min():g} to {seen.most.max():g}"
        )
    if data.x.dtype.kind == "f":
        largest = float(np.finfo(np.float16).max) if data.x.dtype == np.float16 else math.inf
        return max(low, -largest), min(high, largest)
    least, most = (0, 1) if data.x.dtype == bool else (np.iinfo(data.x.dtype).min, np.iinfo(data.x.dtype).max)
    return math.ceil(max(low, least)), math.floor(min(high, most))


def _image_layout(
    shape: tuple[int, ...], wanted: tuple[int, ...], first: bool
) -> tuple[tuple[int, ...], bool] | None:
    """An image's (height, width, channels) and whether the data has its channels first; None for a table."""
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


def _image(
    data: Dataset, shape: tuple[int, ...], channels_first: bool, options: DomainOptions, padding: float | None
) -> Inferred:
    if options.domain and not data.output_vocabulary:
        raise InputError(f"--domain gives rules for a table, but the inputs are images of shape {data.shape}")
    eight_bit = data.x.dtype == np.uint8
    low, high = _bounds(data, options.bounds)
    if options.bounds is None and not eight_bit:
        seen = _survey(data, beyond=True, padding=padding)
        least, most = float(seen.least.min()), float(seen.most.max())
        usual = [(0.0, 1.0), (-1.0, 1.0), *[(0.0, 255.0)] * (most > 127 and high >= 255)]
        low, high = next(
            ((a, b) for a, b in usual if a <= least and most <= b), (least, max(most, least + 1))
        )
    integer = data.x.dtype.kind != "f"
    domain = _uniform(low, high, integer=integer, kind=IMAGE, shape=shape, padding=padding)
    domain = domain.replace(channels_first=channels_first, eight_bit=eight_bit)
    layout = "×".join(map(str, shape)) + ", channels first" * channels_first
    what = (
        f"images ({layout})" if padding is None else f"sequences ({shape[0]}×{shape[1]}; padding {padding:g})"
    )
    return Inferred(domain, f"{what} of {'whole numbers' if integer else 'values'} from {low:g} to {high:g}")


def _check_whole(data: Dataset, rules: FeatureRules) -> None:
    """Rules in the wrong order or with the wrong scale show as integer features that are not whole."""
    for first_row, x in data.chunks():
        raw = x * rules.scale + rules.mean
        # Wider values may have been float32 once, as in a CSV file.
        slack = 0.02 + 4 * np.spacing(np.abs(x, dtype="f2" if x.itemsize == 2 else "f4")) * rules.scale
        if (wrong := rules.integer & (np.abs(raw - raw.round()) > slack)).any():
            row, column = np.argwhere(wrong)[0]
            raise InputError(
                f"{rules.names[column]} is marked as an integer, but in row {first_row + row} its raw value "
                f"is {raw[row, column]:g}; list the rules in column order and, for standardised data, "
                "give each feature's mean and scale"
            )


def _fitted_rules(data: Dataset, seen: _Columns, path: Path | None) -> FeatureRules:
    """The rules as they apply to this data, which may be raw or standardised."""
    (count,) = data.shape
    whole, zeros, ones = np.broadcast_to(seen.whole, count), np.zeros(count), np.ones(count)
    if path is None:
        names = data.features or tuple(f"feature {index}" for index in range(count))
        grows = np.fromiter(map(may_be_added, names), bool)
        return FeatureRules(names, grows, grows, whole, zeros, ones, zeros + np.nan, zeros + np.nan)
    rules = read_rules(path)
    if len(rules.names) != count:
        raise InputError(f"{path} has rules for {len(rules.names)} features, but the data has {count}")
    for column, (name, ruled) in enumerate(zip(data.features or (), rules.names, strict=False)):
        if name != ruled and name in rules.names:
            raise InputError(f"column {column} of the inputs is {name!r}, but in {path} it is {ruled!r}")
    if data.x.dtype.kind != "f":
        return rules._replace(integer=whole, mean=zeros, scale=ones)
    if rules.integer.any() and whole[rules.integer].all():
        return rules._replace(mean=zeros, scale=ones)
    _check_whole(data, rules)
    return rules


def column_deviations(data: Dataset) -> PerValue:
    """Of the source's first rows, whichever of them a job takes."""
    return np.nan_to_num(next((data.whole or data).chunks())[1]).std(axis=0, dtype=float)


def _spread(data: Dataset, unit: PerValue) -> float:
    """The power of ten nearest to a typical feature's deviation: 1 for standardised data."""
    deviations = column_deviations(data) / unit
    return float(10 ** np.log10(np.median(deviations[deviations > 0])).round()) if deviations.any() else 1.0


def _table(data: Dataset, options: DomainOptions, origin: PerValue, unit: PerValue) -> Inferred:
    path = options.path if options.path and options.path.suffix.lower() != ".txt" else None
    if path is None and data.source and holds_rules(Path(data.source)):
        path = Path(data.source)
    seen = _survey(data, beyond=True)
    rules = _fitted_rules(data, seen, path)
    least = seen.least * rules.scale + rules.mean
    binary = bool(seen.whole.all() and seen.least.min() >= 0 and seen.most.max() <= 1)
    binary &= not ((rules.low < 0) | (rules.high > 1)).any()
    # Counts and sizes are never negative, and seldom said not to be.
    never_negative = np.where(rules.integer, least.round(), least) >= 0
    low = np.where(
        np.isnan(rules.low), np.where(never_negative & (options.bounds is None), 0, -np.inf), rules.low
    )
    high = np.where(np.isnan(rules.high), 1 if binary else np.inf, rules.high)
    outer = [bound * rules.scale + rules.mean for bound in _bounds(data, options.bounds)]
    low, high = np.clip(low, *outer), np.clip(high, *outer)
    low, high = np.where(rules.integer, np.ceil(low), low), np.where(rules.integer, np.floor(high), high)
    origin, unit = (origin if data.x.dtype.itemsize > 4 and not binary else _ZERO), (_ONE if binary else unit)
    domain = Domain(
        (low - rules.mean) / rules.scale,
        (high - rules.mean) / rules.scale,
        origin,
        rules.scale,
        unit,
        1.0 if binary else _spread(data, unit),
        rules.integer,
        rules.can_grow,
        rules.can_shrink,
        BINARY if binary else TABLE,
        data.shape,
        eight_bit=data.x.dtype == np.uint8 and not binary,
    )
    grow, shrink = rules.can_grow, rules.can_shrink
    counts = {"free": grow & shrink, "grow-only": grow & ~shrink, "shrink-only": ~grow & shrink}
    counts = (
        {"may be added": grow} if binary else counts | {"frozen": ~grow & ~shrink, "integer": rules.integer}
    )
    tally = ", ".join(f"{mask.sum():,} {name}" for name, mask in counts.items() if mask.any())
    basis = f"rules from {path.name}" if path else "no file of rules"
    return Inferred(
        domain, f"{len(grow):,} {'binary ' * binary}features ({tally}; {basis})", rules.names, path
    )


def _uniform(
    low: float, high: float, *, integer: bool, kind: str, shape: tuple[int, ...], **more: Any
) -> Domain:
    """With the same range for every value."""
    limits, span = (np.array(low, float), np.array(high, float)), float(high - low)
    return Domain(*limits, _ZERO, _ONE, _ONE, span, np.array(integer), _YES, _YES, kind, shape, **more)


def _text(data: Dataset, options: DomainOptions, size: int, masked: float | None) -> Inferred:
    if options.bounds:
        raise InputError("--bounds does not apply to text")
    known, padding = data.vocabulary, token_padding(data, masked)
    if padding is not None and (padding % 1 or not 0 <= padding < size):
        raise InputError(f"--padding={padding:g} is not a token's number, from 0 to {size - 1}")
    allowed = np.arange(size) != padding
    if known:
        allowed &= usable(extended(known, size))[:size]
    domain = _uniform(
        0, size - 1, integer=True, kind=TOKENS, shape=data.shape, padding=padding, usable=allowed
    )
    told = [f"{size:,} tokens", "no padding" if padding is None else f"padding {padding:g}", *data.remarks]
    return Inferred(
        domain, f"texts of up to {data.shape[0]:,} {known.unit if known else 'tokens'} ({'; '.join(told)})"
    )


def _sound(data: Dataset, options: DomainOptions, rate: int) -> Inferred:
    integer = data.x.dtype.kind != "f"
    low, high = _bounds(data, options.bounds) if integer or options.bounds else (-1, 1)
    domain = _uniform(low, high, integer=integer, kind=AUDIO, shape=data.shape, padding=0.0)
    told = [
        f"{rate:,} Hz",
        f"{'whole numbers' if integer else 'values'} from {low:g} to {high:g}",
        *data.remarks,
    ]
    return Inferred(domain, f"sounds of up to {data.shape[0] / rate:.3g} s ({'; '.join(told)})")


def infer_domain(
    data: Dataset,
    input_shape: tuple[int, ...],
    options: DomainOptions,
    origin: PerValue = _ZERO,
    unit: PerValue = _ONE,
    *,
    channels_first: bool = False,
    tokens: int | None = None,
    masked: float | None = None,
) -> Inferred:
    """`origin` and `unit` are the centre and deviation by which a model standardises a table.

    Where the shape fits both ways, the data has its channels where the model's framework has them.
    `tokens` is the size of the model's embedding, and `masked` the padding that it looks for.
    """
    if len(data.shape) == 1 and data.sample_rate:
        return _sound(data, options, data.sample_rate)
    if len(data.shape) == 1 and (size := tokens or len(data.vocabulary or ())):
        return _text(data, options, size, masked)
    if layout := _image_layout(data.shape, input_shape, channels_first):
        padding = stated_padding(data.options, masked, None) if len(data.shape) == 2 else None
        return _image(data, *layout, options, padding)
    return _table(data, options, origin, unit)
