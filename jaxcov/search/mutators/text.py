"""The text mutations of testRNN, which are EDA's, on token numbers.

A mutant draws one operator and a strength α, and applies it n = max(1, ⌊α·length⌋) times; `deletion` applies
once for each token that a coin of chance α picks, and at least once. An edit is left out if it would take the
text more than max(2, ⌊max_edits·length⌋) edits from its seed.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.domain import Domain, ends_word
from jaxcov.core.errors import InputError, choose
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Rows
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary
from jaxcov.search import hashing
from jaxcov.search.hashing import Key
from jaxcov.search.mutators.base import Offspring
from jaxcov.search.mutators.synonyms import Synonyms, editable_tokens, like_characters
from jaxcov.search.mutators.tokens import TokenMutator, Tokens, row_layout

TEXT_MUTATIONS = SYNONYM, INSERTION, SWAP, DELETION = "synonym", "insertion", "swap", "deletion"


class TextGenomes(NamedTuple):
    """A text, aligned with its seed by `was`. No alignment takes fewer edits than the edit distance."""

    tokens: Tokens
    was: Tokens  # the seed's token in each place; NO_TOKEN where one was inserted
    allowance: Int[Any, "*b"]  # of places that differ: the limit, less the seed's places that are gone
    left: Bool[Any, "*b"]


def _room(text: TextGenomes) -> Int[Array, "*b"]:
    return text.allowance - (text.tokens != text.was).sum(axis=-1, dtype=jnp.int32)


def any_of(key: Key, allowed: Bool[Array, " length"]) -> tuple[Int[Array, ""], Bool[Array, ""]]:
    """Draws an allowed place, and tells whether there is one. Padding a row does not change the draw."""
    place = jnp.where(allowed, hashing.bits(key, allowed.shape) | 1, 0).argmax().astype(jnp.int32)
    return place, allowed[place]


def _previous(row: Array, fill: Any) -> Array:
    return jnp.pad(row[:-1], (1, 0), constant_values=fill)


def _next(row: Array, fill: Any) -> Array:
    return jnp.pad(row[1:], (0, 1), constant_values=fill)


class TextMutator(TokenMutator):
    """Applies EDA's operators to texts. A draw that changes nothing is made again, with a new operator."""

    synonyms: Synonyms
    counts: Int[Any, " tokens"]  # of each token's synonyms; −1 for a token that stays as it is
    alpha: tuple[float, float]
    max_edits: float
    tries: int
    kinds: tuple[str, ...] = struct.field(pytree_node=False)
    typos: bool = struct.field(pytree_node=False)  # a token is a character, and an edit stays inside a word
    binds: Any = None  # as the domain's

    @property
    def names(self) -> Sequence[str]:
        return self.kinds

    def _limits(self, domain: Domain, seeds: Rows) -> Int[np.ndarray, " b"]:
        lengths = (domain.arrange(seeds) != self.padding).sum(axis=1)
        return np.maximum(np.floor((float(self.max_edits) * lengths).round(4)), 2).astype(np.int32)

    def encode(self, domain: Domain, seeds: Rows) -> TextGenomes:
        tokens, left = self.unpadded(domain, seeds)
        return TextGenomes(tokens, tokens, self._limits(domain, seeds), left)

    def potential(self, genomes: TextGenomes) -> Float[Array, " b"]:
        return _room(genomes).astype(jnp.float32)

    def _counts(self, tokens: Tokens) -> Int[Array, " length"]:
        counts = jnp.asarray(self.counts)
        own = counts.at[tokens].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
        return jnp.where(ends_word(self.binds, tokens), own, -1)

    def _edit(self, key: Key, kind: Array, text: TextGenomes, parent: TextGenomes) -> TextGenomes:
        """Applies an operator once. All four take one path, since a batch holds some of each."""
        replaces, inserts, swaps, deletes = (
            kind == (self.kinds.index(name) if name in self.kinds else -1) for name in TEXT_MUTATIONS
        )
        tokens, counts, keys = text.tokens, self._counts(text.tokens), hashing.bits(key, (3,))
        free, places = counts >= 0, jnp.arange(len(tokens), dtype=jnp.int32)
        before, after = _previous(free, False), _next(free, False)
        # The last of a word's characters stays, and so does the last of a text's words.
        spare = free & ((before | after) if self.typos else (free.sum() > 1))
        movable = free & after & (tokens != _next(tokens, NO_TOKEN)) if self.typos else free
        sources = (counts > 0) & (inserts | (tokens == parent.tokens))
        first, found = any_of(keys[0], jnp.where(deletes, spare, jnp.where(swaps, movable, sources)))
        token, here = tokens[first], places == first
        gaps = (free | before) & (tokens[-1] == NO_TOKEN)
        partners = places == first + 1 if self.typos else free & (tokens != token)
        second, paired = any_of(keys[1], jnp.where(swaps, partners, gaps))
        new = jnp.asarray(self.synonyms)[token, hashing.below(keys[2], (), jnp.maximum(counts[first], 1))]

        def shifted(row: Tokens, inserted: Any) -> Tokens:
            row = jnp.where(deletes & (places >= first), _next(row, NO_TOKEN), row)
            wider = jnp.where(places == second, inserted, _previous(row, NO_TOKEN))
            return jnp.where(inserts & (places >= second), wider, row)

        replaced = here if self.typos else (tokens == token) & sources
        swapped = jnp.where(here, tokens[second], jnp.where(places == second, token, tokens))
        edited = TextGenomes(
            jnp.where(swaps, swapped, jnp.where(replaces & replaced, new, shifted(tokens, new))),
            shifted(text.was, NO_TOKEN),
            text.allowance - (deletes & (text.was[first] != NO_TOKEN)),
            text.left,
        )
        done = found & (paired | replaces | deletes) & (_room(edited) >= 0)
        return jax.tree.map(lambda a, b: jnp.where(done, a, b), edited, text)

    def _draw(self, key: Key, parent: TextGenomes, wanted: Bool[Array, ""]) -> Offspring:
        keys, (low, high), real = hashing.bits(key, (4,)), self.alpha, parent.tokens != NO_TOKEN
        kind = hashing.below(keys[0], (), len(self.kinds))
        alpha = low + (high - low) * hashing.uniform(keys[1], ())
        coins = (real & (hashing.uniform(keys[2], real.shape) < alpha)).sum(dtype=jnp.int32)
        deletes = jnp.asarray([name == DELETION for name in self.kinds])[kind]
        times = jnp.where(deletes, coins, (alpha * real.sum()).astype(jnp.int32))
        text = lax.fori_loop(
            jnp.int32(0),
            jnp.maximum(times, 1) * wanted,
            lambda time, text: self._edit(hashing.folded(keys[3], time), kind, text, parent),
            parent,
        )
        return Offspring(text, kind, (text.tokens != parent.tokens).any())

    def __call__(self, key: Key, parent: TextGenomes, quota: Int[Array, ""], most: int) -> Offspring:
        keys, wanted = hashing.bits(key, (most,)), jnp.arange(most) < quota

        def attempt(number: Array, made: Offspring, key: Key, wanted: Array) -> Offspring:
            drawn = self._draw(hashing.folded(key, number), parent, wanted & ~made.valid)
            return jax.tree.map(lambda a, b: jnp.where(drawn.valid, a, b), drawn, made)

        copies = jax.tree.map(lambda part: jnp.repeat(part[None], most, axis=0), parent)
        return lax.while_loop(
            lambda carry: (carry[0] < self.tries) & (wanted & ~carry[1].valid).any(),
            lambda carry: (carry[0] + 1, jax.vmap(attempt, (None, 0, 0, 0))(*carry, keys, wanted)),
            (jnp.int32(0), Offspring(copies, jnp.zeros(most, jnp.int32), jnp.zeros(most, bool))),
        )[1]

    def holds(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        x, counts = columns["x"], np.asarray(self.counts)
        known = ((domain.arrange(x) >= 0) & (domain.arrange(x) < len(counts))).all(axis=1)
        near = domain.distances(seeds, x)["distance"] <= self._limits(domain, seeds)
        stays, resized = counts < 0, bool({INSERTION, DELETION} & set(self.kinds))

        def framed(seed: Tokens, row: Tokens) -> bool:
            """Tells whether the fixed tokens kept their order and, if the operators allow, places."""
            if resized:
                seed, row = seed[seed != self.padding], row[row != self.padding]
            before, after = (np.where(stays.take(v, mode="clip"), v, NO_TOKEN) for v in (seed, row))
            if not resized or NO_TOKEN not in before:
                return np.array_equal(before, after)
            head, tail = ((v == NO_TOKEN).argmax() for v in (before, before[::-1]))
            ends = [*after[:head], *after[::-1][:tail]]
            return np.array_equal(*(v[v != NO_TOKEN] for v in (before, after))) and NO_TOKEN not in ends

        kept = np.array(list(map(framed, domain.arrange(seeds), domain.arrange(x))), bool)
        return known & near & kept & self.padded_alike(domain, seeds, x)


def text_mutator(
    domain: Domain,
    mutations: Sequence[str] | None = None,
    synonyms: Synonyms | None = None,
    alpha: tuple[float, float] = (0.01, 0.2),
    max_edits: float = 0.4,
    *,
    vocabulary: Vocabulary | None = None,
    seeds: Rows | None = None,
    in_place: bool = False,
    tries: int = 8,
) -> TextMutator:
    """Returns a mutator, by default with all mutations that apply. Under `in_place` none shifts a token.

    Characters need no `synonyms`: each may become any other of its kind.
    """
    padding, left = row_layout(domain, seeds)
    if not 0 <= alpha[0] <= alpha[1] <= 1:
        raise InputError(
            f"the share of a text that one mutation changes must rise within 0 to 1, got {alpha}"
        )
    editable = editable_tokens(domain, vocabulary)
    typos = vocabulary is not None and vocabulary.unit == CHARACTERS
    if synonyms is None and vocabulary is not None and typos:
        synonyms = like_characters(domain, vocabulary)
    obstacles: dict[str, str] = {}
    if synonyms is None:
        obstacles |= dict.fromkeys((SYNONYM, INSERTION), "needs synonyms, from a file or from an embedding")
    if in_place or padding is None:
        cause = "each step has its own target" if in_place else "no token pads a row"
        obstacles |= dict.fromkeys((INSERTION, DELETION), f"changes a text's length, but {cause}")
    named = [choose("text mutation", name, {n: n for n in TEXT_MUTATIONS}) for name in mutations or ()]
    for name in named:
        if name in obstacles:
            raise InputError(f"the mutation {name} {obstacles[name]}")
    kinds = tuple(name for name in TEXT_MUTATIONS if (name in named if named else name not in obstacles))

    table = np.full((len(editable), 1), NO_TOKEN) if synonyms is None else np.asarray(synonyms)
    allowed = (table != NO_TOKEN) & editable[table] & (table != np.arange(len(table))[:, None])
    table = np.take_along_axis(table, np.argsort(~allowed, axis=1, kind="stable"), axis=1).astype(np.int32)
    counts = np.where(editable, allowed.sum(axis=1), -1).astype(np.int32)
    shares = float(alpha[0]), float(alpha[1])
    return TextMutator(
        padding, left, table, counts, shares, float(max_edits), tries, kinds, typos, domain.binds
    )
