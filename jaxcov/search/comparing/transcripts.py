"""Oracles that compare two models which answer with a sequence."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcov.graph.trace import Trace
from jaxcov.search.oracles import Margin
from jaxcov.search.transcripts import Perplexity, WordErrors


class DifferentWords(WordErrors):
    """Fails an input if the second answer's word error rate, against the first, is above `max_gap`."""

    kind = "disagreement"

    def answers(self, traces: Sequence[Trace], expected: Any = None) -> Int[Array, "b models length"]:
        return jnp.stack([self.decoder.decode(trace) for trace in traces], axis=1)

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        first = self.own(traces)._replace(baseline=0.0)
        return super().disagree(traces[1:], margin, first) & self.clear(traces[0], margin)


class DifferentPerplexities(Perplexity):
    """Fails an input if one model's perplexity lies above the other's by more than the share `max_gap`."""

    kind = "disagreement"

    def answers(self, traces: Sequence[Trace], expected: Any = None) -> Float[Array, "b models"]:
        return jnp.stack([self.baseline(trace, expected) for trace in traces], axis=1)

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        each = self.answers(traces, expected)
        return each.max(axis=1) > each.min(axis=1) * (1 + jnp.maximum(self.max_gap, 1e-3)) * (1 + margin)
