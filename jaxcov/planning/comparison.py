"""Tells on how many unchanged rows two models differ, and which of them the labels side with."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxcov.core.buffers import take_rows
from jaxcov.core.errors import InputError
from jaxcov.data.labels import target_values
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.quality import error_rates, spelt
from jaxcov.tasks.arrays import ArrayTask

Rows = Int[np.ndarray, " rows"]
Answers = Shaped[np.ndarray, "rows models ..."]

_LEAST_ROWS = 20  # with fewer, two good models may differ on most


def measure_errors(inputs: Inputs, rows: Rows, answers: Answers) -> Float[np.ndarray, "rows models"] | None:
    """Returns how far each model's answer lies from the row's label, or None if the labels do not tell."""
    task, data, outputs = inputs.meaning, inputs.data, inputs.subjects[0].graph.outputs
    if data.y is None or not len(rows) or not getattr(task, "held_to_labels", True):
        return None
    if isinstance(task, ArrayTask):
        labels = take_rows(task.given(data, True), rows)._replace(calibration=inputs.calibration)
        return np.stack([task.error(own, labels) for own in answers.swapaxes(0, 1)], axis=1).astype(float)
    if task.predicts_next:  # whose answers are perplexities
        return answers.astype(float)
    if task.sequential:
        texts = [
            [spelt(inputs, each) for each in (y, *own)] for y, own in zip(data.y[rows], answers, strict=True)
        ]
        return np.array([[error_rates([right], [each])["wer"] for each in said] for right, *said in texts])
    labels = (task.targets(data, outputs) if task.discrete else target_values(data))[rows]
    gaps = np.abs(answers.reshape(*answers.shape[:2], -1) - labels.reshape(len(rows), 1, -1).astype(float))
    return (gaps > 0).any(axis=2).astype(float) if task.discrete else np.square(gaps).mean(axis=2)


def count_better(inputs: Inputs, rows: Rows, answers: Answers) -> list[int] | None:
    """Returns for each of two models on how many of these rows it is right, or the nearer to the label."""
    if (errors := measure_errors(inputs, rows, answers)) is None:
        return None
    errors = np.nan_to_num(errors, nan=np.inf)
    return (errors < errors[:, ::-1]).sum(axis=0).tolist()


def require_agreement(inputs: Inputs, differing: int, rows: int, min_accuracy: Any) -> None:
    """Stops if the models differ on most rows, and no label has shown that both are fed rightly."""
    if inputs.data.y is None and min_accuracy is None and rows >= _LEAST_ROWS and differing > rows / 2:
        raise InputError(
            f"{' and '.join(inputs.names)} differ on {differing:,} of {rows:,} rows before any change, so "
            "one may be fed wrongly. Check --divide, --mean, --std and --bgr for each, and "
            f"{'--against_class_names' if inputs.meaning.discrete else '--max_gap'}. "
            "To go on all the same, give --min_accuracy=0"
        )
