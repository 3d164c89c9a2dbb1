"""Changes to a text that keep its meaning: typos, spacing, letter case, and the user's synonyms.

A text's changes are one code for each of its tokens, which is 0 where the token stays.
"""

import abc
from collections import defaultdict
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxcov.core.domain import Domain
from jaxcov.core.pytree import PyTreeNode
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.tokens.vocabulary import Vocabulary
from jaxcov.search.mutators.synonyms import Synonyms, editable_tokens

Tokens = Int[Array, "b length"]
Codes = Int[Array, "b length"]

TYPO, SPACING, CASE, SYNONYM = "typo", "spacing", "case", "synonym"

SHORTEST_WORD = 4  # letters of a word that a reader still knows after a typo
_SWAPPED, _DOUBLED, _DROPPED, _RECASED = range(1, 5)


class Slips(PyTreeNode, metaclass=abc.ABCMeta):
    vocabulary: Vocabulary | None = struct.field(pytree_node=False)
    kinds: tuple[str, ...] = struct.field(pytree_node=False)  # those that this vocabulary allows

    @abc.abstractmethod
    def allowed(self, tokens: Tokens) -> Bool[Array, "b length codes"]:
        """Marks the codes, from 1 on, that each token may have."""

    @abc.abstractmethod
    def words(self, tokens: Tokens) -> tuple[Int[Array, "b length"], Int[Array, " b"]]:
        """Returns the number of each token's word, which has one slip at most, and the count of words."""

    @abc.abstractmethod
    def __call__(self, tokens: Tokens, codes: Codes) -> Tokens:
        """Returns the changed texts."""

    @abc.abstractmethod
    def describe(self, token: int, code: int) -> tuple[str, str]:
        """Returns the kind of one slip, and what was typed if the tokens do not show that."""


def misspelt(word: str, vocabulary: Vocabulary) -> str:
    """Returns the word with a typo, in a spelling that the vocabulary lacks in any letter case."""
    middle = len(word) // 2
    typed = word[: middle - 1] + word[middle] + word[middle - 1] + word[middle + 1 :]
    while any(form in vocabulary.numbers for form in (typed, typed.lower(), typed.upper())):
        typed = word = word[: middle + 1] + word[middle:]
    return typed


class WordSlips(Slips):
    """Replaces a word with the unknown token, as a typo would, or with another letter case or a synonym."""

    table: Int[Any, "tokens codes"]  # filled up with NO_TOKEN
    padding: float | None = struct.field(pytree_node=False)
    first_synonym: int = struct.field(pytree_node=False)  # a code

    @classmethod
    def over(cls, domain: Domain, vocabulary: Vocabulary | None, synonyms: Synonyms | None) -> "WordSlips":
        editable, spellings = editable_tokens(domain, vocabulary), defaultdict(list)
        for token, word in enumerate(vocabulary.tokens[: len(editable)] if vocabulary else ()):
            if editable[token] and word.isalpha() and len(word) >= SHORTEST_WORD:
                spellings[word.casefold()].append(token)
        width = max(map(len, spellings.values()), default=1)
        table = np.full((len(editable), width), NO_TOKEN, np.int32)
        unknown = vocabulary.unknown if vocabulary else None
        for tokens in spellings.values():
            for token in tokens:
                table[token, 1 : len(tokens)] = [other for other in tokens if other != token]
            table[tokens, 0] = NO_TOKEN if unknown in (None, domain.padding) else unknown
        parts = {
            TYPO: table[:, :1],
            CASE: table[:, 1:],
            SYNONYM: table[:, :0] if synonyms is None else synonyms,
        }
        kinds = tuple(kind for kind, part in parts.items() if (part != NO_TOKEN).any())
        return cls(vocabulary, kinds, np.hstack(list(parts.values())), domain.padding, width + 1)

    def allowed(self, tokens: Tokens) -> Bool[Array, "b length codes"]:
        return jnp.asarray(self.table)[tokens] != NO_TOKEN

    def words(self, tokens: Tokens) -> tuple[Int[Array, "b length"], Int[Array, " b"]]:
        real = jnp.ones(tokens.shape, bool) if self.padding is None else tokens != int(self.padding)
        return jnp.broadcast_to(jnp.arange(tokens.shape[1])[None], tokens.shape), real.sum(axis=1)

    def __call__(self, tokens: Tokens, codes: Codes) -> Tokens:
        return jnp.where(codes > 0, jnp.asarray(self.table)[tokens, codes - 1], tokens)

    def describe(self, token: int, code: int) -> tuple[str, str]:
        if code > 1 or not self.vocabulary:
            return SYNONYM if code >= self.first_synonym else CASE, ""
        word = self.vocabulary.tokens[token]
        return TYPO, f"{word} typed as {misspelt(word, self.vocabulary)}"


