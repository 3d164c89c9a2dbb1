"""From labels as they are written, which may be names, to numbers."""

import dataclasses
import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcov.data.dataset import Dataset
from jaxcov.data.numerals import MISSING, Notation, is_number
from jaxcov.data.settings import LIST_FILES, listed
from jaxcov.data.text import read_lines, read_text, some
from jaxcov.errors import InputError
from jaxcov.files import reading

Spellings = list[list[str]]  # of each class; the last is the one to show


def _from_json(content: Any) -> Spellings:
    """A list, or a map from numbers to names, as ImageNet's index is, or from names to numbers."""
    if isinstance(content, dict) and all(isinstance(value, int) for value in content.values()):
        content = {str(number): name for name, number in content.items()}
    if isinstance(content, dict):
        content = [content[str(number)] for number in range(len(content))]
    if not isinstance(content, list) or not all(entry not in ([], "") for entry in content):
        raise InputError("it is neither a list of names nor a map between names and numbers")
    return [list(map(str, entry if isinstance(entry, list) else [entry])) for entry in content]


def _spellings(class_names: str) -> Spellings:
    if not class_names.lower().endswith(LIST_FILES):
        return [[name] for name in listed(class_names)]
    with reading(path := Path(class_names), "a list of classes"):
        if path.suffix.lower() == ".json":
            spellings = _from_json(json.loads(read_text(path)))
        else:
            spellings = [[name] for name in read_lines(path).values()]
        if not spellings:
            raise InputError("it lists no class")
        return spellings


def _text(label: Any) -> str:
    label = label.decode(errors="replace") if isinstance(label, bytes) else label
    whole = isinstance(label, float) and label.is_integer()
    return "" if label is None else unicodedata.normalize("NFC", str(int(label) if whole else label)).strip()


def _loose(name: str) -> str:
    """Without what a reader would overlook: letter case, spacing, a full stop, the encoding of accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())


def _fault(data: Dataset, labels: list[str], label: str, cause: str) -> InputError:
    where = f"{data.describe_row(labels.index(label))} of {data.source or 'the data'}"
    return InputError(f"the label of {where}{f', {label[:60]!r},' * bool(label)} {cause}")


def _as_numbers(data: Dataset, labels: list[str], distinct: Sequence[str]) -> np.ndarray:
    notation, values = Notation(data.options.decimal), {}
    notation.learn(distinct)
    for label in distinct:
        try:
            values[label] = notation.number(label)
        except InputError as error:
            raise _fault(data, labels, label, f"is unclear: {error}; give --decimal") from None
    y = np.array([values[label] for label in labels])
    return y.astype(np.int64) if ((y == y.round()) & (np.abs(y) < 2**53)).all() else y


def _by_name(data: Dataset, labels: list[str], spellings: Spellings) -> Dataset:
    """Spelt exactly, or else loosely."""
    exact: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    for number, names in enumerate(spellings):
        for name in names:
            exact.setdefault(name, set()).add(number)
            loose.setdefault(_loose(name), set()).add(number)
    classes, numbers = tuple(names[-1] for names in spellings), {}
    for label in dict.fromkeys(labels):
        if len(found := exact.get(label) or loose.get(_loose(label), set())) != 1:
            cause = "stands twice among" if found else "is not among"
            cause = f"{cause} the class names {some(classes)}" if label else "is missing"
            raise _fault(data, labels, label, cause)
        (numbers[label],) = found
    return dataclasses.replace(data, y=np.array([numbers[label] for label in labels]), classes=classes)


def _sorted_names(data: Dataset, labels: list[str], distinct: list[str]) -> list[str]:
    """A slip in one label would make a class of its own, and shift the numbers of the others."""
    if missing := [label for label in distinct if label.lower() in MISSING]:
        raise _fault(data, labels, missing[0], "is missing")
    counts, advice = Counter(labels), "correct it, or list the classes in --class_names"
    numerals = {label for label in distinct if is_number(label) and not label.isalpha()}
    if sum(counts[label] for label in numerals) > len(labels) / 2:
        odd = next(label for label in distinct if label not in numerals)
        raise _fault(data, labels, odd, f"is not a number, as most others are; {advice}")
    usual: dict[str, str] = {}
    for label, _ in counts.most_common():
        if (other := usual.setdefault(_loose(label), label)) != label:
            raise _fault(
                data, labels, label, f"differs from {other!r} in letter case or spelling alone; {advice}"
            )
    return sorted(distinct)


def numbered(data: Dataset, class_names: str | None) -> Dataset:
    """Names become numbers: by --class_names, or by the classes that the reader found, or sorted."""
    given = None if class_names is None else _spellings(class_names)
    if data.y is None or data.y.size != len(data) or (given is None and data.y.dtype.kind not in "OUST"):
        return dataclasses.replace(data, classes=tuple(names[-1] for names in given)) if given else data
    labels = list(map(_text, data.y.ravel().tolist()))
    distinct = list(dict.fromkeys(labels))
    if all(label.lower() in MISSING for label in distinct) and data.lines is not None:
        return dataclasses.replace(data, y=None)  # a column left to be filled in
    numeric = not data.classes_sorted and all(is_number(label) or not label for label in distinct)
    if given is not None:
        data = dataclasses.replace(data, classes=tuple(names[-1] for names in given), classes_sorted=False)
        if not numeric or any(is_number(name) for names in given for name in names):
            return _by_name(data, labels, given)
    if numeric:
        return dataclasses.replace(data, y=_as_numbers(data, labels, distinct))
    if data.classes is None:
        names = tuple(_sorted_names(data, labels, distinct))
        data = dataclasses.replace(data, classes=names, classes_sorted=True)
    return _by_name(data, labels, [[name.strip(), name] for name in data.classes or ()])
