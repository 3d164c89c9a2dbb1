"""The oracle and the margins with which `auto` compares two models. docs/comparing.md tells how."""

from typing import Any

import numpy as np

from jaxcov.methods.common import Context, changed_answer, differing_answers
from jaxcov.search.auto.attack import Attack
from jaxcov.search.auto.margin import Margin
from jaxcov.search.comparing.margins import CrossingMargin, GapMargin, PerplexityMargin
from jaxcov.search.comparing.transcripts import DifferentPerplexities, DifferentWords
from jaxcov.search.oracles import Oracle


def choose_oracle(context: Context, max_gap: Any) -> Oracle:
    """Returns the oracle that holds one model to its seed, or two models to each other."""
    subject = context.subjects[0]
    if len(context.subjects) == 1:
        return changed_answer(context, max_gap)
    if subject.decoder is None:
        return differing_answers(context, max_gap)
    if subject.meaning.predicts_next:
        return DifferentPerplexities(**vars(changed_answer(context, max_gap)))
    return DifferentWords(subject.decoder, False, max_gap)


def choose_margin(context: Context, attack: Attack, max_gap: Any, guided: bool) -> Margin:
    """Returns what an attack ascends."""
    task, subjects = context.subjects[0].meaning, context.subjects
    usual = np.array(max_gap), task, guided and not attack.blind
    if len(subjects) == 1:
        return Margin(*usual)
    if task.sequential and task.predicts_next:
        return PerplexityMargin(*usual)
    if task.continuous or (task.structured and max_gap):
        return GapMargin(*usual)
    # The gradient by the tokens is taken in the first model's embeddings.
    sloped = (
        (0,) if attack.by_tokens else tuple(i for i, each in enumerate(subjects) if not each.is_black_box)
    )
    return CrossingMargin(*usual, sloped, not attack.halvings)
