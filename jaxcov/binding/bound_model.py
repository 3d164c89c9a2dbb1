"""A model made ready for one domain: preprocessing applied, graph lowered, neurons chosen."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from jaxcov.backends.batches import (
    LEAST_FOLDED,
    accelerator_batch_size,
    folded_batch_size,
    forward_batch_size,
    gradient_batch_size,
    recurrent_batch_size,
)
from jaxcov.backends.compiling import backend, is_cpu
from jaxcov.backends.cpu.folding import Folded, Folding, fold, map_folded, plan_folding
from jaxcov.backends.cpu.forward import is_mostly_wide
from jaxcov.backends.cpu.patch import restrict
from jaxcov.backends.cpu.pixels import OnPixels
from jaxcov.backends.cpu.rules import lower, pack
from jaxcov.backends.cpu.tiled import Box
from jaxcov.backends.padding.picked import narrow_to_picked_steps
from jaxcov.backends.padding.rules import Padding, cut_after_needed, find_padding, skip_padding
from jaxcov.binding.class_order import reorder_classes
from jaxcov.binding.pairing import mask_padding
from jaxcov.core.domain import AUDIO, IMAGE, SERIES, Batch, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input, split_row
from jaxcov.core.options import TEXT, Options, one_of, option
from jaxcov.core.pytree import PyTreeNode
from jaxcov.core.task import find_task
from jaxcov.core.task_names import CLASSES
from jaxcov.data.dataset import Dataset, FixedInputs
from jaxcov.data.domains.inference import DomainOptions, Inferred, infer_domain
from jaxcov.data.domains.joined import join_domains
from jaxcov.graph.blocks.finding import TransformerBlock, find_blocks
from jaxcov.graph.blocks.neurons import choose_neurons, list_parts
from jaxcov.graph.blocks.padding import mask_hidden_tokens, mask_trailing_silence
from jaxcov.graph.blocks.states import choose_states, show_blocks
from jaxcov.graph.graph import INPUT, Graph
from jaxcov.graph.host_call import scale_exactly
from jaxcov.graph.model import Model
from jaxcov.graph.module import GraphModule, Params, feed_further
from jaxcov.graph.ops import Activate, Recurrent, Shape, Tensor, Transpose, Windowed
from jaxcov.graph.ops.base import FULL_PRECISION, HALF_PRECISION, using_precision
from jaxcov.graph.preprocessing import Preprocessing
from jaxcov.graph.trace import Trace
from jaxcov.tasks.base import Task
from jaxcov.tasks.decoding import Decoder
from jaxcov.tasks.inference import decoder_of
from jaxcov.tasks.tail import Tail
from jaxcov.tasks.unmasked import mask_padded_steps, mask_silent_steps, unmasked_frames

T = TypeVar("T")

BY_BLOCKS, BY_LAYERS = "blocks", "layers"


@dataclass(frozen=True)
class LayerOptions(Options):
    layers: str | None = option(
        TEXT, None, "Count only the layers whose name this regular expression is found in."
    )
    exclude_layers: str | None = option(
        TEXT, None, "Leave out the layers whose name this expression is found in."
    )
    neurons: str | None = option(
        one_of(BY_BLOCKS, BY_LAYERS),
        None,
        f"A transformer's neurons: the heads, feed-forward units and outputs of its {BY_BLOCKS} "
        f"(the default), or those of all its {BY_LAYERS}.",
    )

    def keep(self, *names: str) -> bool:
        """Tells whether a layer that goes by any of these names counts."""
        kept = any(re.search(self.layers or "", name) for name in names)
        return kept and not any(re.search(self.exclude_layers or "(?!)", name) for name in names)

    def count_neurons(self, graph: Graph, blocks: Sequence[TransformerBlock]) -> dict[str, int]:
        """Returns the layers that count, each with its number of neurons."""
        blocks = () if self.neurons == BY_LAYERS else blocks
        return choose_neurons(graph, blocks, self.layers, self.exclude_layers)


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
        function: Callable[["BoundModel", Any], T],
        rows: Any,
        x: Batch,
        fixed: FixedInputs | None,
        wanted: Bool[Array, " b"],
    ) -> T:
        """Returns `function(self, rows)`, which runs the model on `x` and `fixed` and keeps the rows apart.

        A model that folds takes them in groups, and gives zeros for the rows that are not `wanted`.
        """
        if self.folded is None:
            return function(self, rows)
        start: Any = GraphModule(cut_after_needed(self.graph)).apply(
            {"params": self.params}, self.feed(x, fixed)
        )
        run = functools.partial(function, self.replace(graph=self.folded, folded=None))
        return map_folded(run, rows, start.output, wanted)

    def restricted(self, patch: Box, domain: Domain) -> "BoundModel":
        """Returns a model that reuses a memo while only `patch` changes, if it sees the image as one."""
        on_pixels = any(isinstance(node.op, OnPixels) for node in self.graph.nodes)  # which gains as much
        fits = self.graph.input_shape == domain.shape and not on_pixels
        return self.replace(graph=restrict(self.graph, patch)) if fits else self


def _tile_to_values(flag: str, values: tuple[float, ...], shape: Shape) -> Float[np.ndarray, " values"]:
    if len(values) not in (1, shape[-1], math.prod(shape)):
        raise InputError(
            f"--{flag} has {len(values)} numbers; give one, or {shape[-1]}, one for each channel or feature"
        )
    return np.array(values) if len(values) == 1 else np.tile(values, math.prod(shape) // len(values))


def _starts_by_transposing(graph: Graph) -> bool:
    return any(isinstance(node.op, Transpose) for node in graph.reached[:1])


def _tile_by_channel(flag: str, values: tuple[float, ...], domain: Domain, graph: Graph) -> np.ndarray:
    """Spreads a mean or deviation over a row. A sequence may have its channels along either axis."""
    shape = graph.input_shape
    if len(shape) != 2 or domain.shape[-1] != 1:
        return _tile_to_values(flag, values, domain.shape)
    if _starts_by_transposing(graph) and len(values) == shape[0]:  # channels first
        return np.repeat(values, shape[1])
    return _tile_to_values(flag, values, shape)


def _fits(shape: Shape, wanted: Shape) -> bool:
    """Tells whether shapes agree up to axes of size 1, a flattened grey image, or stacked frames."""
    wanted = (math.prod(wanted[:-2]), *wanted[-2:]) if len(wanted) > 3 else wanted
    same = [n for n in shape if n > 1] == [n for n in wanted if n > 1]
    return same or (shape[-1] == 1 and wanted == (math.prod(shape),))


def _choose_divisor(model: Model, domain: Domain) -> float:
    """Returns the default --divide. A trained model gets images in the range in which it learnt them."""
    if (learnt := model.span) and domain.kind in (IMAGE, SERIES):
        span = 255 if domain.eight_bit and domain.kind == SERIES else domain.span
        return min((1.0, 255.0, 1 / 255), key=lambda divide: abs(math.log(span / divide / learnt)))
    if domain.kind == AUDIO:
        return 32768.0 if domain.integer else 1.0
    return 255.0 if domain.grey_levels else 1.0


def _locate_logits(subject: BoundModel, *, deep: bool) -> BoundModel:
    """Returns a classifier whose traces hold its logits, whatever follows those in its graph."""
    found = Tail(subject.graph, subject.params).readout(
        independent=not subject.meaning.single_class, deep=deep
    )
    graph = dataclasses.replace(subject.graph, logits_at=found.node, floored=found.softmaxes)
    return subject.replace(graph=graph if found.node else subject.graph, probabilities=found.probabilities)


def bind(
    model: Model,
    domain: Domain,
    task: str = CLASSES,
    layers: LayerOptions | None = None,
    *,
    deep: bool = True,
) -> BoundModel:
    """Makes a model ready for a domain. Unless `deep`, no logits are sought before its usual head."""
    scaling, layers = model.preprocessing, layers or LayerOptions()
    layout, domain = domain.layout, next(iter(domain.parts), domain)  # the preprocessing is for the first
    if not _fits(domain.shape, model.graph.input_shape):
        raise InputError(
            f"{model.name} takes inputs of shape {model.graph.input_shape}, but the data's are {domain.shape}"
        )
    if scaling.bgr and (domain.kind != IMAGE or domain.shape[-1] != 3):
        raise InputError(f"--bgr needs images with 3 channels, but the inputs have shape {domain.shape}")
    divide = scaling.divide or _choose_divisor(model, domain)
    mean = _tile_by_channel("mean", scaling.mean, domain, model.graph) - domain.origin / divide
    std = _tile_by_channel("std", scaling.std, domain, model.graph)
    counted = tuple(layers.count_neurons(model.graph, blocks := find_blocks(model.graph)))
    cells = tuple(filter(layers.keep, model.graph.recurrent))
    if not model.graph.recurrent:
        cells = choose_states(model.graph, blocks, layers.keep, every=bool(layers.layers))
    subject = BoundModel(model.params, divide, mean, std, model.graph, counted, scaling.bgr, task)
    padding, frames = (None, unmasked_frames(model.graph)) if domain.kind == AUDIO else (domain.padding, None)
    subject = subject.replace(decoder=decoder_of(model, task), padding=padding, frames=frames, cells=cells)
    subject = subject.replace(layout=layout, divisors=model.divisors, blocks=blocks)
    subject = subject.replace(blocks_read=domain.kind if blocks and layers.neurons != BY_LAYERS else None)
    subject = subject.replace(class_places=model.class_places)
    return _locate_logits(subject, deep=deep) if subject.meaning.discrete else subject


def _channel_axis(graph: Graph) -> int | None:
    """Returns the axis of its input that a model which reads steps takes for their channels."""
    if len(graph.input_shape) != 2 or not any(isinstance(n.op, Recurrent | Windowed) for n in graph.reached):
        return None
    if any(isinstance(node.op, Windowed) and len(node.op.size) > 1 for node in graph.reached):
        return None
    return 0 if _starts_by_transposing(graph) else 1


def shared_domain(data: Dataset, graph: Graph, scaling: Preprocessing, options: DomainOptions) -> Inferred:
    """Returns the domain. If `scaling` standardises a table, --linf counts in those standard deviations."""
    if len(data.layout) > 1:
        first, *others = (each.name for each in data.layout)
        own = shared_domain(data.part(first), graph, scaling, options)
        return join_domains(
            data.layout, [own, *(infer_alone(data.part(name), graph, name) for name in others)]
        )
    if len(data.shape) == 1 and len(scaling.std) == data.shape[0] > 1:
        mean, divide = _tile_to_values("mean", scaling.mean, data.shape), scaling.divide or 1.0
        return infer_domain(data, graph.input_shape, options, mean * divide, np.array(scaling.std) * divide)
    reads: dict[str, Any] = {"tokens": graph.vocabulary, "masked": mask_padding(graph)}
    # One measurement for each step is a series, not a table, however it is stored.
    series = (
        graph.recurrent and graph.input_shape == (*data.shape, 1) and not (graph.vocabulary or options.domain)
    )
    shape = (*graph.input_shape, 1) if series and len(data.shape) == 1 else graph.input_shape
    # A model may add the channel axis of an image itself.
    if len(shape) == 2 and any(isinstance(n.op, Windowed) and len(n.op.size) == 2 for n in graph.reached):
        shape = (*shape, 1)
    reads |= {"channels_first": graph.channels_first, "channel_axis": _channel_axis(graph)}
    return infer_domain(data, shape, options, **reads)


def infer_alone(data: Dataset, graph: Graph, name: str) -> Inferred:
    """Returns the domain that one of several inputs has if no flag describes it."""
    return shared_domain(data, graph.with_varied_input(name), Preprocessing(), DomainOptions())


def default_batch_size(
    subjects: Sequence[BoundModel], rows: float = math.inf, *, gradients: bool = True, folds: bool = False
) -> int:
    """Returns how many inputs the device in use should take through these models at once.

    `folds` says that the caller runs a lone model by `map_rows`.
    """
    graphs = [subject.graph for subject in subjects]
    weights = sum(graph.size for graph in graphs)
    # A recurrent layer keeps some vectors for each step, and all its gates for a gradient.
    unfolded = sum(
        graph.shapes[node.inputs[0]][0] * getattr(node.op, "units", 0) * (8 if gradients else 2)
        for graph in graphs
        for node in graph.recurrent.values()
    )
    activations = sum(graph.activations for graph in graphs) + unfolded
    if not is_cpu():
        return accelerator_batch_size(activations, weights, rows)
    if folds and len(subjects) == 1 and subjects[0].can_fold:
        return folded_batch_size(graphs[0].input_shape[0], rows)
    if unfolded:
        return recurrent_batch_size(activations, weights, rows)
    if not gradients:
        largest = max(math.prod(shape) for graph in graphs for shape in graph.shapes.values())
        return forward_batch_size(largest, weights, rows, by_pixels=all(map(is_mostly_wide, graphs)))
    return gradient_batch_size(activations, weights, rows)
