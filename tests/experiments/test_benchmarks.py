"""The accelerator benchmark at its small scale, its probes, and the yardstick. No test reads a timing."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.profiler import ProfileData

from experiments.benchmarks import yardstick
from experiments.benchmarks.accelerator import generated, probes
from experiments.benchmarks.workloads import MUTANTS, WORKLOADS, load_test
from tests.tiers import in_tiers

ROOT = Path(__file__).parents[2]


def run_python(*argv, **environment):
    """The benchmark forks, which a process that has used JAX must not."""
    return subprocess.run(
        [sys.executable, *argv], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def run_benchmark(folder, *flags):
    out = folder / "report.json"
    done = run_python(
        "-m", "experiments.benchmarks.accelerator", f"--out={out}", *flags, JAXCOV_ASSETS=str(folder)
    )
    assert out.exists(), done.stderr
    return done, json.loads(out.read_text())


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    done, report = run_benchmark(tmp_path_factory.mktemp("small"), "--scale=small")
    assert done.returncode == 0, done.stdout + done.stderr
    return report | {"printed": done.stdout}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    generated.write_files(files := generated.name_files(tmp_path_factory.mktemp("files")))
    return files


@pytest.mark.integration
def test_the_small_scale_runs_every_part_without_assets(small):
    assert small["finished"] and not small["left_out"] and not small["skipped"] and not small["failed"]
    assert set(small["parts"]) == {"parity", "replay", "speed", "floor", "busy", "precision"}
    assert all(f"| {part.capitalize()} |" in small["printed"] for part in small["parts"])


@pytest.mark.integration
def test_the_device_agrees_with_the_cpu(small):
    parity = small["parts"]["parity"]["coverage_lenet5"]
    assert parity["ok"] and parity["logit_error"] < 1e-4 and len(parity["counts"]) == 5
    assert parity["counts"]["kmnc:k=1000"]["cpu"] > 1000


@pytest.mark.integration
def test_findings_replay_on_the_cpu_at_every_precision(small):
    precisions = small["parts"]["precision"]["deepxplore"]
    assert set(precisions) == {"float32", "tf32", "bfloat16"}
    for result in (small["parts"]["replay"]["fuzz_lenet5"], *precisions.values()):
        assert result["ok"] and result["replayed"] == result["findings"] > 0
        assert result["not_failing"] == result["breaking_constraint"] == 0


@pytest.mark.integration
def test_both_sides_of_a_ratio_do_the_same_work(small):
    speed = small["parts"]["speed"]["coverage_lenet5"]
    ours, theirs = speed["jaxcov"], speed["yardstick"]
    assert ours["work"] == theirs["work"] == 625
    assert ours["kmnc:k=1000"] == pytest.approx(theirs["kmnc"], rel=1e-3)
    assert speed["ratio"] == ours["rate"] / theirs["rate"]
    assert 0.05 < ours["peak_host_gb"] < 8


@pytest.mark.integration
def test_the_floor_is_the_extra_cost_of_the_longer_run(small):
    floor = small["parts"]["floor"]["coverage_lenet5"]
    short, long = floor["short"], floor["long"]
    assert (short["evaluations"], long["evaluations"]) == (3125, 15_625)
    assert short["dispatches"] > 0 and long["dispatches"] > 0
    assert floor["evaluations_per_dispatch"] == 12_500 / max(long["dispatches"] - short["dispatches"], 1)


@pytest.mark.integration
def test_the_busy_share_comes_from_operations(small):
    busy = small["parts"]["busy"]["coverage_lenet5"]
    assert busy["operations"] > 0 and 0 < busy["share"] <= 1


@pytest.mark.integration
def test_missing_files_and_a_failure_lose_no_other_result(tmp_path, files):
    for name, source in {"data/mnist.npz": files.mnist, "models/deephunter/lenet5.h5": files.lstm}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(Path(source).read_bytes()[:100])
    done, report = run_benchmark(tmp_path, "--parts=parity", "--jobs=coverage_lenet5,deepstellar")
    assert done.returncode == 1 and report["finished"]
    assert list(report["failed"]) == ["parity coverage_lenet5"]
    assert report["left_out"] == {"deepstellar": [str(tmp_path / "models/deepstellar/model.h5")]}
    assert "Left out deepstellar" in done.stdout


@pytest.mark.integration
def test_a_task_that_raises_dies_or_hangs_leaves_the_others():
    script = """
