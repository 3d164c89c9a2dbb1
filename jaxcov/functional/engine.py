"""A search as an `init` and a `step`, which run inside the caller's own compiled code.

A job's driver cuts a search into rounds, and feeds and drains the engine between them. Here the whole search
is one round, whose buffers hold all that it finds. The driver only serves to read a state.
"""

import abc
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from jaxcov.backends.compiling import on_device
from jaxcov.backends.loops import take_steps
from jaxcov.core.buffers import Buffer, join_rows
from jaxcov.core.engine import Engine, EngineState, cast_like
from jaxcov.core.errors import InputError
from jaxcov.core.pytree import PyTreeNode
from jaxcov.core.terminal import Terminal
from jaxcov.coverage import keyset
from jaxcov.coverage.tracker import CoverageResults, SuiteCoverage, read_guidance, reserve_all
from jaxcov.data.dataset import evenly_spaced
from jaxcov.data.loading import Data
from jaxcov.importers.loading import Spec
from jaxcov.jobs.generate import check_models, make_trackers
from jaxcov.planning.gates import CoverageGate, FailureGate
from jaxcov.planning.plan import make_plan
from jaxcov.planning.profiling import follow_profile, open_profile
from jaxcov.planning.resume_options import ResumeOptions
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.search.auto.driver import AutoDriver
from jaxcov.search.driver import Driver, Findings, Round
from jaxcov.search.fuzz.driver import FuzzDriver
from jaxcov.search.fuzz.engine import RoundCounts
from jaxcov.search.gradient.driver import GradientDriver
from jaxcov.search.gradient.update_rules import FAILED

_UNLIMITED = 2**30  # evaluations or steps
_GOALS_PER_SEED = 4  # in the pool that a key picks from
_USUAL_LINEAGE = 2**22  # the most queued mutants that a state has room for unasked
_OF_JOBS = ("seconds", "until_coverage", "save_corpus", *CoverageGate.names(), *FailureGate.names())


class _StateReader:
    """Reads a state as a job would that had to stop there: its driver confirms the failures."""

    def __init__(self, driver: Driver, trackers: Sequence[SuiteCoverage], evaluations: float) -> None:
        self._driver, self._trackers, self._evaluations = driver, trackers, evaluations
        self._opening: list[Round] = []
        if not isinstance(driver, GradientDriver):  # the others begin with a round of the seeds alone
            rounds: Any = driver.run(evaluations)
            self._opening.append(next(rounds))
            rounds.close()
        self._snapshot = jax.tree.map(np.array, driver.snapshot())
        driver.watch(lambda: True)

    def read(self, state: EngineState) -> tuple[list[Round], list[CoverageResults]]:
        if isinstance(state.turn, jax.core.Tracer) or np.ndim(state.turn):
            raise InputError("a state is read outside jax.jit, and one at a time; index those from jax.vmap")

        def is_state(node: Any) -> bool:
            return isinstance(node, EngineState)

        held = jax.tree.map(lambda node: state if is_state(node) else node, self._snapshot, is_leaf=is_state)
        self._driver.restore(lambda name, _: jax.tree.map(np.array, held[name]))
        rounds = [*self._opening, *self._driver.run(self._evaluations, stop=lambda _: True)]
        return rounds, [tracker.results() for tracker in self._trackers]


@jax.jit
def _take_steps(engine: Engine, state: EngineState, most: Int[ArrayLike, ""]) -> EngineState:
    return take_steps(engine, state, jnp.asarray(most), jnp.bool_(False))[0]


@jax.jit
def _begin(search: "SearchEngine", key: PRNGKeyArray) -> EngineState:
    start = search.start
    shared = cast_like(search.randomise(start.shared, key), start.shared)
    return search.engine.exchange_all(start._replace(shared=shared))


