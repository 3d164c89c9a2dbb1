"""Checks a saved run: its stored bytes go through the plain graph, with none of the search's rewrites."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from jaxcov.data.loading import Data
from jaxcov.devices.compiling import backend
from jaxcov.errors import InputError
from jaxcov.files import PathLike, reading, sha256
from jaxcov.methods.registry import METHODS
from jaxcov.models.live import is_factory
from jaxcov.models.loading import Spec, listed_specs, open_model
from jaxcov.models.subject import lanes_for
from jaxcov.runs.folder import SUMMARY, Part, Run, load_run
from jaxcov.runs.inputs import Inputs
from jaxcov.runs.plan import Plan, make_plan
from jaxcov.runs.provenance import locate
from jaxcov.search.judge import Judge

T = TypeVar("T", bound=Inputs)


class Replay(NamedTuple):
    """The lists hold the seed rows of the findings that did not pass."""

    findings: int
    not_failing: list[int]
    breaking_constraint: list[int]

    @property
    def ok(self) -> bool:
        return not self.not_failing and not self.breaking_constraint


def _same(what: str, now: str | None, then: str | None) -> None:
    if now != then:
        raise InputError(f"{what} is not what the run used: its SHA-256 is {now}, not {then}")


def loaded_again(
    run: Run,
    models: Sequence[Spec] | None,
    data: Data | None,
    domain: PathLike | None,
    load: Callable[..., T],
) -> T:
    """A run's inputs, checked to be the same. `load` takes models, data, labels and settings."""
    if (folder := run.path) is None:
        raise InputError("this run was not saved, so it cannot be replayed; give generate an `out` folder")
    with reading(folder / SUMMARY, "a run's summary"):
        used = [
            (locate(m["source"], folder), m["sha256"], m["architecture_sha256"], dict(m["preprocessing"]))
            for m in run.summary["models"]
        ]
        source, data_hash, domain_hash = (
            run.summary["data"][key] for key in ("source", "sha256", "domain_sha256")
        )
        settings = {name: value for name, value in run.summary["settings"].items() if name != "profile"}
    with_rules = isinstance(data, str | os.PathLike) and settings.get("domain") == source
    if moved := domain or (data if with_rules else None):
        settings["domain"] = moved
    models = models and listed_specs(models)
    if models and len(models) != len(used):
        raise InputError(f"the run used {len(used)} models, but --model was given {len(models)} times")
    loaded = []
    for index, (spec, digest, described, preprocessing) in enumerate(used):
        if not models and (spec is None or is_factory(spec)):
            # Opening a run must not run code that it names.
            told = f"{spec}, which is code" if spec else "a module in memory"
            raise InputError(f"model {index} of the run was {told}; to use it again, give each --model")
        loaded.append(open_model(models[index] if models else spec, **preprocessing))
        now = loaded[-1].source
        if now and now.sha256 and digest:
            _same(f"the model {now.spec}", now.sha256, digest)
            _same(f"the architecture of {now.spec}", now.architecture_sha256, described)
    plan = load(loaded, locate(source, folder) if data is None else data, None, settings)
    for model, then in zip(plan.models, run.summary["models"], strict=True):
        if (
            not (model.source and model.source.sha256 and then["sha256"])
            and then.get("checksum") != model.checksum()
        ):
            raise InputError(f"the weights of {model.name} are not those that the run used")
    _same(f"the data in {plan.data.source}", plan.data.sha256(), data_hash)
    if rules := plan.settings.get("domain"):
        _same(rules, sha256(Path(rules)), domain_hash)
    return plan


def reopened(
    run: Run | PathLike, models: Sequence[Spec] | None, data: PathLike | None, domain: PathLike | None
) -> tuple[Run, Plan]:
    """With its models and data loaded again, and checked to be the same."""
    run = run if isinstance(run, Run) else load_run(run)
    if run.summary["method"] not in METHODS:
        advice = "; export one of its mutants with --mutant=NAME" * ("mutants" in run.summary)
        raise InputError(
            f"{run.path or 'this'} is a run of `jaxcov {run.summary['method']}`, "
            f"which makes no findings{advice}"
        )
    return run, loaded_again(run, models, data, domain, functools.partial(make_plan, run.summary["method"]))


def _seeds(plan: Plan, part: Part) -> np.ndarray:
    data, x, rows = plan.data, part["x"], part["seed_row"] - plan.data.first_row
    if (x.dtype, x.shape[1:]) != (data.x.dtype, data.shape):
        raise InputError(
            f"the findings are {x.dtype} {x.shape[1:]}, but the data is {data.x.dtype} {data.shape}"
        )
    if rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= len(data))).any():
        raise InputError("a finding's seed_row is not one of the run's seeds")
    return data.take(rows)


def replay(
    run: Run | PathLike,
    *,
    models: Sequence[Spec] | None = None,
    data: PathLike | None = None,
    domain: PathLike | None = None,
) -> Replay:
    """Checks that each finding still fails and obeys its constraint.

    `models`, `data` and `domain` say where the run's files are now, if they have moved.
    """
    run, plan = reopened(run, models, data, domain)
    search = plan.search
    judge = Judge(
        search.subjects,
        search.oracle,
        [],
        search.domain,
        lanes_for(search.subjects, backend(), run.summary["findings"]),
    )
    judge.compile(search.oracle.given(plan.data, search.subjects[0].graph.outputs))
    count, not_failing, breaking = 0, [], []
    for part in run.parts():
        obeys = search.holds(_seeds(plan, part), part)
        not_failing += part["seed_row"][~judge(part["x"], 0, search.oracle.stored(part))[0].fails].tolist()
        breaking += part["seed_row"][~obeys].tolist()
        count += len(obeys)
    return Replay(count, not_failing, breaking)
