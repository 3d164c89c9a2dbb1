"""Trains source-level mutants. Run r of each starts from the same weights, and has the same seed."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxcov.backends.training import count_trainings_together, shard_trainings
from jaxcov.core.options import SWITCH, one_of, option, whole
from jaxcov.data.dataset import Dataset
from jaxcov.graph.graph import Graph
from jaxcov.graph.module import Params, initial_params
from jaxcov.graph.ops import Constant, Standardise
from jaxcov.graph.ops.tensor import PerChannel
from jaxcov.mutation.operators.change import Change, MutationTarget, unwrap_op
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


class TrainingRun(NamedTuple):
    graph: Graph | None
    change: Callable[[], Change]  # made when its turn comes
    run: int


class Retrainer:
    def __init__(
        self, target: MutationTarget, data: Dataset, options: RetrainOptions, *, any_length: bool = False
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
        """Draws fresh weights. Fixed statistics and constants stay, since no file says how to draw those."""
        graph, given = self.target.graph, self.target.subject.params
        if self.options.fine_tune:
            return given
        fixed = {
            node.name
            for node in graph.nodes
            if isinstance(unwrap_op(node.op), Constant | PerChannel | Standardise)
        }
        fresh = jax.device_get(initial_params(graph, self._seed(run)))
        return {layer: given[layer] if layer in fixed else w for layer, w in fresh.items()}

    def _start(self, graph: Graph, training: TrainingRun) -> Start:
        first = self._initial(training.run)
        # An added layer must not shift the others' random numbers.
        params = {
            layer: first.get(layer)
            or {name: w.init(jax.random.key(0), w.shape, "float32") for name, w in own.items()}
            for layer, own in graph.weights.items()
        }
        return Start(params, training.change().examples or unchanged(self.target), self._seed(training.run))

    def _count_together(self, graph: Graph) -> int:
        """Returns how many train on one device. No count of mutants enters, so that each can be repeated."""
        if self._trainer(graph).extents is not None:
            return 1  # batches differ in length
        return count_trainings_together(graph.activations * self.options.batch_size, graph.size)

    def _make_starts(self, chunk: Sequence[TrainingRun]) -> list[Start]:
        return [self._start(training.graph or self.target.graph, training) for training in chunk]

    def _train(self, chunk: Sequence[TrainingRun], stop: Callable[[], bool]) -> list[Params]:
        graph = chunk[0].graph or self.target.graph
        return self._trainer(graph).train(self._make_starts(chunk), self._count_together(graph), stop)

    def __call__(
        self, trainings: Sequence[TrainingRun], asked: Callable[[], bool]
    ) -> Generator[Change, None, None]:
        """Yields the trained models in order. Once any host is `asked` to stop, they are cut short.

        Neighbours of one architecture train together, and such chunks are shared among the devices.
        """
        chunks = []
        for graph, alike in itertools.groupby(trainings, lambda training: training.graph):
            members, width = list(alike), self._count_together(graph or self.target.graph)
            chunks += [members[first : first + width] for first in range(0, len(members), width)]
        for run in {training.run for training in trainings}:
            self._initial(run)

        def make_blank(chunk: Sequence[TrainingRun]) -> list[Params]:
            return [start.params for start in self._make_starts(chunk)]

        with contextlib.closing(shard_trainings(self._train, chunks, make_blank, asked)) as results:
            for training, params in zip(trainings, itertools.chain.from_iterable(results), strict=True):
                yield Change("", params, training.graph)
