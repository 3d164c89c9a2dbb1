"""Marks the words in which a finding's transcript differs from the right one."""

from typing import Any

import numpy as np

from jaxcov.data.tokens.vocabulary import Vocabulary
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.quality import error_rates
from jaxcov.reporting.html.page import Marked
from jaxcov.reporting.listing import diff_tokens
from jaxcov.reporting.showing import describe_answers
from jaxcov.store.folder import Part


def draw(inputs: Inputs, finding: Part, change: list[Any]) -> list[Any]:
    right, *_, heard = describe_answers(inputs, finding, 0)
    words = Vocabulary(tuple({*right.split(), *heard.split()}))
    old, new = (np.array([words.numbers[word] for word in text.split()], int) for text in (right, heard))
    stretches, baseline = list(diff_tokens(old, new, words, None)), finding.get("baseline", np.zeros(0))
    if len(old) and baseline.shape == (1,):
        rate = error_rates([right], [heard])["wer"]
        stretches.append((f" (word error rate {baseline[0]:.0%} → {rate:.0%})", "", ""))
    return [*change, Marked(stretches)]
