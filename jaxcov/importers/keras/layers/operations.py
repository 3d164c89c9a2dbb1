"""Converts what Keras records for `x + y` and the like: Keras 3's operations, and TensorFlow's functions."""

import dataclasses
import inspect
from typing import Any

import jax

from jaxcov.core.errors import InputError
from jaxcov.importers.keras.architecture import Layer, Version, leaves
from jaxcov.importers.keras.call import AddNodes, KerasCall, KerasTensor
from jaxcov.importers.keras.layers.functions import FUNCTIONS, to_bool

_WRAPPERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_SYNONYMS = {
    "add": ("addv2", "biasadd"),
    "subtract": ("sub",),
    "multiply": ("mul",),
    "divide": ("truediv", "truedivide", "realdiv"),
    "power": ("pow",),
    "abs": ("absolute",),
    "cast": ("converttotensor", "identity"),
    "clip": ("clipbyvalue",),
    "concatenate": ("concat",),
    "silu": ("swish",),
    "notequal": ("ne",),
    "equal": ("eq",),
}
_PARAMETERS = {
    "x": ("x1", "xs", "a", "features", "input", "input_tensor", "logits", "t", "tensor", "value", "values"),
    "y": ("x2", "bias"),
    "alpha": ("negative_slope",),
    "axes": ("perm",),
    "depth": ("num_classes",),
    "high": ("x_max", "clip_value_max"),
    "key": ("slice_spec",),
    "low": ("x_min", "clip_value_min"),
    "shape": ("newshape",),
}
_NAME_OF, _PARAMETER_OF = (
    {other: ours for ours, others in table.items() for other in others} for table in (_SYNONYMS, _PARAMETERS)
)
# TensorFlow's kernels keep their settings elsewhere, so only those that have none are read.
_KERNELS = ("Add", "AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "Relu", "Relu6", "Sigmoid", "Tanh")
_NAMESAKES = (
    "Add", "Average", "Concatenate", "Dot", "Identity", "Maximum", "Minimum", "Multiply", "ReLU", "Reshape",
    "Softmax", "Subtract",
)  # fmt: skip
_UNSET = ("None", "False", "'float32'")  # as text, since 0 is a setting and equals False
_COMPARISONS = ("equal", "notequal")
_LOGICAL = ("all", "any", "logicaland", "logicalnot", "logicalor")  # they read any number but 0 as true
# These give truth values if they are given nothing else.
_KEEPING_BOOL = (
    "add", "broadcastto", "concatenate", "expanddims", "getitem", "max", "maximum", "min", "minimum",
    "multiply", "reshape", "squeeze", "stack", "transpose",
)  # fmt: skip


def is_operation(layer: Layer, version: Version, *, names_a_layer: bool) -> bool:
    """Tells an operation from a layer. If their classes share a name, only the layer has "trainable"."""
    if version < (3,) or (names_a_layer and layer.kind not in _NAMESAKES):
        return layer.kind in _WRAPPERS
    return "trainable" not in layer.config


def _function_name(layer: Layer) -> str:
    stated = layer.config.get("function") or layer.config.get("node_def", {}).get("op") or layer.kind
    name = stated.rpartition(".")[2].lower().removeprefix("reduce_").replace("_", "")
    name = _NAME_OF.get(name, name)
    if name not in FUNCTIONS or (layer.kind == "TensorFlowOpLayer" and stated not in _KERNELS):
        raise InputError(f"the operation {stated} is not supported")
    return name


def _options(layer: Layer, options: dict[str, Any]) -> dict[str, Any]:
    stated = options if layer.kind in _WRAPPERS else layer.config | options
    if layer.kind in _WRAPPERS and stated.get("axis", 0) is None:
        stated = {key: value for key, value in stated.items() if key != "axis"}  # TensorFlow's default
    return {
        _PARAMETER_OF.get(key, key): value
        for key, value in stated.items()
        if key != "name" and (key, value) != ("data_format", "NHWC")
        if key != "dtype" or isinstance(value, str)  # a dictionary is the policy of some versions' operations
    }


def _args(layer: Layer, args: list[Any], name: str) -> list[Any]:
    if layer.kind == "TensorFlowOpLayer":
        args = jax.tree.leaves(args)
        for index, value in sorted((layer.config.get("constants") or {}).items()):
            args.insert(int(index), value)
    elif layer.kind in _WRAPPERS and name not in ("concatenate", "stack") and isinstance(args[0], list):
        return args if not any(isinstance(each, KerasTensor) for each in args[0]) else args[0]
    return args


def _is_bool(operand: Any) -> bool:
    return operand.is_bool if isinstance(operand, KerasTensor) else isinstance(operand, bool)


def convert_operation(layer: Layer) -> AddNodes:
    name = _function_name(layer)
    known = (signature := inspect.signature(FUNCTIONS[name])).parameters
    for _, options in layer.calls:
        given = (key for key, value in _options(layer, options).items() if repr(value) not in _UNSET)
        if unknown := [key for key in given if key not in known]:
            raise InputError(f"a call with {unknown[0]}= is not supported")

    def apply(call: KerasCall) -> KerasTensor:
        options = {key: value for key, value in _options(layer, call.options).items() if key in known}
        args, options = jax.tree.map(
            lambda x: call.lay_out(x) if isinstance(x, KerasTensor) else x,
            (_args(layer, call.args, name), options),
        )
        bound = signature.bind(call, *args, **options).arguments
        operands = {key: bound[key] for key in ("x", "y") if key in bound}
        all_bool = all(map(_is_bool, jax.tree.leaves(operands)))
        if name in _LOGICAL:
            bound |= {key: to_bool(call, operand) for key, operand in operands.items()}
        y = FUNCTIONS["logicalor" if name == "add" and all_bool else name](**bound)
        y.is_bool |= name in (*_COMPARISONS, *_LOGICAL) or (all_bool and name in _KEEPING_BOOL)
        y.flags = y.is_bool or all(x.flags for x in leaves(operands, KerasTensor))
        nodes = call.draft.net.nodes
        if y.flags or not nodes[-1].shape:  # Keras 3 records the arithmetic of its masks, too
            nodes[-1] = dataclasses.replace(nodes[-1], inner=True)
        return y

    return apply
