"""Matches the arrays of a Keras file to the layers that own them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import Graph, MisfitError
from jaxcov.graph.module import Params
from jaxcov.importers.keras.architecture import MODELS, Layer
from jaxcov.importers.keras.call import GraphDraft
from jaxcov.importers.keras.container import Arrays, KerasFile
from jaxcov.importers.keras.tying import Slot

Needs = Mapping[Layer, list[str]]  # the names of the arrays of each layer that has any
Found = dict[Layer, Arrays]

_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")


def _find_weighted_layers(layer: Layer, needs: Needs) -> list[Layer]:
    """Returns the layers that have weights, among a layer and those inside it."""
    return [each for each in (layer, *(inner for _, inner in layer.walk())) if each in needs]


def _pair_layers(needed: list[str], stored: Mapping[str, Arrays], *, in_order: bool = True) -> list[str]:
    """Returns the stored layer for each needed one, by name or else, as Keras does, by order."""
    if len(stored) != len(needed):
        raise InputError(
            f"it has weights for {len(stored)} layers ({', '.join(stored)}), "
            f"but the architecture has {len(needed)} ({', '.join(needed)})"
        )
    if (missing := [name for name in needed if name not in stored]) and not in_order:
        raise InputError(f"it has no weights for layer {missing[0]!r}")
    return list(stored) if missing else needed


def _stem(key: str) -> str:
    """Returns an array's name without the numbers that make it unique."""
    return re.sub(r"(_\d+)*(:0)?$", "", key)


def _assign_by_scope(holders: list[Layer], arrays: Arrays) -> Found:
    """Assigns each array to the layer whose name is part of the array's, as it usually is."""
    found: Found = defaultdict(dict)
    for key, array in arrays.items():
        if owners := [layer for layer in holders if f"/{layer.name}/" in f"/{key}"]:
            found[max(owners, key=lambda layer: len(layer.name))][key] = array
    return found


def _assign_nested(outer: Layer, arrays: Arrays, needs: Needs) -> Found:
    """Assigns the arrays of a nested model to its layers.

    An `.h5` file has one list for the whole model, in which trainable arrays mostly come first.
    """
    if len(holders := _find_weighted_layers(outer, needs)) == 1:
        return {holders[0]: arrays}
    slots = [(layer, name) for layer in holders for name in needs[layer]]
    if len(slots) != len(arrays):
        raise InputError(f"layer {outer.name!r} needs {len(slots)} arrays, got {len(arrays)}")
    found = _assign_by_scope(holders, arrays)
    if all(len(found[layer]) == len(needs[layer]) for layer in holders):
        return found
    stems = list(map(_stem, arrays))
    trainable_first = sorted(
        slots, key=lambda s: s[1] in _STATISTICS or not s[0].config.get("trainable", True)
    )
    for order in (trainable_first, slots):
        if all(stem.endswith(name) for stem, (_, name) in zip(stems, order, strict=True)):
            found = defaultdict(dict)
            for (layer, _), (key, array) in zip(order, arrays.items(), strict=True):
                found[layer][key] = array
            return found
    raise InputError(f"the arrays of {outer.name!r} match its layers neither by name nor by order")


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def _class_of(name: str) -> str:
    name = re.sub(r"_\d+$", "", name.rpartition(">")[2]).replace("_", "").lower()
    return "functional" if name == "model" else name


def _split_by_layer(arrays: Arrays) -> dict[str, Arrays]:
    """Returns the arrays of each layer of a nested model, in the newer file layout."""
    keys = dict.fromkeys(key.partition("/")[0] for key in _under("layers/", arrays))
    return {key: _under(f"layers/{key}/", arrays) for key in keys}


def _split_key(key: str) -> tuple[str, int]:
    """Returns the class of a layer in the newer file layout, and how many of that class come before it."""
    return _class_of(key), int(found[1]) if (found := re.search(r"_(\d+)$", key)) else 0


