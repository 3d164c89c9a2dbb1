"""A model made ready for one domain: preprocessing applied, graph lowered, neurons chosen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from jaxcov.data.dataset import Dataset
from jaxcov.data.domain import IMAGE, Batch, Domain
from jaxcov.data.inference import DomainOptions, Inferred, infer_domain
from jaxcov.data.labels import are_quantities
from jaxcov.devices.lanes import forward_lane_count, lane_count
from jaxcov.errors import InputError, choose
from jaxcov.models.activations import ACROSS_CHANNELS
from jaxcov.models.graph import Graph
from jaxcov.models.lowering.patch import restrict
from jaxcov.models.lowering.rules import lower, pack
from jaxcov.models.lowering.tiled import Box
from jaxcov.models.model import Model
from jaxcov.models.module import GraphModule, Params
from jaxcov.models.ops import Activate, Shape, Tensor, Transpose
from jaxcov.models.preprocessing import Preprocessing
from jaxcov.models.trace import Trace
from jaxcov.options import NAME, TEXT, Options, option

CLASSES, REGRESSION = "classes", "regression"


@dataclass(frozen=True)
class LayerOptions(Options):
    layers: str | None = option(
        TEXT, None, "Count only the layers whose name this regular expression is found in."
    )
    exclude_layers: str | None = option(
        TEXT, None, "Leave out the layers whose name this expression is found in."
    )


@dataclass(frozen=True)
class TaskOptions(Options):
    task: str | None = option(
        NAME, None, "classes or regression. By default the last layer and the labels tell."
    )

    def resolve(self, model: Model, data: Dataset) -> str:
        graph, given = model.graph, self.task or model.task
        head, shape = graph.head.activation if graph.head else None, graph.nodes[-1].shape
        if given:
            task = choose("--task", given, {CLASSES: CLASSES, REGRESSION: REGRESSION})
        elif head == "sigmoid" and graph.outputs > 1:
            raise InputError(
                f"{model.name} ends in {graph.outputs} sigmoids. Give --task=classes if the largest is its "
                "answer, or --task=regression --nosign_change to compare the outputs one by one"
            )
        elif head in ACROSS_CHANNELS:
            task = CLASSES
        elif head == "sigmoid":
            task = REGRESSION if are_quantities(data) else CLASSES
        else:
            task = REGRESSION if head or graph.outputs == 1 or are_quantities(data) else CLASSES
        if task == CLASSES and graph.outputs != (1, *shape)[-1]:
            raise InputError(
                f"{model.name} gives outputs of shape {shape}, not one vector of class scores. "
                "--task=regression --nosign_change compares them one by one"
            )
        return task


class Subject(struct.PyTreeNode):
    """A pure function of a batch as `Domain.view` gives it, and a pytree: weights are kernel arguments."""

    params: Params
    divide: float
    mean: Float[np.ndarray, "..."]
    std: Float[np.ndarray, "..."]
    graph: Graph = struct.field(pytree_node=False)
    layers: tuple[str, ...] = struct.field(pytree_node=False)  # those whose neurons count
    bgr: bool = struct.field(pytree_node=False)
    task: str = struct.field(pytree_node=False)

    @property
    def widths(self) -> tuple[tuple[str, int], ...]:
        """The layers that count, each with its number of neurons."""
        return tuple((name, math.prod(self.graph.shapes[name][-1:])) for name in self.layers)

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
        hidden = set(names[: ends[-1] if ends else 0])
        return next((name for name in reversed(self.layers) if name in hidden), self.layers[0])

    @property
    def classes(self) -> int:
        return max(self.graph.outputs, 2)

    def preprocess(self, x: Batch) -> Float[Array, "b ..."]:
        x = x.reshape(len(x), -1, 3)[..., ::-1].reshape(x.shape) if self.bgr else x
        return ((x / self.divide - self.mean[None]) / self.std[None]).reshape(len(x), *self.graph.input_shape)

    def __call__(
        self, x: Batch, memo: Mapping[str, Tensor] | None = None, reductions: Sequence[Any] = ()
    ) -> Trace:
        """Naming the `reductions` over space that will be asked for lets each layer be dropped early."""
        module = GraphModule(self.graph, counted=self.layers * bool(reductions), reductions=reductions)
        trace: Any = module.apply({"params": self.params}, self.preprocess(x), memo)
        return self.presented(trace)

    def presented(self, trace: Trace) -> Trace:
        """With the counted layers alone, and a lone logit spread over its two classes."""
        logits = trace.logits
        if self.task == CLASSES and logits.shape[1] == 1:
            logits = jnp.concatenate([-logits, logits], axis=1) / 2
        return trace._replace(logits=logits, layers={name: trace.layers[name] for name in self.layers})

    def lowered(self, backend: str, batch: int, *, gradients: bool = True) -> "Subject":
        params = jax.tree.map(np.asarray, self.params)
        graph = lower(self.graph, backend, batch, gradients=gradients, params=params)
        return self.replace(graph=graph, params=pack(graph, params))

    def restricted(self, patch: Box, domain: Domain) -> "Subject":
        """Able to reuse a memo while only `patch` changes, if the model sees the image as one."""
        return (
            self.replace(graph=restrict(self.graph, patch))
            if self.graph.input_shape == domain.shape
            else self
        )


def _per_value(flag: str, values: tuple[float, ...], shape: Shape) -> Float[np.ndarray, " values"]:
    if len(values) not in (1, shape[-1], math.prod(shape)):
        raise InputError(
            f"--{flag} has {len(values)} numbers; give one, or {shape[-1]}, one for each channel or feature"
        )
    return np.array(values) if len(values) == 1 else np.tile(values, math.prod(shape) // len(values))


def _by_channel(flag: str, values: tuple[float, ...], domain: Domain, graph: Graph) -> np.ndarray:
    """A sequence, which the domain holds as a grey image, has its channels along one of its two axes."""
    shape = graph.input_shape
    if len(shape) != 2 or domain.shape[-1] != 1:
        return _per_value(flag, values, domain.shape)
    if isinstance(graph.nodes[0].op, Transpose) and len(values) == shape[0]:  # channels first
        return np.repeat(values, shape[1])
    return _per_value(flag, values, shape)


def _fits(shape: Shape, wanted: Shape) -> bool:
    """Only axes of size 1 differ, a grey image is flattened, or frames are stacked into one image."""
    wanted = (math.prod(wanted[:-2]), *wanted[-2:]) if len(wanted) > 3 else wanted
    same = [n for n in shape if n > 1] == [n for n in wanted if n > 1]
    return same or (shape[-1] == 1 and wanted == (math.prod(shape),))


def _usual_divide(model: Model, domain: Domain) -> float:
    """Images come as grey levels or in [0, 1], in any type. A trained model gets them as it learnt them."""
    if span := model.span if domain.kind == IMAGE else None:
        return min((1.0, 255.0, 1 / 255), key=lambda divide: abs(math.log(domain.span / divide / span)))
    return 255.0 if domain.eight_bit else 1.0


def bind(model: Model, domain: Domain, task: str = CLASSES, layers: LayerOptions | None = None) -> Subject:
    scaling, layers = model.preprocessing, layers or LayerOptions()
    if not _fits(domain.shape, model.graph.input_shape):
        raise InputError(
            f"{model.name} takes inputs of shape {model.graph.input_shape}, but the data's are {domain.shape}"
        )
    if scaling.bgr and (domain.kind != IMAGE or domain.shape[-1] != 3):
        raise InputError(f"--bgr needs images with 3 channels, but the inputs have shape {domain.shape}")
    divide = scaling.divide or _usual_divide(model, domain)
    mean = _by_channel("mean", scaling.mean, domain, model.graph) - domain.origin / divide
    std = _by_channel("std", scaling.std, domain, model.graph)
    counted = tuple(model.graph.neurons(layers.layers, layers.exclude_layers))
    return Subject(model.params, divide, mean, std, model.graph, counted, scaling.bgr, task)


def shared_domain(data: Dataset, graph: Graph, scaling: Preprocessing, options: DomainOptions) -> Inferred:
    """The domain, in which a table that `scaling` standardises is searched in standard deviations."""
    if len(data.shape) == 1 and len(scaling.std) == data.shape[0] > 1:
        mean = _per_value("mean", scaling.mean, data.shape)
        divide = scaling.divide or (255.0 if data.x.dtype == np.uint8 else 1.0)
        return infer_domain(data, graph.input_shape, options, mean * divide, np.array(scaling.std) * divide)
    return infer_domain(data, graph.input_shape, options, channels_first=graph.channels_first)


def lanes_for(
    subjects: Sequence[Subject], backend: str, rows: float = math.inf, *, gradients: bool = True
) -> int:
    graphs = [subject.graph for subject in subjects]
    weights = sum(graph.size for graph in graphs)
    if backend == "cpu" and not gradients:
        largest = max(math.prod(shape) for graph in graphs for shape in graph.shapes.values())
        return forward_lane_count(largest, weights, rows)
    return lane_count(sum(graph.activations for graph in graphs), weights, backend, rows)
