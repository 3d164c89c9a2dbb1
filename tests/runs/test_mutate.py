"""`mutate` as users call it."""

import contextlib
import csv
import json
import os
import shutil
import signal

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxcov
from experiments.assets import LENET5
from jaxcov.core.errors import InputError
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.jobs.mutate.evaluation import Evaluation
from jaxcov.mutation import retraining, running
from jaxcov.store.resuming import RunDirectory
from tests.sequence_toys import language_model, text_classifier, texts
from tests.toys import dense_model, random_params

# It votes for the larger of two values, through a hidden layer that repeats them.
ECHO = dense_model((np.eye(2), [0, 0], "relu"), (np.eye(2), [0, 0], "softmax"))
X, Y = np.float32([[3, 1], [2, 1], [1, 2], [1, 3], [1, 4], [5, 1]]), np.array([0, 0, 1, 1, 1, 1])


def plain_errors(run, name, x, y, right):
    logits = jaxcov.load_mutant(run, name).logits(x)
    return np.bincount(y[(logits.argmax(axis=1) != y) & right], minlength=logits.shape[1])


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


@pytest.fixture(scope="module")
def reduced(digit_models, tmp_path_factory):
    out = tmp_path_factory.mktemp("mutate") / "run"
    return jaxcov.mutate(digit_models[1], "digits", mutants=25, reduce="probe", probe_rows=64, out=out)


def test_fast_scores_equal_those_of_each_exported_mutant(reduced, digit_models, digits):
    x, y = digits.x / reduced.summary["models"][0]["preprocessing"]["divide"], digits.y
    right = jaxcov.load_model(digit_models[1]).logits(x).argmax(axis=1) == y
    errors = np.array([plain_errors(reduced, name, x, y, right) for name in reduced.mutants["name"]])
    np.testing.assert_array_equal(reduced.mutants["errors"], errors)
    passed = errors.sum(axis=1) <= 0.2 * right.sum()
    assert reduced.summary["mutation_score"] == pytest.approx((errors[passed] > 0).mean())
    assert reduced.summary["kept"] <= 0.2 * passed.sum() < 0.2 * len(errors)


def test_the_command_repeats_reuses_and_exports(reduced, cli, digit_models, digits, tmp_path):
    assert cli("mutate", f"--flagfile={reduced.path}/flags.txt", f"--out={tmp_path}/again")[0] == 0
    np.testing.assert_equal(jaxcov.load_run(tmp_path / "again").mutants, reduced.mutants)

    status, said, _ = cli(
        "mutate",
        f"--model={digit_models[1]}",
        "--data=digits",
        f"--reuse={reduced.path}",
        f"--out={tmp_path}/few",
    )
    few = jaxcov.load_run(tmp_path / "few").summary
    assert status == 0 and few["mutants"] == reduced.summary["kept"] and "Mutation score" in said
    assert few["mutation_score"] == pytest.approx(reduced.summary["reduction"]["mutation_score"])
    assert (
        cli("mutate", f"--flagfile={tmp_path}/few/flags.txt", f"--out={tmp_path}/fewer", "--rows=0:50")[0]
        == 0
    )
    assert jaxcov.load_run(tmp_path / "fewer").summary["mutation_score"] < few["mutation_score"]

    name, file = reduced.mutants["name"][-1], tmp_path / "mutant.safetensors"
    assert cli("export", reduced.path, f"--mutant={name.upper()}", f"--out={file}")[0] == 0
    assert jaxcov.measure(file, digits).accuracy == pytest.approx(reduced.mutants["accuracy"][-1])
    for argv, message in [
        (
            ["export", reduced.path, "--mutant=gf-999", f"--out={tmp_path}/no.safetensors"],
            "no mutant 'gf-999'",
        ),
        (["export", reduced.path, f"--mutant={name}", f"--out={file}"], "never overwritten"),
        (["export", reduced.path, f"--out={tmp_path}/no"], "--mutant=NAME"),
        (
            ["mutate", f"--model={digit_models[0]}", "--data=digits", f"--reuse={reduced.path}"],
            "another model",
        ),
        (
            ["mutate", f"--model={digit_models[1]}", "--data=digits", f"--reuse={reduced.path}", "--sigma=1"],
            "leave out --sigma",
        ),
    ]:
        status, _, error = cli(*argv)
        assert status == 2 and message in error


