"""Text models that answer at each token, as int8 files in ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import jaxcov
from tests.black_boxes.subjects import convert
from tests.text.pipelines import check_embeddings, list_texts
from tests.text.twins import TAGS, export, make_model
from tests.tiny_tokenizers import SENTENCES

pytestmark = pytest.mark.integration


def run_alone(path, tokenizer, text):
    encoded = tokenizer(text, return_tensors="np")
    feed = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    return encoded.word_ids(), onnxruntime.InferenceSession(path).run(None, feed)[0][0]


def test_the_findings_of_an_int8_tagger_fail_in_the_runtime(tmp_path):
    module, tokenizer = make_model("TokenClassification", "wordpiece")
    path = convert(export(module, tmp_path / "ner.onnx"), "dynamic", ())
    settings = {"tokenizer": tokenizer, "task": "token_classes", "class_names": TAGS, "evaluations": 300}
    run = jaxcov.generate("auto", path, SENTENCES, **settings)

    def tag(text):
        words, logits = run_alone(path, tokenizer, text)
        return [logits[words.index(word)].argmax() for word in sorted({*words} - {None})]

    assert run.summary["findings"] and all(tag(seed) != tag(text) for seed, text in list_texts(run))


@pytest.mark.parametrize(("pooling", "form"), [("mean", "dynamic"), ("cls", None)])
def test_an_encoders_states_are_pooled(pooling, form, tmp_path):
    module, tokenizer = make_model("TokenClassification", "wordpiece")  # whose scores serve as states
    path = export(module, tmp_path / "encoder.onnx")
    path, settings = convert(path, form, ()) if form else path, {"tokenizer": tokenizer, "evaluations": 300}
    with pytest.raises(jaxcov.InputError, match="or pooling= for one at each token"):
        jaxcov.generate("auto", path, SENTENCES, task="embedding", **settings)
    run = jaxcov.audit(path, SENTENCES, pooling=pooling, out=tmp_path / "run", **settings)

    def encode(texts):
        states = [run_alone(path, tokenizer, text)[1] for text in texts]
        vectors = np.array([own.mean(axis=0) if pooling == "mean" else own[0] for own in states])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    assert check_embeddings(run, encode, SENTENCES) > 1 and jaxcov.replay(run.path).ok


def test_typos_split_an_int8_tagger_from_its_source(tmp_path):
    module, tokenizer = make_model("TokenClassification", "wordpiece")
    paths = [source := export(module, tmp_path / "ner.onnx"), convert(source, "dynamic", ())]
    (data := tmp_path / "texts.txt").write_text("\n".join(SENTENCES))
    settings = {"tokenizer": tokenizer, "task": "token_classes", "evaluations": 1500, "out": tmp_path / "run"}
    run = jaxcov.audit(source, data, against=paths[1], **settings)
    assert run.summary["findings"] and "the reference" in (run.path / "findings.txt").read_text()
    for _, text in list_texts(run):
        first, second = (run_alone(path, tokenizer, text)[1].argmax(axis=1) for path in paths)
        assert (first != second).any()
