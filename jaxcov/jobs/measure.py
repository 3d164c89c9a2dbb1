"""The coverage of a data set, and the profiles that it needs."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from jaxcov.core.files import PathLike
from jaxcov.core.options import refuse_unknown
from jaxcov.coverage.criterion import Coverage
from jaxcov.coverage.profile import Profile
from jaxcov.data.loading import Data
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec
from jaxcov.jobs.coverage_job import CoverageJob
from jaxcov.planning import inputs
from jaxcov.planning.gates import CoverageGate, announce
from jaxcov.planning.profiling import Training, bound_criteria, make_profile
from jaxcov.reporting import messages


class Measurement(list[Coverage]):
    """One result for each criterion, by position or by the criterion as typed."""

    accuracy: float | None  # if there are class labels
    passed: bool  # `min_coverage`, if it was given
    not_finite: list[int]  # rows that are left out, since the model gives a NaN or an infinity

    def __getitem__(self, key: Any) -> Any:
        return (
            {each.criterion: each for each in self}[key] if isinstance(key, str) else super().__getitem__(key)
        )


def measure(
    model: Spec,
    data: Data,
    criteria: str | Sequence[str] = "nc",
    *,
    labels: ArrayLike | None = None,
    out: PathLike | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Measurement:
    """The coverage of `data` under each criterion, from one forward pass.

    Each flag of `jaxcov coverage` is a keyword here. `profile` is training data, a `Profile` or its file.
    """
    criteria = [criteria] if isinstance(criteria, str) else list(criteria)
    gate = CoverageGate(settings.pop("min_coverage", None))
    survey = CoverageJob(model, data, labels, criteria, settings, out, verbose)
    meter = survey.start()
    if gate.min_coverage:
        gate.on_coverage([meter.results()])
    meter.add(survey.readings())
    results = {result.criterion: result for result in meter.results()}
    measurement = Measurement(results[name] for name in criteria)
    measurement.accuracy, measurement.not_finite = (
        survey.scores and survey.scores.values[0],
        survey.not_finite,
    )
    survey.report()
    messages.coverage(survey.terminal, survey.inputs.subjects[0].layers, list(results.values()))
    gates = gate.on_coverage([list(results.values())])
    measurement.passed = all(each["passed"] for each in gates)
    survey.finish("coverage", gate.given(), {"gates": gates} if gates else {})
    announce(survey.terminal, gates)
    return measurement


def profile(model: Spec, data: Data, criteria: str | Sequence[str] = (), **settings: Any) -> Profile:
    """What `model` does on its training `data`, for reuse as `measure(..., profile=)`.

    It serves every criterion at its default layer, and also the layers that `criteria` name.
    """
    refuse_unknown(split_preprocessing(settings)[1], *inputs.GROUPS)
    loaded = inputs.load_inputs([model], data, None, settings, judged=False, training=True)
    bound = list(bound_criteria(criteria or "kmnc", loaded.subjects[0]).values())
    made: Any = make_profile(Training(loaded.data), loaded, 0, bound, spare=True)
    return made
