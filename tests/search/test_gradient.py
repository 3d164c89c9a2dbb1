"""The engine, on searches whose course can be worked out by hand."""

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends import loops
from jaxcov.binding import bound_model
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.planning.plan import make_plan
from jaxcov.search.gradient import driver as gradient
from tests import sequence_toys as toys
from tests.runs.crashing import tiny_case
from tests.tiers import in_tiers
from tests.toys import dense_model, threshold_model

# Between 10.5 and 20.5 these two disagree. With λ1 = 3 every step adds 1 to a seed below them.
PAIR = [threshold_model([1], 10.5), threshold_model([1], 20.5)]
CLIMB = {"step": 1, "linf": np.inf, "lambda1": 3, "lambda2": 0, "target": 0, "bounds": (0, 10**9)}


def climb(seeds, **settings):
    return jaxcov.generate("deepxplore", PAIR, np.array(seeds)[:, None], **(CLIMB | settings))


def test_each_seed_gets_exactly_its_steps():
    run = climb([10, 6, 5, 15, 8], steps=5)
    assert run.findings["seed_row"].tolist() == [0, 1, 4]
    assert run.findings["steps"].tolist() == run.findings["distance"].tolist() == [1, 5, 3]
    assert run.findings["x"].tolist() == [[11]] * 3
    assert (run.findings["expected"].tolist(), run.findings["got"].tolist()) == ([0] * 3, [[1, 0]] * 3)
    counts = {
        "seeds": 5,
        "evaluations": 2 + 6 + 6 + 1 + 4,
        "already_failing": 1,
        "out_of_steps": 1,
        "failing_seeds": 3,
    }
    assert counts.items() <= run.summary.items()


def test_a_seed_at_its_bound_is_retired():
    summary = climb([2, 9], steps=500, step=2, linf=3).summary
    assert (summary["stalled"], summary["findings"], summary["evaluations"]) == (1, 1, 3 + 2)


@pytest.mark.parametrize("round_size", [1, 7, None])
def test_refilled_lanes_lose_and_double_nothing(round_size):
    seeds = np.random.default_rng(0).integers(0, 11, 40 if round_size else 3000)
    run = climb(seeds, steps=8, round_size=round_size)
    assert run.findings["seed_row"].tolist() == np.flatnonzero(seeds >= 3).tolist()
    assert run.findings["steps"].tolist() == (11 - seeds[seeds >= 3]).tolist()
    assert run.summary["evaluations"] == (np.minimum(11 - seeds, 8) + 1).sum()


