"""A language model with a real tokenizer. It is judged on the part of a text that no change has touched."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.task_names import NEXT_TOKEN, NO_TOKEN
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.data.labels import sequence_targets
from jaxcov.graph.trace import Trace
from jaxcov.tasks.arrays import ArrayTask, ExpectedAnswer, JudgedAnswer
from jaxcov.tasks.decoding import compact

Answers = Float[Any, "b steps 4"]  # the fields of `TokenPredictions` along the last axis

SURE = 0.8  # the probability from which a model is held to its next token

_USUAL_GAP = 0.5
_LEAST_GAP = 1e-3  # two evaluations of one seed differ by rounding
_FAR = 1e4  # a margin that no logit reaches


class TokenPredictions(NamedTuple):
    """What a model says after each token. The last token comes first, so a typo shifts no later one."""

    following: Any  # the text's next token, or NO_TOKEN after its end
    log_p: Any  # of that token
    best: Any  # the likeliest token, or NO_TOKEN for padding
    best_log_p: Any

    @classmethod
    def of(cls, answers: Float[Any, "*rows 4"]) -> "TokenPredictions":
        return cls(*(answers[..., field] for field in range(4)))


@dataclass(frozen=True)
class Continuation(ArrayTask, registered=False):
    """The first half of a text is the prompt, which may change, and the second its continuation.

    An input fails if the continuation's perplexity rises by more than the share --max_gap. It also fails if
    the model was sure of a next token there and was right, or was sure at the text's end, and now prefers
    another. A typo's own improbability never counts.
    """

    name = NEXT_TOKEN
    needs = "a score for each token at each step"
    measure = "perplexity"
    gap = "a change of a sure next token, or a rise in the continuation's perplexity, as a share,"
    score_is_share = False
    held_to_labels = False
    predicts_next = True

    padding: int = NO_TOKEN

    def suits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2

    def count_kept(self, tokens: Any) -> Any:
        return tokens // 2

    def targets(self, data: Dataset, outputs: int | None) -> Rows:
        return sequence_targets(data, self.name)

    def _pick(self, trace: Trace, tokens: Int[Array, "b steps"]) -> Float[Array, "b steps"]:
        return jnp.take_along_axis(self.unflatten(trace.logits), tokens[..., None], axis=2)[..., 0]

    def answers(self, trace: Trace) -> Answers:
        scores, real = self.unflatten(trace.logits), trace.tokens != self.padding
        following = jnp.where(real, trace.tokens, NO_TOKEN)[:, 1:]
        following, total = (
            jnp.pad(following, ((0, 0), (0, 1)), constant_values=NO_TOKEN),
            jax.nn.logsumexp(scores, 2),
        )
        log_p = jnp.where(following == NO_TOKEN, 0, self._pick(trace, following) - total)
        fields = zip(
            (following, log_p, scores.argmax(2), scores.max(2) - total), (NO_TOKEN, 0) * 2, strict=True
        )
        return jnp.stack(
            [compact(x[:, ::-1].astype(jnp.float32), real[:, ::-1], fill) for x, fill in fields], 2
        )

    def flag_judged(self, seed: TokenPredictions) -> tuple[Bool[Any, "b steps"], Bool[Any, "b steps"]]:
        """Flags the predictions of the continuation's tokens, and those that the model must repeat."""
        kept = self.count_kept((seed.best != NO_TOKEN).sum(axis=1, keepdims=True))
        is_late, is_last = np.arange(seed.best.shape[1])[None] <= kept, seed.following == NO_TOKEN
        is_sure = (seed.best_log_p > math.log(SURE)) & (seed.best != NO_TOKEN)
        return is_late & ~is_last, is_late & is_sure & (is_last | (seed.best == seed.following))

    def measure_surprise(self, answers: Answers, seed: Answers) -> Float[Any, " b"]:
        """Returns the logarithm of the continuation's perplexity."""
        kept = self.flag_judged(TokenPredictions.of(seed))[0].astype(np.float32)
        return -(TokenPredictions.of(answers).log_p * kept).sum(axis=1) / kept.sum(axis=1).clip(1)

    def error(self, answers: Answers, expected: ExpectedAnswer) -> Float[Any, " b"]:
        seed = expected.answer
        return self.measure_surprise(answers, seed) - self.measure_surprise(seed, seed)

    def usual_gap(self, calibration: Any) -> float:
        return _USUAL_GAP

    def score(self, answers: Float[np.ndarray, "rows steps 4"], targets: Any, calibration: Any) -> float:
        """Returns the perplexity of the whole texts."""
        said = TokenPredictions.of(answers.astype(float))
        with np.errstate(over="ignore", invalid="ignore"):
            return float(np.exp(-said.log_p.sum() / (said.following != NO_TOKEN).sum()))

    def _measure_lead(self, trace: Trace, seed: TokenPredictions) -> Float[Array, " b"]:
        """Returns the largest lead of another token over one that the model must repeat."""
        scores, real = self.unflatten(trace.logits), trace.tokens != self.padding
        from_end = real.sum(axis=1, keepdims=True) - real.cumsum(axis=1)
        held = jnp.where(self.flag_judged(seed)[1], seed.best, NO_TOKEN).astype(jnp.int32)
        held = jnp.where(real, jnp.take_along_axis(held, from_end, axis=1, mode="clip"), NO_TOKEN)
        rival = jnp.where(jnp.arange(scores.shape[2])[None, None] == held[..., None], -jnp.inf, scores).max(2)
        return jnp.where(held == NO_TOKEN, -_FAR, rival - self._pick(trace, held)).max(axis=1)

    def rivals(self, outputs: int) -> int:
        return 2

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b 2"]:
        """Returns the margins of the perplexity and of a next token. A changed continuation has neither."""
        answers, seed = self.answers(trace), TokenPredictions.of(expected.answer)
        is_touched = self.flag_judged(seed)[0] & (TokenPredictions.of(answers).following != seed.following)
        rise = self.error(answers, expected) - jnp.log1p(jnp.maximum(max_gap, _LEAST_GAP))
        margins = jnp.stack([rise, self._measure_lead(trace, seed)], axis=1)
        return jnp.where(is_touched.any(axis=1, keepdims=True), -_FAR, margins)

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        return self.error(self.answers(trace), expected)

    def fails(self, trace: Trace, expected: ExpectedAnswer, max_gap: Any, tie: Any) -> Bool[Array, " b"]:
        size = jnp.maximum(jnp.abs(self._pick(trace, trace.tokens)).max(axis=1), 1)
        return self.margins(trace, expected, max_gap).max(axis=1) > tie * size

    def find_lost(self, judged: JudgedAnswer) -> int | None:
        """Returns the place of the first prediction that the model has not repeated, if there is one."""
        seed, got = TokenPredictions.of(judged.expected.answer[None]), TokenPredictions.of(judged.got[None])
        lost = np.flatnonzero(self.flag_judged(seed)[1] & (got.best != seed.best) & (got.best != NO_TOKEN))
        return int(lost[-1]) if len(lost) else None

    def describe_finding(self, judged: JudgedAnswer) -> tuple[str, str]:
        seed, lost = judged.expected.answer, self.find_lost(judged)

        def describe(answer: np.ndarray) -> str:
            said = f"perplexity {np.exp(self.measure_surprise(answer[None], seed[None])[0].clip(max=80)):.4g}"
            if lost is None:
                return said
            own = TokenPredictions.of(answer[lost])
            return f"{said}, next token {spell_token(judged.data, own.best)} ({np.exp(own.best_log_p):.0%})"

        return describe(seed), describe(judged.got)

    def name_fault(self, judged: JudgedAnswer) -> tuple[str, str]:
        if self.find_lost(judged) is None:
            return "the seed's perplexity", "higher"
        return "the seed's next token", "another"


def spell_token(data: Dataset, token: Any) -> str:
    """Returns a token in quotation marks, which show its space."""
    known, number = data.vocabulary, int(token)
    if known is None or not 0 <= number < len(known):
        return f"<{number}>"
    return repr(known.decode([number]) or known.tokens[number])
