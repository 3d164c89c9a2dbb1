"""Groups a run's findings by the expected answer, the model's answer, and the kind of change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxcov.core.buffers import join_rows, take_rows
from jaxcov.core.task import find_task
from jaxcov.planning.inputs import Inputs
from jaxcov.reporting.showing import describe_answers, read_answers
from jaxcov.search.confirmation import NOT_FINITE
from jaxcov.store.folder import Part, Run
from jaxcov.tasks.arrays import ArrayTask
from jaxcov.tasks.base import Task

_LIGHT = (
    "seed_row",
    "expected",
    "got",
    "baseline",
    "kind",
    "distance",
    "l2",
    "family",
    "change",
    "mutation",
    "amounts",
    "detail",
)


class Group(NamedTuple):
    expected: str
    got: str
    change: str
    findings: int
    seeds: Int[np.ndarray, " seeds"]  # the place of each one's smallest finding, smallest first


def read_light_columns(run: Run) -> Part:
    """Reads all findings without their inputs, which may not fit in memory."""
    parts = [{name: part[name] for name in _LIGHT if name in part} for part in run.parts()]
    return join_rows(parts) if parts else {}


def read_whole_findings(run: Run, places: Sequence[int]) -> dict[int, Part]:
    """Reads the findings at these positions with their inputs, each as a part of one row."""
    found, wanted, start = {}, np.array(places, int), 0
    for part in run.parts() if len(places) else ():
        for place in wanted[(wanted >= start) & (wanted < start + len(part["x"]))].tolist():
            found[place] = take_rows(part, [place - start])
        start += len(part["x"])
    return found


def _name_changes(run: Run, findings: Part) -> np.ndarray:
    if "change" in findings:
        return findings["change"]
    if "mutation" in findings:  # the last of a fuzzer's
        return np.strings.partition(findings["mutation"], ":")[0]
    return np.full(len(findings["kind"]), run.summary["settings"].get("constraint", "gradient steps"))


def _make_fault_keys(findings: Part, task: Task) -> tuple[Int[np.ndarray, "n columns"], Any]:
    """Returns a key for each finding, which is equal for findings of the same fault.

    It also returns each finding's first model at fault or, for a regression, whether the output rose.
    """
    count = len(findings["got"])
    expected = findings["baseline" if task.predicts_next else "expected"].reshape(count, 1, -1)
    got = findings["got"].reshape(*findings["got"].shape[:2], -1)
    if got.dtype.kind == "f":
        moved = np.nan_to_num(got - expected).reshape(count, -1)
        rose = moved[np.arange(count), np.abs(moved).argmax(axis=1)] > 0
        return rose[:, None].astype(int), rose
    model = task.differs(got, expected).argmax(axis=1)
    return np.hstack([expected[:, 0], got[np.arange(count), model]]), model


def _name_faults(findings: Part, inputs: Inputs | None) -> tuple[Int[np.ndarray, "n 1"], Any]:
    """Returns a key for each finding of an `ArrayTask`, and the two names that the key stands for."""
    places = range(len(findings["got"]))
    names = [("the seed's answer", "another")] * len(places)
    if inputs and isinstance(task := inputs.meaning, ArrayTask):
        names = [task.name_fault(read_answers(inputs, findings, place)[-1]) for place in places]
    return np.unique(names, axis=0, return_inverse=True)[1].reshape(-1, 1), names


def group_findings(run: Run, findings: Part, inputs: Inputs | None) -> list[Group]:
    """Returns the groups of findings, starting with those that come from the most seeds."""
    if not len(findings.get("got", ())):
        return []
    changes = _name_changes(run, findings)
    task = inputs.meaning if inputs else find_task(run.summary["settings"]["task"])
    faults, which = _name_faults(findings, inputs) if task.structured else _make_fault_keys(findings, task)
    broken = findings["kind"] == NOT_FINITE
    keys = np.c_[faults, broken, np.unique(changes, return_inverse=True)[1]].astype(np.int64)
    group = np.unique(np.ascontiguousarray(keys).view(f"V{keys[0].nbytes}")[:, 0], return_inverse=True)[1]
    # A slight turn moves a sharp edge as far as a large one does, so it is measured by its own amounts.
    amount = np.abs(findings.get("amounts", np.zeros((len(group), 0)))).sum(axis=1)
    order = np.lexsort((findings.get("l2", amount), findings["distance"], amount, group))
    pairs = group[order] * (findings["seed_row"].max() + 1) + findings["seed_row"][order]
    order = order[np.sort(np.unique(pairs, return_index=True)[1])]

    def name_answers(place: int) -> tuple[str, str]:
        if task.structured:
            return which[place]
        if findings["got"].dtype.kind == "f":
            what = "perplexity" if task.predicts_next else "output"
            return f"the seed's {what}", "higher" if which[place] else "lower"
        stored = findings["expected"][place], *findings["got"][place]
        described = (
            describe_answers(inputs, findings, place)
            if inputs
            else [str(each[each >= 0])[1:-1] for each in stored]
        )
        return described[0], described[1 + which[place]]

    groups = []
    members = np.split(order, np.flatnonzero(np.diff(group[order])) + 1)
    for count, seeds in zip(np.bincount(group).tolist(), members, strict=True):
        expected, got = name_answers(first := seeds[0])
        groups.append(
            Group(expected, "not finite" if broken[first] else got, str(changes[first]), count, seeds)
        )
    return sorted(groups, key=lambda own: (-len(own.seeds), findings["distance"][own.seeds[0]]))