def test_a_recipe_that_gives_another_mutant_is_refused(reduced, tmp_path):
    folder = shutil.copytree(reduced.path, tmp_path / "copy")
    edited = reduced.summary | {"settings": reduced.summary["settings"] | {"seed": 1}}
    (folder / "summary.json").write_text(json.dumps(edited))
    with pytest.raises(InputError, match="gf-0 is not the mutant that the run made"):
        jaxcov.load_mutant(folder, "gf-0")
    (folder / "mutants.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match="damaged"):
        jaxcov.load_mutant(folder, "gf-0")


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


def test_reuse_needs_the_same_layers_and_preprocessing(tmp_path):
    jaxcov.mutate(ECHO, X, operators="gf", mutants=3, std=2, out=tmp_path)
    with pytest.raises(InputError, match="another std="):
        jaxcov.mutate(ECHO, X, reuse=tmp_path)
    with pytest.raises(InputError, match="another model"):
        jaxcov.mutate(
            dense_model((np.eye(2), [0, 0], "tanh"), (np.eye(2), [0, 0], "softmax")), X, std=2, reuse=tmp_path
        )


def test_reuse_keeps_the_classes_names_and_order(tmp_path):
    np.savez(data := tmp_path / "x.npz", x=X, y=np.array(["dog", "cat"])[Y])
    first = jaxcov.mutate(ECHO, data, operators="neb", max_error=1, class_names="dog,cat", out=tmp_path / "a")
    assert jaxcov.mutate(ECHO, data, reuse=first).summary["classes"] == first.summary["classes"]
    unsaved = jaxcov.mutate(ECHO, X, Y, operators="neb", max_error=1, class_names="dog,cat")
    assert jaxcov.mutate(ECHO, X, Y, reuse=unsaved).summary["classes"] == first.summary["classes"]
    with (tmp_path / "a/mutants.csv").open() as file:
        errors = {row["change"]: (row["errors_dog"], row["errors_cat"]) for row in csv.DictReader(file)}
    assert errors == {"blocks d0[0]": ("2", "0"), "blocks d0[1]": ("0", "3")}


def test_resuming_needs_the_same_reused_mutants(tmp_path):
    jaxcov.mutate(ECHO, X, operators="gf", mutants=3, out=tmp_path / "a")
    jaxcov.mutate(ECHO, X, reuse=tmp_path / "a", out=tmp_path / "b")
    shutil.rmtree(tmp_path / "a")
    jaxcov.mutate(ECHO, X, operators="gf", mutants=4, out=tmp_path / "a")
    with pytest.raises(InputError, match="another reuse="):
        jaxcov.mutate(ECHO, X, reuse=tmp_path / "a", out=tmp_path / "b", resume=True)


def blobs(rows, seed):
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % 3
    return np.float32(2.5 * np.eye(3, 4)[y] + rng.normal(size=(rows, 4))), y


@pytest.fixture(scope="module")
def small():
    net = GraphBuilder((4,))
    net.add("fixed", ops.Standardise((4,)))
    net.add("=1+1", ops.Dense(4), activation="relu")
    net.add("out", ops.Dense(3), activation="softmax")
    params = random_params(net.graph(), np.random.default_rng(0))
    params["fixed"] = {"mean": np.full(4, 0.5, np.float32), "variance": np.full(4, 2, np.float32)}
    return jaxcov.train(jaxcov.Model(net.graph(), params), *blobs(300, 0), epochs=10, learning_rate=0.03)


RETRAIN = {"profile": blobs(130, 0), "epochs": 8, "learning_rate": 0.03, "mutants": 2, "repeats": 3}


def test_retrained_mutants_are_held_to_a_control_and_can_be_trained_again(small, tmp_path):
    (x, y), out = blobs(150, 1), tmp_path / "run"
    run = jaxcov.mutate(small, x, y, operators="gf,source", ratio=0.2, out=out, **RETRAIN)
    table, control = run.mutants, jaxcov.load_mutant(out, "control")
    right = control.logits(x).argmax(axis=1) == y
    assert right.mean() == run.summary["control_accuracies"][0] > 0.8
    np.testing.assert_equal(control.params["fixed"], small.params["fixed"])
    assert table["run_accuracies"].shape == (1 + 5 * 2 + 1 + 2 + 1, 3)
    np.testing.assert_allclose(table["run_accuracies"][1:, 0], table["accuracy"][2:])
    for name in ("dr-0", "dm-1", "np-0", "las-1"):
        row = table["name"].tolist().index(name)
        np.testing.assert_array_equal(plain_errors(out, name, x, y, right), table["errors"][row])
    with (out / "mutants.csv").open() as file:
        assert not any(cell.startswith(("=", "+", "@")) for row in csv.reader(file) for cell in row)
    again = jaxcov.mutate(small, x[:60], y[:60], reuse=out)
    np.testing.assert_array_equal(
        *(np.unpackbits(t["killed_by"][t["kept"]], axis=1)[:, :60] for t in (again.mutants, table))
    )


def test_the_statistical_kill_tells_a_fault_from_noise(small):
    def killed(operator, ratio):
        settings = RETRAIN | {"operators": operator, "ratio": ratio, "forms": "local", "max_error": 1}
        return jaxcov.mutate(small, *blobs(150, 1), **settings).summary["statistical"]["killed"]

    assert (killed("le", 1), killed("df", 0.2)) == (2, 0)


def test_training_together_equals_training_alone_from_the_same_weights(small, monkeypatch):
    settings = RETRAIN | {"operators": "dr,dm,las", "ratio": 0.5, "repeats": 1}
    run = jaxcov.mutate(small, *blobs(150, 1), **settings)
    names = run.mutants["name"][::2]
    together = [jaxcov.load_mutant(run, name).params for name in names]
    monkeypatch.setattr(retraining, "count_trainings_together", lambda *_: 1)
    for name, params in zip(names, together, strict=True):
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4),
            params,
            jaxcov.load_mutant(run, name).params,
        )
    # With steps too small to matter, each ends where it began.
    still = jaxcov.mutate(small, *blobs(150, 1), **settings | {"learning_rate": 1e-12, "min_accuracy": 0})
    first = [
        jaxcov.load_mutant(still, name).params["out"]["kernel"]
        for name in ["control", *still.mutants["name"]]
    ]
    assert np.ptp(first, axis=0).max() < 1e-6 < np.abs(first[0] - small.params["out"]["kernel"]).max()
    tuned = jaxcov.mutate(small, *blobs(150, 1), **settings | {"learning_rate": 1e-12, "fine_tune": True})
    assert tuned.summary["control_accuracies"] == [tuned.summary["models"][0]["accuracy"]]


