"""Keeps a run's folder true after every round, so that however the run ends nothing reported is lost."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxcov.coverage.meter import Meter
from jaxcov.devices.lanes import joined, rows_of
from jaxcov.models.subject import CLASSES
from jaxcov.runs import folder, provenance
from jaxcov.runs.accuracy import Scores
from jaxcov.runs.plan import Plan
from jaxcov.runs.profiling import Source
from jaxcov.runs.sheet import MOST_FINDINGS, write_sheet
from jaxcov.search.settlement import COUNTS, DISAGREEMENT, Round


class Recorder:
    """With no `path`, it holds the findings in memory."""

    def __init__(
        self, plan: Plan, path: Path | None, meters: Sequence[Meter], profile: Source, scores: Scores | None
    ) -> None:
        self.plan, self.path, self.meters = plan, path, meters
        self.counts: Counter[str] = Counter()
        self.faults: set[tuple[int, int]] = set()
        self.parts: list[folder.Part] = []
        self.shown: list[folder.Part] = []
        if path:
            folder.claim(path)
        self.fixed = provenance.record(plan.method, plan, {}, profile, scores, path)
        if path:
            folder.write_text(path / folder.FLAGS, provenance.flag_file(self.fixed, path))

    def add(self, result: Round) -> None:
        findings, before = result.findings, self.counts["findings"]
        if not self.path:
            self.parts.append(findings)
        elif len(findings["x"]) or not before:  # an empty first part shows the columns until one is found
            folder.write_arrays(self.path / folder.FINDINGS / f"{before:09d}.npz", findings)
            if before < MOST_FINDINGS and len(findings["x"]):
                self.shown.append(rows_of(findings, np.arange(min(len(findings["x"]), MOST_FINDINGS))))
        if self.plan.task == CLASSES:
            expected, got = rows_of((findings["expected"], findings["got"]), findings["kind"] == DISAGREEMENT)
            self.faults |= {
                (e, g) for e, row in zip(expected.tolist(), got.tolist(), strict=True) for g in row if g != e
            }
        self.counts.update(result.counts)

    def draw(self) -> None:
        if self.path and self.shown:
            write_sheet(self.path / folder.SHEET, self.plan, joined(self.shown))

    def save(self, stopped: str, seconds: dict[str, float]) -> folder.Run:
        counts = {
            **{name: self.counts[name] for name in COUNTS},
            "failing_seeds": self.counts["findings"],  # a gradient search leaves a seed at its first finding
            "distinct_faults": len(self.faults) if self.plan.task == CLASSES else None,
        }
        summary = folder.summary(
            stopped, counts, seconds, [meter.results() for meter in self.meters], self.fixed
        )
        if self.path:
            folder.write_summary(self.path, summary)
        return folder.Run(summary, self.path, self.parts)
