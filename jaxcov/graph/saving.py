"""Saves a model as one safetensors file: the weights as tensors, the graph as JSON in the metadata."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path, check_new, reading, writing
from jaxcov.core.inputs import Input
from jaxcov.data.tokens.vocabularies import from_fields
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.model import Model
from jaxcov.graph.ops.catalogue import OPS
from jaxcov.graph.preprocessing import Preprocessing
from jaxcov.graph.tying import LazyWeightTying, WeightTying

FORMAT, SEVERAL_INPUTS = 1, 2  # a version that knows only the first would misread the second
SUFFIX = ".safetensors"
_FEATURES = "features"  # a tensor of UTF-8 lines, since Drebin's names would swamp the header
_MARKS = ("inner", "mask", "tied")
# Older files lack these.
_OPTIONAL = ("any_length", "sample_rate", "output", "classes", "loss", "input_name", "reading")
_VOCABULARIES = ("vocabulary", "output_vocabulary")


def check_destination(path: Path) -> None:
    if path.suffix.lower() != SUFFIX:
        raise InputError(f"a model is saved as a {SUFFIX} file, got {str(path)!r}")
    check_new(path)


def can_be_saved(model: Model) -> bool:
    return all(type(node.op) in OPS.values() for node in model.graph.nodes)


def named_weights(model: Model) -> dict[str, np.ndarray]:
    """Returns a model's weights under the names that they have in the file."""
    return {
        f"{layer}/{name}": np.asarray(model.params[layer][name])
        for layer, weights in model.graph.weights.items()
        for name in weights
    }


def save_model(model: Model, path: PathLike) -> None:
    """Saves a model with its architecture and preprocessing, so that `load_model` reads it back whole.

    Args:
        model: The model.
        path: A new `.safetensors` file.

    Example:
        >>> jaxcov.save_model(jaxcov.load_model("lenet1", divide=16), "lenet.safetensors")
        >>> jaxcov.load_model("lenet.safetensors").preprocessing.divide
        16.0
    """
    path = as_path(path)
    model.require_white_box("saving", "weights")
    check_destination(path)
    if not can_be_saved(model):
        raise InputError(f"{model.name} runs a Flax module or a plug-in, whose code a file cannot hold")
    nodes = [
        {
            "name": node.name,
            "op": type(node.op).__name__,
            "settings": dataclasses.asdict(node.op),
            "inputs": node.inputs,
            "activation": node.activation,
            **{mark: value for mark in _MARKS if (value := getattr(node, mark))},
        }
        for node in model.graph.nodes
    ]
    description = {
        "format": FORMAT,
        "input_shape": model.graph.input_shape,
        "channels_first": model.graph.channels_first,
        "nodes": nodes,
        "task": model.task,
        "span": model.span,
        "preprocessing": dataclasses.asdict(model.preprocessing),
        "any_length": model.any_length,
        "sample_rate": model.sample_rate,
        "output": model.output,
        **{name: value for name in _OPTIONAL if (value := getattr(model, name))},
        **{name: dataclasses.asdict(known) for name in _VOCABULARIES if (known := getattr(model, name))},
    }
    if model.graph.inputs:
        inputs = [each._asdict() for each in model.graph.inputs]
        description |= {"format": SEVERAL_INPUTS, "inputs": inputs, "varied": model.graph.varied}
    tensors: dict[str, np.ndarray] = {
        name: np.asarray(weight, np.float32, order="C") for name, weight in named_weights(model).items()
    }
    if model.features:
        tensors[_FEATURES] = np.frombuffer("\n".join(model.features).encode(), np.uint8)
    if model.tying:
        description["restraint"], groups = model.find_tying().to_record()
        tensors |= groups
    with writing(path) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, {"jaxcov": json.dumps(description)}))


def to_tuples(value: Any) -> Any:
    """Turns the nested lists of JSON into tuples."""
    return tuple(map(to_tuples, value)) if isinstance(value, list) else value


def read_model(path: Path) -> Model:
    with (
        reading(path, "a saved model", safetensors.SafetensorError),
        safetensors.safe_open(path, "np") as file,
    ):
        if "jaxcov" not in (file.metadata() or {}):
            raise InputError(
                "it holds weights but no architecture; load them in a function of your own, "
                "and give that as --model=package.module:function"
            )
        description = json.loads(file.metadata()["jaxcov"])
        if description["format"] not in (FORMAT, SEVERAL_INPUTS):
            raise InputError(f"it has format {description['format']}; upgrade jaxcov to read it")
        inputs = [Input(**each | {"shape": tuple(each["shape"])}) for each in description.get("inputs", ())]
        net = GraphBuilder(to_tuples(description["input_shape"]), inputs, description.get("varied", ""))
        for node in description["nodes"]:
            op = OPS[node["op"]](**{key: to_tuples(value) for key, value in node["settings"].items()})
            marks = {mark: node[mark] for mark in _MARKS if mark in node}
            net.add(node["name"], op, *node["inputs"], activation=node["activation"], **marks)
        graph = net.graph(channels_first=description.get("channels_first", False))
        params = {
            layer: {name: file.get_tensor(f"{layer}/{name}") for name in weights}
            for layer, weights in graph.weights.items()
        }
        names = file.keys()
        features = (
            tuple(file.get_tensor(_FEATURES).tobytes().decode().split("\n")) if _FEATURES in names else None
        )
        preprocessing = Preprocessing().override(**description["preprocessing"])
        known = {name: description[name] for name in ("task", "span")}
        known |= {name: to_tuples(description[name]) for name in _OPTIONAL if name in description}
        if not all(isinstance(name, str) for name in known.get("classes", ())):
            raise ValueError("the class names are malformed")
        known |= {name: from_fields(description[name]) for name in _VOCABULARIES if name in description}
        if "restraint" in description:
            record = {name: to_tuples(value) for name, value in description["restraint"].items()}
            known["tying"] = LazyWeightTying(WeightTying.from_record(record, file.get_tensor))
        return Model(graph, params, preprocessing, path.stem, features, **known)
