"""Keeps a run's folder true after every round, so that however the run ends nothing reported is lost."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from jaxcov.coverage.measure import summarise
from jaxcov.devices.lanes import joined, rows_of
from jaxcov.models.subject import CLASSES
from jaxcov.runs import folder, provenance
from jaxcov.runs.accuracy import Scores
from jaxcov.runs.plan import Plan
from jaxcov.runs.sheet import MOST_FINDINGS, write_sheet
from jaxcov.search.judge import Tables
from jaxcov.search.settlement import COUNTS, DISAGREEMENT, Round


class Recorder:
    """With no `path`, it holds the findings in memory."""

    def __init__(self, plan: Plan, path: Path | None, tables: Tables, scores: Scores | None) -> None:
        self.plan, self.path, self.tables = plan, path, tables
        self.counts: Counter[str] = Counter()
        self.faults: set[tuple[int, int]] = set()
        self.parts: list[folder.Part] = []
        self.shown: list[folder.Part] = []
        if path:
            folder.claim(path)
        self.fixed = provenance.record(plan, path)
        if scores:
            for model, score in zip(self.fixed["models"], scores.values, strict=True):
                model[scores.measure] = score if math.isfinite(score) else None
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
        self.tables = result.tables

    def draw(self) -> None:
        if self.path and self.shown:
            write_sheet(self.path / folder.SHEET, self.plan, joined(self.shown))

    def save(self, stopped: str, seconds: dict[str, float]) -> folder.Run:
        coverage = [
            {"model": index, **(c := summarise(name, criterion, table, subject))._asdict(), "value": c.value}
            for index, (subject, tables) in enumerate(
                zip(self.plan.search.subjects, self.tables, strict=True)
            )
            for (name, criterion), table in zip(self.plan.criteria.items(), tables, strict=True)
        ]
        summary: dict[str, Any] = {
            "format": folder.FORMAT,
            "stopped": stopped,
            **{name: self.counts[name] for name in COUNTS},
            "failing_seeds": self.counts["findings"],  # a gradient search leaves a seed at its first finding
            "distinct_faults": len(self.faults) if self.plan.task == CLASSES else None,
            "seconds": {name: round(value, 4) for name, value in seconds.items()},
            "coverage": coverage,
            **self.fixed,
        }
        # Through JSON, so that a summary is the same whether it is returned or loaded.
        summary = json.loads(json.dumps(summary))
        if self.path:
            folder.write_summary(self.path, summary)
        return folder.Run(summary, self.path, self.parts)
