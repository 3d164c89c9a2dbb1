"""Typos in raw text, on tiny twins of the hub's models. Each finding must fail again in transformers."""

import itertools

import numpy as np
import pytest
import torch

import jaxcov
from tests.models.hub_twins import hub_twin
from tests.text.pipelines import check_classes, check_embeddings, check_scores, list_texts
from tests.text.twins import AWKWARD, make_model
from tests.tiers import in_tiers
from tests.tiny_tokenizers import KINDS, SENTENCES

BUDGET = {"evaluations": 600, "criterion": "nc"}


@pytest.mark.parametrize("kind", in_tiers(KINDS))
def test_findings_change_the_class_of_the_pipeline(kind):
    model = make_model("SequenceClassification", kind)
    run = jaxcov.generate("auto", model, SENTENCES + AWKWARD, **BUDGET)
    assert check_classes(run, *model) > 1
    for seed, text in list_texts(run):
        changed = [(old, new) for old, new in zip(seed.split(), text.split(), strict=True) if old != new]
        assert changed and all(set(old) >= set(new) and "/" not in old for old, new in changed)


@pytest.mark.integration
def test_pairs_change_the_class_of_the_pipeline():
    model = make_model("SequenceClassification", "unigram")
    run = jaxcov.generate("auto", model, list(itertools.permutations(SENTENCES[:6], 2)), **BUDGET)
    assert check_classes(run, *model) > 1


@pytest.mark.integration
def test_a_lone_score_moves_beyond_its_gap():
    module, tokenizer = make_model("SequenceClassification", "wordpiece", names=["score"])

    @torch.no_grad()
    def score(text):
        return module(**tokenizer(text, return_tensors="pt")).logits.item()

    assert check_scores(jaxcov.generate("auto", (module, tokenizer), SENTENCES, **BUDGET), score) > 1


@pytest.mark.integration
def test_sentence_embeddings_drift():
    spec, module, tokenizer = hub_twin("embedding")

    @torch.no_grad()
    def encode(texts):
        means = np.array([module(**tokenizer(t, return_tensors="pt"))[0][0].mean(0).numpy() for t in texts])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    texts = ["the film was very good", "this story is dull", "anna lives in paris", "a long awful movie"]
    assert check_embeddings(jaxcov.generate("auto", spec, texts, **BUDGET), encode, texts) > 1
