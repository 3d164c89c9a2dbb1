"""Decoding, edit distances, and the oracles for sequences."""

import itertools

import jax
import jax.numpy as jnp
import jiwer
import numpy as np
import pytest
from rapidfuzz.distance import Levenshtein

from jaxcov.data.dataset import Dataset
from jaxcov.graph.trace import Trace
from jaxcov.planning.quality import bleu, error_rates, perplexity
from jaxcov.search.gradient.edits import edit_distance
from jaxcov.search.transcripts import LostCorrection, Perplexity, ReachedPhrase, Reference, WordErrors
from jaxcov.tasks.decoding import Decoder

LETTERS = "_$ abc"  # padding, the end, and a space
WRITER = Decoder("sequence", len(LETTERS), end=1, padding=0, space=2)


def tokens(*texts, fill=-1):
    return jnp.int32([[*map(LETTERS.index, text), *[fill] * (12 - len(text))] for text in texts])


def saying(*texts):
    scores = jax.nn.one_hot(tokens(*(text + "$ab" * (len(text) < 9) for text in texts), fill=0), len(LETTERS))
    return [Trace(*[scores.reshape(len(texts), -1)] * 2, {}, {}, {})]


def test_edit_distance_is_levenshteins():
    a, b = np.random.default_rng(0).integers(-1, 3, (2, 300, 9)).astype(np.int32)
    wanted = [
        Levenshtein.distance(x[x >= 0].tolist(), y[y >= 0].tolist()) for x, y in zip(a, b[:, :7], strict=True)
    ]
    assert jax.jit(edit_distance)(a, b[:, :7]).tolist() == wanted


def test_ctc_merges_repeats_drops_blanks_and_ignores_padding():
    scores = jax.nn.one_hot(jnp.array([[3, 3, 0, 3, 2, 4, 4, 5]]), 6).reshape(1, -1)
    trace, decoder = (
        Trace(scores, scores, {}, {}, {}, {}, jnp.arange(8)[None] < 7),
        Decoder("ctc", 6, blank=0, space=2),
    )
    assert decoder.decode(trace).tolist() == [[3, 3, 2, 4, -1, -1, -1, -1]]
    assert np.flatnonzero(decoder.word_starts(trace)).tolist() == [0, 5]


def test_the_word_error_rate_is_jiwers():
    texts = ["a", "ab", "ba", "a b", "ab  ab", " ab c ", "c ab ba", "a b c a b c"]
    right, said = zip(*itertools.product(texts, [*texts, ""]), strict=True)
    ours = jax.jit(
        lambda: WordErrors(WRITER, True, 0).baseline(saying(*said)[0], Reference(tokens(*right), ()))
    )()
    np.testing.assert_allclose(ours, list(map(jiwer.wer, right, said)), rtol=1e-6)


def test_only_more_errors_than_the_seeds_fail_and_no_near_tie_does():
    oracle, margin = WordErrors(WRITER, True, 0), jnp.full(4, 1e-4)
    expected = oracle.expectation(saying(*["a c"] * 4), Reference(tokens(*["a b"] * 4), ()))
    (trace,) = saying("a b", "a a", "c c", "c c")
    trace = trace._replace(logits=trace.logits.at[3, 3].set(1 - 1e-6))
    assert oracle.fails([trace], margin, expected).tolist() == [False, False, True, False]


def test_a_correction_is_lost_only_if_its_word_is_missing():
    oracle, typed = LostCorrection(WRITER, True), tokens(*["c aac bb"] * 3, fill=0)
    given = oracle.given(Dataset(np.array(typed), np.array(tokens(*["c abc ba"] * 3))), 12 * len(LETTERS))
    expected = oracle.expectation(seed := saying(*["c abc bb"] * 3), given)
    assert np.flatnonzero(oracle.exposed(seed[0], expected, tokens(*["c aac bb"] * 3))[0]).tolist() == [
        2,
        3,
        4,
    ]
    assert oracle.fails(saying("a abc", "c acc bb", ""), jnp.zeros(3), expected).tolist() == [
        False,
        True,
        True,
    ]


def test_a_word_that_was_rewritten_wrongly_is_left_alone():
    oracle, seed = LostCorrection(WRITER, True), saying("bb ca")
    given = oracle.given(
        Dataset(np.array(tokens("ab cc", fill=0)), np.array(tokens("cb ca"))), 12 * len(LETTERS)
    )
    assert np.flatnonzero(
        oracle.exposed(seed[0], oracle.expectation(seed, given), tokens("ab cc"))
    ).tolist() == [3, 4]


def test_each_seed_aims_at_the_next_label_that_differs():
    labels, oracle = np.array(tokens("a", "a", "b c", "a")), ReachedPhrase(WRITER, True, None)
    given = oracle.given(Dataset(np.ones((4, 1)), labels), 0)
    assert given.baseline.tolist() == labels[[2, 2, 3, 2]].tolist()
    assert oracle.fails(saying("b c", "b", "a", "a"), jnp.zeros(4), given).tolist() == [
        True,
        False,
        True,
        False,
    ]


def test_perplexity_by_hand():
    scores = jnp.log(jnp.array([[[0.5, 0.5], [0.125, 0.875], [0.1, 0.9]], [[0.25, 0.75]] * 3])).reshape(2, -1)
    targets, trace = jnp.int32([[1, 0, -1], [1, -1, -1]]), Trace(scores, scores, {}, {}, {})
    oracle = Perplexity(Decoder("next_token", 2), True, 0.5)
    each = oracle.baseline(trace, Reference(targets, ()))
    np.testing.assert_allclose(each, [4, 4 / 3], rtol=1e-5)
    assert perplexity(np.array(each), np.array(targets)) == pytest.approx(
        (2 * 8 * 4 / 3) ** (1 / 3), rel=1e-5
    )
    assert oracle.fails([trace], jnp.zeros(2), Reference(targets, jnp.array([2.6, 1]))).tolist() == [
        True,
        False,
    ]


def test_the_report_by_hand():
    right, said = ["a b c d e f"], ["a b c d x"]
    assert error_rates(right, said) == pytest.approx({"wer": 2 / 6, "cer": 3 / 11})
    precisions = 4 / 5 * 3 / 4 * 2 / 3 * 1 / 2
    assert bleu(right, said)["bleu"] == pytest.approx(precisions**0.25 * np.exp(1 - 6 / 5))
