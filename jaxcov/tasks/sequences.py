"""Outputs that score each token at each step."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Array, Float

from jaxcov.data.dataset import Dataset, Rows
from jaxcov.data.labels import sequence_targets
from jaxcov.graph.trace import Trace
from jaxcov.tasks.base import Task
from jaxcov.tasks.decoding import Decoder, Tokens


@dataclass(frozen=True)
class Sequences(Task):
    """Its only margin is the loss, which does not tell how far a failure is."""

    decoder: Decoder

    def targets(self, data: Dataset, outputs: int) -> Rows:
        return sequence_targets(data, self.decoder.task)

    def answers(self, trace: Trace) -> Tokens:
        return self.decoder.decode(trace)

    def training_loss(self, trace: Trace, targets: Tokens) -> Float[Array, ""]:
        return self.decoder.loss(trace, targets).mean()

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        return self.decoder.loss(trace, expected.tokens)
