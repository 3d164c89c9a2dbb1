"""What a run must know of each engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxcov.coverage.bits import BitCriterion
from jaxcov.coverage.counted import BUCKETS, Counted
from jaxcov.coverage.criterion import Criterion
from jaxcov.coverage.meter import Meter
from jaxcov.data.dataset import Dataset
from jaxcov.errors import InputError
from jaxcov.methods.registry import Parts
from jaxcov.models.subject import Subject
from jaxcov.search import gradient
from jaxcov.search.auto import engine as auto
from jaxcov.search.auto.campaign import Campaign
from jaxcov.search.fuzz import engine as fuzzing
from jaxcov.search.fuzz.step import Fuzz
from jaxcov.search.step import Search

Engine = gradient.GradientEngine | fuzzing.FuzzEngine | auto.AutoEngine

_EVALUATIONS = 100_000  # DeepHunter's 5,000 parents of 20 mutants
_FOR_A_SEED, _AT_LEAST = 100, 10_000  # evaluations of auto


def covered_subjects(search: Parts) -> Sequence[Subject]:
    return search.subjects[:1] if isinstance(search, Fuzz) else search.subjects


def usual_settings(search: Parts, seeds: int, *, timed: bool) -> dict[str, Any]:
    if isinstance(search, Search):
        return {"round_size": gradient.default_round_size(search, seeds)}
    # The others may never run out of seeds, so they need a budget.
    if isinstance(search, Campaign):
        budget = None if timed else max(max(_FOR_A_SEED, search.first_attempts) * seeds, _AT_LEAST)
        return {"round_size": auto.default_round_size(search, seeds), "evaluations": budget}
    round_size = fuzzing.default_round_size(search)
    least = sufficient_budget(search, seeds, round_size) if search.seeds_first else None
    return {"round_size": round_size, "evaluations": None if timed else max(_EVALUATIONS, least or 0)}


def sufficient_budget(search: Parts, seeds: int, round_size: int) -> int | None:
    """Returns evaluations that take a gated run to every seed, or None if the search ends by itself."""
    if isinstance(search, Search):
        return None
    if isinstance(search, Campaign):
        return search.first_attempts * seeds
    return (search.scheduler.mutants + 1) * seeds + round_size


def mutated_seeds(engine: fuzzing.FuzzEngine) -> tuple[int, int]:
    """Returns how many of a fuzzer's seeds have had mutants judged, and how many have not."""
    corpus = engine.state.corpus
    picks = np.array(corpus.picks[: int(corpus.seeds)])
    for unjudged in engine.snapshot()["flying"]:
        ids = np.asarray(unjudged.ids)[np.asarray(unjudged.quotas) > 0]
        np.subtract.at(picks, ids[ids < len(picks)], 1)
    return int((picks > 0).sum()), int((picks <= 0).sum())


def check_guide(search: Parts, method: str, name: str, criterion: Criterion) -> None:
    search = search.first if isinstance(search, Campaign) else search
    if isinstance(search, Search) and search.objective.by_neuron and not criterion.by_neuron:
        raise InputError(
            f"--criterion={name} names no neurons, so it cannot guide {method}; give another before it"
        )
    if isinstance(search, Fuzz) and search.hit_buckets and not isinstance(criterion, BitCriterion):
        raise InputError(f"--hit_buckets counts the hits of bits, and --criterion={name} has none")


def meter_for(search: Parts, criteria: Mapping[str, Criterion]) -> Meter:
    search = search.first if isinstance(search, Campaign) else search
    name, guide = next(iter(criteria.items()))
    edges = BUCKETS * search.hit_buckets if isinstance(search, Fuzz) else (1,) * (search.queue_l2 is not None)
    if edges and isinstance(guide, BitCriterion):
        criteria = {**criteria, name: Counted(guide.widths, guide, edges)}
    return Meter(criteria, guiding=bool(edges))


def make_engine(search: Parts, meters: Sequence[Meter], data: Dataset, seed: int, round_size: int) -> Engine:
    if isinstance(search, Fuzz):
        return fuzzing.FuzzEngine(search, meters[0], data, seed, round_size)
    if isinstance(search, Campaign):
        return auto.AutoEngine(search, meters[0], data, seed, round_size)
    return gradient.GradientEngine(search, meters, data, seed, round_size)