def _locate_by_class(model: Layer, stored: Mapping[str, Arrays]) -> Iterator[tuple[Layer, Arrays]]:
    counts, numbered = Counter[str](), {_split_key(key): arrays for key, arrays in stored.items()}
    for layer in model.layers:
        arrays = numbered.get((kind := _class_of(layer.kind), counts[kind]), {})
        counts[kind] += 1
        while layer.kind == "TimeDistributed":
            layer, arrays = layer.layers[0], _under("layer/", arrays)
        yield layer, arrays
        yield from _locate_by_class(layer, _split_by_layer(arrays))


def locate_arrays(file: KerasFile, model: Layer) -> Found:
    """Returns each layer's arrays as far as their place in the file tells, whatever the layer needs."""
    if file.names is not None:
        return dict(_locate_by_class(model, file.layers))
    found: Found = {}
    for layer in model.layers:
        arrays = file.layers.get(layer.name, {})
        while layer.kind == "TimeDistributed":
            layer = layer.layers[0]
        inside = [each for _, each in layer.walk() if not each.layers]
        found |= _assign_by_scope(inside, arrays) if inside else {layer: arrays}
    return found


def _assign_by_class(model: Layer, stored: Mapping[str, Arrays], needs: Needs, found: Found) -> None:
    """Assigns arrays to layers in the newer file layout, and adds them to `found`.

    That layout numbers the layers of each class, and holds a layer that models share only once.
    """
    queues = defaultdict(list)
    for key in stored:
        queues[_class_of(key)].append(key)
    layers = [layer for layer in model.layers if _find_weighted_layers(layer, needs)]
    for index, layer in enumerate(layers):
        queue = queues[_class_of(layer.kind)]
        if len(queue) < sum(other.kind == layer.kind for other in layers[index:]):
            earlier = {(other.kind, other.name): arrays for other, arrays in found.items()}
            shared = {
                each: earlier.get((each.kind, each.name), {}) for each in _find_weighted_layers(layer, needs)
            }
            if all(shared.values()):
                found |= shared
                continue
        if not queue:
            raise InputError(f"it has no weights for layer {layer.name!r}")
        arrays = stored[queue.pop(0)]
        while layer.kind == "TimeDistributed":
            layer, arrays = layer.layers[0], _under("layer/", arrays)
        if layer.kind in MODELS:
            _assign_by_class(layer, _split_by_layer(arrays), needs, found)
        else:
            found[layer] = arrays
    if spare := [key for queue in queues.values() for key in queue]:
        raise InputError(f"it has weights for a layer that the architecture lacks, {spare[0]}")


def _find_positions(slots: list[Slot], keys: list[str]) -> list[int]:
    """Returns where each of a layer's weights is among its stored arrays, by name or else by order."""
    free, positions = dict(enumerate(map(_stem, keys))), dict[Slot, int]()
    # The longest names go first, since "recurrent_kernel" also ends in "kernel".
    for slot in sorted(slots, key=lambda slot: (len(slot.part), len(slot.key[1])), reverse=True):
        matches = [index for index, stem in free.items() if stem.endswith(slot.key[1]) and slot.part in stem]
        if len(matches) != 1:
            return list(range(len(keys)))
        del free[positions.setdefault(slot, matches[0])]
    return [positions[slot] for slot in slots]


def _fill_slots(layer: str, slots: list[Slot], arrays: Arrays) -> dict[Slot, np.ndarray]:
    """Pairs a layer's weights with its stored arrays.

    An `.h5` file lists the trainable arrays first, so those from the first that is out of order are frozen.
    """
    if len(slots) != len(arrays):
        names = ", ".join(slot.key[1] for slot in slots)
        raise InputError(f"layer {layer!r} needs {names}, got {len(arrays)} arrays")
    positions, values = _find_positions(slots, list(arrays)), list(arrays.values())
    descents = np.flatnonzero(np.diff(np.argsort(positions)) < 0)
    trainable = descents[0] + 1 if len(descents) else len(slots)
    pairs = zip(slots, positions, strict=True)
    return {slot._replace(demoted=bool(at >= trainable)): values[at] for slot, at in pairs}


