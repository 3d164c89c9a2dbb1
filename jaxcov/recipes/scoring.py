"""How well a trained model does on the test split."""

import math
from typing import NamedTuple

import jax
import jiwer
import numpy as np
from jaxtyping import Array

from jaxcov.data.domain import Batch
from jaxcov.data.inference import DomainOptions
from jaxcov.data.tasks import CLASSES, NEXT_TOKEN, NO_TOKEN, REGRESSION
from jaxcov.files import PathLike
from jaxcov.models.model import Model
from jaxcov.models.pairing import load_paired
from jaxcov.models.subject import Subject, bind, shared_domain
from jaxcov.models.training import targets

_ROWS = 16  # of a batch, in which a language model makes 10,000 scores for each step


class Score(NamedTuple):
    measure: str
    value: float
    rows: int

    def __str__(self) -> str:
        value = f"{self.value:.2%}" if self.measure in ("accuracy", "WER") else f"{self.value:.4g}"
        return f"{self.measure} {value} on {self.rows:,} held-out rows"


@jax.jit
def _answers(subject: Subject, x: Batch, y: Array) -> Array:
    """For a language model, each row's loss."""
    trace = subject(x)
    if subject.decoder:
        return subject.decoder.loss(trace, y) if subject.task == NEXT_TOKEN else subject.decoder.decode(trace)
    return trace.logits.argmax(axis=1) if subject.task == CLASSES else trace.output


def held_out(trained: Model, source: PathLike) -> Score:
    (model,), data = load_paired([trained], source, None, {}, {"split": "test"})
    domain = shared_domain(data, model.graph, model.preprocessing, DomainOptions()).domain
    subject = jax.device_put(bind(model, domain, str(model.task)))
    y, batches = targets(subject, data), np.resize(np.arange(len(data)), (-(-len(data) // _ROWS), _ROWS))
    got = np.concatenate([_answers(subject, domain.view(data.take(rows)), y[rows]) for rows in batches])
    got = got[: len(data)]
    if model.task == CLASSES:
        return Score("accuracy", float((got == y).mean()), len(y))
    if model.task == REGRESSION:
        return Score("RMSE", math.sqrt(np.square(got - y).mean()), len(y))
    if model.task == NEXT_TOKEN:
        return Score("perplexity", math.exp(got.sum(dtype=float) / (y != NO_TOKEN).sum()), len(y))
    assert model.output_vocabulary
    said, heard = (list(map(model.output_vocabulary.decode, rows)) for rows in (y, got))
    return Score("WER", jiwer.wer(said, heard), len(y))
