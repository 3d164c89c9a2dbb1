"""Decides which tokens a mutation may change, and into what: by the user's table, or by an embedding."""

import itertools
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.core.domain import Domain
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path, reading
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.readers.text import SEPARATORS, read_text, records, some
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary

Synonyms = Int[Any, "tokens k"]  # filled up with NO_TOKEN
Flags = Bool[np.ndarray, " tokens"]
Entry = tuple[str, list[str]]  # a word and its synonyms

MOST_SYNONYMS = 64  # of one token

_NEGATION = re.compile(
    r"no|not|nor|never|none|nothing|nobody|nowhere|neither|cannot|without|hardly|barely|scarcely|\w*n't"
    r"|'?t|(do|does|did|is|are|was|were|has|have|had|would|could|should|ca|wo|ai)?nt"
)
_SEPARATORS = re.compile(r"[\t;|,]")
_MARKS = re.compile(":|=>?|->")  # separators that a token may hold
_COMMENT = re.compile(r"(^|\s)#(\s.*|$)")
_WRAPPING = "\"'\u201c\u201d\u2018\u2019[] \xa0"
_WORD_COLUMN = re.compile(r"word|term|token")
_SYNONYM_COLUMN = re.compile(r"synonym|alternative|replacement|substitute|similar|related")
_NUMBER = re.compile(r"(0|[1-9]\d*)(\.0)?")
_SCORES = 2**23  # held at once


def fold_case(word: str) -> str:
    return unicodedata.normalize("NFKC", word).strip().casefold().replace("\u2019", "'")


def is_negation(word: str) -> bool:
    return bool(_NEGATION.fullmatch(fold_case(word)))


def _means_something(word: str) -> bool:
    """Tells a word that may have or be a synonym from a stop word or punctuation."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # slow to import

    is_clitic = fold_case(word).startswith("'") and len(word) <= 3
    return any(map(str.isalnum, word)) and not is_clitic and fold_case(word) not in ENGLISH_STOP_WORDS


def _where(vocabulary: Vocabulary, test: Callable[[str], bool], size: int) -> Flags:
    """Flags the tokens that pass a test. A model's `size` may be larger or smaller than its vocabulary."""
    flags = [test(word) for word in vocabulary.words[:size]]
    return np.array(flags + [False] * (size - len(flags)))


def editable_tokens(domain: Domain, vocabulary: Vocabulary | None) -> Flags:
    """Flags all but special tokens and negations; of characters, the letters and digits."""
    usable = np.asarray(domain.usable)
    if vocabulary is None:
        return usable
    if vocabulary.unit == CHARACTERS:
        return usable & _where(vocabulary, str.isalnum, len(usable))
    return usable & _where(vocabulary, lambda word: not is_negation(word), len(usable))


def replaceable_tokens(domain: Domain, vocabulary: Vocabulary | None) -> Flags:
    """Flags the tokens that may have or be a synonym: editable ones, but for stop words and punctuation."""
    editable = editable_tokens(domain, vocabulary)
    if vocabulary is None or vocabulary.unit == CHARACTERS:
        return editable
    return editable & _where(vocabulary, _means_something, len(editable))


def _table(lists: Mapping[int, Iterable[int]], size: int) -> Synonyms:
    rows = {token: [n for n in dict.fromkeys(own) if n != token] for token, own in lists.items()}
    width = min(max([1, *map(len, rows.values())]), MOST_SYNONYMS)
    table = np.full((size, width), NO_TOKEN, np.int32)
    for token, row in rows.items():
        table[token, : len(row)] = row[:width]
    return table


def like_characters(domain: Domain, vocabulary: Vocabulary) -> Synonyms:
    """Returns, for each character, others of its kind: small letters, capitals or digits."""
    editable, kinds = editable_tokens(domain, vocabulary), defaultdict(list)
    for token in np.flatnonzero(editable).tolist():
        kinds[unicodedata.category(vocabulary.tokens[token][0])].append(token)
    lists = {
        token: [kind[(place + n) % len(kind)] for n in range(1, min(len(kind), MOST_SYNONYMS + 1))]
        for kind in kinds.values()
        for place, token in enumerate(kind)
    }
    return _table(lists, len(editable))


