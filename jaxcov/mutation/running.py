"""Streams groups of mutants and windows of rows through the engine, so that neither need fit the device."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcov.backends.batches import prefetch, round_up_capacity
from jaxcov.backends.execution import Execution
from jaxcov.backends.loops import Loop
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import pad_rows, take_rows
from jaxcov.core.domain import Domain
from jaxcov.data.dataset import Dataset
from jaxcov.graph.cost import estimate_work
from jaxcov.mutation.engine import MutantEngine, Reduce, RowWindow
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.program import ProgramBuilder
from jaxcov.mutation.structures import Placement, StagedModel

Changes = Callable[[int], Change]  # makes the mutant of that number

_LEAST_ROWS, _LARGEST = 4, 2**22  # of a batch, unless one of its layers would be larger than this
_GROUP_SIZES = 8, 256  # of the mutants in one table
_GROUP_WORK = 2**37  # multiplications of a group on one row, since a signal and a checkpoint wait for those
_GROUP_WORDS = 2**25  # of a table's weights, unless one mutant has more
_WINDOW_BYTES, _WINDOW_ROWS = 2**25, 2**16
_TASKS = 4  # for each shard, so that none waits long for the last
_SHARING = 32  # mutants for each pass of the original, unless shards would be idle


def choose_batch_size(subject: BoundModel, rows: int) -> int:
    """Returns the default for scoring. Every mutant runs every batch, so the last is nearly full too."""
    most = default_batch_size([subject], gradients=False)
    # Most of the work is in late layers, which need a few rows to pay for reading their weights.
    most = max(most, min(_LEAST_ROWS, _LARGEST // max(map(math.prod, subject.graph.shapes.values()))))
    return min(most, 8 * math.ceil(rows / math.ceil(rows / most) / 8))


class MutantRunner:
    """Runs mutants of one model on data, a group of mutants and a window of rows at a time."""

    def __init__(self, subject: BoundModel, domain: Domain, execution: Execution) -> None:
        self.domain, self.execution = domain, execution
        self.model = StagedModel(subject, execution.batch_size)
        self.compile_seconds = 0.0

    def _split(self, placements: Sequence[Placement], sizes: list[int], most: int) -> Iterator[list[int]]:
        """Yields the groups. Mutants of one structure go together, since they read the same values."""
        order: dict[Any, list[int]] = {}
        for number, placement in enumerate(placements):
            order.setdefault(placement.structure, []).append(number)
        group, words = list[int](), 0
        for number in (n for key in sorted(order, key=lambda key: key.start) for n in order[key]):
            if group and (len(group) == most or words + sizes[number] > _GROUP_WORDS):
                yield group
                group, words = [], 0
            group.append(number)
            words += sizes[number]
        yield group

    def _count_window_rows(self, data: Dataset, expected: Any) -> int:
        one = self.domain.blank(1), data.take_fixed(slice(1)), take_rows(expected, slice(1))
        room = min(_WINDOW_BYTES // sum(leaf.nbytes for leaf in jax.tree.leaves(one)), _WINDOW_ROWS)
        size, shards = self.execution.batch_size, self.execution.shards
        full = 8 * -(-max(room // size, 2 * shards) // 8)  # batches whose flags fill whole bytes
        return size * min(round_up_capacity(-(-len(data) // size)), full)

    def _read_window(self, data: Dataset, expected: Any, first: int, capacity: int) -> RowWindow:
        rows, size = slice(first, first + capacity), self.execution.batch_size
        x = self.domain.pack(data.take(rows))
        padded = pad_rows((x, data.take_fixed(rows), take_rows(expected, rows)), capacity)
        batches = jax.tree.map(lambda leaf: leaf.reshape(-1, size, *leaf.shape[1:]), padded)
        return RowWindow(*batches, count=np.int32(-(-len(x) // size)))  # type: ignore[misc]

    def _count_parts(self, mutants: int, batches: int) -> int:
        """Returns into how many parts a group is cut, since few batches alone would leave shards idle."""
        least, wanted = (-(-tasks * self.execution.shards // batches) for tasks in (1, _TASKS))
        return min(max(min(wanted, mutants // _SHARING), least), mutants)

    def make_loops(
        self, placements: Sequence[Placement], changes: Changes, data: Dataset, reduce: Reduce, expected: Any
    ) -> Iterator[tuple[list[int], int, Loop]]:
        """Yields the numbers of a group, the first row of a window, and a loop that holds both."""
        builder, subject = ProgramBuilder(self.model, placements), self.model.subject
        affordable = max(_GROUP_WORK // estimate_work(subject.graph), _GROUP_SIZES[0])
        most = 1 if len(placements) == 1 else min(affordable, _GROUP_SIZES[1])
        sizes = list(map(builder.count_words, placements))
        groups = list(self._split(placements, sizes, most))
        words = max(sum(sizes[number] for number in group) for group in groups)
        words, capacity = (
            max(min(round_up_capacity(words), _GROUP_WORDS), words),
            self._count_window_rows(data, expected),
        )
        constant: Any = subject.replace(params={}), builder.weights
        rows = state = None
        for group in groups:
            table = builder.make_table(((placements[n], changes(n)) for n in group), most, words)
            for first in range(0, len(data), capacity):
                if rows is None or len(data) > capacity:
                    rows = self._read_window(data, expected, first, capacity)
                parts = self._count_parts(
                    len(group), -(-min(len(data) - first, capacity) // self.execution.batch_size)
                )
                engine = MutantEngine(*constant, table, rows, np.int32(parts), builder.program, reduce)  # type: ignore[call-arg]
                state = state or engine.init(self.execution.shards)
                loop = self.execution.make_loop(engine, jax.tree.map(np.copy, state))
                placed: Any = loop.engine  # what is on the device already stays there
                constant, table, rows = (placed.subject, placed.weights), placed.mutants, placed.rows
                yield group, first, loop

    def run(
        self,
        placements: Sequence[Placement],
        changes: Changes,
        data: Dataset,
        reduce: Reduce,
        expected: Any = (),
        pause: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields some mutants' numbers at a time, with their results as (mutants, figures, rows).

        Flags come as `np.packbits` has them. A thread makes the next group while the device works on this
        one, and `pause` is called several times a second in between.
        """
        if not placements:
            return
        parts, size = list[np.ndarray](), self.execution.batch_size
        loops = prefetch(self.make_loops(placements, changes, data, reduce, expected))
        for index, (group, first, loop) in enumerate(loops):
            with loop:
                if index == 0:
                    started = time.perf_counter()
                    loop.compile()
                    self.compile_seconds += time.perf_counter() - started
                while not loop.run():
                    pause()
                results = jax.device_get(loop.shared.results)
            rows = min(len(results) * size, len(data) - first)
            results = results[: -(-rows // size), : len(group)].transpose(1, 2, 0, 3)
            if are_flags := results.dtype == np.uint8:
                results = np.unpackbits(results, axis=3, count=size)
            results = results.reshape(*results.shape[:2], -1)[..., :rows]
            parts.append(np.packbits(results, axis=2) if are_flags else results)
            if first + rows < len(data):
                pause()
            else:
                yield group, np.concatenate(parts, axis=2)
                parts = []
