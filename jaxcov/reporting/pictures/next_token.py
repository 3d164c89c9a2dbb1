"""Shows the tokens of a continuation whose probability a finding has lowered most."""

from typing import Any

import numpy as np

from jaxcov.core.task_names import NO_TOKEN
from jaxcov.planning.inputs import Inputs
from jaxcov.reporting.html.page import Table
from jaxcov.reporting.showing import read_answers
from jaxcov.store.folder import Part
from jaxcov.tasks.continuation import Continuation, TokenPredictions, spell_token

_MOST_TOKENS = 4


def draw(inputs: Inputs, finding: Part, change: list[Any]) -> list[Any]:
    if not isinstance(task := inputs.meaning, Continuation):
        return change
    judged = read_answers(inputs, finding, 0)[-1]
    seed, got = TokenPredictions.of(judged.expected.answer), TokenPredictions.of(judged.got)
    kept = np.flatnonzero(task.flag_judged(TokenPredictions.of(judged.expected.answer[None]))[0])
    worst, lost = (
        kept[np.argsort((got.log_p - seed.log_p)[kept])[:_MOST_TOKENS]].tolist(),
        task.find_lost(judged),
    )
    rows = []
    for place in sorted({*worst, *([] if lost is None else [lost])}, reverse=True):
        is_last = seed.following[place] == NO_TOKEN
        token = "(after the end)" if is_last else spell_token(inputs.data, seed.following[place])
        likeliest = [spell_token(inputs.data, own.best[place]) for own in (seed, got)]
        rows.append(
            [
                token,
                *likeliest,
                *("" if is_last else f"{np.exp(own.log_p[place]):.2g}" for own in (seed, got)),
            ]
        )
    header = ["next token", "likeliest before", "likeliest now", "probability before", "probability now"]
    return [*change, Table(header, rows, 3)] if rows else change
