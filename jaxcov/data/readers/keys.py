"""Finds the array that holds the labels of an `.npz` archive."""

import re
from collections.abc import Mapping

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.text import some
from jaxcov.data.tables.columns import LABEL

_SPLITS = "train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev"
_LABELS = re.compile(rf"ys?|y_?true|transcripts?|(?:{LABEL.pattern})")
_BOOKKEEPING = re.compile(
    r"(.*_)?(ids?|idx|index|indices|rows?|paths?|files?|file_?names?|weights?|lengths?|masks?|splits?|folds?"
    r"|times?|timestamps?|rate|mean|std|scale)|names?|is|.*(class|label|target|feature)_?names|.*vocabulary"
    r"|feature_types|increase_only|increase_or_decrease"  # rules, if features are as many as rows
)
_NAMES_A_CLASS = re.compile(r"class|label|categor|target")


def split_of(key: str, split: str | None = None) -> tuple[str, str | None]:
    """Divides a name such as labels_test, test_labels or testy into its stem and its split."""
    for names in (re.escape(split or "").lower() or _SPLITS, _SPLITS):
        for pattern in (rf"(?P<stem>.+?)_?(?P<split>{names})", rf"(?P<split>{names})_?(?P<stem>.+)"):
            # Without an underscore, only a known stem counts: interval has no split.
            if (match := re.fullmatch(pattern, key)) and (
                len(key) > len(match["stem"] + match["split"]) or re.fullmatch("x|ys?|labels?", match["stem"])
            ):
                return match["stem"], match["split"]
    return key, None


def _is_bookkeeping(stem: str, values: np.ndarray) -> bool:
    """Returns whether an array numbers, names or weighs the rows, going by its name or its values."""
    if _NAMES_A_CLASS.search(stem) and not stem.endswith(("names", "weight", "weights")):
        return False
    counts_rows = values.dtype.kind in "ui" and values.ndim == 1 and len(values) > 2
    return bool(_BOOKKEEPING.fullmatch(stem) or (counts_rows and (np.diff(values) == 1).all()))


def _may_be_classes(values: np.ndarray) -> bool:
    """Returns whether an array holds a name or a whole number for each row, or rows of zeros and ones."""
    if values.size > len(values):
        return values.dtype.kind in "buif" and bool(np.isin(values, (0, 1)).all())
    return values.dtype.kind != "f" or bool((values == values.round()).all())


def named_labels(stems: Mapping[str, str]) -> str | None:
    """Returns the key whose stem says that it holds labels. `stems` has the arrays with one entry a row."""
    found = [key for key, stem in stems.items() if stem == "y"]
    found = found or [key for key, stem in stems.items() if _LABELS.fullmatch(stem)]
    if len(found) > 1:
        raise InputError(f"the labels may be in any of the arrays {some(found)}; choose with --y_key")
    return found[0] if found else None


def unnamed_labels(
    stems: Mapping[str, str],
    arrays: Mapping[str, np.ndarray],
    split: str | None,
    wanted: InputSpec,
    training: bool,
) -> str | None:
    """Returns the key of the only array that can be a regression's target, and asks about any other."""
    likely = [key for key, values in arrays.items() if not _is_bookkeeping(stems[key], values)]
    classes = [key for key in likely if _may_be_classes(arrays[key])]
    quantities = [key for key in likely if key not in classes and arrays[key].size == len(arrays[key])]
    if not training and not wanted.meaning.continuous:
        quantities = []
    if len(quantities) == 1 and not classes:
        return quantities[0]
    if found := [*classes, *quantities]:
        key = stems[found[0]] if split else found[0]
        raise InputError(
            f"it has no array y, but {some(found)} may hold labels; "
            f"give --y_key={key} to read those, or --ignore_labels to read none"
        )
    return None
