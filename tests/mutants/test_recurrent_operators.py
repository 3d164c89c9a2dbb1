"""DeepMutation++'s operators, against cells written out in NumPy."""

import re

import numpy as np
import pytest
from scipy.special import expit

import jaxcov
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.ops.faulty import SCALE
from jaxcov.mutation.operators.change import NoSiteError
from tests.mutants.making import changes, mutated, target_of
from tests.toys import random_params

UNITS, STEPS = 3, 6
X = np.random.default_rng(0).normal(size=(4, STEPS, 2)).astype(np.float32)


def layer(cell, kind=ops.Recurrent, **settings):
    net = GraphBuilder(X.shape[1:])
    mask = [net.add("mask", ops.Mask(features=True), inner=True)] if settings.get("masked") else []
    net.add("cell", kind(cell, UNITS, **settings), "", *mask)
    return jaxcov.Model(net.graph(), random_params(net.graph(), np.random.default_rng(1)))


def by_hand(model, x, disturb):
    """`disturb(step, name, value, earlier states)` gives what the cell goes on with."""
    w, cell = model.params["cell"], model.graph.nodes[-1].op.cell
    h, c, earlier = np.zeros(UNITS), np.zeros(UNITS), []
    for step, features in enumerate(x):

        def seen(name, value, step=step):
            return disturb(step, name, value, earlier)

        earlier.append(c if cell == "lstm" else h)
        h, c = (h, seen("s", c)) if cell == "lstm" else (seen("s", h), c)
        fed, back = features @ w["kernel"] + w["bias"], w["recurrent_kernel"]
        if cell == "lstm":
            i, f, g, o = np.split(fed + h @ back, 4)
            c = seen("f", expit(f)) * c + seen("i", expit(i)) * seen("g", np.tanh(g))
            h = seen("o", expit(o)) * np.tanh(c)
        elif cell == "gru":
            z, r, _ = np.split(fed + h @ back, 3)
            z, r = seen("z", expit(z)), seen("r", expit(r))
            h = z * h + (1 - z) * seen("g", np.tanh(fed[-UNITS:] + (r * h) @ back[:, -UNITS:]))
        else:
            h = np.tanh(fed + h @ back)
    return h


def as_told(change, length=STEPS):
    """Does what the mutant's description says. Only its random factors come from its weights."""
    verb, part = change.what.split()[0], (re.findall(r"gate (\w)", change.what) or ["s"])[0]
    steps = [float(number) for number in re.findall(r"[\d.]+", change.what)]
    if "%" in change.what:  # of the steps at which it can have an effect
        earliest = 2 if verb == "resets" else part in "sfr"
        at = earliest + int(steps[0] / 100 * (length - earliest))
        steps = [at, 1 + int(steps[-1] / 100 * (at - 1))]
    scale = change.weights["cell"][SCALE]

    def disturb(step, name, value, earlier):
        if name != part or (steps and step != steps[0]):
            return value
        if verb == "fuzzes":
            (factors,) = scale[(scale != 1).any(axis=1)]
            assert len(set(factors)) == (1 if part == "s" else UNITS)
            return value * factors
        return (
            {"clears": 0 * value, "rounds": value.round(1)}[verb]
            if verb != "resets"
            else earlier[int(steps[1])]
        )

    return disturb


STEPWISE = [
    "state_clear",
    "state_reset",
    "state_fuzz",
    "state_round",
    "gate_clear",
    "gate_fuzz",
    "gate_round",
    "gate_fuzz_always",
    "gate_round_always",
]


@pytest.mark.parametrize("cell", ["lstm", "gru", "simple"])
@pytest.mark.parametrize("operator", STEPWISE)
def test_a_fault_does_what_it_says(cell, operator):
    model = layer(cell)
    target = target_of(model, decimals=1)
    if cell == "simple" and operator.startswith("gate"):
        with pytest.raises(NoSiteError, match="no LSTM or GRU"):
            changes(target, operator)
        return
    for change in changes(target, operator, 8):
        expected = [by_hand(model, x, as_told(change)) for x in X]
        np.testing.assert_allclose(mutated(model, change)(X), expected, atol=1e-5, err_msg=change.what)
        assert np.abs(model(X) - np.array(expected)).max() > 1e-5, change.what


def test_the_sites_of_steps_leave_out_those_without_effect():
    target = target_of(layer("lstm"))
    counts = {
        name: len(changes(target, name))
        for name in ("state_clear", "state_reset", "gate_clear", "gate_round_always")
    }
    assert counts == {
        "state_clear": 5,
        "state_reset": 4 + 3 + 2 + 1,
        "gate_clear": 4 * 6 - 1,
        "gate_round_always": 4,
    }


@pytest.mark.parametrize(
    ("kind", "reverse"), [(ops.Recurrent, False), (ops.Recurrent, True), (ops.ThroughPadding, False)]
)
@pytest.mark.parametrize("operator", ["state_reset", "gate_clear", "gate_fuzz_always"])
def test_with_a_mask_a_step_is_a_share_of_the_real_ones(kind, reverse, operator):
    model = layer(
        "lstm", kind, masked=True, reverse=reverse, result="last" if kind is ops.Recurrent else "sequence"
    )
    real = X[0, :4]
    x = np.float32([np.pad(real, (pad, (0, 0))) for pad in ((0, 2), (2, 0), (1, 1))])
    for change in changes(target_of(model), operator, 10):
        disturb = as_told(change, len(real))
        got = mutated(model, change)(x)
        assert np.abs(got - model(x)).max() > 1e-5, change.what
        got = got if kind is ops.Recurrent else got[np.arange(3), np.array([3, 5, 4])]
        np.testing.assert_allclose(
            got, [by_hand(model, real[::-1] if reverse else real, disturb)] * 3, atol=1e-5
        )


@pytest.mark.parametrize("operator", ["weight_fuzz", "weight_round", "weight_sign"])
def test_weights_of_one_gate_or_of_all(operator):
    model = layer("lstm")
    old = np.vstack([model.params["cell"][name] for name in ("kernel", "recurrent_kernel")])
    columns = {}
    for change in changes(target_of(model, ratio=1, decimals=1, relative_sigma=0.1), operator, 5):
        new = np.vstack([change.weights["cell"][name] for name in ("kernel", "recurrent_kernel")])
        moved = new != old
        columns[change.what.split(" weights ")[1]] = np.flatnonzero(moved.all(axis=0)).tolist()
        if operator == "weight_fuzz":
            assert 0.05 < np.std(new[moved] / old[moved]) < 0.15
        else:
            expected = old.round(1) if operator == "weight_round" else np.where(old > 0, 1, -1)
            np.testing.assert_array_equal(new[moved], expected[moved])
    gates = {f"of gate {gate} of cell": list(range(3 * i, 3 * i + 3)) for i, gate in enumerate("ifgo")}
    assert columns == gates | {"of cell": list(range(12))}


def test_a_fault_is_saved_with_its_model(tmp_path):
    model = layer("gru")
    mutant = mutated(model, changes(target_of(model), "gate_fuzz", 1)[0])
    jaxcov.save_model(mutant, tmp_path / "m.safetensors")
    np.testing.assert_array_equal(jaxcov.load_model(tmp_path / "m.safetensors")(X), mutant(X))
