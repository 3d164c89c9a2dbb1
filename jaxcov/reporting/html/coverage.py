"""The parts of a page that report coverage."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxcov.coverage.registry import parse_criterion
from jaxcov.reporting.html.page import Fold, Share, Table

Entry = dict[str, Any]  # of a summary's `coverage`

_WEAKEST = 3


def _score(covered: float, total: int | None) -> Share:
    if total is None:
        return Share(f"{covered:,.6g}", None)
    return Share(f"{covered / (total or 1):.1%}", covered / (total or 1))


def describe_coverage(entries: Sequence[Entry], what: str) -> str:
    """Returns a sentence that gives the first model's coverage."""
    parts = (
        f"{_score(e['covered'], e['total']).text} of {e['criterion']}" for e in entries if not e["model"]
    )
    return f"{what} cover {', '.join(parts)}"


def _pick_main_entry(entries: Sequence[Entry]) -> Entry:
    """Picks KMNC if it is there, since a threshold says more about a layer's type than about the data."""
    return next((each for each in entries if each["criterion"].lower().startswith("kmnc")), entries[0])


def weakest_layers(entries: Sequence[Entry]) -> list[str]:
    """Returns a sentence that names the least covered layers, or nothing if there is no contrast."""
    entry = _pick_main_entry(entries)
    shares = {name: own / total for name, (own, total) in entry["layers"].items() if total and own < total}
    if len(entry["layers"]) < 2 or not shares:
        return []
    names = (f"{name} ({shares[name]:.0%})" for name in sorted(shares, key=shares.__getitem__)[:_WEAKEST])
    return [f"Least covered under {entry['criterion']}: {', '.join(names)}."]


def tables(columns: Mapping[str, Sequence[Entry]], models: Sequence[str]) -> list[Any]:
    """Returns a table of total coverage, and then a folded one by layer for each criterion.

    Every column must have entries for the same models and criteria.
    """
    rows, folds = [], list[Fold]()
    for entries in zip(*columns.values(), strict=True):
        first = entries[0]
        name = first["criterion"] + (f" of {models[first['model']]}" if len(models) > 1 else "")
        about = " ".join(filter(None, [f"{parse_criterion(first['criterion']).about}.", first["note"]]))
        rows.append([name, about, *(_score(each["covered"], each["total"]) for each in entries)])
        layers = [
            [layer, "" if total is None else total, *(_score(*each["layers"][layer]) for each in entries)]
            for layer, (_, total) in first["layers"].items()
        ]
        if layers:
            by_layer = Table(["layer", "to cover", *columns], layers)
            is_open = first is _pick_main_entry(next(iter(columns.values())))
            folds.append(Fold(f"{name} by layer", [by_layer], open=is_open))
    return [Table(["criterion", "what it counts", *columns], rows, 2), *folds] if rows else []
