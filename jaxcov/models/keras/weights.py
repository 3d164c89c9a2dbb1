"""Which of a file's arrays belong to which layer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxcov.errors import InputError
from jaxcov.models.graph import Graph, MisfitError
from jaxcov.models.keras.architecture import MODELS, Layer
from jaxcov.models.keras.call import Draft
from jaxcov.models.keras.container import Arrays, KerasFile
from jaxcov.models.module import Params

Needs = Mapping[Layer, list[str]]  # the names of the arrays of each layer that has any
Found = dict[Layer, list[np.ndarray]]

_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")


def _holders(layer: Layer, needs: Needs) -> list[Layer]:
    """The layers with weights, among it and those inside it."""
    return [each for each in (layer, *(inner for _, inner in layer.walk())) if each in needs]


def _paired(needed: list[str], stored: Mapping[str, Arrays], *, in_order: bool = True) -> list[Arrays]:
    """By name or else, as Keras does, by order."""
    if len(stored) != len(needed):
        raise InputError(
            f"it has weights for {len(stored)} layers ({', '.join(stored)}), "
            f"but the architecture has {len(needed)} ({', '.join(needed)})"
        )
    if (missing := [name for name in needed if name not in stored]) and not in_order:
        raise InputError(f"it has no weights for layer {missing[0]!r}")
    return list(stored.values()) if missing else [stored[name] for name in needed]


def _by_scope(holders: list[Layer], arrays: Arrays) -> Found:
    """An array's name usually has that of its layer in it."""
    found: Found = defaultdict(list)
    for key, array in arrays.items():
        if owners := [layer for layer in holders if f"/{layer.name}/" in f"/{key}"]:
            found[max(owners, key=lambda layer: len(layer.name))].append(array)
    return found


def _nested(outer: Layer, arrays: Arrays, needs: Needs) -> Found:
    """An `.h5` file has one list for a whole nested model, in which trainable arrays mostly come first."""
    if len(holders := _holders(outer, needs)) == 1:
        return {holders[0]: list(arrays.values())}
    slots = [(layer, name) for layer in holders for name in needs[layer]]
    if len(slots) != len(arrays):
        raise InputError(f"layer {outer.name!r} needs {len(slots)} arrays, got {len(arrays)}")
    found = _by_scope(holders, arrays)
    if all(len(found[layer]) == len(needs[layer]) for layer in holders):
        return found
    stems = [re.sub(r"(_\d+)*(:0)?$", "", key) for key in arrays]
    trainable_first = sorted(
        slots, key=lambda s: s[1] in _STATISTICS or not s[0].config.get("trainable", True)
    )
    for order in (trainable_first, slots):
        if all(stem.endswith(name) for stem, (_, name) in zip(stems, order, strict=True)):
            found = defaultdict(list)
            for (layer, _), array in zip(order, arrays.values(), strict=True):
                found[layer].append(array)
            return found
    raise InputError(f"the arrays of {outer.name!r} match its layers neither by name nor by order")


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def _class_of(name: str) -> str:
    name = re.sub(r"_\d+$", "", name).replace("_", "").lower()
    return "functional" if name == "model" else name


def _by_class(model: Layer, stored: Mapping[str, Arrays], needs: Needs, found: Found) -> None:
    """The newer layout numbers the layers of each class, and holds a layer that models share only once."""
    queues = defaultdict(list)
    for key in stored:
        queues[_class_of(key)].append(key)
    layers = [layer for layer in model.layers if _holders(layer, needs)]
    for index, layer in enumerate(layers):
        queue = queues[_class_of(layer.kind)]
        if len(queue) < sum(other.kind == layer.kind for other in layers[index:]):
            earlier = {(other.kind, other.name): arrays for other, arrays in found.items()}
            shared = {each: earlier.get((each.kind, each.name), []) for each in _holders(layer, needs)}
            if all(shared.values()):
                found |= shared
                continue
        if not queue:
            raise InputError(f"it has no weights for layer {layer.name!r}")
        arrays = stored[queue.pop(0)]
        while layer.kind == "TimeDistributed":
            layer, arrays = layer.layers[0], _under("layer/", arrays)
        if layer.kind in MODELS:
            keys = dict.fromkeys(key.partition("/")[0] for key in _under("layers/", arrays))
            _by_class(layer, {key: _under(f"layers/{key}/", arrays) for key in keys}, needs, found)
        else:
            found[layer] = list(arrays.values())
    if spare := [key for queue in queues.values() for key in queue]:
        raise InputError(f"it has weights for a layer that the architecture lacks, {spare[0]}")


def _named(layer: str, names: Iterable[str], arrays: list[np.ndarray]) -> list[tuple[str, np.ndarray]]:
    if len(names := list(names)) != len(arrays):
        raise InputError(f"layer {layer!r} needs {', '.join(names)}, got {len(arrays)} arrays")
    return list(zip(names, arrays, strict=True))


def _checked(graph: Graph, params: Mapping[str, Any]) -> Params:
    """Each use of a shared layer must fit its weights, too."""
    for node in graph.nodes:
        for name, weight in node.op.weights(*map(graph.shapes.__getitem__, node.inputs)).items():
            if (shape := params[node.owner][name].shape) != weight.shape:
                raise MisfitError(f"layer {node.name!r} needs a {name} of shape {weight.shape}, got {shape}")
    return {name: params[name] for name in graph.weights}


def network_params(file: KerasFile, model: Layer, graph: Graph, draft: Draft) -> Params:
    """For a graph made from a Keras architecture."""
    needs = {
        layer: [name for part in parts.values() for name in part.names]
        for layer, parts in draft.parts.items()
    }
    found: Found = {}
    if file.names is None:
        layers = [layer for layer in model.layers if _holders(layer, needs)]
        for layer, arrays in zip(layers, _paired([layer.name for layer in layers], file.layers), strict=True):
            found |= _nested(layer, arrays, needs)
    else:
        _by_class(model, file.layers, needs, found)
    params = dict(draft.given)
    for layer, parts in draft.parts.items():
        pairs = iter(_named(layer.name, needs[layer], found[layer]))
        for part in parts.values():
            params[part.node] = part.convert(dict(next(pairs) for _ in part.names))
    return _checked(graph, params)


def zoo_params(file: KerasFile, graph: Graph) -> Params:
    """For a graph with one node for each layer. Only in a plain chain is their order that of the file."""
    stored = {(file.names or {}).get(key, key): arrays for key, arrays in file.layers.items()}
    is_chain = all(len(node.inputs) == 1 for node in graph.nodes)
    pairs = zip(graph.weights.items(), _paired(list(graph.weights), stored, in_order=is_chain), strict=True)
    return _checked(
        graph, {name: dict(_named(name, w, list(arrays.values()))) for (name, w), arrays in pairs}
    )
