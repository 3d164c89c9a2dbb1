"""Oracles for models that answer with a sequence. Each compares the task's own measure with the seed's."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.core.errors import InputError
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Dataset
from jaxcov.graph.trace import Trace
from jaxcov.search.gradient.edits import edit_distance, hash_words, number_words
from jaxcov.search.oracles import Margin, Oracle
from jaxcov.tasks.decoding import Decoder, Tokens, fit_length


class Reference(NamedTuple):
    """The sequence that an answer is compared with, and how the seed compared."""

    tokens: Int[Any, "b length"]  # the label or, without one, the answer to the seed
    baseline: Any  # what else the seed sets; each oracle says


def _flag_among(wanted: Tokens, held: Tokens) -> Bool[Array, "b length"]:
    return (wanted[..., None] == held[:, None]).any(axis=2) & (wanted != NO_TOKEN)


class SequenceOracle(Oracle):
    """An oracle that judges one model's sequence against a baseline, which the seed sets."""

    kind = "changed"

    decoder: Decoder = struct.field(pytree_node=False)
    labelled: bool = struct.field(pytree_node=False)

    def answers(self, traces: Sequence[Trace], expected: Any = None) -> Int[Array, "b models length"]:
        return self.decoder.decode(traces[0])[:, None]

    def odd_model(self, answers: Shaped[np.ndarray, "b models ..."]) -> Int[np.ndarray, " b"]:
        return np.full(len(answers), -1)

    def labels(self, data: Dataset, outputs: int) -> Int[np.ndarray, "rows length"]:
        if data.y is not None and self.labelled:
            return data.y.astype(np.int32)
        return np.broadcast_to(np.int32(NO_TOKEN), (len(data), outputs // self.decoder.tokens))

    def given(self, data: Dataset, outputs: int) -> Reference:
        return Reference(self.labels(data, outputs), np.zeros(len(data), np.float32))

    def own(self, traces: Sequence[Trace]) -> Reference:
        return Reference(self.decoder.decode(traces[0]), ())

    def expectation(self, traces: Sequence[Trace], given: Reference) -> Reference:
        given = given if self.labelled else given._replace(tokens=self.own(traces).tokens)
        return given._replace(baseline=self.baseline(traces[0], given))

    @abc.abstractmethod
    def baseline(self, seed: Trace, given: Reference) -> Array: ...

    def columns(self, expected: Reference) -> dict[str, np.ndarray]:
        return {"expected": expected.tokens, "baseline": expected.baseline}

    def stored(self, columns: Mapping[str, np.ndarray]) -> Reference:
        return Reference(columns["expected"], columns["baseline"])

    def words(self, tokens: Tokens) -> Tokens:
        return hash_words(tokens, self.decoder.space)

    def clear(self, trace: Trace, margin: Margin) -> Bool[Array, " b"]:
        """Flags the answers in which no step is a near tie."""
        scores = self.decoder.scores(trace)
        slack = margin[:, None, None] * jnp.maximum(jnp.abs(scores).max(axis=2, keepdims=True), 1)
        rivals = (scores > scores.max(axis=2, keepdims=True) - slack).sum(axis=2)
        return ((rivals <= 1) | ~self.decoder.read(trace)).all(axis=1)


class WordErrors(SequenceOracle):
    """Fails an input whose word error rate lies more than `max_gap` above the seed's."""

    max_gap: float

    def baseline(self, seed: Trace, given: Reference) -> Float[Array, " b"]:
        right = self.words(given.tokens)
        errors = edit_distance(right, self.words(self.decoder.decode(seed)))
        return (errors / jnp.maximum((right != NO_TOKEN).sum(axis=1), 1)).astype(jnp.float32)

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        rise = self.baseline(traces[0], expected) - expected.baseline
        return (rise > self.max_gap + 1e-6) & self.clear(traces[0], margin)


class LostCorrection(SequenceOracle):
    """Fails an input if its answer lacks a word that the model corrected in the seed."""

    def given(self, data: Dataset, outputs: int) -> Reference:
        x = data.take(slice(None)).astype(np.int32)
        typed = jax.jit(self.words)(np.where(x == self.decoder.padding, NO_TOKEN, x))
        return Reference(self.labels(data, outputs), np.asarray(typed))

    def baseline(self, seed: Trace, given: Reference) -> Tokens:
        said, typed = self.words(self.decoder.decode(seed)), given.baseline
        corrected = _flag_among(said, self.words(given.tokens)) & ~_flag_among(said, typed)
        return fit_length(jnp.where(corrected, said, NO_TOKEN), typed.shape[1])

    def exposed(self, seed: Trace, expected: Reference, x: Tokens) -> Bool[Array, "b length"]:
        """Flags the tokens of the words that the model corrected, as far as that can be told."""
        typed, said = self.words(x), self.words(self.decoder.decode(seed))
        changed = ~_flag_among(typed, said) & ~_flag_among(typed, self.words(expected.tokens))
        # Where the answer has as many words, each stands for the one in its place.
        in_step = ((typed != NO_TOKEN).sum(axis=1) == (said != NO_TOKEN).sum(axis=1))[:, None]
        changed &= ~in_step | (expected.baseline != NO_TOKEN)
        places = number_words(x, self.decoder.space)
        own = jnp.take_along_axis(changed, jnp.maximum(places, 0), axis=1) & (places >= 0)
        return own & (expected.baseline != NO_TOKEN).any(axis=1, keepdims=True)

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        kept = _flag_among(expected.baseline, self.words(self.decoder.decode(traces[0])))
        return (~kept & (expected.baseline != NO_TOKEN)).any(axis=1) & self.clear(traces[0], margin)


class Perplexity(SequenceOracle):
    """Fails an input whose perplexity, on the seed's targets, rises by more than the share `max_gap`."""

    max_gap: float

    def answers(self, traces: Sequence[Trace], expected: Any = None) -> Float[Array, "b models"]:
        return self.baseline(traces[0], expected)[:, None]

    def baseline(self, seed: Trace, given: Reference) -> Float[Array, " b"]:
        count = jnp.maximum((given.tokens != NO_TOKEN).sum(axis=1), 1)
        return jnp.exp(jnp.minimum(self.decoder.loss(seed, given.tokens) / count, 80))

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        # The seed's own two evaluations may differ by rounding.
        least = expected.baseline * (1 + jnp.maximum(self.max_gap, 1e-3)) * (1 + margin)
        return self.baseline(traces[0], expected) > least


class ReachedPhrase(SequenceOracle):
    """Fails an input whose answer is the attacker's phrase: `phrase`, or else another seed's label."""

    kind = "targeted"

    phrase: Int[Any, " length"] | None

    def given(self, data: Dataset, outputs: int) -> Reference:
        labels = self.labels(data, outputs)
        if self.phrase is not None:
            return Reference(labels, np.broadcast_to(self.phrase, (len(data), len(self.phrase))))
        changes = np.flatnonzero((labels != np.roll(labels, 1, axis=0)).any(axis=1))
        if not len(changes):
            raise InputError("give --phrase, since the seeds have no other labels to aim at")
        following = changes[np.searchsorted(changes, np.arange(len(data)), side="right") % len(changes)]
        return Reference(labels, labels[following])

    def baseline(self, seed: Trace, given: Reference) -> Tokens:
        return given.baseline

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        phrase, said, right = map(
            self.words, (expected.baseline, self.decoder.decode(traces[0]), expected.tokens)
        )
        reached = (edit_distance(phrase, said) == 0) & (edit_distance(phrase, right) > 0)
        return reached & self.clear(traces[0], margin)
