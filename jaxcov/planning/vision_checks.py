"""Checks masks and boxes on the clean rows, since wrong preprocessing fails silently."""

from collections.abc import Sequence

import numpy as np

from jaxcov.binding.bound_model import BoundModel
from jaxcov.binding.scalings import Errors, ScalingTrial
from jaxcov.core.domain import Domain
from jaxcov.data.dataset import Dataset
from jaxcov.planning.inputs import Inputs
from jaxcov.tasks.vision.base import VisionTask

_SCREENED_ROWS, _TRIED_ROWS = 6, 32  # few, since each row has many pixels or boxes
_GOOD_SCORE = 0.9  # which no other scaling could clearly beat


class _VisionTrial(ScalingTrial):
    """A trial in which a row's error is 1 − its own clean score."""

    task: VisionTask

    def __init__(self, subject: BoundModel, domain: Domain, data: Dataset) -> None:
        super().__init__(subject, domain, data, screened=_SCREENED_ROWS)
        self.rows = self.rows[:_TRIED_ROWS]

    def errors_of(self, answers: np.ndarray) -> Errors:
        rows = zip(answers[:, None], self.targets[:, None], strict=False)
        return np.nan_to_num(1 - np.array([self.task.score(*row, None) for row in rows]))

    def _constant_errors(self) -> Errors:
        return np.array([1 - self.task.score_guess(self.targets)])


def find_feeding_fault(inputs: Inputs, scores: Sequence[float], rows: int) -> str | None:
    """Tells if a usual scaling suits a model clearly better, or if it hardly beats a guess."""
    if not isinstance(task := inputs.meaning, VisionTask):
        return None
    guess = task.score_guess(task.targets(inputs.data, None)[:rows])
    for name, model, subject, score in zip(
        inputs.names, inputs.models, inputs.subjects, scores, strict=False
    ):
        is_known = model.reading or (model.black_box and not model.black_box.is_scaled)
        if score < _GOOD_SCORE and not is_known:
            trial = _VisionTrial(subject, inputs.inferred.domain, inputs.data)
            if found := trial.find_better():
                return (
                    f"{name} has a {task.measure} of {1 - found[2].mean():.1%} per image as it is fed, but "
                    f"{1 - found[1].mean():.1%} with {found[0].advice()}. The likely cause is preprocessing"
                )
        if score < 0.1 + 0.9 * guess < 1:
            return (
                f"{name} has a clean {task.measure} of {score:.1%}, where a guess has {guess:.1%}. Check the "
                "numbers of the classes, and the preprocessing: --divide, --mean, --std and --bgr"
            )
    return None
