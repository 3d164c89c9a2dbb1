import csv
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import jaxcov
from jaxcov.data.dataset import Dataset
from jaxcov.jobs.detection.speakers import Speaker
from tests import sequence_toys as toys


def test_a_detector_is_fitted_saved_and_used(tmp_path, cli, digits):
    jaxcov.train(
        "gru", "digits", units=16, epochs=12, learning_rate=0.02, out=(file := tmp_path / "gru.safetensors")
    )
    given = f"--model={file}", "--data=digits"
    status, text, _ = cli(
        "detect", *given, "--k=2,3", "--m=2,16", "--linf=60", "--references=20", f"--out={tmp_path / 'run'}"
    )
    summary, attack = jaxcov.load_run(tmp_path / "run").summary, jaxcov.load_run(tmp_path / "run/attack")
    best = max(summary["candidates"], key=lambda candidate: candidate["fitting"])
    assert (
        status == 0 and summary["auroc"] == best["held_out"] > 0.6 and f"AUROC {summary['auroc']:.4f}" in text
    )
    assert summary["adversarial"] == attack.summary["findings"]

    detector, model = jaxcov.load_detector(saved := tmp_path / "run/detector.npz"), jaxcov.load_model(file)
    benign, hostile = (detector.score(model, x) for x in (digits.x, attack.findings["x"]))
    truth = np.r_[np.zeros(len(digits)), np.ones(len(hostile.answers))]
    assert roc_auc_score(truth, np.r_[benign.probability, hostile.probability]) > 0.6

    # The feature, worked out plainly for one input.
    train = jaxcov.load_data("digits", training=True)
    alike = (detector.score(model, train.x).answers == train.y) & (train.y == benign.answers[0])
    own, *references = jaxcov.traces(model, np.r_[digits.x[:1], train.x[alike][:20]], detector.abstraction)
    assert benign.similarity[0] == pytest.approx(
        jaxcov.similarity([own], references, detector.measure).mean()
    )

    assert cli("detect", *given, f"--detector={saved}", f"--out={tmp_path / 'scores.csv'}")[0] == 0
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    np.testing.assert_allclose([float(row["probability"]) for row in rows], benign.probability, atol=1e-4)
    with pytest.raises(jaxcov.InputError, match="did not attack this model"):
        jaxcov.detect(toys.row_classifier(), "digits", adversarial=attack)
    assert "does not go with --detector" in cli("detect", *given, f"--detector={saved}", "--k=2")[2]


@pytest.mark.integration
def test_a_detector_on_fewer_axes_than_the_most_tried_scores_inputs():
    model, x = toys.row_classifier(classes=3), np.random.default_rng(0).random((60, 8, 8))
    # With one interval every trace is alike, so all candidates tie and the first is chosen.
    detector = jaxcov.detect(
        model, x[:30], profile=x[:30], adversarial=x[:30] * 1.0, m=1, references=3
    ).detector
    assert detector.abstraction.k == 2 and len(detector.score(model, x).probability) == 60


def test_transcripts_are_spelt_from_recorded_words():
    clips = np.int16([[1, 2, 0], [3, 0, 0], [9, 9, 9]])
    speaker = Speaker.of(Dataset(clips, sample_rate=40), ["One", "two", "one two"])
    assert [sound.tolist() for sound in speaker.say("two one", 2)] == [[3, 0, 0, 1, 2, 0, 0]] * 2
    assert speaker.say("one three", 2) == speaker.say("", 2) == []


@pytest.mark.integration
def test_a_detector_for_transcripts(tmp_path):
    model, x = toys.recogniser(), toys.sounds(36)
    train = Dataset(toys.sounds(9, 512, seed=1), np.arange(9)[:, None] % 3 + 1, sample_rate=toys.RATE)
    noise = np.int16(np.random.default_rng(0).normal(0, 3000, (12, 2048)))
    result = jaxcov.detect(model, x, profile=train, adversarial=noise, k=2, m=3, references=2, seed=1)
    result.detector.save(tmp_path / "detector")
    scores = jaxcov.load_detector(tmp_path / "detector").score(model, x)
    assert (result.benign, result.adversarial) == (36, 12) and scores.similarity.any()
    assert set(" ".join(scores.answers).split()) <= {"one", "two", "three"}
    assert scores.similarity.tolist() == result.detector.score(model, x).similarity.tolist()


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (toys.language_model(), {}, "classes or transcripts"),
        (toys.text_classifier(), {}, "needs profile="),
        (toys.text_classifier(), {"adversarial": toys.texts(9), "attack": "bim"}, "not both"),
    ],
)
def test_refusals(model, settings, message):
    with pytest.raises(jaxcov.InputError, match=message):
        jaxcov.detect(model, toys.texts(20), **settings)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_espeak_reads_a_transcript_as_text():
    short, long = (
        Speaker.named("espeak-ng", 8000).say(text, 2) for text in ("--help", "one two three four five")
    )
    assert len(short) == len(long) == 2 and 1000 < len(short[0]) < len(long[0])
