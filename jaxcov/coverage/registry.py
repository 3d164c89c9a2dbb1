"""Criteria by name, as `--criterion` spells them. Run as a program, it prints the manual's tables."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

from jaxcov.core.errors import InputError, choose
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
_ALIASES = {"lsa": "lsc", "dsa": "dsc", "mdsa": "mdsc", "nsbcov": "sbcov", "n-sbcov": "sbcov"}
_ALIASES |= {
    "cc": "cell",
    "gc": "gate",
    "sq": "sequence",
    "bc": "boundary",
    "sc": "stepwise",
    "tc": "temporal",
}


_LAST = ("first", "last", "inputs", "novelty", "layer")  # in a usage line


def _settings(kind: type[Criterion]) -> dict[str, dataclasses.Field]:
    return {field.name: field for field in dataclasses.fields(kind) if "kind" in field.metadata}


def usage(name: str) -> str:
    """The name with its settings at their defaults."""
    defaults = {key: field.default for key, field in _settings(CRITERIA[name]).items()}
    shown = {key: "NAME" if key == "layer" else value for key, value in defaults.items()}
    settings = ",".join(
        f"{key}={value if isinstance(value, str) else format(value, 'g')}"
        for key, value in sorted(shown.items(), key=lambda item: item[0] in _LAST)
        if value is not None
    )
    return f"{name}:{settings}" if settings else name


def help_text() -> str:
    entries = (
        f"  {usage(name)}\n      {kind.about}{' *' * kind().needs_profile}" for name, kind in CRITERIA.items()
    )
    return "\n".join(["Criteria, with their defaults (* needs a profile):", *entries])


def manual_table(criteria: dict[str, type[Criterion]]) -> str:
    rows = (
        f"| `{usage(name)}` | {kind.about} | {'yes' * kind().needs_profile} | {'yes' * kind.ordered} |"
        for name, kind in criteria.items()
    )
    return "\n".join(["| `--criterion` | Measures | Profile | Order matters |", "|---|---|---|---|", *rows])


@contextlib.contextmanager
def blaming(text: str) -> Iterator[None]:
    """Names the criterion in any error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"--criterion={text}: {error}") from None


def parse_criterion(text: str) -> Criterion:
    """From NAME or NAME:KEY=VALUE,..."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    name = _ALIASES.get(name.lower(), name)
    kind, values = choose("criterion", name, CRITERIA), {}
    # A comma that no KEY= follows belongs to the value, as in a layer's name.
    for item in filter(None, re.split(r",(?=\s*\w+\s*=)", rest.rstrip(","))):
        key, _, value = (part.strip() for part in item.partition("="))
        with blaming(text):
            if key.lower() not in _settings(kind) or key.lower() in values:
                unset = [other for other in _settings(kind) if f"{other}=" not in usage(name.lower())]
                more = f", and perhaps {' or '.join(unset)}" * bool(unset)
                raise InputError(f"{key!r} is unknown or given twice; write {usage(name.lower())}{more}")
            wanted, parse, _ = _settings(kind)[key.lower()].metadata["kind"]
            try:
                values[key.lower()] = parse(value)
            except ValueError:
                raise InputError(f"{key} takes {wanted}, got {value!r}") from None
    return kind(**values)


if __name__ == "__main__":
    print(manual_table(NEURAL), manual_table(RECURRENT), sep="\n\n")
