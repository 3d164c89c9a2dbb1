"""From labels as they are written, which may be names, to numbers."""

import dataclasses
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.text import read_lines, read_text, some
from jaxcov.data.settings import BY_NUMBER, BY_TEXT, LIST_FILES, listed
from jaxcov.data.tables.numerals import MISSING, Notation, is_number

Spellings = list[list[str]]  # of each class; the last is the one to show

_LEAST_GAIN = 0.2  # of the way from the share of the commonest class to an accuracy of 100%


def _from_json(content: Any) -> Spellings:
    """Reads class names from a list, or from a map between numbers and names, as ImageNet's index is."""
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


def read_class_names(class_names: str) -> list[str]:
    """Returns the names that a setting such as --class_names lists, or that its file does."""
    return [names[-1] for names in _spellings(class_names)]


def find_class_places(own: Sequence[str], wanted: Sequence[str]) -> tuple[int, ...] | None:
    """Returns the place in `own` of each `wanted` class, or None if they are not the same classes."""
    for spell in (str, _loose):
        if sorted(spelt := list(map(spell, own))) == sorted(others := list(map(spell, wanted))):
            # A name that stands twice, as ImageNet's crane does, keeps its order.
            places = np.argsort(spelt, kind="stable")[np.argsort(others, kind="stable").argsort()]
            return tuple(places.tolist())
    return None


def _text(label: Any) -> str:
    label = label.decode(errors="replace") if isinstance(label, bytes) else label
    whole = isinstance(label, float) and label.is_integer()
    return "" if label is None else unicodedata.normalize("NFC", str(int(label) if whole else label)).strip()


def _loose(name: str) -> str:
    """Removes what a reader would overlook: letter case, spacing, a full stop, the encoding of accents."""
    if re.fullmatch(r"[-+]?\d{1,18}(\.0*)?", name):  # 07 and 7.0 are 7
        return str(int(name.partition(".")[0]))
    return " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())


def _fault(data: Dataset, labels: list[str], label: str, cause: str) -> InputError:
    where = f"{data.describe_row(labels.index(label))} of {data.source or 'the data'}"
    quoted = f", {label[:60]!r}," if label else ""
    return InputError(f"the label of {where}{quoted} {cause}")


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
    """Numbers the labels by the class names, matching their exact spelling or else a loose one."""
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
            advice = "correct it, list the classes as the data spells them in --class_names"
            cause = f"{cause} the class names {some(classes)}; {advice}, or give --ignore_labels"
            raise _fault(data, labels, label, cause if label else "is missing")
        (numbers[label],) = found
    return dataclasses.replace(data, y=np.array([numbers[label] for label in labels]), classes=classes)


def _sorted_names(data: Dataset, labels: list[str], distinct: list[str]) -> list[str]:
    """Returns the distinct labels as sorted class names, and refuses any that looks like a typo.

    A typo in one label would make a class of its own, and shift the numbers of the others.
    """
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


def _covers(spellings: Spellings, labels: Iterable[str]) -> bool:
    known = {_loose(name) for names in spellings for name in names}
    return all(_loose(label) in known for label in labels)


def find_class_numbers(names: Sequence[str], class_names: str | None, wanted: InputSpec) -> list[int]:
    """Returns the place of each name in --class_names, or else among the model's classes."""
    spellings = _spellings(class_names) if class_names else [[name] for name in wanted.classes or ()]
    known = {_loose(name): number for number, own in enumerate(spellings) for name in own}
    if odd := [name for name in names if _loose(name) not in known]:
        raise InputError(
            f"the class {odd[0]!r} is not among the class names {some([own[-1] for own in spellings])}; "
            "list the classes as the data spells them in --class_names, or give --ignore_labels"
        )
    return [known[_loose(name)] for name in names]


def _check_renaming(given: Spellings, saved: Sequence[str]) -> None:
    """Refuses --class_names that reorder the model's classes. They may only rename them."""
    places = {_loose(name): place for place, name in enumerate(saved)}
    for number, names in enumerate(given):
        moved = [places[name] for name in map(_loose, names) if name in places]
        own = (saved[number], *saved[number].split(", ")) if number < len(saved) else ()
        if moved and not any(_covers([names], [each]) for each in own):
            raise InputError(
                f"--class_names has {names[-1]!r} as class {number}, but the model was trained with it as "
                f"class {moved[0]}; leave the flag out, since the model knows its classes: {some(saved)}"
            )


def _renumber(data: Dataset, spellings: Spellings, *, may_rename: bool) -> Dataset | None:
    """Moves labels that count in `data.classes` to the places that their names have in `spellings`.

    Returns None if the labels do not count in that way. With `may_rename`, classes that the data numbers
    itself may get other names in the same places.
    """
    y, own, classes = data.y, data.classes, tuple(names[-1] for names in spellings)
    if y is None or own is None or y.dtype.kind not in "buif":
        return None
    if own == classes:
        return dataclasses.replace(data, classes_sorted=False)
    has_columns = y.shape[1:] == (len(own),) and len(own) > 1
    if not has_columns and (y.size != len(y) or not np.isin(y, range(len(own))).all()):
        return None
    known = {_loose(name): number for number, names in enumerate(spellings) for name in names}
    in_place = all(known.get(_loose(name), number) == number for number, name in enumerate(own))
    if may_rename and in_place and not data.classes_sorted:
        return dataclasses.replace(data, classes=classes)
    if not has_columns:
        named = _by_name(data, [_text(own[int(number)]) for number in y.ravel()], spellings)
        return dataclasses.replace(named, classes_sorted=False)
    if odd := [name for name in own if _loose(name) not in known]:
        raise InputError(f"the data's class {odd[0]!r} is not among the class names {some(classes)}")
    moved = np.zeros((len(y), len(classes)), y.dtype)
    moved[:, [known[_loose(name)] for name in own]] = y
    return dataclasses.replace(data, y=moved, classes=classes, classes_sorted=False)


