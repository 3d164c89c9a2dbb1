"""Cuts texts into the tokens of a vocabulary."""

import functools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxcov.core.errors import InputError
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary

_PIECE = re.compile(r"</?\w+>|\w+(?:(?:['-]|(?<=\d)[.,](?=\d))\w+)*|\.{3}|--|\S")
_CLITIC = re.compile(r"(?i)(?:n't|'(?:s|re|ve|ll|d|m))$")
# Signs of raw text, with the share of texts that must show them. A tokenised one may end in "inc.".
_RAW = ((re.compile(r"\w[,!?](?:\s|$)"), 0.05), (re.compile(r"\w\.$"), 0.25))
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\xa0\u202f\t\r\n", "''\"\"     ")
_UNKNOWN = -1


class Tokenised(NamedTuple):
    rows: list[list[int]]
    remark: str | None  # on the tokens that the vocabulary lacks


def _plain(text: str) -> str:
    """Removes what a word processor or an encoding changes and a reader would overlook."""
    return (
        text
        if text.isascii() and text.isprintable()
        else unicodedata.normalize("NFC", text).translate(_PLAIN)
    )


def count_tokens(texts: Sequence[str], unit: str) -> Counter[str]:
    """Counts each token. Words are parted from their punctuation, unless the texts are tokenised already."""
    raw = any(sum(bool(sign.search(text)) for text in texts) > share * len(texts) for sign, share in _RAW)
    split: Callable[[str], Sequence[str]] = (
        list if unit == CHARACTERS else _PIECE.findall if raw else str.split
    )
    return Counter(token for text in texts for token in split(_plain(text)))


def _is_punctuation(piece: str) -> bool:
    return all(sign in string.punctuation or unicodedata.category(sign)[0] == "P" for sign in piece)


def _word(numbers: dict[str, int], punctuated: bool, word: str) -> list[int]:
    """Encodes a word whole if the vocabulary has it, in any letter case, and else in ever smaller parts."""

    def find(piece: str) -> int:
        spellings = (piece, plain := _plain(piece), plain.lower(), plain.upper())
        return next((numbers[spelt] for spelt in spellings if spelt in numbers), _UNKNOWN)

    def parts(piece: str) -> list[int]:
        if (whole := find(piece)) != _UNKNOWN:
            return [whole]
        if _is_punctuation(piece):
            return []  # as the tokeniser that made the vocabulary left it out
        if (clitic := _CLITIC.search(piece)) and clitic.start() and find(clitic[0]) != _UNKNOWN:
            return [find(piece[: clitic.start()]), find(clitic[0])]
        joined = [find(part) for part in re.split("(['-])", piece) if part in numbers or part not in "'-"]
        closed = find(re.sub("['-]", "", piece))
        return [closed] if closed != _UNKNOWN or _UNKNOWN in joined else joined

    if (whole := find(word)) != _UNKNOWN or (punctuated and len(word) == 1):
        return [whole]
    stem = word.rstrip(',;:!?")')  # an abbreviation keeps its full stop
    pieces = [stem, *word[len(stem) :]] if stem and find(stem) != _UNKNOWN else None
    pieces = pieces or _PIECE.findall(_plain(word))
    return [number for piece in pieces for number in parts(piece)]


def _encoder(vocabulary: Vocabulary) -> Callable[[str], list[int]]:
    numbers = vocabulary.numbers
    if vocabulary.unit != CHARACTERS:
        punctuated = any(map(_is_punctuation, filter(None, numbers)))
        word = functools.cache(functools.partial(_word, numbers, punctuated))
        return lambda text: [number for each in text.split() for number in word(each)]
    # C and c may be different atoms, so the case is changed only for an alphabet that has but one.
    letters = "".join(token for token in numbers if len(token) == 1)
    fold: Callable[[str], str] = str.lower if letters.islower() else str.upper if letters.isupper() else str
    longer = sorted((token for token in numbers if len(token) > 1), key=len, reverse=True)
    split = re.compile("|".join([*map(re.escape, longer), "."]), re.DOTALL).findall
    sign = functools.cache(lambda s: numbers.get(s, numbers.get(fold(_plain(s)), _UNKNOWN)))
    return lambda text: list(map(sign, split(unicodedata.normalize("NFC", text))))


def tokenise(texts: Sequence[str], vocabulary: Vocabulary, what: str, *, strict: bool = True) -> Tokenised:
    """Tokenises texts. What the vocabulary lacks becomes its unknown token or, without one, is left out."""
    rows = list(map(_encoder(vocabulary), texts))
    lacking, total = sum(row.count(_UNKNOWN) for row in rows), sum(map(len, rows))
    if strict and lacking > total / 2:
        worst = next(
            text for text, row in zip(texts, rows, strict=True) if row.count(_UNKNOWN) > len(row) / 2
        )
        raise InputError(
            f"{lacking / total:.0%} of the {vocabulary.unit} in the {what} are not in the vocabulary, as in "
            f"{worst[:60]!r}; are the column, the vocabulary and --tokens the right ones?"
            + (" --ignore_labels reads the inputs alone" if what == "labels" else "")
        )
    if not lacking:
        return Tokenised(rows, None)
    unknown = vocabulary.unknown
    if unknown is None:
        rows = [[number for number in row if number != _UNKNOWN] for row in rows]
    else:
        rows = [[unknown if number == _UNKNOWN else number for number in row] for row in rows]
    share = f"{lacking / total:.1%}" if lacking >= total / 1000 else f"{lacking:,}"
    fate = " and left out" if unknown is None else ""
    return Tokenised(rows, f"{share} of the {vocabulary.unit} in the {what} unknown{fate}")