def embedding_synonyms(
    embedding: Float[Any, "tokens width"],
    domain: Domain,
    vocabulary: Vocabulary | None = None,
    k: int = 5,
    needed: Int[np.ndarray, "..."] | None = None,
) -> Synonyms:
    """Returns each token's `k` nearest by cosine, nearest first, or only those of the tokens in `needed`."""
    if not 1 <= k <= MOST_SYNONYMS:
        raise InputError(f"a token can have 1 to {MOST_SYNONYMS} neighbours, got {k}")
    allowed, vectors = replaceable_tokens(domain, vocabulary), np.asarray(embedding, np.float32)
    norms = np.linalg.norm(vectors[: len(allowed)], axis=1)
    tokens = np.flatnonzero(allowed[: len(norms)] & np.isfinite(norms) & (norms > 0))
    if len(tokens) < 2:
        raise InputError("the embedding has fewer than two tokens that may stand for each other")
    unit, k = vectors[tokens] / norms[tokens, None], min(k, len(tokens) - 1)
    rows = np.arange(len(tokens)) if needed is None else np.flatnonzero(np.isin(tokens, needed))
    table, step = np.full((len(allowed), k), NO_TOKEN, np.int32), max(_SCORES // len(tokens), 128)
    for part in np.split(rows, range(step, len(rows), step)):
        scores, each = unit[part] @ unit.T, np.arange(len(part))
        scores[each, part] = -np.inf
        for rank in range(k):  # for the usual k, quicker than a partition
            best = scores.argmax(axis=1)
            table[tokens[part], rank], scores[each, best] = tokens[best], -np.inf
    return table


def _json_entries(text: str) -> Iterator[Entry]:
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)  # which keeps a word that stands twice
    except json.JSONDecodeError as error:
        raise InputError(f"it is not valid JSON: {error}") from None
    if not isinstance(pairs, tuple):
        raise InputError('JSON must give a list for each word, as in {"film": ["movie", "picture"]}')
    for word, given in pairs:
        given = [] if given is None else _SEPARATORS.split(given) if isinstance(given, str) else given
        given = given if isinstance(given, list) else [given]
        if not all(type(synonym) in (str, int) for synonym in given):
            raise InputError(f"the synonyms of {word!r} must be a list of words")
        yield word, list(map(str, given))


def _words(cell: str, known: Container[str]) -> list[str]:
    """Splits a cell into words and unwraps their quotation marks, unless it is a known token as it stands."""
    if fold_case(cell) in known:
        return [cell]
    if len(parts := _MARKS.split(cell, maxsplit=1)) > 1 and fold_case(parts[1]) in known:
        return [parts[0].strip(_WRAPPING), parts[1]]
    return [word for part in _MARKS.split(cell) if (word := part.strip(_WRAPPING))]


def _under_header(lines: Sequence[str], known: Container[str]) -> list[str] | None:
    """Returns the lines below a header as the word and its synonyms, or None if an entry comes first."""
    for number, line in enumerate(lines, 1):
        separator = max(SEPARATORS, key=line.count)
        names = [fold_case(name.strip(_WRAPPING)) for name in line.split(separator)]
        word = [place for place, name in enumerate(names) if _WORD_COLUMN.fullmatch(name.removesuffix("s"))]
        listed = [place for place, name in enumerate(names) if _SYNONYM_COLUMN.match(name)]
        if len(word) == 1 and listed:
            other = {place for place, name in enumerate(names) if name or place < word[0]} - set(listed)
            rows = (cells for _, cells in records(lines[number:], separator, number + 1))
            return [
                "\t".join([row[word[0]], *(cell for place, cell in enumerate(row) if place not in other)])
                for row in rows
                if len(row) > word[0] and row[word[0]].strip()
            ]
        if sum(name in known for name in names) > 1:
            break
    return None


