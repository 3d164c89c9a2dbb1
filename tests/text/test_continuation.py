"""Language models with a real tokenizer, against cases worked by hand and transformers itself."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcov
from jaxcov.graph.trace import Trace
from jaxcov.tasks.arrays import ExpectedAnswer
from jaxcov.tasks.continuation import Continuation
from tests.text.pipelines import check_continuations, measure_perplexity
from tests.text.twins import AWKWARD, export, make_model
from tests.tiny_tokenizers import SENTENCES

EVEN = [0.25] * 4


def make_trace(*rows):
    """Each row lists its tokens, and the probabilities after each. Token 0 pads."""
    tokens = jnp.array([[*own, *[0] * (6 - len(own))] for own, _ in rows])
    logits = jnp.log(jnp.array([[*said, *[EVEN] * (6 - len(said))] for _, said in rows])).reshape(
        len(rows), -1
    )
    return Trace(logits, logits, {}, {}, {}, tokens=tokens)


def test_only_the_unchanged_continuation_is_judged():
    half, low, sure, other = (
        [0.1, 0.2, 0.5, 0.2],
        [0.3, 0.3, 0.1, 0.3],
        [0.05, 0.85, 0.05, 0.05],
        [0.1, 0.1, 0.1, 0.7],
    )
    task, seed = Continuation((6, 4), 0), ([1, 1, 2, 2], [EVEN, half, half, sure])
    rows = [
        seed,
        ([1, 3, 2, 2, 2], [low, low, half, half, sure]),  # a typo that is improbable itself
        ([1, 3, 2, 2, 2], [low, low, half, low, sure]),  # the perplexity goes from 2 to √20
        ([1, 3, 2, 2, 2], [low, low, half, half, other]),  # another token after the end
        ([1, 1, 2, 3], [EVEN, low, low, other]),  # another continuation
    ]
    expected = task.expect(make_trace(*[seed] * 5), ExpectedAnswer(None, np.zeros(5)), False)
    trace = make_trace(*rows)
    assert task.fails(trace, expected, 0.5, 1e-4).tolist() == [False, False, True, True, False]
    assert task.fails(trace, expected, 1.3, 1e-4).tolist() == [False, False, False, True, False]
    assert np.exp(task.error(task.answers(trace), expected)[2]) == pytest.approx(20**0.5 / 2)
    assert task.score(np.array(expected.answer), None, None) == pytest.approx(16 ** (1 / 3))


@pytest.mark.integration
def test_an_audit_s_findings_fail_in_transformers(tmp_path):
    model, texts = make_model("CausalLM", "bpe"), [*SENTENCES, *AWKWARD, " ".join(SENTENCES * 3)]
    with pytest.raises(jaxcov.InputError, match="says what to cut off"):
        jaxcov.audit(model, texts, out=tmp_path / "run")
    run = jaxcov.audit(model, texts, truncate="end", evaluations=400, out=tmp_path / "run")
    assert check_continuations(run, *model) > 5 and len(texts) - 1 in run.findings["seed_row"]
    shortened = run.findings["seed_text"][run.findings["seed_row"].argmax()]
    perplexity = measure_perplexity(*model, [*texts[:-1], shortened])
    assert run.summary["models"][0]["perplexity"] == pytest.approx(perplexity, 1e-3)
    page = (run.path / "report.html").read_text()
    assert "probability now" in page and "<script>" not in page and jaxcov.replay(run.path).ok


@pytest.mark.integration
def test_an_onnx_language_model_is_fuzzed(tmp_path):
    module, tokenizer = make_model("CausalLM", "bpe")
    settings = {"task": "next_token", "tokenizer": tokenizer, "evaluations": 600, "criterion": "nc"}
    run = jaxcov.generate("deephunter", export(module, tmp_path / "lm.onnx"), SENTENCES, **settings)
    assert check_continuations(run, module, tokenizer) > 1
