"""Trains source-level mutants. Run r of each starts from the same weights, and has the same seed."""

import functools
import itertools
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxcov.backends.batches import pool, trainings_together
from jaxcov.backends.compiling import backend
from jaxcov.core.buffers import take_rows
from jaxcov.core.options import SWITCH, one_of, option, whole
from jaxcov.data.dataset import Dataset
from jaxcov.graph.graph import Graph
from jaxcov.graph.module import Params, initial_params
from jaxcov.graph.ops import Constant, Standardise
from jaxcov.graph.ops.tensor import PerChannel
from jaxcov.mutation.operators.change import Change, Target, bare
from jaxcov.mutation.operators.examples import unchanged
from jaxcov.training.fitting import DescentOptions, Start, Trainer, TrainOptions


@dataclass(frozen=True)
class RetrainOptions(DescentOptions):
    repeats: int = option(
        whole(1, 1000),
        5,
        "Trainings of each retrained mutant, for the statistical kill; 1 does without that.",
    )
    kill_test: str = option(
        one_of("glm", "wilcoxon"), "glm", "The test of the statistical kill: glm or wilcoxon."
    )
    fine_tune: bool = option(SWITCH, False, "Retrain from the model's own weights, and not from fresh ones.")


class Training(NamedTuple):
    graph: Graph | None
    change: Callable[[], Change]  # made when its turn comes
    run: int


class Retrainer:
    def __init__(
        self, target: Target, data: Dataset, options: RetrainOptions, *, any_length: bool = False
    ) -> None:
        self.target, self.options = target, options
        descent = TrainOptions(**DescentOptions.among(options.given()).given())
        self._trainer = functools.cache(
            lambda graph: Trainer(
                target.subject.replace(graph=graph),
                target.domain,
                data,
                descent,
                any_length=any_length,
                threaded=True,
            )
        )
        self._trainer(target.graph)  # refuses bad settings before any work
        self._initial = functools.cache(self._initial_weights)

    def _seed(self, run: int) -> int:
        return (self.target.options.seed + run) % 2**32

    def _initial_weights(self, run: int) -> Params:
        """Fixed statistics stay, and so do constants, even learnt ones: no file says how to draw those."""
        graph, given = self.target.graph, self.target.subject.params
        if self.options.fine_tune:
            return given
        fixed = {
            node.name
            for node in graph.nodes
            if isinstance(bare(node.op), Constant | PerChannel | Standardise)
        }
        fresh = jax.device_get(initial_params(graph, self._seed(run)))
        return {layer: given[layer] if layer in fixed else w for layer, w in fresh.items()}

    def _start(self, graph: Graph, training: Training) -> Start:
        first = self._initial(training.run)
        # An added layer must not shift the others' random numbers.
        params = {
            layer: first.get(layer)
            or {name: w.init(jax.random.key(0), w.shape, "float32") for name, w in own.items()}
            for layer, own in graph.weights.items()
        }
        return Start(params, training.change().examples or unchanged(self.target), self._seed(training.run))

    def width(self, graph: Graph) -> int:
        """How many train together. No count of mutants enters, so that one can be trained again alone."""
        trainer = self._trainer(graph)
        if trainer.extents is not None:
            return 1  # batches differ in length
        return trainings_together(graph.activations * self.options.batch_size, graph.size, backend())

    def _trained(self, chunk: Sequence[Training], stop: Callable[[], bool]) -> list[Change]:
        graph = chunk[0].graph or self.target.graph
        starts = [self._start(graph, each) for each in chunk]
        trainer = self._trainer(graph)
        width = self.width(graph)
        every = [*starts, *starts[:1] * (width - len(starts))]
        steps: Any = trainer.together(every) if width > 1 else (own for _, own, _ in trainer.steps(starts[0]))
        for params in steps:  # noqa: B007 (the last is the result)
            if stop():
                break
        params = jax.device_get(params)
        return [
            Change("", take_rows(params, i) if width > 1 else params, chunk[0].graph)
            for i in range(len(chunk))
        ]

    def __call__(
        self, trainings: Sequence[Training], asked: Callable[[], bool]
    ) -> Generator[Change, None, None]:
        """In order. Neighbours of one architecture train together. Once it is `asked`, they are cut short."""
        chunks, stop = [], threading.Event()
        for graph, alike in itertools.groupby(trainings, lambda training: training.graph):
            members, width = list(alike), self.width(graph or self.target.graph)
            chunks += [members[first : first + width] for first in range(0, len(members), width)]
        for run in {training.run for training in trainings}:
            self._initial(run)
        with pool() as threads:
            try:
                yield from itertools.chain.from_iterable(
                    threads.map(lambda chunk: self._trained(chunk, lambda: stop.is_set() or asked()), chunks)
                )
            finally:
                stop.set()  # or Ctrl-C would wait for the trainings under way
