"""Vocabularies from a user's file, from the data, and as a run saves them."""

import dataclasses
import functools
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.core.task import find_task
from jaxcov.data.readers.text import read_text
from jaxcov.data.settings import DataOptions
from jaxcov.data.tokens.subwords import SubwordVocabulary
from jaxcov.data.tokens.tokenising import count_tokens
from jaxcov.data.tokens.vocabulary import CHARACTERS, MAX_TOKENS, ROLES, WORDS, Vocabulary, role_of


def vocabulary_of(tokens: Sequence[str], unit: str | None = None) -> Vocabulary:
    """Makes a vocabulary of tokens in the order of their numbers, knowing special ones by their spelling."""
    tokens = [" " if token.lower() == "<space>" else token for token in tokens]
    if twice := [token for token, count in Counter(tokens).items() if count > 1]:
        raise InputError(f"the token {twice[0][:60]!r} stands twice")
    roles, plain = list(map(role_of, tokens)), [token for token in tokens if not role_of(token)]
    if not plain:
        raise InputError("it lists no token of text")
    unit = unit or (CHARACTERS if all(len(token) == 1 for token in plain) else WORDS)
    marks = {role: roles.index(role) for role in ROLES if role in roles and role != "unused"}
    return Vocabulary(tuple(tokens), unit, **marks)


@functools.lru_cache(maxsize=4)  # a tenth of a second for a real tokenizer's, which every job would spend
def usable(vocabulary: Vocabulary) -> Bool[np.ndarray, " tokens"]:
    """Flags the tokens that a change may bring into a text. Of subwords, those are the whole words."""
    special = vocabulary.special
    return np.array([n not in special and not role_of(word) for n, word in enumerate(vocabulary.words)])


def extend_vocabulary(vocabulary: Vocabulary, size: int | None, task: str | None = None) -> Vocabulary:
    """Adds a name for each of a model's numbers. CTC's blank is the last, unless another is marked."""
    tokens = (*vocabulary.tokens, *(f"<unused {n}>" for n in range(len(vocabulary), size or 0)))
    if find_task(task).has_blank and vocabulary.unit == CHARACTERS and " " not in tokens:
        tokens = tuple(" " if token == "|" else token for token in tokens)  # as wav2vec spells it
    if not find_task(task).has_blank or vocabulary.blank is not None:
        return dataclasses.replace(vocabulary, tokens=tokens)
    if size == len(vocabulary):  # no number is left over, so a token stands for it
        blank = size - 1 if vocabulary.padding is None else vocabulary.padding
        blank = next((vocabulary.numbers[mark] for mark in "_-" if tokens[0] == mark), blank)
        if tokens[blank].isalnum():
            raise InputError("the list of tokens has no blank; write <blank> in its place")
        return dataclasses.replace(vocabulary, tokens=tokens, blank=blank)
    tokens = (*(tokens[:-1] if size else tokens), "<blank>")
    return dataclasses.replace(vocabulary, tokens=tokens, blank=len(tokens) - 1)


def _from_map(content: dict[str, Any], size: int | None) -> list[str]:
    """Lists the tokens of a map to or from their numbers.

    Keras's word_index starts at 1, and goes on past the words that the model was given.
    """
    pairs = content.items()
    if all(isinstance(token, str) for token in content.values()) and all(map(str.isdecimal, content)):
        pairs = {token: int(number) for number, token in pairs}.items()
    tokens: dict[int, str] = {}
    for token, number in pairs:
        if not isinstance(number, int) or not 0 <= number < MAX_TOKENS:
            raise InputError(f"{token[:60]!r} has no number from 0 to {MAX_TOKENS - 1:,}, but {number!r:.60}")
        if tokens.setdefault(number, token) != token:
            raise InputError(f"{tokens[number][:60]!r} and {token[:60]!r} both have the number {number}")
    if not any(role_of(token) == "padding" for token in tokens.values()):
        tokens.setdefault(0, "<pad>")
    return [tokens.get(n, f"<unused {n}>") for n in range(min(max(tokens) + 1, size or MAX_TOKENS))]


def _from_lines(text: str) -> list[str]:
    """Parses one token from each line.

    A line of one space is the space between words. Keras saves its padding as an empty first line.
    """
    lines = {n: line for n, line in enumerate(text.split("\n"), 1) if not re.match(r"# +\S", line)}
    spelt = all(len(line.strip()) < 2 or role_of(line.strip()) for line in lines.values())
    tokens = {n: line if line == " " and spelt else line.strip() for n, line in lines.items()}
    if odd := next((n for n, token in tokens.items() if len(token.split()) > 1), None):
        raise InputError(f"line {odd}, {tokens[odd][:60]!r}, is not one token")
    last = max((n for n, token in tokens.items() if token), default=0)
    empty = [n for n, token in tokens.items() if not token and n < last]
    padded = tokens.get(1) == "" and tokens.get(2) == "[UNK]"
    if spelt and len(empty) == 1 + padded and not {" ", "<space>"} & set(tokens.values()):
        raise InputError(f"line {empty[-1]} is empty; write <space> if it is the space, or else remove it")
    return ([""] if padded else []) + list(filter(None, tokens.values()))


def read_vocabulary(path: Path, unit: str | None = None, size: int | None = None) -> Vocabulary:
    """Reads one token from each line, or a JSON list or map. `size` is how many tokens the model has."""
    with reading(path, "a vocabulary"):
        text = read_text(path)
        content = json.loads(text) if path.suffix.lower() == ".json" else _from_lines(text)
        tokens = _from_map(content, size) if isinstance(content, dict) else content
        if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
            raise InputError("it is neither a list of tokens nor a map between tokens and numbers")
        if size and len(tokens) > size:
            raise InputError(f"it lists {len(tokens):,} tokens, but the model has {size:,}")
        return vocabulary_of(tokens, unit)


def build_vocabulary(
    texts: Sequence[str], unit: str | None, options: DataOptions, task: str | None
) -> Vocabulary:
    """Builds a vocabulary from texts.

    Padding, unknown and the task's own token lead. The most frequent come next, with ties in sorted order.
    """
    unit = unit or (WORDS if sum(" " in text for text in texts) * 2 >= len(texts) else CHARACTERS)
    special, counts = ["<pad>", "<unk>", *find_task(task).own_tokens], count_tokens(texts, unit)
    tokens = sorted(counts.keys() - special, key=lambda token: (-counts[token], token))
    if (options.vocabulary_size or MAX_TOKENS) <= len(special):
        raise InputError(
            f"--vocabulary_size={options.vocabulary_size} leaves room for {', '.join(special)} alone"
        )
    return vocabulary_of([*special, *tokens][: options.vocabulary_size], unit)


def as_array(vocabulary: Vocabulary) -> np.ndarray:
    return np.array(json.dumps(dataclasses.asdict(vocabulary)))


def from_array(array: np.ndarray) -> Vocabulary:
    """Makes a vocabulary from a list of tokens, or from what `as_array` gives."""
    if array.ndim:
        return vocabulary_of(array.tolist())
    return from_fields(json.loads(array.item()))


def from_fields(fields: dict[str, Any]) -> Vocabulary:
    """Makes a vocabulary from its fields as JSON holds them."""
    kind = SubwordVocabulary if "definition" in fields else Vocabulary
    values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
    known = kind(**values)
    if not all(isinstance(token, str) for token in known.tokens) or known.special - set(range(len(known))):
        raise ValueError("a vocabulary is malformed")
    return known
