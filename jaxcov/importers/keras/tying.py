"""Reads which of a Keras model's weights are frozen, and the constraints on the others."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxcov.graph.constraints import NON_NEGATIVE, NORM, UNKNOWN, WeightConstraint
from jaxcov.graph.graph import Graph
from jaxcov.graph.tying import Key, WeightTying, find_constants, list_weights
from jaxcov.importers.keras.architecture import MODELS, Layer, Version, is_custom
from jaxcov.importers.keras.supplied import SuppliedLayer


class Slot(NamedTuple):
    """One weight of the graph, and where Keras has it."""

    key: Key
    layer: Layer
    part: str = ""  # such as "backward" or "depthwise", in a layer that makes several nodes
    demoted: bool = False  # an `.h5` file lists it among the weights that are not trainable


def _is_off(layer: Layer) -> bool:
    return not layer.config.get("trainable", True)


def _find_frozen_layers(layer: Layer, version: Version) -> Iterator[Layer]:
    """Yields the layers that Keras would not train.

    Keras 3 trains a layer that was unfrozen inside a frozen model, and Keras 2 does not.
    """
    inside = [each for _, each in layer.walk()]
    was_handed_down = layer.kind in MODELS and version >= (3,) and any(map(_is_off, inside))
    if _is_off(layer) and not was_handed_down:
        yield from (layer, *inside)
        return
    for each in layer.layers:
        yield from _find_frozen_layers(each, version)


def _list_configs(slot: Slot) -> list[dict[str, Any]]:
    """Lists the configurations of the layer and of the direction and cell in it that hold the weight."""
    configs = [slot.layer.config]
    backward = slot.part == "backward" and configs[0].get("backward_layer")
    for key in ("backward_layer" if backward else "layer", "cell"):
        if entry := configs[-1].get(key):
            configs.append(entry["config"])
    return configs


def _name_setting(slot: Slot) -> str:
    """Names the setting that holds the weight's constraint."""
    name = slot.key[1].rpartition("/")[2]
    if name == "kernel" and slot.layer.kind.startswith(("Depthwise", "Separable")):
        is_depthwise = slot.part == "depthwise" or slot.layer.kind.startswith("Depthwise")
        name = "depthwise" if is_depthwise else "pointwise"
    return f"{name.removesuffix('_kernel')}_constraint"


def _parse_constraint(entry: Mapping[str, Any] | str) -> WeightConstraint:
    if isinstance(entry, str):
        entry = {"class_name": entry}
    name, config = entry["class_name"], entry.get("config") or {}
    if is_custom(dict(entry)) or not isinstance(config, dict):
        return WeightConstraint(config if isinstance(config, str) else name, UNKNOWN)
    axes = None if (axis := config.get("axis", 0)) is None else tuple(np.ravel(axis).tolist())
    match name.lower().replace("_", ""):
        case "nonneg":
            return WeightConstraint(name, NON_NEGATIVE)
        case "unitnorm":
            return WeightConstraint(name, NORM, 1.0, 1.0, axes=axes)
        case "maxnorm":
            return WeightConstraint(name, NORM, 0.0, float(config.get("max_value", 2)), axes=axes)
        case "minmaxnorm":
            low, high = config.get("min_value", 0), config.get("max_value", 1)
            return WeightConstraint(name, NORM, float(low), float(high), float(config.get("rate", 1)), axes)
    return WeightConstraint(name, UNKNOWN)


def _read_constraint(slot: Slot, graph: Graph) -> WeightConstraint | None:
    configs, setting = _list_configs(slot), _name_setting(slot)
    if not (entry := configs[-1].get(setting)):
        return None
    constraint, (node, name) = _parse_constraint(entry), slot.key
    if (slot.layer.config.get("layer") or {}).get("class_name", slot.layer.kind).startswith("CuDNN"):
        return constraint._replace(kind=UNKNOWN)  # these store transposed gates and two biases
    if setting == "depthwise_constraint":
        window = graph.weights[node][name].shape[:-2]
        return constraint._replace(shape=(*window, -1, slot.layer.config["depth_multiplier"]))
    return constraint


def read_tying(model: Layer, version: Version, slots: Iterable[Slot], graph: Graph) -> WeightTying:
    """Returns what Keras would freeze and constrain. A wholly frozen model counts as trainable."""
    layers, frozen, constraints = set(_find_frozen_layers(model, version)), set(), []
    # A file does not tell which weights of the user's own layer are trainable.
    supplied = {node.name for node in graph.nodes if isinstance(node.op, SuppliedLayer)}
    for slot in (slot for slot in slots if slot.key[0] in graph.weights):
        trainable = all(config.get("trainable", True) for config in _list_configs(slot))
        if slot.layer in layers or slot.demoted or not trainable or slot.key[0] in supplied:
            frozen.add(slot.key)
        if constraint := _read_constraint(slot, graph):
            constraints.append((slot.key, constraint))
    if frozen | find_constants(graph) >= set(list_weights(graph)):
        frozen.clear()
    return WeightTying(frozen=frozenset(frozen), constraints=tuple(constraints))
