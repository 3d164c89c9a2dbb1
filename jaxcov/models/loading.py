"""From what `--model` says, or a module in memory, to a model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcov.errors import InputError, choose
from jaxcov.files import as_path, sha256
from jaxcov.models import ops, store
from jaxcov.models.blueprint import Blueprint
from jaxcov.models.graph import Graph
from jaxcov.models.live import call_factory, is_factory, live_blueprint
from jaxcov.models.model import Model, Source
from jaxcov.models.module import Params, initial_params
from jaxcov.models.preprocessing import Preprocessing
from jaxcov.models.zoo import PUBLISHED, ZOO, Architecture

# A `Model`, what `--model` takes, a PyTorch or Flax module, or a tuple as `live_blueprint` takes it.
Spec = Any

KINDS = (
    "a Keras .h5 or .keras file, an .onnx file, a .safetensors file saved by jaxcov, ARCH@FILE for Keras "
    "weights alone, package.module:function that returns a PyTorch or Flax module, or one of "
) + ", ".join(ZOO)

_KERAS_SUFFIXES = (".h5", ".hdf5", ".keras")


def zoo_architecture(spec: object) -> Architecture | None:
    """The architecture, if `spec` is a bare zoo name."""
    return ZOO.get(spec.lower()) if isinstance(spec, str) else None


def _split(spec: str) -> tuple[str | None, Path]:
    """ARCH@FILE, unless the @ is part of a path."""
    architecture, at, file = spec.partition("@")
    is_architecture = architecture.lower().endswith(".json") or Path(architecture).name == architecture
    if at and is_architecture and not Path(spec).exists():
        return architecture, as_path(file)
    return None, as_path(spec)


def _takes_raw_values(graph: Graph) -> bool:
    """Token numbers, or grey levels that the first layer divides itself."""
    first = graph.nodes[0].op
    return bool(graph.vocabulary) or (isinstance(first, ops.Rescale) and abs(first.scale) < 0.01)


class Opened(NamedTuple):
    """A network that has been read, and that may still need the shape of its input."""

    blueprint: Blueprint
    name: str
    source: Source | None = None
    preprocessing: Preprocessing = Preprocessing()

    def _model(self, graph: Graph, params: Params) -> Model:
        scaling = Preprocessing(divide=1.0) if _takes_raw_values(graph) else self.preprocessing
        model = Model(graph, params, scaling, self.name)
        return model.changed(source=self.source and self.source._replace(checksum=model.checksum()))

    def for_data(self, shape: ops.Shape) -> Model:
        return self._model(*self.blueprint.for_data(shape))

    def as_stated(self) -> Model:
        model = self._model(*self.blueprint.for_trial())
        return (
            model.changed(blueprint=self.blueprint) if None in (self.blueprint.input_shape or ()) else model
        )


def _open_file(spec: str) -> Model | Opened:
    architecture, path = _split(spec)
    suffix, named = path.suffix.lower(), architecture and architecture.lower()
    if architecture and suffix in (store.SUFFIX, ".onnx"):
        raise InputError(f"{path} carries its own architecture; leave out {architecture}@")
    if suffix == store.SUFFIX:
        model = store.read_model(path)
        return model.changed(source=Source(str(path.absolute()), sha256(path), None, model.checksum()))
    if suffix == ".onnx":
        from jaxcov.models.onnx.reading import onnx_blueprint

        return Opened(onnx_blueprint(path), path.stem, Source(str(path.absolute()), sha256(path), None, 0))
    if suffix not in _KERAS_SUFFIXES:
        raise InputError(f"cannot load a model from {spec!r}; give {KINDS}")
    from jaxcov.models.keras.reading import keras_blueprint

    if architecture and named and not named.endswith(".json"):
        known = choose("architecture", architecture, ZOO)
        blueprint = keras_blueprint(path, known)
        source = Source(f"{named}@{path.absolute()}", sha256(path), None, 0)
        return Opened(blueprint, named, source, known.preprocessing)
    json = as_path(architecture).absolute() if architecture else None
    blueprint, whole = keras_blueprint(path, json), f"{json}@" * bool(json) + str(path.absolute())
    return Opened(blueprint, path.stem, Source(whole, sha256(path), json and sha256(json), 0))


def open_model(spec: Spec) -> Model | Opened:
    if isinstance(spec, Model):
        return spec
    if known := zoo_architecture(spec):
        model = Model(graph := known.graph(), initial_params(graph, 0), known.preprocessing, spec.lower())
        return model.changed(source=Source(model.name, None, None, model.checksum()))
    if isinstance(spec, str) and is_factory(spec):
        return Opened(live_blueprint(call_factory(spec))[0], spec.rpartition(":")[2])
    if isinstance(spec, str | os.PathLike):
        return _open_file(os.fspath(spec))
    return Opened(*live_blueprint(spec))


def prepared(model: Model | Opened, shape: ops.Shape | None, preprocessing: Mapping[str, Any]) -> Model:
    """For inputs stored in `shape`, if that is known, and with the preprocessing that the user gave."""
    if isinstance(model, Model):
        model = model if shape is None else model.sized(shape)
    else:
        stated = model.blueprint.input_shape
        model = model.for_data(shape) if shape and (stated is None or None in stated) else model.as_stated()
    if model.preprocessing is PUBLISHED and any(value is not None for value in preprocessing.values()):
        model = model.changed(preprocessing=Preprocessing())
    return model.with_preprocessing(**preprocessing)


def load_model(spec: Spec, example: Any = None, *, params: Any = None, **preprocessing: Any) -> Model:
    """Loads a file, `ARCH@FILE`, a PyTorch or Flax module, or an untrained zoo architecture.

    `example` is a batch of inputs, which a module needs and which fixes the sizes that a file leaves open.
    `params` are a Flax linen module's variables. Each of `divide`, `mean`, `std` and `bgr` replaces what a
    saved model carries. A zoo architecture takes the preprocessing of its published weights unless any of
    them is given.
    """
    if isinstance(example, Mapping):
        example, params = params, example
    if isinstance(spec, Model | str | os.PathLike):
        shape = None if example is None else tuple(np.shape(example))[1:]
        return prepared(open_model(spec), shape, preprocessing)
    parts = spec if isinstance(spec, tuple) else (spec,)
    given = (part for part in (params, example) if part is not None)
    return prepared(open_model((*parts, *given)), None, preprocessing)
