"""A fitted detector, which is saved as one file and scores new inputs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from scipy.special import expit

from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path, reading
from jaxcov.coverage.profile import read_profile
from jaxcov.coverage.recurrent.abstraction import Abstraction, find_abstraction
from jaxcov.data.loading import Data
from jaxcov.importers.loading import Spec
from jaxcov.jobs.detection.evidence import (
    Evidence,
    make_spoken_references,
    measure_resemblance,
    read_evidence,
)
from jaxcov.jobs.detection.speakers import Speaker
from jaxcov.jobs.tracing import load_traced_inputs
from jaxcov.planning.inputs import Inputs

_DETECTOR, _REFERENCES, _SPEAKER = "detector", "references", "speaker"


class Suspicion(NamedTuple):
    """A detector's verdict on each row."""

    answers: Shaped[np.ndarray, " rows"]  # the model's classes or transcripts
    similarity: Float[np.ndarray, " rows"]
    probability: Float[np.ndarray, " rows"]  # of being adversarial, were half of all inputs so


@dataclass(frozen=True, eq=False)
class Detector:
    """Tells adversarial inputs from benign ones by how their traces resemble those of training inputs.

    P(adversarial) = σ(weight · similarity + bias). `detect` fits one, and `load_detector` reads one.

    Example:
        >>> model = jaxcov.train("gru", "digits", units=8, epochs=3, learning_rate=0.02)
        >>> detector = jaxcov.detect(model, "digits", linf=8, k=2, m=5, references=5).detector
        >>> detector.score(model, "digits", rows="0:4").probability.shape
        (4,)
    """

    abstraction: Abstraction
    references: Evidence | Speaker = field(repr=False)
    measure: str
    multiset: bool
    count: int  # references for one answer
    weight: float
    bias: float
    classes: Sequence[str] = ()  # their names in the training data

    def judge(self, inputs: Inputs) -> Suspicion:
        seen, known = Evidence.joined(read_evidence(inputs, self.abstraction)), self.references
        if isinstance(known, Speaker):
            known = make_spoken_references(inputs, self.abstraction, known, seen, self.count)
        (alike,) = measure_resemblance(seen, known, self.abstraction, [self.measure], self.multiset)
        return Suspicion(seen.answers, alike, expit(self.weight * alike + self.bias))

    def score(self, model: Spec, data: Data, **settings: Any) -> Suspicion:
        """Returns the verdict on each row of `data`. The model must be the one that it was fitted for."""
        return self.judge(load_traced_inputs(model, data, self.abstraction, settings))

    def save(self, path: PathLike) -> None:
        """Writes a new file, which is also a saved abstraction."""
        numbers = {each.name: np.array(getattr(self, each.name)) for each in dataclasses.fields(self)[2:]}
        kind, profile = (
            _SPEAKER if isinstance(self.references, Speaker) else _REFERENCES,
            self.abstraction.profile,
        )
        own = {_DETECTOR: numbers, kind: self.references._asdict()}
        dataclasses.replace(profile, statistics={**profile.statistics, **own}).save(path)


def load_detector(path: PathLike) -> Detector:
    """Reads a saved detector.

    Args:
        path: A file that `Detector.save` wrote, such as `detector.npz` in a run of `detect`.

    Returns:
        The detector.

    Example:
        >>> model = jaxcov.train("gru", "digits", units=8, epochs=3, learning_rate=0.02)
        >>> _ = jaxcov.detect(model, "digits", linf=8, k=2, m=5, references=5, out="runs/detect")
        >>> jaxcov.load_detector("runs/detect/detector.npz").abstraction.m
        5
    """
    profile = read_profile(file := as_path(path))
    with reading(file, "a detector"):
        held: Any = profile.statistics
        if _DETECTOR not in held:
            raise InputError("it is a profile or an abstraction, and holds no detector")
        known = Speaker(**held[_SPEAKER]) if _SPEAKER in held else Evidence(**held[_REFERENCES])
        numbers = {name: value.tolist() for name, value in held[_DETECTOR].items()}
        return Detector(find_abstraction(profile, None, None), known, **numbers)
