"""How a tracker knows the scaling of inputs that it has not seen yet.

A job infers `divide` from the values of its data. A tracker must choose by their type, when it is traced. So
each choice comes with the values under which a job would make it too, and the state records the extremes.
"""

import math
from typing import Any, NamedTuple

from jaxcov.core.domain import IMAGE
from jaxcov.core.errors import InputError
from jaxcov.coverage.profile import Profile
from jaxcov.data.domains.images import DIMMEST
from jaxcov.data.domains.kinds import may_be_flattened
from jaxcov.functional.batches import BYTES, FLOATS, INTEGERS, STORAGES, bind_by_storage, classify_storage
from jaxcov.graph.model import Model
from jaxcov.planning.inputs import Inputs

ADVICE = "give the tracker example=, with some typical inputs, or divide="

_NEAR_KNOWN = 1 / 200, 64.0  # a range within these multiples of a known one is not off by a factor of 255
_NEAR_LEARNT = 1 / 8, 8.0


class Divisor(NamedTuple):
    """A value of `divide`, and the bounds on the inputs for which it holds."""

    value: float
    peak: tuple[float, float] = (-math.inf, math.inf)  # on the greatest value
    spread: tuple[float, float] = (0.0, math.inf)  # on the greatest less the least, after division

    def near(self, span: float | None, factors: tuple[float, float] = _NEAR_KNOWN) -> "Divisor":
        """Returns it for inputs that have about this range after division, if one is known."""
        return self._replace(spread=(span * factors[0], span * factors[1])) if span else self

    def check(self, storage: str, low: float, high: float) -> None:
        """Refuses inputs with these extremes, unless it holds for them."""
        spread = (high - low) / self.value
        if not self.peak[0] <= high < self.peak[1] or (
            spread and not self.spread[0] <= spread <= self.spread[1]
        ):
            raise InputError(
                f"the inputs are {storage} from {low:g} to {high:g}, for which dividing by {self.value:g} "
                f"may be wrong; {ADVICE}"
            )


Divisors = dict[str, Divisor]  # by storage. One that is missing needs the user's word.


def _infer_from_model(model: Model) -> Divisors:
    shape = model.graph.input_shape
    usual = {storage: bound.divide for storage in STORAGES if (bound := bind_by_storage(model, storage))}
    if model.preprocessing.divide or model.graph.vocabulary or model.sample_rate:
        return {storage: Divisor(value) for storage, value in usual.items()}
    if len(shape) == 1 and not model.span and (model.features or not may_be_flattened(shape[0])):
        return dict.fromkeys(STORAGES, Divisor(1.0))  # a table
    undivided = (
        Divisor(1.0).near(model.span, _NEAR_LEARNT) if model.span else Divisor(1.0, (-math.inf, DIMMEST))
    )
    grey = {BYTES: Divisor(usual[BYTES], (DIMMEST, math.inf))} if BYTES in usual else {}
    return {INTEGERS: undivided, FLOATS: undivided, **grey}


def infer_without_example(model: Model, profile: Profile | None) -> Divisors:
    """Returns the divisors that follow from the model, and from how its profile saw the training data."""
    divisors = _infer_from_model(model)
    if profile is None or model.sample_rate:
        return divisors
    origin: Any = profile.origin
    if not model.preprocessing.divide:
        alike = [BYTES] if origin["eight_bit"] else [INTEGERS, FLOATS]
        divisors |= dict.fromkeys(alike, Divisor(origin["preprocessing"]["divide"]))
    return {storage: divisor.near(origin["span"]) for storage, divisor in divisors.items()}


def infer_from_example(loaded: Inputs, *, stated: bool, profiled: bool) -> Divisors:
    """Returns the divisor that a job finds for the example. Unless `stated`, it is for its storage alone."""
    (subject,), data, domain = loaded.subjects, loaded.data, loaded.inferred.domain
    domain, divisor = next(iter(domain.parts), domain), Divisor(subject.divide)
    if domain.kind == IMAGE and (profiled or not stated):
        divisor = divisor.near(domain.span / subject.divide)
    own = classify_storage(data.layout[0].dtype if data.layout else data.x.dtype)
    return dict.fromkeys(STORAGES if stated or subject.graph.vocabulary else [own], divisor)
