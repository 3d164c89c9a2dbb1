import dataclasses
import json

import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from tests.toys import dense_model, echo_model

CRITERIA = ["kmnc:k=10", "nbc:c=0.5", "dsa"]
FLAGS = [f"--criterion={name}" for name in CRITERIA]


def counts(folder):
    return [(c["criterion"], c["covered"], c["total"]) for c in jaxcov.load_run(folder).summary["coverage"]]


def test_a_saved_profile_and_a_flag_file_repeat_the_result(cli, digit_models, tmp_path):
    job, saved = ["coverage", f"--model={digit_models[1]}", "--data=digits"], tmp_path / "digits.profile"
    status, text, _ = cli(*job, *FLAGS[:2], f"--save_profile={saved}")
    assert status == 0 and "split train" in text and "Accuracy: 9" in text and "fc1" in text
    assert cli(*job, *FLAGS, f"--profile={saved}", f"--out={tmp_path / 'a'}")[0] == 0
    assert cli("coverage", f"--flagfile={tmp_path / 'a/flags.txt'}", f"--out={tmp_path / 'b'}")[0] == 0
    train, test = (jaxcov.load_data("digits", split=split).x for split in ("train", "test"))
    direct = jaxcov.measure(
        digit_models[1], test, CRITERIA, profile=train / np.float32(255), out=tmp_path / "c"
    )
    assert cli("coverage", f"--flagfile={tmp_path / 'c/flags.txt'}", f"--out={tmp_path / 'd'}")[0] == 0
    assert counts(tmp_path / "a") == counts(tmp_path / "b")
    assert counts(tmp_path / "d") == [result[:3] for result in direct]
    assert [c[1] for c in counts(tmp_path / "a")] == pytest.approx([r.covered for r in direct], abs=1)
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert (summary["seeds"], summary["findings"], summary["format"]) == (len(test), 0, 1)
    before = saved.read_bytes()
    assert "never overwritten" in cli(*job, f"--save_profile={saved}")[2]
    assert saved.read_bytes() == before
    assert "makes no findings" in cli("replay", tmp_path / "a")[2]


def test_a_flag_file_lets_each_table_keep_its_layout(cli, tmp_path):
    (tmp_path / "test.csv").write_text("a,b\n0.5,1.5\n8.5,0.5\n")
    (tmp_path / "train.csv").write_text("9.5,0.5\n0.5,1.5\n1.5,0.5\n")
    jaxcov.measure(
        echo_model(2), tmp_path / "test.csv", "nbc", profile=tmp_path / "train.csv", out=tmp_path / "a"
    )
    assert cli("coverage", f"--flagfile={tmp_path / 'a/flags.txt'}", f"--out={tmp_path / 'b'}")[0] == 0
    assert counts(tmp_path / "a") == counts(tmp_path / "b") == [("nbc", 0, 8)]


def test_a_profile_is_each_neuron_s_statistics():
    x = np.float32(np.random.default_rng(0).normal(size=(700, 3)) + np.array([0, 1e4, -3]))
    ranges = jaxcov.profile(echo_model(3), x).of(["d0"])
    np.testing.assert_allclose(
        ranges, [f(x.astype(float), axis=0) for f in (np.min, np.max, np.mean, np.std)], 1e-5
    )


def test_a_profile_refuses_what_it_was_not_made_for(tmp_path):
    model, x = echo_model(2), np.float32([[0, 1], [3, 2]])
    jaxcov.profile(model, x, exclude_layers="d1").save(path := tmp_path / "p.npz")
    assert jaxcov.measure(model, x, "kmnc:k=2", profile=path, layers="d0")[0][1:3] == (4, 4)
    other = dataclasses.replace(model, params=model.params | {"d1": model.params["d1"] | {"bias": x[0]}})
    for subject, settings, message in [
        (other, {}, "made for another model, echo"),
        (model, {"mean": 1}, r"made with mean=\[0.0\], not \[1.0\]"),
        (model, {"divide": 2}, "made with divide=1"),
        (model, {}, "left out layer 'd1'"),
        (model, {"profile_rows": "0:1"}, "profile_rows= does not apply to a saved profile"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxcov.measure(subject, x, "kmnc", profile=path, **settings)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cut short"):
        jaxcov.measure(model, x, "kmnc", profile=path)


def test_a_profile_in_other_units_is_refused():
    model, x = (
        dense_model((np.eye(4), np.zeros(4), "relu"), shape=(2, 2, 1)),
        np.full((3, 2, 2), 200, np.uint8),
    )
    with pytest.raises(InputError, match="store both in the same units"):
        jaxcov.measure(model, x, "nbc", profile=np.linspace(0, 65535, 12).reshape(x.shape))


def test_rows_that_overflow_are_left_out_and_named():
    model, x = dense_model((np.eye(2) * 1e30, np.zeros(2), "linear")), np.float32([[1, 0], [0, 1e20], [2, 0]])
    result = jaxcov.measure(model, x, ["nc_raw", "tknp"])
    assert (result.not_finite, result["nc_raw"].covered, result["tknp"].covered) == ([1], 1, 1)
    with pytest.raises(InputError, match="row 1 of the profile makes a NaN"):
        jaxcov.profile(model, x)


def test_wrong_preprocessing_and_labels_are_noticed(digit_models, digits):
    with pytest.raises(InputError, match="likely cause is preprocessing"):
        jaxcov.measure(digit_models[0], digits, divide=1e5)
    assert jaxcov.measure(digit_models[0], digits, divide=1e5, min_accuracy=0).accuracy < 0.2
    with pytest.raises(InputError, match="label of row 2, 10, is not one of the model's classes"):
        jaxcov.measure(digit_models[0], digits.x[:3], labels=[0, 1, 10])


def test_a_search_reports_criteria_that_need_a_profile(digit_models, tmp_path):
    criteria, settings = ["kmnc:k=5", "tknp", "mdsa"], {"rows": "0:40", "min_accuracy": 0}
    run = jaxcov.generate(
        "deepxplore", digit_models, "digits", criterion=criteria, out=tmp_path / "r", **settings
    )
    assert run.summary["settings"]["profile"] == "digits" and jaxcov.replay(run).ok
    seeds = jaxcov.load_data("digits", rows="0:40").x
    votes = [jaxcov.load_model(path)(seeds / 255).argmax(axis=1) for path in digit_models]
    failing = np.concatenate([run.findings["x"], seeds[votes[0] != votes[1]]])
    truth = jaxcov.measure(digit_models[1], failing, criteria, profile="digits")
    assert [c["covered"] for c in run.summary["coverage"][3:]] == [result.covered for result in truth]
    with pytest.raises(InputError, match="'tknp' names no neurons"):
        jaxcov.generate("deepxplore", digit_models, "digits", criterion="tknp")
