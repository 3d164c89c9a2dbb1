import numpy as np
import pytest

import jaxcov
from jaxcov.core.errors import InputError
from jaxcov.jobs.repair import searching
from tests.models.onnx_graphs import runtime, write
from tests.sequence_toys import language_model, texts

QUICK = {"method": "bim", "linf": 0.3, "rounds": 2, "learning_rate": 0.05, "batch_size": 16}


def _rows(count, seed):
    """Either feature tells the class, but only the first does so by more than the bound."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, count)
    return np.float32((2 * y[:, None] - 1) * [1, 0.1] + rng.normal(size=(count, 2)) * [0.1, 0.01]), y


@pytest.fixture
def brittle(tmp_path):
    """It leans on the second feature, and has statistics and dropout that training must leave alone."""
    text = """(float[N,2] x) => (float[N,2] y) {
        n = BatchNormalization(x, gamma, beta, mean, variance) d = Dropout(n) y = Gemm(d, w, b) }"""
    ones, zeros = np.ones(2, np.float32), np.zeros(2, np.float32)
    norm = {"gamma": ones, "beta": zeros, "mean": zeros, "variance": ones}
    return write(tmp_path, text, **norm, w=np.float32([[-1, 1], [-5, 5]]), b=zeros)


def _fragile(path, x, y):
    """A linear model is at its worst in a corner."""
    corners = np.float32([[-1, -1], [-1, 1], [1, -1], [1, 1]]) * QUICK["linf"]
    return sum((np.array([runtime(path, x + corner).argmax(axis=1) for corner in corners]) != y).any(axis=0))


def test_the_figures_hold_for_the_files_and_no_held_out_row_is_learnt_from(brittle, tmp_path, monkeypatch):
    (x, y), (known, labels), searches = _rows(60, 0), _rows(200, 1), []

    def generate(method, model, seeds, **settings):
        searches.append((seeds.x, settings["evaluations"], settings["seed"]))
        return jaxcov.generate(method, model, seeds, **settings)

    monkeypatch.setattr(searching, "generate", generate)
    profile = np.r_[x[:9], known], np.r_[y[:9], labels]
    result = jaxcov.repair(brittle, x, y, profile=profile, out=tmp_path / "new.onnx", **QUICK)
    assert result.before.failing_seeds == _fragile(brittle, x, y) > 40
    assert result.after.failing_seeds == _fragile(result.path, x, y) < 5
    assert 5 < result.control.failing_seeds < result.before.failing_seeds
    assert result.after.accuracy == (runtime(result.path, x).argmax(axis=1) == y).mean() == 1
    assert (result.steps, result.frozen) == (2 * 2 * 200 // 8, ())
    first, *rounds, control, after = searches
    for each in (first, control, after):
        np.testing.assert_equal(each, (x, 6000, 0))
    np.testing.assert_equal([seeds for seeds, *_ in rounds], [known, known])
    (norm,) = (w for w in jaxcov.load_model(result.path).params.values() if "moving_mean" in w)
    np.testing.assert_equal((norm["moving_mean"], norm["moving_variance"]), ([0, 0], [1, 1]))


@pytest.mark.integration
def test_the_command_splits_data_that_has_no_splits_and_says_so(cli, brittle, tmp_path):
    x, y = _rows(200, 0)
    np.savez(data := tmp_path / "data.npz", x=x, y=y)
    flags = [f"--{name}={value}" for name, value in QUICK.items() if name != "method"]
    status, said, _ = cli(
        "repair", f"--model={brittle}", f"--data={data}", f"--out={tmp_path}/a.onnx", *flags
    )
    assert status == 0
    assert "40 of the 200 rows are held out at random" in said
    assert "Training on 160 rows, with 40 held out" in said
    assert "--method=auto --linf=0.3" in said
    assert _fragile(tmp_path / "a.onnx", x, y) < _fragile(brittle, x, y) / 4


@pytest.mark.integration
def test_regression_learns_the_seeds_labels(tmp_path):
    text = "(float[N,2] x) => (float[N,1] y) { y = Gemm(x, w, b) }"
    old = write(tmp_path, text, w=np.float32([[0.5], [5]]), b=np.float32([0]))
    jaxcov.save_model(jaxcov.load_model(old), own := tmp_path / "own.safetensors")
    (x, _), (known, _) = _rows(60, 0), _rows(200, 1)
    settings = QUICK | {"max_gap": 0.6, "out": tmp_path / "new.safetensors", "learning_rate": 0.2}
    result = jaxcov.repair(own, x, x[:, 0], profile=(known, known[:, 0]), **settings)
    assert (result.before.failure_rate, result.after.failure_rate) == (1, 0)
    errors = jaxcov.load_model(result.path)(x)[:, 0] - x[:, 0]
    assert result.after.rmse == pytest.approx(np.sqrt(np.square(errors).mean()), 1e-4)
    assert result.after.accuracy is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out": "new.h5"}, r"must end in \.onnx"),
        ({"out": "net.onnx"}, "exists already"),
        ({"out": "net.onnx/new.onnx"}, "not a folder"),
        ({"profile": _rows(60, 0)}, "every training row is also among the held-out rows"),
        ({"profile": _rows(60, 1)[0]}, "has no labels"),
        ({"ignore_labels": True}, "has no labels"),
        ({"rows": "0:4"}, "4 rows cannot be split"),
        ({"round": 3}, "did you mean 'rounds'"),
        ({"finding_share": 1}, "between 0 and 1"),
    ],
)
def test_refusals_come_before_any_search(brittle, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(searching, "generate")
    with pytest.raises(InputError, match=message):
        jaxcov.repair(brittle, *_rows(60, 0), **QUICK | {"out": "new.onnx"} | changes)
    assert list(tmp_path.iterdir()) == [brittle]


def test_nothing_is_written_without_findings(brittle, tmp_path):
    with pytest.raises(InputError, match="found nothing to learn from"):
        jaxcov.repair(brittle, *_rows(60, 0), out=tmp_path / "new.onnx", **QUICK | {"linf": 0.01})
    assert list(tmp_path.iterdir()) == [brittle]


def test_a_model_that_writes_sequences_is_refused():
    with pytest.raises(InputError, match="but the task is next_token"):
        jaxcov.repair(language_model(), texts(20))
