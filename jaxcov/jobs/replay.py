"""Checks a saved run, or a later model against it. The stored bytes go through the plain graph."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.errors import InputError, naming
from jaxcov.core.files import PathLike
from jaxcov.data.dataset import evenly_spaced
from jaxcov.importers.loading import Spec, list_specs
from jaxcov.importers.outputs import OutputOptions
from jaxcov.planning.accuracy import CHECKED_ROWS, SkillOptions, clean_scores, require_skill
from jaxcov.planning.gates import FailureGate
from jaxcov.planning.plan import Plan
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.search import oracles
from jaxcov.search.custom_oracles import CustomOracle
from jaxcov.search.judging import Judge
from jaxcov.search.subwords.texts import RawTexts
from jaxcov.store.folder import Part, Run
from jaxcov.store.reopening import Scalings, has_other_model, reopen_search

_WORSE = 3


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


def _check_successor(run: Run, plan: Plan, judge: Judge, least: float | None) -> None:
    """Refuses a later model that scores badly on the clean seeds.

    One that is fed wrongly would fail for no fault of its own, or pass for ignoring its input.
    """
    if plan.data.y is None:
        return
    rows = evenly_spaced(len(plan.data), CHECKED_ROWS)
    scores = clean_scores(plan, rows, judge.judge_seeds(rows).answers)
    require_skill(plan, scores, plan.options.min_accuracy if least is None else least)
    for name, now, then in zip(plan.names, scores.values, run.summary["models"], strict=False):
        if scores.measure in ("rmse", "perplexity") and not now <= _WORSE * (then.get(scores.measure) or now):
            raise InputError(
                f"{name} has a clean {scores.measure} of {now:.4g}, over {_WORSE} times that of the run's "
                "model, so its findings would say little; check --divide, --mean and --std"
            )


@naming(model="models")
@accepts_plugins
def replay(
    run: Run | PathLike,
    *,
    models: Sequence[Spec] | None = None,
    data: PathLike | None = None,
    domain: PathLike | None = None,
    max_failing_seeds: int | None = None,
    preprocessing: Mapping[str, Any] | Scalings = (),
    output: str | int | None = None,
    min_accuracy: float | None = None,
    plugin: Any = None,
) -> Replay:
    """Checks that each finding of a saved run still fails and obeys its constraint.

    With other models than the run's, or with `max_failing_seeds`, the findings are a regression suite
    instead, and should fail no more.

    Args:
        run: A saved `Run`, or its folder.
        models: The run's models if their files have moved, or later ones to test.
        data: The run's data, if its file has moved.
        domain: Its file of rules, likewise.
        max_failing_seeds: How many seeds may still have a finding that fails.
        preprocessing: `divide`, `mean`, `std` or `bgr` for `models`, or a list with a dictionary for each.
        output: Their output, if they have several and do not name them as the run's models did.
        min_accuracy: Replaces the run's least accuracy for them.
        plugin: The modules or parts that the run used as plug-ins.

    Returns:
        `ok`, the number of `findings`, and the seed rows `failing`, `not_failing` and `breaking_constraint`.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> _ = jaxcov.generate("fgsm", model, "digits", rows="0:20", linf=8, out="runs/fgsm")
        >>> jaxcov.replay("runs/fgsm").ok
        True
    """
    most = FailureGate(max_failing_seeds).max_failing_seeds
    specs = list_specs(models or [])
    own = [preprocessing] * len(specs) if isinstance(preprocessing, Mapping) else preprocessing
    if preprocessing and not len(own) == len(specs) > 0:
        raise InputError("preprocessing is for the models that are given, once or once for each")
    if output is not None and not specs:
        raise InputError("--output is for the models that are given with --model")
    asked = OutputOptions.among({"output": output}).output
    run, plan = reopen_search(run, specs, data, domain, own if specs else None, asked)
    search, other = plan.search, has_other_model(run, plan)
    # New models that agree on a wrong class have not passed.
    compares = type(search.oracle) in (oracles.ClassOracle, oracles.LabelSetOracle) and not search.variants
    oracle = oracles.change(plan.task) if other and compares and not plan.compares else search.oracle
    judge = Judge(search.subjects, oracle, plan.data, search.domain, run.summary["findings"])
    if other:
        _check_successor(run, plan, judge, SkillOptions(min_accuracy).min_accuracy)
    result = Replay(0, [], [], [], 0 if other and most is None else most)
    for part in run.parts():
        seeds, expected = _seeds(plan, part), search.oracle.stored(part)
        rows = part["seed_row"] - plan.data.first_row
        is_relative = isinstance(oracle, CustomOracle) or not plan.subjects[0].meaning.discrete
        motion = None  # a stored answer has moved already
        if other and is_relative:  # a change is measured from its own answer
            expected, motion = judge.judge_seeds(rows).expected, part.get("motion")
        fails = judge.judge(rows, part["x"], expected, motion=motion).fails
        # A bound may count in the units of the run's own model, so it is checked under that alone.
        breaks = np.zeros_like(fails) if other else ~search.holds(seeds, part)
        if raw := RawTexts.of(plan.data):
            breaks |= ~raw.holds(rows, part)
        for listed, flags in zip(result[1:4], (~fails, breaks, fails), strict=True):
            listed += part["seed_row"][flags].tolist()
    return result._replace(findings=len(result.failing) + len(result.not_failing))
