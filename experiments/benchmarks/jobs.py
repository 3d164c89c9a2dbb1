"""The DeepXplore jobs that are timed. `occl` is the headline; the others guard against tuning to it."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxcov
from experiments.assets import CIFAR, CIFAR_SCALING, DRIVING, LENETS, MNIST, PDF, PDF_MODELS, RESNET20
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.module import initial_params


class Job(NamedTuple):
    models: Callable[[Path], Sequence[str]]  # given a scratch folder for those that must be trained
    data: Path
    settings: dict[str, Any]
    batches: tuple[int, ...] = (32, 128, 512)  # for PyTorch, which gets the best


def _saved(models: Sequence[jaxcov.Model], folder: Path) -> list[str]:
    paths = [folder / f"{index}.safetensors" for index in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        jaxcov.save_model(model, path)
    return list(map(str, paths))


def _daves(folder: Path) -> list[str]:
    names = ("dave_orig", "dave_norminit", "dave_dropout")
    return _saved([jaxcov.train(name, DRIVING, epochs=15, batch_size=16) for name in names], folder)


def _convnets(folder: Path) -> list[str]:
    """Two networks with the 3×3 kernels and 32 to 64 channels that tutorials use."""
    models = []
    for pool, activation in ((ops.MaxPool, "relu"), (ops.AveragePool, "tanh")):
        net, valid = GraphBuilder((28, 28, 1)), ((0, 0), (0, 0))
        for features in (32, 64):
            net.add(
                f"conv{features}", ops.Conv((3, 3), (1, 1), valid, features, (1, 1)), activation=activation
            )
            net.add(f"pool{features}", pool((2, 2), (2, 2), valid))
        net.add("flatten", ops.Reshape())
        net.add("scores", ops.Dense(10), activation="softmax")
        fresh = jaxcov.Model(net.graph(), initial_params(net.graph(), 0))
        models.append(jaxcov.train(fresh, MNIST, rows="0:10000", epochs=2))
    return _saved(models, folder)


def _resnets(folder: Path) -> list[str]:
    """ResNet-20, and a copy with 3% noise on its weights."""
    model = jaxcov.load_model(RESNET20, **CIFAR_SCALING)
    noise = np.random.default_rng(0)
    noisy = jax.tree.map(lambda w: w * noise.normal(1, 0.03, w.shape).astype(w.dtype), model.params)
    return _saved([model, dataclasses.replace(model, params=noisy)], folder)


_HEADLINE = {"constraint": "occl", "step": 255, "steps": 20}
JOBS = {
    "occl": Job(lambda _: LENETS, MNIST, {**_HEADLINE, "rows": "0:2000"}),
    "occl_small": Job(lambda _: LENETS, MNIST, {**_HEADLINE, "rows": "5000:5200"}),
    "occl_centre": Job(
        lambda _: LENETS, MNIST, {**_HEADLINE, "step": 20, "patch_corner": "9,11", "rows": "2000:4000"}
    ),
    "light": Job(lambda _: LENETS, MNIST, {"constraint": "light", "steps": 20, "rows": "0:2000"}),
    "blackout": Job(lambda _: LENETS, MNIST, {"constraint": "blackout", "steps": 20, "rows": "0:2000"}),
    "pdf": Job(lambda _: PDF_MODELS, PDF, {"constraint": "tabular"}, (128, 512, 2048)),
    "dave": Job(_daves, DRIVING, {"constraint": "occl", "steps": 20}, (8, 32, 128)),
    "convnets": Job(_convnets, MNIST, {**_HEADLINE, "rows": "0:1000"}),
    "resnet20": Job(_resnets, CIFAR, {"constraint": "occl", "steps": 10, "rows": "0:128"}, (8, 32, 128)),
}
