"""A paper's table beside ours, as Markdown, CSV and LaTeX."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from jaxcov.core.files import write_table
from jaxcov.jobs.sweep.results import Estimate
from jaxcov.store.folder import write_text

REPRODUCED, DIFFERS, STAND_IN, UNPUBLISHED = "reproduced", "differs", "stand-in", "no published figure"

_NEAR = 0.1  # of a published figure
_CSV = ("measure", "published_low", "published_high", "whose", *Estimate._fields, "verdict", "note")


class Span(NamedTuple):
    """A published range, or with one end left out, a bound."""

    low: float = -math.inf
    high: float = math.inf


Published = float | Span | None


class Measure(NamedTuple):
    name: str
    format: str = ",.0f"  # as in an f-string. Shares take a format with %, and are given from 0 to 1.


class Row(NamedTuple):
    """Each sequence has an entry for each of the table's measures, or is empty."""

    labels: tuple[str, ...]
    ours: Sequence[Estimate | None]
    published: Sequence[Published] = ()
    baseline: Sequence[Estimate | None] = ()
    stand_in: bool = False  # the paper's own subject is not available
    cause: str = "cause not found"  # shown if it differs

    @property
    def verdict(self) -> str:
        """Reproduced, if each of our means lies within a tenth of the published figure."""
        pairs = [pair for pair in zip(self.ours, self.published, strict=False) if pair[1] is not None]
        if self.stand_in or not pairs:
            return STAND_IN if self.stand_in else UNPUBLISHED
        return REPRODUCED if all(ours and _agrees(ours.mean, theirs) for ours, theirs in pairs) else DIFFERS


def _span(figure: Published) -> Span:
    return figure if isinstance(figure, Span) else Span() if figure is None else Span(figure, figure)


def _agrees(ours: float, figure: Published) -> bool:
    """A range or a bound is taken as it stands."""
    (low, high), room = _span(figure), 0 if isinstance(figure, Span) else _NEAR * abs(figure or 0)
    return low - room <= ours <= high + room


def _told(figure: Published, style: str) -> str:
    low, high = _span(figure)
    if math.isinf(low) or math.isinf(high):
        return "–" if figure is None else f"≥ {low:{style}}" if math.isinf(high) else f"≤ {high:{style}}"
    return f"{low:{style}} to {high:{style}}" if low != high else f"{low:{style}}"


def _measured(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return "–"
    return f"{estimate.mean:{style}}" + ("" if estimate.sd is None else f" ± {estimate.sd:{style}}")


class Table(NamedTuple):
    title: str
    about: str  # what was run, and where the published figures are from
    columns: tuple[str, ...]  # of the rows' labels
    measures: Sequence[Measure]
    rows: Sequence[Row]
    baseline: str = "Unguided"

    @property
    def _legend(self) -> str:
        return f"Cells: {' / '.join(measure.name for measure in self.measures)}."

    def _cells(self) -> tuple[list[str], list[list[str]]]:
        styles = [measure.format for measure in self.measures]
        rows = [
            [
                *row.labels,
                " / ".join(map(_told, row.published, styles)),
                " / ".join(map(_measured, row.ours, styles)),
                " / ".join(map(_measured, row.baseline, styles)),
                f"{row.verdict}: {row.cause}" if row.verdict == DIFFERS else row.verdict,
            ]
            for row in self.rows
        ]
        header = [*self.columns, "Published", "Ours", self.baseline, "Verdict"]
        used = [index for index in range(len(header)) if any(row[index] for row in rows)]
        return [header[index] for index in used], [[row[index] for index in used] for row in rows]

    def markdown(self) -> str:
        header, rows = self._cells()
        lines = [header, ["---"] * len(header), *rows]
        grid = "".join(
            "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines
        )
        return f"## {self.title}\n\n{self.about}\n\n{self._legend}\n\n{grid}"

    def latex(self) -> str:
        header, rows = self._cells()
        text = tabulate(rows, header, "latex_booktabs", disable_numparse=True)
        for sign, command in {
            "±": r"$\pm$",
            "≥": r"$\geq$",
            "≤": r"$\leq$",
            "–": "--",
            "×": r"$\times$",
            "λ": r"$\lambda$",
        }.items():
            text = text.replace(sign, command)
        return f"% {self.title}. {self._legend}\n{text}\n"

    def _records(self) -> Iterator[list[object]]:
        for row in self.rows:
            note = row.cause * (row.verdict == DIFFERS)
            for index, measure in enumerate(self.measures):
                ends = [
                    end if math.isfinite(end) else None
                    for end in _span(row.published[index] if row.published else None)
                ]
                for whose, estimates in (("ours", row.ours), ("baseline", row.baseline)):
                    if estimates and (estimate := estimates[index]):
                        yield [*row.labels, measure.name, *ends, whose, *estimate, row.verdict, note]

    def write(self, stem: Path) -> None:
        write_text(stem.with_suffix(".md"), self.markdown())
        write_text(stem.with_suffix(".tex"), self.latex())
        write_table(stem.with_suffix(".csv"), [*self.columns, *_CSV], self._records())
