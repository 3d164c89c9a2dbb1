"""Opens a Keras file, with its own architecture or a named one, as a `ModelBuilder`."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.graph import ops
from jaxcov.graph.graph import Graph
from jaxcov.graph.model_builder import ModelBuilder, Output, Sizes
from jaxcov.graph.module import Params
from jaxcov.graph.parity import ReferenceModule
from jaxcov.graph.tying import WeightTying
from jaxcov.graph.zoo.feedforward import ZOO, Architecture
from jaxcov.importers.keras.architecture import list_inputs, parse_architecture
from jaxcov.importers.keras.container import KerasFile, read_keras
from jaxcov.importers.keras.losses import read_losses
from jaxcov.importers.keras.network import KerasNetwork, drop_unread
from jaxcov.importers.keras.outputs import is_state, keep_output, name_outputs
from jaxcov.importers.keras.supplied import list_supplied
from jaxcov.importers.keras.tying import Slot, read_tying
from jaxcov.importers.keras.weights import (
    drop_other_layers,
    locate_arrays,
    match_zoo,
    network_params,
    zoo_params,
)
from jaxcov.importers.outputs import make_builder


@contextlib.contextmanager
def _naming_file(path: Path, preface: str = "") -> Iterator[None]:
    """Names the file in errors, as `reading` does, but keeps a `MisfitError` and needs no file on disk."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{preface}{path}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path} cannot be read as a Keras model; is it damaged? ({error!r})") from error


def _size_to_weights(architecture: Architecture, file: KerasFile) -> Graph:
    """Builds a zoo graph with the number of outputs, and of a table's features, that the weights show."""
    kernels = [next(iter(arrays.values())).shape for arrays in file.layers.values()]
    if not kernels or len(kernels[-1]) != 2:
        return architecture.graph()
    is_table = len(architecture.input_shape) == 1 and len(kernels[0]) == 2
    return architecture.graph(kernels[0][:1] if is_table else None, kernels[-1][1])


def _count_operations(graph: Graph) -> Counter[object]:
    """Counts what a graph computes, ignoring how its layers are named and split, and its head."""
    found: Counter[object] = Counter(node.activation for node in graph.nodes if node is not graph.head)
    del found["linear"]
    for op in (node.op for node in graph.nodes):
        if isinstance(op, ops.Dense):
            found[ops.Dense(op.features, op.bias)] += 1
        elif not isinstance(op, ops.Activate | ops.Dropout | ops.Reshape):
            found[op] += 1
    return found


def _read_zoo_tying(path: Path, file: KerasFile, graph: Graph) -> WeightTying:
    """Reads the weight tying from the file's own architecture, if it has one that can be read."""
    with _naming_file(path), contextlib.suppress(InputError):
        if file.architecture is not None:
            model, versions = parse_architecture(file.architecture, file.version)
            return read_tying(model, versions[0], match_zoo(file, graph, model), graph)
    return WeightTying()


def _check_agrees(file: KerasFile, graph: Graph) -> None:
    if file.architecture is None:
        return
    try:
        model, versions = parse_architecture(file.architecture, file.version)
        if len(model.outputs) > 1 or len(model.inputs) > 1:  # `graph` has the layers of one of them
            return
        network = KerasNetwork(model, versions)
        stated = network.model.input_shape or graph.source_shape
        shape = tuple(n or size for n, size in zip(stated, graph.source_shape, strict=False))
        own, named = _count_operations(built := network.build(shape, {})[0]), _count_operations(graph)
    except InputError:
        return  # ARCH@ is also the way round a layer that cannot be read, such as a Lambda
    if not list_supplied(built) and (differing := own - named or named - own):
        raise InputError(f"the file has its own architecture, which differs in {next(iter(differing))}")


def _refuse_flipped(file: KerasFile, params: Params) -> None:
    if file.backend == "theano" and any(w["kernel"].ndim > 2 for w in params.values() if "kernel" in w):
        raise InputError("it was saved from Theano, whose kernels are flipped; convert it to TensorFlow")


def _check_file(file: KerasFile, graph: Graph, params: Params, *, named: bool) -> None:
    """Refuses flipped kernels, and an architecture that was `named` and is not the file's own."""
    _refuse_flipped(file, params)
    if named:
        _check_agrees(file, graph)


def _open_zoo(path: Path, file: KerasFile, architecture: Architecture) -> ModelBuilder:
    name = next((name for name, known in ZOO.items() if known is architecture), architecture)
    with _naming_file(path, f"{name} does not fit "):
        params = zoo_params(file, graph := _size_to_weights(architecture, file))
        _check_file(file, graph, params, named=True)
    return ModelBuilder(
        graph.input_shape,
        lambda shape: (graph, params),
        loss=read_losses(file.architecture, file.training, ["0"]).get("0"),
        tying=lambda graph, output: _read_zoo_tying(path, file, graph),
    )


