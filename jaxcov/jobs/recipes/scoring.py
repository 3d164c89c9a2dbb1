"""Scores a trained model on the test split."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import Batch
from jaxcov.core.files import PathLike
from jaxcov.graph.model import Model
from jaxcov.planning.accuracy import clean_scores
from jaxcov.planning.inputs import load_inputs
from jaxcov.search.transcripts import Perplexity, Reference
from jaxcov.training.training import targets

_ROWS = 16  # of a batch, in which a language model makes 10,000 scores for each step
_SPELT = {"rmse": "RMSE", "wer": "WER"}


class Score(NamedTuple):
    measure: str
    value: float
    rows: int

    def __str__(self) -> str:
        value = f"{self.value:.2%}" if self.measure in ("accuracy", "WER") else f"{self.value:.4g}"
        return f"{self.measure} {value} on {self.rows:,} held-out rows"


@jax.jit
def _answer(subject: BoundModel, x: Batch, y: Array) -> Array:
    trace = subject(x)
    if subject.decoder and subject.meaning.predicts_next:
        return Perplexity(decoder=subject.decoder, labelled=True, max_gap=0).baseline(
            trace, Reference(y, None)
        )
    return subject.meaning.answers(trace)


def score_held_out(trained: Model, source: PathLike) -> Score:
    inputs = load_inputs([trained], source, None, {"split": "test"})
    data, domain, subject = inputs.data, inputs.inferred.domain, jax.device_put(inputs.subjects[0])
    y, rows = targets(subject, data), np.arange(len(data))
    batches = np.resize(rows, (-(-len(rows) // _ROWS), _ROWS))
    got = np.concatenate([_answer(subject, domain.view(data.take(some)), y[some]) for some in batches])
    scores = clean_scores(inputs, rows, got[rows, None])
    return Score(_SPELT.get(scores.measure, scores.measure), scores.values[0], scores.rows)
