"""A Keras file, with its own architecture or a named one, as a blueprint."""

from collections import Counter
from pathlib import Path

from jaxcov.errors import InputError
from jaxcov.files import reading
from jaxcov.models import ops
from jaxcov.models.blueprint import Blueprint
from jaxcov.models.graph import Graph
from jaxcov.models.keras.architecture import parse_architecture
from jaxcov.models.keras.hdf5 import KerasFile, read_keras
from jaxcov.models.model import Model
from jaxcov.models.zoo import ZOO, Architecture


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


def keras_blueprint(path: Path, architecture: Architecture | Path | None) -> Blueprint:
    """`architecture` is one of the zoo or a Keras JSON file, if the file's own is not to be used."""
    file = read_keras(path)
    if architecture is None:
        with reading(path, "a Keras model"):
            if file.architecture is None:
                raise InputError(
                    f"it holds weights only; name the architecture as ARCH@{path.name}, "
                    f"where ARCH is a Keras JSON file or one of {', '.join(ZOO)}"
                )
            graph = parse_architecture(file.architecture)
    elif isinstance(architecture, Path):
        with reading(architecture, "a Keras JSON architecture"):
            graph = parse_architecture(architecture.read_text(encoding="utf-8-sig"))
    else:
        graph = _sized_to(architecture, file)
    try:
        with reading(path, "a Keras model"):
            params = Model(graph, file.params(graph)).params
            if architecture and file.architecture:
                _check_agrees(file.architecture, graph)
    except InputError as error:
        raise InputError(f"the architecture does not fit {error}") from None
    return Blueprint(graph.input_shape, lambda shape: (graph, params))
