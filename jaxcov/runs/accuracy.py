"""The check of clean accuracy that comes before a search, since wrong preprocessing fails silently."""

from typing import NamedTuple

import numpy as np

from jaxcov.data.labels import class_labels, target_values
from jaxcov.errors import InputError
from jaxcov.models.subject import CLASSES
from jaxcov.runs.plan import Plan
from jaxcov.search.judge import Judge

_MOST_ROWS = 1000
_LEAST_ROWS = 20  # with fewer, a good model can look like chance


class Scores(NamedTuple):
    measure: str  # "accuracy" or "rmse"
    values: list[float]  # by model
    rows: int


def clean_scores(plan: Plan, judge: Judge) -> Scores | None:
    """On evenly spaced seeds, if they have labels."""
    data = plan.data
    if data.y is None:
        return None
    rows = np.linspace(0, len(data) - 1, min(len(data), _MOST_ROWS)).astype(int)
    answers = judge(data.take(rows), 0)[0].answers
    if plan.task == CLASSES:
        return Scores(
            "accuracy", (answers == class_labels(data)[rows, None]).mean(axis=0).tolist(), len(rows)
        )
    errors = answers.reshape(len(rows), len(plan.models), -1).astype(float) - target_values(data)[rows, None]
    return Scores("rmse", np.sqrt(np.square(errors).mean(axis=(0, 2))).tolist(), len(rows))


def require_skill(plan: Plan, scores: Scores | None) -> None:
    if scores is None or scores.measure != "accuracy":
        return
    chance, least = 1 / plan.search.subjects[0].classes, plan.options.min_accuracy
    if least is None:
        least = chance + 0.1 * (1 - chance) if scores.rows >= _LEAST_ROWS else 0
    for name, accuracy in zip(plan.names, scores.values, strict=True):
        if accuracy < least:
            raise InputError(
                f"{name} gets {accuracy:.1%} of the seeds right, below {least:.1%} (chance is {chance:.1%}). "
                "The likely cause is preprocessing: check --divide, --mean, --std and --bgr. "
                "To search all the same, give --min_accuracy=0"
            )
