"""The registry of converters, one for each ONNX operation that can be translated.

A converter takes the network, then a node's inputs by position and its attributes by name, so a setting that
moved from an attribute to an input between opsets is one parameter. The annotation tells what it gets: a
`View`, a `Operand` of either kind, or else a constant, as an array, a list or a number.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.views import Doubtful, Operand, Unsupported, View

Converter = Callable[..., Any]
F = TypeVar("F", bound=Converter)

CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, **variants: Any) -> Callable[[F], F]:
    """Registers a converter for `names`, and for each of `variants` with its value as a first argument."""

    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(names, function))
        CONVERTERS.update({name: functools.partial(function, each) for name, each in variants.items()})
        return function

    return register


def require(name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise Unsupported(f"{name}={value} is not supported")


def _coerce(net: Network, parameter: inspect.Parameter, value: Any) -> Any:
    kinds = {parameter.annotation, *typing.get_args(parameter.annotation)}
    if value is None or {View, np.ndarray} <= kinds:
        return value
    if View in kinds:
        return net.lift(value)
    if isinstance(value, View):
        raise Doubtful(f"its {parameter.name} must not depend on the input")
    if np.ndarray in kinds:
        return np.asarray(value)
    if not isinstance(value, np.ndarray):
        return value
    return value.ravel().tolist() if kinds & {list[int], list[float]} else value.item()


_signature = functools.cache(inspect.signature)


def check(op_type: str, attributes: Sequence[str]) -> None:
    if op_type not in CONVERTERS:
        raise Unsupported("the operation is not supported")
    if unknown := [name for name in attributes if name not in _signature(CONVERTERS[op_type]).parameters]:
        raise Unsupported(f"the attribute {unknown[0]} is not supported")


def convert(
    net: Network, op_type: str, inputs: Sequence[Operand | None], attributes: dict[str, Any]
) -> list[Any]:
    signature = _signature(CONVERTERS[op_type])
    call = signature.bind(net, *inputs, **attributes)
    for name, given in list(call.arguments.items())[1:]:
        parameter = signature.parameters[name]
        if parameter.kind is not parameter.VAR_POSITIONAL:
            call.arguments[name] = _coerce(net, parameter, given)
    outputs = CONVERTERS[op_type](*call.args, **call.kwargs)
    return outputs if isinstance(outputs, list) else [outputs]