class SearchEngine(PyTreeNode, metaclass=abc.ABCMeta):
    """A search as pure functions over a state that the caller holds. `make_engine` returns one.

    `init`, `step`, `run`, `is_done`, `is_full` and `count_failures` can be traced. `findings`, `coverage` and
    `counts` read one state on the host, and leave it as it is. The engine is a pytree, so it can be an
    argument of a jitted function, which spares compiling its weights and seeds as constants.

    Example:
        >>> import jax, jaxcov, numpy as np
        >>> x = np.random.default_rng(0).integers(256, size=(8, 28, 28), dtype=np.uint8)
        >>> engine = jaxcov.make_engine("fgsm", "lenet1", x, linf=30, shards=1)
        >>> state = engine.init(jax.random.key(0))
        >>> while not engine.is_done(state):
        ...     state = engine.step(state)
        >>> engine.counts(state)["seeds"]
        8
    """

    engine: Engine
    start: EngineState  # but for its random choices
    reader: _StateReader = struct.field(pytree_node=False)

    @abc.abstractmethod
    def randomise(self, shared: Any, key: PRNGKeyArray) -> Any:
        """Returns the first shared state with its random choices drawn from the key."""

    def init(self, key: PRNGKeyArray) -> EngineState:
        """Returns the state of a search that has its first batches ready.

        Args:
            key: A `jax.random` key, which decides the search's random choices.
        """
        return _begin(self, key)

    def step(self, state: EngineState) -> EngineState:
        """Returns the state after one step, or unchanged if it is done or full.

        A step runs each shard's batch through the models, absorbs the results and refills the batch. A
        gradient search takes a few gradients in one step.
        """
        return _take_steps(self.engine, state, np.int32(1))

    def run(self, state: EngineState) -> EngineState:
        """Returns the state after as many steps as make it done or full."""
        return _take_steps(self.engine, state, np.int32(_UNLIMITED))

    def is_done(self, state: EngineState) -> Bool[Array, ""]:
        """Tells whether no seed or no evaluation is left."""
        return ~self.engine.can_continue(state.shared) & ~self.is_full(state)

    def is_full(self, state: EngineState) -> Bool[Array, ""]:
        """Tells whether the search has stopped for want of `capacity`. Only a fuzzer does."""
        return jnp.bool_(False)

    @abc.abstractmethod
    def count_failures(self, state: EngineState) -> Int[Array, ""]:
        """Returns how many failures the state holds. `findings` may reject one that is within rounding."""

    def findings(self, state: EngineState) -> Findings:
        """Returns the confirmed findings so far, as in `Run.findings`: `x`, `seed_row` and more."""
        return join_rows(each.findings for each in self.reader.read(state)[0])

    def coverage(self, state: EngineState, model: int = 0) -> CoverageResults:
        """Returns one result for each criterion, over the inputs that `generate` counts for this method.

        Args:
            state: The state to read.
            model: The position of the model, if the method measures several.
        """
        return self.reader.read(state)[1][model]

    def counts(self, state: EngineState) -> dict[str, int]:
        """Returns the counts of a run's summary, such as `evaluations`, `findings` and `already_failing`."""
        total = Counter[str]()
        for each in self.reader.read(state)[0]:
            total.update(each.counts)
        return dict(total)


class _GradientSteps(SearchEngine):
    goals: Any  # a pool of them, since an objective draws its goals on the host

    @classmethod
    def create(cls, driver: GradientDriver, reader: _StateReader, evaluations: int) -> SearchEngine:
        start, objective, hits = (
            driver.loop.snapshot(),
            driver.search.objective,
            read_guidance(driver.trackers),
        )
        size = _GOALS_PER_SEED * len(start.shared.rounds[0].outcomes.status), objective.draws(len(hits))
        goals = objective.draw(np.random.default_rng(driver.seed).random(size), hits)
        start = start._replace(shared=start.shared._replace(budget=np.int32(evaluations)))
        return cls(driver.engine, start, reader, goals)

    def randomise(self, shared: Any, key: PRNGKeyArray) -> Any:
        (seeds, empty), (for_goals, for_steps) = shared.rounds, jax.random.split(key)
        count = len(seeds.outcomes.status)
        picks = jax.random.randint(for_goals, (count,), 0, _GOALS_PER_SEED * count)
        assignments = seeds.assignments._replace(
            goal=jax.tree.map(lambda pool: pool[picks] if len(pool) > 1 else pool, self.goals),
            key=jax.random.bits(for_steps, (count, 2), np.uint32),
        )
        return shared._replace(rounds=(seeds._replace(assignments=assignments), empty))

    def count_failures(self, state: EngineState) -> Int[Array, ""]:
        outcomes = state.shared.rounds[0].outcomes
        return ((outcomes.status == FAILED) & (outcomes.evaluations > 1)).sum()


class _FuzzSteps(SearchEngine):
    @classmethod
    def create(
        cls, driver: FuzzDriver, reader: _StateReader, evaluations: int, capacity: int | None
    ) -> SearchEngine:
        start, engine = driver.loop.snapshot(), driver.engine
        shared, log = start.shared, start.shared.log
        room = capacity + engine.under_way if capacity else log.findings.capacity
        queued = min(evaluations, max(_USUAL_LINEAGE, room)) + engine.under_way
        shared = shared._replace(
            coverage=reserve_all(engine.criteria, shared.coverage, room),
            failures=keyset.reserve(shared.failures, room),
            due=np.int32(evaluations),
            log=log._replace(
                findings=Buffer.empty(log.findings.rows, room),
                lineage=Buffer.empty(log.lineage.rows, queued),
                suite=log.suite and Buffer.empty(log.suite.rows, room),
            ),
        )
        return cls(engine, start._replace(shared=shared), reader)

    def randomise(self, shared: Any, key: PRNGKeyArray) -> Any:
        return shared._replace(key=jax.random.bits(key, (), np.uint32))

    def is_full(self, state: EngineState) -> Bool[Array, ""]:
        shared, engine = state.shared, self.engine
        is_barren = engine.is_exhausted(shared.barren)  # type: ignore[attr-defined]
        has_work = (RoundCounts(*shared.log.counts).evaluations < shared.due) & ~is_barren
        return has_work & ~engine.can_continue(shared)

    def count_failures(self, state: EngineState) -> Int[Array, ""]:
        return state.shared.log.findings.size


