"""DLFuzz (Guo, Jiang, Zhao, Chen and Sun, FSE 2018): gradient steps on one model, towards other classes.

A changed label is a failure. A mutant that adds coverage and stays close to its seed is searched from again.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import BINARY, TEXT
from jaxcov.core.errors import InputError, choose
from jaxcov.core.options import NAME, NOT_NEGATIVE, option, whole
from jaxcov.coverage.registry import parse_criterion
from jaxcov.methods.common import Context, GradientSettings, usual_linf
from jaxcov.search.gradient.constraints import AddOnly, Constraint
from jaxcov.search.gradient.driver import GradientSearch
from jaxcov.search.gradient.objectives import CHOICES, RivalsObjective
from jaxcov.search.oracles import ChangedLabel


@dataclass(frozen=True)
class DLFuzzSettings(GradientSettings):
    neuron_choice: str = option(NAME, "seldom", f"Which neurons dlfuzz raises: {', '.join(CHOICES)}.")
    neuron_count: int = option(whole(1, 1000), 10, "How many neurons it raises.")
    neuron_weight: float = option(NOT_NEGATIVE, 0.5, "The weight λ of their sum. 0 searches unguided.")
    rivals: int = option(whole(1), 4, "How many of the next classes dlfuzz raises, or deepfool weighs (9).")
    queue_l2: float = option(
        NOT_NEGATIVE, 0.02, "It searches on from a mutant within this relative L2 distance."
    )


def _incoming_weights(subject: BoundModel) -> Float[np.ndarray, " n"]:
    """Returns each neuron's mean absolute weight, or 0 if its layer has no kernel."""
    parts = []
    for name, width in subject.widths:
        kernel: Any = subject.params.get(name, {}).get("kernel", np.zeros(width))
        parts.append(
            np.abs(kernel).reshape(-1, width).mean(axis=0) if kernel.shape[-1] == width else np.zeros(width)
        )
    return np.concatenate(parts)


def compose(context: Context, given: DLFuzzSettings) -> tuple[GradientSearch, DLFuzzSettings]:
    """Returns the search, and the settings in force."""
    subjects, domain = context.subjects, context.domain
    if len(subjects) > 1 or not subjects[0].meaning.single_class or not subjects[0].layers:
        raise InputError(
            "dlfuzz takes one --model, a classifier with neurons that count; for other tasks try auto"
        )
    if domain.kind == TEXT:
        raise InputError("dlfuzz needs values that vary smoothly; for text try rnntest")
    choose("--neuron_choice", given.neuron_choice, dict.fromkeys(CHOICES))
    linf = usual_linf(domain, given.linf, domain.span / 8)
    defaults: dict[str, Any] = {
        "criterion": ("nc:t=0.25",),
        "steps": 3,
        "step": domain.span / 32,
        "linf": linf,
    }
    s: Any = dataclasses.replace(DLFuzzSettings(**defaults | given.given()), max_gap=None)
    s = dataclasses.replace(s, neuron_weight=0) if s.guided is False else s
    guide: Any = parse_criterion(s.criterion[0])
    if s.neuron_choice == "threshold" and not (guide.by_neuron and hasattr(guide, "t")):
        raise InputError("--neuron_choice=threshold needs nc or nc_raw as the first --criterion")
    objective = RivalsObjective(
        s.neuron_weight,
        getattr(guide, "t", 0.0),
        _incoming_weights(subjects[0]),
        min(s.rivals, subjects[0].classes - 1),
        min(s.neuron_count, subjects[0].neurons),
        s.neuron_choice,
        guide.needs[0],
    )
    constraint = AddOnly(1.0, 1.0) if domain.kind == BINARY else Constraint(s.step, s.linf)
    return GradientSearch(
        subjects, domain.replace(linf=s.linf), objective, constraint, ChangedLabel(), s.steps, s.queue_l2
    ), s