def _group_by_node(filled: Mapping[Slot, np.ndarray]) -> dict[str, Arrays]:
    params: dict[str, Arrays] = {}
    for slot, array in filled.items():
        params.setdefault(slot.key[0], {})[slot.key[1]] = array
    return params


def _check_shapes(graph: Graph, params: Mapping[str, Any]) -> Params:
    """Checks the weights' shapes at every use of each layer, and returns them in the graph's order."""
    for node in graph.nodes:
        for name, weight in node.op.weights(*map(graph.shapes.__getitem__, node.inputs)).items():
            if (shape := params[node.owner][name].shape) != weight.shape:
                raise MisfitError(f"layer {node.name!r} needs a {name} of shape {weight.shape}, got {shape}")
    return {name: params[name] for name in graph.weights}


def drop_other_layers(file: KerasFile, whole: Layer, part: Layer) -> KerasFile:
    """Returns the file without the weights of those layers of `whole` that `part` lacks."""
    dropped = {layer.name for layer in whole.layers} - {layer.name for layer in part.layers}
    if file.names is None:
        return file._replace(layers={name: w for name, w in file.layers.items() if name not in dropped})
    counts, names = Counter[str](), {}
    for layer in whole.layers:
        kind = _class_of(layer.kind)
        names[kind, counts[kind]] = layer.name
        counts[kind] += 1
    kept = (key for key in file.layers if names.get(_split_key(key)) not in dropped)
    return file._replace(layers={key: file.layers[key] for key in kept})


def network_params(
    file: KerasFile, model: Layer, graph: Graph, draft: GraphDraft
) -> tuple[Params, list[Slot]]:
    """Returns the weights of a graph that was made from a Keras architecture, and where Keras has each."""
    slots = {
        layer: [Slot((part.node, name), layer, label) for label, part in parts.items() for name in part.names]
        for layer, parts in draft.parts.items()
    }
    needs = {layer: [slot.key[1] for slot in own] for layer, own in slots.items()}
    found: Found = {}
    if file.names is None:
        layers = [layer for layer in model.layers if _find_weighted_layers(layer, needs)]
        for layer, name in zip(
            layers, _pair_layers([layer.name for layer in layers], file.layers), strict=True
        ):
            found |= _assign_nested(layer, file.layers[name], needs)
    else:
        _assign_by_class(model, file.layers, needs, found)
    filled: dict[Slot, np.ndarray] = {}
    for layer, own in slots.items():
        filled |= _fill_slots(layer.name, own, found[layer])
    stored = _group_by_node(filled)
    parts = (part for own in draft.parts.values() for part in own.values())
    params = draft.given | {part.node: part.convert(stored[part.node]) for part in parts}
    return _check_shapes(graph, params), list(filled)


def match_zoo(file: KerasFile, graph: Graph, model: Layer | None = None) -> dict[Slot, np.ndarray]:
    """Pairs the weights of a graph that has one node for each layer with the file's arrays.

    `model` is the file's own architecture. Only in a plain chain is the order of the nodes that of the file.
    """
    stored = {(file.names or {}).get(key, key): arrays for key, arrays in file.layers.items()}
    layers = {layer.name: layer for layer in model.layers} if model else {}
    is_chain = all(len(node.inputs) == 1 for node in graph.nodes)
    filled: dict[Slot, np.ndarray] = {}
    for node, name in zip(
        graph.weights, _pair_layers(list(graph.weights), stored, in_order=is_chain), strict=True
    ):
        layer = layers.get(name) or Layer(name, "", {})
        filled |= _fill_slots(node, [Slot((node, each), layer) for each in graph.weights[node]], stored[name])
    return filled


def zoo_params(file: KerasFile, graph: Graph) -> Params:
    """Returns the weights of a graph that has one node for each layer."""
    return _check_shapes(graph, _group_by_node(match_zoo(file, graph)))
