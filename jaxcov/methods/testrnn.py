"""testRNN (Huang et al., arXiv 1906.08557 and 1911.01952): random, gradient and targeted generation.

docs/testrnn.md lists where this departs from the papers and from their programs, and why.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.core.domain import AUDIO, BINARY, TEXT
from jaxcov.core.errors import InputError
from jaxcov.core.options import POSITIVE, one_of, option, pair, whole
from jaxcov.coverage.recurrent.steps import choose_directions
from jaxcov.coverage.registry import blaming, parse_criterion
from jaxcov.methods.common import Context, changed_answer, require_one_model, usual_gap
from jaxcov.methods.mutating import (
    FuzzSettings,
    corpus_size,
    custom_defaults,
    custom_mutator,
    needs_custom_mutator,
    noise_defaults,
    sequence_defaults,
    sequence_mutator,
)
from jaxcov.search.fuzz.genetic import MAX_CONDITIONS, Genetic
from jaxcov.search.fuzz.schedulers import Seeds
from jaxcov.search.fuzz.strategy import Fuzz
from jaxcov.search.mutators.base import Mutator
from jaxcov.search.mutators.continuous import GaussianMutator, GradientMutator

_QUIET = 100  # speech fills about this many times less than its range


@dataclass(frozen=True)
class TestRNNSettings(FuzzSettings):
    generation: str | None = option(
        one_of("targeted", "random", "gradient"),
        None,
        "How testrnn makes tests: targeted, random or gradient.",
    )
    epsilon: tuple[float, float] | None = option(
        pair(POSITIVE, repeat=True), None, "Its gradient step, for values that span 1, drawn from 0.05,0.1."
    )
    population: int | None = option(whole(1, 64), None, "Tests that evolve towards a condition (4).")
    patience: int | None = option(whole(1, 2**30), None, "Mutants spent on one condition at a time (2,000).")


def _default_criteria(context: Context) -> tuple[str, ...]:
    gated = all(layer.cell in ("lstm", "gru") for layer in choose_directions(context.subjects[0], None))
    if context.profiled:
        return "boundary:t=0.8" if gated else "boundary:t=0.8,of=h", "stepwise:t=0.6", "temporal"
    return ("cell:t=6", "gate:t=0.8", "sequence") if gated else ("cell:t=6", "sequence")


def _check_targets(context: Context, names: tuple[str, ...]) -> None:
    conditions = 0
    for name in names:
        criterion: Any = parse_criterion(name)
        with blaming(name):
            conditions += criterion.bound(context.subjects[0]).size if criterion.targeted else 0
    if not 0 < conditions <= MAX_CONDITIONS:
        raise InputError(
            f"--generation=targeted takes 1 to {MAX_CONDITIONS:,} conditions of testRNN's criteria, but "
            f"these have {conditions:,}; change --criterion, or give --generation=random"
        )


def compose(context: Context, given: TestRNNSettings) -> tuple[Fuzz, TestRNNSettings]:
    """Returns the fuzzer, and the settings in force."""
    subject, domain = require_one_model(context, "testrnn"), context.domain
    generation = given.generation or ("random" if given.guided is False else "targeted")
    defaults: dict[str, Any] = {
        "criterion": given.criterion or _default_criteria(context),
        "generation": generation,
        "mutants": 4 if generation == "gradient" else 10,
        "corpus_size": corpus_size(context, given) // 4 + 1,
        "save_corpus": False,
        "max_gap": usual_gap(context, given, published=1.0),
    }
    defaults |= {"population": 4, "patience": 2000} if generation == "targeted" else {}
    if domain.kind == BINARY or (generation == "gradient" and domain.kind == TEXT):
        raise InputError(f"--generation={generation} does not suit {domain.kind} data; try rnntest")
    custom = generation != "gradient" and needs_custom_mutator(context, given, images=False)
    discrete = domain.kind in (TEXT, AUDIO) and generation != "gradient"
    if custom:
        defaults |= custom_defaults(context, given)
    elif discrete:
        defaults |= {"mutations": None, "synonyms": None} | sequence_defaults(context, given)
    else:
        defaults |= noise_defaults(context, given)
    if generation == "gradient":
        small = _QUIET if domain.kind == AUDIO else 1
        defaults |= {
            "epsilon": (0.05 / small, 0.1 / small),
            "radius": given.radius or defaults["radius"] / small,
        }
        del defaults["variance"]
    s = given.within(defaults)

    oracle, limits = changed_answer(context, s.max_gap), (domain.centre(), s.radius, s.norm)
    mutator: Mutator
    if custom:
        mutator = custom_mutator(context, s)
    elif discrete:
        mutator = sequence_mutator(context, s)
    elif generation == "gradient":
        mutator = GradientMutator(*limits, subject.lowered(1), np.array(s.epsilon), oracle)
    else:
        mutator = GaussianMutator(*limits, np.array(s.variance))
    if generation == "targeted":
        _check_targets(context, s.criterion)
    scheduler = Genetic(s.mutants, s.patience, s.population) if generation == "targeted" else Seeds(s.mutants)
    fuzz = Fuzz([subject], domain, mutator, scheduler, oracle, True, s.corpus_size, every_test=True)
    return fuzz.replace(seeds_first=context.gated, evaluations=context.evaluations), s
