"""Parses a Keras model's JSON, in any of its forms since Keras 2.0, into one tree of layers."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input, type_name
from jaxcov.graph.model_builder import OpenShape

Version = tuple[int, ...]  # major and minor

MAX_NESTING = 32
MODELS = ("Sequential", "Model", "Functional")
# Keys that Keras 3.16 no longer writes.
_BEFORE_3_16 = re.compile(r'"(build_input_shape|mask|query_mask|value_mask)"')


@dataclass(frozen=True)
class Link:
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int


class Arguments(NamedTuple):
    args: list[Any]
    options: dict[str, Any]


@dataclass(eq=False)
class Layer:
    name: str
    kind: str
    config: dict[str, Any]
    custom: bool = False
    calls: list[Arguments] = field(default_factory=list)
    layers: list["Layer"] = field(default_factory=list)  # of a model, or the one in a TimeDistributed
    inputs: list[Link] = field(default_factory=list)  # of a functional model
    outputs: list[Link] = field(default_factory=list)
    input_shape: OpenShape | None = None

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Layer"]]:
        """Yields every layer inside this one, with its path."""
        for layer in self.layers:
            yield prefix + layer.name, layer
            yield from layer.walk(f"{prefix}{layer.name}/")


def leaves(tree: Any, kind: type) -> list[Any]:
    """Returns a tree's leaves of one type in Keras's order, in which a dictionary is sorted."""
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, kind)]


def is_custom(entry: dict[str, Any]) -> bool:
    """Tells whether an entry's class is not Keras's, whatever its name. `.h5` files do not record this."""
    return (entry.get("module", "keras") or "").partition(".")[0] not in ("keras", "tf_keras")


def _decode(item: dict[str, Any]) -> Any:
    """Decodes Keras's spellings of the values that JSON lacks."""
    config: Any = item.get("config")
    match item.get("class_name", item.get("type")):
        case "__keras_tensor__":
            return Link(*config["keras_history"])
        case "__tuple__" | "TensorShape" | "__numpy__" | "__tensor__":
            return config["value"] if isinstance(config, dict) else item.get("items", config)
        case "ndarray":
            return item["value"]
        case "__slice__":
            return config
        case "__ellipsis__":
            return ...
    return (
        slice(item["start"], item["stop"], item["step"]) if set(item) == {"start", "stop", "step"} else item
    )


def _parse_links(tree: Any, options: dict[str, Any]) -> Any:
    """Replaces the tensors in a Keras 2 call with `Link`s, and collects the call's options in `options`.

    Keras 2 writes a tensor as [layer, call, output], and adds the options to each argument.
    """
    match tree:
        case [str(layer), int(call), output, *rest] if len(rest) < 2:
            options.update(_parse_links(rest[0], {}) if rest else {})
            return output if layer == "_CONSTANT_VALUE" else Link(layer, call, output)
        case list():
            return [_parse_links(part, options) for part in tree]
        case dict():
            return {key: _parse_links(part, options) for key, part in tree.items()}
    return tree


def _parse_arguments(call: Any) -> Arguments:
    if isinstance(call, dict) and "args" in call:
        return Arguments(call["args"], call["kwargs"])
    options: dict[str, Any] = {}
    return Arguments([_parse_links(call, options)], options)


def _renumber(model: Layer, version: Version) -> None:
    """Counts each layer's calls from 0. For a nested model Keras may start at 1, its own graph being 0."""
    by_name = {layer.name: layer for layer in model.layers}
    links = leaves([model.outputs, [layer.calls for layer in model.layers]], Link)

    def renumber(link: Any, is_output: bool = False) -> Any:
        if not isinstance(link, Link):
            return link
        if (layer := by_name.get(link.layer)) is None:
            raise InputError(f"{model.name!r} reads {link.layer!r}, which is none of its layers")
        if len(layer.calls) < 2:
            first = link.call
        elif version < (3,):
            first = min(other.call for other in links if other.layer == link.layer)
        else:
            first = is_output and layer.kind == "Functional"
        return Link(link.layer, link.call - first, link.output)

    model.outputs = [renumber(link, True) for link in model.outputs]
    for layer in model.layers:
        layer.calls = jax.tree.map(renumber, layer.calls)


