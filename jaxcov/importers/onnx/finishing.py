"""Turns drafts into a graph: drops unread nodes, fuses biases and activations into layers, and names them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import is_mask
from jaxcov.graph.graph import Graph, GraphBuilder
from jaxcov.graph.module import Params
from jaxcov.graph.ops import (
    Activate,
    Conv,
    ConvTranspose,
    Dense,
    Embedding,
    Mask,
    Recurrent,
    Reshape,
    Transpose,
)
from jaxcov.graph.ops.tensor import Constant, Move, OneHot, PerChannel
from jaxcov.importers.onnx.hiding import add_visible_twins
from jaxcov.importers.onnx.limits import folding_allowance
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.views import Draft


def _find_live(drafts: Sequence[Draft], roots: Sequence[Draft]) -> list[Draft]:
    live = set(roots)
    for draft in reversed(drafts):
        if draft in live:
            live.update(draft.inputs, filter(None, [draft.mask]))
    return [draft for draft in drafts if draft in live]


def _absorb(host: Draft, guest: Draft, bare: bool) -> bool:
    """Merges `guest` into the layer that only it reads, if it is that layer's bias or activation."""
    op = host.op
    if not isinstance(op, Conv | ConvTranspose | Dense) or host.activation != "linear":
        return False
    if host.layer and not bare:
        return False
    if (
        isinstance(guest.op, PerChannel)
        and guest.op.function == "add"
        and not op.bias
        and (bare or guest.op.learnt)
    ):
        host.op, host.params["bias"] = replace(op, bias=True), guest.params["value"]
    elif isinstance(guest.op, Activate) and bare:
        host.activation = guest.activation
    else:
        return False
    host.layer = host.layer or guest.layer
    return True


def _fuse(drafts: list[Draft], output: Draft, bare: bool) -> tuple[list[Draft], Draft]:
    readers = Counter(source for draft in drafts for source in draft.inputs) + Counter([output])
    hosts: dict[Draft, Draft] = {}
    for draft in drafts:
        alone, draft.inputs = readers[draft.inputs[0]] == 1, [hosts.get(each, each) for each in draft.inputs]
        if alone and _absorb(draft.inputs[0], draft, bare):
            hosts[draft] = draft.inputs[0]
    return [draft for draft in drafts if draft not in hosts], hosts.get(output, output)


def _drop_idle_layers(drafts: Sequence[Draft], inputs: Iterable[Draft]) -> None:
    """Takes the layer's name from arithmetic on constants and on padding masks, which has no neurons."""
    fed = set(inputs)
    for draft in drafts:
        if fed.isdisjoint(draft.inputs) or isinstance(draft.op, Constant | Mask):
            draft.layer = None
        else:
            fed.add(draft)


def _find_step_axis(draft: Draft, axes: dict[Draft, int]) -> int | None:
    """Returns the axis along which the tokens lie, if it can be followed from an input."""
    for source in filter(axes.__contains__, draft.inputs):
        axis, old, new = axes[source], source.shape, draft.shape
        if isinstance(draft.op, Transpose):
            return draft.op.axes.index(axis)
        if isinstance(draft.op, Reshape):
            before = math.prod(old[:axis])
            return next(
                (i for i, n in enumerate(new) if (math.prod(new[:i]), n) == (before, old[axis])), None
            )
        kept = isinstance(draft.op, Embedding | OneHot) or (len(new) == len(old) and axis < len(old) - 1)
        if kept and new[axis] == old[axis]:
            return axis
    return None


def _apply_mask(net: Network, drafts: list[Draft], mask: Draft, first: Draft) -> list[Draft]:
    """Gives `mask` to the output and to each layer with a row for each step of `first`, to exclude padding.

    The mask then has to come before them.
    """
    axes, masks, start = {first: 0}, {mask.shape: mask}, len(net.drafts)
    early, net.label = dict.fromkeys([*_find_live(drafts, [mask]), mask]), mask.label
    for draft in drafts:
        if (axis := axes.get(draft, _find_step_axis(draft, axes))) is None:
            continue
        axes[draft], shape = axis, draft.shape[: axis + 1]
        if (draft.layer or draft is drafts[-1]) and axis < len(draft.shape) - 1 and draft not in early:
            if shape not in masks:
                masks[shape] = net.add(Move("broadcast_to", (shape,)), mask)
            draft.mask = masks[shape]
    return [*early, *net.drafts[start:], *(draft for draft in drafts if draft not in early)]


