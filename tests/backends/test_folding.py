"""Rows that are folded into sequences, against the plain graph on each row's own padded batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hub

import jaxcov
from jaxcov.backends.compiling import kernel
from jaxcov.planning.inputs import load_inputs
from tests.backends.test_padding import CASES, draw_rows, transformer
from tests.tiers import in_tiers
from tests.tiny_tokenizers import SENTENCES, make_tokenizer

WIDE = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 160}


def read(subject, x, fixed=None):
    trace = subject(x, fixed=fixed)
    logits = trace.logits.reshape(len(x), *subject.graph.nodes[-1].shape)
    if subject.meaning.answers_each_token:
        logits *= (x != subject.padding)[..., None]
    has_steps = (x != subject.padding).any(axis=1, keepdims=True)  # or else there is nothing to scale by
    return logits, trace.neurons(), jnp.where(has_steps, trace.neurons(scaled=True), 0)


def read_folded(subject, x, wanted):
    lowered = subject.lowered(len(x), gradients=False, folds=True)
    assert lowered.folded is not None
    return kernel(lambda own, x, wanted: own.map_rows(read, x, None, wanted))(lowered, x, wanted)


def assert_folds_alike(subject, x):
    wanted = np.arange(len(x)) != 1
    for got, expected in zip(read_folded(subject, x, wanted), jax.jit(read)(subject, x), strict=True):
        size = np.abs(expected).max()
        np.testing.assert_allclose(got[wanted], expected[wanted], atol=2e-4 * size, equal_nan=False)
        assert not got[1].any()


def make_subject(masking, ending):
    rng = np.random.default_rng(CASES.index((masking, ending)))
    graph, params = transformer(rng, masking, ending)
    x = np.concatenate([draw_rows(rng, *graph.input_shape, 0) for _ in range(3)])
    model = jaxcov.Model(graph, params, task="classes")
    return load_inputs([model], x[:5].astype(int), None, {"padding": 0}).subjects[0], x


@pytest.mark.parametrize(("masking", "ending"), in_tiers([case for case in CASES if case[1] != "each"]))
def test_random_transformers_give_the_same_values(masking, ending):
    assert_folds_alike(*make_subject(masking, ending))


@pytest.mark.integration
def test_a_row_that_is_not_finite_spoils_no_other():
    subject, x = make_subject("added", "first")
    x[x == 7], x[0, 1] = 8, 7
    table = np.array(subject.params["tokens"]["embeddings"])
    table[7] = np.nan
    subject = subject.replace(params=subject.params | {"tokens": {"embeddings": table}})
    logits = read_folded(subject, x, np.ones(len(x), bool))[0]
    assert np.flatnonzero(np.isnan(logits).any(axis=(1, 2))).tolist() == [0]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("config", "head"),
    [
        (hub.BertConfig, "TokenClassification"),
        (hub.RobertaConfig, "SequenceClassification"),
        (hub.MPNetConfig, "SequenceClassification"),  # whose scores have a bias for each distance
        (hub.LlamaConfig, "CausalLM"),  # whose queries and keys are turned by their places
    ],
)
def test_the_hubs_architectures_count_the_same_with_and_without_folding(config, head):
    tokenizer = hub.PreTrainedTokenizerFast(tokenizer_object=make_tokenizer("unigram"), pad_token="<pad>")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 98, "pad_token_id": 1}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = getattr(hub, f"AutoModelFor{head}").from_config(
            config(**WIDE, **sizes, initializer_range=0.1)
        )
    texts = [*SENTENCES, *(text[:12] for text in SENTENCES)]
    inputs = load_inputs([(module.eval(), tokenizer)], texts, None, {})
    subject, x = inputs.subjects[0], np.float32(inputs.data.take(slice(None)))
    assert_folds_alike(subject, x)
    counts = [
        [
            each.covered
            for each in jaxcov.measure(inputs.models[0], texts, ["nc_raw:t=1", "tknc"], batch_size=n)
        ]
        for n in (2, 16)
    ]
    assert counts[0] == counts[1]
