import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.training import batches, sizing
from tests import sequence_toys as toys
from tests.toys import dense_model

_QUICK = {"units": 12, "learning_rate": 0.03, "schedule": "cosine", "batch_size": 16}


@pytest.fixture
def quick_start(monkeypatch):
    monkeypatch.setattr(sizing, "initial_params", toys.quick_params)


def _step_size(**settings):
    """The loss (2w + b - 6)² has the gradient (-20, -10) at the start, and about that after tiny steps."""
    start = dense_model(([[0.0]], [1], "linear"))
    trained = jaxcov.train(start, np.float32([[2]]), [6.0], optimizer="sgd", **settings)
    return trained.params["d0"]["kernel"][0, 0]


def test_clipping_and_the_schedule_worked_by_hand():
    assert _step_size(epochs=1, learning_rate=1, clip_norm=5**0.5) == pytest.approx(2)
    # Two steps, at a quarter and at three quarters of the cosine, the second with momentum.
    first, second = (1 + np.cos(np.pi * np.array([0.25, 0.75]))) / 2
    moved = _step_size(epochs=2, learning_rate=1e-6, schedule="cosine")
    assert moved == pytest.approx(20e-6 * (first + 1.9 * second), rel=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_holds_every_row_in_a_batch_that_is_long_enough(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.geometric(rng.uniform(0.01, 0.9), rng.integers(4, 400)) - 1
    calls = batches.plan_epoch(batches.group_by_length(lengths, 4), 4, rng, steps=1 + seed % 3)
    work = [(length, rows) for length, steps in calls for rows in steps]
    assert set(np.concatenate([rows for _, rows in work])) == set(range(len(lengths)))
    assert len(work) == -(-len(lengths) // 4)
    assert all(len(rows) == 4 and max(lengths[rows].max(), 1) <= length for length, rows in work)


def test_a_sample_of_tokens_estimates_the_whole_sum():
    rng, targets = np.random.default_rng(0), np.array([[7, 3, NO_TOKEN], [3, 40, 0]])
    scores, sums = rng.normal(size=50), []
    for _ in range(1000):
        sample, places = batches.sample_tokens(targets, 50, 10, rng)
        assert np.array_equal(np.where(places < 0, NO_TOKEN, sample.tokens[places]), targets)
        assert len(set(sample.tokens)) == 16
        sums.append(np.exp(scores[sample.tokens] + sample.log_weights).sum())
    assert np.mean(sums) == pytest.approx(np.exp(scores).sum(), rel=0.02)


def test_a_classifier_learns_from_texts_in_two_buckets_and_takes_longer_ones():
    rng = np.random.default_rng(0)
    moods = rng.integers(2, size=192)
    texts = [
        f"{'the film ' * (1 + row % 4 // 3 * 3)}{('bad', 'good')[mood]}" for row, mood in enumerate(moods)
    ]
    model = jaxcov.train("rnn", texts, moods, epochs=6, **_QUICK)
    new = ["the film " * 6 + "good", "film bad"]
    assert model(jaxcov.load_data(new, vocabulary=model.vocabulary).x).argmax(axis=1).tolist() == [1, 0]


@pytest.mark.integration
def test_a_language_model_learns_a_cycle_from_sampled_tokens(quick_start):
    text = [" ".join(f"w{number}" for number in range(30))] * 16
    settings = _QUICK | {"batch_size": 4, "window": 3, "sampled_tokens": 4, "epochs": 6}
    model = jaxcov.train("language_model", text, **settings)
    x = [[model.vocabulary.numbers[f"w{number}"] for number in range(25, 30)]]
    assert model.output_vocabulary.decode(model(x)[0].argmax(axis=1)) == "w26 w27 w28 w29 <eos>"


_SERIES = np.float32(np.random.default_rng(0).normal(size=(4, 6, 2)))


@pytest.mark.parametrize(
    ("model", "x", "y", "settings", "message"),
    [
        ("lenet1", _SERIES, [0, 1, 0, 1], {"units": 128}, "units= sizes a new recurrent model"),
        ("lstm", _SERIES, [0, 1, 0, 1], {"task": "ctc"}, "use model=ctc"),
        ("ctc", _SERIES, [0, 1, 0, 1], {"task": "classes"}, "leave that flag out"),
        ("lstm", _SERIES, [0, 1, 0, 1], {"embedding": 4}, "takes text or rows of token numbers"),
        ("lstm", _SERIES, [0, 1, 0, 1], {"dropout": 1}, "dropout= takes"),
        ("language_model", ["a b c"], None, {"bidirectional": True}, "read the token that it predicts"),
        ("seq2seq", ["a b c"], None, {}, "needs a sequence of tokens as each row's label"),
        ("seq2seq", toys.texts(4), toys.texts(4), {}, "lists <eos>"),
        ("rnn", _SERIES, [0, 1, 0, 1], {"padding": 0, "mean": 1}, "would change the padding"),
        ("rnn", _SERIES, [0, 1, 0, 1], {"sampled_tokens": 5}, "is for a language model"),
        (
            toys.recogniser(),
            np.int16([[9] * 300 + [0] * 900]),
            ["two two"],
            {},
            "needs 3 steps, but .* gives 2",
        ),
    ],
)
def test_what_cannot_be_trained_is_refused(model, x, y, settings, message, quick_start):
    with pytest.raises(InputError, match=message):
        jaxcov.train(model, x, y, **settings)
