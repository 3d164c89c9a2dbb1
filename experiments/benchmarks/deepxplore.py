"""Times DeepXplore beside batched PyTorch: python -m experiments.benchmarks.deepxplore [--jobs=occl,pdf]

Each side runs in processes of its own, in turn, and gets its best of `--repeats`.
"""

import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

import jaxcov
from experiments.assets import LENETS, MNIST
from experiments.benchmarks.harness import Command, apart, begin, command, print_row, yardstick
from experiments.benchmarks.jobs import JOBS, Job
from jaxcov.planning.plan import make_plan

_JOBS = flags.DEFINE_list("jobs", [*JOBS, "memory"], "The jobs to run.")
_REPEATS = flags.DEFINE_integer("repeats", 3, "Timed runs of each side.", lower_bound=1)

_HEADER = (
    "job", "PyTorch seeds/s", "API seeds/s", "ratio", "CLI seeds/s", "ratio", "findings (PyTorch)",
    "evaluations (PyTorch)", "compile s, cold / cached", "start-up s",
)  # fmt: skip


def _pytorch(name: str, models: Sequence[str], repeats: int) -> dict[str, Any]:
    from experiments.benchmarks.torch_search import TorchSearch

    job = JOBS[name]
    search = TorchSearch(make_plan("deepxplore", models, job.data, None, job.settings))
    results = [search.timed(batch) for batch in job.batches]
    batch = max(results, key=lambda result: result["rate"])["batch"]
    return max(
        [*results, *(search.timed(batch) for _ in range(repeats - 1))], key=lambda result: result["rate"]
    )


def _api(name: str, models: Sequence[str], repeats: int, folder: Path) -> float:
    """Seeds a second by the wall clock, over a whole call that loads, searches and saves."""
    job, rates = JOBS[name], []
    for repeat in range(repeats + 1):
        start = time.perf_counter()
        run = jaxcov.generate("deepxplore", models, job.data, out=folder / f"api{repeat}", **job.settings)
        rates.append(run.summary["seeds"] / (time.perf_counter() - start))
    return max(rates[1:])


def _cli(job: Job, models: Sequence[str], out: Path) -> Command:
    return command("generate", {"data": job.data, "model": list(models), **job.settings}, out)


def _rate(summary: dict[str, Any]) -> float:
    return summary["seeds"] / (summary["seconds"]["total"] - summary["seconds"]["compile"])


def _prepare(name: str, folder: Path) -> Sequence[str]:
    return JOBS[name].models(folder)


def _rows(name: str, repeats: int, folder: Path) -> Iterator[Sequence[str]]:
    models = apart(_prepare, name, folder)
    peers = {}
    if name == "occl":
        peers["occl, yardstick"] = (result := yardstick("deepxplore")) | {"evaluations": result["seed_steps"]}
    peers[name] = apart(_pytorch, name, models, repeats)
    api = apart(_api, name, models, repeats, folder)
    cold, *warm = (_cli(JOBS[name], models, folder / f"cli{repeat}") for repeat in range(repeats + 1))
    summary, wall, _ = max(warm, key=lambda result: _rate(result[0]))
    if not jaxcov.replay(folder / "cli0").ok:
        raise RuntimeError(f"the findings of {name} do not replay")
    for label, peer in peers.items():
        yield (
            label,
            f"{peer['rate']:,.1f}",
            *(
                text
                for rate in (api, _rate(summary))
                for text in (f"{rate:,.1f}", f"{rate / peer['rate']:.2f}")
            ),
            f"{summary['findings']:,} ({peer['found']:,})",
            f"{summary['evaluations']:,} ({peer['evaluations']:,})",
            f"{cold[0]['seconds']['compile']:.1f} / {summary['seconds']['compile']:.1f}",
            f"{wall - summary['seconds']['total']:.1f}",
        )


def _memory(folder: Path) -> None:
    for seeds in (6_000, 60_000):
        settings = JOBS["occl"].settings | {"split": "train", "rows": f"0:{seeds}"}
        summary, _, peak = _cli(Job(lambda _: LENETS, MNIST, settings), LENETS, folder / str(seeds) / "run")
        print(
            f"occl on {seeds:,} training seeds: {_rate(summary):,.0f} seeds/s, peak memory {peak:.2f} GB",
            flush=True,
        )


def main(argv: Sequence[str]) -> None:
    begin(argv, _JOBS.value, [*JOBS, "memory"], _HEADER)
    for name in _JOBS.value:
        with tempfile.TemporaryDirectory() as folder:
            if name == "memory":
                _memory(Path(folder))
            else:
                for row in _rows(name, _REPEATS.value, Path(folder)):
                    print_row(row)


if __name__ == "__main__":
    app.run(main)
