"""Converts the layers and activations that jaxcov does not know, by functions that the user supplies."""

import dataclasses
import inspect
import re
from collections.abc import Sequence
from typing import Any

import jax

from jaxcov.core.errors import InputError
from jaxcov.core.plugins import LAYER, Plugin, activate, list_plugins
from jaxcov.graph.graph import MisfitError
from jaxcov.importers.keras.architecture import Layer, Version, leaves
from jaxcov.importers.keras.call import AddNodes, KerasCall, KerasTensor
from jaxcov.importers.keras.container import Arrays
from jaxcov.importers.keras.settings import LayerConfig
from jaxcov.importers.keras.supplied import SuppliedLayer

# Each layer of these classes runs other code, so no function can serve a whole class.
_HOLDERS = ("Lambda", "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")


def _as_identifier(name: str) -> str:
    """Returns a name as a plug-in may have it, without the package under which Keras has registered it."""
    return re.sub(r"\W|^(?=\d)", "_", name.rpartition(">")[2].lower(), flags=re.ASCII)


def _find(name: Any, kind: str = "") -> Plugin | None:
    """Returns the plug-in with that name or else with that class's, whose words it may part by _."""
    known = {plugin.name: plugin for plugin in list_plugins(LAYER)}
    by_class = {own.replace("_", ""): plugin for own, plugin in known.items()}
    found = known.get(_as_identifier(name)) if isinstance(name, str) else None
    found = found or by_class.get(_as_identifier(kind).replace("_", "") or "_")
    # A copy, which keeps the hash that the code has now.
    return found and dataclasses.replace(activate(found))


def _name_function(stated: Any) -> Any:
    """Returns the name under which a file holds a function, if it is not a lambda's bytecode."""
    return stated.get("config") if isinstance(stated, dict) else stated


def _describe_weights(stored: Arrays, by_name: bool) -> str:
    if by_name:
        return f"a dictionary of {', '.join(f'{key!r} {array.shape}' for key, array in stored.items())}"
    return f"a list of arrays with the shapes {[array.shape for array in stored.values()]}"


def _add_function(
    call: KerasCall,
    plugin: Plugin,
    args: list[Any],
    settings: dict[str, Any],
    stored: Arrays,
    mask: KerasTensor | None,
) -> KerasTensor:
    """Adds the node that calls the plug-in on `args`, and on those of the `settings` that it names.

    `mask` is that of its output.
    """
    function = plugin.part.function
    named = list(inspect.signature(function).parameters)[len(args) :]
    if stored and "weights" not in named:
        raise InputError(f"it has {len(stored)} weights, so {plugin} needs a parameter named weights")
    keywords = {name: value for name, value in settings.items() if name in named}
    parts, tree = jax.tree.flatten((args, keywords))
    tensors = leaves(parts, KerasTensor)
    places = [index for index, part in enumerate(parts) if isinstance(part, KerasTensor)]
    masks = [index for index in places if parts[index] is keywords.get("mask")]
    constants = [None if index in places else part for index, part in enumerate(parts)]
    # The formats list the layers within a layer in different orders, so those weights go by name.
    keys = list(stored) if len({key.rpartition("/")[0] for key in stored}) > 1 else None

    def run(weights: list[Any], *x: Any) -> Any:
        given = dict(enumerate(constants)) | dict(zip(places, x, strict=True))
        given |= {index: given[index] != 0 for index in masks}
        args, keywords = jax.tree.unflatten(tree, given.values())
        if "weights" in named:
            keywords["weights"] = dict(zip(keys, weights, strict=True)) if keys else weights
        return function(*args, **keywords)

    moved, needs = tensors[0].moved, tuple(array.shape for array in stored.values())
    op = SuppliedLayer(f"{plugin.sha256}{tree}{constants}{keys}", needs, call.steps, moved, run, plugin)
    inputs = [call.lay_out(x, moved=moved) for x in tensors]
    try:
        op.shape(*(call.draft.net.shapes[x.node] for x in inputs))
    except Exception as error:  # the user's code may raise anything
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        weights = f". Its weights are {_describe_weights(stored, bool(keys))}" if stored else ""
        is_untraceable = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        raise MisfitError(
            f"layer {call.name!r} ({call.layer.kind}): {plugin} fails on inputs of shape "
            f"{', '.join(str((1, *call.shape(x))) for x in tensors)} with {type(error).__name__}: {cause}"
            f"{weights}{'. It is compiled, so write it in jax.numpy' if is_untraceable else ''}"
        ) from error
    return call.add(op, *inputs, mask=mask)


def convert_supplied(layer: Layer, version: Version) -> AddNodes | None:
    """Returns the function that adds a layer's node, if the user has supplied its code."""
    is_lambda = layer.kind == "Lambda"
    plugin = _find(layer.name, "" if layer.kind in _HOLDERS else layer.kind)
    if not (plugin := plugin or (_find(_name_function(layer.config.get("function"))) if is_lambda else None)):
        return None
    LayerConfig(layer.config, version).expect("dtype", "float32", "float64", None)
    stated = (layer.config.get("arguments") or {}) if is_lambda else layer.config
    keeps_mask = plugin.part.keeps_mask

    def apply(call: KerasCall) -> KerasTensor:
        args = jax.tree.leaves(call.args) or call.inputs
        if not (inputs := leaves(args, KerasTensor)):
            raise InputError("a call whose inputs are all given by keyword is not supported")
        if call.options.get("training"):
            raise InputError("a call with training=True is not supported")
        if keeps_mask is None and any(x.mask for x in inputs):
            raise InputError(
                "its input has a mask, and a file does not tell whether the layer hands that on; "
                "say so with jaxcov.as_layer(keeps_mask=True) or keeps_mask=False"
            )
        settings, stored = stated | call.options | {"mask": call.mask}, call.draft.stored.get(layer, {})
        return _add_function(call, plugin, args, settings, stored, call.mask if keeps_mask else None)

    return apply


def find_activation(layer: Layer) -> Plugin | None:
    """Returns the plug-in for the function that ends a layer. A recurrent layer uses its own in each step."""
    if not (stated := layer.config.get("activation")) or "return_sequences" in layer.config:
        return None
    return _find(_name_function(stated), stated.get("class_name", "") if isinstance(stated, dict) else "")


def follow_with_activation(linear: AddNodes, plugin: Plugin, stated: Any) -> AddNodes:
    """Returns the function that adds a layer's nodes without its activation, and then the plug-in's."""
    settings = own if isinstance(own := _name_function(stated), dict) else {}

    def apply(call: KerasCall) -> KerasTensor:
        nodes = call.draft.net.nodes
        (y,) = leaves(linear(dataclasses.replace(call, name=f"{call.name}:linear")), KerasTensor)
        nodes[-1] = dataclasses.replace(nodes[-1], inner=True)
        return _add_function(call, plugin, [y], settings, {}, y.mask)

    return apply


def advise_on_supplying(layers: Sequence[Layer]) -> str:
    """Says how to supply the code of refused layers, with the first as the example."""
    first = next((layer for layer in layers if layer.custom or layer.kind in _HOLDERS), layers[0])
    name = first.name if first.kind in _HOLDERS else first.kind
    return (
        "To supply a layer or an activation, write it in jax.numpy under the name of the layer, its class "
        f"or its function, as in @jaxcov.as_layer(name={_as_identifier(name)!r}), and load that with --plugin"
    )
