"""The statistics from which jaxcov 0.1.0 inferred a domain. The findings of its runs are checked by them."""

import itertools

import numpy as np

from jaxcov.core.domain import PerValue
from jaxcov.data.dataset import Dataset
from jaxcov.data.domains.columns import ColumnStatistics
from jaxcov.data.domains.images import GREY_LEVELS, ImageStatistics


def _survey(data: Dataset, padding: float | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each value's least and greatest, and whether it is whole, over the seeds and the first rows."""
    least, most, whole = np.array(np.inf), np.array(-np.inf), np.ones(data.shape, bool)
    source = data.whole or data
    others = itertools.islice(source.chunks(), 1) if len(source) > len(data) else ()
    for _, x in itertools.chain(data.chunks(), others):
        x = x[np.isfinite(x).reshape(len(x), -1).all(axis=1)] if x.dtype.kind == "f" else x
        x = x if padding is None or (x == padding).all() else x[(x != padding).any(axis=2)]
        if len(x):
            least, most = np.minimum(least, x.min(axis=0)), np.maximum(most, x.max(axis=0))
            whole = whole & (x == x.round()).all(axis=0) if x.dtype.kind == "f" else whole
    return least, most, whole


def image_statistics(data: Dataset, padding: float | None) -> ImageStatistics:
    """Returns version 1's statistics, where series were images too and only integer types had a grid."""
    if data.x.dtype == np.uint8:
        return GREY_LEVELS
    lows, highs, _ = _survey(data, padding)
    least, most = float(lows.min()), float(highs.max())
    usual = [(0.0, 1.0), (-1.0, 1.0), (0.0, 255.0)][: 3 if most > 127 else 2]
    low, high = next(((a, b) for a, b in usual if a <= least and most <= b), (least, max(most, least + 1)))
    return ImageStatistics.uniform(low, high, data.x.dtype.kind != "f")


def column_statistics(data: Dataset, unit: PerValue) -> ColumnStatistics:
    """Returns version 1's statistics: no structure, and the model's deviation or else the plain one."""
    deviation = np.nan_to_num(next((data.whole or data).chunks())[1]).std(axis=0, dtype=float)
    deviation = unit if np.any(unit != 1) else np.where(deviation > 0, deviation, 1)
    return ColumnStatistics.unstructured(*_survey(data))._replace(deviation=deviation)
