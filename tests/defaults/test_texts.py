"""By default a text is changed only in ways that keep its meaning."""

import numpy as np
import pytest
from rapidfuzz.distance import OSA

import jaxcov
from tests.defaults.nets import search
from tests.tiers import in_tiers

VERBS = {"loved": 1, "adored": 1, "Loved": 1, "hated": 0, "loathed": 0}
THINGS = ["film", "movie", "story", "acting", "2 songs"]


@pytest.fixture(scope="module")
def reviews():
    rng = np.random.default_rng(0)
    verbs = rng.choice(list(VERBS), 300).tolist()
    texts = [f"we {verb} the {rng.choice(THINGS)}{rng.choice(['', ' very much'])}" for verb in verbs]
    return texts, np.array([VERBS[verb] for verb in verbs])


def trained(reviews, **settings):
    return jaxcov.train("gru", *reviews, units=8, embedding=8, learning_rate=0.03, epochs=12, **settings)


@pytest.fixture(scope="module")
def by_words(reviews):
    return trained(reviews, tokens="words")


@pytest.mark.integration
def test_words_get_typos_another_case_or_the_user_s_synonyms(reviews, by_words, tmp_path):
    (synonyms := tmp_path / "synonyms.txt").write_text("film, movie\nhated, loathed\n")
    texts, y = reviews
    run = search(by_words, texts[:60], y[:60], synonyms=synonyms, out=tmp_path / "run")
    assert list(run.summary["families"]) == ["natural"] and run.summary["findings"]
    for row, x, detail in zip(*(run.findings[name] for name in ("seed_row", "x", "detail")), strict=True):
        for old, new in zip(texts[row].split(), by_words.vocabulary.spelt(x), strict=True):
            assert new.lower() in (old.lower(), "<unk>", {"film": "movie", "hated": "loathed"}.get(old))
            assert new != "<unk>" or f"{old} typed as" in detail
        typed = texts[row]
        for typo in filter(None, detail.split(", ")):
            typed = typed.replace(*typo.split(" typed as "))
        # The text as it was typed fails through the reader too.
        if set(by_words.vocabulary.spelt(x)) <= {*texts[row].split(), "<unk>"}:
            rows = jaxcov.load_data([typed, *texts], vocabulary=by_words.vocabulary)
            assert by_words(rows.x[:1]).argmax() != y[row]
    assert jaxcov.replay(run).ok


def test_other_tokens_are_tried_on_request_and_reported_as_changed_answers(reviews, by_words, tmp_path):
    run = search(by_words, *reviews, rows="0:40", changes="gradient", out=tmp_path / "run")
    assert run.summary["families"]["token"]["keeps_answer"] is False
    assert "get another answer" in jaxcov.report(run, baseline="none").read_text()


@pytest.mark.parametrize("side", in_tiers(["left", "right"]))
def test_characters_get_one_slip_in_a_word_at_most(reviews, tmp_path, side):
    (texts, _), model = (
        reviews,
        jaxcov.train("gru", *reviews, tokens="characters", units=8, embedding=8, epochs=1),
    )
    # Its boundary is moved into the middle of the texts, where slips can cross it.
    logits = model.logits(jaxcov.load_data(texts, vocabulary=model.vocabulary).x)
    last = model.params[list(model.graph.weights)[-1]]
    last["bias"] = last["bias"] - np.mean(logits, axis=0)
    run = search(model, texts[:80], padding_side=side, length=40, out=tmp_path / "run")
    assert run.summary["findings"] and jaxcov.replay(run).ok
    for row, x in zip(run.findings["seed_row"], run.findings["x"], strict=True):
        assert x[0 if side == "left" else -1] == model.vocabulary.padding
        for old, new in zip(
            texts[row].lower().split(), model.vocabulary.decode(x).lower().split(), strict=True
        ):
            assert OSA.distance(old, new) <= (len(old) >= 4) and (old[0], old[-1]) == (new[0], new[-1])


def test_token_numbers_without_a_vocabulary_are_asked_about(reviews, by_words):
    tokens = jaxcov.load_data(reviews[0], vocabulary=by_words.vocabulary).x
    with pytest.raises(jaxcov.InputError, match=r"synonyms=.*changes='gradient'"):
        search(by_words.changed(vocabulary=None), tokens, reviews[1])
