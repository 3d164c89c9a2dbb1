"""The task `embedding`, and through it the oracles of every task whose answer is an array."""

import numpy as np
import pytest

import jaxcov
from tests.tiers import in_tiers
from tests.toys import dense_model

RNG = np.random.default_rng(0)
KERNEL = RNG.normal(size=(36, 8))
LABELS = np.arange(12) % 3
X = (128 + 10 * RNG.normal(size=(3, 6, 6, 1))[LABELS] + 3 * RNG.normal(size=(12, 6, 6, 1))).astype(np.uint8)


def encoder(kernel=KERNEL):
    return dense_model((kernel, -kernel.sum(axis=0) * 128 / 255, "linear"), shape=(6, 6, 1))


def embed(x, kernel=KERNEL):
    vectors = (x.reshape(len(x), -1) - 128.0) @ kernel
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def fail_in_numpy(findings, gap, labels=None):
    """Returns which findings have drifted, and which have an unrelated nearest neighbour."""
    rows, seeds = embed(X), findings["seed_row"]
    distances = 1 - embed(findings["x"]) @ rows.T
    nearest = distances.argmin(axis=1)
    unrelated = 1 - (rows[nearest] * rows[seeds]).sum(axis=1) > gap
    unrelated &= labels is None or labels[nearest] != labels[seeds]
    return distances[np.arange(len(seeds)), seeds] > gap, unrelated


METHODS = [
    ("bim", {"linf": 12}),
    ("deephunter", {"evaluations": 600, "criterion": "nc"}),
    ("auto", {"evaluations": 1500}),
]


@pytest.mark.parametrize(("method", "settings"), in_tiers(METHODS))
def test_findings_fail_again_in_numpy_and_in_replay(method, settings, tmp_path):
    run = jaxcov.generate(method, encoder(), X, LABELS, task="embedding", out=tmp_path / "run", **settings)
    rows, gap = embed(X), run.summary["settings"]["max_gap"]
    assert gap == pytest.approx(np.median((1 - rows @ rows.T)[~np.eye(12, dtype=bool)]) / 2, rel=0.05)
    nearest = (rows @ rows.T - 3 * np.eye(12)).argmax(axis=1)
    assert run.summary["models"][0]["neighbour_accuracy"] == (LABELS[nearest] == LABELS).mean()
    assert run.summary["already_failing"] == 0 < run.summary["findings"]
    assert np.logical_or(*fail_in_numpy(run.findings, gap, LABELS)).all()
    assert jaxcov.replay(run).ok


@pytest.mark.integration
def test_an_audit_finds_changed_neighbours_and_shows_them(tmp_path):
    run = jaxcov.audit(encoder(), X, task="embedding", gradient_linf=12, evaluations=2000, out=tmp_path / "a")
    drifted, unrelated = fail_in_numpy(run.findings, run.summary["settings"]["max_gap"])
    assert (drifted | unrelated).all()
    assert (unrelated & ~drifted).any()
    for page in (run.path / "report.html", jaxcov.report(run, tmp_path / "again.html")):
        assert "the seed as nearest neighbour → another row" in page.read_text()
        assert "new neighbour" in page.read_text()


@pytest.mark.integration
def test_two_encoders_disagree_by_the_angle_between_their_answers():
    other = KERNEL + 0.1 * np.random.default_rng(1).normal(size=KERNEL.shape)
    run = jaxcov.generate(
        "deephunter", [encoder(), encoder(other)], X, task="embedding", max_gap=0.008, evaluations=600
    )
    x = run.findings["x"]
    ours, theirs, rows = embed(x), embed(x, other), embed(X)
    drift = 1 - (ours * theirs).sum(axis=1)
    assert len(x)
    assert ((drift > 0.008) | ((1 - theirs @ rows.T).min(axis=1) < drift)).all()


def test_what_cannot_serve_the_task_is_refused_by_name():
    with pytest.raises(jaxcov.InputError, match="needs one vector"):
        jaxcov.generate(
            "bim", dense_model((np.ones((36, 1)), [0], "linear"), shape=(6, 6, 1)), X, task="embedding"
        )
    with pytest.raises(jaxcov.InputError, match="the task is embedding"):
        jaxcov.mutate(encoder(), X, task="embedding")
