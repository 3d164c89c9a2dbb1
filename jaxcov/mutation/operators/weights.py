"""DeepMutation's operators on the weights and neurons of a trained model (Ma et al., ISSRE 2018).

A neuron is a unit of a dense layer or a channel of a convolution, whose kernel is W[..., in, out].
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from jaxcov.core.terminal import format_count
from jaxcov.graph.graph import Graph
from jaxcov.mutation.operators.change import (
    Change,
    Maker,
    MutationTarget,
    NoSiteError,
    Random,
    draw_indices,
    unwrap_op,
)
from jaxcov.mutation.operators.wiring import has_own_neurons, outgoing

Neuron = tuple[str, int]
Values = Float[np.ndarray, " count"]

_NAMED = 8  # layers or neurons in a description
_NO_LAYER = "no dense or convolutional layer"
_NO_READER = "no neuron that is read by dense, recurrent or ordinary convolutional layers alone"


class Edit:
    """Collects a mutant's weights, copying each from the original when it is first asked for."""

    def __init__(self, target: MutationTarget) -> None:
        self._target = target
        self._weights: dict[str, dict[str, np.ndarray]] = {}

    def __call__(self, layer: str, name: str = "kernel") -> np.ndarray:
        own = self._weights.setdefault(layer, {})
        if name not in own:
            own[name] = self._target.weight(layer, name).copy()
        return own[name]

    def replace_some(self, parts: Sequence[np.ndarray], rng: Random, new: Callable[[Values], Values]) -> int:
        """Applies `new` to a drawn share of all the values of `parts`, and returns how many they were."""
        ends = np.cumsum([part.size for part in parts])
        places = draw_indices(rng, int(ends[-1]), self._target.count(int(ends[-1])))
        for part, end, own in zip(parts, ends, np.split(places, places.searchsorted(ends[:-1])), strict=True):
            at = own - (end - part.size)
            part.flat[at] = new(part.flat[at])
        return len(places)

    def finish(self, what: str) -> Change:
        """Returns the change, with only those arrays that differ from the original's."""
        changed = {
            layer: {name: w for name, w in own.items() if (w != self._target.weight(layer, name)).any()}
            for layer, own in sorted(self._weights.items())
        }
        return Change(what, {layer: own for layer, own in changed.items() if own})  # type: ignore[misc]


