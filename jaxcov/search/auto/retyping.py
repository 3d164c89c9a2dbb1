"""The attack for text that keeps its meaning: it tries one slip a step, and keeps it if the margin rises."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.data.dataset import Rows
from jaxcov.search import hashing
from jaxcov.search.auto.attack import Attack, Flags, Vectors, Walk, remake_changes, running
from jaxcov.search.auto.margin import Attempt
from jaxcov.search.gradient.update_rules import STALLED, Slots, Update
from jaxcov.search.mutators.slips import Codes, Slips, Tokens
from jaxcov.search.mutators.text import any_of

_STEPS, _ATTEMPTS = 32, 10


def _one_in_each(keys: Array, allowed: Bool[Array, "b n"]) -> Int[Array, " b"]:
    return jax.vmap(any_of)(keys, allowed)[0]


class SlipWalk(Attack):
    """A text has one slip in a word at most, and in `max_edits` of its words at most, or in two."""

    blind = True
    drops = 16

    max_edits: float

    @abc.abstractmethod
    def name_kinds(self) -> tuple[str, ...]:
        """Returns the kinds of slip that it can make."""

    @abc.abstractmethod
    def list_choices(self, seeds: Batch, memory: Any) -> tuple[Bool[Array, "b length codes"], Tokens, Array]:
        """Returns the codes that each place allows, its word's number, and each text's count of words."""

    @property
    def most_attempts(self) -> int:
        return _ATTEMPTS

    def bound(self, domain: Domain) -> str:
        return f"{', '.join(self.name_kinds())}; in at most {self.max_edits:.0%} of a text's words, or in 2"

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        steps = number.__array_namespace__().minimum(_STEPS * (number + 1), most_steps)
        return super().plan(number, most_steps, rivals)._replace(steps=steps)

    def limit(self, words: Int[Array, " b"]) -> Float[Array, " b"]:
        return jnp.maximum(jnp.floor(self.max_edits * words.astype(jnp.float32) + 1e-4), 2)

    def _proposed(self, keys: Array, slots: Slots, kept: Codes) -> tuple[Codes, Bool[Array, " b"]]:
        """Returns the codes with a new slip, which ousts another at the limit, and whether one exists."""
        allowed, word, words = self.list_choices(slots.seed, slots.memory)
        allowed &= jnp.arange(1, allowed.shape[2] + 1)[None, None] != kept[..., None]
        place, code = jnp.divmod(
            _one_in_each(keys, allowed.reshape(len(kept), -1))[:, None], allowed.shape[2]
        )
        places = jnp.arange(kept.shape[1])[None]
        others = jnp.where(word == jnp.take_along_axis(word, place, axis=1), 0, kept)
        full = (others > 0).sum(axis=1).astype(jnp.float32) >= self.limit(words)
        ousted = full[:, None] & (places == _one_in_each(hashing.mixed(keys), others > 0)[:, None])
        return jnp.where(places == place, code + 1, jnp.where(ousted, 0, others)), allowed.any(axis=(1, 2))

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        kept = select_rows(improved, slots.memory.tried, slots.memory.kept)
        keys = hashing.folded(slots.key[:, 0], slots.steps)
        tried, possible = self._proposed(keys, slots, kept)
        # A slot that fails must remember the codes that it failed with.
        walk = slots.memory._replace(kept=kept, tried=select_rows(slots.fails, slots.memory.tried, tried))
        move = running(slots, slots.change, walk)
        return move._replace(status=jnp.where(possible, move.status, STALLED))

    def vectors(self, change: Batch, memory: Any) -> Codes:
        return memory.tried

    def hold(self, vectors: Vectors, change: Batch, memory: Any) -> tuple[Batch, Any]:
        return change, memory._replace(tried=vectors)

    def record(self, memory: Any) -> dict[str, Array]:
        return {"slips": memory.tried}

    def tabulate_slips(self, findings: Iterable[list[tuple[str, str]]]) -> dict[str, Any]:
        """Returns the columns that describe findings, from the kind and the words of each of their slips."""
        changes, details = [], []
        for edits in findings:
            kinds = {kind for kind, _ in edits}
            changes.append(kinds.pop() if len(kinds) == 1 else "several edits")
            details.append(", ".join(typed for _, typed in edits if typed))
        return {"change": np.array(changes, str), "detail": np.array(details, str)}

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        """Accepts every input, since the slips show only in a finding's `slips`, which `follows` checks."""
        return np.ones(len(x), bool)


class Retyping(SlipWalk):
    """Makes the slips in the tokens themselves, which are words or characters."""

    slips: Slips

    def name_kinds(self) -> tuple[str, ...]:
        return self.slips.kinds

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> Walk:
        return Walk(*[jnp.zeros(seeds.shape, jnp.int32)] * 2)

    def list_choices(self, seeds: Batch, memory: Any) -> tuple[Bool[Array, "b length codes"], Tokens, Array]:
        tokens = seeds.astype(jnp.int32)
        return self.slips.allowed(tokens), *self.slips.words(tokens)

    def changes(self, domain: Domain, seeds: Batch, codes: Array) -> Batch:
        return self.slips(seeds.astype(jnp.int32), codes.astype(jnp.int32)).astype(jnp.float32) - seeds

    def render(self, domain: Domain, seeds: Batch, change: Batch, memory: Walk) -> Batch:
        return self.changes(domain, seeds, memory.tried)

    def describe(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return self.tabulate_slips(
            list(map(self.slips.describe, tokens[own > 0].tolist(), own[own > 0].tolist()))
            for tokens, own in zip(domain.arrange(seeds).astype(int), columns["slips"], strict=True)
        )

    def follows(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Flags:
        tokens, codes = jnp.asarray(domain.arrange(seeds), jnp.int32), columns["slips"]
        allowed, (word, words) = np.asarray(self.slips.allowed(tokens)), self.slips.words(tokens)
        known = (allowed & (np.arange(1, allowed.shape[2] + 1) == codes[..., None])).any(axis=2)
        slipped = [own[row > 0] for own, row in zip(np.asarray(word), codes, strict=True)]
        within = np.array([len(set(own)) == len(own) for own in slipped], bool)
        within &= (codes > 0).sum(axis=1) <= np.asarray(self.limit(words))
        same = domain.arrange(columns["x"]) == domain.view(seeds) + remake_changes(self, domain, seeds, codes)
        return within & (same & (known | (codes == 0))).all(axis=1)
