"""Keeps a run's folder true after every round, so that however the run ends nothing reported is lost."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxcov.core.buffers import join_rows, take_rows
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.data.tokens.verbatim import tabulate_texts
from jaxcov.methods.registry import find_method
from jaxcov.planning.plan import Plan
from jaxcov.planning.quality import Quality
from jaxcov.reporting.progress import write_progress
from jaxcov.reporting.rows import write_rows
from jaxcov.reporting.showing import overview, show_findings
from jaxcov.search.confirmation import NOT_FINITE
from jaxcov.search.driver import Driver, Round, Snapshot
from jaxcov.store import checkpoint, folder

_MOST_POINTS = 256  # of the timeline


class Recorder:
    """Counts the rounds and writes them, from a thread, so that the device does not wait for the disk.

    Use it as a context manager. With no `path`, it holds the findings in memory.
    """

    def __init__(
        self,
        plan: Plan,
        path: Path | None,
        fixed: dict[str, Any],
        driver: Driver,
        trackers: Sequence[SuiteCoverage],
        quality: Quality | None,
    ) -> None:
        self.plan, self.path, self.trackers, self.quality = plan, path, trackers, quality
        self._driver, self.coverage = driver, [tracker.results() for tracker in trackers]
        self.closing: dict[str, Any] = {}  # what is worked out once, at the end
        self.counts = Counter(dict.fromkeys(driver.counts, 0))
        self.faults: set[int] = set()  # pairs of an expected and another class
        self.failing = np.zeros(len(plan.data), bool)  # by seed
        self.parts: list[folder.Part] = []
        self.lineage: list[folder.Part] = []
        self.shown: list[folder.Part] = []
        self.timeline: list[dict[str, Any]] = []
        self.fixed = fixed  # what the run is made from
        self._has_neurons = not plan.models[0].is_black_box
        # Its coverage starts with that of the seeds, which is what a user's gate is about.
        self._seed_coverage = self.coverage if driver.survey and self._has_neurons else None

    def __enter__(self) -> Self:
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="jaxcov-writer")
        self._written: Future[None] = self._writer.submit(lambda: None)
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()

    def _store(self, path: Path, result: Round, before: int, summary: dict[str, Any]) -> None:
        if (
            len(result.findings["x"]) or not before
        ):  # an empty first part shows the columns until one is found
            if result.lineage:  # first, so that no finding is ever without its ancestors
                folder.write_arrays(path / folder.LINEAGE / f"{before:09d}.npz", result.lineage)
            folder.write_arrays(path / folder.FINDINGS / f"{before:09d}.npz", result.findings)
        folder.write_summary(path, summary)

    def _note(self, findings: folder.Part) -> None:
        seeds = findings["seed_row"] - self.plan.data.first_row
        if self.path and (room := overview(self.plan)[1] - np.count_nonzero(self.failing)) > 0 and len(seeds):
            first = np.sort(np.unique(seeds, return_index=True)[1])  # the picture shows each seed once
            self.shown.append(take_rows(findings, first[~self.failing[seeds[first]]][:room]))
        self.failing[seeds] = True
        if self.plan.subjects[0].meaning.single_class:
            expected, got = take_rows(
                (findings["expected"][:, None], findings["got"]), findings["kind"] != NOT_FINITE
            )
            pairs = (np.broadcast_to(expected, got.shape).astype(np.int64) << 32) + got
            self.faults.update(np.unique(pairs[got != expected]).tolist())

    def add(self, result: Round, seconds: dict[str, float]) -> None:
        before = self.counts["findings"]
        result.findings.update(tabulate_texts(self.plan.data, result.findings))
        self._note(result.findings)
        self.counts.update(result.counts)
        if self.quality:
            self.quality.add(result)
        self.coverage = [tracker.results() for tracker in self.trackers]
        covered = [result.covered for results in self.coverage for result in results]
        counts = self._counts()
        point = {name: counts[name] for name in ("evaluations", "findings", "failing_seeds")}
        self.timeline = self.timeline[:: 1 + (len(self.timeline) >= _MOST_POINTS)]
        self.timeline.append(point | {"seconds": round(seconds["search"], 4), "covered": covered})
        if self.path:
            self._written.result()
            summary = self._summarise("running", seconds)
            self._written = self._writer.submit(self._store, self.path, result, before, summary)
        else:
            self.parts.append(result.findings)
            self.lineage += [result.lineage] if result.lineage else []

    def state(self, seconds: float) -> tuple[Snapshot, dict[str, Any]]:
        """Returns its part of a checkpoint, once the findings that this counts are in the folder."""
        self._written.result()
        trees: Snapshot = {"quality": [self.quality and (self.quality.after, self.quality.failing)]}
        return trees, {"counts": self.counts, "timeline": self.timeline, "seconds": seconds}

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        """Takes its counts from a checkpoint, and reads the findings up to there from the folder."""
        self.counts, self.timeline = Counter(saved.notes["counts"]), saved.notes["timeline"]
        self.coverage = [tracker.results() for tracker in self.trackers]
        if self.quality:
            ((self.quality.after, self.quality.failing),) = saved.take("quality", (self.failing,) * 2)
        left = self.counts["findings"]
        for part in folder.Run({"findings": left, "stopped": "running"}, self.path).parts():
            if left <= 0:
                break
            self._note(part)
            left -= len(part["x"])

    def _counts(self) -> dict[str, Any]:
        counts, failing = self.counts, int(np.count_nonzero(self.failing))
        # A fuzzer's tests are its mutants. Another search makes one for each seed that it can change.
        failures, tests = failing, counts["changed"]
        if "duplicates" in counts:
            failures, tests = counts["findings"] + counts["duplicates"], counts["evaluations"]
        return {
            **counts,
            "adversary_rate": failures / tests if tests else None,
            "failing_seeds": failing,
            "distinct_faults": len(self.faults) if self.plan.subjects[0].meaning.single_class else None,
        }

    def _remedy(self, stopped: str) -> str:
        """Says what would take a search that was cut short to every row."""
        plan = self.plan
        if stopped == "interrupted":
            return "--resume carries it on"
        limits = [
            f"--{name}" for name in ("seconds", "until_coverage") if plan.settings.get(name) is not None
        ]
        budget = plan.search.sufficient_budget(len(plan.data), plan.settings["round_size"])
        if budget is None:
            limits += ["--evaluations"] if plan.options.evaluations else []
            return f"leave out {' and '.join(limits)}"
        return f"--evaluations={budget} would do" + (f", without {' or '.join(limits)}" if limits else "")

    def finish(self, stopped: str, seconds: Callable[[], dict[str, float]]) -> folder.Run:
        self.closing = {"quality": self.quality.report()} if self.quality else {}
        self.closing |= self._driver.describe(ended=True)
        run = self.save("running", seconds())  # until the pictures are drawn
        summary, options = run.summary, self.plan.options
        tried = summary.get("changed", summary["seeds"] - summary["already_failing"])
        remedy = self._remedy(stopped) if run.cut_short else None
        gates = options.on_coverage(self._seed_coverage or self.coverage)
        # A row on which two models differ as it is needs no change to count.
        plain = (
            max(summary["comparison"]["differing"], summary["already_failing"]) if self.plan.compares else 0
        )
        if gates := gates + options.on_failures(summary["failing_seeds"] + plain, tried + plain, remedy):
            self.closing["gates"] = gates
        if self.path and self.shown:
            show_findings(self.path, self.plan, join_rows(self.shown))
        if self.path and self.plan.data.form:
            write_rows(self.path / folder.ROWS, self.plan, run.parts())
        if self.path and self._has_neurons and find_method(self.plan.method).plots:
            write_progress(self.path / folder.PROGRESS, summary)
        return self.save(stopped, seconds())

    def _summarise(self, stopped: str, seconds: dict[str, float]) -> dict[str, Any]:
        rest = {**self.closing, **self.fixed, "timeline": self.timeline}
        if self._seed_coverage:
            rest = {"seed_coverage": folder.list_coverage_entries(self._seed_coverage), **rest}
        rest = {**self._driver.describe(ended=False), **rest}
        return folder.summary(
            stopped, self._counts(), seconds, self.coverage if self._has_neurons else [], rest
        )

    def save(self, stopped: str, seconds: dict[str, float]) -> folder.Run:
        self._written.result()
        summary = self._summarise(stopped, seconds)
        if self.path:
            folder.write_summary(self.path, summary)
        return folder.Run(summary, self.path, self.parts, self.lineage, self.plan.data.form)
