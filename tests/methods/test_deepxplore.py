"""Whole searches, whose stored findings are judged by code that jaxcov does not share."""

import dataclasses
import os

import numpy as np
import pytest

import jaxcov
from experiments.assets import DRIVING, LENETS, MNIST, PDF, PDF_MODELS
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from tests import independent
from tests.toys import dense_model, threshold_model


def stored(folder):
    parts = [np.load(path) for path in sorted((folder / "findings").glob("*.npz"))]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def files(specs):
    return [str(spec).rpartition("@")[2] for spec in specs]


def assert_real(models, found, seeds, prepare):
    before, after = (independent.votes(files(models), prepare(x)) for x in (seeds, found["x"]))
    assert (before == found["expected"][:, None]).all()
    assert (after != after[:, :1]).any(axis=1).all()
    assert np.array_equal(after, found["got"])
    assert (found["x"].dtype, found["x"].shape) == (seeds.dtype, seeds.shape)


def assert_obeys(constraint, x, seeds, side):
    moved = x.astype(int) - seeds
    assert moved.any(axis=(1, 2)).all()
    if constraint == "occl":
        assert not moved[:, side:].any()
        assert not moved[:, :, side:].any()
    elif constraint == "blackout":
        assert -128 <= moved.min() <= moved.max() <= 0
    else:
        for image, seed in zip(x, seeds.astype(int), strict=True):
            assert any(np.array_equal(image, (seed + offset).clip(0, 255)) for offset in range(-64, 65))


@pytest.mark.integration
@pytest.mark.parametrize("constraint", ["occl", "light", "blackout"])
def test_findings_on_digits(constraint, digit_models, digits, tmp_path):
    run = jaxcov.generate(
        "deepxplore", digit_models, "digits", constraint=constraint, rows="20:", out=tmp_path / "run"
    )
    found = stored(run.path)
    seeds = digits.x[found["seed_row"]]
    assert len(seeds) == run.summary["findings"] >= 3
    assert_real(digit_models, found, seeds, lambda x: x[..., None] / 255)
    assert_obeys(constraint, found["x"], seeds, side=3)
    assert np.array_equal(found["distance"], np.abs(found["x"].astype(int) - seeds).max(axis=(1, 2)))
    assert jaxcov.replay(run).ok


@pytest.mark.integration
def test_the_headline_job(mnist, tmp_path):
    settings = {"constraint": "occl", "step": 255, "steps": 20, "split": "test", "rows": "0:2000"}
    run = jaxcov.generate("deepxplore", LENETS, MNIST, out=tmp_path / "run", **settings)
    found, clean = stored(run.path), independent.votes(files(LENETS), mnist[0][:2000, ..., None] / 255)
    assert run.summary["failing_seeds"] == len(set(found["seed_row"])) >= 765
    assert run.summary["already_failing"] == (clean != clean[:, :1]).any(axis=1).sum()
    assert_real(LENETS, found, mnist[0][found["seed_row"]], lambda x: x[..., None] / 255)
    assert_obeys("occl", found["x"], mnist[0][found["seed_row"]], side=10)


@pytest.mark.integration
@pytest.mark.parametrize("constraint", ["light", "blackout"])
def test_default_steps_keep_the_seed_recognisable(constraint, mnist):
    found = jaxcov.generate("deepxplore", LENETS, MNIST, constraint=constraint, rows="0:600").findings
    seeds = mnist[0][found["seed_row"]]
    assert len(seeds) >= 15
    assert_real(LENETS, found, seeds, lambda x: x[..., None] / 255)
    assert_obeys(constraint, found["x"], seeds, side=10)
    for image, seed in zip(found["x"], seeds, strict=True):
        assert np.corrcoef(image.ravel(), seed.ravel())[0, 1] > 0.85
        assert np.ptp(image) >= 120


