"""Times coverage beside PyTorch and dnn-tip: python -m experiments.benchmarks.coverage [--jobs=lenet5,dsa]

Each side runs in processes of its own, in turn, and gets its best of `--repeats`.
"""

import contextlib
import io
import operator
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags

import jaxcov
from experiments.assets import CIFAR, CIFAR_SCALING, IMAGENET, IMAGENET_SCALING, LENET5, MNIST, RESNET20
from experiments.benchmarks.harness import apart, begin, command, fastest, print_row, yardstick
from experiments.benchmarks.workloads import FIVE
from jaxcov.importers.live import call_factory
from jaxcov.planning.inputs import load_inputs


class Job(NamedTuple):
    model: str
    data: Path
    rows: str
    profile_rows: str
    settings: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    criteria: Sequence[str] = FIVE


_RESNET20 = {**CIFAR_SCALING, "exclude_layers": "batch|activation"}
_PHOTOS = (IMAGENET, "0:40", "0:20", IMAGENET_SCALING)
JOBS = {
    "lenet5": Job(str(LENET5), MNIST, "0:10000", "0:5000"),
    "lenet5_small": Job(str(LENET5), MNIST, "3000:3500", "0:5000"),
    "lenet5_large": Job(str(LENET5), MNIST, "0:60000", "0:5000", {"split": "train"}),
    "resnet20": Job(str(RESNET20), CIFAR, "0:500", "0:500", _RESNET20),
    "resnet50": Job("experiments.modules:resnet50", *_PHOTOS),
    "resnet18": Job("experiments.modules:resnet18", *_PHOTOS),
    "mobilenet": Job("experiments.modules:mobilenet", *_PHOTOS),
    "convnet": Job("experiments.modules:convnet", MNIST, "0:10000", "0:2000"),
    "lstm": Job("experiments.modules:lstm", MNIST, "0:10000", "0:2000"),
    "transformer": Job("experiments.modules:transformer", MNIST, "0:2000", "0:500"),
    "dsa": Job(str(LENET5), MNIST, "0:10000", "0:60000", criteria=["dsa"]),
    "lsa": Job(str(LENET5), MNIST, "0:10000", "0:60000", criteria=["lsa"]),
}
_EXTRAS = ("memory", "imagenet")

_JOBS = flags.DEFINE_list("jobs", [*JOBS, *_EXTRAS], "The jobs to run.")
_REPEATS = flags.DEFINE_integer("repeats", 5, "Timed runs of each side.", lower_bound=1)

_HEADER = (
    "job", "peer inputs/s", "API inputs/s", "ratio", "CLI inputs/s", "ratio", "covered (peer)",
    "compile s, cold / cached", "start-up and load s", "peak GB",
)  # fmt: skip


def _loaded(job: Job) -> tuple[jaxcov.Model, np.ndarray, np.ndarray, dict[str, Any]]:
    """The model, the test and training arrays, and the settings that remain."""
    inputs = load_inputs([job.model], job.data, None, {"rows": job.rows, **job.settings}, judged=False)
    (model,) = inputs.models
    train = jaxcov.load_data(
        job.data, training=True, rows=job.profile_rows, input_shape=model.graph.input_shape
    )
    settings = {key: value for key, value in job.settings.items() if key == "exclude_layers"}
    return model, inputs.data.take(slice(None)), train.take(slice(None)), settings


def _pytorch(job: Job, repeats: int) -> tuple[float, int]:
    import torch

    from experiments.benchmarks.torch_coverage import TorchCoverage, hooked
    from experiments.benchmarks.torch_nets import torch_net

    model, *arrays, settings = _loaded(job)
    inputs = load_inputs([model], arrays[0], None, settings, judged=False)
    (subject,) = inputs.subjects
    view: Any = inputs.inferred.domain.view
    test, train = (torch.tensor(np.asarray(subject.preprocess(view(x)), np.float32)) for x in arrays)
    if ":" in job.model:
        layers = hooked(call_factory(job.model)[0], subject.layers)
        test, train = (x.movedim(-1, 1) if model.graph.channels_first else x for x in (test, train))
    else:
        net = torch_net(subject.replace(divide=1.0))

        def layers(x: torch.Tensor) -> list[torch.Tensor]:
            return net(x).neurons()

    cover, batches = TorchCoverage(layers, train), (1, 4, 16) if len(test) < 100 else (32, 128, 512)
    seconds = {batch: fastest(lambda batch=batch: cover(test, batch), 1) for batch in batches}  # type: ignore[misc]
    batch = min(seconds, key=seconds.__getitem__)
    return len(test) / min(seconds[batch], fastest(lambda: cover(test, batch), repeats)), cover(test, batch)


