"""A Keras model's JSON configuration, Sequential or functional, as a graph."""

import json
from collections.abc import Iterator
from typing import Any

from jaxcov.errors import InputError
from jaxcov.models.graph import INPUT, Builder, Graph
from jaxcov.models.keras.layers import Config, Layer, convert


def _tensors(call: Any) -> Iterator[str]:
    """The layers that a call reads. Keras 2 writes [name, node, tensor, options]; Keras 3 nests them."""
    if isinstance(call, dict) and "args" in call:
        _refuse_options(call["kwargs"])
        yield from _tensors(call["args"])
    elif isinstance(call, dict):
        yield call["config"]["keras_history"][0]
    elif isinstance(call[0], str):
        _refuse_options(call[3] if len(call) > 3 else {})
        yield call[0]
    else:
        for part in call:
            yield from _tensors(part)


def _refuse_options(options: Config) -> None:
    if used := [key for key, value in options.items() if value]:
        raise InputError(f"a call with {used[0]}= is not supported")


def _sources(entry: Config) -> list[str]:
    calls = entry.get("inbound_nodes", [])
    if len(calls) > 1:
        raise InputError("a layer that is called more than once is not supported")
    return list(_tensors(calls)) if calls else []


def _input_shape(entry: Config) -> tuple[int, ...]:
    config = entry["config"]
    shape = config.get("batch_input_shape") or config.get("batch_shape")
    if not shape:
        raise InputError("the model does not state its input shape; give it an Input layer and save it again")
    return tuple(shape[1:])


def parse_architecture(text: str) -> Graph:
    model = json.loads(text)
    if model["class_name"] not in ("Sequential", "Model", "Functional"):
        raise InputError(f"a model of class {model['class_name']!r} is not supported")
    # Before Keras 2.2.3 a Sequential model's configuration is the bare list of its layers.
    config = {"layers": model["config"]} if isinstance(model["config"], list) else model["config"]
    entries = config["layers"]
    inputs = [entry["config"]["name"] for entry in entries if entry["class_name"] == "InputLayer"]
    outputs = list(_tensors(config["output_layers"])) if "output_layers" in config else []
    if len(inputs) > 1 or len(outputs) > 1:
        raise InputError(f"a model needs one input and one output; this one has {inputs} and {outputs}")

    layers: list[tuple[str, Layer, list[str]]] = []
    refused = []
    for entry in entries:
        name, kind = entry["config"].get("name", entry.get("name")), entry["class_name"]
        try:
            if kind != "InputLayer":
                layers.append((name, convert(kind, entry["config"]), _sources(entry)))
        except InputError as error:
            refused.append(f"layer {name!r} ({kind}): {error}")
    if refused:
        raise InputError("; ".join(refused))

    net = Builder(_input_shape(entries[0]))
    for name, layer, sources in layers:
        sources = [INPUT if source in inputs else source for source in sources]
        net.add(name, layer.op, *sources, activation=layer.activation, same=layer.same)
        if layer.axis not in (-1, len(net.shapes[name])):
            raise InputError(f"layer {name!r}: axis={layer.axis} is not supported, only the last")
    if outputs not in ([], [net.last]):
        raise InputError(f"the output {outputs[0]!r} is not the last layer")
    return net.graph()
