"""One program for all mutants of a job, in which a table row says what each of them runs.

At each stage of the model a mutant takes one variant: nothing before its first change, then its own branch,
and then the original's layers. So the code grows with the graph, and not with the number of mutants.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.backends.cpu.rules import packed
from jaxcov.backends.segments import Outputs, Segment, find_inputs
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.layout import stored
from jaxcov.graph.ops import Shape, Weights
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.structures import Placement, StagedModel, Structure

WeightSpecs = tuple[tuple[str, Shape, np.dtype], ...]  # of one layer's weights within `MutantTable.words`

_LEAST_STORED = 256  # words; XLA fuses a loop over less than 1 KB, and then refuses a barrier in it


class MutantTable(NamedTuple):
    """Some mutants as arrays. The first `count` rows are in use."""

    words: Int[Any, " capacity"]  # the bits of all their own weights
    offsets: Int[Any, "mutants stages"]  # at which those of each stage begin
    variants: Int[Any, "mutants stages"]  # −1 before the mutant's first change
    needs: Bool[Any, "mutants prefix"]  # the parts of the original's pass that it reads
    count: Int[Any, ""]


class Block(NamedTuple):
    """A segment, and where its weights and inputs come from."""

    segment: Segment
    weights: tuple[
        int | WeightSpecs, ...
    ]  # for each layer a place in the original's list, or the mutant's own
    reads: tuple[int, ...] | None = None  # the parts of the original's pass; by default the previous stage

    @property
    def size(self) -> int:
        """How many words a mutant brings for it."""
        layouts = (layout for layout in self.weights if not isinstance(layout, int))
        return sum(math.prod(shape) for layout in layouts for _, shape, _ in layout)

    def run(
        self, original: Sequence[Weights], values: Outputs, words: Any = None, offset: Any = 0
    ) -> Outputs:
        weights = list[Weights]()
        for source in self.weights:
            if isinstance(source, int):
                weights.append(original[source])
                continue
            own = {}
            for name, shape, dtype in source:
                part = lax.dynamic_slice_in_dim(words, offset, math.prod(shape), allow_negative_indices=False)
                own[name] = lax.bitcast_convert_type(part, dtype).reshape(shape)
                offset += math.prod(shape)
            weights.append(jax.tree.map(stored, own) if self.size >= _LEAST_STORED else own)
        return self.segment.run(weights, values)


class Stage(NamedTuple):
    variants: tuple[Block, ...]
    outputs: tuple[str, ...]  # all that later layers read
    optional: bool  # some mutants start after it


def _join(start: Outputs, parts: Iterable[Outputs]) -> Outputs:
    return {name: value for part in (start, *parts) for name, value in part.items()}


def _make_blank(like: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)


class MutantProgram(NamedTuple):
    prefix: tuple[Block, ...]  # the original's pass, and what shortcuts need beside it
    stages: tuple[Stage, ...]

    def run_original(
        self, weights: Sequence[Weights], inputs: Outputs, needed: Bool[Array, " prefix"]
    ) -> list[Outputs]:
        """Returns the outputs of each part of the prefix, which are zeros where it is not needed."""
        parts = list[Outputs]()
        for index, block in enumerate(self.prefix):
            run = functools.partial(block.run, weights, _join(inputs, (parts[i] for i in block.reads or ())))
            parts.append(lax.cond(needed[index], run, functools.partial(_make_blank, jax.eval_shape(run))))
        return parts

    def run_mutant(
        self, weights: Sequence[Weights], inputs: Outputs, prefix: list[Outputs], table: MutantTable, row: Any
    ) -> Float[Array, "b outputs"]:
        """Returns the last layer's values for the mutant in that row of the table."""

        def run(index: int, block: Block, values: Outputs, like: Any = None) -> Any:
            values = values if block.reads is None else _join(inputs, (prefix[i] for i in block.reads))
            values = _join(values, [block.run(weights, values, table.words, table.offsets[row, index])])
            if index == len(self.stages) - 1:
                return values[block.segment.nodes[-1].name].flatten()
            outputs = {name: values[name] for name in self.stages[index].outputs}
            return {name: x.arrange_like(like[name]) for name, x in outputs.items()} if like else outputs

        values: Any = {}
        for index, stage in enumerate(self.stages):
            if stage.variants:
                like = jax.eval_shape(functools.partial(run, index, stage.variants[0], values))
                choices = [functools.partial(run, index, block, values, like) for block in stage.variants]
                skip = [functools.partial(_make_blank, like)] if stage.optional else []
                values = lax.switch(table.variants[row, index] + len(skip), skip + choices)
        return values


class _Variant(NamedTuple):
    """Names a variant before its block is made."""

    stage: int
    structure: Structure | None  # whose branch it is, unless it runs the original's layers
    has_weights: bool


