"""The coverage of a data set."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool

from jaxcov.coverage.criterion import Criterion, Table
from jaxcov.coverage.registry import parse_criterion
from jaxcov.data.dataset import DataOptions
from jaxcov.data.domain import Batch
from jaxcov.data.inference import DomainOptions
from jaxcov.data.loading import Data, load_data
from jaxcov.devices.compiling import backend, kernel, on_device
from jaxcov.devices.lanes import padded, spread
from jaxcov.files import PathLike
from jaxcov.models.loading import load_model
from jaxcov.models.model import Model
from jaxcov.models.preprocessing import split_preprocessing
from jaxcov.models.subject import LayerOptions, Subject, bind, in_model_columns, lanes_for, shared_domain
from jaxcov.options import refuse_unknown

GROUPS = (DataOptions, DomainOptions, LayerOptions)


class Coverage(NamedTuple):
    criterion: str  # as typed
    covered: int
    total: int
    layers: dict[str, tuple[int, int]]  # covered and total

    @property
    def value(self) -> float:
        return self.covered / self.total if self.total else 0.0


def summarise(name: str, criterion: Criterion, table: Table, subject: Subject) -> Coverage:
    ends = np.cumsum([subject.graph.shapes[layer][-1] for layer in subject.layers], dtype=int)
    parts: Any = np.split(np.asarray(table), ends)
    return Coverage(
        name, *criterion.value(table), dict(zip(subject.layers, map(criterion.value, parts), strict=False))
    )


def _cover(subject: Subject, criteria: list[Criterion], x: Batch, counts: Bool[Array, " b"]) -> list[Table]:
    trace = subject(x)
    return [criterion.update(criterion.init(subject.neurons), trace, counts)[0] for criterion in criteria]


def measure(
    model: Model | PathLike, data: Data, criteria: str | Sequence[str] = "nc", **settings: Any
) -> list[Coverage]:
    """The coverage of `data` under each criterion, from one forward pass.

    The settings are `split`, `rows`, `x_key`, `domain`, `layers`, `exclude_layers` and the preprocessing.
    """
    preprocessing, settings = split_preprocessing(settings)
    refuse_unknown(settings, *GROUPS)
    names = (criteria,) if isinstance(criteria, str) else criteria
    parsed = on_device([parse_criterion(name) for name in names])
    model, options = load_model(model, **preprocessing), DomainOptions.among(settings)
    rows = in_model_columns(load_data(data, **DataOptions.among(settings).given()), [model], options)
    domain = shared_domain(rows, model.graph.input_shape, model.preprocessing, options).domain
    subject = bind(model, domain, layers=LayerOptions.among(settings))
    lanes = lanes_for([subject], backend(), len(rows))
    subject = on_device(subject.lowered(backend(), lanes))

    def cover(start: int) -> list[Any]:
        x = domain.view(rows.take(slice(start, start + lanes)))
        return list(
            map(np.asarray, kernel(_cover)(subject, parsed, *padded((x, np.ones(len(x), bool)), lanes)))
        )

    tables = functools.reduce(
        lambda so_far, new: [
            criterion.merge(*pair) for criterion, *pair in zip(parsed, so_far, new, strict=True)
        ],
        spread(cover, range(lanes, len(rows), lanes)),
        cover(0),  # alone, so that one thread compiles
    )
    return [summarise(*each, subject) for each in zip(names, parsed, tables, strict=True)]