def _parse_layer(entry: dict[str, Any], version: Version, depth: int) -> Layer:
    if depth > MAX_NESTING:
        raise InputError(f"its layers are nested more than {MAX_NESTING} deep")
    # Before Keras 2.2.3 a Sequential model's configuration is the bare list of its layers.
    config: Any = {"layers": entry["config"]} if isinstance(entry["config"], list) else entry["config"]
    kind = entry["class_name"]
    name = entry.get("name") or config.get("name") or kind.lower()
    layer = Layer(name, kind, config, is_custom(entry))
    layer.calls = list(map(_parse_arguments, entry.get("inbound_nodes", [])))
    inside = config["layers"] if kind in MODELS else [config["layer"]] if kind == "TimeDistributed" else []
    layer.layers = [_parse_layer(each, version, depth + 1) for each in inside]
    first = layer.layers[0] if kind in MODELS and inside else None
    if kind in MODELS and kind != "Sequential":
        layer.inputs, layer.outputs = (
            leaves(_parse_links(config[key], {}), Link) for key in ("input_layers", "output_layers")
        )
        _renumber(layer, version)
        first = {each.name: each for each in layer.layers}[layer.inputs[0].layer]
    stated = config.get("batch_input_shape") or config.get("batch_shape")
    built = config.get("build_input_shape") or (entry.get("build_config") or {}).get("input_shape")
    if first and first.input_shape:
        layer.input_shape = first.input_shape
    elif shape := stated or (built if kind in MODELS else None):
        layer.input_shape = tuple(shape[1:])
    return layer


def _infer_versions(text: str, entry: dict[str, Any], file_version: str | None) -> list[Version]:
    """Returns the versions of Keras that may have written an architecture.

    Keras 3 leaves its version out of `to_json()`. Only it writes `batch_shape` or, there, `module`.
    """
    is_keras_3 = '"batch_shape"' in text or ("module" in entry and not file_version)
    if is_keras_3 and not (file_version or "").startswith("3"):
        file_version = None
    if not (stated := entry.get("keras_version") or file_version):
        older: list[Version] = [(3, 0), (3, 4), (3, 15)]  # each treats masks in its own way
        return [(2, 4)] if not is_keras_3 else older if _BEFORE_3_16.search(text) else [(3, 16)]
    if not (2,) <= (version := tuple(map(int, re.findall(r"\d+", stated)[:2]))) < (4,):
        raise InputError(f"it was written by Keras {stated}; only Keras 2 and 3 are supported")
    return [version]


def decode_json(text: str) -> Any:
    """Parses JSON as Keras writes it, with its spellings of tuples, arrays and tensors."""
    try:
        return json.loads(text, object_hook=_decode)
    except RecursionError:
        raise InputError(f"its layers are nested more than {MAX_NESTING} deep") from None


def parse_architecture(text: str, file_version: str | None) -> tuple[Layer, list[Version]]:
    """Returns the model, and the version of Keras that wrote it or else those that may have."""
    entry = decode_json(text)
    versions = _infer_versions(text, entry, file_version)
    if entry["class_name"] not in MODELS or is_custom(entry):
        raise InputError(
            f"a model of class {entry['class_name']!r} is code, which a file does not hold; "
            "only Sequential and functional models are supported"
        )
    return _parse_layer(entry, versions[0], 0), versions


def list_inputs(model: Layer) -> tuple[Input, ...]:
    """Names the inputs by their keys if they are a dictionary, or else by their layers."""
    by_name = {layer.name: layer for layer in model.layers}
    layers = [by_name[link.layer] for link in model.inputs] or [
        layer for layer in model.layers[:1] if layer.kind == "InputLayer"
    ]
    keyed = model.config.get("input_layers")
    is_keyed = isinstance(keyed, dict) and len(keyed) == len(layers)
    names = sorted(keyed or ()) if is_keyed else [layer.name for layer in layers]
    return tuple(
        Input(name, layer.input_shape, type_name(layer.config.get("dtype")))
        for name, layer in zip(names, layers, strict=True)
    )