def test_texts_of_other_lengths_than_the_training_texts(tmp_path):
    model, x, train = text_classifier(), texts(40, 6), (texts(60, 9, seed=1), np.arange(60) % 2)
    settings = {"operators": "gf,le", "mutants": 2, "epochs": 1, "repeats": 1, "min_accuracy": 0}
    run = jaxcov.mutate(
        model, x, np.arange(40) % 2, profile=train, reduce="probe", max_error=1, out=tmp_path, **settings
    )
    accuracy = jaxcov.measure(
        jaxcov.load_mutant(tmp_path, "le-1"), x, labels=np.arange(40) % 2, min_accuracy=0
    ).accuracy
    assert accuracy == pytest.approx(run.mutants["accuracy"][-1])


def test_a_regression_s_gap_follows_its_outputs_and_stays_when_reused(capsys):
    model, x = dense_model(([[100.0]], [0], "linear")), np.float32([[-1], [1]] * 10)
    model = model.changed(task="regression")
    run = jaxcov.mutate(model, x, operators="gf", sigma=20, mutants=20, max_error=1, keep=0.5, verbose=True)
    moved = np.array([jaxcov.load_mutant(run, name)(x[:1])[0, 0] + 100 for name in run.mutants["name"]])
    assert (
        run.summary["settings"]["max_gap"] == 20
        and 0 < run.summary["mutation_score"] == (abs(moved) > 20).mean()
    )
    assert "Not used by this method on this data: keep=" in capsys.readouterr().out
    assert jaxcov.mutate(model, x / 2, reuse=run).summary["mutation_score"] == (abs(moved) > 40).mean()
    with pytest.raises(InputError, match="give max_gap="):
        jaxcov.mutate(model, x[:1])


