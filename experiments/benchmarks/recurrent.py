"""The recurrent methods' speed and memory: python -m experiments.benchmarks.recurrent [--jobs=coverage]"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

import jaxcov
from experiments.assets import MNIST, STELLAR_LSTM, TESTRNN_LSTM
from experiments.benchmarks.harness import apart, command, fastest, print_row, run_jobs, yardstick
from experiments.benchmarks.workloads import CHAIN
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder

_FUZZERS: dict[str, dict[str, Any]] = {
    "deepstellar": {"model": STELLAR_LSTM},
    "testrnn, random": {"model": TESTRNN_LSTM, "generation": "random"},
    "testrnn, targeted": {"model": TESTRNN_LSTM},
}

_JOBS = flags.DEFINE_list("jobs", ["coverage", "fuzz", "memory"], "The jobs to run.")
_REPEATS = flags.DEFINE_integer("repeats", 3, "Runs of each side.", lower_bound=1)


def _measuring(chain: Path, split: str, rows: str, repeats: int) -> float:
    model, data = jaxcov.load_model(STELLAR_LSTM), jaxcov.load_data(MNIST, split=split, rows=rows)
    profile = jaxcov.load_abstraction(chain)
    return len(data) / fastest(lambda: jaxcov.measure(model, data, CHAIN, profile=profile), repeats)


def _on_noise(chain: Path, repeats: int) -> float:
    """No two of these inputs begin alike, as MNIST's do with their blank rows."""
    model, profile = jaxcov.load_model(STELLAR_LSTM), jaxcov.load_abstraction(chain)
    x = np.random.default_rng(0).integers(256, size=(10_000, 28, 28), dtype=np.uint8)
    return len(x) / fastest(lambda: jaxcov.measure(model, x, CHAIN, profile=profile), repeats)


def _coverage(folder: Path) -> None:
    jaxcov.abstract(STELLAR_LSTM, MNIST, rows="0:2000").save(chain := folder / "chain.npz")
    print_row(
        ["BSCov and BTCov, 10,000 rows of noise", f"API {apart(_on_noise, chain, _REPEATS.value):,.0f}/s"]
    )
    for split, rows in (("test", "0:10000"), ("test", "0:1000"), ("train", "0:60000")):
        peer, api = yardstick("deepstellar")["rate"], apart(_measuring, chain, split, rows, _REPEATS.value)
        settings = {"model": STELLAR_LSTM, "data": MNIST, "split": split, "rows": rows}
        settings |= {"profile": chain, "criterion": CHAIN}
        cold, *warm = (
            command("coverage", settings, folder / f"{rows}-{n}") for n in range(_REPEATS.value + 1)
        )
        times = [run.summary["seconds"] for run in warm]
        cli = cold.summary["seeds"] / min(2 * each["total"] - sum(each.values()) for each in times)
        print_row(
            [
                f"BSCov and BTCov, rows {rows}",
                f"yardstick {peer:,.0f}/s; API {api:,.0f}/s, {api / peer:.2f}x; "
                f"CLI {cli:,.0f}/s, {cli / peer:.2f}x; "
                f"compiling {cold.summary['seconds']['compile']:.1f} s cold "
                f"and {times[-1]['compile']:.1f} s cached",
            ]
        )


def _fuzzing(method: str, settings: dict[str, Any], repeats: int) -> float:
    model, criteria = jaxcov.load_model(settings.pop("model")), settings.pop("criterion")
    data, profile = (
        jaxcov.load_data(MNIST, rows="0:100"),
        jaxcov.profile(model, MNIST, criteria, rows="0:2000"),
    )
    return 100_000 / fastest(
        lambda: jaxcov.generate(method, model, data, profile=profile, **settings), repeats
    )


def _fuzz(folder: Path) -> None:
    print_row(["yardstick", f"{yardstick('deepstellar')['rate']:,.0f} inputs/s"])
    for name, own in _FUZZERS.items():
        method = name.partition(",")[0]
        settings = own | {"method": method, "data": MNIST, "rows": "0:100", "profile_rows": "0:2000"}
        cold, warm = (command("generate", settings, folder / f"{name}-{n}").summary for n in range(2))
        api = apart(_fuzzing, method, own | {"criterion": warm["settings"]["criterion"]}, 1)
        compiling = f"{cold['seconds']['compile']:.1f} s cold and {warm['seconds']['compile']:.1f} s cached"
        rate = 100_000 / min(run["seconds"]["search"] for run in (cold, warm))
        print_row(
            [name, f"API, a whole call, {api:,.0f}/s; CLI, the search, {rate:,.0f}/s; compiling {compiling}"]
        )


def _wide(folder: Path) -> None:
    """DeepSpeech 0.1.1's recurrent layer, with random weights, and 100 inputs of 200 frames."""
    net, rng = GraphBuilder((200, 494)), np.random.default_rng(0)
    dense = net.add("dense", ops.Dense(2048), activation="relu")
    sides = [
        net.add(side, ops.Recurrent("lstm", 2048, "sequence", reverse=side == "back"), dense)
        for side in ("on", "back")
    ]
    net.add("both", ops.Concatenate(), *sides)
    net.add("letters", ops.Dense(29))
    params: Any = {
        layer: {name: rng.standard_normal(w.shape, np.float32) / 50 for name, w in weights.items()}
        for layer, weights in net.graph().weights.items()
    }
    jaxcov.save_model(jaxcov.Model(net.graph(), params, task="ctc"), folder / "wide.safetensors")
    x = rng.standard_normal((110, 200, 494), np.float32)
    np.savez(folder / "wide.npz", x_train=x[:100], x_test=x[100:])


def _memory(folder: Path) -> None:
    apart(_wide, folder)
    jobs = {
        "60,000 MNIST sequences": (STELLAR_LSTM, MNIST),
        "a 4,096-wide state, 20,000 steps": (folder / "wide.safetensors", folder / "wide.npz"),
    }
    for number, (name, (model, data)) in enumerate(jobs.items()):
        run = command("coverage", {"model": model, "data": data, "criterion": CHAIN}, folder / str(number))
        print_row(
            [f"Abstraction of {name}", f"{run.summary['seconds']['profile']:.1f} s; peak {run.peak:.2f} GB"]
        )


def main(argv: Sequence[str]) -> None:
    jobs = {"coverage": _coverage, "fuzz": _fuzz, "memory": _memory}
    run_jobs(argv, _JOBS.value, jobs)


if __name__ == "__main__":
    app.run(main)
