"""A model made ready for one domain: preprocessing applied, graph lowered, neurons chosen."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from jaxcov.backends.batches import (
    LEAST_FOLDED,
)
from jaxcov.backends.compiling import backend, is_cpu
from jaxcov.backends.cpu.folding import Folded, Folding, fold, map_folded, plan_folding
from jaxcov.backends.cpu.patch import restrict
from jaxcov.backends.cpu.pixels import OnPixels
from jaxcov.backends.cpu.rules import lower, pack
from jaxcov.backends.cpu.tiled import Box
from jaxcov.backends.padding.picked import narrow_to_picked_steps
from jaxcov.backends.padding.rules import Padding, cut_after_needed, find_padding, skip_padding
from jaxcov.binding.class_order import reorder_classes
from jaxcov.core.domain import AUDIO, Batch, Domain
from jaxcov.core.inputs import Input, split_row
from jaxcov.core.pytree import PyTreeNode
from jaxcov.core.task import find_task
from jaxcov.data.dataset import FixedInputs
from jaxcov.graph.blocks.finding import TransformerBlock
from jaxcov.graph.blocks.neurons import list_parts
from jaxcov.graph.blocks.padding import mask_hidden_tokens, mask_trailing_silence
from jaxcov.graph.blocks.states import show_blocks
from jaxcov.graph.graph import INPUT, Graph
from jaxcov.graph.host_call import scale_exactly
from jaxcov.graph.module import GraphModule, Params, feed_further
from jaxcov.graph.ops import Activate, Tensor
from jaxcov.graph.ops.base import FULL_PRECISION, HALF_PRECISION, using_precision
from jaxcov.graph.trace import Trace
from jaxcov.tasks.base import Task
from jaxcov.tasks.decoding import Decoder
from jaxcov.tasks.unmasked import mask_padded_steps, mask_silent_steps

T = TypeVar("T")


class BoundModel(PyTreeNode):
    """A pure function of a batch as `Domain.view` gives it, and a pytree: weights are kernel arguments."""

    params: Params
    divide: float
    mean: Float[np.ndarray, "..."]
    std: Float[np.ndarray, "..."]
    graph: Graph = struct.field(pytree_node=False)
    layers: tuple[str, ...] = struct.field(pytree_node=False)  # those whose neurons count
    bgr: bool = struct.field(pytree_node=False)
    task: str = struct.field(pytree_node=False)
    decoder: Decoder | None = struct.field(pytree_node=False, default=None)  # if it answers with a sequence
    padding: float | None = struct.field(pytree_node=False, default=None)  # of the data's steps
    frames: str | None = struct.field(pytree_node=False, default=None)  # of sound, if the model has no mask
    cells: tuple[str, ...] = struct.field(pytree_node=False, default=())  # the layers whose states count
    blocks: tuple[TransformerBlock, ...] = struct.field(pytree_node=False, default=())  # of a transformer
    # The kind of data that the blocks read, if their parts are the neurons.
    blocks_read: str | None = struct.field(pytree_node=False, default=None)
    probabilities: bool = struct.field(pytree_node=False, default=False)  # its head gives those, not logits
    precision: str = struct.field(pytree_node=False, default=FULL_PRECISION)  # of its products
    # The inputs that `x` holds one after the other, if it holds several, with their shapes there.
    layout: tuple[Input, ...] = struct.field(pytree_node=False, default=())
    divisors: tuple[tuple[str, float], ...] = struct.field(pytree_node=False, default=())  # as `Model`'s
    fitted_task: Task | None = struct.field(pytree_node=False, default=None)  # if it has settings of its own
    class_places: tuple[int, ...] = struct.field(pytree_node=False, default=())  # likewise
    folded: Graph | None = struct.field(pytree_node=False, default=None)  # which `map_rows` runs

    @property
    def meaning(self) -> Task:
        """The task, as the object that reads the output."""
        if self.fitted_task:
            return self.fitted_task
        return find_task(self.task).bound(self.decoder, self.probabilities).sized(self.graph.nodes[-1].shape)

    @property
    def is_black_box(self) -> bool:
        return self.graph.host_call is not None

    def for_verdicts(self) -> "BoundModel":
        """Returns the model that judges findings. A black box may then get one row at a time."""
        if not (call := self.graph.host_call):
            return self
        return self.replace(graph=self.graph.with_ops({self.graph.nodes[-1].name: call.for_verdicts()}))

    def mark_padding(self, x: Batch, real: Bool[Array, " b"]) -> Batch:
        """Returns the batch for this model. A black box is not called on the rows that are not `real`."""
        return jnp.where(real[:, None], x, jnp.nan) if self.is_black_box else x

    @property
    def keeps_steps(self) -> bool:
        """Whether no token may move, since each step has its own target or its own value of a fixed input."""
        steps = self.graph.input_shape[0]
        return self.meaning.answers_each_token or any(
            each.shape[:1] == (steps,) for each in self.graph.further.values()
        )

    @property
    def widths(self) -> tuple[tuple[str, int], ...]:
        """The layers that count, each with its number of neurons."""
        parts = {name: (part.count_neurons(self.graph),) for name, part in list_parts(self.blocks).items()}
        shapes = self.graph.shapes | parts
        return tuple((name, math.prod(shapes[name][-1:])) for name in self.layers)

    @property
    def neurons(self) -> int:
        return sum(width for _, width in self.widths)

    @property
    def last_hidden(self) -> str:
        """The last layer that counts before the one that computes the logits, if there is one."""
        names = [node.name for node in self.graph.nodes]
        ends = [
            i
            for i, node in enumerate(self.graph.nodes)
            if node.op.has_neurons and not node.inner and not isinstance(node.op, Activate)
        ]
        hidden = {*names[: ends[-1] if ends else 0], *list_parts(self.blocks)}
        return next((name for name in reversed(self.layers) if name in hidden), self.layers[0])

    @property
    def classes(self) -> int:
        return max(self.graph.outputs, 2)

    def preprocess(self, x: Batch) -> Float[Array, "b ..."]:
        """Returns the graph's `INPUT` for a batch."""
        if self.layout:
            own = next(each for each in self.graph.inputs if each.name == self.graph.varied)
            x = own.arrange(split_row(x, self.layout)[own.name]).reshape(len(x), -1)
        x = x.reshape(len(x), -1, 3)[..., ::-1].reshape(x.shape) if self.bgr else x
        if self.is_black_box:
            return scale_exactly(x, self.divide, self.mean, self.std).reshape(len(x), *self.graph.input_shape)
        return ((x / self.divide - self.mean[None]) / self.std[None]).reshape(len(x), *self.graph.input_shape)

    def feed(self, x: Batch, fixed: FixedInputs | None = None) -> dict[str, Tensor]:
        """Returns a batch of each of the graph's `sources`."""
        others = {**(fixed or {}), **split_row(x, self.layout)}
        others |= {name: others[name] / divisor for name, divisor in self.divisors if name in others}
        return {INPUT: self.preprocess(x)} | feed_further(self.graph, others)

    def __call__(
        self,
        x: Batch,
        memo: Mapping[str, Tensor] | None = None,
        reductions: Sequence[Any] = (),
        nudge: Tensor | None = None,
        *,
        fixed: FixedInputs | None = None,
    ) -> Trace:
        """Runs the model on `x`, and on the same rows of the inputs that no search changes, if it has any.

        Naming the `reductions` over space that will be asked for lets each layer be dropped early.
        """
        module = GraphModule(self.graph, counted=self.layers if reductions else (), reductions=reductions)
        with using_precision(self.precision):
            trace: Any = module.apply({"params": self.params}, self.feed(x, fixed), memo, nudge)
        if self.frames:
            silence = self.feed(0 * x, fixed) if fixed else self.feed(0 * x[:1])
            silent: Any = GraphModule(self.graph).apply({"params": self.params}, silence)
            trace = mask_silent_steps(self.graph, self.frames, trace, silent)
        elif self.padding is not None:
            trace = mask_padded_steps(self.graph, trace, jnp.not_equal(x, self.padding), self.meaning)
        if self.meaning.answers_each_token:
            trace = trace._replace(tokens=x.astype(jnp.int32))
        if self.blocks_read == AUDIO:
            trace = mask_trailing_silence(self.graph, trace, jnp.not_equal(x, 0))
        return self.presented(
            mask_hidden_tokens(self.graph, self.blocks, trace) if self.blocks_read else trace
        )

    def presented(self, trace: Trace) -> Trace:
        """Keeps only the layers that count, and spreads a lone logit over its two classes."""
        logits, trace = self.meaning.scores(trace.logits), show_blocks(trace, self.blocks, self.layers)
        if self.class_places:
            logits, output = (reorder_classes(each, self.class_places) for each in (logits, trace.output))
            trace = trace._replace(output=output)
        return trace._replace(logits=logits, layers={name: trace.layers[name] for name in self.layers})

    def _find_padding(self, graph: Graph) -> Padding | None:
        masks_output = bool(self.decoder and self.graph.nodes[-1].mask) or self.meaning.answers_each_token
        read = (*self.layers, *(block.output for block in self.blocks))
        return find_padding(graph, self.params, layers=read, padding=self.padding, masks_output=masks_output)

    def _plan_folding(self, found: Padding | None) -> dict[str, Folded] | None:
        # Without a token for padding, the blocks' masks are read from scores that folding changes.
        return plan_folding(found) if found and is_cpu() and self.padding is not None else None

    @property
    def can_fold(self) -> bool:
        """Whether `map_rows` could fold short rows into one sequence, and so gains by many rows."""
        return bool(
            self.blocks and self._plan_folding(self._find_padding(narrow_to_picked_steps(self.graph)))
        )

    def lowered(
        self, batch: int, *, gradients: bool = True, precision: str = FULL_PRECISION, folds: bool = False
    ) -> "BoundModel":
        """Returns the model as the device runs it fastest on batches of that size.

        One that `folds` skips padding only within `map_rows`.
        """
        # XLA would round a division by a bare scalar one way in the host loop and another in the device's.
        model = self.replace(precision=precision, divide=np.full((1, 1), self.divide))
        found = self._find_padding(graph := narrow_to_picked_steps(self.graph))
        folds = folds and batch >= LEAST_FOLDED and precision != HALF_PRECISION
        plan = self._plan_folding(found) if folds else None
        if found:
            graph = found.graph if plan else skip_padding(found, precision)
        if precision == HALF_PRECISION:  # a CPU's rewrites work in float32 alone
            return model.replace(graph=graph)
        params = jax.tree.map(np.asarray, self.params)
        batch = Folding.of(graph.input_shape[0]).sequences if plan else batch
        graph = lower(graph, backend(), batch, gradients=gradients, params=params, blocks=self.blocks)
        return model.replace(
            graph=graph, params=pack(graph, params), folded=fold(graph, plan) if plan else None
        )

    def map_rows(
        self,
        function: Callable[["BoundModel", Batch, FixedInputs | None], T],
        x: Batch,
        fixed: FixedInputs | None,
        wanted: Bool[Array, " b"],
    ) -> T:
        """Returns `function(self, x, fixed)`, which runs the model and gives a result for each row.

        A model that packs short rows into one sequence takes them in groups, and gives zeros for the rows
        that are not `wanted`.
        """
        if self.folded is None:
            return function(self, x, fixed)
        start: Any = GraphModule(cut_after_needed(self.graph)).apply(
            {"params": self.params}, self.feed(x, fixed)
        )
        packing = self.replace(graph=self.folded, folded=None)
        return map_folded(lambda rows: function(packing, *rows), (x, fixed), start.output, wanted)

    def restricted(self, patch: Box, domain: Domain) -> "BoundModel":
        """Returns a model that reuses a memo while only `patch` changes, if it sees the image as one."""
        on_pixels = any(isinstance(node.op, OnPixels) for node in self.graph.nodes)  # which gains as much
        fits = self.graph.input_shape == domain.shape and not on_pixels
        return self.replace(graph=restrict(self.graph, patch)) if fits else self
