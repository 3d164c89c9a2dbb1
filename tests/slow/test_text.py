"""Audits of the hub's text models. Each finding is judged again from its raw text, by the model's library."""

import os

import pytest
import transformers

import jaxcov
from tests.text import pipelines

pytestmark = [
    pytest.mark.skipif(os.environ.get("JAXCOV_SLOW") != "1", reason="downloads; set JAXCOV_SLOW=1"),
    pytest.mark.usefixtures("optimised"),
]

NEWS = [
    "The board of Siemens met in Munich after talks with Deutsche Bank collapsed.",
    "Marie Curie moved from Warsaw to Paris, where she studied at the Sorbonne.",
    "Supporters of Real Madrid crowded the streets around the Bernabeu stadium.",
    "Floods closed the railway between Leeds and Manchester, the BBC reported.",
    "The river Jordan flows south, while the company Amazon ships books to Georgia.",
    "Prices at Harrods rose before Christmas, said the minister from Washington.",
]


def load(name, head):
    module = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name)
    return module, transformers.AutoTokenizer.from_pretrained(name)


def audit(name, data, out, **settings):
    run = jaxcov.audit(f"hf:{name}", data, out=out / "run", **settings)
    print(run)
    assert jaxcov.replay(run.path).ok
    return run


@pytest.fixture(scope="module")
def reviews(assets):
    return assets / "data/sst2/dev.tsv"


@pytest.fixture(scope="module")
def sentences(reviews):
    return [line.partition("\t")[0] for line in reviews.read_text().splitlines()[:40]]


def test_sentiment(reviews, tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    run = audit(name, reviews, tmp_path, rows="0:40", evaluations=1200)
    assert pipelines.check_classes(run, *load(name, "SequenceClassification")) >= 5


def test_named_entities(sentences, tmp_path):
    run = audit(name := "dslim/bert-base-NER", NEWS + sentences[:10], tmp_path, evaluations=800)
    assert pipelines.check_entities(run, *load(name, "TokenClassification")) >= 3


def test_continuations(sentences, tmp_path):
    run = audit(name := "distilbert/distilgpt2", sentences[:24], tmp_path, evaluations=500)
    model = load(name, "CausalLM")
    assert pipelines.check_continuations(run, *model) >= 3
    perplexity = pipelines.measure_perplexity(*model, sentences[:24])
    assert run.summary["models"][0]["perplexity"] == pytest.approx(perplexity, 1e-3)


def test_sentence_embeddings(sentences, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder = pytest.importorskip("sentence_transformers").SentenceTransformer(name)
    run = audit(name, sentences, tmp_path, evaluations=2000)
    assert 3 <= pipelines.check_embeddings(run, encoder.encode, sentences) < len(sentences)
