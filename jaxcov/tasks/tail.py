"""Finds a classifier's logits behind whatever follows them, such as a second softmax or a logarithm.

The *tail* is the layers after the last kernels. It is run on random values in place of theirs, so what it
shows holds for any input, and for operations of any kind.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxcov.graph.activations import ACROSS_CHANNELS, activation
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.host_call import HostCall
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Activate, Dropout, Recurrent, Reshape

Values = Float[np.ndarray, "probes n"]

_MOST_LAYERS, _WIDEST = 48, 4096
_PROBED_VALUES, _SCALES = 2**21, (0.01, 0.1, 1.0, 3.0, 10.0)
_NEAR_TIE = 1e-3


class Readout(NamedTuple):
    node: str | None = None  # whose value before its activation serves as the logits; None for the usual head
    probabilities: bool = False  # that value holds probabilities, whose logarithms are the logits
    softmaxes: frozenset[str] = frozenset()  # the nodes that make those probabilities


def _has_kernel(graph: Graph, node: Node) -> bool:
    weights = graph.weights.get(node.owner, {})
    return isinstance(node.op, Recurrent | HostCall) or any("kernel" in name for name in weights)


def _are_probabilities(values: Values) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 + 1e-5 and values.min() < 0.5 < values.max())


def _is_distribution(values: Values) -> bool:
    """Tells whether each row is a distribution over several classes, up to a factor that all share."""
    totals = values.sum(axis=1)
    return bool(values.shape[1] > 1 and values.min() >= 0 and np.ptp(totals) < 0.01 * totals.mean())


def _decide(values: Values, independent: bool) -> tuple[np.ndarray, Bool[np.ndarray, "probes ..."], bool]:
    """Returns the values' answers, which of them are no near ties, and whether they are probabilities."""
    if independent or values.shape[1] == 1:
        centred = values - (0.5 if (probabilities := _are_probabilities(values)) else 0)
        return (centred > 0).astype(int), np.abs(centred) > _NEAR_TIE, probabilities
    probabilities = _is_distribution(values)
    second, best = np.partition(values, -2, axis=1)[:, -2:].T
    clear = best - second > _NEAR_TIE * (best if probabilities else 1)
    return values.argmax(axis=1)[:, None], clear[:, None], probabilities


class Tail:
    def __init__(self, graph: Graph, params: Params) -> None:
        self.graph, self.params = graph, params

    @cached_property
    def is_plain(self) -> bool:
        """Whether nothing but one activation follows the last kernel."""
        by_name, node, activations = {node.name: node for node in self.graph.nodes}, self.graph.nodes[-1], 0
        while True:
            activations += node.activation != "linear"
            if type(node.op) not in (Activate, Dropout, Reshape) or node.inputs[0] not in by_name:
                is_head = node.activation == "linear" or self.graph.head is not None
                return (
                    _has_kernel(self.graph, node) and activations <= (self.graph.head is not None) and is_head
                )
            node = by_name[node.inputs[0]]

    @cached_property
    def _layers(self) -> tuple[list[Node], list[Node]]:
        """Returns the nodes whose values are drawn at random, and those that are run."""
        graph, needed = self.graph, {self.graph.nodes[-1].name}
        drawn: list[Node] = []
        run: list[Node] = []
        for node in reversed(graph.nodes):
            if node.name not in needed:
                continue
            widest = max(math.prod(graph.shapes[name]) for name in node.inputs)
            too_far = len(run) >= _MOST_LAYERS or widest > max(_WIDEST, 16 * graph.outputs)
            if too_far or _has_kernel(graph, node):
                drawn.append(node)
            else:
                run.append(node)
                needed.update(node.inputs)
        return drawn[::-1], run[::-1]

    @cached_property
    def _probed(self) -> tuple[dict[str, Float[np.ndarray, "probes _n"]], Values]:
        """Returns each node's value before its activation, and the output, where that is finite."""
        (drawn, run), rng, shapes = self._layers, np.random.default_rng(0), self.graph.shapes
        sources = [name for node in run for name in self.graph.sources if name in node.inputs]
        names = [node.name for node in drawn] + sources
        size = sum(math.prod(shapes[name]) for name in (*names, *(node.name for node in run)))
        scales = np.repeat(_SCALES, min(max(_PROBED_VALUES // size // len(_SCALES), 8), 128))

        def draw(shape: tuple[int, ...]) -> np.ndarray:
            # An offset that all values share brings out a ReLU or a clip, even among many classes.
            values = rng.normal(size=(len(scales), math.prod(shape))) + 2 * rng.normal(size=(len(scales), 1))
            return (scales[:, None] * values).reshape(-1, *shape).astype(np.float32)

        def forward(before: dict[str, Any], params: Params) -> tuple[dict[str, Any], Any]:
            after = {name: before.pop(name, None) for name in self.graph.sources}
            for node in (*drawn, *run):
                if node.name not in before:
                    before[node.name] = node.op(
                        params.get(node.owner, {}), *(after[name] for name in node.inputs)
                    )
                after[node.name] = activation(node.activation)(before[node.name])
            return before, after[self.graph.nodes[-1].name]

        weights = {node.owner: self.params[node.owner] for node in run if node.owner in self.params}
        results = jax.jit(forward)({name: draw(shapes[name]) for name in names}, weights)
        before, output = jax.tree.map(lambda part: np.asarray(part, float).reshape(len(scales), -1), results)
        kept = np.isfinite(output).all(axis=1)
        return {name: values[kept] for name, values in before.items()}, output[kept]

    @property
    def gives_distribution(self) -> bool:
        """Whether the outputs are the probabilities of classes, or their logarithms."""
        if self.graph.head and self.graph.head.activation in ACROSS_CHANNELS:
            return True
        if self.is_plain or not len(output := self._probed[1]):
            return False
        return _is_distribution(output) or (output.max() < 1e-2 and _is_distribution(np.exp(output)))

    @property
    def gives_probabilities(self) -> bool:
        """Whether each output lies between 0 and 1 by construction."""
        if self.graph.head and self.graph.head.activation == "sigmoid":
            return True
        return not self.is_plain and bool(len(self._probed[1])) and _are_probabilities(self._probed[1])

    def readout(self, *, independent: bool, deep: bool = True) -> Readout:
        """Returns the earliest value that decides the answer as the output does, since later ones saturate.

        The outputs are `independent` if each answers a question of its own. Unless `deep`, the choice is
        between the usual head and the output.
        """
        if self.is_plain or not len(self._probed[1]):
            return Readout()
        (before, output), outputs = self._probed, self.graph.outputs
        answers, _, probabilities = _decide(output, independent)
        widths = (outputs,) if independent or outputs > 2 else (1, 2)
        softmaxes = frozenset(n.name for part in self._layers for n in part if n.activation == "softmax")
        for node in self.graph.nodes if deep else ():
            values = before.get(node.name)
            if values is None or values.shape[1] not in widths or not np.isfinite(values).all():
                continue
            own, clear, own_probabilities = _decide(values, independent)
            if clear.mean() > 0.1 and (own == answers)[clear].all():
                return Readout(node.name, own_probabilities, softmaxes if own_probabilities else frozenset())
        return Readout(probabilities=probabilities and self.graph.head is None)