def test_the_folder_is_taken_before_the_work(tmp_path, monkeypatch):
    score = Evaluation.score

    def meanwhile(*given):
        with pytest.raises(InputError, match="never overwritten"):
            jaxcov.mutate(ECHO, X, out=tmp_path)
        return score(*given)

    monkeypatch.setattr(Evaluation, "score", meanwhile)
    jaxcov.mutate(ECHO, X, operators="neb", out=tmp_path)
    assert jaxcov.load_mutant(tmp_path, "neb-0", data=X).graph == ECHO.graph


def test_an_interrupted_run_carries_on_and_repeats_no_finished_work(small, tmp_path, monkeypatch):
    def run(out, **more):
        settings = RETRAIN | {"operators": "gf,le,las", "ratio": 0.2, "repeats": 2, "mutants": 3}
        return jaxcov.mutate(small, *blobs(150, 1), out=tmp_path / out, **settings | more)

    unbroken, keep, states = run("unbroken"), RunDirectory.keep, [(0, 0)]

    def press_on_progress(site, state, *, now):
        ((matrix, trained),) = state()[0]["scores"]
        if (done := (len(trained), int(matrix.done.sum()))) != states[-1] and not now:
            assert done > states[-1]
            states.append(done)
            os.kill(os.getpid(), signal.SIGINT)
        keep(site, state, now=now)

    monkeypatch.setattr(RunDirectory, "keep", press_on_progress)
    monkeypatch.setattr(running, "_GROUP_SIZES", (1, 4))
    for _ in range(30):
        with contextlib.suppress(KeyboardInterrupt):
            resumed = run("broken", resume=True)
            break
        with pytest.raises(InputError, match="has not ended"):
            jaxcov.load_mutant(tmp_path / "broken", "gf-0")
    assert {(1, 0), (6, 0)} < set(states) and any(0 < scored < 9 for _, scored in states)
    np.testing.assert_equal(resumed.mutants, unbroken.mutants)
    assert run("broken", resume=True).summary == resumed.summary and not list(
        tmp_path.glob("*/checkpoint.npz")
    )
    with pytest.raises(InputError, match="was made with mutants=3"):
        run("broken", resume=True, mutants=4)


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


def test_lenet5_against_each_mutant_run_plainly(mnist):
    (x, y), model = (each[:300] for each in mnist), jaxcov.load_model(LENET5)
    run, right = (
        jaxcov.mutate(model, x, y, operators="gf,ws,neb", mutants=10, scope="layer"),
        model(x / 255).argmax(axis=1) == y,
    )
    errors = [plain_errors(run, name, x / 255, y, right) for name in run.mutants["name"]]
    np.testing.assert_array_equal(run.mutants["errors"], errors)
