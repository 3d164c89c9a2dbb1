"""`mutate` as users call it: scores, filters, reduction and refusals."""

import csv

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxcov
from experiments.assets import LENET5
from jaxcov.core.errors import InputError
from jaxcov.jobs.mutate.evaluation import Evaluation
from tests.runs.mutate.cases import ECHO, X, Y, blobs, plain_errors
from tests.sequence_toys import language_model, texts


def test_a_run_by_hand(tmp_path, capsys):
    """T′ is the first five rows. A blocked neuron loses its class, and the switch loses both."""
    run = jaxcov.mutate(
        ECHO, X, Y, operators="NEB, ns,ld,state_clear", max_error=0.6, out=tmp_path / "run", verbose=True
    )
    table, summary = run.mutants, run.summary
    errors = dict(zip(table["change"], table["errors"].tolist(), strict=True))
    assert errors.pop(next(what for what in errors if "switches" in what)) == [2, 3]
    assert errors == {"blocks d0[0]": [2, 0], "blocks d0[1]": [0, 3], "bypasses d0": [0, 0]}
    assert [summary[name] for name in ("mutants", "passed", "kept", "evaluations")] == [4, 3, 3, 24]
    assert (summary["mutation_score"], summary["aer"]) == pytest.approx((2 / 6, (2 / 5 + 3 / 5) / 3))
    assert [(own["mutation_score"], own["aer"]) for own in summary["operators"].values()] == [
        (0.5, 0.5),
        (None, None),
        (0, 0),
        (None, None),
    ]
    assert [(own["rows"], own["mutation_score"], own["aer"]) for own in summary["classes"]] == [
        (2, 1 / 3, 1 / 3),
        (3, 1 / 3, 1 / 3),
    ]
    assert summary["survivors"] == ["ld-0"]
    said = capsys.readouterr().out
    assert (
        "state_clear: no legal site: the model has no recurrent layer" in said and "ld-0  bypasses d0" in said
    )
    loaded = jaxcov.load_run(tmp_path / "run")
    assert loaded.summary == summary
    np.testing.assert_equal(loaded.mutants, table)
    with (tmp_path / "run/mutants.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["killed", "killed", "filtered", "survived"]


def test_the_filters_and_the_weakest_class():
    def passed(**settings):
        return jaxcov.mutate(ECHO, X, Y, operators="neb", **settings).summary

    assert (passed()["passed"], passed()["mutation_score"]) == (0, None)
    assert (passed(max_error=0.4)["passed"], passed(max_error=0.4)["weakest_classes"]) == (1, [1])
    # Of the original's 5 right rows they keep 3, and gain the last; or keep 2.
    assert [passed(max_error=1, relative_accuracy=share)["passed"] for share in (0.4, 0.8, 0.9)] == [2, 1, 0]


def test_without_labels_the_model_s_own_answers_count():
    assert sorted(jaxcov.mutate(ECHO, X, operators="neb").mutants["errors"].tolist()) == [[0, 3], [3, 0]]


@pytest.mark.integration
def test_fast_scores_equal_those_of_each_exported_mutant(reduced, digit_models, digits):
    x, y = digits.x / reduced.summary["models"][0]["preprocessing"]["divide"], digits.y
    right = jaxcov.load_model(digit_models[1]).logits(x).argmax(axis=1) == y
    errors = np.array([plain_errors(reduced, name, x, y, right) for name in reduced.mutants["name"]])
    np.testing.assert_array_equal(reduced.mutants["errors"], errors)
    passed = errors.sum(axis=1) <= 0.2 * right.sum()
    assert reduced.summary["mutation_score"] == pytest.approx((errors[passed] > 0).mean())
    assert reduced.summary["kept"] <= 0.2 * passed.sum() < 0.2 * len(errors)


def test_deepkernel_is_blind_to_other_layers_and_says_so(digit_models, capsys):
    run = jaxcov.mutate(
        digit_models[1], "digits", operators="gf", mutants=80, reduce="deepkernel", verbose=True
    )
    own, kept = run.summary["reduction"], run.mutants["kept"]
    assert own["duplicates"] == 59  # three layers of four leave the last convolution as it is
    assert own["unweighted"]["diversity"] == 1 > own["random"]["diversity"]["mean"]
    assert own["mutation_score"] == pytest.approx((run.mutants["errors"][kept] > 0).mean())
    assert "59 mutants have the same features" in capsys.readouterr().out


def test_without_training_data_the_probe_s_rows_are_left_out_of_the_appraisal():
    x = np.random.default_rng(0).random((200, 2), np.float32)
    own = jaxcov.mutate(ECHO, x, operators="gf", mutants=20, reduce="probe").summary["reduction"]
    assert own["test_rows"] == 150 and own["removed"] >= 0.8
    again = jaxcov.mutate(ECHO, x, operators="gf", mutants=20, reduce="probe", profile=x.copy())
    assert again.summary["reduction"] == own


def test_the_folder_is_taken_before_the_work(tmp_path, monkeypatch):
    score = Evaluation.score

    def meanwhile(*given):
        with pytest.raises(InputError, match="never overwritten"):
            jaxcov.mutate(ECHO, X, out=tmp_path)
        return score(*given)

    monkeypatch.setattr(Evaluation, "score", meanwhile)
    jaxcov.mutate(ECHO, X, operators="neb", out=tmp_path)
    assert jaxcov.load_mutant(tmp_path, "neb-0", data=X).graph == ECHO.graph


def test_a_flax_module_with_code_of_its_own():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(jax.numpy.sort(nn.Dense(5)(x), axis=1))

    x, y = blobs(30, 0)
    model = jaxcov.load_model(Net(), x[:1], params=Net().init(jax.random.key(0), x))
    run = jaxcov.mutate(model, x, task="classes", mutants=3, operators="gf,nai,neb")
    own = np.asarray(model(x).argmax(axis=1))
    assert [plain_errors(run, name, x, own, True).tolist() for name in run.mutants["name"]] == run.mutants[
        "errors"
    ].tolist()
    assert "no legal site" in run.summary["operators"]["neb"]["note"]
    with pytest.raises(InputError, match="the operator lr retrains, but Net has code"):
        jaxcov.mutate(model, x, y, operators="lr", profile=(x, y))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"operators": "gauss"}, "unknown operator 'gauss'; choose from gf, ws"),
        ({"operators": "gate_clear"}, "no mutant can be made.*no recurrent layer"),
        ({"operators": "neb", "layers": "d1"}, "layers= and exclude_layers= leave"),
        ({"operators": "le"}, "le retrains, so it needs profile="),
        ({"operators": "le", "profile": X}, "needs labels"),
        ({"operators": "le", "profile": (np.uint8(X), Y)}, "stored as data= is"),
        ({"operators": "le", "profile": (X, Y), "optimizer": "lion"}, "unknown optimizer="),
        ({"operators": "le", "profile": (X, Y), "kill_test": "wilcoxon"}, "repeats=6 or more"),
        (
            {"operators": "le", "profile": (X, 1 - Y), "min_accuracy": 0.8, "learning_rate": 0.1},
            "without any mutation",
        ),
        ({"reduce": "deepkernel"}, "needs a convolution"),
        ({"mutants": 0}, "mutants= takes a whole number from 1"),
        ({"mutant": 3}, "did you mean 'mutants'"),
    ],
)
def test_refusals_leave_nothing_behind(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        jaxcov.mutate(ECHO, X, Y, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_model_that_writes_sequences_is_refused():
    with pytest.raises(InputError, match="classifiers and regressions"):
        jaxcov.mutate(language_model(), texts(4))


@pytest.mark.integration
def test_lenet5_against_each_mutant_run_plainly(mnist):
    (x, y), model = (each[:300] for each in mnist), jaxcov.load_model(LENET5)
    run, right = (
        jaxcov.mutate(model, x, y, operators="gf,ws,neb", mutants=10, scope="layer"),
        model(x / 255).argmax(axis=1) == y,
    )
    errors = [plain_errors(run, name, x / 255, y, right) for name in run.mutants["name"]]
    np.testing.assert_array_equal(run.mutants["errors"], errors)
