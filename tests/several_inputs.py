"""A small model of an image, a row of measurements and a category, and data for it."""

import numpy as np

from jaxcov.core.inputs import INTEGER, Input
from jaxcov.graph import ops
from jaxcov.graph.graph import INPUT, GraphBuilder
from jaxcov.graph.model import Model
from jaxcov.graph.module import initial_params

SHOPS = 5
INPUTS = (Input("image", (8, 8, 1)), Input("meta", (3,)), Input("shop", (), INTEGER))


def make_model(inputs=INPUTS) -> Model:
    net = GraphBuilder((8, 8, 1), inputs)
    net.add("pixels", ops.Reshape(), INPUT)
    parts = [net.add("seen", ops.Dense(8), activation="tanh")]
    if INPUTS[1] in inputs:
        parts.append(net.add("measured", ops.Dense(4), net.source("meta"), activation="tanh"))
    net.add("embedded", ops.Embedding(SHOPS, 2), net.source("shop"))
    net.add("all", ops.Concatenate(), *parts, net.add("place", ops.Reshape()))
    net.add("scores", ops.Dense(3), activation="softmax")
    return Model(graph := net.graph(), initial_params(graph, 0))


def make_data(rows: int = 24, seed: int = 0) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {
        "image": rng.integers(256, size=(rows, 8, 8, 1), dtype=np.uint8),
        "meta": np.c_[rng.normal(size=(rows, 2)), rng.integers(4, size=rows)].astype(np.float32),
        "shop": rng.integers(SHOPS, size=rows),
    }


def predict(model: Model, data) -> np.ndarray:
    return np.asarray(model({**data, "image": data["image"] / 255})).argmax(axis=1)
