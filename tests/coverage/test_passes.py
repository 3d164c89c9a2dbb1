"""The fused passes: no loop, batch size or order of rows changes a result, and all stay on the device."""

import functools
import threading

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends.execution import Execution
from jaxcov.core.buffers import join_rows
from jaxcov.coverage.moments import Moments
from jaxcov.coverage.passes import DataStream, ModelPass
from jaxcov.coverage.reading import LOGITS
from jaxcov.coverage.recurrent.projection import States, StateSampler, take_real_steps
from jaxcov.coverage.recurrent.steps import choose_directions
from jaxcov.coverage.statistics import NeuronSampler, ProfilePass
from jaxcov.data.dataset import Dataset
from jaxcov.data.lazy import make_lazy_rows
from jaxcov.jobs.coverage_job import CoverageJob
from jaxcov.jobs.tracing import read_rows
from jaxcov.planning.inputs import load_inputs
from tests import sequence_toys as toys
from tests.runs.crashing import tiny_case

DENSE, IMAGES = tiny_case(700)
LSTM, TEXTS = toys.text_classifier(), toys.texts(300)
CASES = {
    "dense": (
        DENSE,
        IMAGES,
        ["nc:t=0.9", "nlc", "kmnc:k=200", "tknp:k=2", "cluster:t=9,layer=hidden", "nlc_rising"],
    ),
    "recurrent": (LSTM, TEXTS, ["bscov", "btcov", "stepwise:t=0.7", "hidden_state"]),
}


@functools.cache
def profile(case):
    model, x, criteria = CASES[case]
    return jaxcov.profile(model, x[:60], criteria)


def measure(case, **settings):
    return jaxcov.measure(*CASES[case], profile=profile(case), **settings)


@pytest.mark.parametrize("case", CASES)
def test_the_device_loop_gives_the_same_without_a_hidden_transfer_and_exports(case):
    model, x, criteria = CASES[case]
    job = CoverageJob(model, x, None, criteria, {"profile": profile(case), "loop": "device", "batch_size": 8})
    job.start()
    with jax.transfer_guard("disallow"):
        for rows, results in job.rows:
            job.note(rows, results)
    assert job.conclude() == measure(case, loop="host", batch_size=8)
    loop = job.rows.stream.loop
    engine = loop.engine.replace(job=loop.engine.job.replace(job=plain(loop.engine.job.job, job.inputs)))
    assert jax.export.export(jax.jit(type(engine).step), platforms=["cuda", "tpu"])(engine, loop.snapshot())


def plain(job, inputs):
    return job.replace(subject=inputs.subjects[0])


def test_the_pass_of_a_profile_exports():
    inputs = load_inputs([LSTM], TEXTS, None, {})
    (subject,) = inputs.subjects
    samplers = [NeuronSampler(subject.neurons), StateSampler(choose_directions(subject, None), True)]
    job = plain(ProfilePass.create(subject, [each.need for each in samplers], 8, samplers, ((0, 2),)), inputs)
    rows = DataStream(job, inputs.data, inputs.inferred.domain, Execution("device", 8, 2), job.init())
    engine, state = rows.stream.loop.engine, rows.stream.loop.snapshot()
    assert jax.export.export(jax.jit(type(engine).step), platforms=["cuda", "tpu"])(engine, state)


@pytest.mark.parametrize(
    ("model", "x", "criteria"),
    [CASES["dense"], (LSTM, TEXTS, ["cluster:t=0.02", "nlc_rising:batch=7"])],
    ids=list(CASES),
)
def test_ordered_criteria_do_not_depend_on_the_batches(model, x, criteria):
    first, second = (
        jaxcov.measure(model, x, criteria[-2:], batch_size=size, shards=shards)
        for size, shards in ((3, 50), (len(x), 1))
    )
    assert 10 < first[0].covered == second[0].covered < len(x) / 1.5
    assert first[1].covered == pytest.approx(second[1].covered, rel=1e-5)


def test_a_state_that_outgrows_its_room_loses_nothing():
    x = np.random.default_rng(0).integers(256, size=(4500, 8, 8, 1), dtype=np.uint8)
    assert jaxcov.measure(DENSE, x, "cluster:t=0.01,layer=hidden", batch_size=64)[0].covered == len(x)


def test_rows_that_were_sorted_come_back_in_order():
    inputs = load_inputs([LSTM], TEXTS, None, {})
    job = ModelPass.create(inputs.subjects[0], [LOGITS], 4)
    rows = DataStream(job, inputs.data, inputs.inferred.domain, Execution("host", 4, 3))
    moved = np.concatenate([numbers for _, (numbers, _) in rows.run()])
    assert sorted(moved) == list(range(len(TEXTS))) != moved.tolist()
    logits = join_rows(parts for _, parts in rows)[LOGITS]
    np.testing.assert_allclose(
        logits, inputs.subjects[0](inputs.inferred.domain.view(TEXTS)).logits, atol=1e-5
    )


def test_the_model_starts_before_a_small_job_s_last_file_is_decoded():
    begun = threading.Event()

    def read(row):
        assert row < 30 or begun.wait(60)
        return IMAGES[row]

    inputs, data = (
        load_inputs([DENSE], IMAGES, None, {}),
        Dataset(make_lazy_rows(read, (40, 8, 8, 1), "uint8", None)),
    )
    job, done = ModelPass.create(inputs.subjects[0], [LOGITS], 2), 0
    for rows, _ in DataStream(job, data, inputs.inferred.domain, Execution("host", 2, 4)):
        begun.set()
        done = rows.stop
    assert done == 40


def test_moments_stay_exact_over_many_batches():
    x = np.float32(np.random.default_rng(0).normal(size=(20_000, 3, 4)) + np.array([0, 1e4, 0, 0]))
    x[..., 2], x[0, 0, 2], x[..., 3] = 0, 1e3, 0.1  # a neuron that wakes on the first row, and a constant one
    counts = np.array([True, True, False])

    def add(moments, rows):
        return moments.join(Moments.of(rows, counts, False)), None

    found = jax.device_get(jax.lax.scan(add, Moments.empty(4, False), x)[0]).summarize()
    kept = x[:, :2].reshape(-1, 4).astype(float)
    np.testing.assert_allclose(found["mean"], kept.mean(axis=0), rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(found["std"], kept.std(axis=0), rtol=1e-6, atol=1e-12)


def test_a_state_wider_than_a_batch_s_steps_has_exact_axes():
    model, x = toys.text_classifier(units=12), TEXTS[:20]
    inputs = load_inputs([model], x, None, {})
    tap = States(choose_directions(inputs.subjects[0], None))
    states = take_real_steps(join_rows(read_rows(inputs, [tap]))[tap.name])
    axes = np.linalg.svd(states - states.mean(axis=0), full_matrices=False)[2][:3]
    np.testing.assert_allclose(abs(jaxcov.abstract(model, x, batch_size=1).components), abs(axes), atol=1e-4)


def test_the_settings_are_recorded_and_coverage_is_float32_at_any_precision(tmp_path):
    settings = {"loop": "host", "batch_size": 8, "shards": 4, "precision": "bfloat16"}
    assert measure("dense", out=tmp_path / "a", **settings) == measure("dense", batch_size=8, shards=4)
    jaxcov.prioritize(DENSE, IMAGES[:30], out=tmp_path / "b", **settings)
    for run in (tmp_path / "a", tmp_path / "b"):
        assert settings.items() <= jaxcov.load_run(run).summary["settings"].items()
        assert "--batch_size=8\n" in (run / "flags.txt").read_text()
