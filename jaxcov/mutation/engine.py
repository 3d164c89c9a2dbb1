"""The engine that runs a table of mutants on a window of rows, and reduces their answers on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.backends.segments import LayerOutput
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import select_rows, take_rows
from jaxcov.core.engine import Engine, EngineState
from jaxcov.data.dataset import FixedInputs
from jaxcov.graph.ops import Weights
from jaxcov.mutation.program import MutantProgram, MutantTable
from jaxcov.tasks.base import Task

# From one mutant's logits or outputs, and the rows' `expected`, to a few figures or flags for each row.
Reduce = Callable[[Task, Float[Array, "b outputs"], Any], Shaped[Array, "figures b"]]


class RowWindow(NamedTuple):
    """Batches of rows, stacked. The first `count` are in use."""

    x: Shaped[Any, "batches b values"]
    fixed: FixedInputs
    expected: Any
    count: Int[Any, ""]


class _Shared(NamedTuple):
    results: Shaped[Any, "batches mutants figures b"]  # flags are packed, eight rows to a byte
    dealt: Int[Any, ""]  # the tasks that have gone to a shard,
    absorbed: Int[Any, ""]  # and those that have come back


class _MutantShard(NamedTuple):
    task: Int[Any, ""]  # −1 if it has none
    results: Shaped[Any, "mutants figures b"]
    busy: Bool[Any, ""]


class MutantEngine(Engine):
    """Gives each shard one batch of rows and every `parts`-th mutant, which share a pass of the original."""

    subject: BoundModel  # without weights
    weights: list[Weights]
    mutants: MutantTable
    rows: RowWindow
    parts: Int[Any, ""]
    program: MutantProgram = struct.field(pytree_node=False)
    reduce: Reduce = struct.field(pytree_node=False)

    def _reduce(self, outputs: Float[Array, "b outputs"], expected: Any) -> Shaped[Array, "figures columns"]:
        task = self.subject.meaning
        figures = self.reduce(task, task.scores(outputs), expected)
        return jnp.packbits(figures, axis=1) if figures.dtype == bool else figures

    def init(self, shards: int) -> EngineState:
        batches, batch_size = self.rows.x.shape[:2]
        outputs = jax.ShapeDtypeStruct((batch_size, self.subject.graph.outputs), np.float32)
        like = jax.eval_shape(lambda y, e: self._reduce(y, take_rows(e, 0)), outputs, self.rows.expected)
        shape, zero = (len(self.mutants.offsets), *like.shape), np.int32(0)
        shared = _Shared(np.zeros((batches, *shape), like.dtype), zero, zero)
        return EngineState.create(
            shared, _MutantShard(np.int32(-1), np.zeros(shape, like.dtype), np.False_), shards
        )

    def _flag_members(self, task: Int[Array, ""]) -> Bool[Array, " mutants"]:
        rows = jnp.arange(len(self.mutants.offsets), dtype=np.int32)
        return (task >= 0) & (rows < self.mutants.count) & (rows % self.parts == task % self.parts)

    def is_busy(self, shard: _MutantShard) -> Bool[Array, ""]:
        return shard.busy

    def advance(self, shard: _MutantShard, scratch: Any) -> tuple[_MutantShard, Any]:
        x, fixed, expected = take_rows(self.rows[:3], shard.task // self.parts)
        members = self._flag_members(shard.task)
        fed = self.subject.feed(x.astype(np.float32), fixed)
        inputs = {name: LayerOutput(array, array.shape[1:]) for name, array in fed.items()}
        needed = (self.mutants.needs & members[:, None]).any(axis=0)
        prefix = self.program.run_original(self.weights, inputs, needed)

        def run(index: Any, results: Array) -> Array:
            row = shard.task % self.parts + index * self.parts
            outputs = self.program.run_mutant(self.weights, inputs, prefix, self.mutants, row)
            return lax.dynamic_update_index_in_dim(results, self._reduce(outputs, expected), row, 0)

        results = lax.fori_loop(np.int32(0), members.sum(dtype=np.int32), run, shard.results)
        return shard._replace(results=results, busy=False), scratch

    def exchange(self, shared: _Shared, shard: _MutantShard) -> tuple[_Shared, _MutantShard]:
        batch = jnp.maximum(shard.task, 0) // self.parts
        merged = select_rows(self._flag_members(shard.task), shard.results, shared.results[batch])
        results = lax.dynamic_update_index_in_dim(shared.results, merged, batch, 0)
        busy = shared.dealt < self.rows.count * self.parts
        return (
            _Shared(results, shared.dealt + busy, shared.absorbed + (shard.task >= 0)),
            _MutantShard(jnp.where(busy, shared.dealt, -1), shard.results, busy),
        )

    def can_continue(self, shared: _Shared) -> Bool[Array, ""]:
        return shared.absorbed < self.rows.count * self.parts
