"""What the page of a search shows only if it compares two models."""

from typing import Any

import numpy as np

from jaxcov.core.buffers import take_rows
from jaxcov.core.terminal import format_count
from jaxcov.planning.comparison import count_better
from jaxcov.planning.inputs import Inputs
from jaxcov.reporting import comparison
from jaxcov.reporting.html import examples
from jaxcov.reporting.html.page import Example, Table
from jaxcov.reporting.showing import name_after_first
from jaxcov.store.folder import Part


def list_reasons(summary: dict[str, Any], findings: Part, inputs: Inputs | None) -> list[str]:
    """Says which model the labels side with, before a change and after one that keeps the label."""
    reasons = comparison.explain_unchanged(summary)
    if not inputs or not summary["findings"] or getattr(inputs.meaning, "moves", False):
        return reasons
    fair = [name for name, own in summary["families"].items() if own["keeps_answer"]]
    rows, answers = take_rows((findings["seed_row"], findings["got"]), np.isin(findings["family"], fair))
    if counts := count_better(inputs, rows - inputs.data.first_row, answers):
        found = format_count(len(rows), "finding")
        reasons.append(
            f"Of {found} that keep the label, {comparison.describe_better(summary, counts, len(rows))}."
        )
    return reasons


def report_unchanged(summary: dict[str, Any], inputs: Inputs | None) -> list[Any]:
    """Lists the rows on which the models differ as they are, with both answers."""
    own = summary.get("comparison", {})
    if not (listed := own.get("examples")):
        return []

    def name_row(row: int) -> str:
        return inputs.data.describe_row(row - inputs.data.first_row) if inputs else f"row {row}"

    header = ["input", *summary["compared"], *(["label"] if any(each["label"] for each in listed) else [])]
    rows = [[name_row(each["row"]), *each["answers"], each["label"]] for each in listed]
    note = (
        f"These are the first {len(listed)} of {own['differing']:,}."
        if own["differing"] > len(listed)
        else ""
    )
    return [*filter(None, [note]), Table(header, [row[: len(header)] for row in rows], len(header))]


def name_reference(expected: str, inputs: Inputs | None) -> str:
    """Rewords a group's expected answer where a task has named it after the seed."""
    is_label = inputs is not None and inputs.meaning.discrete
    return expected if is_label else name_after_first(expected)


def make_example(inputs: Inputs, names: list[str], finding: Part) -> Example:
    """Shows a finding with both answers, and with its seed's label."""
    pairs = zip(comparison.describe_both(inputs, finding, 0), names, strict=True)
    answers = ", ".join(map(" from ".join, pairs))
    if label := comparison.describe_label(inputs, int(finding["seed_row"][0]) - inputs.data.first_row):
        answers += f"; the seed's label is {label}"
    return examples.make_example(inputs, names, comparison.hold_to_first(finding, inputs.task), answers)
