"""DeepHunter (Xie et al., ISSTA 2019), and its rivals, as choices of the same parts.

docs/fuzzing.md lists where this departs from the paper and from its program, and why.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.data.domain import IMAGE, Domain
from jaxcov.data.tasks import CLASSES
from jaxcov.errors import InputError, choose
from jaxcov.methods.common import Context, SearchSettings
from jaxcov.models.quantisation import FORMATS, quantised
from jaxcov.models.subject import Subject
from jaxcov.options import NAME, POSITIVE, SHARE, SWITCH, number, option, several, whole
from jaxcov.search import oracles
from jaxcov.search.fuzz import schedulers
from jaxcov.search.fuzz.step import Fuzz
from jaxcov.search.mutators.images import ImageMutator
from jaxcov.search.mutators.mutations import MUTATIONS

MAX_VARIANTS = 32

_SCHEDULERS = {
    "prob": lambda s: schedulers.Probabilistic(s.mutants, s.gamma, s.p_min),
    "uniform": lambda s: schedulers.Uniform(s.mutants),
    "tensorfuzz": lambda s: schedulers.Recent(s.mutants),
    "deeptest": lambda s: schedulers.DepthFirst(s.mutants),
    "pool": lambda s: schedulers.Pool(s.mutants, s.gamma, s.p_min, s.pool_size),
}
_ORACLES = ("label", "disagreement", "not_finite")
_PAPERS = ("translation", "scale", "shear", "rotation", "contrast", "brightness", "blur", "pixels", "noise")
_UNCHECKED = {"paper": (), "code": ("contrast", "brightness", "blur")}  # beside the affine ones
_CORPUS_BYTES = 2**28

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
    "deeptest": {"scheduler": "deeptest", "criterion": "nc:t=0.2", "mutations": _PAPERS[:7]},
}


@dataclass(frozen=True)
class Settings(SearchSettings):
    scheduler: str | None = option(NAME, None, f"How a fuzzer picks parents: {', '.join(_SCHEDULERS)}.")
    mutations: tuple[str, ...] | None = option(several(NAME), None, f"Some of {', '.join(MUTATIONS)}.")
    mutants: int = option(whole(1, 256), 20, "Mutants of each parent, K.")
    tries: int = option(whole(1, 1000), 50, "Draws for each mutant before a parent is given up.")
    alpha: float | None = option(
        SHARE, None, "A mutant is valid if under this share of it differs (0.02) ..."
    )
    beta: float | None = option(SHARE, None, "... or if no value differs by this share of the range (0.2).")
    grouping: str = option(
        NAME, "paper", "With code, contrast, brightness and blur take the one unchecked step."
    )
    gamma: float = option(
        POSITIVE, 20.0, "Under prob and pool, each pick lowers an entry's chance by 1/gamma."
    )
    p_min: float = option(
        number("a number from 0.1 to 1", lambda p: 0.1 <= p <= 1), 0.5, "The least such chance."
    )
    pool_size: int = option(whole(1, 64), 10, "Entries in a batch of the scheduler pool.")
    guided: bool | None = option(
        SWITCH, None, "Queue only the mutants that add coverage. On, but for random."
    )
    hit_buckets: bool = option(
        SWITCH, False, "A bit is also new at its 2nd, 3rd, 4th, 8th, 16th, 32nd and 128th hit."
    )
    corpus_size: int | None = option(
        whole(1, 2**26), None, "Mutants that the corpus holds. By default 256 MiB of them."
    )
    save_corpus: bool = option(SWITCH, False, "Write the corpus into --out as a test suite, corpus.npz.")
    oracle: str | None = option(
        NAME, None, f"{', '.join(_ORACLES)}. By default label for one model, else disagreement."
    )
    quantise: tuple[str, ...] | None = option(
        several(NAME), None, f"Compare with variants in {', '.join(FORMATS)}."
    )
    quantise_share: tuple[float, ...] = option(several(SHARE), (1.0,), "Shares of the weights to quantise.")
    variants: int = option(whole(1), 1, "Random variants for each format and each share below 1.")


def _variants(subject: Subject, s: Any, seed: int) -> dict[str, Subject]:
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
            variants[label] = subject.replace(params=quantised(subject.params, name, share, rng), layers=())
    return variants


def _oracle(s: Any, subjects: Sequence[Subject]) -> oracles.Oracle:
    choose("--oracle", s.oracle, dict.fromkeys(_ORACLES))
    if s.oracle == "disagreement" and len(subjects) < 2:
        raise InputError("--oracle=disagreement compares models; give --model twice or more, or --quantise")
    if subjects[0].task == CLASSES:
        return dict(
            zip(_ORACLES, (oracles.ChangedLabel, oracles.ClassOracle, oracles.AnyClass), strict=True)
        )[s.oracle]()
    kind = oracles.ChangedOutput if s.oracle == "label" else oracles.RegressionOracle
    return kind(math.inf if s.oracle == "not_finite" else s.max_gap, False)


def _mutator(s: Any, domain: Domain) -> ImageMutator:
    if domain.kind != IMAGE:
        raise InputError(
            f"this method mutates images, but the data is {domain.kind}; try dlfuzz or deepxplore"
        )
    if domain.integer and domain.span != 255:
        raise InputError(
            f"this method makes 8-bit images, but the data spans {domain.span:g}; give --bounds=0,255"
        )
    unchecked = choose("--grouping", s.grouping, _UNCHECKED)
    once = tuple(
        kind for kind in s.mutations if choose("mutation", kind, MUTATIONS).affine or kind in unchecked
    )
    limits = (math.floor(round(limit, 6)) for limit in (s.alpha * domain.size, s.beta * 255))
    repeatable = tuple(kind for kind in s.mutations if kind not in once)
    return ImageMutator(next(limits), next(limits), s.tries, domain.shape, once, repeatable)


def compose(method: str, context: Context, given: Settings) -> tuple[Fuzz, Settings]:
    """The fuzzer, and the settings in force."""
    subjects, domain = context.subjects, context.domain
    if given.quantise and len(subjects) > 1:
        raise InputError("--quantise compares one model with its variants; give --model once")
    defaults: dict[str, Any] = {
        "criterion": "kmnc:k=1000" if context.profiled else "nc:t=0.75",
        "scheduler": "prob",
        "mutations": _PAPERS,
        "alpha": 0.02,
        "beta": 0.2,
        "guided": True,
        "corpus_size": max(min(_CORPUS_BYTES // (2 * domain.size), 2**20), 1),
        "oracle": "disagreement" if given.quantise or len(subjects) > 1 else "label",
        "max_gap": 0.2,
    }
    settled: dict[str, Any] = {"max_gap": None} if subjects[0].task == CLASSES else {}
    s: Any = Settings(**defaults | METHODS[method] | given.given() | settled)
    variants = _variants(subjects[0], s, context.seed)
    subjects, scheduler = [*subjects, *variants.values()], choose("--scheduler", s.scheduler, _SCHEDULERS)(s)
    parts = _mutator(s, domain), scheduler, _oracle(s, subjects)
    return Fuzz(subjects, domain, *parts, s.guided, s.corpus_size, s.hit_buckets, tuple(variants)), s
