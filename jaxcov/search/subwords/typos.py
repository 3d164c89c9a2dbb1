"""Makes the variants of every word in the data ahead, and tokenises them in bulk.

A *word* is what stands between spaces, with its punctuation. Its tokens depend on nothing around it but the
space in front; a word for which the tokenizer shows otherwise is left alone.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxcov.core.task import TaskTraits
from jaxcov.data.dataset import evenly_spaced
from jaxcov.data.tokens.subwords import WORD, SubwordVocabulary
from jaxcov.search.mutators.slips import SHORTEST_WORD, SYNONYM, TYPO
from jaxcov.search.mutators.synonyms import fold_case, is_negation
from jaxcov.search.subwords.texts import Parts, RawTexts, Splice

NO_WORD, FIXED_WORD = 0, 1  # the first two entries, which have no variants

_LETTERS = re.compile(r"[^\W\d_]+(?:['\u2019][^\W\d_]+)*")
_CODE = re.compile(r"[\d@#_=\\<>\[\]]|://|\w\.\w")  # in an address, a number or markup, every letter counts
_MOST_TYPOS = 12  # of one word
_ACRONYM = 5  # the most letters of a word in capitals that is taken for one
_BATCH = 4096  # texts or words that are tokenised at once


class Variant(NamedTuple):
    kind: str
    word: str


class Occurrence(NamedTuple):
    """A word in one text."""

    place: Splice  # with the word as its `text`
    lead: str  # stands for all before it
    last: int  # its last token


def list_typos(word: str) -> list[str]:
    """Swaps two inner letters, or doubles or drops one. A reader still knows such a word.

    >>> list_typos("film")
    ['flim', 'fiilm', 'fillm']
    """
    inner = range(1, len(word) - 1)
    swapped = [word[:i] + word[i + 1] + word[i] + word[i + 2 :] for i in inner[:-1]]
    doubled = [word[: i + 1] + word[i:] for i in inner]
    dropped = [word[:i] + word[i + 1 :] for i in inner[1:-1]]
    return [typo for typo in dict.fromkeys(swapped + doubled + dropped) if typo != word]


def _match_case(word: str, like: str) -> str:
    if len(like) > 1 and like.isupper():
        return word.upper()
    return word[0].upper() + word[1:] if like[0].isupper() else word


def _find_words(parts: Parts, encoding: Any) -> Iterator[Occurrence]:
    """Yields the words that the row holds to their end."""
    ends = zip(encoding.sequence_ids, encoding.offsets, strict=True)
    last = {(part, stop): token for token, (part, (_, stop)) in enumerate(ends)}
    for part, text in enumerate(parts):
        for word in WORD.finditer(text):
            if (part, word.end()) in last:
                lead = f"a{text[word.start() - 1]}" if word.start() else ""
                yield Occurrence(Splice(part, *word.span(), word[0]), lead, last[part, word.end()])


def _tokenise_words(vocabulary: SubwordVocabulary, words: Sequence[tuple[str, str]]) -> Iterator[list[int]]:
    """Yields the tokens that each word has after its lead."""
    leads = {lead for lead, _ in words}
    skipped = {lead: len(vocabulary.encode([lead.rstrip(" ")], framed=False)[0]) for lead in leads}
    for start in range(0, len(words), _BATCH):
        some = words[start : start + _BATCH]
        for (lead, _), encoding in zip(
            some, vocabulary.encode(map("".join, some), framed=False), strict=True
        ):
            yield encoding.ids[skipped[lead] :]


def list_letters(texts: RawTexts) -> set[str]:
    """Returns the data's words without their punctuation, in lower case."""
    every = itertools.chain.from_iterable(texts.read(np.arange(len(texts.data))))
    return set(map(fold_case, {letters for text in every for letters in _LETTERS.findall(text)}))


class _Speller(NamedTuple):
    real: set[str]  # a typo that spells one of these would change the meaning
    synonyms: Mapping[str, Sequence[str]]
    keeps_names: bool

    def _vary_letters(self, word: str) -> Iterator[Variant]:
        if is_negation(word) or (self.keeps_names and not word.islower()):
            return
        is_plain = word[1:].islower() or (word.isupper() and len(word) > _ACRONYM)
        if is_plain and word.isalpha() and len(word) >= SHORTEST_WORD:
            typos = [typo for typo in list_typos(word) if fold_case(typo) not in self.real]
            yield from (Variant(TYPO, typos[index]) for index in evenly_spaced(len(typos), _MOST_TYPOS))
        yield from (
            Variant(SYNONYM, _match_case(new, word)) for new in self.synonyms.get(fold_case(word), ())
        )

    def vary(self, word: str) -> list[Variant]:
        return [
            Variant(kind, word[: letters.start()] + new + word[letters.end() :])
            for letters in (() if _CODE.search(word) else _LETTERS.finditer(word))
            for kind, new in self._vary_letters(letters[0])
        ]