def _check_supplied(live: Any, output: int, graph: Graph, params: Params) -> None:
    """Refuses the user's functions unless the graph then gives what the Keras model in memory gives."""

    def run(x: Any) -> np.ndarray:
        is_listed = isinstance(x, dict) and not isinstance(live.input, dict)
        batch = [x[each.name] for each in graph.inputs] if is_listed else x
        y = np.asarray(jax.tree.leaves(live.predict_on_batch(batch))[output])
        return y.reshape(len(y), -1)

    try:
        ReferenceModule(run).check_extremes(graph, params)
    except InputError as error:
        parts = ", ".join(dict.fromkeys(map(repr, list_supplied(graph))))
        raise InputError(f"{live.name}: {error}; check {parts} against the Keras code") from None


class _KerasImporter:
    """Builds each output of a Keras model whose architecture is the file's own, or is in a JSON file."""

    def __init__(self, path: Path, file: KerasFile, json: Path | None, live: Any) -> None:
        self._path, self._file, self._json, self._live = path, file, json, live
        self._network = functools.cache(self._make_network)
        self._build = functools.lru_cache(maxsize=8)(self._make_graph)
        with reading(json, "a Keras JSON architecture") if json else _naming_file(path):
            if (text := json.read_text(encoding="utf-8-sig") if json else file.architecture) is None:
                raise InputError(
                    f"it holds weights only; name the architecture as ARCH@{path.name}, "
                    f"where ARCH is a Keras JSON file or one of {', '.join(ZOO)}"
                )
            self.model, self._versions = parse_architecture(text, file.version)
            self._stored = locate_arrays(file, self.model)
            self._names, self.inputs = name_outputs(self.model), list_inputs(self.model)
            if len(self._names) == 1:  # so that its layers are refused before any data is read
                self._network(0)
        self._losses = read_losses(file.architecture or text, file.training, self._names)

    def _make_network(self, index: int) -> KerasNetwork:
        return KerasNetwork(keep_output(self.model, index), self._versions)

    def _make_graph(self, index: int, shape: Sizes) -> tuple[Graph, Params, list[Slot]]:
        with _naming_file(self._json or self._path):
            graph, draft = (network := self._network(index)).build(shape, self._stored)
            if len(self._names) > 1:  # a nested model may hold the layers of another output
                graph = graph.with_nodes(drop_unread(graph.nodes, layers_too=True))
        with _naming_file(self._path, f"{self._json} does not fit " if self._json else ""):
            own = drop_other_layers(self._file, self.model, network.model)
            params, slots = network_params(own, network.model, graph, draft)
            _check_file(self._file, graph, params, named=bool(self._json))
        if self._live is not None and list_supplied(graph):
            _check_supplied(self._live, index, graph, params)
        return graph, params, slots

    def _describe_output(self, index: int, shape: Sizes) -> Output:
        name = self._names[index]
        return Output(
            name,
            lambda: self._build(index, shape)[:2],
            aside=is_state(self.model, index),
            first=index == (self._names.index("logits") if "logits" in self._names else 0),
            usual=name in self._losses,  # the others were not trained to be an answer
            loss=self._losses.get(name),
        )

    def list_outputs(self, shape: Sizes) -> list[Output]:
        """Lists the outputs, unless none of them can be built for inputs of this shape."""
        outputs, errors = [self._describe_output(index, shape) for index in range(len(self._names))], []
        for output in outputs:
            try:
                output.build_graph()
                return outputs
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def find_tying(self, graph: Graph, output: str | None) -> WeightTying:
        index = self._names.index(output) if output else 0
        slots = self._build(index, graph.source_sizes)[2]
        with _naming_file(self._json or self._path):
            return read_tying(self._network(index).model, self._versions[0], slots, graph)


def open_keras(
    path: Path, architecture: Architecture | Path | None, file: KerasFile | None = None, live: Any = None
) -> ModelBuilder:
    """Opens a Keras file. An `architecture` from the zoo or a JSON file takes the place of its own.

    `live` is the model in memory that has saved the file, if there is one.
    """
    file = file or read_keras(path)
    if isinstance(architecture, Architecture):
        return _open_zoo(path, file, architecture)
    importer = _KerasImporter(path, file, architecture, live)
    builder = make_builder(importer.model.input_shape, importer.list_outputs, importer.inputs)
    return builder._replace(tying=importer.find_tying)
