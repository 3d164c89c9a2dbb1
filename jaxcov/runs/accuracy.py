"""The check of clean accuracy, since wrong preprocessing fails silently."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from jaxcov.data.classes import check_guessed_labels
from jaxcov.data.labels import class_labels, target_values
from jaxcov.data.tasks import CLASSES, NEXT_TOKEN, SEQUENCE_TASKS
from jaxcov.errors import InputError
from jaxcov.options import SHARE, Options, option
from jaxcov.runs.inputs import Inputs
from jaxcov.runs.quality import error_rates, perplexity, spelt

CHECKED_ROWS = 1000

_LEAST_ROWS = 20  # with fewer, a good model can look like chance


@dataclass(frozen=True)
class SkillOptions(Options):
    min_accuracy: float | None = option(
        SHARE, None, "Stop if a model's accuracy on the data is lower. By default a little above chance."
    )


class Scores(NamedTuple):
    measure: str  # "accuracy", "rmse", "wer" or "perplexity"
    values: list[float]  # by model
    rows: int


def clean_scores(
    inputs: Inputs, rows: Int[np.ndarray, " rows"], answers: Shaped[np.ndarray, "rows models ..."]
) -> Scores:
    if inputs.task == CLASSES:
        return Scores(
            "accuracy", (answers == class_labels(inputs.data)[rows, None]).mean(axis=0).tolist(), len(rows)
        )
    if inputs.task in SEQUENCE_TASKS and inputs.data.y is not None:
        labels = inputs.data.y[rows]
        if inputs.task == NEXT_TOKEN:
            return Scores("perplexity", [perplexity(answers[:, 0], labels)], len(rows))
        texts = ([spelt(inputs, row) for row in each] for each in (labels, answers[:, 0]))
        return Scores("wer", [error_rates(*texts)["wer"]], len(rows))
    outputs = answers.reshape(len(rows), answers.shape[1], -1).astype(float)
    errors = outputs - target_values(inputs.data)[rows, None]
    return Scores("rmse", np.sqrt(np.square(errors).mean(axis=(0, 2))).tolist(), len(rows))


def least_accuracy(classes: int, rows: int, given: float | None) -> float:
    """By default a tenth of the way from chance to 1."""
    return (0.1 + 0.9 / classes) * (rows >= _LEAST_ROWS) if given is None else given


def require_skill(inputs: Inputs, scores: Scores | None, least: float | None) -> None:
    if scores and scores.measure == "wer":
        least = 0.05 * (scores.rows >= _LEAST_ROWS) if least is None else least
        if (right := max(1 - scores.values[0], 0)) < least:
            raise InputError(
                f"{inputs.names[0]} gets {right:.1%} of the words right, below {least:.1%}. Check the "
                "vocabulary, --task and --sample_rate. To go on all the same, give --min_accuracy=0"
            )
    if scores is None or scores.measure != "accuracy":
        return
    if least is None and scores.rows >= _LEAST_ROWS:
        check_guessed_labels(inputs.data, max(scores.values))
    chance = 1 / inputs.subjects[0].classes
    least = least_accuracy(inputs.subjects[0].classes, scores.rows, least)
    for name, accuracy in zip(inputs.names, scores.values[: len(inputs.models)], strict=False):
        if accuracy < least:
            raise InputError(
                f"{name} gets {accuracy:.1%} of the rows right, below {least:.1%} (chance is {chance:.1%}). "
                "The likely cause is preprocessing: check --divide, --mean, --std and --bgr. "
                "To go on all the same, give --min_accuracy=0"
            )
