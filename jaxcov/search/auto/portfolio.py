"""The parts that `auto` is given: one search for each family of changes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jaxcov.backends.execution import Execution, ExecutionOptions
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import take_rows
from jaxcov.core.domain import Domain
from jaxcov.coverage.criterion import Criterion
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.search.auto.attack import Attack, Flags
from jaxcov.search.auto.driver import AutoDriver
from jaxcov.search.comparing.bisection import MOST_TRIES
from jaxcov.search.driver import Driver
from jaxcov.search.gradient.step import Search
from jaxcov.search.oracles import Oracle

NATURAL, DISCRETE, CUSTOM = "natural", "discrete", "custom"


class Portfolio(NamedTuple):
    """The `Strategy` of `auto`."""

    searches: Mapping[str, Search]  # by family; they differ in objective and attack alone
    apart: bool  # a seed may fail once in each family, or else once in all
    shrink: bool
    thorough: bool  # every seed gets a first attempt in every family before any gets a second
    variants: tuple[str, ...] = ()
    every_test: bool = False

    @property
    def first(self) -> Search:
        return next(iter(self.searches.values()))

    @property
    def subjects(self) -> Sequence[BoundModel]:
        return self.first.subjects

    @property
    def domain(self) -> Domain:
        return self.first.domain

    @property
    def oracle(self) -> Oracle:
        return self.first.oracle

    @property
    def attacks(self) -> dict[str, Attack]:
        return {family: cast(Attack, search.constraint) for family, search in self.searches.items()}

    @property
    def first_attempts(self) -> int:
        """The most evaluations that a seed's first attempts take in all families, with their shrinking."""
        total = 0
        for family, attack in self.attacks.items():
            steps = attack.plan(np.zeros(1, int), self.searches[family].steps, 1).steps
            total += 1 + int(steps[0]) + (attack.drops + attack.halvings if self.shrink else 0)
            total += MOST_TRIES if attack.halvings and len(self.subjects) > 1 else 0
        return total

    @property
    def covered_subjects(self) -> Sequence[BoundModel]:
        return self.subjects[:1]

    def with_oracle(self, oracle: Oracle) -> "Portfolio":
        return self._replace(
            searches={name: each.with_oracle(oracle) for name, each in self.searches.items()}
        )

    def check_guide(self, method: str, name: str, criterion: Criterion) -> None:
        self.first.check_guide(method, name, criterion)

    def choose_execution(self, seeds: int, options: ExecutionOptions, round_size: int | None) -> Execution:
        return options.resolve(default_batch_size(self.subjects, seeds), round_size)

    def default_settings(
        self, seeds: int, execution: Execution, *, timed: bool, affordable: int
    ) -> dict[str, Any]:
        budget = None if timed else max(max(100, self.first_attempts) * seeds, 10_000)
        sample = {"survey_rows": affordable} if affordable < seeds else {}
        return {"round_size": execution.under_way, "evaluations": budget, **sample}

    def sufficient_budget(self, seeds: int, round_size: int) -> int | None:
        return self.first_attempts * seeds

    def make_tracker(self, criteria: Mapping[str, Criterion]) -> SuiteCoverage:
        return self.first.make_tracker(criteria)

    def make_driver(
        self,
        trackers: Sequence[SuiteCoverage],
        data: Dataset,
        seed: int,
        execution: Execution,
        round_size: int,
    ) -> Driver:
        policy = {"apart": self.apart, "shrink": self.shrink, "thorough": self.thorough}
        return AutoDriver(self.searches, trackers[0], data, seed, execution, round_size, **policy)

    def holds(self, seeds: Rows, findings: Mapping[str, np.ndarray]) -> Flags:
        obeys = np.zeros(len(seeds), bool)
        for family, attack in self.attacks.items():
            if (own := findings["family"] == family).any():
                obeys[own] = attack.follows(self.domain, seeds[own], take_rows(dict(findings), own))
        return obeys
