"""The pages of runs that make no findings, and of sweeps."""

import csv
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from jaxcov.core.files import reading
from jaxcov.core.terminal import format_count
from jaxcov.reporting.html import coverage
from jaxcov.reporting.html.page import Page, Picture, Section, Share, Table, Transcript, uri
from jaxcov.store.folder import Run

_RANKED = 20
_GUARD = re.compile(r"^'(?=\s*[-=+@])")  # against formulas


def _read_rows(path: Path) -> list[dict[str, str]]:
    with reading(path, "a table of results"), path.open(encoding="utf-8", newline="") as file:
        header, *rows = ([_GUARD.sub("", cell) for cell in row] for row in csv.reader(file))
        return [dict(zip(header, row, strict=True)) for row in rows]


def _make_coverage_page(run: Run) -> Page:
    summary, entries = run.summary, run.summary["coverage"]
    page = Page("", coverage.describe_coverage(entries[:1], format_count(summary["seeds"], "row")))
    if len(entries) > 1:
        page.reasons.append(f"{coverage.describe_coverage(entries[1:], 'They also')}.")
    page.reasons += coverage.weakest_layers(entries)
    if summary["not_finite"]:
        page.reasons.append(
            f"Left out for a NaN or an infinity: {format_count(summary['not_finite'], 'row')}."
        )
    page.sections.append(Section("Coverage", coverage.tables({"the data": summary["coverage"]}, [""])))
    return page


def _make_ranking_page(run: Run) -> Page:
    from jaxcov.jobs.prioritize import RANKING

    assert run.path
    summary, page, first = run.summary, _make_coverage_page(run), _read_rows(run.path / RANKING)[:_RANKED]
    page.reasons.insert(0, f"{page.verdict}.")
    page.verdict = (
        f"{len(summary['subset']):,} of {format_count(summary['seeds'], 'row')} have the coverage of all"
    )
    orders = [[name, Share(f"{value:.4f}", value)] for name, value in summary["apfd"].items()]
    page.sections[:0] = [
        Section("First rows", [Table(list(first[0]), [list(row.values()) for row in first], 0)]),
        Section(
            "How soon each order shows the misclassified rows",
            [Table(["order", "APFD"], orders)] if orders else [],
        ),
    ]
    return page


def _make_mutation_page(run: Run) -> Page:
    from jaxcov.jobs.mutate.report import closing  # which imports optax, slowly

    summary, transcript = run.summary, Transcript()
    if "mutants" not in summary:
        return Page("", "The run has not ended, so it has no score yet")
    closing(transcript, summary, run.mutants, True)
    if summary["mutation_score"] is None:
        return Page(
            "",
            "No mutant passed the filter, so there is no score",
            sections=[Section("Mutants", transcript.blocks)],
        )
    verdict = f"The data has a mutation score of {summary['mutation_score']:.1%}"
    left = f"Of {format_count(summary['passed'], 'mutant')}, {summary['survived']:,} survived every row."
    return Page("", verdict, [left], sections=[Section("Mutants", transcript.blocks)])


def _make_detection_page(run: Run) -> Page:
    from jaxcov.jobs.detection.job import USELESS

    summary = run.summary
    tried = [
        [
            own["measure"],
            own["k"],
            own["m"],
            *(Share(f"{own[half]:.4f}", own[half]) for half in ("fitting", "held_out")),
        ]
        for own in summary["candidates"]
    ]
    warning = "That is little or no better than chance, so do not rely on it."
    return Page(
        "",
        f"The detector has an AUROC of {summary['auroc']:.3f} on held-out inputs, where chance is 0.5",
        [
            *([warning] if summary["auroc"] < USELESS else []),
            f"It was the best on the fitting half. Its balanced accuracy is {summary['accuracy']:.1%}.",
            f"It was fitted on half of {summary['benign']:,} benign and {summary['adversarial']:,} "
            "adversarial inputs, and tested on the rest.",
        ],
        sections=[
            Section(
                "Candidates", [Table(["measure", "k", "m", "AUROC, fitting half", "held-out half"], tried)]
            )
        ],
    )


PAGES = {
    "coverage": _make_coverage_page,
    "prioritize": _make_ranking_page,
    "mutate": _make_mutation_page,
    "detect": _make_detection_page,
}


def _format_estimate(row: dict[str, str] | None) -> str:
    if not row:
        return ""
    spread = f" ± {float(row['ci_high']) - float(row['mean']):,.4g}" if row["ci_high"] else ""
    return f"{float(row['mean']):,.6g}{spread}"


def make_sweep_page(folder: Path) -> Page:
    from jaxcov.jobs.sweep.commands import COMMANDS
    from jaxcov.jobs.sweep.job import RECORD
    from jaxcov.jobs.sweep.plots import PLOT
    from jaxcov.jobs.sweep.results import RESULTS

    if not (folder / RESULTS).exists():
        return Page(f"Sweep {folder.name}", "The sweep has not ended, so it has no results yet")
    rows, points = _read_rows(folder / RESULTS), defaultdict[tuple[str, ...], Any](dict)
    with reading(folder / RECORD, "a sweep's record"):
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        wanted = record.get("plot") or COMMANDS[record["command"]].plotted
    with reading(folder / RESULTS, "a sweep's results"):
        axes = list(rows[0])[: list(rows[0]).index("metric")]
        for row in rows:
            points[tuple(row[axis] for axis in axes)][row["metric"]] = row
        metrics = [metric for metric in wanted if any(metric in own for own in points.values())]
        table = [
            [
                *labels,
                max(int(row["n"]) for row in own.values()),
                *(_format_estimate(own.get(m)) for m in metrics),
            ]
            for labels, own in points.items()
        ]
        errors = {
            labels: row["error"] for labels, own in points.items() for row in own.values() if row["error"]
        }
        ranked = {
            m: sorted((row for row in rows if row["metric"] == m), key=lambda row: float(row["mean"]))
            for m in metrics
        }

    def at(row: dict[str, str]) -> str:
        return f"{_format_estimate(row)} at " + ", ".join(f"{axis}={row[axis]}" for axis in axes)

    sentences = [
        f"{metric} is {_format_estimate(own[0])} throughout"
        if own[0]["mean"] == own[-1]["mean"]
        else f"{metric} runs from {at(own[0])} to {at(own[-1])}"
        for metric, own in ranked.items()
    ]
    size = f"{format_count(len(points), 'point')}, of which {len(errors):,} had a run that failed."
    spread = f"Means of each point's runs, ± half their {100 * record['confidence']:g}% confidence intervals."
    blocks: list[Any] = [spread] if any(row["ci_high"] for row in rows) else []
    blocks.append(Table([*axes, "runs", *metrics], table, len(axes)))
    if (folder / PLOT).exists():
        blocks.append(Picture(uri("image/png", (folder / PLOT).read_bytes()), "The metrics over the grid"))
    failed = Table([*axes, "error"], [[*labels, error] for labels, error in errors.items()], len(axes) + 1)
    return Page(
        f"Sweep of {record['command']}: {folder.name}",
        sentences[0] if sentences else "No point has a result",
        [size, *(f"{each}." for each in sentences[1:])],
        sections=[Section("Results", blocks), Section("Failed points", [failed] if errors else [])],
    )
