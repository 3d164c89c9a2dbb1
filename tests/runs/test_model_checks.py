"""A job checks its model on its own rows."""

import pickle

import numpy as np
import pytest
from torch import nn

import jaxcov
from tests.models.onnx_graphs import normal, write
from tests.models.test_parity import wrong_where


def test_parity_is_checked_on_preprocessed_rows():
    model, x = jaxcov.load_model(wrong_where(lambda x: x > 1e5), np.zeros((1, 6))), normal(2000, 6)
    x[1234, 2] = 2000
    jaxcov.measure(model, x, task="classes")
    with pytest.raises(jaxcov.InputError, match="on row 1234 the outputs of its import differ"):
        jaxcov.measure(model, x, task="classes", std=0.01)


def test_a_module_may_change_after_it_is_loaded():
    model = jaxcov.load_model(module := nn.Linear(6, 2), x := normal(20, 6))
    module.bias.data += 1
    jaxcov.measure(model, x, task="classes")
    assert pickle.loads(pickle.dumps(model.original)) is None


@pytest.mark.parametrize("method", [None, "dlfuzz", "deephunter"])
def test_neurons_that_are_not_finite_give_no_coverage(tmp_path, method):
    text = """(float[N,8,8] x) => (y) {
        flat = Flatten(x)  log = Log(flat)  kept = Clip(log, low)  y = MatMul(kept, w) }"""
    path, x = write(tmp_path, text, low=np.float32(-9), w=(64, 3)), np.full((20, 8, 8), 200, np.uint8)
    x[5:, 0, 0] = 0

    def run(**settings):
        if method is None:
            return jaxcov.measure(path, x, task="classes", **settings)
        return jaxcov.generate(method, path, x, task="classes", evaluations=50, **settings)

    with pytest.raises(jaxcov.InputError, match=r"answers row 5, .* 'log', .*exclude_layers="):
        run()
    if method is None:
        assert not run(exclude_layers="log").not_finite
