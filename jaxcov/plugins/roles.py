"""The roles that a plug-in can have, and how a function, a class or an instance becomes one."""

import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from jaxcov.core import plugins
from jaxcov.core.errors import InputError
from jaxcov.core.plugins import Plugin
from jaxcov.core.task import list_tasks
from jaxcov.coverage import registry
from jaxcov.coverage.criteria.function import FunctionCriterion
from jaxcov.coverage.criterion import Criterion
from jaxcov.importers.keras.supplied import LayerFunction
from jaxcov.methods import deephunter, deepxplore, mutating
from jaxcov.methods.custom import FunctionMethod
from jaxcov.methods.registry import METHODS, Method
from jaxcov.mutation.operators.catalogue import FAMILIES, OPERATORS
from jaxcov.mutation.operators.custom import FunctionOperator, Operator
from jaxcov.search.custom_oracles import FunctionOracle
from jaxcov.search.fuzz.schedulers import FunctionScheduler, Scheduler
from jaxcov.search.gradient.constraints import Constraint, FunctionConstraint
from jaxcov.search.mutators.custom import FunctionMutation, Mutation
from jaxcov.search.oracles import Oracle
from jaxcov.tasks.base import Task
from jaxcov.tasks.custom import make_margin_task


class Role(NamedTuple):
    base: type
    wrap: Callable[..., Any]  # makes the part from a function and its decorator's keywords
    keywords: tuple[str, ...]  # of the jobs that take such parts
    taken: Collection[str]  # the built-in names


ROLES = {
    plugins.CRITERION: Role(
        Criterion, FunctionCriterion.of, ("criterion", "criteria"), [*registry.CRITERIA, *registry.ALIASES]
    ),
    plugins.MUTATION: Role(Mutation, FunctionMutation, ("mutations",), mutating.BUILT_IN),
    plugins.ORACLE: Role(Oracle, FunctionOracle, ("oracle",), [*deephunter.ORACLES, "lost_correction"]),
    plugins.CONSTRAINT: Role(Constraint, FunctionConstraint.of, ("constraint",), deepxplore.CONSTRAINTS),
    plugins.SCHEDULER: Role(Scheduler, FunctionScheduler.of, ("scheduler",), deephunter.SCHEDULERS),
    plugins.OPERATOR: Role(Operator, FunctionOperator, ("operators",), [*OPERATORS, *FAMILIES, "control"]),
    plugins.TASK: Role(Task, make_margin_task, ("task",), list_tasks()),
    plugins.LAYER: Role(LayerFunction, LayerFunction, (), ()),  # no setting names one; a model's file does
    # A summary's `method` may also name a command.
    plugins.METHOD: Role(
        Method, FunctionMethod, ("method",), [*METHODS, "coverage", "prioritize", "mutate", "detect"]
    ),
}


def _check_name(role: str, name: str, how: str) -> str:
    if not re.fullmatch(r"[a-z_][a-z0-9_]*", name := name.lower()):
        raise InputError(f"{name!r} cannot name a {role}, which takes letters, digits and _; {how}")
    if name in ROLES[role].taken:
        raise InputError(f"{name!r} is the name of a built-in {role}; {how}")
    return name


def wrap_function(role: str, function: Callable[..., Any], name: str | None = None, **options: Any) -> Plugin:
    """Returns the plug-in for a plain function."""
    name = name or getattr(getattr(function, "func", function), "__name__", type(function).__name__).strip(
        "<>"
    )
    name = _check_name(role, name, f'give it another with jaxcov.as_{role}(function, name="...")')
    return Plugin(role, name, ROLES[role].wrap(function, **options), function)


def wrap_instance(role: str, part: Any, name: str | None = None) -> Plugin:
    """Returns the plug-in for a subclass of the role's base, or for an instance of one."""
    kind: Any = part if isinstance(part, type) else type(part)
    name = name or vars(kind).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__)
    name = _check_name(role, name, f'give the class {kind.__name__} an attribute name = "..."')
    if inspect.isabstract(kind):
        raise InputError(f"the {role} {name} lacks {', '.join(sorted(kind.__abstractmethods__))}")
    try:
        return Plugin(role, name, kind() if part is kind else part, kind)
    except TypeError as error:
        raise InputError(f"the {role} {name} needs a default for each setting: {error}") from None


def find_role(value: Any) -> str | None:
    """Returns the role of a plug-in, of a subclass of a role's base, or of an instance of one."""
    if isinstance(value, Plugin):
        return value.role
    kind = value if isinstance(value, type) else type(value)
    return next((role for role, entry in ROLES.items() if issubclass(kind, entry.base)), None)


def as_plugin(role: str, value: Any) -> Plugin:
    """Returns the plug-in for whatever a caller passed as a part of that role."""
    if (own := find_role(value)) == role:
        return value if isinstance(value, Plugin) else wrap_instance(role, value)
    if own is None and callable(value) and not isinstance(value, type):
        return wrap_function(role, value)
    described = f"{value!r}" if own is None or isinstance(value, Plugin) else f"a part of the role {own}"
    raise InputError(
        f"--{ROLES[role].keywords[0]} takes names, functions or subclasses of "
        f"jaxcov.{ROLES[role].base.__name__}, got {described}"
    )
