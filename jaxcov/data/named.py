"""Data sets that `--data` knows by name."""

from collections.abc import Callable

import numpy as np

from jaxcov.data.dataset import DataOptions, Dataset
from jaxcov.errors import choose


def digits(split: str) -> Dataset:
    """scikit-learn's digits (E. Alpaydin and C. Kaynak) as 8×8 8-bit images. Each fourth is a test row."""
    from sklearn.datasets import load_digits  # slow to import

    source = load_digits()
    is_test = np.arange(len(source.target)) % 4 == 3
    rows = choose("split", split, {"train": ~is_test, "test": is_test})
    x = np.round(source.images[rows] * 255 / 16).astype(np.uint8)
    return Dataset(x, source.target[rows], options=DataOptions(split=split))


NAMED: dict[str, Callable[[str], Dataset]] = {"digits": digits}