@pytest.mark.parametrize("budget", [1, 8, 9, 1000, 7777])
def test_a_budget_is_spent_as_by_a_loop_over_the_seeds(budget):
    run = climb([3] * 3000, steps=20, evaluations=budget)  # nine evaluations a seed
    assert run.findings["seed_row"].tolist() == list(range(budget // 9))
    assert (run.summary["evaluations"], run.summary["stopped"]) == (budget, "evaluations")
    assert (run.summary["seeds"], run.summary["cut_short"]) == (-(-budget // 9), budget % 9 > 0)


def test_a_time_limit_ends_a_search_that_would_go_on():
    summary = climb([0.5] * 5000, steps=10**6, step=1e-6, seconds=0.2).summary
    assert (summary["stopped"], summary["findings"]) == ("seconds", 0)
    assert summary["cut_short"] == summary["seeds"] < 5000


def test_an_output_that_is_not_finite_is_a_finding_of_its_own_kind():
    # exp overflows float32 between 88 and 89.
    models = [dense_model(([[1]], [0], "linear"), ([[1, 0]], [0, 0], "linear")) for _ in range(2)]
    models[1] = dense_model(([[1]], [0], "exponential"), ([[1e-37, 0]], [1, 0], "linear"))
    run = jaxcov.generate("deepxplore", models, np.array([[85]]), task="classes", **(CLIMB | {"lambda1": 0}))
    assert (run.findings["kind"].tolist(), run.findings["x"].tolist()) == (["not_finite"], [[89]])
    assert run.summary["not_finite"] == 1


def test_coverage_counts_failing_inputs_alone():
    settings = {"criterion": ["nc_raw:t=0.6", "nc_raw:t=0.1"], "steps": 2}
    assert [c["covered"] for c in climb([2], **settings).summary["coverage"]] == [0, 0, 0, 0]
    # At 11 the models give (0.38, 0.62) and (1, 0).
    coverage = climb([2, 10], **settings).summary["coverage"]
    assert [(c["model"], c["covered"], c["total"]) for c in coverage] == [
        (0, 1, 2),
        (0, 2, 2),
        (1, 1, 2),
        (1, 1, 2),
    ]


def test_a_round_is_guided_by_all_rounds_but_the_last(monkeypatch):
    plan = make_plan(
        "deepxplore", PAIR, np.full((8, 1), 10), None, CLIMB | {"criterion": "nc_raw:t=0.6", "round_size": 2}
    )
    trackers, seen = list(map(SuiteCoverage, plan.criteria)), []
    draw = type(plan.search.objective).draw
    monkeypatch.setattr(
        type(plan.search.objective), "draw", lambda o, u, t: seen.append(t[0].sum()) or draw(o, u, t)
    )
    assert len(list(plan.search.make_driver(trackers, plan.data, 0, plan.execution, 2).run())) == 4
    assert seen[:4] == [0, 0, 1, 1]


@pytest.mark.integration
@pytest.mark.parametrize("constraint", ["occl", "blackout"])
def test_threads_decide_nothing_and_the_seed_does(constraint, digit_models, monkeypatch):
    def findings(workers, seed):
        monkeypatch.setattr(loops, "workers", lambda: workers)
        run = jaxcov.generate(
            "deepxplore", digit_models, "digits", constraint=constraint, seed=seed, round_size=150, steps=20
        )
        return run.findings["seed_row"].tolist(), run.findings["x"].tolist()

    assert findings(1, 0) == findings(2, 0) == findings(5, 0) != findings(2, 1)


@pytest.mark.integration
def test_reusing_a_gradient_saves_evaluations_and_changes_no_finding(digit_models, monkeypatch):
    def run():
        jax.clear_caches()
        return jaxcov.generate("deepxplore", digit_models, "digits", constraint="blackout", steps=13)

    quick = run()
    monkeypatch.setattr("jaxcov.search.gradient.constraints._RANDOM_STEPS", 1)
    plain = run()
    jax.clear_caches()
    for name in ("seed_row", "steps", "x"):
        assert quick.findings[name].tolist() == plain.findings[name].tolist() != []
    assert quick.summary["evaluations"] < 0.7 * plain.summary["evaluations"]


def test_a_row_draws_the_same_numbers_wherever_the_run_starts():
    assert np.array_equal(gradient._draw_by_row(3, 0, 9, 6)[5:], gradient._draw_by_row(3, 5, 4, 6))


def make_driver(method, models, data, **settings):
    plan = make_plan(method, models, data, None, settings)
    trackers = list(map(plan.search.make_tracker, plan.criteria))
    return plan.search.make_driver(trackers, plan.data, 0, plan.execution, plan.settings["round_size"])


@pytest.mark.parametrize(
    ("method", "settings"),
    in_tiers(
        [
            ("deepxplore", {"constraint": "occl", "evaluations": 3000, "steps": 20}),
            ("dlfuzz", {"steps": 3, "rows": "0:150"}),
        ]
    ),
)
def test_both_loops_find_the_same_and_the_device_loop_hides_no_transfer(method, settings, digit_models):
    models = digit_models if method == "deepxplore" else digit_models[:1]
    rounds = {}
    for loop in ("host", "device"):
        driver = make_driver(method, models, "digits", loop=loop, batch_size=24, round_size=100, **settings)
        with jax.transfer_guard("disallow" if loop == "device" else "allow"):
            rounds[loop] = list(driver.run(settings.get("evaluations", np.inf)))
    np.testing.assert_equal(rounds["device"], rounds["host"])
    assert len(rounds["host"]) > 1 and sum(each.counts["findings"] for each in rounds["host"]) > 10


def test_the_device_loop_compiles_for_the_smallest_model_and_batch():
    assert climb([10, 8], steps=5, loop="device", batch_size=1, shards=1).findings["steps"].tolist() == [1, 3]


def test_bytes_made_on_the_device_are_those_that_the_host_would_make(monkeypatch):
    model, x = tiny_case(200)
    settings = {"linf": 3.5, "step": 1.3, "steps": 6}
    assert make_driver("bim", [model], x, **settings).engine.makes_bytes
    on_device = jaxcov.generate("bim", model, x, **settings).findings
    monkeypatch.setattr(gradient, "is_exact_on_device", lambda _: False)
    on_host = jaxcov.generate("bim", model, x, **settings).findings
    np.testing.assert_allclose(on_device.pop("l2"), on_host.pop("l2"), rtol=1e-14)
    np.testing.assert_equal(on_device, on_host)
    assert on_host["distance"].max() == 3
    assert {name: v.dtype for name, v in on_device.items()} == {name: v.dtype for name, v in on_host.items()}


@pytest.mark.integration
def test_a_search_in_bfloat16_reports_only_what_fails_in_float32(digit_models, tmp_path):
    run = jaxcov.generate("bim", digit_models[0], "digits", precision="bfloat16", out=tmp_path / "half")
    full = jaxcov.generate("bim", digit_models[0], "digits")
    assert run.summary["settings"]["precision"] == "bfloat16" and jaxcov.replay(run).ok
    assert run.summary["findings"] >= 0.9 * full.summary["findings"] > 0
    assert not np.array_equal(run.findings["x"], full.findings["x"])


def accelerator_programs(monkeypatch, method, models, data, **settings):
    monkeypatch.setattr(bound_model, "backend", lambda: "gpu")
    monkeypatch.setattr(gradient, "compile_all", lambda *jobs: None)
    driver = make_driver(method, models, data, batch_size=8, **settings)
    step, state = jax.jit(type(driver.engine).step), driver.loop.snapshot()
    return [
        jax.export.export(
            jax.jit(lambda: jax.tree.leaves(step(driver.engine, state))), platforms=[platform]
        )().mlir_module()
        for platform in ("cuda", "tpu")
    ]


def test_the_step_lowers_for_accelerators(digit_models, monkeypatch):
    for text in accelerator_programs(
        monkeypatch, "deepxplore", digit_models, "digits", constraint="blackout"
    ):
        assert "stablehlo.convolution" in text
        assert "stablehlo.while" in text


@pytest.mark.parametrize(
    ("method", "model", "x", "settings"),
    in_tiers(
        [
            ("rnntest", toys.spell_checker(), toys.texts(8, 12, toys.LETTERS), {}),
            ("cw", toys.recogniser(), toys.sounds(8), {"phrase": "one"}),
            ("deepfool", toys.row_classifier(), "digits", {}),
        ]
    ),
)
def test_recurrent_searches_lower_for_accelerators(monkeypatch, method, model, x, settings):
    assert all(
        "stablehlo.tanh" in text for text in accelerator_programs(monkeypatch, method, [model], x, **settings)
    )


def test_new_numbers_need_no_new_kernel():
    climb([5], steps=3)
    compiled = []

    def listen(event, _, **details):
        compiled.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    run = climb([4, 9], steps=9, step=2, lambda1=4, lambda2=0.001, linf=50, threshold=0.5, seed=3)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert run.summary["findings"] == 2
    assert not compiled


def test_searches_that_move_between_shards_are_neither_lost_nor_doubled():
    # Every fifth goes on long after its neighbours have failed, which leaves all shards nearly empty.
    seeds = np.where(np.arange(64) % 5, 10, np.arange(64) % 9)
    summary = climb(seeds, steps=40, batch_size=16).summary
    assert (summary["seeds"], summary["findings"], summary["evaluations"]) == (64, 64, (12 - seeds).sum())


def test_a_stop_ends_the_searches_that_are_parked():
    seeds = np.where(np.arange(64) % 5, 15, 0.5)
    summary = climb(seeds, steps=10**6, step=1e-6, batch_size=16, seconds=0.3).summary
    ended = sum(summary[name] for name in ("findings", "already_failing", "unconfirmed", "cut_short"))
    assert (summary["stopped"], summary["seeds"], ended) == ("seconds", 64, 64)


def test_a_search_that_rounds_cannot_pass_a_gate():
    with pytest.raises(jaxcov.InputError, match="precision='tf32' can miss failures"):
        climb([3], precision="tf32", max_failing_seeds=0)


@pytest.mark.integration
def test_auto_finds_a_small_gap_on_large_outputs_whatever_the_precision():
    model, x = dense_model(([[1, 2]], [0, 0], "relu"), ([[1], [0]], [1000], "linear")), np.linspace(1, 2, 20)
    settings = {"task": "regression", "max_gap": 0.2, "linf": 0.5, "bounds": (0, 9), "evaluations": 500}
    for precision in ("float32", "tf32", "bfloat16"):
        run = jaxcov.generate("auto", model, np.float32(x[:, None]), precision=precision, **settings)
        assert run.summary["failing_seeds"] == 20
