import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.backends import loops
from jaxcov.graph.quantisation import quantise
from tests.toys import dense_model, threshold_model

QUICK = {"mutations": "translation,brightness,pixels", "evaluations": 2000}
BRIGHT = threshold_model(np.ones(16) / 16, 0.5, shape=(4, 4, 1))
GREY = np.full((3, 4, 4), [[[100]], [[120]], [[200]]], np.uint8)


@pytest.mark.integration
def test_a_run_from_the_command_line(cli, digit_models, tmp_path, monkeypatch):
    flags = [
        f"--model={digit_models[0]}",
        "--data=digits",
        "--rows=100:200",
        "--evaluations=5000",
        "--save_corpus",
    ]
    status, text, _ = cli(
        "generate",
        "--method=deephunter",
        *flags,
        "--criterion=kmnc:k=50",
        "--criterion=tknp",
        f"--out={tmp_path / 'a'}",
    )
    run, model = jaxcov.load_run(tmp_path / "a"), jaxcov.load_model(digit_models[0])
    found, summary, data = run.findings, run.summary, jaxcov.load_data("digits")
    assert status == 0 and "found again" in text and (tmp_path / "a/progress.png").exists()
    assert (summary["evaluations"], summary["stopped"]) == (5000, "evaluations")
    assert (found["expected"] == data.y[found["seed_row"]]).all()
    assert (model(found["x"] / 255).argmax(axis=1) != found["expected"]).all()
    assert (
        len(np.unique(found["x"], axis=0))
        == summary["findings"]
        > summary["failing_seeds"]
        == len(set(found["seed_row"]))
    )
    trails = [run.mutations(index) for index in range(summary["findings"])]
    affine = [sum(name.startswith(("tr", "sc", "sh", "ro")) for name in trail) for trail in trails]
    assert affine == found["affine"].tolist() and max(map(len, trails)) > 1
    covered = [point["covered"][0] for point in summary["timeline"]]
    assert covered == sorted(covered) and covered[0] < covered[-1] == summary["coverage"][0]["covered"]
    suite = jaxcov.measure(model, tmp_path / "a/corpus.npz", "kmnc:k=50", profile="digits")
    assert suite.accuracy == 1 and suite[0].covered == pytest.approx(covered[-1], abs=1)
    assert jaxcov.replay(run).ok

    monkeypatch.setattr(loops, "workers", lambda: 5)
    assert cli("generate", f"--flagfile={tmp_path / 'a/flags.txt'}", f"--out={tmp_path / 'b'}")[0] == 0
    assert (jaxcov.load_run(tmp_path / "b").findings["x"] == found["x"]).all()

    part = next(path for path in sorted((tmp_path / "a/findings").iterdir()) if len(np.load(path)["x"]))
    columns = dict(np.load(part))
    np.savez(part, **columns | {"x": 255 - columns["x"]})
    assert len(jaxcov.replay(tmp_path / "a").breaking_constraint) == len(columns["x"])


def test_a_trail_leads_from_the_seed_to_the_finding_even_through_evicted_entries():
    settings = {
        "mutations": "brightness",
        "mutants": 4,
        "round_size": 8,
        "corpus_size": 8,
        "evaluations": 3000,
    }
    run = jaxcov.generate("random", BRIGHT, GREY, criterion="nc", **settings)
    totals = [
        sum(int(name.split(":")[1]) for name in run.mutations(i)) for i in range(run.summary["findings"])
    ]
    levels = run.findings["x"][:, 0, 0].astype(int)
    assert (GREY[run.findings["seed_row"], 0, 0] + np.array(totals)).tolist() == levels.tolist()
    assert max(map(abs, totals)) > 20 and run.findings["distance"].max() <= 50 and levels.min() == 128
    assert run.summary["duplicates"] > len(set(levels)) == len(levels)
    assert run.summary["queued"] + run.summary["duplicates"] + len(levels) == 3000


@pytest.mark.integration
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("tensorfuzz", {"mutations": None}),
        ("deeptest", {"mutations": "shear,contrast"}),
        ("deephunter", {"criterion": "lsa:low=-99,u=99", "hit_buckets": True}),
        ("deephunter", {"criterion": "nlc_rising:batch=7", "grouping": "code"}),
        ("deephunter", {"quantise": "int8,bfloat16", "quantise_share": "0.5", "evaluations": 30_000}),
    ],
)
def test_compositions_find_failures_that_replay(digit_models, tmp_path, method, settings):
    run = jaxcov.generate(method, digit_models[0], "digits", out=tmp_path / "run", **QUICK | settings)
    assert run.summary["findings"] > 0 and jaxcov.replay(run).ok
    if method == "tensorfuzz":
        assert run.findings["distance"].max() <= 101 and run.summary["queued"] > 0
    if "quantise" in settings:
        assert run.summary["compared"] == ["lenet1", "int8 50% #0", "bfloat16 50% #0"]
        assert (np.ptp(run.findings["got"], axis=1) > 0).all()