def _by_known_classes(data: Dataset, spellings: Spellings, *, listed_by_user: bool) -> Dataset:
    """Numbers the labels by the classes of --class_names or of the model."""
    data = dataclasses.replace(data, folder_numbers=None)
    if renumbered := _renumber(data, spellings, may_rename=listed_by_user):
        return renumbered
    are_names = data.classes_sorted
    data = dataclasses.replace(data, classes=tuple(names[-1] for names in spellings), classes_sorted=False)
    if data.y is None or data.y.size != len(data):
        return data
    labels = list(map(_text, data.y.ravel().tolist()))
    distinct = list(dict.fromkeys(labels))
    if _is_left_blank(data, distinct):
        return dataclasses.replace(data, y=None)
    if are_names or not all(is_number(label) or not label for label in distinct):
        return _by_name(data, labels, spellings)
    numerals = any(is_number(name) for names in spellings for name in names)
    # Labels 0 and 1 for a model whose classes are -1 and 1 can only be class numbers.
    counts = not listed_by_user and _covers([[str(n)] for n in range(len(spellings))], distinct)
    if numerals and (_covers(spellings, distinct) or not counts):
        return _by_name(data, labels, spellings)
    return dataclasses.replace(data, y=_as_numbers(data, labels, distinct))


def _is_left_blank(data: Dataset, distinct: Sequence[str]) -> bool:
    """Returns whether the labels are a table's column that is left to be filled in."""
    return data.lines is not None and all(label.lower() in MISSING for label in distinct)


def _with_synonyms(classes: Sequence[str]) -> Spellings:
    """Lets "tench" stand for "tench, Tinca tinca", as the hub names ImageNet's classes, and True for 1."""
    if tuple(classes) == ("0", "1"):
        return [["false", "no", "0"], ["true", "yes", "1"]]
    whole = set(map(_loose, classes))
    parts = ([*name.split(", "), *name.replace(" ", "_").split(",_")] for name in classes)
    return [
        [*(part for part in own if _loose(part) not in whole), name]
        for own, name in zip(parts, classes, strict=True)
    ]


def numbered(data: Dataset, class_names: str | None, wanted: InputSpec) -> Dataset:
    """Turns names into numbers: by --class_names, by the model's classes, by the reader's, or sorted."""
    if class_names is not None:
        _check_renaming(given := _spellings(class_names), wanted.classes or ())
        return _by_known_classes(data, given, listed_by_user=True)
    if wanted.classes and not wanted.meaning.continuous:
        return _by_known_classes(data, _with_synonyms(wanted.classes), listed_by_user=False)
    if data.y is None or data.y.size != len(data) or data.y.dtype.kind not in "OUST":
        return data
    labels = list(map(_text, data.y.ravel().tolist()))
    distinct = list(dict.fromkeys(labels))
    if _is_left_blank(data, distinct):
        return dataclasses.replace(data, y=None)
    if not data.classes_sorted and all(is_number(label) or not label for label in distinct):
        return dataclasses.replace(data, y=_as_numbers(data, labels, distinct))
    if data.classes is None:
        names = tuple(_sorted_names(data, labels, distinct))
        data = dataclasses.replace(data, classes=names, classes_sorted=True)
    return _by_name(data, labels, [[name.strip(), name] for name in data.classes or ()])


def check_guessed_labels(data: Dataset, accuracy: float) -> None:
    """Refuses a column that was inferred to be the labels, if the model hardly predicts it."""
    if data.guessed_column is None or data.y is None:
        return
    commonest = np.unique(data.y, return_counts=True)[1].max() / len(data)
    by_chance = min(2.5 * math.sqrt(commonest * (1 - commonest) / len(data)), (1 - commonest) / 2)
    if commonest < 1 and accuracy < commonest + max(_LEAST_GAIN * (1 - commonest), by_chance):
        raise InputError(
            f"the model's accuracy on the column {data.guessed_column!r} is only {accuracy:.1%}, so that may "
            "not hold the labels; name their column with --label_column"
        )


def in_folder_order(data: Dataset, order: str | None) -> Dataset:
    """Applies --class_order to labels that are the names of numbered folders."""
    if not (names := data.folder_numbers) or order is None or data.y is None:
        return data
    spelt = {int(name): name for name in names}
    y = np.array([spelt[int(label)] for label in data.y.tolist()], object)
    data = dataclasses.replace(data, folder_numbers=None).noting(class_order=order)
    if order == BY_NUMBER:
        return data
    return dataclasses.replace(data, y=y, classes=tuple(sorted(names)), classes_sorted=True)


def check_folder_numbers(data: Dataset, class_count: int) -> None:
    """Asks which class a numbered folder is, if Keras and torchvision would not give it its own number."""
    if not (names := data.folder_numbers) or data.y is None or len(names) > class_count:
        return
    if len(names) < class_count:  # some of the model's classes, whose folders were probably named alike
        width = min(map(len, names)) if any(name != str(int(name)) for name in names) else 1
        every = sorted(str(number).zfill(width) for number in range(class_count))
    else:
        every = sorted(names)
    if moved := [(name, place) for place, name in enumerate(every) if name in names and int(name) != place]:
        name, place = moved[0]
        raise InputError(
            f"the folder {name!r} of {data.source or 'the data'} may be class {int(name)} "
            f"(--class_order={BY_NUMBER}) or class {place}, as Keras and torchvision sort the names as text "
            f"(--class_order={BY_TEXT}); say how the model was trained"
        )
