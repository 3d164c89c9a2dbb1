"""What a job needs of any search: the parts that a method chose, and the host's side of their engine."""

import abc
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxcov.backends.execution import Execution, ExecutionOptions
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import Domain
from jaxcov.coverage.criterion import Criterion
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.search.oracles import Oracle

Findings = dict[str, np.ndarray]  # columns with one row for each finding
Snapshot = dict[str, Sequence[Any]]  # all that a driver holds: under each name, pytrees of one structure
Take = Callable[[str, Any], list[Any]]  # those of one name again, given one of that structure
Survey = Callable[[Int[np.ndarray, " n"], Callable[[int, str], None]], None]  # takes rows, and shows progress


class Round(NamedTuple):
    """The findings and counts of a search since its last report."""

    findings: Findings
    counts: Counter[str]
    lineage: dict[str, np.ndarray] | None = None  # the findings' ancestors that no earlier round gave
    tested: Findings | None = None  # `seed_row` and `got` of changed inputs that did not fail


class Driver(abc.ABC):
    """Feeds seeds to an engine and drains its findings. It compiles the engine when it is made."""

    counts: tuple[str, ...]  # the names in a round's counts
    exhausted = False  # whether `run` ended because nothing was left to try
    # What only some engines can do. A driver that can defines a method of that name.
    survey: Survey | None = None  # adds seeds to the coverage, before the search
    corpus: Callable[[], dict[str, np.ndarray]] | None = None  # returns the tests that --save_corpus stores

    @abc.abstractmethod
    def progress(self, evaluations: int | None) -> tuple[str, int | None]:
        """Returns what `run` counts as done, and how many there will be."""

    @abc.abstractmethod
    def check_seeds(
        self, rows: Int[np.ndarray, " n"]
    ) -> tuple[Shaped[np.ndarray, "n models ..."], list[np.ndarray]]:
        """Returns the answers to these seeds, and by covered model whether their neurons are finite."""

    @abc.abstractmethod
    def run(
        self, evaluations: float = math.inf, stop: Callable[[int], bool] = lambda _: False
    ) -> Iterator[Round]:
        """Searches until nothing or no evaluation is left, or until `stop(done)` says so."""

    def watch(self, is_overdue: Callable[[], bool]) -> None:  # noqa: B027
        """Takes a function that tells when a run that must stop has no time left to shrink its findings."""

    @abc.abstractmethod
    def snapshot(self) -> Snapshot:
        """Returns what a checkpoint stores. It is valid while `run` asks whether to stop."""

    @abc.abstractmethod
    def restore(self, take: Take) -> None: ...

    def describe(self, *, ended: bool) -> dict[str, Any]:
        """Returns this engine's own entries of a run's summary."""
        return {}


class Strategy(Protocol):
    """The parts that a method has chosen for one of the engines."""

    @property
    def subjects(self) -> Sequence[BoundModel]: ...

    @property
    def covered_subjects(self) -> Sequence[BoundModel]:
        """The models whose coverage is measured."""

    @property
    def domain(self) -> Domain: ...

    @property
    def oracle(self) -> Oracle: ...

    @property
    def variants(self) -> tuple[str, ...]:
        """The names of the models that the method added."""

    @property
    def every_test(self) -> bool:
        """Whether inputs that do not fail are tests too, for coverage and for the task's measure."""

    def holds(self, seeds: Rows, findings: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        """Tells whether the method's changes can lead from the seeds to these stored findings."""

    def with_oracle(self, oracle: Oracle) -> "Strategy":
        """Returns the same search under another oracle."""

    def check_guide(self, method: str, name: str, criterion: Criterion) -> None:
        """Refuses a first criterion that cannot guide this search."""

    def choose_execution(self, seeds: int, options: ExecutionOptions, round_size: int | None) -> Execution:
        """Returns the settings in force. `round_size` limits the inputs under way, if the user gave it."""

    def default_settings(
        self, seeds: int, execution: Execution, *, timed: bool, affordable: int
    ) -> dict[str, Any]:
        """Returns a default `round_size`, `evaluations` and `survey_rows`, the last at most `affordable`."""

    def sufficient_budget(self, seeds: int, round_size: int) -> int | None:
        """Returns evaluations that take a gated run to every seed, or None if the search ends by itself."""

    def make_tracker(self, criteria: Mapping[str, Criterion]) -> SuiteCoverage:
        """Returns the tracker of one model's fitted criteria, of which the first guides."""

    def make_driver(
        self,
        trackers: Sequence[SuiteCoverage],
        data: Dataset,
        seed: int,
        execution: Execution,
        round_size: int,
    ) -> Driver: ...
