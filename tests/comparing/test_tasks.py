"""Comparisons of two models that answer with a quantity, a mask or a text's class."""

import copy

import numpy as np
import pytest
import torch
import transformers

import jaxcov
from tests.tasks.vision_toys import ColourDetector, boxes_differ, colour_segmenter, draw_scenes, fall_in_iou
from tests.text.twins import make_model
from tests.tiny_tokenizers import SENTENCES
from tests.toys import dense_model

pytestmark = pytest.mark.integration


def test_exactly_the_rows_within_reach_of_the_gap_fail(tmp_path):
    # The outputs differ by the second column, so a row can fail only if that is beyond ±0.4.
    first, second = (dense_model((np.array([[1.0], [w]]), np.zeros(1), "linear")) for w in (1, 2))
    x = np.float32(np.c_[np.linspace(-1, 1, 10), [0, 0.1, -0.2, 0.3, 0.45, -0.45, 0.39, 0.9, -0.9, 0.2]])
    settings = {"task": "regression", "linf": 0.1, "max_gap": 0.5, "evaluations": 600}
    run = jaxcov.audit(first, x, against=second, out=tmp_path / "run", **settings)
    assert sorted(run.findings["seed_row"]) == [4, 5] and run.summary["comparison"]["differing"] == 2
    assert (np.abs(run.findings["x"][:, 1]) > 0.5).all() and jaxcov.replay(run.path).ok


def test_two_segmenters_differ_between_their_thresholds(tmp_path):
    models, (x, masks, _) = (
        [colour_segmenter(level=level) for level in (0.5, 0.51)],
        draw_scenes(6, level=135),
    )
    run = jaxcov.audit(models[0], x, masks, against=models[1], evaluations=1500, out=tmp_path / "run")
    first, second = (np.argmax(model(run.findings["x"] / 255), axis=3) for model in models)
    assert len(first) and all(fall_in_iou(b, a, a) > 0.25 for a, b in zip(first, second, strict=True))
    assert jaxcov.replay(run.path).ok


def test_typos_split_a_text_model_from_its_next_version(tmp_path):
    old, tokenizer = make_model("SequenceClassification", "wordpiece")
    with torch.no_grad():
        (new := copy.deepcopy(old)).classifier.weight[:, :2] *= 0.5
    settings = {"against": (new, tokenizer), "evaluations": 800, "out": tmp_path / "run"}
    texts = jaxcov.audit((old, tokenizer), SENTENCES, **settings).findings["text"].tolist()
    first, second = (transformers.pipeline("text-classification", m, tokenizer=tokenizer) for m in (old, new))
    assert texts and all(first(text)[0]["label"] != second(text)[0]["label"] for text in texts)


def test_two_detectors_differ_and_the_page_names_what_the_second_lost(tmp_path):
    models, (x, _, boxes) = [ColourDetector("yolov5", level) for level in (0.5, 0.53)], draw_scenes(6, 145)
    settings = {"class_names": "red,green", "evaluations": 800, "out": tmp_path / "run"}
    run = jaxcov.audit(models[0], x, boxes, against=models[1], **settings)
    first, second = ([own[own[:, 4] >= 0.25] for own in got] for got in run.findings["got"].swapaxes(0, 1))
    assert first and all(map(boxes_differ, first, second))
    assert "nothing from " in (run.path / "report.html").read_text() and jaxcov.replay(run.path).ok
