"""The properties of a criterion. Each check raises an `AssertionError` that says what does not hold."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcov.backends.compiling import on_device
from jaxcov.core.buffers import join_rows, take_rows
from jaxcov.coverage.criterion import Criterion, Flags, State
from jaxcov.coverage.passes import read_activations
from jaxcov.coverage.reading import Activations
from jaxcov.planning.inputs import Inputs


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


@jax.jit
def _update(
    criterion: Criterion, state: State, activations: Activations, counts: Flags
) -> tuple[State, Flags]:
    return criterion.update(state, criterion.observe(activations), counts)


class Trial(NamedTuple):
    """A fitted criterion, and the activations of a few rows."""

    criterion: Criterion
    activations: Activations

    @property
    def every(self) -> Any:
        return np.ones(len(jax.tree.leaves(self.activations)[0]), bool)

    def start(self) -> State:
        return on_device(self.criterion.reserve(self.criterion.init(), 2 * len(self.every)))

    def update(self, state: State, counts: Any) -> tuple[State, Flags]:
        return _update(self.criterion, state, self.activations, counts)

    def score(self, state: State) -> float:
        return self.criterion.value(jax.device_get(state)).covered


def make_trials(inputs: Inputs, criteria: Mapping[str, Criterion]) -> dict[str, Trial]:
    needs = [need for criterion in criteria.values() for need in criterion.needs]
    stretches = read_activations(inputs.subjects[0], inputs.inferred.domain, inputs.data, needs)
    activations = join_rows(part for _, part in stretches)
    return {name: Trial(on_device(criterion), activations) for name, criterion in criteria.items()}


def check_ignored_rows(trial: Trial) -> None:
    """Rows that do not count, such as padding, change nothing."""
    empty, counts = trial.start(), np.arange(len(trial.every)) % 3 > 0

    def spoil(part: np.ndarray) -> np.ndarray:
        return np.where(counts, part.T, np.nan).T if part.dtype.kind == "f" else part

    state, novel = trial.update(empty, counts)
    spoilt, _ = trial._replace(activations=jax.tree.map(spoil, trial.activations)).update(empty, counts)
    require(trial.score(empty) == 0, "an empty suite has some coverage")
    require(trial.score(trial.update(empty, ~trial.every)[0]) == 0, "rows that do not count add coverage")
    require(
        trial.score(state) == trial.score(spoilt), "the values of rows that do not count change the coverage"
    )
    require(not novel[~counts].any(), "a row that does not count is novel")
    require(trial.score(state) > 0 and novel.any(), "no row adds coverage, so give a model and data that do")
    require(jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, empty), "the state changes its form")


def check_batching(trial: Trial) -> None:
    """Checks that a batch equals a loop over its rows, in which a row is novel if it raises the coverage."""
    if not trial.criterion.monotone or trial.criterion.group > 1:
        return
    whole, novel = trial.update(state := trial.start(), trial.every)
    for row, only in enumerate(np.eye(len(novel), dtype=bool)):
        before, (state, _) = trial.score(state), trial.update(state, only)
        gain = trial.score(state) - before
        require(
            np.sign(gain) == novel[row],
            f"row {row} adds {gain:g} alone, but novel is {novel[row]} in a batch",
        )
    values = [trial.criterion.value(jax.device_get(each)) for each in (state, whole)]
    require(values[0] == values[1], "one batch gives other coverage than its rows one at a time")
    require(not trial.update(whole, trial.every)[1].any(), "a row is novel a second time")


def check_order(trial: Trial) -> None:
    """Checks that neither the rows' order nor merging two suites matters, unless it is `ordered`."""
    if trial.criterion.ordered:
        return
    rows, empty = len(trial.every), trial.start()
    whole, first = trial.score(trial.update(empty, trial.every)[0]), np.arange(rows) < rows // 3
    shuffled = trial._replace(
        activations=take_rows(trial.activations, np.random.default_rng(1).permutation(rows))
    )
    head, tail = (shuffled.update(empty, counts)[0] for counts in (first, ~first))
    in_turn = trial.score(shuffled.update(head, ~first)[0])
    require(
        math.isclose(in_turn, whole, rel_tol=1e-5), "the order of the rows matters; declare ordered = True"
    )
    if trial.criterion.merges:
        merged = trial.score(trial.criterion.merge(head, tail))
        require(
            math.isclose(merged, whole, rel_tol=1e-5), "two merged suites differ from one of all their rows"
        )


def check_export(trial: Trial) -> None:
    """Checks that the criterion compiles for a GPU and a TPU."""
    arguments = trial.criterion, trial.start(), trial.activations, trial.every
    exported = jax.export.export(_update, platforms=["cuda", "tpu"])(*arguments)
    require(
        exported.out_avals[-1].shape == trial.every.shape, "it does not tell each row whether it is novel"
    )


CHECKS: tuple[Callable[[Trial], None], ...] = (check_ignored_rows, check_batching, check_order, check_export)
