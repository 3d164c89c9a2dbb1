"""DeepStellar's abstraction of a model, and the traces that inputs leave on it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike
from jaxcov.core.options import refuse_unknown
from jaxcov.coverage.passes import read_activations
from jaxcov.coverage.profile import Profile
from jaxcov.coverage.reading import FINITE, Activations, Need
from jaxcov.coverage.recurrent.abstraction import Abstraction, Cells, find_abstraction, load_abstraction
from jaxcov.coverage.recurrent.projection import Projection, take_real_steps
from jaxcov.coverage.recurrent.steps import choose_directions
from jaxcov.data.loading import Data
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec
from jaxcov.jobs.measure import profile
from jaxcov.planning import inputs
from jaxcov.planning.profiling import make_profile


def grid_criterion(k: int, m: int, layer: str | None, correct: bool = True) -> str:
    return f"bscov:k={k},m={m}" + ",inputs=all" * (not correct) + f",layer={layer}" * bool(layer)


def abstract(
    model: Spec,
    data: Data | Profile,
    labels: ArrayLike | None = None,
    *,
    k: int = 3,
    m: int = 10,
    layer: str | None = None,
    correct: bool = True,
    **settings: Any,
) -> Abstraction:
    """From the model's training `data`, or from a profile that was made with this grid.

    It cuts `k` principal axes of the last recurrent layer, or of `layer`, into `m` intervals each. If the
    data has class labels, only the `correct` inputs count.
    """
    if isinstance(data, Profile):
        return find_abstraction(data, k, m)
    made = profile(
        model, data if labels is None else (data, labels), grid_criterion(k, m, layer, correct), **settings
    )
    return find_abstraction(made, k, m)


def projection_of(abstraction: Abstraction, subject: BoundModel) -> Projection:
    layers = tuple(layer for name in abstraction.layers for layer in choose_directions(subject, name))
    return Projection(layers, abstraction.mean, abstraction.components)


def split_traces(abstraction: Abstraction, z: np.ndarray, lengths: np.ndarray) -> list[Cells]:
    """`z` may have more axes than the abstraction uses."""
    return np.split(abstraction.cells(z[:, : abstraction.k]), lengths.cumsum()[:-1])


def read_rows(loaded: inputs.Inputs, needs: Sequence[Need]) -> Iterator[Activations]:
    """Yields the activations of stretches of rows in order, and refuses a row that is not finite."""
    (subject,), data = loaded.subjects, loaded.data
    for rows, activations in read_activations(subject, loaded.inferred.domain, data, needs):
        if not activations[FINITE].all():
            row = data.describe_row(rows.start + int(activations[FINITE].argmin()))
            raise InputError(f"{row} makes a NaN or an infinity in the model, and so has no trace")
        yield activations


def traced_inputs(
    model: Spec, data: Data, abstraction: Abstraction, settings: dict[str, Any]
) -> inputs.Inputs:
    """Loaded, and checked to be the abstraction's model, seeing the data as it did."""
    refuse_unknown(split_preprocessing(settings)[1], *inputs.GROUPS)
    usual = {"ignore_labels": True, "sample_rate": abstraction.origin.get("sample_rate")}
    loaded = inputs.load_inputs([model], data, None, usual | settings, judged=False)
    make_profile(abstraction.profile, loaded, 0, [])
    return loaded


def traces(model: Spec, data: Data, abstraction: Abstraction | PathLike, **settings: Any) -> list[Cells]:
    """For each input, the cell of each step that is no padding, as an array (steps, k)."""
    abstraction = abstraction if isinstance(abstraction, Abstraction) else load_abstraction(abstraction)
    loaded = traced_inputs(model, data, abstraction, settings)
    tap = projection_of(abstraction, loaded.subjects[0])
    batches = (activations[tap.name] for activations in read_rows(loaded, [tap]))
    return [
        trace for rows in batches for trace in split_traces(abstraction, take_real_steps(rows), rows.length)
    ]