class VariantTable(NamedTuple):
    """The tokens of all variants. An entry is a word, and its variants are numbered from its `first`."""

    spans: Int[Any, " entries"]  # the word's own number of tokens
    counts: Int[Any, " entries"]
    first: Int[Any, " entries"]
    starts: Int[Any, " variants"]  # in `tokens`, with the end of the last
    tokens: Int[Any, " tokens"]


@dataclass(frozen=True)
class Lexicon:
    """What the host knows of the words. No kernel reads it, so any two are equal to the compiler."""

    texts: RawTexts = field(compare=False, repr=False)
    entries: Int[np.ndarray, "rows length"] = field(compare=False, repr=False)  # at a word's first token
    variants: Sequence[Sequence[Variant]] = field(compare=False, repr=False)  # by entry
    spans: Sequence[int] = field(compare=False, repr=False)

    def find_slips(self, row: int, codes: Int[np.ndarray, " length"]) -> list[tuple[Splice, Variant]]:
        """Returns each changed word of a seed, with the variant that takes its place."""
        (seed,) = self.texts.read(np.array([row]))
        words = {word.last: word.place for word in _find_words(seed, self.texts.encode([seed])[0])}
        changed = ((first, self.entries[row, first]) for first in np.flatnonzero(codes).tolist())
        return [
            (words[first + self.spans[entry] - 1], self.variants[entry][codes[first] - 1])
            for first, entry in changed
        ]


def _read_rows(
    texts: RawTexts, task: TaskTraits
) -> Iterator[tuple[int, list[int], list[Occurrence], set[str]]]:
    """Yields each row's number, its tokens, the words that the task lets change, and the others' letters."""
    for start in range(0, len(texts.data), _BATCH):
        rows = np.arange(start, min(start + _BATCH, len(texts.data)))
        seeds = texts.read(rows)
        is_own = texts.match(seeds, texts.data.take(rows))
        for row, seed, encoding in itertools.compress(
            zip(rows, seeds, texts.encode(seeds), strict=True), is_own
        ):
            words, stop = list(_find_words(seed, encoding)), len(encoding) - task.count_kept(len(encoding))
            kept = " ".join(word.place.text for word in words if word.last >= stop)
            free = [word for word in words if word.last < stop]
            yield int(row), encoding.ids, free, set(_LETTERS.findall(fold_case(kept)))


def make_lexicon(
    texts: RawTexts, task: TaskTraits, synonyms: Mapping[str, Sequence[str]]
) -> tuple[Lexicon, VariantTable]:
    """Finds the variants of every word of the data."""
    vocabulary, special = texts.vocabulary, texts.vocabulary.special - {texts.vocabulary.unknown}
    # A misspelt name is another name, which matters if it has a class or must match the other text.
    real = list_letters(texts) | set(map(fold_case, vocabulary.words))
    speller = _Speller(real, synonyms, task.by_word or texts.is_paired)
    keys = list({(w.lead, w.place.text): None for _, _, words, _ in _read_rows(texts, task) for w in words})
    own = [[], [], *_tokenise_words(vocabulary, keys)]
    drafts = [speller.vary(word) for _, word in keys]
    typed = _tokenise_words(
        vocabulary, [(lead, each.word) for (lead, _), some in zip(keys, drafts, strict=True) for each in some]
    )

    def count_words(tokens: list[int]) -> int:
        return int((~vocabulary.continues_word[tokens[1:]]).sum()) if task.by_word else 0

    variants, pieces = [list[Variant](), []], []
    for tokens, some in zip(own[2:], drafts, strict=True):
        variants.append([])
        for variant, new in zip(some, typed, strict=False):
            if new and new != tokens and special.isdisjoint(new) and count_words(new) == count_words(tokens):
                variants[-1].append(variant)
                pieces.append(np.array(new, np.int32))

    numbers = {key: entry for entry, key in enumerate(keys, 2)}
    entries = np.full((len(texts.data), *texts.data.shape), NO_WORD, np.int32)
    for row, ids, words, kept in _read_rows(texts, task):
        for word in words:
            entry = numbers[word.lead, word.place.text]
            first = word.last + 1 - len(own[entry])
            # A word that comes again among the kept ones is rightly expected there as it was first spelt.
            recurs = kept and not kept.isdisjoint(_LETTERS.findall(fold_case(word.place.text)))
            if first >= 0 and own[entry] and ids[first : word.last + 1] == own[entry] and not recurs:
                entries[row, first] = entry
            else:
                entries[row, word.last] = FIXED_WORD
    spans, counts = (np.array(list(map(len, each)), np.int32) for each in (own, variants))
    starts = np.cumsum([0, *map(len, pieces)], dtype=np.int32)
    flat = np.concatenate([*pieces, np.zeros(1, np.int32)])
    table = VariantTable(spans, counts, counts.cumsum(dtype=np.int32) - counts, starts, flat)
    return Lexicon(texts, entries, variants, spans.tolist()), table