def _dnn_tip(job: Job) -> tuple[float, int]:
    """From neuron values that are ready, with its own fit and one run."""
    from dnn_tip import surprise

    model, test, train, _ = _loaded(job)
    (z, predicted), (known, seen) = (
        (*made.vectors.values(), made.predicted) for made in (jaxcov.profile(model, x) for x in (test, train))
    )

    def likelihood(rows: np.ndarray, _: object) -> Any:
        # It fails on a singular covariance, so it gets the rule that drops constant neurons in another form.
        return surprise.LSA(rows.astype(float), max_features=int((rows.var(axis=0) >= 1e-5).sum()))

    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if job.criteria == ["dsa"]:
            values, upper = surprise.DSA(known, seen)(z, predicted), 2
        else:
            by_class = surprise.MultiModalSA.build_by_class(known, seen, likelihood)
            values, upper = by_class(z, predicted, num_threads=2), 2000
    rate = len(test) / (time.perf_counter() - start)
    return rate, surprise.SurpriseCoverageMapper(1000, upper).get_coverage_profile(values).any(axis=0).sum()


def _api(job: Job, repeats: int, saved: Path) -> float:
    model, test, train, settings = _loaded(job)
    (profile := jaxcov.profile(model, train, **settings)).save(saved)
    seconds = fastest(lambda: jaxcov.measure(model, test, job.criteria, profile=profile, **settings), repeats)
    return len(test) / seconds


def _rate(summary: dict[str, Any]) -> float:
    seconds = summary["seconds"]
    return summary["seeds"] / (seconds["total"] - seconds["load"] - seconds["compile"])


def _compare(name: str, repeats: int, folder: Path) -> None:
    job, profile = JOBS[name], folder / "profile"
    if name in ("lenet5", "resnet20"):
        peer, theirs = operator.itemgetter("rate", "kmnc")(yardstick(f"coverage_{name}"))
    else:
        peer, theirs = apart(_pytorch, job, repeats) if job.criteria == FIVE else apart(_dnn_tip, job)
    api = apart(_api, job, repeats, profile)
    settings = {"model": job.model, "data": job.data, "rows": job.rows, "criterion": list(job.criteria)}
    settings |= {"profile": profile, "min_accuracy": 0, **job.settings}
    cold, *warm = (command("coverage", settings, folder / str(run)) for run in range(min(repeats, 3) + 1))
    best = max(warm, key=lambda run: _rate(run.summary))
    seconds, ours = best.summary["seconds"], best.summary["coverage"][job.criteria == FIVE]["covered"]
    rates = (text for rate in (api, _rate(best.summary)) for text in (f"{rate:,.1f}", f"{rate / peer:.2f}"))
    compiling = f"{cold.summary['seconds']['compile']:.1f} / {seconds['compile']:.1f}"
    waiting = f"{best.seconds - seconds['total'] + seconds['load']:.1f}"
    print_row(
        [name, f"{peer:,.1f}", *rates, f"{ours:,} ({theirs:,})", compiling, waiting, f"{cold.peak:.2f}"]
    )


def _save_shifted(path: Path, copies: int) -> None:
    x = jaxcov.load_data(MNIST, split="train").x
    np.save(path, np.concatenate([np.roll(x, divmod(n, 3), (1, 2)) for n in range(copies)]))


def _memory(folder: Path) -> None:
    """Every kind of state, and a ranking, on a mapped file and on ten times as much."""
    settings = {"model": LENET5, "profile": MNIST}
    for copies in (1, 10):
        apart(_save_shifted, data := folder / f"{copies}.npy", copies)  # or its memory would count as theirs
        for name, criteria in {
            "coverage": [*FIVE, "tknp", "cluster", "nlc", "lsa"],
            "prioritize": ["nc:t=0.5"],
        }.items():
            run = command(name, {**settings, "data": data, "criterion": criteria}, folder / f"{name}{copies}")
            print(
                f"{name} of {run.summary['seeds']:,} rows: {run.seconds:.1f} s in all, peak {run.peak:.2f} GB"
            )


def _imagenet(folder: Path) -> None:
    models = [JOBS[name].model for name in ("resnet50", "resnet18")]
    run = command(
        "generate", {"model": models, "data": IMAGENET, "steps": 10, **IMAGENET_SCALING}, folder / "run"
    )
    counts = ", ".join(f"{run.summary[key]} {key}" for key in ("findings", "already_failing", "evaluations"))
    print(
        f"DeepXplore on ResNet-50 and ResNet-18: {counts}; {run.summary['seconds']}; peak {run.peak:.2f} GB"
    )
    if not jaxcov.replay(folder / "run").ok:
        raise RuntimeError("the findings do not replay")


def main(argv: Sequence[str]) -> None:
    begin(argv, _JOBS.value, [*JOBS, *_EXTRAS], _HEADER)
    for name in _JOBS.value:
        with tempfile.TemporaryDirectory() as folder:
            if name in JOBS:
                _compare(name, _REPEATS.value, Path(folder))
            else:
                {"memory": _memory, "imagenet": _imagenet}[name](Path(folder))


if __name__ == "__main__":
    app.run(main)