def _abbreviate(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def _describe(verb: str, neurons: Iterable[Neuron]) -> str:
    return f"{verb} {_abbreviate(f'{layer}[{index}]' for layer, index in neurons)}"


def is_kernel(weight: str) -> bool:
    return "kernel" in weight or "embedding" in weight


def kernels(graph: Graph) -> dict[str, list[str]]:
    """Returns the names of each layer's weights that join neurons, which leaves out biases and scales."""
    found = {layer: [name for name in weights if is_kernel(name)] for layer, weights in graph.weights.items()}
    return {layer: names for layer, names in found.items() if names}


def gaussian_fuzzing(target: MutationTarget) -> Maker:
    """GF: each drawn weight w becomes w + N(0, σ²)."""
    sites = {layer: names for layer, names in kernels(target.graph).items() if target.open_to_change(layer)}
    turn = target.in_turn(list(sites), "no layer with a kernel")

    def make(key: int, rng: Random) -> Change:
        edit, layers = Edit(target), list(sites) if target.options.scope == "network" else [turn(key)]
        parts = [edit(layer, name) for layer in layers for name in sites[layer]]
        count = edit.replace_some(parts, rng, lambda w: w + rng.normal(0, target.options.sigma, len(w)))
        return edit.finish(f"noise on {format_count(count, 'weight')} of {_abbreviate(layers)}")

    return make


def _widths(target: MutationTarget) -> dict[str, int]:
    return {
        node.name: node.shape[-1]
        for node in target.graph.nodes
        if has_own_neurons(unwrap_op(node.op)) and not node.tied and target.open_to_change(node.name)
    }


def _make_neuron_sampler(
    target: MutationTarget, legal: Mapping[str, int], missing: str, least: int = 1
) -> Callable[[int, Random], list[Neuron]]:
    """Returns a function that draws a share of the network's or one layer's neurons, in `legal` layers."""
    turn, total = target.in_turn(list(legal), missing), sum(_widths(target).values())
    every = [(layer, index) for layer, width in legal.items() for index in range(width)]

    def draw(key: int, rng: Random) -> list[Neuron]:
        if target.options.scope != "layer":
            return [
                every[i] for i in draw_indices(rng, len(every), min(target.count(total, least), len(every)))
            ]
        width = legal[layer := turn(key)]
        return [(layer, int(index)) for index in draw_indices(rng, width, target.count(width, least))]

    return draw


def weight_shuffling(target: MutationTarget) -> Maker:
    """WS: permutes W[..., j], the incoming weights of each drawn neuron j."""
    shapes = {layer: target.graph.weights[layer]["kernel"].shape for layer in _widths(target)}
    legal = {layer: shape[-1] for layer, shape in shapes.items() if math.prod(shape[:-1]) > 1}
    draw = _make_neuron_sampler(target, legal, "no neuron with several incoming weights")

    def make(key: int, rng: Random) -> Change:
        edit, neurons = Edit(target), draw(key, rng)
        for layer, index in neurons:
            incoming = edit(layer)[..., index]
            incoming[...] = rng.permutation(incoming.ravel()).reshape(incoming.shape)
        return edit.finish(_describe("shuffles", neurons))

    return make


def activation_inverse(target: MutationTarget) -> Maker:
    """NAI: negates W[..., j] and b[j], and so the sum that neuron j's activation is given."""
    draw = _make_neuron_sampler(target, _widths(target), _NO_LAYER)

    def make(key: int, rng: Random) -> Change:
        edit, neurons = Edit(target), draw(key, rng)
        for layer, index in neurons:
            for name in target.graph.weights[layer]:
                edit(layer, name)[..., index] *= -1
        return edit.finish(_describe("inverts", neurons))

    return make


def effect_blocking(target: MutationTarget) -> Maker:
    """NEB: zeroes W[..., j, :] of the next layer, the outgoing weights of each drawn neuron j."""
    wires = {layer: outgoing(target.graph, layer) for layer in _widths(target)}
    draw = _make_neuron_sampler(
        target, {layer: n for layer, n in _widths(target).items() if wires[layer]}, _NO_READER
    )

    def make(key: int, rng: Random) -> Change:
        edit, neurons = Edit(target), draw(key, rng)
        for layer, index in neurons:
            for reader, sources in wires[layer].items():
                edit(reader)[..., sources == index, :] = 0
        return edit.finish(_describe("blocks", neurons))

    return make


def neuron_switch(target: MutationTarget) -> Maker:
    """NS: pairs of neurons of one layer trade their outgoing weights."""
    wires = {layer: outgoing(target.graph, layer) for layer in _widths(target)}
    legal = {layer: width for layer, width in _widths(target).items() if wires[layer] and width > 1}
    if not legal and any(wires.values()):
        raise NoSiteError("no inner layer of several neurons")
    draw = _make_neuron_sampler(target, legal, _NO_READER, least=2)

    def make(key: int, rng: Random) -> Change:
        edit, neurons, used = Edit(target), draw(key, rng), list[Neuron]()
        # Each brings a partner from its own layer, until as many have traded as were drawn.
        for layer, one in (neurons[i] for i in rng.permutation(len(neurons))):
            free = sorted(set(range(legal[layer])) - {one} - {i for name, i in used if name == layer})
            if len(used) + 2 > len(neurons) or (layer, one) in used or not free:
                continue
            used += [(layer, one), (layer, other := free[rng.randint(len(free))])]
            for reader, sources in wires[layer].items():
                kernel, ours, theirs = edit(reader), sources == one, sources == other
                kernel[..., ours, :], kernel[..., theirs, :] = kernel[..., theirs, :], kernel[..., ours, :]
        return edit.finish(_describe("switches in pairs", used))

    return make
