"""What a recurrent layer shows at each step: by hand, by a NumPy loop, and by the original programs."""

import itertools

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.graph.ops import LastStep, Recurrent
from tests.models.steps import assert_same, observed

LN3 = np.log(3)  # whose sigmoid is 3/4
MASK = np.float32([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0]])


def by_hand(op, kernel, back, bias, x):
    """One unit, and one input of one feature."""
    w = {"kernel": np.float32([kernel]), "recurrent_kernel": np.float32([back]), "bias": np.float32(bias)}
    _, steps = jax.jit(op.unroll)(w, np.float32(x)[None, :, None])
    return {name: np.ravel(vector) for name, vector in steps.vectors.items()}


def test_an_lstm_by_hand():
    op = Recurrent("lstm", 1, candidate="linear", output="linear")
    got = by_hand(op, [0, 0, 1, 0], [0, 0, 2, 0], [LN3, 0, 0, -LN3], [4, 2])
    # c = 3/4 · 4, then 3/2 + 3/4 · (2 + 2 · 3/4)
    expected = {"i": [0.75] * 2, "f": [0.5] * 2, "o": [0.25] * 2, "c": [3, 4.125], "h": [0.75, 1.03125]}
    jax.tree.map(assert_same, got, {name: np.float32(each) for name, each in expected.items()})


@pytest.mark.parametrize(("after", "h"), [(False, [2, 2.5]), (True, [2.5, 3.5])])
def test_a_gru_by_hand(after, h):
    """With z = 3/4 and r = 1/4, h becomes 3h/4 + (x + 4h/4)/4, and a late bias of 8 adds 1/2."""
    bias = [[LN3, -LN3, 0], [0, 0, 8]] if after else [LN3, -LN3, 0]
    got = by_hand(
        Recurrent("gru", 1, candidate="linear", reset_after=after), [0, 0, 1], [0, 0, 4], bias, [8, 2]
    )
    jax.tree.map(assert_same, got, {"z": np.full(2, 0.75), "r": np.full(2, 0.25), "h": np.float32(h)})


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


def one_step(op, w, x, h, c):
    early, late = w["bias"] if op.reset_after else (w["bias"], 0)
    fed, back = (a.reshape(-1, op.units) for a in (x @ w["kernel"] + early, h @ w["recurrent_kernel"] + late))
    if op.cell == "simple":
        return {"h": np.tanh(fed[0] + back[0])}
    if op.cell == "gru":
        z, r = sigmoid(fed[:2] + back[:2])
        kept = r * back[2] if op.reset_after else (r * h) @ w["recurrent_kernel"][:, -op.units :]
        return {"z": z, "r": r, "h": z * h + (1 - z) * np.tanh(fed[2] + kept)}
    i, f, _, o = sigmoid(fed + back)
    c = f * c + i * np.tanh(fed[2] + back[2])
    return {"i": i, "f": f, "o": o, "c": c, "h": o * np.tanh(c)}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("cell", "after"), [("simple", False), ("gru", False), ("gru", True), ("lstm", False)]
)
def test_masks_and_first_states_against_a_loop(cell, after, reverse):
    rng = np.random.default_rng(0)
    op = Recurrent(cell, 2, "sequence", reset_after=after, reverse=reverse, masked=True, zero_padding=after)
    w = {name: rng.standard_normal(each.shape, np.float32) for name, each in op.weights((4, 3)).items()}
    x, first = rng.standard_normal((4, 4, 3), np.float32), rng.standard_normal((2, 4, 2), np.float32)
    y, steps = jax.device_get(jax.jit(op.unroll)(w, x, MASK, *first[: 1 + (cell == "lstm")]))
    last = jax.jit(LastStep(reverse))({}, y, MASK)
    assert (steps.real.T == MASK).all() and steps.reverse == reverse
    for row in range(4):
        state, shown = dict(zip("hc", first[:, row], strict=True)), np.zeros(2)
        for step in range(4)[:: -1 if reverse else 1]:
            if real := MASK[row, step]:
                state |= one_step(op, w, x[row, step], state["h"], state["c"])
                shown = state["h"]
            for name in (name for name in steps.vectors if real or name in "hc"):
                assert_same(steps.vectors[name][step, row], state[name])
            assert_same(y[row, step], shown * (real or not op.zero_padding))
        assert_same(last[row], shown)
    assert set(steps.vectors) == set(one_step(op, w, x[0, 0], *first[:, 0]))


@pytest.mark.integration
@pytest.mark.parametrize("index", range(2))
def test_the_published_lstms(index, assets, reference, mnist):
    case = reference("lstm_states")["models"][index]
    model, x = jaxcov.load_model(assets / case["model_file"]), np.float32(mnist[0][:1000]) / 255
    assert model.source.sha256 == case["model_sha256"]
    assert "".join(map(str, np.argmax(np.asarray(model(x)), axis=1))) == case["predicted_labels"]["digits"]
    output, steps, _ = observed(model, x[:10])
    assert_same(output, case["probabilities"]["values"])
    assert [each["row"] for each in case["steps"]] == ["x_test[0]", "x_test[1]"]
    assert list(steps) == [name for name in case["steps"][0] if name != "row"]
    for (row, layers), name in itertools.product(enumerate(case["steps"]), steps):
        expected = dict(layers[name])
        assert_same(steps[name]["h"][row, -1], expected.pop("final_h"))
        for vector, values in expected.items():
            got = steps[name][vector][row]
            assert_same(got[:, :4], values["units_0_to_3"])
            np.testing.assert_allclose(got.sum(axis=1), values["sum_over_units"], atol=1e-3, rtol=0)