@pytest.mark.integration
@pytest.mark.parametrize("form", ["standardised", "raw"])
def test_findings_on_pdf_features(form, assets, tmp_path):
    table = dict(np.load(PDF))
    mean, scale, whole = table["mean"], table["scale"], table["feature_types"] != "float"
    settings = {"x_key": "raw", "mean": mean, "std": scale} if form == "raw" else {}
    run = jaxcov.generate("deepxplore", PDF_MODELS, PDF, out=tmp_path / "run", **settings)
    found = stored(run.path)
    seeds, change = table["raw_test" if settings else "x_test"][found["seed_row"]], found["raw_change"]
    raw = table["raw_test"][found["seed_row"]] + change
    assert len(seeds) > 1000
    assert_real(PDF_MODELS, found, seeds, lambda x: (x - mean) / scale if settings else x)
    assert (change[:, whole] % 1 == 0).all()
    assert (change[:, table["increase_only"]] >= 0).all()
    frozen = ~table["increase_only"] & ~table["increase_or_decrease"]
    assert np.array_equal(found["x"][:, frozen], seeds[:, frozen])
    assert (raw[:, table["raw_test"].min(axis=0) >= 0] >= 0).all()
    assert change[:, list(table["feature_names"]).index("createdate_ts")].any()
    if settings:
        assert np.array_equal(found["x"], raw)
    else:
        np.testing.assert_allclose(found["x"], (raw - mean) / scale, rtol=3e-7, atol=1e-6)
    assert jaxcov.replay(run).ok


@pytest.mark.skipif(not os.environ.get("JAXCOV_SLOW"), reason="trains for a minute; set JAXCOV_SLOW=1")
def test_findings_on_dave_networks(assets, tmp_path):
    paths = [tmp_path / f"dave_{name}.safetensors" for name in ("orig", "norminit", "dropout")]
    with np.load(DRIVING) as file:
        frames, angles = file["x"], file["steering_angle"]
    for path in paths:
        jaxcov.train(path.stem, DRIVING, epochs=10, batch_size=16, out=path)
        assert np.square(independent.steering(path, frames / 255) - angles).mean() < angles.var()
    run = jaxcov.generate("deepxplore", paths, DRIVING, rows="0:40", steps=20, out=tmp_path / "run")
    found = stored(run.path)
    got = np.stack([independent.steering(path, found["x"] / 255) for path in paths], axis=1)
    assert len(got) >= 10
    assert ((np.ptp(got, axis=1) > 0.2) & (got.min(axis=1) < 0) & (got.max(axis=1) > 0)).all()
    np.testing.assert_allclose(found["got"], got, atol=1e-4)
    assert_obeys("occl", found["x"].reshape(-1, 100, 100, 3), frames[found["seed_row"]], side=50)
    assert jaxcov.replay(run).ok


@pytest.mark.integration
def test_findings_on_sparse_feature_lists(tmp_path):
    rng, apps = np.random.default_rng(0), tmp_path / "apps/feature_vectors"
    names = sorted(
        f"{family}::item{i:02}" for family in ("api_call", "permission", "intent", "url") for i in range(15)
    )
    malware = rng.random(200) < 0.5
    on = rng.random((200, 60)) < np.where(malware[:, None] == (np.arange(60) % 2 == 0), 0.25, 0.08)
    apps.mkdir(parents=True)
    for index, row in enumerate(on):
        (apps / f"{index:04x}").write_text("".join(f"{names[i]}\n" for i in np.flatnonzero(row)))
    listed = "".join(f"{index:04x},Family\n" for index in np.flatnonzero(malware))
    (apps.parent / "sha256_family.csv").write_text(f"sha256,family\n{listed}")
    paths = [tmp_path / f"drebin{i}.safetensors" for i in (1, 2, 3)]
    for path in paths:
        jaxcov.train(path.stem, apps.parent, epochs=15, out=path)
    run = jaxcov.generate("deepxplore", paths, apps.parent, out=tmp_path / "run")
    found = stored(run.path)
    seeds, manifest = (
        on[found["seed_row"]],
        np.array([name.startswith(("intent", "permission")) for name in names]),
    )
    assert len(seeds) >= 10
    assert_real(paths, found, seeds, lambda x: x)
    assert (found["x"] >= seeds).all()
    assert np.array_equal(found["x"][:, ~manifest], seeds[:, ~manifest])
    assert jaxcov.replay(run).ok


