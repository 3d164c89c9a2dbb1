"""Judges findings again from their raw texts, with transformers alone. Each check returns how many it saw."""

import math
import warnings

import numpy as np
import torch
import transformers


def list_texts(run):
    found = run.findings
    return list(zip(found["seed_text"].tolist(), found["text"].tolist(), strict=True)) if found else []


def check_classes(run, module, tokenizer, **cut):
    pipeline = transformers.pipeline("text-classification", module, tokenizer=tokenizer)
    names, found = module.config.id2label, run.findings
    for place, texts in enumerate(list_texts(run)):
        asked = [t if isinstance(t, str) else dict(zip(("text", "text_pair"), t, strict=True)) for t in texts]
        before, after = (pipeline([text], **cut)[0]["label"] for text in asked)
        assert before == names[found["expected"][place]] != after == names[found["got"][place][0]], texts
    return len(list_texts(run))


def make_tagger(module, tokenizer):
    """Returns a function that gives a text's entities, each with the numbers of its words."""
    pipeline = transformers.pipeline("ner", module, tokenizer=tokenizer, aggregation_strategy="first")

    def locate(text, place):
        # A typo changes the number of letters, but not that of the other signs.
        return sum(not sign.isalpha() for sign in text[:place])

    def tag(text):
        with warnings.catch_warnings(action="ignore"):  # of how it finds the words without WordPiece
            entities = pipeline(text)
        return {(locate(text, e["start"]), locate(text, e["end"]), e["entity_group"]) for e in entities}

    return tag


def check_entities(run, module, tokenizer):
    tag = make_tagger(module, tokenizer)
    for seed, text in list_texts(run):
        assert tag(seed) != tag(text), (seed, text)
    return len(list_texts(run))


@torch.no_grad()
def predict_tokens(module, tokenizer, text):
    """Returns a text's tokens, and the log-probabilities of what follows each."""
    tokens = tokenizer(text, return_tensors="pt")["input_ids"]
    return tokens[0], module(tokens).logits[0].log_softmax(1)


def measure_perplexity(module, tokenizer, texts):
    predictions = (predict_tokens(module, tokenizer, text) for text in texts)
    return math.exp(-torch.cat([own[:-1].gather(1, x[1:, None]) for x, own in predictions]).mean())


def check_continuations(run, module, tokenizer, max_gap=0.5):
    for seed, text in list_texts(run):
        (old, before), (new, after) = (predict_tokens(module, tokenizer, each) for each in (seed, text))
        kept = len(old) // 2
        assert seed != text and old[-kept:].tolist() == new[-kept:].tolist()
        before, after, ending = before[-kept - 1 :], after[-kept - 1 :], old[-kept:, None]
        rise = (before - after)[:-1].gather(1, ending).mean().exp() - 1
        was_right = torch.cat([before[:-1].argmax(1) == ending[:, 0], torch.tensor([True])])
        was_sure = was_right & (before.max(1).values.exp() > 0.8)
        assert rise > max_gap or (was_sure & (before.argmax(1) != after.argmax(1))).any(), (seed, text)
    return len(list_texts(run))


def check_embeddings(run, encode, texts):
    """`encode` gives unit vectors, and `texts` are the run's data, which has no labels."""
    gallery, max_gap = encode(texts), run.summary["settings"]["max_gap"]
    for seed, text in list_texts(run):
        old, new = encode([seed, text])
        nearest = (gallery @ new).argmax()
        assert 1 - old @ new > max_gap or 1 - gallery[nearest] @ old > max_gap, (seed, text)
    return len(list_texts(run))


def check_scores(run, score):
    for seed, text in list_texts(run):
        assert np.abs(score(text) - score(seed)) > run.summary["settings"]["max_gap"], (seed, text)
    return len(list_texts(run))
