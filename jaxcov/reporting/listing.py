"""Lists findings as text, each with its change marked, the expected answer and each model's answer."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from rapidfuzz.distance import Levenshtein

from jaxcov.core.files import writing
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.core.terminal import printable
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary

LISTING, PLAIN_TEXTS = "findings.txt", "findings.jsonl"

_LEGEND = "[-This-] is in the seed alone, and {+this+} in the finding alone.\n"
_PIECE = re.compile(r"\w+|\W")


class Listed(NamedTuple):
    seed_row: int
    text: str  # from `mark_changes`
    expected: str
    got: Mapping[str, str]  # by the model's name
    note: str = ""


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def diff_tokens(
    seed: Int[Any, "..."], x: Int[Any, "..."], vocabulary: Vocabulary | None, padding: float | None
) -> Iterator[tuple[str, str, str]]:
    """Yields a diff piece by piece: what both texts have, what only the seed has, and what only `x` has.

    Tokens that no vocabulary names are shown as numbers. The padding is the vocabulary's, unless it is given.
    """
    names, by_character = (vocabulary.tokens, vocabulary.unit == CHARACTERS) if vocabulary else ((), False)
    padding = vocabulary.padding if vocabulary and padding is None else padding
    old, new = ([int(n) for n in np.ravel(row).tolist() if n not in (padding, NO_TOKEN)] for row in (seed, x))
    space, unnamed = "" if by_character else " ", "<{}>" if vocabulary else "{}"

    def spell(numbers: list[int]) -> str:
        return space.join(names[n] if 0 <= n < len(names) else unnamed.format(n) for n in numbers)

    blocks = Levenshtein.opcodes(old, new).as_list()
    if by_character and Levenshtein.distance(old, new) > max(len(old) // 2, 2):
        blocks = [("replace", 0, len(old), 0, len(new))]  # the few characters that match do so by chance
    for index, (same, run) in enumerate(itertools.groupby(blocks, key=lambda block: block[0] == "equal")):
        own, gap = list(run), space if index else ""
        before, after = spell(old[own[0][1] : own[-1][2]]), spell(new[own[0][3] : own[-1][4]])
        yield (gap + after, "", "") if same else (gap, before, after)


def join_parts(text: Any) -> str:
    """Returns a raw text, or the two of a pair, as one."""
    return " \u2016 ".join(np.ravel(text).tolist())


def diff_texts(seed: Any, text: Any) -> Iterator[tuple[str, str, str]]:
    """Yields what `diff_tokens` does, for raw texts and word by word."""
    old, new = (_PIECE.findall(join_parts(each)) for each in (seed, text))
    for kind, start, stop, first, last in Levenshtein.opcodes(old, new).as_list():
        before, after = "".join(old[start:stop]), "".join(new[first:last])
        yield (after, "", "") if kind == "equal" else ("", before, after)


def mark_diff(diff: Iterable[tuple[str, str, str]]) -> str:
    parts = (
        both + (f"[-{gone}-]" if gone else "") + (f"{{+{new}+}}" if new else "") for both, gone, new in diff
    )
    return _one_line("".join(parts))


def mark_changes(
    seed: Int[Any, " length"],
    x: Int[Any, " length"],
    vocabulary: Vocabulary | None = None,
    padding: float | None = None,
) -> str:
    """Returns the text `x` on one line, with its changes from `seed` as in `a [-good-]{+fine+} film`."""
    return mark_diff(diff_tokens(seed, x, vocabulary, padding))


def write_plain_texts(path: Path, parts: Iterable[Mapping[str, np.ndarray]]) -> None:
    """Writes a line of JSON for each finding, with its raw text as the model's pipeline takes it."""
    with writing(path) as partial, partial.open("w", encoding="utf-8") as file:
        for part in parts:
            names = ("seed_row", "seed_text", "text")
            for row in zip(*(part[name].tolist() for name in names), strict=True):
                file.write(json.dumps(dict(zip(names, row, strict=True))) + "\n")


def write_listing(path: Path, rows: Iterable[Listed]) -> None:
    with writing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(_LEGEND)
        for row in rows:
            fields = [
                (_one_line(name), value) for name, value in (("expected", row.expected), *row.got.items())
            ]
            width = max(len(name) for name, _ in fields) + 1
            lines = [
                f"row {row.seed_row}" + (f" ({row.note})" if row.note else ""),
                f"  {row.text}",
                *(f"  {name + ':':{width}} {value}" for name, value in fields),
            ]
            file.write("\n" + "".join(f"{_one_line(line)}\n" for line in lines))
