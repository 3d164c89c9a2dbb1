"""Labels with a tag for each word of a text. They are held as transformers holds them: one for each token."""

import bisect
import dataclasses
import re
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, UInt8

from jaxcov.core.errors import InputError
from jaxcov.core.task_names import NO_TOKEN, TOKEN_CLASSES
from jaxcov.data.classes import find_class_numbers, numbered
from jaxcov.data.dataset import Dataset, Labels
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.settings import START
from jaxcov.data.tables.table import as_text
from jaxcov.data.tokens.padding import token_padding
from jaxcov.data.tokens.subwords import WORD, SubwordVocabulary
from jaxcov.data.tokens.vocabulary import Vocabulary

_NO_TEXT, _STARTS, _CONTINUES = range(3)  # what a token does to a word
_NUMBER = re.compile(r"-?\d{1,9}(\.0)?")


def list_roles(vocabulary: Vocabulary | None, size: int, padding: float | None) -> UInt8[np.ndarray, " n"]:
    """Returns for each token whether it starts a word, continues one, or is no part of the text."""
    roles = np.full(max(size, len(vocabulary or ())), _STARTS, np.uint8)
    if isinstance(vocabulary, SubwordVocabulary):
        roles[np.flatnonzero(vocabulary.continues_word)] = _CONTINUES
    silent = vocabulary.special - {vocabulary.unknown} if vocabulary else set()
    roles[[*silent, *([] if padding is None else [int(padding)])]] = _NO_TEXT
    return roles


def flag_word_starts(roles: UInt8[Any, "b length"]) -> Bool[Any, "b length"]:
    """Flags the first token of each word. A text's first word has no space to show that it starts."""
    is_text = roles != _NO_TEXT
    return (roles == _STARTS) | (is_text & (is_text.cumsum(axis=1) == 1))


def spell_words(vocabulary: Vocabulary | None, roles: np.ndarray, tokens: Int[np.ndarray, " n"]) -> list[str]:
    """Returns the words of one row."""
    tokens = tokens[roles[tokens] != _NO_TEXT]
    words = np.split(tokens, np.flatnonzero(flag_word_starts(roles[tokens][None])[0])[1:])
    return [vocabulary.decode(word).strip() if vocabulary else str(word[0]) for word in words if len(word)]


def join_tags(value: Any) -> Labels | None:
    """Reads a list of tags for each text, as a table's column would hold them."""
    is_listed = isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.object_
    if not is_listed or not all(isinstance(row, list | tuple | np.ndarray) for row in value):
        return None
    return Labels(np.array([as_text(list(row)) for row in value], object))


def _find_first_tokens(data: Dataset, wanted: InputSpec) -> list[list[int]]:
    """Returns for each row the place at which each word starts, or −1 for a word that has no token."""
    x, padding = data.take(slice(None)), token_padding(data, wanted.padding)
    if data.raw_texts is None or not isinstance(known := data.vocabulary, SubwordVocabulary):
        starts = flag_word_starts(list_roles(data.vocabulary, int(x.max()) + 1, padding)[x])
        return [np.flatnonzero(row).tolist() for row in starts]
    places, offsets = [], (x != padding).argmax(axis=1).tolist()
    encodings = known.encode(data.raw_texts, x.shape[1], data.options.truncate)
    for text, encoding, offset in zip(data.raw_texts, encodings, offsets, strict=True):
        stops, first = [word.end() for word in WORD.finditer(text)], dict[int, int]()
        for token, (start, _) in enumerate(encoding.offsets):
            if not encoding.special_tokens_mask[token]:  # the space before a word may count as its start
                first.setdefault(bisect.bisect(stops, start), offset + token)
        places.append([first.get(word, NO_TOKEN) for word in range(len(stops))])
    return places


def _number_tags(data: Dataset, rows: list[list[str]], wanted: InputSpec) -> dict[str, int]:
    """Returns the class of each tag. A negative number, such as −100, stands for no tag."""
    tags, names = list(dict.fromkeys(tag for row in rows for tag in row)), data.options.class_names
    numbers = {tag: max(int(float(tag)), NO_TOKEN) for tag in tags if _NUMBER.fullmatch(tag)}
    if len(numbers) < len(tags):
        named = {tag: tag for tag in tags}
    elif data.classes and (wanted.classes or names):  # which say what the data's own numbers mean
        named = {tag: data.classes[n] for tag, n in numbers.items() if 0 <= n < len(data.classes)}
    else:
        return numbers
    if not (names or wanted.classes):
        raise InputError(
            f"the tags are names, such as {tags[0][:60]!r}, but the model does not name its classes; "
            "list them in its order with --class_names, or give --ignore_labels"
        )
    return numbers | dict(zip(named, find_class_numbers(list(named.values()), names, wanted), strict=True))


def _align(data: Dataset, rows: list[list[str]], wanted: InputSpec) -> list[list[str]]:
    """Moves each word's tag to its first token."""
    aligned, length, cut = [], data.shape[0], data.options.truncate
    for number, (tags, places) in enumerate(zip(rows, _find_first_tokens(data, wanted), strict=True)):
        if cut and len(tags) > len(places) and max(places, default=0) >= length // 2:
            tags = tags[len(tags) - len(places) :] if cut == START else tags[: len(places)]
        if len(tags) != len(places):
            raise InputError(
                f"{data.describe_row(number)} of {data.source or 'the data'} has {len(places):,} words but "
                f"{len(tags):,} tags; give a tag for each word, with spaces between, or --ignore_labels"
            )
        by_place = dict(zip(places, tags, strict=True))
        aligned.append([by_place.get(place, str(NO_TOKEN)) for place in range(length)])
    return aligned


def with_tags(data: Dataset, wanted: InputSpec) -> Dataset:
    """Returns the data with a class for the first token of each tagged word, and −1 for other tokens."""
    if len(data.shape) != 1 or data.x.dtype.kind not in "iu" or data.x.min() < 0:
        raise InputError(f"--task={TOKEN_CLASSES} needs texts or rows of token numbers")
    y, named = data.y, numbered(dataclasses.replace(data, y=None), data.options.class_names, wanted)
    if y is None:
        return named
    y = y.argmax(axis=2) if y.ndim == 3 else y  # one-hot
    rows = [as_text(row).split() for row in y]
    if not any(rows):  # a column left to be filled in
        return named
    # An array as wide as the rows is by token already, and a narrower one is filled up with negative numbers.
    is_by_token = y.shape == data.x.shape or (data.raw_texts is None and {*map(len, rows)} == {*data.shape})
    numbers = {str(NO_TOKEN): NO_TOKEN} | _number_tags(data, rows, wanted)
    if not is_by_token:
        rows = _align(data, [[t for t in row if y.ndim == 1 or numbers[t] >= 0] for row in rows], wanted)
    by_token = np.array([[numbers[tag] for tag in row] for row in rows], np.int32)
    return dataclasses.replace(named, y=by_token, classes_sorted=False)
