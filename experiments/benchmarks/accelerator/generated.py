"""Stand-ins for the public files: generated images, and small untrained models of the zoo."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxcov
from experiments.benchmarks.workloads import Files
from jaxcov.graph.graph import Graph
from jaxcov.graph.zoo.feedforward import ZOO
from jaxcov.graph.zoo.recurrent import RECURRENT, Design, SizeOptions

_SIDE, _CLASSES, _ROWS = 12, 4, 1000


def name_files(folder: Path) -> Files:
    """Returns the files that `write_files` makes in this folder."""
    data = [str(folder / f"{name}.npz") for name in ("grey", "colour")]
    lenet, colour, lstm, *rivals = (str(folder / f"{number}.safetensors") for number in range(5))
    return Files(data[0], data[1], lenet, colour, lstm, [lenet, *rivals])


def _draw_weights(graph: Graph, rng: np.random.Generator) -> Any:
    """NumPy draws them, since each initialiser of JAX would be compiled."""
    return {
        layer: {
            name: rng.normal(0, np.prod(w.shape[:-1]) ** -0.5 if name != "bias" else 0.01, w.shape).astype(
                "f"
            )
            for name, w in weights.items()
        }
        for layer, weights in graph.weights.items()
        if weights
    }


def _balance(graph: Graph, params: Any, x: np.ndarray) -> np.ndarray:
    """Centres the logits, so that the model gives every class. Returns its answers."""
    logits = np.asarray(jaxcov.Model(graph, params).logits(x / 255))
    params["before_softmax"]["bias"] -= logits.mean(axis=0)
    return (logits - logits.mean(axis=0)).argmax(axis=1).astype(np.uint8)


def write_files(files: Files) -> None:
    """Writes the stand-ins. The grey images are labelled with the LeNet's own answers."""
    rng = np.random.default_rng(0)
    grey, colour = (
        rng.integers(256, size=(2 * _ROWS, _SIDE, _SIDE, *last), dtype=np.uint8) for last in ((), (3,))
    )
    lenet, coloured = (ZOO["lenet1"].graph((_SIDE, _SIDE, channels), _CLASSES) for channels in (1, 3))
    lstm = RECURRENT["lstm"].architecture(Design(SizeOptions(units=8))).graph((_SIDE, _SIDE), _CLASSES)
    models = {files.lenet5: lenet, files.resnet20: coloured, files.lstm: lstm}
    weights = {path: _draw_weights(graph, rng) for path, graph in models.items()}
    for path in files.trio[1:]:
        models[path] = lenet
        weights[path] = jax.tree.map(
            lambda w: w * rng.normal(1, 0.03, w.shape).astype("f"), weights[files.lenet5]
        )
    answers = {path: _balance(models[path], weights[path], grey) for path in (files.lstm, *files.trio)}
    for path, graph in models.items():
        jaxcov.save_model(jaxcov.Model(graph, weights[path]), path)
    y = answers[files.lenet5]
    for path, x in ((files.mnist, grey), (files.cifar, colour)):
        np.savez(path, x_train=x[:_ROWS], y_train=y[:_ROWS], x_test=x[_ROWS:], y_test=y[_ROWS:])
