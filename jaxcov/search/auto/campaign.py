"""The parts that `auto` is given: one search for each family of changes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from jaxcov.data.dataset import Rows
from jaxcov.data.domain import Domain
from jaxcov.devices.lanes import rows_of
from jaxcov.models.subject import Subject
from jaxcov.search.auto.tactic import Flags, Tactic
from jaxcov.search.oracles import Oracle
from jaxcov.search.step import Search

NATURAL, DISCRETE = "natural", "discrete"


class Campaign(NamedTuple):
    searches: Mapping[str, Search]  # by family; they differ in objective and mover alone
    apart: bool  # a seed may fail once in each family, or else once in all
    shrink: bool
    thorough: bool  # every seed gets a first attempt in every family before any gets a second
    variants: tuple[str, ...] = ()
    every_test: bool = False

    @property
    def first(self) -> Search:
        return next(iter(self.searches.values()))

    @property
    def subjects(self) -> Sequence[Subject]:
        return self.first.subjects

    @property
    def domain(self) -> Domain:
        return self.first.domain

    @property
    def oracle(self) -> Oracle:
        return self.first.oracle

    @property
    def tactics(self) -> dict[str, Tactic]:
        return {family: cast(Tactic, search.constraint) for family, search in self.searches.items()}

    @property
    def first_attempts(self) -> int:
        """The most evaluations that a seed's first attempts take in all families, with their shrinking."""
        total = 0
        for family, tactic in self.tactics.items():
            steps = tactic.plan(np.zeros(1, int), self.searches[family].steps, 1).steps
            total += 1 + int(steps[0]) + (tactic.drops + tactic.halvings if self.shrink else 0)
        return total

    def holds(self, seeds: Rows, findings: Mapping[str, np.ndarray]) -> Flags:
        obeys = np.zeros(len(seeds), bool)
        for family, tactic in self.tactics.items():
            if (own := findings["family"] == family).any():
                obeys[own] = tactic.follows(self.domain, seeds[own], rows_of(dict(findings), own))
        return obeys
