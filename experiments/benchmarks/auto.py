"""`auto` beside Foolbox, beside the other methods, and without its guidance.

python -m experiments.benchmarks.auto [--jobs=foolbox,methods,guidance]
"""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

import jaxcov
from experiments import assets
from experiments.assets import ASSETS, MNIST
from experiments.benchmarks.harness import command, print_row, run_jobs, run_peer
from jaxcov.backends.compiling import make_room

Case = dict[str, Any]

# As foolbox_attacks.py has them.
_FOOLBOX: dict[str, Case] = {
    "lenet5": {"model": assets.LENET5, "data": MNIST, "rows": "0:1000", "linf": 25},
    "lstm": {"model": assets.STELLAR_LSTM, "data": MNIST, "rows": "0:1000", "linf": 13},
    "resnet20": {"model": assets.RESNET20, "data": assets.CIFAR, "rows": "0:128", "linf": 1}
    | assets.CIFAR_SCALING,
}
# No constant of `auto` was chosen on these.
_UNSEEN: dict[str, Case] = {
    "lenet4": {"model": assets.LENETS[1], "data": MNIST, "rows": "2000:2500", "linf": 20},
    "onnx_zoo": {
        "model": ASSETS / "models/onnx_zoo/mnist.onnx",
        "data": MNIST,
        "rows": "3000:3500",
        "linf": 16,
    },
    "testrnn_lstm": {"model": assets.TESTRNN_LSTM, "data": MNIST, "rows": "4000:4200", "linf": 6},
    "pdf": {"model": assets.PDF_MODELS[1], "data": assets.PDF, "linf": 1},
}
_SECONDS, _EVALUATIONS, _SEEDS = 3.0, 40_000, 3


def _run(method: str, case: Case, **more: Any) -> dict[str, Any]:
    make_room()
    settings = case | more
    return jaxcov.generate(method, settings.pop("model"), settings.pop("data"), **settings).summary


def _told(summary: dict[str, Any]) -> str:
    return f"{summary['failing_seeds']} in {summary['seconds']['search']:.2f} s"


def foolbox(folder: Path) -> None:
    rows = run_peer("foolbox_attacks")
    for name, case in _FOOLBOX.items():
        attacks = [row for row in rows if row["model"] == name]
        best = max(attacks, key=lambda row: (row["failing_seeds"], -row["seconds"]))
        for row in attacks:
            print_row([f"{name}, {row['attack']}", f"{row['failing_seeds']} in {row['seconds']} s"])
        _run("auto", case, evaluations=1)
        for share in (0.25, 0.33, 0.42, 1):
            seconds = share * best["seconds"]
            by_command = command(
                "generate", {"method": "auto", "seconds": seconds, **case}, folder / f"{name}{share}"
            )
            told = f"API {_told(_run('auto', case, seconds=seconds))}; CLI {_told(by_command.summary)}"
            print_row([f"{name}, auto for {share:g} of that", told])
        print_row([f"{name}, compiling from the cache", f"{by_command.summary['seconds']['compile']:.1f} s"])


def _rivals(case: Case, recurrent: bool) -> dict[str, Case]:
    """Each other method that takes one model, held to the same L∞ bound."""
    rivals: dict[str, Case] = {name: {} for name in ("fgsm", "bim", "deepfool", "cw")}
    rivals["dlfuzz"] = {"step": case["linf"] / 4, "steps": 20}
    if case["data"] == MNIST:
        # An affine step is not held to any distance, and a mutant is valid below β.
        unmoved = {"linf": None, "alpha": 0, "beta": (case["linf"] + 1) / 255, "grouping": "paper"}
        pixels = unmoved | {
            "mutations": "contrast,brightness,blur,pixels,noise,white_noise",
            "criterion": "nc:t=0.75",
        }
        rivals |= dict.fromkeys(("deephunter", "deeptest", "random"), pixels) | {"tensorfuzz": unmoved}
    if recurrent:
        ball = {"linf": None, "norm": "linf", "radius": case["linf"], "profile_rows": "0:2000"}
        rivals["testrnn"] = ball | {"generation": "gradient", "epsilon": case["linf"] / 255 / 5}
        rivals["deepstellar"] = pixels | {"criterion": None, "profile_rows": "0:2000"}
        rivals["rnntest"] = {"orientation": "cost", "step": case["linf"] / 4}
    return rivals


def methods(folder: Path) -> None:
    for name, case in _UNSEEN.items():
        for method, own in ({"auto": Case()} | _rivals(case, "lstm" in name)).items():
            given = {key: value for key, value in (case | own).items() if value is not None}
            print_row([f"{name}, {method}", _told(_run(method, given, seconds=_SECONDS))])


def guidance(folder: Path) -> None:
    for name, case in _UNSEEN.items():
        for guided in (True, False):
            runs = [
                _run("auto", case, evaluations=_EVALUATIONS, guided=guided, seed=seed)
                for seed in range(_SEEDS)
            ]
            failing, covered = zip(
                *((r["failing_seeds"], r["coverage"][0]["covered"]) for r in runs), strict=True
            )
            told = f"failing seeds {failing}; neurons covered {statistics.fmean(covered):.1f}"
            print_row([f"{name}, {'guided' if guided else 'unguided'}", told])


JOBS = {job.__name__: job for job in (foolbox, methods, guidance)}
_CHOSEN = flags.DEFINE_list("jobs", list(JOBS), "Which to run.")


def main(argv: Sequence[str]) -> None:
    run_jobs(argv, _CHOSEN.value, JOBS)


if __name__ == "__main__":
    app.run(main)
