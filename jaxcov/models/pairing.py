"""Models and data are loaded together, since either may take its shape from the other."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxcov.data.dataset import DataOptions, Dataset
from jaxcov.data.inference import DomainOptions
from jaxcov.data.loading import Data, load_data
from jaxcov.errors import InputError
from jaxcov.models.blueprint import OpenShape
from jaxcov.models.loading import Opened, Spec, open_model
from jaxcov.models.model import Model


def wanted_shape(model: Model | Opened) -> OpenShape | None:
    """With the channels last, and None for what the model leaves open."""
    if isinstance(model, Model) and model.blueprint is None:
        return model.graph.input_shape
    stated = model.blueprint and model.blueprint.input_shape
    return (*stated[1:], stated[0]) if stated and len(stated) == 3 and stated[2] is None else stated


def in_model_columns(data: Dataset, models: Sequence[Model], options: DomainOptions) -> Dataset:
    """Sparse data in the columns that the models were trained on, or that --domain lists."""
    listed = options.vocabulary()
    known = {model.features for model in models if model.features} | ({listed} if listed else set())
    if len(known) > 1:
        raise InputError("the models, and --domain if given, must agree on the list of features")
    return data.with_features(*known) if known and (data.sparse or listed or len(data.shape) == 1) else data


def _check_tokens(data: Dataset, model: Model) -> None:
    size = model.graph.vocabulary
    for first_row, x in data.chunks() if size else ():
        tokens = x.reshape(len(x), -1)
        if (wrong := (tokens < 0) | (tokens >= size) | (tokens % 1 != 0)).any():
            raise InputError(
                f"row {first_row + wrong.any(axis=1).argmax()} of the data holds {tokens[wrong][0]}, "
                f"but {model.name} takes token numbers from 0 to {size and size - 1}"
            )


def load_paired(
    specs: Sequence[Spec],
    data: Data,
    labels: Any,
    preprocessing: Mapping[str, Any],
    settings: Mapping[str, Any],
    **reading: bool,
) -> tuple[list[Model], Dataset]:
    """`settings` may hold others than those of the data and the domain."""
    opened = [open_model(spec, **preprocessing) for spec in specs]
    shapes = [shape for shape in map(wanted_shape, opened) if shape]
    shape = max(shapes, key=lambda shape: (len(shape), None not in shape), default=None)
    rows = load_data(data, labels, input_shape=shape, **reading, **DataOptions.among(settings).given())
    rows = in_model_columns(rows, [m for m in opened if isinstance(m, Model)], DomainOptions.among(settings))
    models = [model.sized(rows.shape) for model in opened]
    for model in models:
        _check_tokens(rows, model)
    return models, rows