class _AutoSteps(SearchEngine):
    @classmethod
    def create(cls, driver: AutoDriver, reader: _StateReader) -> SearchEngine:
        if driver.windows.streams:
            raise InputError(f"an engine's state holds at most {driver.windows.size:,} of these seeds")
        most = len(driver.data) * (len(driver.attacks) if driver.engine.apart else 1)
        engine, shared = driver.engine.replace(failure_slots=most + 1), driver.loop.snapshot().shared
        start = engine.init(shared.seeds, shared.queue, shared.round._replace(quota=np.int32(_UNLIMITED)))
        return cls(engine, start, reader)

    def randomise(self, shared: Any, key: PRNGKeyArray) -> Any:
        keys = jax.random.bits(key, shared.seeds.key.shape, np.uint32)
        return shared._replace(seeds=shared.seeds._replace(key=keys))

    def count_failures(self, state: EngineState) -> Int[Array, ""]:
        return (state.shared.table.stage >= 2 * len(state.shared.round.evaluations)).sum()


@accepts_plugins
def make_engine(
    method: Any,
    models: Sequence[Spec] | Spec,
    seeds: Data,
    labels: ArrayLike | None = None,
    *,
    profile: Any = None,
    capacity: int | None = None,
    **settings: Any,
) -> SearchEngine:
    """Returns the engine of a search, whose `init` and `step` run inside `jax.jit`, `scan` and `vmap`.

    Its step is the one that `generate` drives. It loads and checks its arguments as `generate` does.

    Args:
        method: Any that `generate` takes, such as `"bim"`, `"deephunter"`, `"auto"` or your own.
        models: One model or several.
        seeds: The data to start from. All of it goes into the state.
        labels: The right answers, if `seeds` does not hold them.
        profile: The training data, a `Profile` or its file, for criteria that need one.
        capacity: How many findings a fuzzer's state holds before it is full. By default those of 64 batches,
            within 16 MB. The other searches always have room for a finding from every seed.
        **settings: Those of `generate`, but for `seconds`, `until_coverage`, the gates and resuming.

    Returns:
        A `SearchEngine`.

    Example:
        >>> import jax, jaxcov, numpy as np
        >>> x = np.random.default_rng(0).integers(256, size=(8, 28, 28), dtype=np.uint8)
        >>> engine = jaxcov.make_engine("fgsm", "lenet1", x, linf=30, shards=1)
        >>> state = engine.run(engine.init(jax.random.key(0)))
        >>> bool(engine.is_done(state)), engine.findings(state)["x"].shape[1:] == x.shape[1:]
        (True, True)
    """
    if name := next((name for name in (*_OF_JOBS, *ResumeOptions.names()) if name in settings), None):
        raise InputError(f"{name} is for generate; the caller of an engine decides when it stops")
    if capacity is not None and (not isinstance(capacity, int | np.integer) or capacity < 1):
        raise InputError(f"capacity takes a whole number above 0, got {capacity!r}")
    profile, settings = follow_profile(profile, settings)
    plan = make_plan(method, models, seeds, labels, settings, profiled=profile is not None)
    trackers, rows = (
        make_trackers(plan, open_profile(profile, plan, plan.criteria[0], settings)),
        len(plan.data),
    )
    driver = plan.search.make_driver(trackers, plan.data, plan.options.seed, plan.execution, rows)
    check_models(plan, driver, Terminal(quiet=True))
    if driver.survey:
        driver.survey(evenly_spaced(rows, plan.options.survey_rows or rows), lambda *_: None)
    reader = _StateReader(driver, trackers, plan.options.evaluations or math.inf)
    evaluations = min(plan.options.evaluations or _UNLIMITED, _UNLIMITED)
    match driver:
        case GradientDriver():
            return on_device(_GradientSteps.create(driver, reader, evaluations))
        case FuzzDriver():
            return on_device(_FuzzSteps.create(driver, reader, evaluations, capacity))
        case AutoDriver():
            return on_device(_AutoSteps.create(driver, reader))
    raise InputError(f"{method} has an engine of its own, which only generate can drive")