class ProgramBuilder:
    """Makes the `program` for mutants with these placements, its list of `weights`, and tables of mutants."""

    def __init__(self, model: StagedModel, placements: Iterable[Placement]) -> None:
        self.model, self.weights = model, list[Weights]()
        self._places: dict[int, int] = {}  # in `weights`, by identity
        # All mutants that bring any weights for a variant bring the same layers', so that variants stay few.
        self._own: dict[_Variant, set[str]] = collections.defaultdict(set)
        self._paths = {placement: self._find_path(placement) for placement in dict.fromkeys(placements)}
        self._prefix = self._make_prefix(max(placement.structure.start for placement in self._paths))
        self._blocks: dict[_Variant, Block] = {}
        # The original's layers come first, since the first variant decides the layout of a stage's outputs.
        for variant in sorted(self._own, key=lambda variant: variant.structure is not None):
            self._blocks[variant] = self._make_block(variant)
        self._by_stage = [[v for v in self._blocks if v.stage == stage] for stage in range(len(model.ends))]
        latest = max(path[0].stage for path in self._paths.values())
        stages = (
            Stage(tuple(self._blocks[v] for v in variants), self._find_outputs(stage), stage < latest)
            for stage, variants in enumerate(self._by_stage)
        )
        self.program = MutantProgram(tuple(self._prefix), tuple(stages))
        self._describe = functools.cache(self._describe_placement)

    def _get_nodes(self, stage: int, structure: Structure | None) -> Sequence[Node]:
        if structure:
            return self.model.find_branch(structure).nodes
        return self.model.nodes[self.model.ends[stage - 1] : self.model.ends[stage]]

    def _find_outputs(self, stage: int) -> tuple[str, ...]:
        return find_inputs(self.model.nodes[self.model.ends[stage] :])

    def _find_path(self, placement: Placement) -> list[_Variant]:
        branch, path = self.model.find_branch(placement.structure), []
        for stage in range(branch.stage, len(self.model.ends)):
            structure = placement.structure if stage == branch.stage else None
            own = {node.name for node in self._get_nodes(stage, structure) if node.owner in placement.layers}
            own |= branch.shortcut_weights.keys() if structure else set()
            path.append(variant := _Variant(stage, structure, bool(own)))
            self._own[variant] |= own
        return path

    def _share(self, node: Node, graph: Graph | None = None) -> int:
        """Returns the place of the layer's weights in the original's list."""
        weights = self.model.pack_original(node, graph)
        if id(weights) not in self._places:
            self._places[id(weights)] = len(self.weights)
            self.weights.append(weights)
        return self._places[id(weights)]

    def _make_prefix_block(self, nodes: Sequence[Node], later: Sequence[Node], start: int) -> Block:
        reads = tuple(range(self.model.cuts.index(start)))
        return Block(Segment.create(nodes, find_inputs(later)), tuple(map(self._share, nodes)), reads)

    def _make_prefix(self, stop: int) -> list[Block]:
        nodes, spans = self.model.nodes, itertools.pairwise(cut for cut in self.model.cuts if cut <= stop)
        return [self._make_prefix_block(nodes[a:b], nodes[b:], a) for a, b in spans]

    def _make_block(self, variant: _Variant) -> Block:
        stage, structure, _ = variant
        nodes, reads, graph, neutral = self._get_nodes(stage, structure), None, None, {}
        if structure:
            branch, graph = self.model.find_branch(structure), structure.graph
            reads, neutral = tuple(range(self.model.cuts.index(structure.start))), branch.shortcut_weights
            if branch.setup:
                later = [*nodes, *self.model.nodes[self.model.ends[stage] :]]
                if (
                    setup := self._make_prefix_block(branch.setup, later, structure.start)
                ) not in self._prefix:
                    self._prefix.append(setup)
                reads = (*reads, self._prefix.index(setup))

        def find_source(node: Node) -> int | WeightSpecs:
            if node.name not in self._own[variant]:
                return self._share(node, graph)
            like = neutral.get(node.name) or self.model.pack_original(node, graph)
            return tuple(
                (name, w.shape, np.dtype(np.int32 if w.dtype.kind == "i" else np.float32))
                for name, w in like.items()
            )

        segment = Segment.create(nodes, self._find_outputs(stage) or [nodes[-1].name])
        return Block(segment, tuple(map(find_source, nodes)), reads)

    def _describe_placement(self, placement: Placement) -> tuple[np.ndarray, np.ndarray, list[Any], int]:
        """Returns a table's `variants` and `needs`, each stage's block with own weights, and their size."""
        path = self._paths[placement]
        variants, needs = np.full(len(self._by_stage), -1, np.int32), np.zeros(len(self._prefix), bool)
        variants[path[0].stage :] = [self._by_stage[variant.stage].index(variant) for variant in path]
        needs[list(self._blocks[path[0]].reads or ())] = True
        blocks = [(variant.stage, self._blocks[variant]) for variant in path if variant.has_weights]
        return variants, needs, blocks, sum(block.size for _, block in blocks)

    def count_words(self, placement: Placement) -> int:
        return self._describe(placement)[3]

    def make_table(self, mutants: Iterable[tuple[Placement, Change]], rows: int, words: int) -> MutantTable:
        """Returns a table of the mutants with room for so many rows and words."""
        offsets, variants = np.zeros((2, rows, len(self._by_stage)), np.int32)
        needs, held = np.zeros((rows, len(self._prefix)), bool), np.zeros(words, np.int32)
        row, end = -1, 0
        for row, (placement, change) in enumerate(mutants):
            variants[row], needs[row], blocks, _ = self._describe(placement)
            _, graph, shortcut = placement.structure
            old = self.model.get_params(graph)
            new = change.onto(old)
            special = shortcut.make_weights(blocks[0][1].segment.nodes, old, new) if shortcut else {}
            for stage, block in blocks:
                offsets[row, stage] = end
                for node, layout in zip(block.segment.nodes, block.weights, strict=True):
                    if isinstance(layout, int):
                        continue
                    weights = special.get(node.name) or (
                        packed(node, new)
                        if node.owner in change.weights
                        else self.model.pack_original(node, graph)
                    )
                    for name, shape, dtype in layout:
                        start, end = end, end + math.prod(shape)
                        held[start:end].view(dtype).reshape(shape)[...] = weights[name]
        return MutantTable(held, offsets, variants, needs, np.int32(row + 1))
