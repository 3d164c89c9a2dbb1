"""The attack for text that keeps its meaning: it tries one slip a step, and keeps it if the margin rises."""

from collections.abc import Mapping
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


class Retyping(Attack):
    """A text has one slip in a word at most, and in `max_edits` of its words at most, or in two."""

    blind = True
    drops = 16

    slips: Slips
    max_edits: float

    @property
    def most_attempts(self) -> int:
        return _ATTEMPTS

    def bound(self, domain: Domain) -> str:
        return f"{', '.join(self.slips.kinds)}; in at most {self.max_edits:.0%} of a text's words, or in 2"

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        steps = number.__array_namespace__().minimum(_STEPS * (number + 1), most_steps)
        return super().plan(number, most_steps, rivals)._replace(steps=steps)

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> Walk:
        return Walk(*[jnp.zeros(seeds.shape, jnp.int32)] * 2)

    def _limit(self, words: Int[Array, " b"]) -> Float[Array, " b"]:
        return jnp.maximum(jnp.floor(self.max_edits * words.astype(jnp.float32) + 1e-4), 2)

    def _proposed(self, keys: Array, tokens: Tokens, kept: Codes) -> tuple[Codes, Bool[Array, " b"]]:
        """Returns the codes with a new slip, which ousts another at the limit, and whether one exists."""
        allowed, (word, words) = self.slips.allowed(tokens), self.slips.words(tokens)
        allowed &= jnp.arange(1, allowed.shape[2] + 1)[None, None] != kept[..., None]
        place, code = jnp.divmod(
            _one_in_each(keys, allowed.reshape(len(tokens), -1))[:, None], allowed.shape[2]
        )
        places = jnp.arange(tokens.shape[1])[None]
        others = jnp.where(word == jnp.take_along_axis(word, place, axis=1), 0, kept)
        full = (others > 0).sum(axis=1).astype(jnp.float32) >= self._limit(words)
        ousted = full[:, None] & (places == _one_in_each(hashing.mixed(keys), others > 0)[:, None])
        return jnp.where(places == place, code + 1, jnp.where(ousted, 0, others)), allowed.any(axis=(1, 2))

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        kept = select_rows(improved, slots.memory.tried, slots.memory.kept)
        keys = hashing.folded(slots.key[:, 0], slots.steps)
        tried, possible = self._proposed(keys, slots.seed.astype(jnp.int32), kept)
        # A slot that fails must remember the codes that it failed with.
        walk = Walk(kept, select_rows(slots.fails, slots.memory.tried, tried))
        move = running(slots, slots.change, walk)
        return move._replace(status=jnp.where(possible, move.status, STALLED))

    def changes(self, domain: Domain, seeds: Batch, codes: Array) -> Batch:
        return self.slips(seeds.astype(jnp.int32), codes.astype(jnp.int32)).astype(jnp.float32) - seeds

    def vectors(self, change: Batch, memory: Walk) -> Codes:
        return memory.tried

    def hold(self, vectors: Vectors, change: Batch, memory: Walk) -> tuple[Batch, Walk]:
        return change, memory._replace(tried=vectors)

    def render(self, domain: Domain, seeds: Batch, change: Batch, memory: Walk) -> Batch:
        return self.changes(domain, seeds, memory.tried)

    def record(self, memory: Walk) -> dict[str, Array]:
        return {"slips": memory.tried}

    def describe(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
        codes, changes, details = columns["slips"], [], []
        for tokens, own in zip(domain.arrange(seeds).astype(int), codes, strict=True):
            edits = list(map(self.slips.describe, tokens[own > 0].tolist(), own[own > 0].tolist()))
            kinds = {kind for kind, _ in edits}
            changes.append(kinds.pop() if len(kinds) == 1 else "several edits")
            details.append(", ".join(typed for _, typed in edits if typed))
        return {"change": np.array(changes, str), "detail": np.array(details, str)}

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        """Accepts every input, since the slips show only in a finding's `slips`, which `follows` checks."""
        return np.ones(len(x), bool)

    def follows(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Flags:
        tokens, codes = jnp.asarray(domain.arrange(seeds), jnp.int32), columns["slips"]
        allowed, (word, words) = np.asarray(self.slips.allowed(tokens)), self.slips.words(tokens)
        known = (allowed & (np.arange(1, allowed.shape[2] + 1) == codes[..., None])).any(axis=2)
        slipped = [own[row > 0] for own, row in zip(np.asarray(word), codes, strict=True)]
        within = np.array([len(set(own)) == len(own) for own in slipped], bool)
        within &= (codes > 0).sum(axis=1) <= np.asarray(self._limit(words))
        same = domain.arrange(columns["x"]) == domain.view(seeds) + remake_changes(self, domain, seeds, codes)
        return within & (same & (known | (codes == 0))).all(axis=1)
