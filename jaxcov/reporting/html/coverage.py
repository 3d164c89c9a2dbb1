"""The parts of a page that report coverage."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxcov.coverage.registry import parse_criterion
from jaxcov.reporting.blocks import HEADINGS, format_share, pick_main_entry, tabulate_blocks
from jaxcov.reporting.html.page import Fold, Share, Table

Entry = dict[str, Any]  # of a summary's `coverage`

_WEAKEST = 3


def _score(covered: float, total: int | None) -> Share:
    return Share(format_share(covered, total), None if total is None else covered / (total or 1))


def describe_coverage(entries: Sequence[Entry], what: str) -> str:
    """Returns a sentence that gives the first model's coverage."""
    parts = (
        f"{_score(e['covered'], e['total']).text} of {e['criterion']}" for e in entries if not e["model"]
    )
    return f"{what} cover {', '.join(parts)}"


def weakest_layers(entries: Sequence[Entry]) -> list[str]:
    """Returns a sentence that names the least covered layers, or nothing if there is no contrast."""
    entry = pick_main_entry(entries)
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
        split = [tabulate_blocks(each["layers"]) for each in entries]
        by_block = [
            Table([column, *HEADINGS], [[n, *(_score(*s) if s else "" for s in own)] for n, own in each.rows])
            for column, each in zip(columns, split, strict=True)
            if each.rows
        ]
        layers = [
            [layer, "" if total is None else total, *(_score(*each.others[layer]) for each in split)]
            for layer, (_, total) in split[0].others.items()
        ]
        if layers:
            by_layer = Table(["layer", "to cover", *columns], layers)
            is_open = first is pick_main_entry(next(iter(columns.values())))
            title = f"{name} by {'block' if by_block else 'layer'}"
            folds.append(Fold(title, [*by_block, by_layer], open=is_open))
    return [Table(["criterion", "what it counts", *columns], rows, 2), *folds] if rows else []
