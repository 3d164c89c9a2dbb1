"""The parts of the benchmark. Each turns the name of a job into the tasks that measure it."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxcov
from experiments.benchmarks.accelerator import probes
from experiments.benchmarks.accelerator.processes import Measure, Result, Task, untimed
from experiments.benchmarks.workloads import WORKLOADS, Call, Files, load_test
from jaxcov.graph.ops.base import PRECISIONS

FLOOR_SETTINGS = {"loop": "device", "batch_size": 1024}
LEAST_EVALUATIONS, MOST_MICROSECONDS = 8000, 0.5  # the floor: for each dispatch, and for each evaluation

# The amounts of a shorter and a longer run, which are at least 70,000 evaluations apart. Neighbours take
# about as long, since they warm up side by side.
_FLOOR_AMOUNTS = {
    "deepxplore": (1024, 6144),
    "rnntest": (1024, 8192),
    "auto": (20_480, 102_400),
    "fuzz_lstm": (16_384, 98_304),
    "fuzz_lenet5": (32_768, 163_840),
    "deepstellar": (20_000, 110_000),
    "coverage_lenet5": (50_000, 250_000),
    "mutation_lenet5": (1024, 4096),
    "many_mutants": (250, 1000),
}
_OUTPUT_TOLERANCE, _COUNT_TOLERANCE = 1e-4, 1e-3  # as shares of the largest logit, and of a count
_COUNT_SLACK = 2  # by which even a small count may differ
_PARITY_MODELS = {"coverage_lenet5": "lenet5", "coverage_resnet20": "resnet20", "deepstellar": "lstm"}
_LONG_RUN = 5  # times the size, for the busy share of an accelerator
_SMALL_SHARE = 1 / 16  # of each amount


@dataclass(frozen=True)
class Setup:
    """What all tasks share."""

    files: Files
    scratch: Path
    platform: str  # as JAX names it
    small: bool
    size: int
    repeats: int

    def scale(self, amount: int) -> int:
        return round(amount * _SMALL_SHARE) if self.small else amount

    def load(self, job: str, amount: int) -> Call:
        call = WORKLOADS[job].load(self.files, self.scale(amount))
        # The stand-ins are untrained.
        return functools.partial(call, min_accuracy=0) if self.small else call


def _collect_results(setup: Setup, job: str, **settings: Any) -> Result:
    """Returns a job's counts at its usual size, and its model's logits where those are compared."""
    result: Result = {"counts": setup.load(job, WORKLOADS[job].amount)(**settings).counts}
    if job in _PARITY_MODELS:
        data, model = (getattr(setup.files, field) for field in WORKLOADS[job].needs)
        result["logits"] = np.asarray(jaxcov.load_model(model).logits(load_test(data, 256)[0] / 255))
    return result


def _compare_with_cpu(setup: Setup, job: str, device: Result) -> Result:
    cpu = _collect_results(setup, job, loop="host")
    counts = {name: {"device": device["counts"][name], "cpu": count} for name, count in cpu["counts"].items()}
    pairs = [(abs(both["device"] - both["cpu"]), max(both["cpu"], 1)) for both in counts.values()]
    ok = all(gap <= max(_COUNT_TOLERANCE * count, _COUNT_SLACK) for gap, count in pairs)
    result: Result = {"count_error": max(gap / count for gap, count in pairs), "counts": counts}
    if "logits" in cpu:
        error = float(np.abs(device["logits"] - cpu["logits"]).max() / np.abs(cpu["logits"]).max())
        ok, result["logit_error"] = ok and error <= _OUTPUT_TOLERANCE, error
    return {"ok": ok, **result}


def _parity(setup: Setup, job: str) -> list[Task]:
    """The device loop on the device, beside the host loop on the CPU. Each makes its own profile."""
    prepare = untimed(functools.partial(_collect_results, loop="device"), setup, job)
    return [Task(("parity", job), prepare, check=functools.partial(_compare_with_cpu, setup, job))]


def _replay_on_cpu(run: Path, result: Result) -> Result:
    replay = jaxcov.replay(run)
    return result | {
        "ok": replay.ok and replay.findings > 0,
        "replayed": replay.findings,
        "not_failing": len(replay.not_failing),
        "breaking_constraint": len(replay.breaking_constraint),
    }


def _replay(setup: Setup, job: str) -> list[Task]:
    run = setup.scratch / f"replay-{job}"
    prepare = untimed(lambda: setup.load(job, WORKLOADS[job].amount)(loop="device", out=run).counts)
    return [Task(("replay", job), prepare, check=functools.partial(_replay_on_cpu, run))]


def _time_calls(call: Call, repeats: int) -> Result:
    """Returns the figures of the fastest of so many whole calls."""
    runs = []
    for _ in range(repeats):
        start = time.perf_counter()
        runs.append((call(), time.perf_counter() - start))
    outcome, seconds = min(runs, key=lambda run: run[1])
    figures = {"rate": outcome.work / seconds, "seconds": seconds, "work": outcome.work}
    return figures | {"evaluations": outcome.evaluations} | outcome.counts | outcome.settings


def _prepare_speed(setup: Setup, job: str) -> Measure:
    call = setup.load(job, WORKLOADS[job].amount * setup.size)
    first = _time_calls(call, 1)["seconds"]
    return lambda: (
        _time_calls(call, setup.repeats) | {"first_call_seconds": first} | probes.read_peak_memory()
    )


def _prepare_yardstick(setup: Setup, job: str, compiled: bool) -> Measure:
    from experiments.benchmarks.yardstick import Yardstick  # here, or PyTorch would add to jaxcov's memory

    # On a CPU its rate at the usual size stands for any, since a larger one would take it many minutes.
    device, size = ("cuda", setup.size) if setup.platform == "gpu" else ("cpu", 1)
    yardstick = Yardstick(job, setup.files, setup.scale(WORKLOADS[job].amount * size), device, compiled)
    return lambda: yardstick.find_best(1 if setup.small else 3, every_batch=False) | {"device": device}


def _yardstick(setup: Setup, job: str, compiled: bool) -> Task:
    key = "speed", job, "compiled_yardstick" if compiled else "yardstick"
    return Task(key, functools.partial(_prepare_yardstick, setup, job, compiled), on_cpu=True)


def _speed(setup: Setup, job: str) -> list[Task]:
    """Whole warm calls with the default settings, and their peak memory."""
    return [
        Task(("speed", job, "jaxcov"), functools.partial(_prepare_speed, setup, job)),
        _yardstick(setup, job, False),
    ]


def _compiled(setup: Setup, job: str) -> list[Task]:
    return [_yardstick(setup, job, True)]


def _measure_costs(call: Call, setup: Setup) -> Result:
    (outcome, host), trace = probes.record_trace(lambda: probes.time_host(call))
    if setup.platform != "cpu":  # where the calling thread launches the kernels, and so pays for their trace
        host = min(probes.time_host(call)[1] for _ in range(setup.repeats))
    seconds = {"calling_thread_seconds": host.calling, "python_threads_seconds": host.python}
    return {"evaluations": outcome.evaluations, "dispatches": probes.count_dispatches(trace), **seconds}


def _prepare_floor(setup: Setup, job: str) -> Measure:
    calls = [functools.partial(setup.load(job, amount), **FLOOR_SETTINGS) for amount in _FLOOR_AMOUNTS[job]]
    for call in calls:
        call()

    def measure() -> Result:
        probes.check_dispatch_count()
        short, long = (_measure_costs(call, setup) for call in calls)
        extra = {name: long[name] - short[name] for name in long}
        if extra["evaluations"] <= 0:
            raise RuntimeError(
                f"the longer run made no more than the {short['evaluations']} evaluations of the shorter"
            )
        # With no further dispatch, the extra evaluations are a lower bound.
        per_dispatch = extra["evaluations"] / max(extra["dispatches"], 1)
        calling, python = (
            1e6 * extra[f"{name}_seconds"] / extra["evaluations"]
            for name in ("calling_thread", "python_threads")
        )
        return {
            "evaluations_per_dispatch": per_dispatch,
            "calling_thread_us": calling,
            "python_threads_us": python,
            "meets_floor": per_dispatch >= LEAST_EVALUATIONS and calling <= MOST_MICROSECONDS,
            "short": short,
            "long": long,
        }

    return measure


def _floor(setup: Setup, job: str) -> list[Task]:
    """The extra cost of a longer run over a shorter one, when both are warm."""
    return [Task(("floor", job), functools.partial(_prepare_floor, setup, job))]


def _prepare_busy(setup: Setup, job: str) -> Measure:
    size = setup.size * (1 if setup.platform == "cpu" else _LONG_RUN)
    (call := setup.load(job, WORKLOADS[job].amount * size))()

    def measure() -> Result:
        untraced = _time_calls(call, 1) | probes.read_peak_memory()
        return probes.measure_busy_share(probes.record_trace(call)[1], setup.platform) | untraced

    return measure


def _busy(setup: Setup, job: str) -> list[Task]:
    return [Task(("busy", job), functools.partial(_prepare_busy, setup, job))]


def _prepare_precision(setup: Setup, job: str, precision: str, run: Path) -> Measure:
    call = functools.partial(setup.load(job, WORKLOADS[job].amount * setup.size), precision=precision)
    call(out=run)
    return lambda: _time_calls(call, setup.repeats)


def _precision(setup: Setup, job: str) -> list[Task]:
    """A search at each precision, whose findings must all replay in float32."""
    runs = {precision: setup.scratch / f"{precision}-{job}" for precision in PRECISIONS}
    return [
        Task(
            ("precision", job, precision),
            functools.partial(_prepare_precision, setup, job, precision, run),
            check=functools.partial(_replay_on_cpu, run),
        )
        for precision, run in runs.items()
    ]


class Part(NamedTuple):
    list_tasks: Callable[[Setup, str], list[Task]]
    jobs: Sequence[str]
    small_jobs: Sequence[str]  # the default at the small scale, where compiling takes most of the time


_SIX = "deepxplore", "coverage_lenet5", "fuzz_lenet5", "coverage_resnet20", "deepstellar", "mutation_lenet5"
# In the order in which they run, so that a deadline cuts the least wanted.
PARTS = {
    "parity": Part(_parity, [*_PARITY_MODELS, "mutation_lenet5"], ["coverage_lenet5"]),
    "replay": Part(_replay, ["deepxplore", "fuzz_lenet5", "fuzz_lstm", "rnntest", "auto"], ["fuzz_lenet5"]),
    "speed": Part(_speed, _SIX, ["coverage_lenet5"]),
    "floor": Part(_floor, list(_FLOOR_AMOUNTS), ["coverage_lenet5"]),
    "busy": Part(
        _busy,
        ["coverage_lenet5", "deepxplore", "fuzz_lenet5", "auto", "mutation_lenet5"],
        ["coverage_lenet5"],
    ),
    "precision": Part(_precision, ["deepxplore"], ["deepxplore"]),
    "compiled": Part(_compiled, _SIX, []),
}
