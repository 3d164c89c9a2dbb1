"""Cuts a Keras model that has several outputs down to one of them."""

import dataclasses
from collections import Counter
from typing import Any

import jax

from jaxcov.importers.keras.architecture import Layer, Link, leaves
from jaxcov.importers.keras.layers import recurrent


def name_outputs(model: Layer) -> list[str]:
    """Names the outputs by their keys if they are a dictionary, or else as Keras does, by their layers."""
    if model.kind == "Sequential":
        return [model.layers[-1].name if model.layers else "0"]
    if isinstance(keyed := model.config["output_layers"], dict) and len(keyed) == len(model.outputs):
        return sorted(keyed)
    names, counts = [], Counter[str]()
    for link in model.outputs:
        names.append(f"{link.layer}_{counts[link.layer]}" if counts[link.layer] else link.layer)
        counts[link.layer] += 1
    return names


def is_state(model: Layer, index: int) -> bool:
    """Tells whether an output is a last state that a recurrent layer returns beside its result."""
    if len(model.outputs) < 2:
        return False
    link = model.outputs[index]
    layer = next(each for each in model.layers if each.name == link.layer)
    results = 2 if layer.config.get("merge_mode", "concat") is None else 1
    return layer.kind in recurrent.CONVERTERS and link.output >= results


def keep_output(model: Layer, index: int) -> Layer:
    """Returns the model with that output alone, and with only the layers and calls that lead to it."""
    if len(model.outputs) < 2:
        return model
    by_name = {layer.name: layer for layer in model.layers}
    needed: dict[str, set[int]] = {link.layer: set() for link in model.inputs}
    waiting = [model.outputs[index]]
    while waiting:
        link = waiting.pop()
        calls, seen = by_name[link.layer].calls, needed.setdefault(link.layer, set())
        if calls and link.call not in seen:
            seen.add(link.call)
            waiting += leaves(calls[link.call], Link)

    def renumber(link: Any) -> Any:
        if not isinstance(link, Link):
            return link
        return dataclasses.replace(link, call=sum(call < link.call for call in needed[link.layer]))

    def keep_calls(layer: Layer) -> Layer:
        calls = [layer.calls[call] for call in sorted(needed[layer.name])]
        return dataclasses.replace(layer, calls=jax.tree.map(renumber, calls))

    layers = [keep_calls(layer) for layer in model.layers if layer.name in needed]
    return dataclasses.replace(model, layers=layers, outputs=[renumber(model.outputs[index])])
