"""DeepHunter beside PyTorch and beside its paper: python -m experiments.benchmarks.fuzz [--jobs=speed]"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

import jaxcov
from experiments.assets import CIFAR, CIFAR_SCALING, LENET5, MNIST, RESNET20
from experiments.benchmarks.harness import apart, command, fastest, print_row, run_jobs, yardstick

# The first 1,020 test rows hold 1,000 that LeNet-5 gets right.
_LENET5: dict[str, Any] = {"data": MNIST, "rows": "0:1020", "evaluations": 100_000}
_RESNET20: dict[str, Any] = {"data": CIFAR, "exclude_layers": "batch|activation", **CIFAR_SCALING}

# Coverage in percent, unique failures and failing seeds in the paper's tables 3 to 5, under KMNC.
_PUBLISHED = {
    ("deephunter", "prob"): "69.14 / 1,207 / 539",
    ("deephunter", "uniform"): "65.61 / 664 / 257",
    ("deephunter", "tensorfuzz"): "55.33 / 619 / 68",
    ("deephunter", "deeptest"): "29.58 / 208 / 1",
    ("random", "uniform"): "63.15 / 482 / 206",
}

_JOBS = flags.DEFINE_list("jobs", ["speed", "long", "paper", "resnet20"], "The jobs to run.")
_REPEATS = flags.DEFINE_integer("repeats", 3, "Runs of each side, or seeds.", lower_bound=1)


def _api(repeats: int, profile: Path) -> float:
    model, data = jaxcov.load_model(LENET5), jaxcov.load_data(MNIST, rows="0:1000")
    (made := jaxcov.profile(model, MNIST, rows="0:5000")).save(profile)
    return 100_000 / fastest(lambda: jaxcov.generate("deephunter", model, data, profile=made), repeats)


def _speed(folder: Path) -> None:
    peer, api = yardstick("fuzz_lenet5")["rate"], apart(_api, _REPEATS.value, folder / "profile")
    settings = {
        "method": "deephunter",
        "model": LENET5,
        "data": MNIST,
        "rows": "0:1000",
        "profile": folder / "profile",
    }
    cold, *warm = (command("generate", settings, folder / str(run)) for run in range(_REPEATS.value + 1))
    best = min(warm, key=lambda run: run.summary["seconds"]["search"])
    rate, seconds = 100_000 / best.summary["seconds"]["search"], best.summary["seconds"]
    print_row(["yardstick", f"{peer:,.0f} mutants/s"])
    print_row(["API, a whole call", f"{api:,.0f} mutants/s, {api / peer:.2f}x"])
    print_row(["CLI, the search", f"{rate:,.0f} mutants/s, {rate / peer:.2f}x"])
    compiling = f"{cold.summary['seconds']['compile']:.1f} s cold and {seconds['compile']:.1f} s cached"
    print_row(
        [
            "CLI, the rest",
            f"compiling {compiling}; {best.seconds - seconds['compile'] - seconds['search']:.1f} s more",
        ]
    )


def _long(folder: Path) -> None:
    settings = {**_LENET5, "method": "deephunter", "model": LENET5, "evaluations": 5_000_000}
    run = command("generate", settings, folder / "run")
    done, seconds = np.array(
        [(point["evaluations"], point["seconds"]) for point in run.summary["timeline"]]
    ).T
    rates = 500_000 / np.diff(np.interp(np.arange(11) * 500_000, done, seconds))
    print_row(
        [
            "5 million, by tenths",
            f"{', '.join(f'{rate:,.0f}' for rate in rates)} mutants/s; peak {run.peak:.2f} GB",
        ]
    )


def _results(method: str, model: Path, settings: dict[str, Any], repeats: int) -> str:
    runs = [jaxcov.generate(method, model, seed=seed, **settings).summary for seed in range(repeats)]
    alone = runs[0]["timeline"][0]["covered"][0] / runs[0]["coverage"][0]["total"]
    figures = [(100 * run["coverage"][0]["value"], run["findings"], run["failing_seeds"]) for run in runs]
    rate = max(run["evaluations"] / run["seconds"]["search"] for run in runs)
    seeds = runs[0]["seeds"] - runs[0]["already_failing"]
    return (
        "{:.2f} / {:,.0f} / {:,.0f}".format(*np.mean(figures, axis=0))
        + f"; {seeds:,} seeds alone {alone:.2%}; {rate:,.0f}/s"
    )


def _paper(folder: Path) -> None:
    profile = jaxcov.profile(LENET5, MNIST)
    for (method, scheduler), published in _PUBLISHED.items():
        for grouping in ("paper", "code"):
            settings = {**_LENET5, "profile": profile, "scheduler": scheduler, "grouping": grouping}
            # The schedulers that follow the newest entry need to see it at once.
            settings |= {"round_size": 20} if scheduler in ("tensorfuzz", "deeptest") else {}
            ours = _results(method, LENET5, settings, _REPEATS.value)
            print_row([f"{method}, {scheduler}, {grouping}", f"{ours}; published {published}"])


def _resnet20(folder: Path) -> None:
    for method in ("deephunter", "random"):
        print_row(
            [f"ResNet-20, {method}", _results(method, RESNET20, {**_RESNET20, "evaluations": 20_000}, 1)]
        )


def main(argv: Sequence[str]) -> None:
    jobs = {"speed": _speed, "long": _long, "paper": _paper, "resnet20": _resnet20}
    run_jobs(argv, _JOBS.value, jobs)


if __name__ == "__main__":
    app.run(main)