def _mask_by_lengths(net: Network, drafts: list[Draft]) -> list[Draft]:
    """Masks what follows each recurrent layer by its lengths, and the input by the first layer's."""
    runs = [draft for draft in drafts if isinstance(draft.op, Recurrent) and draft.op.masked]
    for source in _find_live([*net.sources, *drafts], runs[0].inputs[:1]) if runs else ():
        if source in net.sources and runs[0].inputs[1].shape == source.shape[:1]:
            drafts = _apply_mask(net, drafts, runs[0].inputs[1], source)
    for run in (run for run in runs if len(run.shape) > 1):
        drafts = _apply_mask(net, drafts, run.inputs[1], run)
    return drafts


def _put_output_last(net: Network, drafts: list[Draft], output: Draft) -> list[Draft]:
    if drafts[-1] is output:
        return drafts
    last = net.add(Reshape(output.shape), output)
    last.mask = output.mask
    return [*drafts, last]


def _assign_names(drafts: Sequence[Draft], sources: dict[Draft, str]) -> dict[Draft, str]:
    names = dict(sources)
    taken, counts = set(sources.values()), Counter[str]()
    for draft in sorted(drafts, key=lambda draft: not draft.layer):
        name = stem = draft.layer or draft.name or f"{draft.label}/{type(draft.op).__name__.lower()}"
        while name in taken:
            counts[stem] += 1
            name = f"{stem}#{counts[stem] + 1}"
        taken.add(names.setdefault(draft, name))
    return names


def _same_weights(a: Draft, b: Draft) -> bool:
    alike = type(a.op) is type(b.op) and a.params.keys() == b.params.keys()
    # By their bytes, since writing weights back tells NaNs apart.
    return alike and all(
        x.shape == (y := b.params[name]).shape and x.tobytes() == y.tobytes() for name, x in a.params.items()
    )


def finish(
    net: Network, output: Draft, *, bare: bool, mask: tuple[Draft, Draft] | None, stored: int
) -> tuple[Graph, Params]:
    """Builds the graph and its weights from a network's drafts.

    In a `bare` graph the layers are ONNX nodes. Otherwise the user named them, and all stay. `mask` pairs
    the node that flags what is not padding with the input of tokens. `stored` is how many numbers the file
    holds.
    """
    roots = [output, *(draft for draft in net.drafts if draft.layer and not bare)]
    drafts, output = _fuse(_find_live(net.drafts, roots), output, bare)
    flags = [source for source, spec in net.sources.items() if len(net.sources) > 1 and is_mask(spec)]
    _drop_idle_layers(drafts, net.sources.keys() - flags or net.sources)
    if output in net.sources or any(output in draft.inputs for draft in drafts):
        output = net.add(Reshape(output.shape), output)
    drafts = [*(draft for draft in drafts if draft is not output), output]
    drafts = _apply_mask(net, drafts, *mask) if mask else _mask_by_lengths(net, drafts)
    drafts = _put_output_last(net, add_visible_twins(drafts, flags), drafts[-1])
    builder = GraphBuilder(net.input.shape, list(net.sources.values()))
    names = _assign_names(drafts, {source: builder.source(spec.name) for source, spec in net.sources.items()})
    params: dict[str, Any] = {}
    owners: dict[frozenset[str], list[Draft]] = {}
    for draft in drafts:
        peers = owners.setdefault(draft.origin, []) if draft.params and draft.origin else []
        owner = next((peer for peer in peers if _same_weights(peer, draft)), None)
        marks: dict[str, Any] = {"mask": draft.mask and names[draft.mask], "tied": owner and names[owner]}
        inputs = map(names.__getitem__, draft.inputs)
        builder.add(
            names[draft], draft.op, *inputs, activation=draft.activation, inner=not draft.layer, **marks
        )
        if draft.params and not owner:
            peers.append(draft)
            params[names[draft]] = draft.params
    graph = builder.graph(channels_first=net.sources[net.input].channels_first)
    if graph.size > folding_allowance(stored):
        raise InputError(f"its layers copy its constants into {graph.size:,} weights, which is too many")
    for layer, weights in params.items():
        params[layer] = {name: np.array(w, np.float32, order="C") for name, w in weights.items()}
    return graph, params
