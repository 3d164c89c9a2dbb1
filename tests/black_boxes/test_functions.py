"""Any function is a model: how its answers are read, what it is refused for, and how it may fail."""

import numpy as np
import pandas as pd
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.importers.black_box.answers import follow_labels
from jaxcov.planning.inputs import load_inputs

X = np.random.default_rng(0).normal(size=(40, 3))
SIDES = np.where(X[:, 0] > 0, "right", "left")


def share(x):
    return 1 / (1 + np.exp(-4 * x[:, 0]))


def answers(predict, labels, data=X, **settings):
    inputs = load_inputs([jaxcov.black_box(predict)], data, labels, settings)
    (subject,) = inputs.subjects
    found = subject.meaning.answers(subject(inputs.inferred.domain.view(inputs.data.x)))
    return inputs, np.asarray(found).ravel()


@pytest.mark.parametrize(
    "predict",
    [
        share,
        lambda x: np.stack([1 - share(x), share(x)], axis=1),
        lambda x: x[:, :1] * [-5, 5],
        lambda x: np.where(x[:, 0] > 0, "right", "left").tolist(),
        lambda x: pd.DataFrame({"right": share(x), "left": 1 - share(x)}),
        lambda x: [[{"label": "right", "score": p}, {"label": "left", "score": 1 - p}] for p in share(x)],
        lambda x: {"logits": x[:, :1] * [-5, 5], "hidden": x},
    ],
    ids=["probability", "probabilities", "scores", "labels", "frame", "pipeline", "dictionary"],
)
def test_each_form_of_answer_gives_the_same_classes(predict):
    inputs, found = answers(predict, SIDES)
    assert inputs.task == "classes"
    assert [inputs.data.classes[n] for n in found] == SIDES.tolist()


def test_quantities_stay_as_they_are_and_whole_numbers_need_a_task():
    inputs, found = answers(lambda x: 100 * x[:, 0], 100 * X[:, 0])
    assert inputs.task == "regression"
    np.testing.assert_allclose(found, 100 * X[:, 0], rtol=1e-6)
    with pytest.raises(InputError, match="task is unknown"):
        answers(lambda x: (10 * x[:, 0]).astype(int), None)


def test_a_function_of_arrays_takes_a_frame_of_numbers():
    inputs, found = answers(share, SIDES, pd.DataFrame(X, columns=["a", "b", "c"]))
    assert found.tolist() == inputs.data.y.tolist()


def test_the_label_goes_before_the_scores_but_a_tie_stays_narrow():
    scores = np.array([[0.7, 0.3], [0.5, 0.5], [-1e-7, 1]])
    shares = follow_labels(["b", "b", "b"], scores, ["a", "b"])
    assert shares.astype(np.float32).argmax(axis=1).tolist() == [1, 1, 1]
    np.testing.assert_allclose(shares[1:], scores[1:], atol=2e-6)


def test_answers_that_depend_on_the_batch_are_taken_row_by_row():
    inputs, found = answers(lambda x: x[:, 0] + x[:, 1].max(), None, task="regression")
    np.testing.assert_allclose(found, X[:, 0] + X[:, 1], atol=1e-6)
    assert inputs.models[0].graph.host_call.row_by_row


def broken(x):
    return {}["price"]


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (
            broken,
            r"broken failed at test_functions.py:\d+ on a float64 array of shape \(2, 3\) with KeyError",
        ),
        (lambda x: None, "must give an answer for each of 40 rows, got a NoneType"),
        (lambda x: x[:2], r"each of 40 rows, got an array of shape \(2, 3\)"),
        (lambda x: np.random.default_rng().random(x.shape), "one row two different answers"),
        (lambda x: (x, x), "2 outputs"),
    ],
)
def test_a_faulty_function_gets_one_clear_error(predict, message):
    with pytest.raises(InputError, match=message):
        jaxcov.audit(jaxcov.black_box(predict), X, SIDES)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (
            lambda box: jaxcov.generate("fgsm", box, X, SIDES),
            "fgsm needs gradients, but share is a black box",
        ),
        (lambda box: jaxcov.generate("tensorfuzz", box, X, SIDES), "tensorfuzz without .* needs neurons"),
        (
            lambda box: jaxcov.generate("auto", box, X, SIDES, min_coverage=0.5),
            "min_coverage.* needs neurons",
        ),
        (lambda box: jaxcov.measure(box, X), "coverage needs"),
        (lambda box: jaxcov.mutate(box, X, SIDES), "mutate needs"),
        (lambda box: jaxcov.train(box, X, SIDES), "train needs weights"),
        (lambda box: jaxcov.save_model(box, "box.safetensors"), "saving needs weights"),
    ],
)
def test_what_needs_more_than_outputs_refuses_by_name(job, message):
    with pytest.raises(InputError, match=message):
        job(jaxcov.black_box(share))


@pytest.mark.integration
def test_an_error_in_the_middle_of_a_search_is_the_functions_own():
    def picky(x):
        if not np.isin(x, X).all():
            raise ValueError("unknown reading")
        return share(x)

    with pytest.raises(InputError, match=r"picky failed at .* ValueError: unknown reading$"):
        jaxcov.generate("auto", jaxcov.black_box(picky), X, SIDES, evaluations=500)


@pytest.mark.integration
def test_labels_of_images_are_confirmed_one_row_at_a_time(digits):
    x = digits.x[:12]

    def label(batch):  # changed images have the other label only in company
        is_seed = (batch[:, None] == x[None]).all(axis=(2, 3)).any(axis=1)
        return np.where(is_seed | (len(batch) == 1), "a", "b")

    box = jaxcov.black_box(label, classes=["a", "b"])
    run = jaxcov.generate("auto", box, x, changes="gradient", evaluations=300)
    assert run.summary["evaluations"] > len(x) and run.summary["findings"] == 0


@pytest.mark.integration
def test_a_function_of_texts_gets_them_as_they_are_written(tmp_path):
    texts = ["What a  wonderful film!", "Dreadful,\tcafé-grade stuff", "Simply wonderful 🙂", "a long bore"]

    def sentiment(batch):
        return ["good" if "wonderful" in text else "bad" for text in batch]

    box = jaxcov.black_box(sentiment)
    run = jaxcov.generate("auto", box, texts, sentiment(texts), evaluations=400, out=tmp_path / "run")
    assert sorted(run.findings["seed_text"]) == [texts[2], texts[0]]
    assert sentiment(run.findings["text"]) == ["bad", "bad"]
    assert jaxcov.replay(run, models=[box]).ok
