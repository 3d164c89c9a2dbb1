"""A fuzzing method as a job sees it: its default settings, its tracker and its driver."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Bool

from jaxcov.backends import fuzzing
from jaxcov.backends.execution import HOST, Execution, ExecutionOptions
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.coverage.criteria.bits import BitCriterion
from jaxcov.coverage.criteria.counted import BUCKETS
from jaxcov.coverage.criterion import Criterion
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.graph.cost import estimate_work
from jaxcov.graph.ops.base import FULL_PRECISION
from jaxcov.search.fuzz.batch import FuzzParts
from jaxcov.search.fuzz.driver import FuzzDriver
from jaxcov.search.oracles import Oracle

_USUAL_EVALUATIONS = 100_000  # DeepHunter's 5,000 parents of 20 mutants
_MOST_SHARDS = 64  # that a large `round_size` brings


class Fuzz(FuzzParts):
    """The `Strategy` of every fuzzer."""

    evaluations: int | None = None  # the run's budget, if the user gave one

    @property
    def covered_subjects(self) -> Sequence[BoundModel]:
        return self.subjects[:1]

    def with_oracle(self, oracle: Oracle) -> Self:
        return self.replace(oracle=oracle)

    def check_guide(self, method: str, name: str, criterion: Criterion) -> None:
        if self.hit_buckets and not isinstance(criterion, BitCriterion):
            raise InputError(f"--hit_buckets counts the hits of bits, and --criterion={name} has none")

    def choose_execution(self, seeds: int, options: ExecutionOptions, round_size: int | None) -> Execution:
        """Rounds a batch to whole parents, and lets `round_size` limit the batches and their size."""
        usual = default_batch_size(self.covered_subjects, gradients=False)
        if not self.subjects[0].graph.recurrent:
            usual = fuzzing.widen_batch(usual, estimate_work(self.subjects[0].graph))
        loop, batch_size, shards, _ = options.resolve(usual, round_size)
        batch_size = self.scheduler.layout(min(batch_size, round_size or batch_size)).batch_size
        if round_size:
            shards = min(max(round_size // batch_size, 1), options.shards or max(shards, _MOST_SHARDS))
        # A mutant's one pass both confirms it and counts its coverage.
        return Execution(loop, batch_size, shards, FULL_PRECISION)

    def default_settings(
        self, seeds: int, execution: Execution, *, timed: bool, affordable: int
    ) -> dict[str, Any]:
        least = self.sufficient_budget(seeds, execution.under_way) if self.seeds_first else 0
        # It never runs out of seeds, so it needs a budget.
        evaluations = None if timed else max(_USUAL_EVALUATIONS, least)
        return {"round_size": execution.under_way, "evaluations": evaluations}

    def sufficient_budget(self, seeds: int, round_size: int) -> int:
        return (self.scheduler.mutants + 1) * seeds + round_size

    def make_tracker(self, criteria: Mapping[str, Criterion]) -> SuiteCoverage:
        return SuiteCoverage.counting(criteria, BUCKETS if self.hit_buckets else ())

    def make_driver(
        self,
        trackers: Sequence[SuiteCoverage],
        data: Dataset,
        seed: int,
        execution: Execution,
        round_size: int,
    ) -> FuzzDriver:
        # The host's memory takes long to clear, so a short run gets a smaller corpus that it cannot fill.
        # That changes no result. There are only a few sizes, since each is compiled anew.
        capacity = self.capacity
        while execution.loop == HOST and self.evaluations and capacity // 4 >= max(self.evaluations, 2**13):
            capacity //= 4
        return FuzzDriver(
            self.replace(capacity=capacity, evaluations=None), trackers[0], data, seed, execution
        )

    def holds(self, seeds: Rows, findings: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        return self.mutator.holds(self.domain, seeds, findings)
