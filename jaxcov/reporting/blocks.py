"""Arranges a transformer's coverage as a short table of block by kind."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxcov.core.terminal import Terminal
from jaxcov.coverage.criterion import Score
from jaxcov.graph.blocks.neurons import KINDS, parse_part

HEADINGS = tuple(kind.replace("_", "-") for kind in KINDS)
MOST_NAMED = 8  # layers around the blocks; more than so many share a row


class BlockTable(NamedTuple):
    """One criterion's scores: by block and kind, and for the other layers with all blocks as one of them."""

    rows: list[tuple[str, list[Score | None]]]
    others: dict[str, Score]


def _add_up(scores: Sequence[Score]) -> Score:
    totals = [total for _, total in scores if total is not None]
    return sum(covered for covered, _ in scores), sum(totals) if totals else None


def _pool(title: str, scores: dict[str, Score]) -> dict[str, Score]:
    return {title: _add_up(list(scores.values()))} if len(scores) > MOST_NAMED else scores


def tabulate_blocks(layers: Mapping[str, Any]) -> BlockTable:
    """Splits scores by layer into the two tables. It has no `rows` unless several kinds have a score."""
    scores: dict[str, Score] = {name: (covered, total) for name, (covered, total) in layers.items()}
    parts = {part: score for name, score in scores.items() if (part := parse_part(name))}
    if len({kind for _, kind in parts}) < 2:
        return BlockTable([], scores)
    numbers = dict.fromkeys(number for number, _ in parts)
    rows = [(f"block {number}", [parts.get((number, kind)) for kind in KINDS]) for number in numbers]
    by_kind = ([score for (_, own), score in parts.items() if own == kind] for kind in KINDS)
    rows.append(("all blocks", [_add_up(each) if each else None for each in by_kind]))
    names = list(scores)
    end = max(place for place, name in enumerate(names) if parse_part(name))
    before, after = ({n: scores[n] for n in some if not parse_part(n)} for some in (names[:end], names[end:]))
    blocks = {"all blocks": _add_up(list(parts.values()))}
    return BlockTable(rows, _pool("backbone", before) | blocks | _pool("head", after))


def pick_main_entry(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Picks KMNC if it is there, since a threshold says more about a layer's type than about the data."""
    return next((each for each in entries if each["criterion"].lower().startswith("kmnc")), entries[0])


def format_share(covered: float, total: int | None) -> str:
    return f"{covered:,.6g}" if total is None else f"{covered / (total or 1):.1%}"


def print_blocks(terminal: Terminal, criterion: str, table: BlockTable) -> None:
    """Prints a criterion's table of block by kind, if it has one."""
    if table.rows:
        rows = ([name, *(format_share(*each) if each else "" for each in own)] for name, own in table.rows)
        terminal.table([criterion, *HEADINGS], rows)
        terminal.say()
