"""DeepHunter (Xie et al., ISSTA 2019), and its rivals, as choices of the same parts.

docs/fuzzing.md lists where this departs from the paper and from its program, and why.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import AUDIO, TEXT
from jaxcov.core.errors import InputError, choose
from jaxcov.core.options import NAME, POSITIVE, SHARE, SWITCH, number, option, several, whole
from jaxcov.core.plugins import ORACLE, SCHEDULER, choose_part
from jaxcov.graph.quantisation import FORMATS, quantise
from jaxcov.methods.common import Context, broken_answer, changed_answer, differing_answers, usual_gap
from jaxcov.methods.mutating import (
    PAPERS,
    FuzzSettings,
    bind_custom,
    corpus_size,
    custom_defaults,
    custom_mutator,
    image_mutator,
    is_series,
    needs_custom_mutator,
    noise_defaults,
    sequence_defaults,
    sequence_mutator,
)
from jaxcov.search import oracles
from jaxcov.search.fuzz import schedulers
from jaxcov.search.fuzz.strategy import Fuzz
from jaxcov.search.mutators.base import Mutator
from jaxcov.search.mutators.continuous import GaussianMutator

MAX_VARIANTS = 32

SCHEDULERS = {
    "prob": lambda s: schedulers.Probabilistic(s.mutants, s.gamma, s.p_min),
    "uniform": lambda s: schedulers.Uniform(s.mutants),
    "tensorfuzz": lambda s: schedulers.Recent(s.mutants),
    "deeptest": lambda s: schedulers.DepthFirst(s.mutants),
    "pool": lambda s: schedulers.Pool(s.mutants, s.gamma, s.p_min, s.pool_size),
    "deepstellar": lambda s: schedulers.Discouraged(s.mutants),
    "seeds": lambda s: schedulers.Seeds(s.mutants),
}
ORACLES = ("label", "disagreement", "not_finite")

METHODS: dict[str, dict[str, Any]] = {
    "deephunter": {},
    "random": {"scheduler": "uniform", "guided": False},
    "tensorfuzz": {
        "scheduler": "tensorfuzz",
        "criterion": "cluster:t=0.1",
        "mutations": "white_noise",
        "alpha": 0,
        "beta": 0.4,
    },
    "deeptest": {"scheduler": "deeptest", "criterion": "nc:t=0.2", "mutations": PAPERS[:7]},
}


@dataclass(frozen=True)
class DeepHunterSettings(FuzzSettings):
    scheduler: str | None = option(
        NAME, None, f"How a fuzzer picks parents: {', '.join(SCHEDULERS)}, or your own."
    )
    tries: int = option(whole(1, 1000), 50, "Draws for each mutant before a parent is given up.")
    alpha: float | None = option(
        SHARE, None, "A mutant is valid if under this share of it differs (0.02) ..."
    )
    beta: float | None = option(SHARE, None, "... or if no value differs by this share of the range (0.2).")
    grouping: str | None = option(
        NAME, None, "With code, not paper, contrast, brightness and blur take the one unchecked step."
    )
    gamma: float = option(
        POSITIVE, 20.0, "Under prob and pool, each pick lowers an entry's chance by 1/gamma."
    )
    p_min: float = option(
        number("a number from 0.1 to 1", lambda p: 0.1 <= p <= 1), 0.5, "The least such chance."
    )
    pool_size: int = option(whole(1, 64), 10, "Entries in a batch of the scheduler pool.")
    hit_buckets: bool = option(
        SWITCH, False, "A bit is also new at its 2nd, 3rd, 4th, 8th, 16th, 32nd and 128th hit."
    )
    oracle: str | None = option(
        NAME,
        None,
        f"{', '.join(ORACLES)}, or your own. By default label for one model, else disagreement. "
        "rnntest also has lost_correction.",
    )
    quantise: tuple[str, ...] | None = option(
        several(NAME),
        None,
        f"Compare with variants whose weights are rounded to {', '.join(FORMATS)}. For a real quantised "
        "file, use audit --against.",
    )
    quantise_share: tuple[float, ...] = option(several(SHARE), (1.0,), "Shares of the weights to quantise.")
    variants: int = option(whole(1), 1, "Random variants for each format and each share below 1.")


def _quantise_variants(subject: BoundModel, s: Any, seed: int) -> dict[str, BoundModel]:
    kinds = list(itertools.product(s.quantise or (), s.quantise_share))
    if sum(1 if share == 1 else s.variants for _, share in kinds) > MAX_VARIANTS:
        raise InputError(
            f"--quantise, --quantise_share and --variants make more than {MAX_VARIANTS} variants"
        )
    variants, rng = {}, np.random.default_rng(seed)
    for name, share in kinds:
        choose("--quantise", name, FORMATS)
        for draw in range(1 if share == 1 else s.variants):
            label = name if share == 1 else f"{name} {share * 100:g}% #{draw}"
            variants[label] = subject.replace(params=quantise(subject.params, name, share, rng), layers=())
    return variants


def _make_scheduler(s: Any) -> schedulers.Scheduler:
    chosen = choose_part(SCHEDULER, s.scheduler, SCHEDULERS, "--scheduler")
    if s.scheduler in SCHEDULERS:
        return chosen(s)
    schedulers.check_scheduler(f"the scheduler {s.scheduler}", own := chosen.replace(mutants=s.mutants))
    return own


def _make_oracle(s: Any, context: Context, models: int) -> oracles.Oracle:
    choose_part(ORACLE, s.oracle, dict.fromkeys(ORACLES), "--oracle")
    if s.oracle == "disagreement" and models < 2:
        raise InputError("--oracle=disagreement compares models; give --model twice or more, or --quantise")
    if context.subjects[0].decoder and (models > 1 or s.oracle != "label"):
        raise InputError("a model that answers with a sequence is tested alone, under --oracle=label")
    if s.oracle == "label":
        return changed_answer(context, s.max_gap)
    return broken_answer(context) if s.oracle == "not_finite" else differing_answers(context, s.max_gap)


def compose(
    usual: dict[str, Any], context: Context, given: Any, ranges: str = "deephunter"
) -> tuple[Fuzz, Any]:
    """Returns the fuzzer, and the settings in force. `usual` holds a method's own defaults."""
    subjects, domain = context.subjects, context.domain
    if given.quantise and len(subjects) > 1:
        raise InputError("--quantise compares one model with its variants; give --model once")
    defaults: dict[str, Any] = {
        "criterion": "kmnc:k=1000" if context.profiled else "nc:t=0.75",
        "scheduler": "prob",
        "mutants": 20,
        "guided": True,
        "corpus_size": corpus_size(context, given),
        "oracle": "disagreement" if given.quantise or len(subjects) > 1 else "label",
        "max_gap": usual_gap(context, given),
    }
    defaults |= {"mutations": PAPERS, "alpha": 0.02, "beta": 0.2, "grouping": "paper"} | usual
    unused = ["max_gap"] if subjects[0].meaning.discrete else []
    own = bind_custom(context, given.mutations)
    if len(own) == len(given.mutations or ()) > 0 and not any(each.mutation.repeatable for each in own):
        defaults["scheduler"] = "seeds"  # since no mutant can be a parent
    if custom := needs_custom_mutator(context, given):
        defaults |= custom_defaults(context, given)
    if sequences := not custom and domain.kind in (TEXT, AUDIO):
        defaults |= {"mutations": None} | sequence_defaults(context, given)
    if series := not custom and is_series(context, given):
        defaults |= noise_defaults(context, given)
        unused.append("mutations")
    if custom or sequences or series:
        unused += ["alpha", "beta", "grouping"]
    s = type(given)(**defaults | given.given() | dict.fromkeys(unused))
    variants = _quantise_variants(subjects[0], s, context.seed)
    subjects, scheduler = [*subjects, *variants.values()], _make_scheduler(s)
    mutator: Mutator
    if custom:
        mutator = custom_mutator(context, s)
    elif series:
        mutator = GaussianMutator(domain.centre(), s.radius, s.norm, np.array(s.variance))
    else:
        mutator = sequence_mutator(context, s) if sequences else image_mutator(context, s, ranges)
    parts = mutator, scheduler, _make_oracle(s, context, len(subjects))
    fuzz = Fuzz(subjects, domain, *parts, s.guided, s.corpus_size, s.hit_buckets, tuple(variants))
    return fuzz.replace(seeds_first=context.gated, evaluations=context.evaluations), s
