"""From what `--model` says to a model."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

from jaxcov.errors import InputError, choose
from jaxcov.files import PathLike, as_path, reading, sha256
from jaxcov.models import ops, store
from jaxcov.models.graph import Graph
from jaxcov.models.keras.architecture import parse_architecture
from jaxcov.models.keras.hdf5 import KerasFile, read_keras
from jaxcov.models.model import Model, Source
from jaxcov.models.module import initial_params
from jaxcov.models.preprocessing import Preprocessing
from jaxcov.models.zoo import PUBLISHED, ZOO, Architecture

_KERAS_SUFFIXES = (".h5", ".hdf5")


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


def _sized_to(architecture: Architecture, file: KerasFile) -> Graph:
    """The weights tell the number of outputs and, for a table, of features."""
    kernels = [arrays[0].shape for arrays in file.layers.values()]
    if not kernels or len(kernels[-1]) != 2:
        return architecture.graph()
    is_table = len(architecture.input_shape) == 1 and len(kernels[0]) == 2
    return architecture.graph(kernels[0][:1] if is_table else None, kernels[-1][1])


def _operations(graph: Graph) -> Counter[object]:
    """What a graph computes, however its layers are named and split, and whatever its closing activation."""
    found: Counter[object] = Counter(node.activation for node in graph.nodes if node is not graph.head)
    del found["linear"]
    for op in (node.op for node in graph.nodes):
        if isinstance(op, ops.Dense):
            found[ops.Dense(op.features, op.bias)] += 1
        elif not isinstance(op, ops.Activate | ops.Dropout | ops.Reshape):
            found["relu" if op == ops.Rectify() else op] += 1
    return found


def _check_agrees(own_architecture: str, graph: Graph) -> None:
    try:
        own, named = _operations(parse_architecture(own_architecture)), _operations(graph)
    except InputError:
        return  # ARCH@ is also the way round a layer that cannot be read, such as a Lambda
    if differing := own - named or named - own:
        raise InputError(f"the file has its own architecture, which differs in {next(iter(differing))}")


def _read_keras(architecture: str | None, path: Path) -> tuple[Model, str | Path | None]:
    """The model, and its architecture as it can be named from any folder."""
    file, preprocessing, name = read_keras(path), Preprocessing(), path.stem
    named: str | Path | None = None
    if architecture is None:
        with reading(path, "a Keras model"):
            if file.architecture is None:
                raise InputError(
                    f"it holds weights only; name the architecture as ARCH@{path.name}, "
                    f"where ARCH is a Keras JSON file or one of {', '.join(ZOO)}"
                )
            graph = parse_architecture(file.architecture)
    elif architecture.lower().endswith(".json"):
        named = as_path(architecture).absolute()
        with reading(named, "a Keras JSON architecture"):
            graph = parse_architecture(named.read_text(encoding="utf-8-sig"))
    else:
        known = choose("architecture", architecture, ZOO)
        graph, preprocessing = _sized_to(known, file), known.preprocessing
        name = named = architecture.lower()
    if isinstance(first := graph.nodes[0].op, ops.Rescale) and abs(first.scale) < 0.01:
        preprocessing = Preprocessing(divide=1.0)  # it takes grey levels, and divides them itself
    try:
        with reading(path, "a Keras model"):
            model = Model(graph, file.params(graph), preprocessing, name)
            if architecture and file.architecture:
                _check_agrees(file.architecture, graph)
            return model, named
    except InputError as error:
        raise InputError(f"{architecture or 'the architecture'} does not fit {error}") from None


def _load(spec: str) -> tuple[Model, Source]:
    if known := zoo_architecture(spec):
        graph, name = known.graph(), spec.lower()
        model = Model(graph, initial_params(graph, 0), known.preprocessing, name)
        return model, Source(name, None, None, model.checksum())
    architecture, path = _split(spec)
    if path.suffix.lower() in _KERAS_SUFFIXES:
        model, named = _read_keras(architecture, path)
    elif path.suffix.lower() == store.SUFFIX and architecture is None:
        model, named = store.read_model(path), None
    elif path.suffix.lower() == store.SUFFIX:
        raise InputError(f"{path} carries its own architecture; leave out {architecture}@")
    else:
        raise InputError(
            f"cannot load a model from {spec!r}; give a Keras .h5 file, a {store.SUFFIX} file, "
            f"ARCH@FILE.h5 for weights alone, or one of {', '.join(ZOO)}"
        )
    whole = f"{named}@{path.absolute()}" if named else str(path.absolute())
    return model, Source(
        whole, sha256(path), sha256(named) if isinstance(named, Path) else None, model.checksum()
    )


def load_model(spec: Model | PathLike, **preprocessing: Any) -> Model:
    """Loads a Keras `.h5` file, a `.safetensors` file, `ARCH@FILE`, or an untrained zoo architecture.

    Each of `divide`, `mean`, `std` and `bgr` replaces what a saved model carries. A zoo architecture takes
    the preprocessing of its published weights unless any of them is given.
    """
    if isinstance(spec, Model):
        return spec.with_preprocessing(**preprocessing)
    if not isinstance(spec, str | Path):
        raise InputError(f"a model is a path, a zoo name or a jaxcov.Model, got a {type(spec).__name__}")
    model, source = _load(str(spec))
    if model.preprocessing is PUBLISHED and any(value is not None for value in preprocessing.values()):
        model = dataclasses.replace(model, preprocessing=Preprocessing())
    object.__setattr__(model, "source", source)
    return model.with_preprocessing(**preprocessing)


def load_graph(spec: str) -> Graph:
    """The architecture alone, which for a zoo name spares drawing its weights."""
    known = zoo_architecture(spec)
    return known.graph() if known else load_model(spec).graph
