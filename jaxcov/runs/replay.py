"""Checks a saved run, or a later model against it. The stored bytes go through the plain graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcov.data.tasks import CLASSES
from jaxcov.devices.compiling import backend
from jaxcov.devices.lanes import rows_of
from jaxcov.errors import InputError
from jaxcov.files import PathLike
from jaxcov.models.loading import Spec
from jaxcov.models.subject import lanes_for
from jaxcov.runs.accuracy import CHECKED_ROWS, clean_scores, evenly_spaced, require_skill
from jaxcov.runs.folder import Part, Run
from jaxcov.runs.gates import FailureGate
from jaxcov.runs.plan import Plan
from jaxcov.runs.reopening import has_other_model, reopened
from jaxcov.search.judge import Judge


class Replay(NamedTuple):
    """The lists hold the seed rows of findings."""

    findings: int
    not_failing: list[int]
    breaking_constraint: list[int]
    failing: list[int]
    # If the findings were a regression suite, how many of their seeds may still fail.
    max_failing_seeds: int | None = None

    @property
    def ok(self) -> bool:
        if self.max_failing_seeds is None:
            return not self.not_failing and not self.breaking_constraint
        return len(set(self.failing)) <= self.max_failing_seeds and not self.breaking_constraint


def _seeds(plan: Plan, part: Part) -> np.ndarray:
    data, x, rows = plan.data, part["x"], part["seed_row"] - plan.data.first_row
    if (x.dtype, x.shape[1:]) != (data.x.dtype, data.shape):
        raise InputError(
            f"the findings are {x.dtype} {x.shape[1:]}, but the data is {data.x.dtype} {data.shape}"
        )
    if rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= len(data))).any():
        raise InputError("a finding's seed_row is not one of the run's seeds")
    return data.take(rows)


def _check_successor(plan: Plan, judge: Judge, given: Any) -> None:
    """A model that is fed wrongly would fail for no fault of its own."""
    if plan.data.y is not None:
        rows = evenly_spaced(len(plan.data), CHECKED_ROWS)
        answers = judge(plan.data.take(rows), 0, rows_of(given, rows))[0].answers
        require_skill(plan, clean_scores(plan, rows, answers), plan.options.min_accuracy)


def replay(
    run: Run | PathLike,
    *,
    models: Sequence[Spec] | None = None,
    data: PathLike | None = None,
    domain: PathLike | None = None,
    max_failing_seeds: int | None = None,
) -> Replay:
    """Checks that each finding still fails and obeys its constraint.

    `models`, `data` and `domain` say where the run's files are now, if they have moved. With other `models`
    than the run's, or with `max_failing_seeds`, the findings are a regression suite, and should fail no more.
    """
    most = FailureGate(max_failing_seeds).max_failing_seeds
    run, plan = reopened(run, models, data, domain, any_model=bool(models))
    search, other = plan.search, has_other_model(run, plan)
    lanes = lanes_for(search.subjects, backend(), run.summary["findings"])
    judge = Judge(search.subjects, search.oracle, [], search.domain, lanes)
    judge.compile(given := search.oracle.given(plan.data, search.subjects[0].graph.outputs))
    if other:
        _check_successor(plan, judge, given)
    result = Replay(0, [], [], [], 0 if other and most is None else most)
    for part in run.parts():
        seeds, expected = _seeds(plan, part), search.oracle.stored(part)
        if other and plan.task != CLASSES:  # where a change is measured from the model's own answer
            expected = judge.expectation(seeds, rows_of(given, part["seed_row"] - plan.data.first_row))
        fails = judge(part["x"], 0, expected)[0].fails
        for rows, flags in zip(result[1:4], (~fails, ~search.holds(seeds, part), fails), strict=True):
            rows += part["seed_row"][flags].tolist()
    return result._replace(findings=len(result.failing) + len(result.not_failing))
