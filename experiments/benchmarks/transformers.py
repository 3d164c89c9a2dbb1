"""Times DistilBERT and ViT beside PyTorch, and two audits: python -m experiments.benchmarks.transformers

Each side runs in a process of its own, in turn. PyTorch gets its best batch size, and each its best run.
"""

import functools
import math
import resource
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import jaxcov
from experiments.assets import ASSETS, IMAGENET
from experiments.benchmarks.harness import apart, command, print_row, run_jobs
from experiments.benchmarks.workloads import FIVE
from jaxcov.backends.compiling import on_device
from jaxcov.backends.execution import ExecutionOptions
from jaxcov.backends.kernel_cache import configure_cache, make_cache_settings
from jaxcov.backends.streaming import Pass, Stream
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.binding.bound_model import BoundModel
from jaxcov.planning.inputs import load_inputs

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SST2 = ASSETS / "data/sst2/dev.tsv"
_COVERAGE, _GRADIENTS = "coverage", "input gradients"
_PROFILED = 4  # rows, which give KMNC its ranges
_BLOCKS = r"^block\d"


class Workload(NamedTuple):
    model: str
    data: Path
    rows: dict[str, int]  # by job
    batches: tuple[int, ...]  # that PyTorch tries


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    result: float  # sections covered, or the gradients' norm, which shows that both sides did the same
    peak: float  # the process's memory so far, in GB


_WORKLOADS = {
    "distilbert": Workload(DISTILBERT, SST2, {_COVERAGE: 288, _GRADIENTS: 96}, (8, 24, 48)),
    "vit": Workload("google/vit-base-patch16-224", IMAGENET, {_COVERAGE: 16, _GRADIENTS: 8}, (1, 4)),
}
_AUDITS = {
    "audit_distilbert": {"model": f"hf:{DISTILBERT}", "data": SST2, "rows": "0:200"},
    "audit_resnet50": {"model": "hf:microsoft/resnet-50", "data": IMAGENET},
}

_JOBS = flags.DEFINE_list("jobs", [*_WORKLOADS, *_AUDITS], "The jobs to run.")
_REPEATS = flags.DEFINE_integer("repeats", 2, "Timed runs of each side.", lower_bound=1)
_SCALE = flags.DEFINE_float("scale", 1.0, "Multiplies the numbers of rows.", lower_bound=0.25)


def _time(job: Callable[[], float]) -> Timing:
    wall, cpu = time.perf_counter(), time.process_time()
    result = job()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return Timing(time.perf_counter() - wall, time.process_time() - cpu, result, peak)


class _GradientPass(Pass):
    """Outputs the L1 norm of the first logit's gradient, from the model as a gradient search runs it."""

    subject: BoundModel

    def observe(self, batch: Any) -> Any:
        x, embedding = batch.astype(jnp.float32), self.subject.graph.embedding
        if embedding:
            nudge = jnp.zeros((len(x), *embedding.shape))
            gradient = jax.grad(lambda nudge: self.subject(x, nudge=nudge).logits[:, 0].sum())(nudge)
        else:  # by the normalised pixels, as PyTorch takes it
            gradient = jax.grad(lambda x: self.subject(x).logits[:, 0].sum())(x)
            gradient *= self.subject.divide * self.subject.std[None]
        return jnp.abs(gradient).reshape(len(x), -1).sum(axis=1)


def _run_jaxcov(work: Workload, repeats: int) -> tuple[dict[str, Timing], np.ndarray]:
    """Returns the best timing of each job, and the rows as PyTorch takes them."""
    configure_cache(make_cache_settings())
    inputs = load_inputs([f"hf:{work.model}"], work.data, None, {})
    (model,), (subject,), domain = inputs.models, inputs.subjects, inputs.inferred.domain
    x = inputs.data.take(np.arange(max(work.rows.values())) % len(inputs.data))
    profile = jaxcov.profile(model, x[:_PROFILED], layers=_BLOCKS)

    def cover() -> float:
        results = jaxcov.measure(model, x[: work.rows[_COVERAGE]], FIVE, profile=profile, layers=_BLOCKS)
        return results[1].covered

    def best(job: Callable[[], float]) -> Timing:
        return min([_time(job) for _ in range(repeats + 1)][1:])

    timings, rows = {_COVERAGE: best(cover)}, domain.pack(x[: work.rows[_GRADIENTS]])
    execution = ExecutionOptions().resolve(default_batch_size([subject], len(rows)))
    stream = Stream(
        _GradientPass(on_device(subject.lowered(execution.batch_size))), rows, execution, len(rows)
    )
    timings[_GRADIENTS] = best(lambda: float(stream.collect(rows.__getitem__, len(rows)).sum()))
    fed = np.asarray(subject.preprocess(jnp.asarray(domain.view(x))), np.float32)
    return timings, fed.astype(int) if subject.graph.vocabulary else np.moveaxis(fed, -1, 1).copy()


def _run_pytorch(work: Workload, rows: np.ndarray, repeats: int) -> dict[str, Timing]:
    import torch

    from experiments.benchmarks.torch_transformers import TorchTransformer

    net, x = TorchTransformer(work.model, reads_text=rows.ndim == 2), torch.from_numpy(rows)

    def best(name: str, job: Callable[[Any, int], float]) -> Timing:
        job(x[:1], 1)
        runs = {size: functools.partial(job, x[: work.rows[name]], size) for size in work.batches}
        first, size = min((_time(run), size) for size, run in runs.items())
        return min([first, *(_time(runs[size]) for _ in range(repeats - 1))])

    # The gradients come first, since the hooks that read the neurons stay on the module.
    timings = {_GRADIENTS: best(_GRADIENTS, net.sum_gradients)}
    return timings | {_COVERAGE: best(_COVERAGE, net.make_coverage(x[:_PROFILED]))}


def _compare(name: str, _: Path) -> None:
    work = _WORKLOADS[name]
    work = work._replace(rows={job: math.ceil(_SCALE.value * rows) for job, rows in work.rows.items()})
    timings, x = apart(_run_jaxcov, work, _REPEATS.value)
    peers = apart(_run_pytorch, work, x, _REPEATS.value)
    for job, rows in work.rows.items():
        own, peer = timings[job], peers[job]
        print_row(
            [
                f"{name}, {job}, {rows} rows",
                f"PyTorch {rows / peer.seconds:.1f}/s; jaxcov {rows / own.seconds:.1f}/s, "
                f"{peer.seconds / own.seconds:.2f}x ({peer.cpu_seconds / own.cpu_seconds:.2f}x by CPU time); "
                f"result {own.result:,.0f} (PyTorch {peer.result:,.0f}); peak {own.peak:.2f} GB",
            ]
        )


def _audit(name: str, folder: Path) -> None:
    """A short audit fills the caches, and the one that is timed then searches for its usual 60 seconds."""
    command("audit", _AUDITS[name] | {"evaluations": 1}, folder / "cold")
    run = command("audit", _AUDITS[name], folder / "warm")
    summary = run.summary
    print_row(
        [
            name,
            f"{run.seconds:.0f} s in all, of which the search {summary['seconds']['search']:.0f} s; "
            f"{summary['evaluations']:,} evaluations; {summary['findings']} findings; peak {run.peak:.2f} GB",
        ]
    )


def main(argv: Sequence[str]) -> None:
    jobs = {name: functools.partial(_compare, name) for name in _WORKLOADS}
    run_jobs(argv, _JOBS.value, jobs | {name: functools.partial(_audit, name) for name in _AUDITS})


if __name__ == "__main__":
    app.run(main)
