import csv

import numpy as np
import pytest
from PIL import Image

import jaxcov
from jaxcov import InputError
from tests.sequence_toys import RATE, recogniser, sounds
from tests.toys import dense_model, echo_model

# The greedy choice, row 0, turns out redundant beside rows 1 and 2.
X = np.float32(
    [[1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 1, 0], [0, 0, 1, 1, 0, 1], [0, 2, 0, 0, 0, 0], [3, 1, 1, 1, 0, 0]]
)


def test_orders_apfd_and_subset_by_hand():
    ranking = jaxcov.prioritize(echo_model(6), X, "nc_raw", labels=[0, 1, 0, 0, 0], layers="d0")
    assert ranking.order.tolist() == [0, 1, 2, 4, 3]
    assert ranking.orders["ctm nc_raw"].tolist() == [0, 4, 1, 2, 3]
    assert (ranking.faults.tolist(), ranking.subset.tolist()) == ([1, 3], [1, 2])
    assert ranking.apfd["cam nc_raw"] == pytest.approx(1 - (2 + 5) / 10 + 1 / 10)
    p = 1 / (1 + np.exp(2))
    np.testing.assert_allclose(ranking.scores["gini"][[0, 3]], [0.5, 2 * p * (1 - p)])
    np.testing.assert_allclose(ranking.scores["entropy"][0], np.log(2))
    assert sorted(ranking.orders["random"]) == list(range(5))


def test_without_a_fault_there_is_no_apfd_and_rows_keep_their_numbers():
    ranking = jaxcov.prioritize(echo_model(6), X, "nc_raw", labels=[0, 0, 0, 1, 0], layers="d0", rows="2:")
    assert (ranking.apfd, ranking.order.tolist(), ranking.subset.tolist()) == ({}, [4, 2, 3], [2, 4])


def test_the_subset_keeps_every_criterion_s_coverage(cli, digit_models, tmp_path):
    criteria, subset = ["kmnc:k=3", "nbc", "tknp", "dsa:buckets=20"], tmp_path / "subset.npz"
    flags = [f"--model={digit_models[1]}", "--data=digits", *(f"--criterion={name}" for name in criteria)]
    status, text, _ = cli(
        "prioritize", *flags, "--strategy=Gini", f"--subset={subset}", f"--out={tmp_path / 'r'}"
    )
    summary = jaxcov.load_run(tmp_path / "r").summary
    assert status == 0 and "APFD" in text and summary["apfd"]["gini"] > 0.8
    kept = jaxcov.measure(digit_models[1], subset, criteria, profile="digits")
    assert [result.covered for result in kept] == [entry["covered"] for entry in summary["coverage"]]
    assert len(jaxcov.load_data(subset)) == len(summary["subset"]) < summary["seeds"]
    rows = list(csv.DictReader((tmp_path / "r/ranking.csv").read_text().splitlines()))
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True) and len({row["row"] for row in rows}) == summary["seeds"]
    assert cli("prioritize", f"--flagfile={tmp_path / 'r/flags.txt'}", f"--out={tmp_path / 's'}")[0] == 0
    assert (tmp_path / "s/ranking.csv").read_bytes() == (tmp_path / "r/ranking.csv").read_bytes()


def test_a_file_s_name_cannot_become_a_formula(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    Image.new("L", (2, 2), 9).save(tmp_path / "images/=1+1.png")
    model = dense_model((np.eye(4), np.zeros(4), "relu"), shape=(2, 2, 1))
    jaxcov.prioritize(model, "images", out=tmp_path / "r")
    assert next(csv.DictReader((tmp_path / "r/ranking.csv").read_text().splitlines()))["file"] == str(
        tmp_path / "images/=1+1.png"
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"criteria": "nlc"}, "cannot rank"),
        ({"strategy": "surprise"}, "needs criteria='lsa'"),
        ({"strategy": "best"}, "unknown strategy='best'"),
        ({"strategy": "gini", "task": "regression"}, "needs class scores"),
        ({"subset": "kept.csv"}, r"new \.npz file"),
    ],
)
def test_impossible_requests(settings, message):
    with pytest.raises(InputError, match=message):
        jaxcov.prioritize(echo_model(6), X, **settings)


def test_a_subset_of_sounds_keeps_their_rate(tmp_path):
    jaxcov.prioritize(recogniser(), sounds(4), "nc", subset=tmp_path / "few.npz")
    assert np.load(tmp_path / "few.npz")["sample_rate"] == RATE
