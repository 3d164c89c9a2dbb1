"""What a model's output means is known or asked for, and never guessed."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import jaxcov
from jaxcov.core.task_names import BINARY_LOSS, CATEGORICAL_LOSS, REGRESSION_LOSS
from jaxcov.tasks.inference import TaskOptions
from tests.defaults.nets import Then, fitted, mlp, outputs, search
from tests.tiers import in_tiers
from tests.toys import dense_model

ROWS = np.arange(30)
CLASS_NUMBERS, ONE_HOT = ROWS % 3, np.eye(3)[ROWS % 3]
MULTI_HOT = np.c_[ROWS % 2, ROWS % 3 == 0, ROWS % 5 == 0] * 1.0


def task_of(width, head, y, loss=None):
    model = dense_model((np.ones((2, width)), np.zeros(width), head)).changed(loss=loss)
    return TaskOptions().resolve(model, jaxcov.load_data(np.zeros((30, 2)), y))


@pytest.mark.parametrize(
    ("width", "head", "y", "loss", "task"),
    [
        (1, "linear", ROWS % 2, None, "classes"),
        (1, "linear", ROWS % 2 == 0, None, "classes"),
        (1, "linear", np.where(ROWS % 2, "yes", "no"), None, "classes"),
        (1, "linear", ROWS, None, "regression"),
        (1, "linear", ROWS % 2, REGRESSION_LOSS, "regression"),
        (1, "linear", None, BINARY_LOSS, "classes"),
        (1, "sigmoid", None, None, "classes"),
        (1, "sigmoid", None, REGRESSION_LOSS, "regression"),
        (1, "sigmoid", ROWS / 30, None, "regression"),
        (1, "angle", None, None, "regression"),
        (3, "softmax", None, None, "classes"),
        (3, "softmax", None, REGRESSION_LOSS, "classes"),
        (3, "linear", CLASS_NUMBERS, None, "classes"),
        (3, "linear", ONE_HOT, None, "classes"),
        (3, "linear", MULTI_HOT, None, "multilabel"),
        (3, "linear", 2 * ONE_HOT, None, "regression"),
        (3, "linear", None, CATEGORICAL_LOSS, "classes"),
        (3, "linear", None, REGRESSION_LOSS, "regression"),
        (3, "sigmoid", None, BINARY_LOSS, "multilabel"),
        (3, "sigmoid", CLASS_NUMBERS, BINARY_LOSS, "classes"),
        (3, "sigmoid", MULTI_HOT / 2, BINARY_LOSS, "regression"),
        (3, "sigmoid", CLASS_NUMBERS, REGRESSION_LOSS, "classes"),
        (3, "softmax", (ONE_HOT + 1) / 4, REGRESSION_LOSS, "regression"),
        (3, "sigmoid", MULTI_HOT, None, "multilabel"),
    ],
)
def test_the_evidence_settles_the_task(width, head, y, loss, task):
    assert task_of(width, head, y, loss) == task


@pytest.mark.parametrize(
    ("width", "head", "y"),
    [
        (1, "linear", None),
        (1, "relu", None),
        (1, "linear", 2 * (ROWS % 2) - 1),
        (1, "linear", 0.05 + 0.9 * (ROWS % 2)),
        (3, "linear", None),
        (3, "sigmoid", None),
        (3, "linear", (ONE_HOT + 1) / 4),
    ],
)
def test_two_readings_are_named_with_the_flag_that_chooses(width, head, y):
    with pytest.raises(jaxcov.InputError, match=r"task='\w+'.* or task='\w+'"):
        task_of(width, head, y)


def test_a_stray_label_makes_no_regression_of_a_classifier():
    with pytest.raises(jaxcov.InputError, match="nearly all labels are 0 or 1, but one is -1"):
        task_of(1, "linear", np.where(ROWS == 0, -1, ROWS % 2))


def test_bare_outputs_are_refused_by_a_search_but_not_by_neuron_coverage(rng):
    net, x = mlp(4, 2), rng.normal(size=(100, 4)).astype("f4")
    with pytest.raises(jaxcov.InputError, match="task"):
        search(net, x, max_failing_seeds=0)
    assert jaxcov.measure(net, x)[0].covered


@pytest.mark.integration
def test_one_logit_is_searched_and_repaired_as_a_classifier(cancer):
    x, y = cancer
    net = fitted(mlp(30, 1), x[:400], y[:400, None].astype("f4"), nn.BCEWithLogitsLoss(), 60)
    run = search(net, x[400:], y[400:], max_failing_seeds=0)
    found = run.findings
    assert not run.passed and len(found["x"])
    assert ((outputs(net, found["x"])[:, 0] > 0) != y[400:][found["seed_row"]]).all()
    repaired = jaxcov.repair(net, x[400:], y[400:], profile=(x[:400], y[:400]), rounds=1, linf=0.3)
    assert repaired.after.accuracy > 0.95
    assert np.abs(repaired.model(x)).mean() > 3  # least squares would have pulled the logits to 0 and 1


@pytest.mark.integration
def test_an_output_fitted_to_0_and_1_is_not_taken_for_a_logit(cancer):
    x, y = cancer
    net = fitted(mlp(30, 1), x, y[:, None].astype("f4"), nn.MSELoss())
    with pytest.raises(jaxcov.InputError, match=r"part at 0\.5"):
        search(net, x, y)


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    x = np.random.default_rng(0).normal(size=(300, 6)).astype("f4")
    y = (x[:, :3] > 0).astype("f4")
    return fitted(mlp(6, 3), x, y, nn.BCEWithLogitsLoss()), x, y


@pytest.mark.parametrize("method", ["auto", "bim"])
def test_multilabel_findings_change_a_label(tagger, tmp_path, method):
    net, x, y = tagger
    run = jaxcov.generate(method, net, x, y, evaluations=10_000, class_names="a,b,c", out=tmp_path / "run")
    found, got = run.findings, outputs(net, run.findings["x"]) > 0
    assert run.summary["settings"]["task"] == "multilabel" and len(got)
    assert run.summary["models"][0]["accuracy"] == ((outputs(net, x) > 0) == y).all(axis=1).mean()
    assert (got != y[found["seed_row"]]).any(axis=1).all()
    assert (found["expected"] == y[found["seed_row"]]).all() and (found["got"][:, 0] == got).all()
    assert jaxcov.replay(run).ok
    assert "a + b" in jaxcov.report(run, baseline="none").read_text()


@pytest.mark.integration
def test_multilabel_models_are_compared_mutated_and_repaired(tagger, tmp_path):
    net, x, y = tagger
    other = fitted(mlp(6, 3), x, y, nn.BCEWithLogitsLoss(), 30)
    found = jaxcov.generate("deepxplore", [net, other], x, y).findings["x"]
    assert len(found) and ((outputs(net, found) > 0) != (outputs(other, found) > 0)).any(axis=1).all()

    run = jaxcov.mutate(net, x, y, operators="gf", mutants=4, out=tmp_path / "run")
    for name, accuracy in zip(run.mutants["name"], run.mutants["accuracy"], strict=True):
        assert accuracy == pytest.approx(((jaxcov.load_mutant(run, name)(x) > 0) == y).all(axis=1).mean())

    assert jaxcov.repair(net, x, y, rounds=1, linf=0.2).after.accuracy > 0.85


def softmax(z):
    return z.softmax(1)


TAILS = {
    "softmax twice": lambda z: softmax(softmax(z)),
    "log of softmax": lambda z: torch.log(softmax(z) + 1e-7),
    "mean of two": lambda z: (softmax(z) + softmax(2 * z)) / 2,
    "percent": lambda z: 100 * softmax(z),
    "written out": lambda z: (
        (z - z.max(1, keepdim=True)[0]).exp() / (z - z.max(1, keepdim=True)[0]).exp().sum(1, keepdim=True)
    ),
}


@pytest.fixture(scope="module")
def sure(digits):
    """A classifier whose softmax is saturated, with its seeds and the count that its logits give."""
    torch.manual_seed(0)
    x, y = digits.x.reshape(-1, 64).astype("f4") / 255, digits.y.astype(int)
    net = fitted(mlp(64, 10), x, y)
    net[2].weight.data *= 30
    net[2].bias.data *= 30
    return net, x[:150], search(net, x[:150], task="classes", linf=0.1).summary["failing_seeds"]


@pytest.mark.parametrize("tail", in_tiers(TAILS))
def test_what_follows_a_softmax_loses_no_failing_seed(sure, tail):
    net, x, failing = sure
    module = Then(TAILS[tail], net)
    run = search(module, x, linf=0.1)  # nor does it need labels to be known as a classifier
    assert run.summary["failing_seeds"] == failing > 20
    assert (outputs(module, run.findings["x"]).argmax(axis=1) != run.findings["expected"]).all()


@pytest.mark.integration
def test_an_ensemble_is_judged_by_its_mean_and_searched_as_well_as_its_members(sure):
    net, x, failing = sure
    twin = mlp(64, 10)
    twin.load_state_dict(
        {name: w + 1e-3 * w.std() * torch.randn_like(w) for name, w in net.state_dict().items()}
    )
    module = Then(lambda a, b: (softmax(a) + softmax(b)) / 2, net, twin)
    found = search(module, x, linf=0.1).findings
    assert len(found["x"]) >= 0.95 * failing
    assert (outputs(module, found["x"]).argmax(axis=1) != found["expected"]).all()


@pytest.mark.parametrize(
    "tail",
    in_tiers(
        [
            lambda z: softmax(z) * torch.tensor([1.0, 3.0]),
            lambda z: softmax(z)[:, 1:],
            lambda z: 1 - softmax(z)[:, :1],
            lambda z: torch.cat([1 - (p := torch.sigmoid(z[:, 1:] - z[:, :1])), p], 1),
            lambda z: (torch.sigmoid(z[:, 1:]) + torch.sigmoid(-z[:, :1])) / 2,
        ]
    ),
)
def test_the_verdict_is_always_that_of_the_model_s_own_output(cancer, tail):
    x, y = cancer
    module = Then(tail, fitted(mlp(30, 2), x, y, steps=30))

    def answers(rows):
        scores = outputs(module, rows)
        return scores[:, 0] > 0.5 if scores.shape[1] == 1 else scores.argmax(axis=1)

    run = search(module, x, y, linf=0.2)
    assert run.summary["already_failing"] == (answers(x) != y).sum()
    assert len(found := run.findings["x"]) and (answers(found) != y[run.findings["seed_row"]]).all()


@pytest.mark.parametrize("model", ["pdf1", "lstm"])
def test_training_makes_no_classes_of_prices_or_ages(rng, model):
    x = rng.normal(size=(400, 5))
    for y in (rng.integers(9000, 30_000, 400), rng.integers(18, 70, 400)):
        with pytest.raises(jaxcov.InputError, match=r"quantities.*task='classes'"):
            jaxcov.train(model, x, y, epochs=1)


def test_the_gap_of_a_regression_suits_each_output(rng):
    x = rng.normal(size=(64, 2)).astype("f4")
    x[0, 0] = -9999
    model = dense_model((np.diag([1e5, 1.0]), [5e5, 0], "linear"))
    for method in ("auto", "bim"):
        gaps = jaxcov.generate(method, model, x, task="regression", evaluations=200).summary["settings"][
            "max_gap"
        ]
        np.testing.assert_allclose(gaps, [5e4, 0.5], rtol=0.35)


def test_prices_can_disagree_without_a_change_of_sign(rng):
    x = rng.normal(size=(64, 2)).astype("f4")
    models = [dense_model(([[1e5], [slope]], [1e6], "linear")) for slope in (0, 2e4)]
    assert jaxcov.generate("deepxplore", models, x, task="regression").summary["findings"]


class Standardised(nn.Module):
    def __init__(self, x):
        super().__init__()
        self.register_buffer("mean", torch.tensor(x.mean(axis=0)))
        self.register_buffer("std", torch.tensor(x.std(axis=0)))
        self.layers = mlp(x.shape[1], 1)

    def forward(self, x):
        return self.layers((x - self.mean) / self.std).squeeze(-1)


@pytest.mark.integration
def test_an_audit_of_one_logit_and_a_table_of_dummies_needs_no_flag(rng, tmp_path):
    frame = pd.DataFrame({"income": rng.normal(4e4, 1e4, 500).round(2), "plan": rng.choice(list("abc"), 500)})
    frame, y = pd.get_dummies(frame), (frame.income > 4e4 + 5e3 * (frame.plan == "a")).to_numpy()
    frame.assign(churn=y * 1).to_csv(tmp_path / "test.csv", index=False)
    x = frame.to_numpy("f4")
    net = fitted(Standardised(x), x, y.astype("f4"), nn.BCEWithLogitsLoss())

    found = jaxcov.audit(net, tmp_path / "test.csv", out=tmp_path / "run", evaluations=20_000).findings
    step = np.array([0.1 * x[:, 0].std(), 0, 0, 0])
    right, up, down = ((outputs(net, rows) > 0) == y for rows in (x, x + step, x - step))
    assert sorted(found["seed_row"]) == np.flatnonzero(right & ~(up & down)).tolist() != []
    assert (found["x"][:, 1:] == x[found["seed_row"], 1:]).all()
    with pytest.raises(jaxcov.InputError, match="takes rows of 4 values, but the data's have 6"):
        jaxcov.measure(net, np.zeros((3, 6)))


@pytest.mark.integration
def test_a_model_that_answers_all_rows_alike_does_not_pass(rng):
    x = rng.normal(size=(1000, 2))
    y = (x[:, 0] > 1.8).astype(int)
    model = dense_model(([[1], [0]], [-1.8], "linear"))
    with pytest.raises(jaxcov.InputError, match=r"as it is fed, but .* mean="):
        search(model, x - 50, y)
    with pytest.raises(jaxcov.InputError, match="every row the same answer"):
        search(dense_model(([[-1], [0]], [1.8], "softplus")), x, 1 - y)


def test_outputs_far_from_their_labels_are_refused(rng):
    x = rng.normal(size=(50, 1))
    with pytest.raises(jaxcov.InputError, match="RMSE of"):
        search(dense_model(([[1]], [0], "linear")), x, x[:, 0] + 100)


@pytest.mark.integration
def test_repair_does_not_ruin_a_model_of_raw_columns(rng):
    x = np.c_[rng.normal(5e4, 1e4, 400), rng.normal(size=400)].astype("f4")
    y = (x[:, 0] / 1e4 + x[:, 1] > 5).astype(int)
    model = dense_model(([[5e-4], [5]], [-25], "linear"))
    assert jaxcov.repair(model, x, y, rounds=1).after.accuracy > 0.9
