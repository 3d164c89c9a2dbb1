"""What a skilled PyTorch user would write for each job: batched, with finished seeds dropped.

python -m experiments.benchmarks.yardstick [--jobs=deepxplore] [--device=cuda] [--compile] [--size=10]

It prints one JSON line for each job, for its best batch size. `rate` is `unit`s a second. jaxcov reads the
models' files, and takes no part in what is timed.
"""

import functools
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import torch
import torch.nn.functional as F
from absl import app, flags
from torch import Tensor

import jaxcov
from experiments.assets import CIFAR_SCALING
from experiments.benchmarks.torch_coverage import Fuse, Sections, TorchCoverage, eager
from experiments.benchmarks.torch_nets import Net, make_lstm, make_net, to_tensor
from experiments.benchmarks.workloads import (
    MUTANTS,
    RESNET_EXCLUDED,
    SEEDS,
    WORKLOADS,
    Files,
    load_test,
    load_training,
)
from jaxcov.backends.batches import reuse_scratch

Job = Callable[[int], dict[str, int]]  # from a batch size to the `work` done, and other counts

_CPU_BATCHES, _GPU_BATCHES = (32, 128, 512), (1024, 4096, 20_480)


class Bench(NamedTuple):
    """Where a job runs, and on what."""

    files: Files = Files()
    device: str = "cpu"
    fuse: Fuse = eager

    def load_net(self, spec: str, excluded: str | None = None) -> Net:
        model = jaxcov.load_model(spec)
        return make_net(model.graph, model.params, model.graph.neurons(None, excluded), self.device)

    def load_lstm(self) -> Net:
        model = jaxcov.load_model(self.files.lstm)
        return make_lstm(model.graph, model.params, self.device)

    def upload(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def load_training_digits(self, rows: int) -> Tensor:
        return self.upload(load_training(self.files.mnist, rows))[..., None] / 255

    def load_test_digits(self, rows: int) -> tuple[Tensor, Tensor]:
        x, y = map(self.upload, load_test(self.files.mnist, rows))
        return x[..., None] / 255, y.long()

    def standardize(self, photos: Tensor) -> Tensor:
        return (photos - self.upload(CIFAR_SCALING["mean"])) / self.upload(CIFAR_SCALING["std"])


def to_8bit(x: Tensor) -> Tensor:
    return (x.clamp(0, 1) * 255).round() / 255


def _coverage(net: Net, train: Tensor, test: Tensor, fuse: Fuse) -> Job:
    cover = TorchCoverage(lambda x: net(x).neurons(), train, 128, fuse)
    return lambda batch: {"work": len(test), "kmnc": cover(test, batch)}


def coverage_lenet5(bench: Bench, rows: int) -> Job:
    """Raw NC, KMNC, NBC, SNAC and TKNC in one pass."""
    train, test = bench.load_training_digits(5000), bench.load_test_digits(rows)[0]
    return _coverage(bench.load_net(bench.files.lenet5), train, test, bench.fuse)


def coverage_resnet20(bench: Bench, rows: int) -> Job:
    """The same five. Convolutions, sums, the pool and the softmax count as neurons."""
    photos = load_training(bench.files.cifar, 500), load_test(bench.files.cifar, rows)[0]
    train, test = (bench.standardize(bench.upload(x)) for x in photos)
    return _coverage(bench.load_net(bench.files.resnet20, RESNET_EXCLUDED), train, test, bench.fuse)


def deepxplore(bench: Bench, rows: int) -> Job:
    """A 10×10 occlusion, weights of 1 and 0.1, and at most 20 steps of 255 grey levels."""
    trio = [bench.load_net(spec, "before_softmax") for spec in bench.files.trio]
    seeds = bench.load_test_digits(rows)[0]
    mask = torch.zeros_like(seeds[0])
    mask[:10, :10] = 1

    @bench.fuse
    def judge(x: Tensor, picks: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        passes, goal = [net(x) for net in trio], x.new_zeros(())
        votes = torch.stack([each.logits.argmax(1) for each in passes])
        for each, sign, pick in () if last else zip(passes, (-1, 1, 1), picks.unbind(1), strict=True):
            a = torch.cat(each.neurons(), 1)
            goal = goal + sign * each.logits.gather(1, votes[0, :, None]).sum()
            goal = goal + 0.1 * a.gather(1, (pick[:, None] * a.shape[1]).long()).sum()
        return (votes == votes[0]).all(0), goal

    @bench.fuse
    def move(x: Tensor, g: Tensor) -> Tensor:
        return to_8bit(x + g / (g.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-5) * mask)

    def run(batch: int) -> dict[str, int]:
        found = steps = 0
        for x in seeds.split(batch):
            x, picks = x.detach(), torch.rand(len(x), 3, device=bench.device)
            for step in range(21):
                agree, goal = judge(x.requires_grad_(), picks, step == 20)
                left = agree.nonzero()[:, 0]  # the one wait for the device in a step
                found, steps = found + (len(x) - len(left) if step else 0), steps + len(x)
                if step == 20 or not len(left):
                    break
                x, picks = move(x.detach(), torch.autograd.grad(goal, x)[0])[left], picks[left]
        return {"work": len(seeds), "found": found, "seed_steps": steps}

    return run


def _mutate(x: Tensor) -> Tensor:
    """Changes a quarter each by an affine warp, contrast and brightness, blur, and noise."""
    warp, tone, blur, noise = x.permute(0, 3, 1, 2).chunk(4)
    theta = torch.eye(2, 3, device=x.device) + 0.15 * torch.randn(len(warp), 2, 3, device=x.device)
    warp = F.grid_sample(warp, F.affine_grid(theta, list(warp.shape), False), align_corners=False)
    gain, shift = (draw(len(tone), 1, 1, 1, device=x.device) for draw in (torch.rand, torch.randn))
    tone, blur = tone * (0.5 + 0.7 * gain) + 0.05 * shift, F.avg_pool2d(blur, 3, 1, 1)
    return to_8bit(torch.cat([warp, tone, blur, noise + 0.02 * torch.randn_like(noise)])).permute(0, 2, 3, 1)


def fuzz_lenet5(bench: Bench, mutants: int) -> Job:
    """KMNC-guided fuzzing. It is lighter than DeepHunter, since it has no validity rule and no retries."""
    net, (seeds, labels) = bench.load_net(bench.files.lenet5), bench.load_test_digits(SEEDS)
    sections = Sections(lambda x: net(x).neurons(), bench.load_training_digits(5000), 128)

    @bench.fuse
    def assess(parents: Tensor, y: Tensor, seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        result = net(x := _mutate(parents))
        bits = sections.locate(torch.cat(result.neurons(), 1))
        return x, bits, (result.logits.argmax(1) == y) & ~seen[bits].all(1)

    def run(batch: int) -> dict[str, int]:
        batch, size = min(batch, mutants // 4 * 4), SEEDS
        queue, truth = seeds.new_empty(size + mutants, *seeds.shape[1:]), labels.new_empty(size + mutants)
        queue[:size], truth[:size] = seeds, labels
        seen = seeds.new_zeros(sections.count + 1, dtype=torch.bool)
        seen[-1] = True
        for _ in range(mutants // batch):
            parents = torch.randint(size, (batch,), device=bench.device)
            x, bits, novel = assess(queue[parents], y := truth[parents], seen)
            kept = novel.nonzero()[:, 0]
            seen[bits[kept]] = True
            start, size = size, size + len(kept)
            queue[start:size], truth[start:size] = x[kept], y[kept]
        return {"work": mutants // batch * batch, "queued": size}

    return run


def deepstellar(bench: Bench, rows: int) -> Job:
    """State and transition coverage on a grid of 3 components and 10 intervals."""
    net, test = bench.load_lstm(), bench.load_test_digits(rows)[0][..., 0]
    states = net(bench.load_training_digits(2000)[..., 0]).layers[0].flatten(0, 1)
    axes, places = torch.pca_lowrank(states, 3)[2], bench.upload([100, 10, 1])
    low, high = (states @ axes).aminmax(dim=0)

    @bench.fuse  # The LSTM is one kernel already.
    def abstract(h: Tensor) -> Tensor:
        return (((h @ axes - low) * (10 / (high - low))).long().clamp_(0, 9) * places).sum(-1)

    def run(batch: int) -> dict[str, int]:
        visited, crossed = (
            test.new_zeros(1000, dtype=torch.bool),
            test.new_zeros(1000, 1000, dtype=torch.bool),
        )
        for x in test.split(batch):
            state = abstract(net(x).layers[0])
            visited[state] = True
            crossed[state[:, :-1], state[:, 1:]] = True
        return {"work": len(test), "states": int(visited.sum())}

    return run


def mutation_lenet5(bench: Bench, rows: int) -> Job:
    """Mutants with noise on 1% of one layer's weights. The values of earlier layers are cached."""
    model, (test, labels) = jaxcov.load_model(bench.files.lenet5), bench.load_test_digits(rows)
    nodes = [node for node in model.graph.nodes if model.params.get(node.name)]
    kernels, biases = (
        [to_tensor(model.params[node.name][name], bench.device) for node in nodes]
        for name in ("kernel", "bias")
    )
    paddings = [[before for before, _ in getattr(node.op, "padding", ())] for node in nodes]
    each = MUTANTS // len(nodes)

    def apply(index: int, kernel: Tensor, x: Tensor) -> Tensor:
        if kernel.ndim == 4:
            return F.max_pool2d(F.conv2d(x, kernel, biases[index], padding=paddings[index]), 2).relu_()
        x = torch.addmm(biases[index], x.permute(0, 2, 3, 1).flatten(1) if x.ndim == 4 else x, kernel)
        return x if index == len(nodes) - 1 else x.relu_()

    @bench.fuse
    def answer(index: int, mutant: Tensor, x: Tensor) -> Tensor:
        for later in range(index, len(nodes)):
            x = apply(later, mutant if later == index else kernels[later], x)
        return x.argmax(1)

    def run(batch: int) -> dict[str, int]:
        cached = test.permute(0, 3, 1, 2).split(batch)
        errors = labels.new_zeros(len(nodes), each, model.graph.outputs)  # by class
        for index, w in enumerate(kernels):
            for number in range(each):
                mutant = w + 0.2 * torch.randn_like(w) * (torch.rand_like(w) < 0.01)
                answers = torch.cat([answer(index, mutant, x) for x in cached])
                errors[index, number].index_add_(0, labels, (answers != labels).long())
            cached = [apply(index, w, x) for x in cached]
        return {"work": len(nodes) * each * rows, "killed": int(errors.count_nonzero())}

    return run


JOBS = {
    job.__name__: job
    for job in (deepxplore, coverage_lenet5, fuzz_lenet5, coverage_resnet20, deepstellar, mutation_lenet5)
}


class Yardstick:
    """One job, loaded and warm. Its products are in full float32, as jaxcov's are by default."""

    def __init__(
        self, name: str, files: Files, amount: int, device: str = "cpu", compiled: bool = False
    ) -> None:
        self._on_cpu, self._unit = device == "cpu", WORKLOADS[name].unit
        self._batches: Sequence[int] = _CPU_BATCHES if self._on_cpu else _GPU_BATCHES
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        # DeepXplore's batches shrink at each step, so that no choice of a kernel would be used again.
        shrinks = name == "deepxplore"
        torch.backends.cudnn.benchmark = not shrinks
        reuse_scratch()  # as jaxcov does
        fuse: Fuse = eager
        if compiled:  # for one batch size, since each takes a compilation
            fuse, self._batches = functools.partial(torch.compile, dynamic=shrinks), self._batches[-1:]
        self._job = JOBS[name](Bench(files, device, fuse), amount)
        if compiled or not self._on_cpu:
            for batch in self._batches:
                self._time(batch)
            torch.cuda.empty_cache()  # for other processes, until this one is timed

    def _time(self, batch: int) -> dict[str, Any]:
        torch.manual_seed(0)
        self._synchronize()
        start = time.perf_counter()
        counts = self._job(batch)
        self._synchronize()
        rate = counts["work"] / (time.perf_counter() - start)
        return {"rate": round(rate, 1), "unit": self._unit, "batch": batch, **counts}

    def _synchronize(self) -> None:
        if not self._on_cpu:
            torch.cuda.synchronize()

    def find_best(self, repeats: int = 2, *, every_batch: bool = True) -> dict[str, Any]:
        """Returns the best of so many runs at each batch size, or of one at each and the rest at the best."""
        runs = [self._time(batch) for batch in self._batches]
        for _ in range(repeats - 1):
            best = max(runs, key=lambda run: run["rate"])
            runs += map(self._time, self._batches if every_batch else [best["batch"]])
        return max(runs, key=lambda run: run["rate"])


def main(argv: Sequence[str]) -> None:
    given = flags.FLAGS
    if unknown := [*argv[1:], *(name for name in given.jobs if name not in JOBS)]:
        raise app.UsageError(f"unknown job {unknown[0]!r}; --jobs takes {', '.join(JOBS)}", exitcode=2)
    if missing := Files().list_missing([field for name in given.jobs for field in WORKLOADS[name].needs]):
        raise app.UsageError(f"{missing[0]} does not exist; set JAXCOV_ASSETS", exitcode=2)
    jax.config.update("jax_platforms", "cpu")  # or JAX would take most of the GPU's memory
    for name in given.jobs:
        yardstick = Yardstick(name, Files(), WORKLOADS[name].amount * given.size, given.device, given.compile)
        print(json.dumps({"job": name, **yardstick.find_best()}), flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("jobs", list(JOBS), "The jobs to run.")
    flags.DEFINE_enum("device", "cpu", ["cpu", "cuda"], "Where PyTorch runs.")
    flags.DEFINE_bool("compile", False, "Whether torch.compile fuses the work on each batch.")
    flags.DEFINE_integer("size", 1, "Multiplies each job's rows, or a fuzzer's mutants.", lower_bound=1)
    app.run(main)
