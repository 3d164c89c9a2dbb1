"""A model's pass over a data set. Each batch is reduced on the device, in the kernel that runs the model."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped

from jaxcov.backends.batches import count_cores, folded_batch_size
from jaxcov.backends.compiling import on_device
from jaxcov.backends.cpu.grouping import count_sorted_batches, order_by_length
from jaxcov.backends.execution import Execution, ExecutionOptions
from jaxcov.backends.streaming import Pass, Stream
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import join_rows, map_batches, take_rows
from jaxcov.core.domain import Domain
from jaxcov.coverage.reading import Activations, Need, Probe
from jaxcov.data.dataset import Dataset, FixedInputs, Rows
from jaxcov.data.lazy import LazyRows
from jaxcov.graph.cost import estimate_work

# A shard takes batches of a light model several at a time, since each turn costs the host about 0.3 ms.
_TURN_WORK, _MOST_BATCHES = 2**30, 16  # the former in multiplications
_LEAST_TURNS = 3  # of each shard, so that none is left with much work at the end


class RowBatch(NamedTuple):
    """Rows of a data set, as a pass takes them."""

    x: Shaped[Any, "b values"]  # as `Domain.pack` gives it
    fixed: FixedInputs
    labels: Int[Any, " b"] | None
    rows: Int[Any, " b"]  # their numbers in the data set
    valid: Bool[Any, " b"]  # false for the padding at the end


def choose_execution(subject: BoundModel, rows: int, options: ExecutionOptions | None = None) -> Execution:
    """Returns the settings in force for forward passes over so many rows."""
    if subject.can_fold:
        size = folded_batch_size(subject.graph.input_shape[0], rows)
    else:
        size = default_batch_size([subject], rows, gradients=False)
    return (options or ExecutionOptions()).resolve(size)


# A compiled function, so that passes which read the same parts trace the model once.
@jax.jit
def _read(subject: BoundModel, probe: Probe, x: Array, fixed: FixedInputs, valid: Array) -> Activations:
    def read(subject: BoundModel, x: Array, fixed: FixedInputs | None) -> Activations:
        return probe(subject(x, reductions=probe.reductions, fixed=fixed))

    return subject.map_rows(read, x.astype(jnp.float32), fixed, valid)


class ModelPass(Pass):
    """Outputs each row's activations. A subclass reduces them further, or folds them into a carry."""

    subject: BoundModel
    probe: Probe
    batch_size: int = struct.field(pytree_node=False)  # of the model
    work: int = struct.field(pytree_node=False)  # the multiplications for one row

    @classmethod
    def create(cls, subject: BoundModel, needs: Iterable[Need], batch_size: int, *more: Any) -> Self:
        """Returns the pass that reads these parts in float32. `more` are the fields of a subclass."""
        lowered, work = subject.lowered(batch_size, gradients=False, folds=True), estimate_work(subject.graph)
        # Placed at once, so that the host keeps no second copy of the packed weights.
        return cls(on_device(lowered), Probe.of(needs), batch_size, work, *more)

    @property
    def ordered(self) -> bool:
        """Whether the rows must come in the data's order."""
        return False

    def count_rows(self, share: int, wanted: int = 1) -> int:
        """Returns how many rows a shard takes at a time, if it has `share` of them to do in all."""
        worthwhile = min(_TURN_WORK // max(self.work, 1), _MOST_BATCHES * self.batch_size)
        batches = min(max(wanted, worthwhile), share // _LEAST_TURNS) // self.batch_size
        # A power of 2, so that jobs of about one size share a kernel.
        return self.batch_size * 2 ** (max(batches, 1).bit_length() - 1)

    def read(self, batch: RowBatch) -> Activations:
        """Runs the model on a shard's rows, a batch at a time."""
        return map_batches(
            lambda some: _read(self.subject, self.probe, *some),
            (batch.x, batch.fixed, batch.valid),
            self.batch_size,
            batch.valid.sum(dtype=jnp.int32),
        )

    def observe(self, batch: RowBatch) -> Any:
        return self.read(batch)


class _Numbered(Pass):
    """Adds each row's number to the outputs of a pass."""

    job: ModelPass

    def observe(self, batch: RowBatch) -> Any:
        return batch.rows, self.job.observe(batch)

    def absorb(self, carry: Any, observed: Any, valid: Bool[Array, " b"]) -> tuple[Any, Any]:
        carry, outputs = self.job.absorb(carry, observed[1], valid)
        return carry, (observed[0], outputs)

    def has_room(self, carry: Any, rows: int) -> Bool[Array, ""]:
        return self.job.has_room(carry, rows)

    def reserve(self, carry: Any, rows: int) -> Any:
        return self.job.reserve(carry, rows)


class DataStream:
    """Streams a data set through a pass. Unless that is `ordered`, rows may move within blocks of batches."""

    def __init__(
        self,
        job: ModelPass,
        data: Dataset,
        domain: Domain,
        execution: Execution,
        carry: Any = (),
        labels: Int[np.ndarray, " rows"] | None = None,
    ) -> None:
        self._data, self._domain, self._labels = data, domain, labels
        self._decodes = isinstance(data.x, LazyRows)
        execution = execution._replace(batch_size=job.count_rows(len(data) // execution.shards))
        like = self._load(slice(0, 1))
        batches = count_sorted_batches(job.subject.graph, job.batch_size * like.x.nbytes)
        self._block = 1 if job.ordered or batches == 1 else batches * job.batch_size
        self._sorted: dict[int, RowBatch] = {}
        # Short windows, so that the model starts at once and works while the next files are decoded.
        rows = min(len(data), execution.under_way) if self._decodes else len(data)
        self.stream = Stream(_Numbered(job), like, execution, rows, carry)

    def _decode(self, rows: Int[np.ndarray, " rows"]) -> Rows:
        pieces = np.array_split(rows, min(count_cores(), len(rows)))
        with ThreadPoolExecutor(len(pieces), thread_name_prefix="jaxcov-decode") as threads:
            return np.concatenate(list(threads.map(self._data.take, pieces)))

    def _load(self, rows: slice) -> RowBatch:
        numbers = np.arange(*rows.indices(len(self._data)), dtype=np.int32)
        x = self._domain.pack(self._decode(numbers) if self._decodes else self._data.take(rows))
        labels = None if self._labels is None else self._labels[rows].astype(np.int32)
        return RowBatch(x, self._data.take_fixed(rows), labels, numbers, np.ones(len(x), bool))

    def _sort_block(self, start: int) -> RowBatch:
        if start not in self._sorted:  # the last is kept, since the next window may begin in it
            block = self._load(slice(start, start + self._block))
            self._sorted = {start: take_rows(block, order_by_length(self._domain, block.x))}
        return self._sorted[start]

    def _take(self, places: slice) -> RowBatch:
        if self._block == 1:
            return self._load(places)
        return join_rows(
            take_rows(self._sort_block(start), slice(max(places.start - start, 0), places.stop - start))
            for start in range(places.start - places.start % self._block, places.stop, self._block)
        )

    def run(self, done: int = 0) -> Generator[tuple[int, tuple[Int[np.ndarray, " rows"], Any]], None, None]:
        """Yields how many rows are done, and the numbers and outputs of those since the last time.

        Given one of those counts and the stream's carry of that moment, it carries on from there.
        """
        return self.stream.run(self._take, len(self._data), done)

    def __iter__(self) -> Iterator[tuple[slice, Any]]:
        """Yields consecutive stretches of the data's rows, each with its outputs in the data's order."""
        held, start = [], 0
        for done, numbered in self.run():
            held.append(numbered)
            stop = done if done == len(self._data) else done - done % self._block
            if stop > start:
                rows, outputs = joined = join_rows(held) if len(held) > 1 else numbered
                order = slice(None) if self._block == 1 else rows[: stop - start].argsort()
                yield slice(start, stop), take_rows(outputs, order)
                held, start = [take_rows(joined, slice(stop - start, None))] if done > stop else [], stop


def read_activations(
    subject: BoundModel,
    domain: Domain,
    data: Dataset,
    needs: Iterable[Need],
    execution: Execution | None = None,
) -> Iterator[tuple[slice, Activations]]:
    """Yields consecutive stretches of the data's rows, each with these parts of its activations."""
    execution = execution or choose_execution(subject, len(data))
    return iter(DataStream(ModelPass.create(subject, needs, execution.batch_size), data, domain, execution))
