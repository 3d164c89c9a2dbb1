"""DeepXplore (Pei, Cao, Yang and Jana, SOSP 2017): models for one task act as each other's oracle.

From a seed on which they agree, it ascends a joint objective under a constraint until they do not.
docs/deepxplore.md lists where this departs from the paper and from its program, and why.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcov.core.domain import BINARY, IMAGE, SERIES, SERIES_SPAN, TABLE, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.options import NAME, NOT_NEGATIVE, POSITIVE, SHARE, SWITCH, option, pair, whole
from jaxcov.core.plugins import CONSTRAINT, choose_part, require_shape
from jaxcov.methods.common import (
    Context,
    GradientSettings,
    differing_answers,
    seed_outputs,
    steers,
    usual_gap,
    usual_linf,
)
from jaxcov.search.gradient.constraints import (
    AddOnly,
    Blackout,
    Constraint,
    FunctionConstraint,
    Light,
    Occlusion,
)
from jaxcov.search.gradient.driver import GradientSearch
from jaxcov.search.gradient.objectives import JointObjective


@dataclass(frozen=True)
class DeepXploreSettings(GradientSettings):
    constraint: str | None = option(
        NAME,
        None,
        "light, occl or blackout for images; tabular; binary; or your own. "
        "By default occl, or what the data is.",
    )
    target: int | None = option(
        whole(0), None, "The model to lead astray, from 0. By default drawn for each seed."
    )
    lambda1: float | None = option(
        NOT_NEGATIVE, None, "Weight of the target model's term: 1, or 2 for a table."
    )
    lambda2: float | None = option(
        NOT_NEGATIVE,
        None,
        "Weight of the neurons' term: 0.1, or 0.5 for binary features. 0 searches unguided.",
    )
    threshold: float | None = option(SHARE, None, "Short for --criterion=nc:t=THRESHOLD. By default 0.")
    patch_size: tuple[int, int] | None = option(
        pair(whole(1), repeat=True), None, "HEIGHT,WIDTH for occl and blackout."
    )
    patch_corner: tuple[int, int] | None = option(
        pair(whole(0)), None, "Top left ROW,COLUMN for occl. By default 0,0."
    )
    gain: float | None = option(POSITIVE, None, "Multiplies the step of light. By default 1.")
    sign_change: bool | None = option(
        SWITCH,
        None,
        "Regression outputs that disagree must also differ in sign, as for steering. "
        "By default on if the seeds' outputs have both signs.",
    )


class _Recipe(NamedTuple):
    kinds: tuple[str, ...]
    defaults: Callable[
        [Domain, DeepXploreSettings], dict[str, Any]
    ]  # holds every setting that the constraint uses
    build: Callable[[Any], Constraint]


def _patch_size(domain: Domain, small: int, large: int) -> tuple[int, ...]:
    """Returns the default patch: the paper's `small` side for MNIST in proportion, or its `large` side.

    The first serves small images, and the second photographs.
    """
    return tuple(max(1, round(n * small / 28)) if n <= 64 else min(large, n // 2) for n in domain.shape[:2])


def _light_defaults(domain: Domain, given: DeepXploreSettings) -> dict[str, Any]:
    # The mean of n values of RMS 1 is of the order of 1/√n, so the step must grow with the image.
    step = domain.span / 64 * math.sqrt(math.prod(domain.shape))
    return {"step": float(f"{step:.2g}"), "linf": domain.span / 4, "gain": 1.0}


def _occlusion_defaults(domain: Domain, given: DeepXploreSettings) -> dict[str, Any]:
    return {
        "step": domain.span / 4,
        "linf": math.inf,
        "patch_size": _patch_size(domain, 10, 50),
        "patch_corner": (0, 0),
    }


def _blackout_defaults(domain: Domain, given: DeepXploreSettings) -> dict[str, Any]:
    return {
        "step": domain.span / 4,
        "linf": max(domain.span / 2, given.step or 0),
        "patch_size": _patch_size(domain, 6, 10),
    }


def _tabular_defaults(domain: Domain, given: DeepXploreSettings) -> dict[str, Any]:
    deviation = domain.span if domain.kind in (TABLE, BINARY) else domain.span / SERIES_SPAN
    return {"step": deviation / 10, "linf": max(deviation * 3, given.step or 0), "lambda1": 2.0}


CONSTRAINTS = {
    "occl": _Recipe(
        (IMAGE, SERIES),
        _occlusion_defaults,
        lambda s: Occlusion(s.step, s.linf, s.patch_corner, s.patch_size),
    ),
    "light": _Recipe((IMAGE,), _light_defaults, lambda s: Light(s.step, s.linf, s.gain)),
    "blackout": _Recipe(
        (IMAGE, SERIES), _blackout_defaults, lambda s: Blackout(s.step, s.linf, s.patch_size)
    ),
    "binary": _Recipe((BINARY,), lambda *_: {"lambda2": 0.5}, lambda _: AddOnly(1.0, 1.0)),
    "tabular": _Recipe((TABLE, BINARY, SERIES), _tabular_defaults, lambda s: Constraint(s.step, s.linf)),
}


def _custom_defaults(domain: Domain, given: DeepXploreSettings) -> dict[str, Any]:
    if domain.kind == BINARY:
        return {"step": 1.0, "linf": 1.0, "lambda2": 0.5}
    if domain.kind in (TABLE, SERIES):
        return _tabular_defaults(domain, given)
    return {"step": domain.span / 64, "linf": max(domain.span / 8, given.step or 0)}


def _find_recipe(context: Context, name: str) -> _Recipe:
    """Returns a built-in constraint's recipe, or one for the user's, which it checks as it builds it."""
    chosen, domain = choose_part(CONSTRAINT, name, CONSTRAINTS, "--constraint"), context.domain
    if name in CONSTRAINTS:
        return chosen

    def build(s: Any) -> Constraint:
        own = chosen.replace(step=s.step, linf=s.linf)
        own = own.replace(shape=context.data.shape) if isinstance(own, FunctionConstraint) else own
        rows = np.zeros((3, domain.size), np.float32), np.zeros((3, 2), np.uint32)
        direction = jax.eval_shape(type(own).direction, own, domain, *rows)
        shape = (3, 1) if getattr(direction, "shape", None) == (3, 1) else rows[0].shape
        require_shape(f"for 3 inputs the constraint {name}", "directions", direction, shape)
        return own

    return _Recipe((domain.kind,), _custom_defaults, build)


def _changes_sign(context: Context) -> bool:
    """Tells whether outputs take both signs. Prices never do, and so could never be found to disagree."""
    if steers(context.subjects[0]):
        return True
    outputs = seed_outputs(context)
    return bool(
        len(outputs) and (np.minimum((outputs > 0).mean(axis=0), (outputs < 0).mean(axis=0)) >= 0.1).all()
    )


def _resolve_settings(given: DeepXploreSettings, context: Context) -> DeepXploreSettings:
    """Fills in every default, and drops the settings that this constraint and task do not use."""
    domain = context.domain
    fitting = [name for name, recipe in CONSTRAINTS.items() if domain.kind in recipe.kinds]
    if domain.kind == IMAGE and len(context.data.shape) == 1:  # flattened pixels are also rows of a table
        fitting.append("tabular")
    if not fitting:
        raise InputError(
            f"deepxplore has no constraint for {domain.kind}; try rnntest, testrnn or deepstellar"
        )
    has_no_picture = domain.kind == SERIES or domain.shape[1:] == (1, 1)
    name = given.constraint or ("tabular" if has_no_picture else fitting[0])
    recipe = _find_recipe(context, name)
    if name in CONSTRAINTS and name not in fitting:
        raise InputError(
            f"--constraint={name} does not suit {domain.kind} data; choose from {', '.join(fitting)}"
        )
    if given.criterion and given.threshold is not None:
        raise InputError("give --threshold or --criterion, not both")
    criterion = given.criterion or (f"nc:t={given.threshold or 0:g}",)
    defaults: dict[str, Any] = {
        "constraint": name,
        "criterion": criterion,
        "steps": 50,
        "lambda1": 1.0,
        "lambda2": 0.1,
    } | recipe.defaults(domain, given)
    if context.subjects[0].meaning.continuous:
        sign_change = _changes_sign(context) if given.sign_change is None else given.sign_change
        defaults |= {"max_gap": usual_gap(context, given), "sign_change": sign_change}
    elif context.subjects[0].meaning.structured:
        defaults["max_gap"] = usual_gap(context, given)
    if "linf" in defaults:
        defaults["linf"] = usual_linf(domain, given.linf, defaults["linf"])
    settled = given.within(defaults | {"target": None, "guided": None})
    return dataclasses.replace(settled, lambda2=0) if given.guided is False else settled


def compose(context: Context, given: DeepXploreSettings) -> tuple[GradientSearch, DeepXploreSettings]:
    """Returns the search, and the settings in force."""
    subjects, domain = context.subjects, context.domain
    if len(subjects) < 2:
        raise InputError("deepxplore compares models with each other; give --model two or more times")
    if subjects[0].decoder:
        raise InputError("deepxplore compares classes or quantities, not sequences; try rnntest")
    if given.target is not None and given.target >= len(subjects):
        raise InputError(
            f"--target={given.target} names no model; they are numbered 0 to {len(subjects) - 1}"
        )
    s: Any = _resolve_settings(given, context)
    corner = s.patch_corner or (0, 0)
    if s.patch_size and any(
        a + n > limit for a, n, limit in zip(corner, s.patch_size, domain.shape, strict=False)
    ):
        raise InputError(
            f"--patch_size={s.patch_size} at corner {corner} does not fit in images of {domain.shape[:2]}"
        )
    oracle = differing_answers(context, s.max_gap, s.sign_change)
    objective = JointObjective(s.lambda1, s.lambda2, subjects[0].meaning, s.target)
    domain = domain.replace(linf=s.linf or math.inf)
    constraint = _find_recipe(context, s.constraint).build(s)
    return GradientSearch(subjects, domain, objective, constraint, oracle, s.steps), s