@pytest.mark.integration
def test_colour_images_of_floats_with_the_channels_first(tmp_path):
    reddish = threshold_model(np.tile([1, -1, 0], 20) / 20, 0, shape=(4, 5, 3))
    x = np.float32(np.broadcast_to(np.array([0.52, 0.48, 0.2])[:, None, None], (2, 3, 4, 5)))
    run = jaxcov.generate("deephunter", reddish, x, alpha=0.1, out=tmp_path / "run", **QUICK)
    found = run.findings["x"]
    assert found.dtype == np.float32 and found.shape[1:] == (3, 4, 5) and len(found)
    assert (found[:, 0].mean(axis=(1, 2)) < found[:, 1].mean(axis=(1, 2))).all() and jaxcov.replay(run).ok
    np.testing.assert_allclose(found * 255, (found * 255).round(), atol=1e-4)


def test_the_other_oracles():
    settings = {"mutations": "brightness", "evaluations": 2000, "criterion": "nc_raw", "layers": "d0"}
    pair = [BRIGHT, threshold_model(np.ones(16) / 16, 0.55, shape=(4, 4, 1))]
    levels = jaxcov.generate("random", pair, GREY, round_size=80, **settings).findings["x"][:, 0, 0]
    assert set(levels) == set(range(128, 141))
    mean = dense_model((np.ones((16, 1)) / 16, [0], "linear"), shape=(4, 4, 1))
    gaps = jaxcov.generate("random", mean, GREY, task="regression", max_gap=0.1, **settings).findings[
        "distance"
    ]
    assert gaps.min() == 26
    steep = dense_model((np.ones((16, 2)) * 6.5, [0, 0], "exponential"), shape=(4, 4, 1))
    run = jaxcov.generate("random", steep, GREY, task="classes", oracle="not_finite", **settings)
    assert set(run.findings["kind"]) == {"not_finite"} and run.findings["x"].min() == 218


def test_a_run_ends_when_nothing_is_left_to_try():
    wrong = jaxcov.generate("deephunter", BRIGHT, GREY, [1, 1, 0], mutations="brightness").summary
    assert (wrong["stopped"], wrong["already_failing"], wrong["evaluations"]) == ("finished", 3, 0)
    run = jaxcov.generate("deeptest", BRIGHT, GREY, mutations="brightness").summary
    assert (run["stopped"], run["evaluations"]) == ("finished", 60)


def test_quantisation():
    rng = np.random.default_rng(0)
    params = {"d": {"kernel": np.float32(rng.normal(size=(50, 4))), "bias": np.float32(rng.normal(size=4))}}
    kernel, half = params["d"]["kernel"], quantise(params, "float16", 0.3, rng)["d"]
    changed = half["kernel"] != kernel
    assert changed.sum() == 60 and (half["bias"] == params["d"]["bias"]).all()
    assert (half["kernel"][changed] == np.float16(kernel)[changed]).all()
    assert not (quantise(params, "bfloat16", 1, rng)["d"]["kernel"].view(np.uint32) & 0xFFFF).any()
    by_hand = quantise({"d": {"kernel": np.float32([[1.27, 0], [-0.504, 0]])}}, "int8", 1, rng)
    np.testing.assert_allclose(by_hand["d"]["kernel"], [[1.27, 0], [-0.5, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("deephunter", {"criterion": "nlc", "hit_buckets": True}, "criterion='nlc' has none"),
        ("deephunter", {"criterion": "kmnc"}, "needs profile="),
        ("deephunter", {"oracle": "disagreement"}, "twice or more, or quantise="),
        ("deephunter", {"mutations": "fog"}, "unknown mutation 'fog'"),
        ("deephunter", {"scheduler": "best"}, "unknown scheduler="),
        ("deephunter", {"quantise": "int4"}, "unknown quantise="),
        ("deephunter", {"quantise": "int8", "quantise_share": 0.5, "variants": 99}, "more than 32 variants"),
        ("deephunter", {"bounds": "0,200"}, "8-bit images"),
        ("deephunter", {"step": 3}, "unknown setting 'step'"),
        ("dlfuzz", {"criterion": "tknp"}, "names no neurons"),
        ("dlfuzz", {"criterion": "tknc", "neuron_choice": "threshold"}, "needs nc or nc_raw"),
    ],
)
def test_impossible_pairings(tmp_path, method, settings, message):
    with pytest.raises(InputError, match=message):
        jaxcov.generate(method, BRIGHT, GREY, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_table_is_refused():
    with pytest.raises(InputError, match="but the data holds table features"):
        jaxcov.generate("deephunter", threshold_model([1, 1], 0), np.float32([[0.5, 3]]))
