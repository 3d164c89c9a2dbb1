"""How good a model's sequences are, by the task's own measures: perplexity, word error rate and BLEU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxcov.core.errors import InputError
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.planning.inputs import Inputs
from jaxcov.search.driver import Round

Tokens = Int[np.ndarray, "rows length"]


def spelt(inputs: Inputs, tokens: Int[np.ndarray, " length"]) -> str:
    """Returns an answer or a label as text or, without a vocabulary, as its tokens' numbers."""
    vocabulary = inputs.models[0].output_vocabulary
    return (
        vocabulary.decode(tokens) if vocabulary else " ".join(map(str, tokens[tokens != NO_TOKEN].tolist()))
    )


def perplexity(each: Float[np.ndarray, " rows"], targets: Tokens) -> float:
    """Returns exp(total cross-entropy / tokens), from each row's own perplexity."""
    if (targets == NO_TOKEN).all():
        raise InputError("no token of the data is followed by another, so there is nothing to predict")
    return float(np.exp(np.average(np.log(each), weights=(targets != NO_TOKEN).sum(axis=1))))


def error_rates(references: Sequence[str], answers: Sequence[str]) -> dict[str, float]:
    """Edits over the references' length, in words and in characters."""
    import jiwer  # slow to import

    return {name: float(getattr(jiwer, name)(list(references), list(answers))) for name in ("wer", "cer")}


def bleu(references: Sequence[str], answers: Sequence[str]) -> dict[str, float]:
    """Returns the whole corpus's BLEU on words and on characters, from 0 to 1 and not smoothed."""
    from sacrebleu.metrics import BLEU  # slow to import

    def score(unit: str) -> float:
        metric = BLEU(tokenize=unit, smooth_method="none", force=True)
        return metric.corpus_score(list(answers), [list(references)]).score / 100

    return {"bleu": score("none"), "character_bleu": score("char")}


class Quality:
    """Compares the seeds with their tests. A seed's test is its first finding, its last change, or itself."""

    def __init__(self, inputs: Inputs, answers: Shaped[np.ndarray, "rows models ..."]) -> None:
        self.inputs, self.before, self.after = inputs, answers[:, 0], answers[:, 0].copy()
        self.failing = np.zeros(len(answers), bool)

    def add(self, result: Round) -> None:
        for part, fails in ((result.tested, False), (result.findings, True)):
            if part is not None:
                rows, first = np.unique(part["seed_row"] - self.inputs.data.first_row, return_index=True)
                new = ~self.failing[rows] & np.isfinite(part["got"][first]).all(
                    axis=tuple(range(1, part["got"].ndim))
                )
                self.after[rows[new]] = part["got"][first[new], 0]
                self.failing[rows] |= fails

    def _measures(self, answers: np.ndarray) -> dict[str, float]:
        labels: Any = self.before if self.inputs.data.y is None else self.inputs.data.y
        if self.inputs.meaning.predicts_next:
            return {"perplexity": perplexity(answers, labels)}
        texts = [[spelt(self.inputs, row) for row in rows] for rows in (labels, answers)]
        return error_rates(*texts) | bleu(*texts)

    def report(self) -> dict[str, dict[str, float | None]]:
        before, after = self._measures(self.before), self._measures(self.after)
        pairs = {name: {"seeds": before[name], "tests": after[name]} for name in before}
        return {
            name: {k: v if np.isfinite(v) else None for k, v in pair.items()} for name, pair in pairs.items()
        }
