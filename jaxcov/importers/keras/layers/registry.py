"""Finds each Keras layer's converter, and refuses the layers that have none."""

import dataclasses
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.importers.keras.architecture import MODELS, Layer, Version
from jaxcov.importers.keras.call import AddNodes
from jaxcov.importers.keras.layers import core, merges, recurrent, sequences, spatial, supplied
from jaxcov.importers.keras.layers.activations import OWN_CODE
from jaxcov.importers.keras.layers.operations import convert_operation, is_operation
from jaxcov.importers.keras.settings import LayerConfig
from jaxcov.importers.refusals import AS_BLACK_BOX, Refusal, explain_refusals

_CONVERTERS = (
    core.CONVERTERS | merges.CONVERTERS | recurrent.CONVERTERS | sequences.CONVERTERS | spatial.CONVERTERS
)
_OPTIONS = {"mask", "initial_state", "inputs", "sequences"}
_ATTENTION_OPTIONS = {"attention_mask", "use_causal_mask"} | {
    role + suffix for role in ("query", "value", "key") for suffix in ("", "_mask")
}


def _refuse_options(layer: Layer, version: Version) -> None:
    known = _ATTENTION_OPTIONS if layer.kind == "MultiHeadAttention" else _OPTIONS
    if layer.kind in (*core.AUGMENTATIONS, "CenterCrop", "Resizing") and version >= (3,):
        known = known | {"training"}  # their default, which Keras records and `predict` overrides
    most = 3 if layer.kind == "MultiHeadAttention" else 2 if layer.kind in recurrent.CONVERTERS else 1
    for args, options in layer.calls:
        if any(args[most:]):
            raise InputError("a call with options given by position is not supported")
        if used := [key for key, value in options.items() if value and key not in known]:
            raise InputError(f"a call with {used[0]}={options[used[0]]} is not supported")


def _convert(layer: Layer, version: Version) -> AddNodes | None:
    """Returns the function that adds a layer's nodes, or None for an input or a container of layers."""
    if layer.custom:
        raise InputError(f"a class {OWN_CODE}")
    if layer.kind == "InputLayer":
        if layer.config.get("ragged") or layer.config.get("dtype") in ("string", "float16", "bfloat16"):
            raise InputError("inputs that are text, ragged or of half precision are not supported")
        return None
    known = layer.kind in (*MODELS, "TimeDistributed", *_CONVERTERS)
    if is_operation(layer, version, names_a_layer=known):
        return convert_operation(layer)
    if not known:
        cause = "its function is code, which is never run from a file" if layer.kind == "Lambda" else ""
        raise InputError(cause or "this kind of layer is not supported")
    _refuse_options(layer, version)
    if layer.kind not in _CONVERTERS:
        return None
    apply = _CONVERTERS[layer.kind](settings := LayerConfig(layer.config, version))
    settings.refuse_rest()
    return apply


def _convert_or_supply(layer: Layer, version: Version) -> AddNodes | None:
    """Turns to the user's functions only for a layer that would be refused, so that none hides another."""
    try:
        return _convert(layer, version)
    except InputError:
        if layer.kind in (*MODELS, "InputLayer", "TimeDistributed"):
            raise
        if apply := supplied.convert_supplied(layer, version):
            return apply
        if not (plugin := supplied.find_activation(layer)):
            raise
    linear: Any = _convert(dataclasses.replace(layer, config=layer.config | {"activation": None}), version)
    return supplied.follow_with_activation(linear, plugin, layer.config["activation"])


def convert_layers(model: Layer, version: Version) -> dict[Layer, AddNodes]:
    """Converts every layer. One error tells of all layers that use a setting which is not understood."""
    converted, refused = {}, {}
    for path, layer in model.walk():
        try:
            if apply := _convert_or_supply(layer, version):
                converted[layer] = apply
        except (ValueError, TypeError, LookupError) as error:
            cause = f"its setting {error} is missing" if isinstance(error, KeyError) else str(error)
            refused[layer] = Refusal(path, layer.kind, cause)
    if refused:
        advice = supplied.advise_on_supplying(list(refused))
        raise InputError(explain_refusals(refused.values(), advice, AS_BLACK_BOX))
    return converted
