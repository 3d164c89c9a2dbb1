"""The timed jobs as jaxcov runs them, and the models and data that they share with the yardstick."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

import jaxcov
from experiments import assets

FIVE = ["nc_raw:t=0.5", "kmnc:k=1000", "nbc", "snac", "tknc:k=3"]
CHAIN = ["bscov:k=3,m=10", "btcov:k=3,m=10"]
RESNET_EXCLUDED = "batch|activation"  # the layers whose neurons do not count
SEEDS, MUTANTS = 1000, 250  # of a fuzzer, and of the model

_SHIFTS = sorted(((down, right) for down in range(-2, 3) for right in range(-2, 3)), key=np.linalg.norm)


class Files(NamedTuple):
    """The models and the data, as `--model` and `--data` take them."""

    mnist: str = str(assets.MNIST)
    cifar: str = str(assets.CIFAR)
    lenet5: str = str(assets.LENET5)
    resnet20: str = str(assets.RESNET20)
    lstm: str = str(assets.STELLAR_LSTM)
    trio: Sequence[str] = tuple(assets.LENETS)

    def list_missing(self, fields: Sequence[str]) -> list[str]:
        """Returns those files of these fields that do not exist."""
        specs = [spec for field in fields for spec in np.atleast_1d(getattr(self, field)).tolist()]
        return [
            spec for spec in specs if not Path(spec).exists() and not Path(spec.partition("@")[2]).is_file()
        ]


def load_training(path: str, rows: int) -> UInt8[np.ndarray, "rows ..."]:
    with np.load(path) as file:
        return file["x_train"][:rows].copy()


def load_test(path: str, rows: int) -> tuple[UInt8[np.ndarray, "rows ..."], UInt8[np.ndarray, " rows"]]:
    """Returns so many test images and their labels. Shifted copies follow the last of the file."""
    with np.load(path) as file:
        x, y = file["x_test"], file["y_test"]
    images = np.empty((rows, *x.shape[1:]), x.dtype)
    for copy, start in enumerate(range(0, rows, len(x))):
        images[start : start + len(x)] = np.roll(x[: rows - start], _SHIFTS[copy % len(_SHIFTS)], (1, 2))
    return images, np.resize(y, rows)


class Outcome(NamedTuple):
    """What one call did."""

    work: int  # in the job's unit
    evaluations: int
    counts: dict[str, int]  # its results
    settings: dict[str, Any] = {}  # noqa: RUF012 (never changed)


Call = Callable[..., Outcome]  # takes further keywords of the jaxcov function


def _summarize(summary: dict[str, Any], work: str, counts: dict[str, int]) -> Outcome:
    execution = {name: summary["settings"].get(name) for name in ("loop", "batch_size", "shards")}
    return Outcome(summary[work], summary["evaluations"], counts, execution)


def _measuring(
    model: jaxcov.Model, data: str, rows: int, profiled: int, criteria: list[str], **own: Any
) -> Call:
    x, profile = (
        load_test(data, rows)[0],
        jaxcov.profile(model, load_training(data, profiled), criteria, **own),
    )

    def call(**settings: Any) -> Outcome:
        results = jaxcov.measure(model, x, criteria, profile=profile, **own, **settings)
        return Outcome(rows, rows, {each.criterion: int(each.covered) for each in results})

    return call


def _searching(method: str, specs: Sequence[str], data: Any, work: str = "evaluations", **own: Any) -> Call:
    models = [jaxcov.load_model(spec) for spec in specs]

    def call(**settings: Any) -> Outcome:
        summary = jaxcov.generate(method, models, data, **own, **settings).summary
        return _summarize(summary, work, {name: summary[name] for name in ("findings", "failing_seeds")})

    return call


def _mutating(files: Files, rows: int, mutants: int) -> Call:
    model, data = jaxcov.load_model(files.lenet5), load_test(files.mnist, rows)

    def call(**settings: Any) -> Outcome:
        run = jaxcov.mutate(model, data, operators="gf", mutants=mutants, **settings)
        return _summarize(run.summary, "evaluations", {"errors": int(run.mutants["errors"].sum())})

    return call


def _deepxplore(files: Files, seeds: int) -> Call:
    data = load_test(files.mnist, seeds)
    return _searching("deepxplore", files.trio, data, "seeds", constraint="occl", step=255, steps=20)


def _coverage_lenet5(files: Files, rows: int) -> Call:
    return _measuring(jaxcov.load_model(files.lenet5), files.mnist, rows, 5000, FIVE)


def _coverage_resnet20(files: Files, rows: int) -> Call:
    model = jaxcov.load_model(files.resnet20, **assets.CIFAR_SCALING)
    return _measuring(model, files.cifar, rows, 500, FIVE, exclude_layers=RESNET_EXCLUDED)


def _fuzz_lenet5(files: Files, mutants: int) -> Call:
    profile, data = (
        jaxcov.profile(files.lenet5, load_training(files.mnist, 5000)),
        load_test(files.mnist, SEEDS),
    )
    return _searching("deephunter", [files.lenet5], data, profile=profile, evaluations=mutants)


def _deepstellar(files: Files, rows: int) -> Call:
    return _measuring(jaxcov.load_model(files.lstm), files.mnist, rows, 2000, CHAIN)


def _fuzz_lstm(files: Files, mutants: int) -> Call:
    profile, data = (
        jaxcov.profile(files.lstm, load_training(files.mnist, 2000), CHAIN),
        load_test(files.mnist, SEEDS),
    )
    return _searching("deepstellar", [files.lstm], data, profile=profile, evaluations=mutants)


def _rnntest(files: Files, seeds: int) -> Call:
    return _searching("rnntest", [files.lstm], load_test(files.mnist, seeds), "seeds", steps=20)


def _auto(files: Files, evaluations: int) -> Call:
    """Each seed has 20 evaluations."""
    data = load_test(files.mnist, evaluations // 20)
    return _searching("auto", [files.lenet5], data, evaluations=evaluations)


class Workload(NamedTuple):
    """A job whose length is one number, its amount."""

    load: Callable[[Files, int], Call]  # reads the files and makes any profile, none of which is timed
    needs: tuple[str, ...]  # fields of `Files`
    amount: int  # at its usual size
    unit: str  # of its work
    title: str


_LENET5, _LSTM = ("mnist", "lenet5"), ("mnist", "lstm")
WORKLOADS = {
    "deepxplore": Workload(_deepxplore, ("mnist", "trio"), 2000, "seed", "DeepXplore"),
    "coverage_lenet5": Workload(_coverage_lenet5, _LENET5, 10_000, "input", "Coverage, LeNet-5"),
    "fuzz_lenet5": Workload(_fuzz_lenet5, _LENET5, 40_960, "mutant", "DeepHunter"),
    "coverage_resnet20": Workload(
        _coverage_resnet20, ("cifar", "resnet20"), 500, "input", "Coverage, ResNet-20"
    ),
    "deepstellar": Workload(_deepstellar, _LSTM, 10_000, "input", "DeepStellar's coverage"),
    "mutation_lenet5": Workload(
        functools.partial(_mutating, mutants=MUTANTS), _LENET5, 1000, "mutant-input", "Mutant scoring"
    ),
    "many_mutants": Workload(
        lambda files, mutants: _mutating(files, 1000, mutants),
        _LENET5,
        MUTANTS,
        "mutant-input",
        "Mutant scoring, more mutants",
    ),
    "fuzz_lstm": Workload(_fuzz_lstm, _LSTM, 40_960, "mutant", "DeepStellar's fuzzer"),
    "rnntest": Workload(_rnntest, _LSTM, 1000, "seed", "RNN-Test"),
    "auto": Workload(_auto, _LENET5, 40_960, "evaluation", "`auto`"),
}
