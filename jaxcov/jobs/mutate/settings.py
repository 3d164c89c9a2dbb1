"""The settings of `mutate`, and those that it takes over from an earlier run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxcov.backends.execution import ExecutionOptions
from jaxcov.binding.layers import LayerOptions
from jaxcov.core.errors import InputError
from jaxcov.core.options import (
    NAME,
    PART,
    POSITIVE,
    SHARE,
    TEXT,
    Kind,
    Options,
    one_of,
    option,
    several,
    whole,
)
from jaxcov.methods.deepkernel import KernelOptions
from jaxcov.mutation.operators.catalogue import FAMILIES
from jaxcov.mutation.operators.change import OperatorOptions
from jaxcov.mutation.retraining import RetrainOptions
from jaxcov.planning import inputs
from jaxcov.planning.accuracy import SkillOptions
from jaxcov.planning.profiling import ProfileOptions
from jaxcov.store.compatibility import keep_defaults
from jaxcov.store.folder import Run
from jaxcov.store.provenance import locate
from jaxcov.store.resuming import ResumeOptions

METHOD, DEEPKERNEL, PROBE = "mutate", "deepkernel", "probe"
USUAL_MUTANTS, USUAL_RETRAINED = 100, 4


@dataclass(frozen=True)
class ChoiceOptions(Options):
    """Which mutants there are, and which of them count."""

    operators: tuple[str, ...] | None = option(
        several(NAME),
        None,
        f"A,B,... from the families model ({', '.join(FAMILIES['model'])}), recurrent "
        f"({', '.join(FAMILIES['recurrent'])}) and source ({', '.join(FAMILIES['source'])}), which retrains; "
        "or families, or all. By default those that need no training.",
    )
    mutants: int | None = option(
        whole(1, 100_000),
        None,
        f"How many each operator makes, before the filter. "
        f"By default {USUAL_MUTANTS}, or {USUAL_RETRAINED} if it retrains.",
    )
    max_error: float = option(SHARE, 0.2, "The filter drops a mutant whose error rate is higher.")
    relative_accuracy: float = option(
        SHARE,
        0.0,
        "It also drops one with less than this share of the original's accuracy. DeepMutation++ has 0.9.",
    )
    reduce: str | None = option(
        one_of(PROBE, DEEPKERNEL),
        None,
        "Keeps a few mutants that stand for all: probe (recommended) or deepkernel.",
    )
    keep: float = option(
        PART, 0.2, "The share that probe keeps of the mutants, and deepkernel of each cluster."
    )
    probe_rows: int = option(whole(1, 10_000), 256, "Inputs on which probe watches the mutants.")


@dataclass(frozen=True)
class JobOptions(Options):
    max_gap: float | None = option(
        POSITIVE,
        None,
        "In regression, how far an output must move for a row to kill. By default 0.2 deviations.",
    )
    reuse: str | None = option(
        Kind("a run", lambda run: run if isinstance(run, Run) else TEXT.parse(run)),
        None,
        "An earlier run's folder. Scores this data with the mutants that it kept.",
    )


@dataclass(frozen=True)
class ScoringOptions(ExecutionOptions):
    batch_size: int | None = option(
        ExecutionOptions.kind("batch_size"),
        None,
        "Rows that go through a mutant at once, by default as suits the device. "
        "With operators that retrain it is the rows in one step of training instead, by default 64.",
    )


GROUPS = (
    ChoiceOptions,
    JobOptions,
    ScoringOptions,
    OperatorOptions,
    RetrainOptions,
    KernelOptions,
    *inputs.GROUPS,
    ProfileOptions,
    SkillOptions,
    ResumeOptions,
)


def inherit_settings(earlier: Run, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns `settings`, with those that decide what the earlier run's mutants are."""
    then = keep_defaults(earlier.summary, earlier.summary["settings"])
    groups = OperatorOptions, RetrainOptions, LayerOptions, ProfileOptions
    # Without retraining, --batch_size and --precision have no say in what a mutant is.
    free = () if earlier.summary["training_sha256"] else ExecutionOptions.names()
    then = {name: value for name, value in then.items() if name not in free}
    given = [name for group in (ChoiceOptions, KernelOptions) for name in group.names() if name in settings]
    for group in groups:
        ours, theirs = group.among(settings), group.among(then)
        given += [
            n
            for n in group.names()
            if n in settings and n not in free and getattr(ours, n) != getattr(theirs, n)
        ]
    if given:
        raise InputError(
            f"--reuse takes the mutants of {earlier.path or 'that run'} as they are; leave out --{given[0]}"
        )
    taken = {name: then[name] for group in (*groups, JobOptions) for name in group.names() if name in then}
    taken |= {"class_names": then["class_names"]} if "class_names" in then else {}
    if earlier.summary["training_sha256"]:  # it is read again, as it was then
        taken |= {"length": then["length"]} if "length" in then else {}
        taken |= {"profile": locate(then["profile"], earlier.path or Path())} if then.get("profile") else {}
    else:
        taken = {name: value for name, value in taken.items() if name not in ProfileOptions.names()}
    return taken | settings