def _line_entries(text: str, known: Container[str]) -> list[Entry]:
    lines = [_COMMENT.sub("", line) for line in text.split("\n")]
    lines = lines if (below := _under_header(lines, known)) is None else below
    # Every separator parts words, in quotation marks or not: a spreadsheet quotes a cell that holds a list.
    rows = [[word for cell in _SEPARATORS.split(line) for word in _words(cell, known)] for line in lines]
    if all(len(row) < 2 for row in rows):
        rows = [line.split() for line in lines]
    return [(row[0], row[1:]) for row in rows if len(row) > 1]


def _parse_numbered(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yields entries of token ids. From the first that begins with a number, only numbers may follow."""
    for word, synonyms in itertools.dropwhile(lambda entry: not entry[0].strip()[:1].isdigit(), entries):
        row = list(map(fold_case, (word, *synonyms)))
        if wrong := [cell for cell in row if not _NUMBER.fullmatch(cell)]:
            raise InputError(
                f"{wrong[0]!r}, in the entry of {word!r}, is not a token's number in plain digits"
            )
        first, *rest = (cell.removesuffix(".0") for cell in row)
        yield first, rest


def _case(word: str) -> tuple[bool, bool]:
    return word[:1].isupper(), word[1:].isupper()


def _spellings(vocabulary: Vocabulary | None, allowed: Flags) -> dict[str, dict[str, int]]:
    """Maps each case-folded word to its allowed spellings, and each of those to its token."""
    known: dict[str, dict[str, int]] = defaultdict(dict)
    for token in np.flatnonzero(allowed).tolist():
        word = vocabulary.words[token] if vocabulary else str(token)
        known[fold_case(word)][word] = token
    return dict(known)


def _read_entries(path: Path, known: Container[str]) -> list[Entry]:
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    if not (entries := list(_json_entries(text)) if is_json else _line_entries(text, known)):
        raise InputError("it has no word with synonyms; write each as in `film, movie, picture`")
    return entries


def _nothing_left(entries: Sequence[Entry], vocabulary: Vocabulary | None) -> InputError:
    words = some([word.strip() for word in (entries[0][0], *entries[0][1])])
    if vocabulary is None:
        return InputError(
            f"no vocabulary is known, so it must hold the numbers of tokens that are not special, got {words}"
        )
    return InputError(
        "no word of it is in the vocabulary together with one of its synonyms, "
        f"leaving aside stop words, negations and punctuation; it begins {words}"
    )


def read_synonyms(path: PathLike, domain: Domain, vocabulary: Vocabulary | None = None) -> Synonyms:
    """Reads lines of a word and then its synonyms, or JSON. Without a vocabulary, words are numbers."""
    path, allowed = as_path(path), replaceable_tokens(domain, vocabulary)
    known, lists = _spellings(vocabulary, allowed), defaultdict(list)
    with reading(path, "a table of synonyms"):
        entries = _read_entries(path, known)
        for word, synonyms in entries if vocabulary else _parse_numbered(entries):
            found = [
                known[folded]
                for folded in map(fold_case, synonyms)
                if folded in known and folded != fold_case(word)
            ]
            for spelling, token in known.get(fold_case(word), {}).items():
                for own in found:
                    # Where the vocabulary has a synonym in several letter cases, the word's own is taken.
                    alike = max(own, key=lambda other: _case(other) == _case(spelling))
                    lists[token].append(own[alike])
        table = _table(lists, len(allowed))
        if (table == NO_TOKEN).all():
            raise _nothing_left(entries, vocabulary)
    return table


def read_synonym_words(path: PathLike, known: Container[str]) -> dict[str, list[str]]:
    """Returns the synonyms of the `known` words, which are in lower case. A synonym may be any phrase."""
    path, lists = as_path(path), defaultdict[str, list[str]](list)
    with reading(path, "a table of synonyms"):
        for word, synonyms in (entries := _read_entries(path, known)):
            if (key := fold_case(word)) in known and _means_something(word) and not is_negation(word):
                lists[key] += [new.strip() for new in synonyms if fold_case(new) not in (key, "")]
        if not any(lists.values()):
            raise InputError(
                "no word of it is in the texts, leaving aside stop words and negations; "
                f"it begins {some([word.strip() for word, _ in entries])}"
            )
    return {word: list(dict.fromkeys(own))[:MOST_SYNONYMS] for word, own in lists.items()}
