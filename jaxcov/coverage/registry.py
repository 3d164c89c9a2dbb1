"""Criteria by name, as `--criterion` spells them."""

import dataclasses

from jaxcov.coverage.criterion import Criterion
from jaxcov.coverage.neuron import NeuronCoverage, RawNeuronCoverage
from jaxcov.errors import InputError, choose
from jaxcov.options import FINITE, SHARE, Kind

CRITERIA: dict[str, tuple[type[Criterion], dict[str, Kind]]] = {
    "nc": (NeuronCoverage, {"t": SHARE}),
    "nc_raw": (RawNeuronCoverage, {"t": FINITE}),
}

USAGE = ", ".join(
    f"{name}:" + ",".join(f"{field.name}={field.default:g}" for field in dataclasses.fields(kind))
    for name, (kind, _) in CRITERIA.items()
)


def parse_criterion(text: str) -> Criterion:
    """From NAME or NAME:KEY=VALUE,..."""
    name, _, rest = "".join(text.split()).partition(":")
    criterion, kinds = choose("criterion", name, CRITERIA)
    settings = {}
    for key, _, value in (item.partition("=") for item in rest.split(",") if item):
        kind = choose(f"setting of {name}", key, kinds)
        try:
            settings[key.lower()] = kind.parse(value)
        except ValueError:
            raise InputError(f"--criterion={text}: {key} takes {kind.wanted}, got {value!r}") from None
    return criterion(**settings)