def _shift(rows: Array, by: int, fill: Any) -> Array:
    """Returns for each place the value that stands `by` places later, where `by` is 1 or −1."""
    if by > 0:
        return jnp.pad(rows[:, 1:], ((0, 0), (0, 1)), constant_values=fill)
    return jnp.pad(rows[:, :-1], ((0, 0), (1, 0)), constant_values=fill)


class CharacterSlips(Slips):
    """Makes typos in a text of characters.

    Inside a word two letters are swapped, or one is doubled or dropped. A word may also begin in the other
    case, and a space may be doubled. Digits, and the first and last letters of a word, stay.
    """

    letters: Bool[Any, " tokens"]
    other_case: Int[Any, " tokens"]  # or NO_TOKEN
    padding: int | None = struct.field(pytree_node=False)  # None if a text must keep its length
    left: bool = struct.field(pytree_node=False)  # a full row gets its padding in front

    @classmethod
    def over(
        cls, domain: Domain, vocabulary: Vocabulary, padding: int | None, left: bool
    ) -> "CharacterSlips":
        editable = editable_tokens(domain, vocabulary)
        letters, other = np.zeros(len(editable), bool), np.full(len(editable), NO_TOKEN, np.int32)
        for token in np.flatnonzero(editable).tolist():
            letters[token] = (sign := vocabulary.tokens[token]).isalpha()
            if sign.swapcase() != sign and vocabulary.numbers.get(sign.swapcase(), len(other)) < len(other):
                other[token] = vocabulary.numbers[sign.swapcase()]
        possible = {
            TYPO: letters.any(),
            SPACING: padding is not None and vocabulary.space is not None,
            CASE: (other != NO_TOKEN).any(),
        }
        return cls(
            vocabulary, tuple(kind for kind in possible if possible[kind]), letters, other, padding, left
        )

    @property
    def _space(self) -> int:
        return NO_TOKEN if not self.vocabulary or self.vocabulary.space is None else self.vocabulary.space

    def words(self, tokens: Tokens) -> tuple[Int[Array, "b length"], Int[Array, " b"]]:
        letter = jnp.asarray(self.letters)[tokens]
        numbers = (letter & ~_shift(letter, -1, False)).cumsum(axis=1)
        return numbers, numbers[:, -1]

    def allowed(self, tokens: Tokens) -> Bool[Array, "b length codes"]:
        letter, resized = jnp.asarray(self.letters)[tokens], self.padding is not None
        before, after = _shift(letter, -1, False), _shift(letter, 1, False)
        inner = letter & before & after
        next_inner, last_inner = _shift(inner, 1, False), _shift(inner, -1, False)
        swapped = inner & next_inner & (tokens != _shift(tokens, 1, NO_TOKEN))
        doubled = (inner & (next_inner | last_inner)) | (tokens == self._space)
        dropped = inner & next_inner & last_inner
        recased = letter & ~before & next_inner & (jnp.asarray(self.other_case)[tokens] != NO_TOKEN)
        return jnp.stack([swapped, doubled & resized, dropped & resized, recased], axis=2)

    def __call__(self, tokens: Tokens, codes: Codes) -> Tokens:
        typed = jnp.where(codes == _RECASED, jnp.asarray(self.other_case)[tokens], tokens)
        typed = jnp.where(codes == _SWAPPED, _shift(tokens, 1, 0), typed)
        typed = jnp.where(_shift(codes, -1, 0) == _SWAPPED, _shift(tokens, -1, 0), typed)
        return typed if self.padding is None else self._resized(typed, codes, self.padding)

    def _resized(self, tokens: Tokens, codes: Codes, padding: int) -> Tokens:
        """Doubles and drops tokens at the cost of the padding. A text that would not fit keeps its length."""
        real, length, rows = jnp.not_equal(tokens, padding), tokens.shape[1], jnp.arange(len(tokens))[:, None]
        left = real[:, -1:] & (~real[:, :1] | self.left)
        text = jnp.where(left, real.cumsum(axis=1), real[:, ::-1].cumsum(axis=1)[:, ::-1]) > 0
        copies = jnp.where(codes == _DOUBLED, 2, jnp.where(text & (codes != _DROPPED), 1, 0))
        total = copies.sum(axis=1, keepdims=True)
        first = copies.cumsum(axis=1) - copies + jnp.where(left, length - total, 0)
        result = jnp.full_like(tokens, padding)
        for copy in range(2):
            result = result.at[rows, jnp.where(copies > copy, first + copy, length)].set(tokens, mode="drop")
        return jnp.where(total <= length, result, tokens)

    def describe(self, token: int, code: int) -> tuple[str, str]:
        return CASE if code == _RECASED else SPACING if token == self._space else TYPO, ""