import json, os, signal, time
from experiments.benchmarks.accelerator.processes import Task, run_tasks, untimed

def show(tasks, deadline):
    print(json.dumps({task.key[0]: result for task, result in run_tasks(tasks, 2, deadline)}))

def check(result):
    return result | {"platforms": os.environ["JAX_PLATFORMS"]}

raises, dies = Task(("raises",), lambda: 1 / 0), Task(("dies",), lambda: lambda: os._exit(3))
show([raises, dies, Task(("works",), untimed(dict, {"n": 1}), check=check)], float("inf"))
show([Task(("hangs",), signal.pause)], time.monotonic() + 1)
show([raises], time.monotonic())
"""
    mixed, hung, late = map(json.loads, run_python("-c", script).stdout.splitlines())
    assert mixed["raises"] == {"error": "ZeroDivisionError: division by zero"}
    assert "status 3" in mixed["dies"]["error"]
    assert mixed["works"] == {"n": 1, "platforms": "cpu"}
    assert "skipped" in hung["hangs"]
    assert late == {"raises": {"skipped": "the deadline had passed"}}


def test_every_kind_of_dispatch_is_counted_once():
    x, loop = (
        jax.device_put(np.ones(4, np.float32)),
        jax.jit(lambda x: jax.lax.fori_loop(0, 9, lambda _, x: x * x, x)),
    )
    compiled = loop.lower(x).compile()

    def call():
        with ThreadPoolExecutor(1) as thread:
            return jax.device_get([loop(x), compiled(x), x + x, thread.submit(loop, x).result()])

    call()
    assert probes.count_dispatches(probes.record_trace(call)[1]) == 4


def test_other_threads_count_apart_from_the_calling_one():
    def call():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: (sum(range(10**5)), time.thread_time())[1]).result()

    spent, host = probes.time_host(call)
    assert host.python - host.calling >= spent > 0


def test_a_gpu_is_busy_while_any_stream_works():
    def line(name, *spans):
        events = (
            f"events {{metadata_id: 1 offset_ps: {start}000 duration_ps: {length}000}}"
            for start, length in spans
        )
        return f'lines {{name: "{name}" {" ".join(events)}}}'

    def plane(name, event, *lines):
        metadata = f'event_metadata {{key: 1 value {{id: 1 name: "{event}"}}}}'
        return f'planes {{name: "{name}" {" ".join(lines)} {metadata}}}'

    host = plane("/host:CPU", "benchmarked call", line("python", (1, 100)))
    streams = (
        line("Stream #13(Compute)", (10, 20), (50, 10)),
        line("Stream #14(MemcpyH2D)", (25, 15), (52, 2)),
    )
    gpu = plane("/device:GPU:0", "fusion", *streams, line("CUPTI overhead", (1, 90)))
    busy = probes.measure_busy_share(ProfileData.from_text_proto(host + gpu), "gpu")
    assert busy["share"] == pytest.approx(0.4) and busy["operations"] == 4
    with pytest.raises(RuntimeError, match="no operation on the device"):
        probes.measure_busy_share(ProfileData.from_text_proto(host), "gpu")


def test_a_larger_size_repeats_no_image(files):
    x, y = load_test(files.mnist, 2500)
    assert len(np.unique(x, axis=0)) == 2500
    np.testing.assert_array_equal(y[2000:], y[:500])


@pytest.mark.parametrize("job", in_tiers(yardstick.JOBS))
def test_the_yardstick_does_all_its_work(files, job):
    counts = yardstick.JOBS[job](yardstick.Bench(files), 64)(32)
    each = MUTANTS // 3 * 3 if WORKLOADS[job].unit == "mutant-input" else 1  # over three layers
    assert counts.pop("work") == 64 * each
    assert all(counts.values())
