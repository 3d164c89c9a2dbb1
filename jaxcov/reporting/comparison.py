"""Puts a comparison of two models into words, for the summary, the terminal and the page."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcov.core.buffers import take_rows
from jaxcov.core.task import find_task
from jaxcov.core.terminal import format_count
from jaxcov.planning.comparison import Rows, count_better, require_agreement
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.plan import Plan
from jaxcov.planning.quality import spelt
from jaxcov.reporting.showing import describe_answers
from jaxcov.search.confirmation import tabulate_answers
from jaxcov.search.judging import Judge
from jaxcov.store.folder import Part

_LISTED_ROWS = 100  # of those that differ unchanged, since the summary is written after every round
_JUDGED_VALUES = 2**24  # at once


def hold_to_first(findings: Part, task: str) -> Part:
    """Returns findings in which the first model's answer stands for the one that was expected."""
    if "got" not in findings:
        return findings
    name = "baseline" if find_task(task).predicts_next and findings["got"].ndim == 2 else "expected"
    return findings | {name: findings["got"][:, 0]}


def describe_label(inputs: Inputs, row: int) -> str:
    """Returns a row's label in words, or nothing where it has none or is too large for that."""
    task, data = inputs.meaning, inputs.data
    if data.y is None or task.structured or task.predicts_next:
        return ""
    if task.sequential:
        return spelt(inputs, data.y[row])
    return task.describe(task.targets(data, inputs.subjects[0].graph.outputs)[row], data.classes or ())


def describe_both(inputs: Inputs, findings: Part, index: int) -> list[str]:
    """Returns each model's answer to a finding. Of whole arrays the second is told against the first."""
    expected, first, second = describe_answers(inputs, findings, index)
    return [expected if inputs.meaning.structured else first, second]


def compare_rows(plan: Plan, judge: Judge, rows: Rows, show: Callable[[int, str], None]) -> dict[str, Any]:
    """Judges these rows as they are, adds them to the coverage, and returns a summary's `comparison`."""
    size = max(_JUDGED_VALUES // max(plan.search.domain.size, plan.subjects[0].graph.outputs), 1)
    differing, listed, counts = 0, list[dict[str, Any]](), list[list[int]]()
    for start in range(0, len(rows), size):
        verdicts = judge.judge_seeds(some := rows[start : start + size], cover=True)
        part = tabulate_answers(judge.oracle, verdicts.expected, verdicts.answers, verdicts.finite)
        part, some = take_rows((part | {"seed_row": plan.data.first_row + some}, some), verdicts.fails)
        for index, row in enumerate(some[: _LISTED_ROWS - len(listed)].tolist()):
            answers, label = describe_both(plan, part, index), describe_label(plan, row)
            listed.append({"row": plan.data.first_row + row, "answers": answers, "label": label})
        counts += filter(None, [count_better(plan, some, part["got"])])
        differing += len(some)
        show(start, "")
    require_agreement(plan, differing, len(rows), plan.options.min_accuracy)
    better = np.sum(counts, axis=0).tolist() if counts else None
    return {"rows": len(rows), "differing": differing, "better": better, "examples": listed}


def describe_better(summary: Mapping[str, Any], counts: Sequence[int], total: int) -> str:
    """Says on how many of so many inputs the labels side with each model."""
    (first, second), rest = summary["compared"], total - sum(counts)
    how = "right" if find_task(summary["settings"]["task"]).discrete else "nearer to the label"
    return f"{first} is {how} on {counts[0]:,}, {second} on {counts[1]:,}, and neither on {rest:,}"


def describe_unchanged(summary: Mapping[str, Any]) -> str:
    """Says how the models compare on the rows as they are."""
    own = summary["comparison"]
    rows = format_count(own["rows"], "row" if own["rows"] == summary["data"]["rows"] else "sampled row")
    if not own["differing"]:
        return f"The models agree on all {rows} as they are"
    share = own["differing"] / own["rows"]
    return f"The models differ on {own['differing']:,} of {rows} as they are ({share:.1%})"


def state_verdict(summary: Mapping[str, Any], cut_short: bool) -> str:
    """Returns the first sentence of a comparison's page."""
    unchanged, agreed = describe_unchanged(summary), summary["seeds"] - summary["already_failing"]
    differs, others = summary["comparison"]["differing"], format_count(summary.get("changed", agreed), "row")
    if found := summary["failing_seeds"]:
        count = f"{'at least ' if cut_short else ''}{found:,} of {agreed:,}"
        verb = f"and on {count} others" if differs else f"but differ on {count}"
        return f"{unchanged}, {verb} after a change"
    ending = ", but the search was cut short" if cut_short else ""
    if not summary.get("changed", agreed):
        return f"{unchanged}. No row was changed{ending}"
    return f"{unchanged}. No change to {others} on which they agree made them differ{ending}"


def explain_unchanged(summary: Mapping[str, Any]) -> list[str]:
    """Returns a sentence on which model is right where they differ unchanged, if the labels tell."""
    own = summary["comparison"]
    if not own["better"]:
        return []
    return [f"Where they differ unchanged, {describe_better(summary, own['better'], own['differing'])}."]
