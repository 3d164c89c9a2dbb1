"""Outputs that score each token at each step."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Array, Float

from jaxcov.core.task_names import CTC, NEXT_TOKEN, SEQUENCE
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.data.labels import sequence_targets
from jaxcov.graph.trace import Trace
from jaxcov.tasks.base import Task
from jaxcov.tasks.decoding import Decoder, Tokens


@dataclass(frozen=True)
class Sequences(Task):
    """The answer is a sequence. The only margin is the loss, which does not tell how far a failure is."""

    sequential = True
    gap = "a rise in the word error rate"

    decoder: Any = None  # a `Decoder`, once the task is bound to a model

    def bound(self, decoder: Decoder, probabilities: bool) -> Task:
        return type(self)(decoder)

    def targets(self, data: Dataset, outputs: int | None) -> Rows:
        return sequence_targets(data, self.name)

    def answers(self, trace: Trace) -> Tokens:
        return self.decoder.decode(trace)

    def training_loss(self, trace: Trace, targets: Tokens) -> Float[Array, ""]:
        return self.decoder.loss(trace, targets).mean()

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        return self.decoder.loss(trace, expected.tokens)


class NextToken(Sequences):
    """The model is a language model, which predicts the token after each one."""

    name = NEXT_TOKEN
    predicts_next = True
    own_tokens = ("<eos>",)
    gap = "a rise in perplexity, as a share,"


class Writing(Sequences):
    """The answer is the best token of each step, up to the end token."""

    name = SEQUENCE
    has_end = True
    own_tokens = ("<eos>",)


class Transcription(Sequences):
    """The answer is the best token of each step, with repeats merged and blanks dropped."""

    name = CTC
    has_blank = True
    own_tokens = ("<blank>",)
