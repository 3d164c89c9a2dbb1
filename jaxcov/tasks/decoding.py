"""Decodes the scores for each token at each step into a sequence, and gives the loss of a target."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.task import TaskTraits, find_task
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.graph.trace import Trace

Tokens = Int[Array, "b _length"]  # filled up with NO_TOKEN


def compact(rows: Array, kept: Bool[Array, "b length"], fill: Any) -> Array:
    """Moves the `kept` entries of each row to its front, in their order, and fills the rest."""
    places = jnp.where(kept, kept.cumsum(axis=1) - 1, kept.shape[1])
    return jnp.full_like(rows, fill).at[jnp.arange(len(rows))[:, None], places].set(rows, mode="drop")


def fit_length(tokens: Tokens, length: int) -> Tokens:
    """Cuts or pads the rows to this length."""
    missing = max(length - tokens.shape[1], 0)
    return jnp.pad(tokens[:, :length], ((0, 0), (0, missing)), constant_values=NO_TOKEN)


class Decoder(NamedTuple):
    """Decodes the output of a sequential task. It is greedy: each step gives its best token."""

    task: str
    tokens: int  # how many there are
    end: int | None = None
    padding: int | None = None
    blank: int | None = None
    space: int | None = None  # between words; None if each token is a word

    @property
    def traits(self) -> TaskTraits:
        return find_task(self.task)

    def scores(self, trace: Trace) -> Float[Array, "b steps tokens"]:
        return trace.logits.reshape(len(trace.logits), -1, self.tokens)

    def read(self, trace: Trace) -> Bool[Array, "b steps"]:
        """Flags the steps that decide the answer."""
        best = self.scores(trace).argmax(axis=2)
        real = jnp.ones(best.shape, bool) if trace.answered is None else trace.answered != 0
        if self.traits.has_end and self.end is not None:
            ends = real & (best == self.end)
            return real & (ends.cumsum(axis=1) - ends == 0)
        return real

    def _best_tokens(self, trace: Trace) -> tuple[Tokens, Bool[Array, "b steps"]]:
        """Returns each step's best token, and whether it is part of the answer."""
        best, kept = self.scores(trace).argmax(axis=2).astype(jnp.int32), self.read(trace)
        if self.traits.predicts_next:
            return best, kept
        for silent in (self.end, self.padding, self.blank):
            kept &= True if silent is None else best != silent
        if self.traits.has_blank:
            kept &= best != jnp.pad(best[:, :-1], ((0, 0), (1, 0)), constant_values=NO_TOKEN)
        return best, kept

    def decode(self, trace: Trace) -> Tokens:
        return compact(*self._best_tokens(trace), NO_TOKEN)

    def word_starts(self, trace: Trace) -> Bool[Array, "b steps"]:
        best, kept = self._best_tokens(trace)
        if self.space is None:
            return kept
        letters = kept & (best != self.space)
        count = letters.cumsum(axis=1)
        return letters & (count == 1 + lax.cummax(jnp.where(kept & ~letters, count, 0), axis=1))

    def step_targets(self, targets: Tokens, steps: int) -> Tokens:
        """Returns the token that each step should give."""
        targets = fit_length(targets, steps)
        if not self.traits.has_end or self.end is None:
            return targets
        after = jnp.arange(steps)[None] == (targets != NO_TOKEN).sum(axis=1, keepdims=True)
        return jnp.where(after, self.end, targets)

    def loss(self, trace: Trace, targets: Tokens) -> Float[Array, " b"]:
        """Returns each row's summed cross-entropy, or its CTC loss."""
        scores = self.scores(trace)
        if self.traits.has_blank:
            import optax  # slow to import

            silent, absent = (1.0 - flags for flags in (self.read(trace), targets != NO_TOKEN))
            return optax.ctc_loss(scores, silent, jnp.maximum(targets, 0), absent, blank_id=self.blank)
        targets = self.step_targets(targets, scores.shape[1])
        own = jnp.where(jnp.arange(self.tokens) == targets[..., None], scores, 0).sum(axis=2)
        return jnp.where(targets != NO_TOKEN, jax.nn.logsumexp(scores, axis=2) - own, 0).sum(axis=1)
