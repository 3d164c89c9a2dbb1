"""Ties each finding to a raw text that the real tokenizer turns into the very tokens that were judged."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from rapidfuzz.distance import Levenshtein

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.data.settings import LEFT
from jaxcov.data.tokens.subwords import SubwordVocabulary

Parts = tuple[str, ...]  # one text, or the two of a pair
RowNumbers = Int[np.ndarray, " b"]
Flags = Bool[np.ndarray, " b"]

_SAMPLE = 64  # rows of tokens that are checked to be the tokenizer's


class Splice(NamedTuple):
    """Puts `text` in place of some characters of one part."""

    part: int
    start: int
    stop: int
    text: str


def apply_splices(parts: Parts, splices: Iterable[Splice]) -> Parts:
    changed = list(parts)
    for part, start, stop, text in sorted(splices, reverse=True):
        changed[part] = changed[part][:start] + text + changed[part][stop:]
    return tuple(changed)


def as_parts(column: np.ndarray) -> list[Parts]:
    """Reads an array with one text or one pair in each row."""
    return [(row,) if isinstance(row, str) else tuple(row) for row in column.tolist()]


class RawTexts:
    """The texts behind the rows of a data set. Rows that came as tokens are spelt out."""

    def __init__(self, data: Dataset, vocabulary: SubwordVocabulary) -> None:
        self.data, self.vocabulary = data, vocabulary
        self.is_paired = len(self.read(np.arange(1))[0]) == 2
        firsts = data.take(evenly_spaced(len(data), _SAMPLE))[:, 0]
        self.pads_left = data.options.padding_side == LEFT or vocabulary.padding in firsts.tolist()

    @classmethod
    def of(cls, data: Dataset) -> "RawTexts | None":
        """Returns None unless the rows are a real tokenizer's."""
        if not isinstance(data.vocabulary, SubwordVocabulary):
            return None
        texts, rows = cls(data, data.vocabulary), evenly_spaced(len(data), _SAMPLE)
        if data.raw_texts is None and texts.match(texts.read(rows), data.take(rows)).mean() < 0.5:
            raise InputError(
                "the rows are not what the tokenizer makes of any text, so no finding could be confirmed; "
                "give the texts themselves, or rows with their special tokens"
            )
        return texts

    def spell(self, tokens: Int[np.ndarray, " length"]) -> Parts:
        known = self.vocabulary
        frame = {known.padding, known.start, known.end} - {known.unknown}
        runs = itertools.groupby(tokens.tolist(), frame.__contains__)
        first, *rest = [known.decode(run) for is_frame, run in runs if not is_frame] or [""]
        return (first, " ".join(rest)) if rest else (first,)

    def read(self, rows: RowNumbers) -> list[Parts]:
        """Returns the texts of these seeds."""
        if self.data.raw_texts is None:
            return list(map(self.spell, self.data.take(rows)))
        return as_parts(self.data.raw_texts[rows])

    def encode(self, texts: Sequence[Parts]) -> list[Any]:
        batch = [parts[0] if len(parts) == 1 else parts for parts in texts]
        return self.vocabulary.encode(batch, self.data.shape[0], self.data.options.truncate)

    def tokenise(self, texts: Sequence[Parts]) -> tuple[Int[np.ndarray, "b length"], Flags]:
        """Returns the rows that the tokenizer makes of the texts, and flags those that fit."""
        padding, length = self.vocabulary.padding, self.data.shape[0]
        x, fits = np.full((len(texts), length), padding or 0, self.data.x.dtype), np.zeros(len(texts), bool)
        for row, ids in enumerate(each.ids for each in self.encode(texts)):
            start = max(length - len(ids), 0) if self.pads_left else 0
            x[row, start : start + len(ids)] = ids[:length]
            fits[row] = len(ids) == length if padding is None else len(ids) <= length and padding not in ids
        return x, fits

    def match(self, texts: Sequence[Parts], x: Int[np.ndarray, "b length"]) -> Flags:
        again, fits = self.tokenise(texts)
        return fits & (again == x).all(axis=1)

    def _edit(self, seed: Parts, encoding: Any, tokens: Int[np.ndarray, " length"]) -> Parts:
        """Makes the edits that lead to these tokens in the seed's own text, which keeps its spelling."""
        new, splices = tokens[tokens != self.vocabulary.padding].tolist(), []
        parts, offsets = [*encoding.sequence_ids, None], encoding.offsets
        blocks = Levenshtein.opcodes(encoding.ids, new).as_list()
        for is_same, run in itertools.groupby(blocks, lambda block: block[0] == "equal"):
            own = list(run)
            first, last, earlier = own[0][1], own[-1][2], parts[own[0][1] - 1]
            if is_same or (part := earlier if parts[first] is None else parts[first]) is None:
                continue
            start = offsets[first - 1][1] if earlier == part else 0
            stop = max(offsets[last - 1][1], start) if last > first else start
            words = self.vocabulary.decode(new[own[0][3] : own[-1][4]]).strip()
            before = " " if words and start and (stop == start or seed[part][start].isspace()) else ""
            after = " " if seed[part][stop : stop + 1].isalnum() else ""
            splices.append(Splice(part, start, stop, before + words + after))
        return tuple(text.strip() for text in apply_splices(seed, splices))

    def _as_column(self, texts: Sequence[Parts]) -> np.ndarray:
        column = np.array([(*parts, "")[:2] for parts in texts], str).reshape(len(texts), 2)
        return column if self.is_paired else column[:, 0]

    def confirm(
        self, rows: RowNumbers, x: Int[np.ndarray, "b length"], written: Mapping[int, Parts]
    ) -> tuple[dict[str, np.ndarray], Flags]:
        """Returns the columns `x`, `text` and `seed_text`, and flags the findings whose text gives their `x`.

        Where a search has `written` the text, the tokenizer decides the tokens. Elsewhere the tokens stay.
        """
        seeds, x, places = self.read(rows), x.copy(), list(written)
        x[places] = self.tokenise(list(written.values()))[0]
        each = enumerate(zip(seeds, self.encode(seeds), x, strict=True))
        texts = [written.get(place) or self._edit(*own) for place, own in each]
        for place in np.flatnonzero(~self.match(texts, x)).tolist():
            texts[place] = written.get(place) or self.spell(x[place])
        columns = {"x": x, "text": self._as_column(texts), "seed_text": self._as_column(seeds)}
        return columns, self.match(as_parts(columns["text"]), x)

    def holds(self, rows: RowNumbers, findings: Mapping[str, np.ndarray]) -> Flags:
        """Tells whether stored findings have their seeds' texts, and texts that give their tokens."""
        if not {"text", "seed_text"} <= findings.keys():
            raise InputError("the findings lack their arrays text and seed_text")
        seeds = zip(as_parts(findings["seed_text"]), as_parts(self._as_column(self.read(rows))), strict=True)
        is_same = np.array([stored == seed for stored, seed in seeds], bool)
        return is_same & self.match(as_parts(findings["text"]), findings["x"])
