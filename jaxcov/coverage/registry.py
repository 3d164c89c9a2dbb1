"""Criteria by name, as `--criterion` spells them. Run as a program, it prints the manual's tables."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.core.options import FINITE, TEXT, Kind
from jaxcov.core.plugins import CRITERION, choose_part, list_plugins
from jaxcov.coverage.criteria import clusters, covariance, neuron, ranges, ranks, surprise
from jaxcov.coverage.criterion import Criterion
from jaxcov.coverage.recurrent import chain, thresholds, units, words

RECURRENT: dict[str, type[Criterion]] = {
    "bscov": chain.BasicStates,
    "wscov": chain.WeightedStates,
    "sbcov": chain.StateBoundary,
    "btcov": chain.BasicTransitions,
    "wtcov": chain.WeightedTransitions,
    "cell": thresholds.Cell,
    "gate": thresholds.Gate,
    "sequence": words.Sequence,
    "boundary": thresholds.Boundary,
    "stepwise": thresholds.StepWise,
    "temporal": words.Temporal,
    "boundary_code": thresholds.ProgramsBoundary,
    "stepwise_code": thresholds.ProgramsStepWise,
    "temporal_code": words.ProgramsTemporal,
    "hidden_sections": units.HiddenSections,
    "hidden_bounds": units.HiddenBounds,
    "hidden_state": units.HiddenState,
    "cell_state": units.CellState,
    "gate_state": units.GateState,
    "unrolled": units.Unrolled,
}
NEURAL: dict[str, type[Criterion]] = {
    "nc": neuron.NeuronCoverage,
    "nc_raw": neuron.RawNeuronCoverage,
    "kmnc": ranges.Multisection,
    "nbc": ranges.NeuronBoundary,
    "snac": ranges.StrongActivation,
    "tknc": ranks.TopK,
    "bknc": ranks.BottomK,
    "tknp": ranks.TopKPatterns,
    "nbc_graded": ranges.GradedBoundary,
    "snac_graded": ranges.GradedStrongActivation,
    "tknc_graded": ranks.GradedTopK,
    "bknc_graded": ranks.GradedBottomK,
    "cluster": clusters.Clusters,
    "lsc": surprise.Likelihood,
    "dsc": surprise.Distance,
    "mdsc": surprise.Mahalanobis,
    "nlc": covariance.NeuralCoverage,
    "nlc_rising": covariance.RisingNeuralCoverage,
}
CRITERIA = NEURAL | RECURRENT
ALIASES = {"lsa": "lsc", "dsa": "dsc", "mdsa": "mdsc", "nsbcov": "sbcov", "n-sbcov": "sbcov"}
ALIASES |= {
    "cc": "cell",
    "gc": "gate",
    "sq": "sequence",
    "bc": "boundary",
    "sc": "stepwise",
    "tc": "temporal",
}


_LAST = ("first", "last", "inputs", "novelty", "layer")  # in a usage line


_KINDS: dict[type, Kind] = {
    bool: Kind("true or false", lambda text: ["false", "true"].index(text.lower()) == 1),
    int: Kind("a whole number", int),
    float: FINITE,
    str: TEXT,
}


def _find_default(name: str) -> Criterion:
    found = choose_part(CRITERION, name, CRITERIA)
    return found() if isinstance(found, type) else found


def _list_kinds(criterion: Criterion) -> dict[str, Kind]:
    """Returns what each setting takes: what it declares, or else the type of its default."""
    declared = {field.name: field.metadata.get("kind") for field in dataclasses.fields(criterion)}
    return {
        name: declared.get(name) or _KINDS[type(value)]
        for name, value in criterion.settings.items()
        if declared.get(name) or type(value) in _KINDS
    }


def usage(name: str) -> str:
    """Returns the name with its settings at their defaults."""
    shown = {key: "NAME" if key == "layer" else value for key, value in _find_default(name).settings.items()}
    settings = ",".join(
        f"{key}={value if isinstance(value, str | bool) else format(value, 'g')}"
        for key, value in sorted(shown.items(), key=lambda item: item[0] in _LAST)
        if value is not None
    )
    return f"{name}:{settings}" if settings else name


def spell_settings(criterion: Criterion) -> tuple[Criterion, str]:
    """Splits an instance into its class's default and its `:KEY=VALUE,...` text, if that loses nothing."""
    kinds = _list_kinds(criterion)
    defaults = {field.name: field.default for field in dataclasses.fields(criterion) if field.name in kinds}
    given = {key: criterion.settings[key] for key in defaults if criterion.settings[key] != defaults[key]}
    with contextlib.suppress(ValueError):
        if given and all(
            kinds[key].parse(str(value)) == value and "=" not in str(value) for key, value in given.items()
        ):
            return criterion.configure(defaults), ":" + ",".join(
                f"{key}={value}" for key, value in given.items()
            )
    return criterion, ""


def help_text() -> str:
    names = [*CRITERIA, *(plugin.name for plugin in list_plugins(CRITERION))]
    entries = (
        f"  {usage(name)}\n      {each.about}{' *' if each.needs_profile else ''}"
        for name, each in zip(names, map(_find_default, names), strict=True)
    )
    return "\n".join(["Criteria, with their defaults (* needs a profile):", *entries])


def manual_table(criteria: dict[str, type[Criterion]]) -> str:
    rows = (
        f"| `{usage(name)}` | {kind.about} | {'yes' if kind().needs_profile else ''} "
        f"| {'yes' if kind.ordered else ''} |"
        for name, kind in criteria.items()
    )
    return "\n".join(["| `--criterion` | Measures | Profile | Order matters |", "|---|---|---|---|", *rows])


@contextlib.contextmanager
def blaming(text: str) -> Iterator[None]:
    """Prefixes the criterion's text to any `InputError` raised within."""
    try:
        yield
    except InputError as error:
        raise InputError(f"--criterion={text}: {error}") from None


def parse_criterion(text: str) -> Criterion:
    """Builds a criterion from its text, NAME or NAME:KEY=VALUE,..."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    name = ALIASES.get(name.lower(), name)
    default, values = _find_default(name), dict[str, Any]()
    kinds = _list_kinds(default)
    spelt = {key.lower(): key for key in kinds}
    # A comma that no KEY= follows belongs to the value, as in a layer's name.
    for item in filter(None, re.split(r",(?=\s*\w+\s*=)", rest.rstrip(","))):
        key, _, value = (part.strip() for part in item.partition("="))
        with blaming(text):
            if (setting := spelt.get(key.lower())) is None or setting in values:
                unset = [other for other in kinds if f"{other}=" not in usage(name.lower())]
                more = f", and perhaps {' or '.join(unset)}" if unset else ""
                raise InputError(f"{key!r} is unknown or given twice; write {usage(name.lower())}{more}")
            try:
                values[setting] = kinds[setting].parse(value)
            except ValueError:
                raise InputError(f"{key} takes {kinds[setting].wanted}, got {value!r}") from None
    return default.configure(values)


if __name__ == "__main__":
    print(manual_table(NEURAL), manual_table(RECURRENT), sep="\n\n")
