"""FGSM, BIM, DeepFool and C&W, on linear models whose answers are known."""

import jax
import numpy as np
import pytest
import torch

import jaxcov
from jaxcov.graph.trace import Trace
from jaxcov.tasks.classes import Classes
from jaxcov.tasks.decoding import Decoder
from tests import sequence_toys as toys
from tests.toys import dense_model, threshold_model

WEIGHTS = np.array([1.0, -2.0, 0.0, 2.0])
SEED = np.full((1, 2, 2), 0.5, np.float32)  # its score is 0.5


def found(method, model, x=SEED, **settings):
    return jaxcov.generate(method, model, x, bounds=(0, 1), **settings)


def test_fgsm_takes_one_signed_step_and_bim_stops_at_the_first_failure():
    model = threshold_model(WEIGHTS, 0.9, shape=(2, 2))
    np.testing.assert_allclose(found("fgsm", model, linf=0.1).findings["x"].ravel(), [0.6, 0.4, 0.5, 0.6])
    assert found("fgsm", model, linf=0.07).summary["out_of_steps"] == 1
    # Each step of 0.03 adds 0.15 to the score.
    run = found("bim", model, linf=0.3, step=0.03)
    assert run.findings["steps"] == 3 and run.findings["distance"] == pytest.approx(0.09)


def test_the_loss_points_as_cross_entropy_does_even_where_that_is_flat():
    logits = np.float32([[1, 2, 0.5], [40, 1, 3]])
    ours = jax.grad(lambda z: Classes().attack_loss(Trace(z, z, {}, {}, {}), np.int32([1, 0])).sum())(logits)
    exact = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    others = exact.softmax(1)[[0, 0, 1, 1], [0, 2, 1, 2]].reshape(2, 2).sum(1)
    (-torch.log1p(-others)).sum().backward()
    np.testing.assert_allclose(ours[0], exact.grad[0] / others[0].item(), rtol=1e-5)
    np.testing.assert_allclose(ours[1], [-1, 0.119203, 0.880797], rtol=1e-5)


def test_deepfool_goes_to_the_nearest_boundary_not_the_best_class():
    # Class 1 trails by 0.1 at a slope of 0.2, and class 2 by 1 at a slope of 5.
    kernel = np.array([[0, 0.2, 0], [0, 0, 3], [0, 0, 4], [0, 0, 0]])
    model = dense_model((kernel, [0, -0.2, -4.5], "softmax"), shape=(2, 2))
    run = found("deepfool", model)
    assert run.findings["got"] == 2 and run.findings["steps"] == 1
    np.testing.assert_allclose(run.findings["x"].ravel() - 0.5, 1.02 * np.array([0, 3, 4, 0]) / 25, atol=1e-4)


def test_cw_shrinks_its_change_towards_the_least_that_fails():
    model = threshold_model(WEIGHTS, 0.9, shape=(2, 2))  # the least is 0.08
    first, last = (found("cw", model, linf=0.4, step=0.3, successes=n).findings["distance"] for n in (1, 30))
    assert first == pytest.approx(0.3, abs=1e-3) and 0.08 < last <= 0.1


@pytest.mark.integration
def test_cw_keeps_a_success_when_the_budget_ends_and_runs_in_64_bit_mode():
    with jax.enable_x64():
        run = found(
            "cw",
            threshold_model(WEIGHTS, 0.9, shape=(2, 2)),
            linf=0.4,
            step=0.3,
            successes=30,
            evaluations=40,
        )
    assert (run.summary["findings"], run.summary["evaluations"]) == (1, 40) and run.findings["steps"] < 40


@pytest.mark.integration
def test_cw_makes_a_recogniser_write_the_phrase(tmp_path):
    model, x = toys.recogniser(), toys.sounds(6)
    run = jaxcov.generate(
        "cw", model, x, phrase="Three", linf=20_000, step=30, steps=100, successes=2, out=tmp_path / "run"
    )
    assert run.summary["findings"] and jaxcov.replay(run).ok
    scores = model(run.findings["x"] / 32768)
    for row, sound, best in zip(
        run.findings["seed_row"], run.findings["x"], scores.argmax(axis=2), strict=True
    ):
        length = len(np.trim_zeros(x[row], "b"))
        assert not sound[length:].any()
        assert [
            token for token in torch.tensor(best.tolist()[: -(-length // 256)]).unique_consecutive() if token
        ] == [3]
    out = jaxcov.export(run, tmp_path / "sounds")
    heard = jaxcov.load_data(out / "finding_0.wav")
    assert (heard.x[0].tolist(), heard.sample_rate) == (
        np.trim_zeros(run.findings["x"][0], "b").tolist(),
        toys.RATE,
    )
    assert "finding_0.wav" in (out / "findings.txt").read_text() and (run.path / "findings.png").exists()


def test_the_ctc_loss_is_pytorchs():
    scores = np.random.default_rng(0).normal(size=(2, 6, 4)).astype(np.float32)
    trace = Trace(scores, scores, {}, {}, {}, {}, np.arange(6) < np.array([[6], [4]]))
    ours = Decoder("ctc", 4, blank=0).loss(trace, np.int32([[1, 1, 3], [2, -1, -1]]))
    theirs = torch.nn.functional.ctc_loss(
        torch.tensor(scores).log_softmax(2).transpose(0, 1),
        torch.tensor([1, 1, 3, 2]),
        [6, 4],
        [3, 1],
        reduction="none",
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "model", "x", "settings", "message"),
    [
        ("fgsm", toys.text_classifier(), toys.texts(3), {}, "try rnntest"),
        ("deepfool", toys.recogniser(), toys.sounds(3), {}, "needs a classifier"),
        ("cw", toys.recogniser(), toys.sounds(3), {"phrase": "one nine"}, "holds 'nine'"),
        ("cw", toys.recogniser(), toys.sounds(3), {}, "give phrase="),
        ("bim", toys.recogniser(), toys.sounds(3), {"linf": 0.01}, "16-bit scale"),
    ],
)
def test_refusals(method, model, x, settings, message):
    with pytest.raises(jaxcov.InputError, match=message):
        jaxcov.generate(method, model, x, **settings)
