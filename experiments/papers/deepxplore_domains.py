"""DeepXplore's domains, and the runs and trainings that its tables share."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import jaxcov
from experiments.assets import DRIVING, IMAGENET, IMAGENET_SCALING, LENETS, MNIST, PDF, PDF_MODELS
from experiments.benchmarks.jobs import JOBS
from experiments.papers.driver import Context, estimate
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike
from jaxcov.data.dataset import Dataset
from jaxcov.jobs.recipes.cache import filling
from jaxcov.jobs.sweep.results import Estimate, Result
from jaxcov.store.folder import Run

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Domain:
    name: str
    key: str  # of its flag files and published figures
    data: PathLike
    names: tuple[str, ...]
    models: Callable[[Context], Sequence[PathLike]]
    stand_in: bool = False

    def settings(self, context: Context, *files: str) -> dict[str, Any]:
        """Its models, data and flags, and over them those of further flag files."""
        flags = {name: value for file in (self.key, *files) for name, value in context.flags(file).items()}
        return {"model": list(self.models(context)), "data": self.data, **flags}


def trained(context: Context, start: PathLike, data: Dataset, **settings: Any) -> Path:
    """Named by what it is made from, so that a rerun finds it and never takes another for it."""
    made_from = repr((str(start), data.sha256(), np.asarray(data.y).tolist(), sorted(settings.items())))
    path = context.out / "subjects" / f"{hashlib.sha256(made_from.encode()).hexdigest()[:16]}.safetensors"
    if not path.exists():
        jaxcov.train(start, data, out=path, **settings)
    return path


def _kept(name: str, make: Callable[[Path], object], context: Context) -> list[Path]:
    if not (folder := context.out / "subjects" / name).exists():
        with filling(folder) as partial:
            make(partial)
    return sorted(folder.iterdir())


def _resnets(folder: Path) -> None:
    for index, name in enumerate(("resnet50", "resnet18")):
        model = jaxcov.load_model(f"experiments.modules:{name}", **IMAGENET_SCALING)
        jaxcov.save_model(model, folder / f"{index}.safetensors")


TINY = "drebin2"  # the zoo's smallest dense network
TINY_TRAINING: dict[str, Any] = {"epochs": 4, "learning_rate": 0.01}


def _tiny(context: Context) -> list[Path]:
    """Of one architecture, so that they share their kernels."""
    data = jaxcov.load_data("digits", split="train")
    return [trained(context, TINY, data, seed=seed, **TINY_TRAINING) for seed in range(3)]


_DIGITS = Domain("Digits", "mnist", "digits", ("MLP 1", "MLP 2", "MLP 3"), _tiny, stand_in=True)
_DOMAINS = (
    Domain("MNIST", "mnist", MNIST, ("LeNet-1", "LeNet-4", "LeNet-5"), lambda _: LENETS),
    Domain("PDF", "pdf", PDF, ("MLP 1", "MLP 2", "MLP 3"), lambda _: PDF_MODELS),
    Domain(
        "Driving",
        "driving",
        DRIVING,
        ("Dave-orig", "Dave-norminit", "Dave-dropout"),
        functools.partial(_kept, "dave", JOBS["dave"].models),
        stand_in=True,
    ),
    Domain(
        "ImageNet",
        "imagenet",
        IMAGENET,
        ("ResNet-50", "ResNet-18"),
        functools.partial(_kept, "resnets", _resnets),
        stand_in=True,
    ),
)


def domains(context: Context, *keys: str) -> list[Domain]:
    """Those of these keys that the scale has, or all that it has."""
    every = (_DIGITS,) if context.scale == "smoke" else _DOMAINS
    return [domain for domain in every if domain.key in keys or not keys]


def shown(context: Context, domain: Domain) -> range:
    """The models that get a row."""
    return range(1 if context.scale == "smoke" else len(domain.names))


def repeats(context: Context) -> int:
    return context.sized(1, 2, 5)


def runs(point: Result) -> list[Run]:
    return [outcome.run for outcome in point.outcomes if outcome.run]


def columns(figures: Iterable[Sequence[float]]) -> list[Estimate]:
    """From each repeat's figures."""
    return [estimate(column) for column in zip(*figures, strict=True)]


def paired(
    context: Context, name: str, base: Settings, points: Mapping[str, Settings], **settings: Any
) -> list[tuple[Result, Result]]:
    """Each point, and beside it the unguided search, which may spend that point's mean evaluations."""
    settings = {"repeats": repeats(context)} | settings
    guided = context.sweep(name, base, {"point": points}, **settings).points
    capped = {
        label: {**own, "evaluations": round(point.estimates["evaluations"].mean)}
        for (label, own), point in zip(points.items(), guided, strict=True)
    }
    unguided = context.sweep(f"{name}-unguided", {**base, "guided": False}, {"point": capped}, **settings)
    return list(zip(guided, unguided.points, strict=True))


@functools.cache
def differences(context: Context, domain: Domain) -> dict[str, tuple[Result, Result]]:
    """By the target's name. The costly stand-ins draw their target."""
    targets: dict[str, Settings] = {domain.names[i]: {"target": i} for i in shown(context, domain)}
    if domain.key in ("driving", "imagenet"):
        targets = {"drawn": {}}
    pairs = paired(context, f"differences-{domain.key}", domain.settings(context), targets)
    return dict(zip(targets, pairs, strict=True))


@functools.cache
def adversarial(context: Context, domain: Domain) -> list[Run]:
    """FGSM's run on each model. It makes no random choice."""
    name, models = f"{domain.key}_fgsm", domain.models(context)
    grid = {"target": {domain.names[i]: {"model": models[i]} for i in shown(context, domain)}}
    sweep = context.sweep(name, {"data": domain.data, **context.flags(name)}, grid)
    return [runs(point)[0] for point in sweep.points]


def drawn(count: int, among: int, seed: int) -> np.ndarray:
    """Sets of unequal size would not compare."""
    if among < count:
        raise InputError(f"a table needs {count} inputs of each kind, but a run found only {among}")
    return np.random.default_rng(seed).choice(among, count, replace=False)
