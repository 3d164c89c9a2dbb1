"""What segmentation and detection share."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.tasks.arrays import ArrayTask


@dataclass(frozen=True)
class VisionTask(ArrayTask):
    """A task whose answer lies in the image. It can read an output once `fitting` has told it the layout."""

    moves = True

    image: tuple[int, int] = (0, 0)  # the input's height and width

    def usual_gap(self, calibration: Any) -> float:
        return 0.25

    @abc.abstractmethod
    def score_guess(self, targets: np.ndarray) -> float:
        """Returns the clean score of an answer that ignores the image."""

    def name_class(self, number: int, names: Sequence[str] | None) -> str:
        return names[number] if names and 0 <= number < len(names) and names[number] else f"class {number}"
