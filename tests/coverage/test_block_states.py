"""DeepStellar and RNN-Test on a transformer's hidden states, against those that PyTorch gives."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

import jaxcov
from tests.coverage import block_twins as twins
from tests.coverage.block_twins import WIDTH, sentences

pytestmark = pytest.mark.integration


def number_states(states, pca, low, high, m):
    return np.clip((pca.transform(states) - low) / (high - low) * m, None, m - 1).astype(int)


# The classifier reads the last block at [CLS] alone, so the states that matter are those of the one before.
@pytest.mark.parametrize(("kind", "block"), [("bert", 1), ("gpt2", 2)])
def test_the_abstraction_is_that_of_the_real_tokens_states(kind, block):
    x = sentences(20)
    states = twins.hook_twin(kind, x)[f"block{block}.output"]
    pca = PCA(2).fit(states[x != 0])
    chain = jaxcov.abstract(twins.load_twin(kind), x, k=2, m=4, correct=False)
    pca.components_ *= np.sign((pca.components_ * chain.components.reshape(2, WIDTH)).sum(1, keepdims=True))
    projected = pca.transform(states[x != 0])
    bounds = projected.min(axis=0), projected.max(axis=0)
    for trace, own, row in zip(jaxcov.traces(twins.load_twin(kind), x, chain), states, x, strict=True):
        np.testing.assert_array_equal(trace, number_states(own[row != 0], pca, *bounds, 4))
    assert chain.visits.sum() == (x != 0).sum()


def test_hidden_state_coverage_counts_the_largest_unit_of_each_real_token():
    x = sentences()
    parts = twins.hook_twin("bert", x)
    reached = {
        (block, step, parts[f"block{block}.output"][row, step].argmax())
        for block in (1, 2)
        for row, step in zip(*x.nonzero(), strict=True)
    }
    (result,) = jaxcov.measure(twins.load_twin("bert"), x, "hidden_state:layer=output")
    assert (result.covered, result.total) == (len(reached), 2 * (x != 0).any(axis=0).sum() * WIDTH)


def test_criteria_of_gates_say_that_a_block_has_none():
    with pytest.raises(jaxcov.InputError, match="has only its hidden state"):
        jaxcov.measure(twins.load_twin("bert"), sentences(), "gate_state")


@pytest.mark.parametrize(
    ("method", "kind", "settings"),
    [
        ("rnntest", "bert", {}),
        ("rnntest", "vit", {"linf": 0.5, "step": 0.1, "steps": 20}),
        ("deepstellar", "vit", {"evaluations": 600, "criterion": "btcov:k=2,m=4"}),
    ],
)
def test_findings_fail_again_in_pytorch(method, kind, settings):
    x, module = twins.make_inputs(kind), twins.make_module(kind)
    profile = {"profile": x} if method == "deepstellar" else {}
    run = jaxcov.generate(method, twins.load_twin(kind), x, task="classes", **settings, **profile)
    assert run.summary["findings"]
    with torch.no_grad():
        before, after = (
            module(torch.as_tensor(rows)) for rows in (x[run.findings["seed_row"]], run.findings["x"])
        )
    before, after = (getattr(each, "logits", each).argmax(dim=1) for each in (before, after))
    assert (before != after).all()