def test_each_model_gets_its_own_preprocessing(tmp_path):
    # Both read red alone. The first flips at 100.5; the second, whose last channel is red, at 110.5.
    rgb = threshold_model([1, 0, 0], 100.5 / 255, shape=(1, 1, 3))
    bgr = threshold_model([0, 0, 1], 5.25, shape=(1, 1, 3)).with_preprocessing(
        divide=1, mean=(0, 0, 100), std=2, bgr=True
    )
    seeds = np.uint8([[95, 7, 200], [105, 0, 0], [111, 0, 0]]).reshape(3, 1, 1, 3)
    run = jaxcov.generate(
        "deepxplore", [rgb, bgr], seeds, step=0.5, lambda1=300, lambda2=0, target=0, out=tmp_path / "run"
    )
    assert run.findings["x"].reshape(-1, 3).tolist() == [[101, 7, 200], [110, 0, 0]]
    assert run.summary["already_failing"] == 1
    assert jaxcov.replay(run).ok


def test_a_single_sigmoid_is_two_classes():
    models = [dense_model(([[1]], [-10.5], "sigmoid")), threshold_model([1], 20.5)]
    run = jaxcov.generate("deepxplore", models, np.array([[7]]), step=1, linf=9, target=0, lambda1=3)
    assert (run.findings["x"].tolist(), run.findings["got"].tolist()) == ([[11]], [[1, 0]])


@pytest.mark.integration
def test_the_neuron_term_steers_the_search():
    # The class terms are flat here. Only waking the hidden neuron leads to where the models differ.
    flat = dense_model(
        ([[1]], [0], "linear"), ([[1, 1]], [-9.5, -9.5], "relu"), ([[0, 1], [0, 0]], [0.1, 0], "linear")
    )
    constant = dense_model(([[0]], [0], "linear"), ([[0, 0]], [1, 0], "linear"))
    for lambda2, findings in ((0, 0), (1, 1)):
        settings = {"step": 1, "linf": 9, "layers": "d0", "lambda2": lambda2, "task": "classes"}
        assert (
            jaxcov.generate("deepxplore", [flat, constant], np.array([[5]]), **settings).summary["findings"]
            == findings
        )


@pytest.mark.integration
def test_named_features_keep_their_rule_when_the_seeds_are_an_array():
    names = ("api_call::a", "permission::b")
    models = [dataclasses.replace(threshold_model([1, 1], level), features=names) for level in (0.5, 5)]
    run = jaxcov.generate("deepxplore", models, np.zeros((1, 2), np.uint8), target=0, lambda1=3, lambda2=0)
    assert run.findings["x"].tolist() == [[0, 1]]


@pytest.mark.integration
def test_outputs_that_are_not_one_class_vector_are_refused():
    labels, x = dense_model((np.eye(3), np.zeros(3), "sigmoid")), np.eye(3) * 2.5
    with pytest.raises(jaxcov.InputError, match="ends in 3 sigmoids"):
        jaxcov.generate("deepxplore", [labels, labels], x)
    assert jaxcov.generate("deepxplore", [labels, labels], x, task="classes").summary["seeds"] == 3
    net = GraphBuilder((2, 2, 3))
    net.add("per_pixel", ops.Activate(), activation="softmax")
    with pytest.raises(jaxcov.InputError, match=r"shape \(2, 2, 3\), not one vector"):
        jaxcov.generate(
            "deepxplore", [jaxcov.Model(net.graph(), {})] * 2, np.zeros((1, 2, 2, 3)), task="classes"
        )
