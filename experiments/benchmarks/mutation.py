"""Mutant scoring beside PyTorch: python -m experiments.benchmarks.mutation [--jobs=speed]"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

import jaxcov
from experiments.assets import CIFAR, CIFAR_SCALING, LENET5, MNIST, RESNET20, STELLAR_LSTM
from experiments.benchmarks.harness import apart, command, fastest, print_row, run_jobs, yardstick

# Each with its rows and mutants. None of these was tuned to.
_MODULES = {"convnet": (1000, 60), "mlp": (10_000, 120), "mobilenet": (48, 28)}

_JOBS = flags.DEFINE_list("jobs", ["speed", "sizes", "modules", "many", "operators"], "The jobs to run.")
_REPEATS = flags.DEFINE_integer("repeats", 3, "Runs of each side.", lower_bound=1)


def _api(rows: int, mutants: int, repeats: int) -> float:
    model, data = jaxcov.load_model(LENET5), jaxcov.load_data(MNIST, rows=f"0:{rows}")
    return (
        rows
        * mutants
        / fastest(
            lambda: jaxcov.mutate(model, data, operators="gf", mutants=mutants, task="classes"), repeats
        )
    )


def _cli(folder: Path, rows: int, mutants: int, repeats: int) -> tuple[float, str]:
    """The rate of making and scoring the mutants, and the rest of the time."""
    settings = {"model": LENET5, "data": MNIST, "rows": f"0:{rows}", "operators": "gf", "mutants": mutants}
    cold, *warm = (
        command("mutate", settings, folder / f"{rows}-{mutants}" / str(run)) for run in range(repeats + 1)
    )
    best = min(warm, key=lambda run: run.summary["seconds"]["score"])
    seconds = best.summary["seconds"]
    rest = (
        f"compiling {cold.summary['seconds']['compile']:.1f} s cold and {seconds['compile']:.1f} s cached; "
        f"{best.seconds - seconds['compile'] - seconds['score']:.1f} s more; "
        f"peak {max(cold.peak, best.peak):.2f} GB"
    )
    return rows * mutants / seconds["score"], rest


def _speed(folder: Path) -> None:
    peer, api = yardstick("mutation_lenet5")["rate"], apart(_api, 1000, 250, _REPEATS.value)
    rate, rest = _cli(folder, 1000, 250, _REPEATS.value)
    print_row(["yardstick", f"{peer:,.0f} mutant-inputs/s"])
    print_row(["API, a whole call", f"{api:,.0f}/s, {api / peer:.2f}x"])
    print_row(["CLI, making and scoring", f"{rate:,.0f}/s, {rate / peer:.2f}x; {rest}"])


def _sizes(folder: Path) -> None:
    for rows, mutants in ((100, 25), (100, 2500), (10_000, 250)):
        api, (rate, rest) = apart(_api, rows, mutants, 2), _cli(folder, rows, mutants, 1)
        print_row([f"{mutants:,} mutants on {rows:,} rows", f"API {api:,.0f}/s; CLI {rate:,.0f}/s; {rest}"])


def _module_case(name: str) -> tuple[Any, np.ndarray, int]:
    from experiments import modules

    (module, example), (rows, mutants) = getattr(modules, name)(), _MODULES[name]
    return module, np.random.default_rng(0).random((rows, *example.shape[1:]), np.float32), mutants


def _module_api(name: str, repeats: int) -> float:
    module, x, mutants = _module_case(name)
    model, data = jaxcov.load_model(module, x[:1]), jaxcov.load_data(x)
    return (
        len(x)
        * mutants
        / fastest(lambda: jaxcov.mutate(model, data, operators="gf", mutants=mutants), repeats)
    )


def _module_peer(name: str) -> float:
    """The yardstick's way for any `nn.Sequential`, at the best of its batch sizes."""
    import torch

    module, x, mutants = _module_case(name)
    inputs = torch.from_numpy(x).contiguous(
        memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format
    )
    sites = [
        index for index, layer in enumerate(module) if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)
    ]

    def run(batch: int) -> None:
        cached = inputs.split(batch)
        for start, stop in zip(sites, [*sites[1:], len(module)], strict=True):
            weight, tail = module[start].weight, module[start:]
            original = weight.clone()
            for _ in range(mutants // len(sites)):
                weight.copy_(original + 0.2 * torch.randn_like(original) * (torch.rand_like(original) < 0.01))
                torch.cat([tail(each).argmax(1) for each in cached]).unique()
            weight.copy_(original)
            cached = tuple(module[start:stop](each) for each in cached)

    with torch.inference_mode():
        sizes = [batch for batch in (8, 32, 128, 512, 2048) if len(x) / 100 < batch <= len(x)]
        return len(x) * mutants / min(fastest(functools.partial(run, batch), 1) for batch in sizes)


def _modules(folder: Path) -> None:
    for name in _MODULES:
        peer, api = apart(_module_peer, name), apart(_module_api, name, 2)
        print_row([name, f"peer {peer:,.0f}/s; API {api:,.0f}/s, {api / peer:.2f}x"])


def _run(folder: Path, title: str, settings: dict[str, Any]) -> None:
    run = command("mutate", settings, folder / title / "run")
    seconds, mutants = run.summary["seconds"], run.summary["mutants"]
    rest = (
        f"compiling {seconds['compile']:.1f} s cold; "
        f"reducing {seconds['reduce']:.1f} s; peak {run.peak:.2f} GB"
    )
    print_row(
        [f"{title}, {mutants:,} mutants", f"{run.summary['evaluations'] / seconds['score']:,.0f}/s; {rest}"]
    )


def _many(folder: Path) -> None:
    settings = {"model": LENET5, "data": MNIST, "operators": "gf,ws,neb,nai,ns"}
    for method, mutants, rows in (
        ("deepkernel", 200, 1000),
        ("deepkernel", 2000, 1000),
        ("probe", 2000, 10_000),
    ):
        own = {"reduce": method, "mutants": mutants, "rows": f"0:{rows}"}
        _run(folder, f"{method} of {mutants:,} each on {rows:,} rows", settings | own)


def _operators(folder: Path) -> None:
    _run(folder, "LeNet-5", {"model": LENET5, "data": MNIST, "rows": "0:1000"})
    _run(folder, "ResNet-20", {"model": RESNET20, "data": CIFAR, "mutants": 20, **CIFAR_SCALING})
    _run(
        folder, "DeepStellar's LSTM", {"model": STELLAR_LSTM, "data": MNIST, "rows": "0:1000", "mutants": 20}
    )


def main(argv: Sequence[str]) -> None:
    jobs = {"speed": _speed, "sizes": _sizes, "modules": _modules, "many": _many, "operators": _operators}
    run_jobs(argv, _JOBS.value, jobs)


if __name__ == "__main__":
    app.run(main)
