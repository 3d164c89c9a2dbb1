"""DeepStellar's abstraction of a model, and the traces that inputs leave on it."""

from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike
from jaxcov.core.keywords import InputKeywords, ProfileKeywords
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


def name_grid_criterion(k: int, m: int, layer: str | None, correct: bool = True) -> str:
    """Returns the criterion whose profile is an abstraction with this grid."""
    return f"bscov:k={k},m={m}" + ("" if correct else ",inputs=all") + (f",layer={layer}" if layer else "")


def abstract(
    model: Spec,
    data: Data | Profile,
    labels: ArrayLike | None = None,
    *,
    k: int = 3,
    m: int = 10,
    layer: str | None = None,
    correct: bool = True,
    **keywords: Unpack[ProfileKeywords],
) -> Abstraction:
    """Builds DeepStellar's abstraction of a recurrent model: a Markov chain on a grid of its states.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        data: The training inputs, as `load_data` takes them, or a `Profile` that was made with this grid.
        labels: Their labels, unless the data holds them.
        k: The number of principal axes of the states.
        m: The number of intervals that each axis is cut into.
        layer: The recurrent layer. By default the last.
        correct: Whether only the inputs that the model classifies correctly count, if there are labels.
        **keywords: As for `profile`.

    Returns:
        The abstraction.

    Example:
        >>> model = jaxcov.train("gru", "digits", units=8, epochs=3, learning_rate=0.02)
        >>> abstraction = jaxcov.abstract(model, "digits", k=2, m=5)
        >>> len(abstraction.states) <= 5**2
        True
    """
    settings: dict[str, Any] = dict(keywords)
    if isinstance(data, Profile):
        return find_abstraction(data, k, m)
    made = profile(
        model,
        data if labels is None else (data, labels),
        name_grid_criterion(k, m, layer, correct),
        **settings,
    )
    return find_abstraction(made, k, m)


def make_projection(abstraction: Abstraction, subject: BoundModel) -> Projection:
    layers = tuple(layer for name in abstraction.layers for layer in choose_directions(subject, name))
    return Projection(layers, abstraction.mean, abstraction.components)


def split_traces(abstraction: Abstraction, z: np.ndarray, lengths: np.ndarray) -> list[Cells]:
    """Splits projected steps into each input's cells. `z` may have more axes than the abstraction uses."""
    return np.split(abstraction.cells(z[:, : abstraction.k]), lengths.cumsum()[:-1])


def read_rows(loaded: inputs.Inputs, needs: Sequence[Need]) -> Iterator[Activations]:
    """Yields the activations of stretches of rows in order, and refuses a row that is not finite."""
    (subject,), data = loaded.subjects, loaded.data
    for rows, activations in read_activations(subject, loaded.inferred.domain, data, needs):
        if not activations[FINITE].all():
            row = data.describe_row(rows.start + int(activations[FINITE].argmin()))
            raise InputError(f"{row} makes a NaN or an infinity in the model, and so has no trace")
        yield activations


def load_traced_inputs(
    model: Spec, data: Data, abstraction: Abstraction, settings: dict[str, Any]
) -> inputs.Inputs:
    """Loads the inputs, and checks that the model is the abstraction's and sees the data as it did."""
    refuse_unknown(split_preprocessing(settings)[1], *inputs.GROUPS)
    usual = {"ignore_labels": True, "sample_rate": abstraction.origin.get("sample_rate")}
    loaded = inputs.load_inputs([model], data, None, usual | settings, judged=False)
    make_profile(abstraction.profile, loaded, 0, [])
    return loaded


def traces(
    model: Spec, data: Data, abstraction: Abstraction | PathLike, **keywords: Unpack[InputKeywords]
) -> list[Cells]:
    """Follows each input through the cells of an abstraction's grid.

    Args:
        model: The model that the abstraction was built for.
        data: The inputs, as `load_data` takes them.
        abstraction: An `Abstraction`, or its file.
        **keywords: The flags of `jaxcov coverage` that say how the model and the data are read.

    Returns:
        For each input an array (steps, k), with the cell of each step that is no padding.

    Example:
        >>> model = jaxcov.train("gru", "digits", units=8, epochs=3, learning_rate=0.02)
        >>> abstraction = jaxcov.abstract(model, "digits", k=2, m=5)
        >>> [trace.shape for trace in jaxcov.traces(model, "digits", abstraction, rows="0:2")]
        [(8, 2), (8, 2)]
    """
    settings: dict[str, Any] = dict(keywords)
    abstraction = abstraction if isinstance(abstraction, Abstraction) else load_abstraction(abstraction)
    loaded = load_traced_inputs(model, data, abstraction, settings)
    tap = make_projection(abstraction, loaded.subjects[0])
    batches = (activations[tap.name] for activations in read_rows(loaded, [tap]))
    return [
        trace for rows in batches for trace in split_traces(abstraction, take_real_steps(rows), rows.length)
    ]
