"""A Keras file, with its own architecture or a named one, as a blueprint."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from jaxcov.errors import InputError
from jaxcov.files import reading
from jaxcov.models import ops
from jaxcov.models.blueprint import Blueprint
from jaxcov.models.graph import Graph
from jaxcov.models.keras.architecture import parse_architecture
from jaxcov.models.keras.container import KerasFile, read_keras
from jaxcov.models.keras.losses import read_loss
from jaxcov.models.keras.network import Network
from jaxcov.models.keras.weights import network_params, zoo_params
from jaxcov.models.module import Params
from jaxcov.models.zoo import ZOO, Architecture


@contextlib.contextmanager
def _blaming(path: Path, preface: str = "") -> Iterator[None]:
    """Like `reading`, but a misfit stays one, and the file need no longer be there."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{preface}{path}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path} cannot be read as a Keras model; is it damaged? ({error!r})") from error


def _sized_to(architecture: Architecture, file: KerasFile) -> Graph:
    """The weights tell the number of outputs and, for a table, of features."""
    kernels = [next(iter(arrays.values())).shape for arrays in file.layers.values()]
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
            found[op] += 1
    return found


def _check_agrees(file: KerasFile, graph: Graph) -> None:
    if file.architecture is None:
        return
    try:
        network = Network(*parse_architecture(file.architecture, file.version))
        stated = network.model.input_shape or graph.source_shape
        shape = tuple(n or size for n, size in zip(stated, graph.source_shape, strict=False))
        own, named = _operations(network.build(shape)[0]), _operations(graph)
    except InputError:
        return  # ARCH@ is also the way round a layer that cannot be read, such as a Lambda
    if differing := own - named or named - own:
        raise InputError(f"the file has its own architecture, which differs in {next(iter(differing))}")


def _refuse_flipped(file: KerasFile, params: Params) -> None:
    if file.backend == "theano" and any(w["kernel"].ndim > 2 for w in params.values() if "kernel" in w):
        raise InputError("it was saved from Theano, whose kernels are flipped; convert it to TensorFlow")


def _read_network(path: Path, file: KerasFile, json: Path | None) -> tuple[Network, str | None]:
    """Returns the network, and the kind of loss that the file or else the JSON records."""
    with reading(json or path, "a Keras JSON architecture" if json else "a Keras model"):
        if (text := json.read_text(encoding="utf-8-sig") if json else file.architecture) is None:
            raise InputError(
                f"it holds weights only; name the architecture as ARCH@{path.name}, "
                f"where ARCH is a Keras JSON file or one of {', '.join(ZOO)}"
            )
        loss = read_loss(file.architecture or text, file.training)
        return Network(*parse_architecture(text, file.version)), loss


def keras_blueprint(
    path: Path, architecture: Architecture | Path | None, file: KerasFile | None = None
) -> Blueprint:
    """`architecture` is one of the zoo or a Keras JSON file, if the file's own is not to be used."""
    file = file or read_keras(path)
    named = next((name for name, known in ZOO.items() if known is architecture), architecture)
    fitting = functools.partial(_blaming, path, f"{named} does not fit " if architecture else "")

    def checked(graph: Graph, params: Params) -> tuple[Graph, Params]:
        _refuse_flipped(file, params)
        if architecture:
            _check_agrees(file, graph)
        return graph, params

    if isinstance(architecture, Architecture):
        with fitting():
            built = checked(graph := _sized_to(architecture, file), zoo_params(file, graph))
        return Blueprint(graph.input_shape, lambda shape: built, read_loss(file.architecture, file.training))
    network, loss = _read_network(path, file, architecture)

    @functools.lru_cache(maxsize=8)
    def build(shape: ops.Shape) -> tuple[Graph, Params]:
        with _blaming(architecture or path):
            graph, draft = network.build(shape)
        with fitting():
            return checked(graph, network_params(file, network.model, graph, draft))

    return Blueprint(network.model.input_shape, build, loss)
