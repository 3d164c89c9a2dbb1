"""A model is a pytree of its weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcov
from tests import sequence_toys, several_inputs
from tests.toys import dense_model

RNG = np.random.default_rng(0)
KERNEL, BIAS, X = (np.float32(RNG.normal(size=shape)) for shape in ((4, 3), (3,), (32, 4)))


def linear_model():
    return dense_model((KERNEL, BIAS, "linear"))


def test_the_leaves_are_the_weights_under_their_names():
    leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(linear_model())}
    assert list(leaves) == [".params['d0']['bias']", ".params['d0']['kernel']"]
    np.testing.assert_array_equal(leaves[".params['d0']['kernel']"], KERNEL)


def test_the_gradient_is_a_model_of_the_slopes_worked_by_hand():
    slopes = jax.jit(jax.grad(lambda model: (model(X) ** 2).sum() / 2))(linear_model())
    np.testing.assert_allclose(slopes.params["d0"]["kernel"], X.T @ (X @ KERNEL + BIAS), rtol=1e-4)
    np.testing.assert_allclose(slopes.params["d0"]["bias"], (X @ KERNEL + BIAS).sum(axis=0), rtol=1e-4)


def test_stacked_models_run_under_vmap():
    stacked = jax.tree.map(lambda weight: jnp.stack([weight, 2 * weight]), linear_model())
    outputs = jax.vmap(lambda model: model(X))(stacked)
    np.testing.assert_allclose(outputs, np.stack([X @ KERNEL + BIAS] * 2) * [[[1]], [[2]]], atol=1e-5)


def test_new_weights_need_no_new_trace():
    traces, model = [], sequence_toys.row_classifier()

    @jax.jit
    def halve(model):
        traces.append(model(np.ones((1, 5, 8))).shape)  # another length than the graph's
        return jax.tree.map(lambda weight: weight / 2, model)

    halve(halve(halve(model)))
    assert traces == [(1, 10)]


def test_a_model_with_several_inputs_is_an_argument_too():
    model, data = several_inputs.make_model(), several_inputs.make_data(4)
    np.testing.assert_allclose(jax.jit(lambda model, x: model(x))(model, data), model(data), atol=1e-6)


@pytest.mark.integration
def test_a_copy_that_optax_has_trained_is_measured_searched_and_saved(tmp_path):
    jaxcov.save_model(dense_model((KERNEL, BIAS, "softmax")), tmp_path / "before.safetensors")
    model, labels = jaxcov.load_model(tmp_path / "before.safetensors"), X[:, :3].argmax(axis=1)
    optimiser = optax.adamw(0.1)

    def step(carry, _):
        model, state = carry
        slopes = jax.grad(
            lambda m: optax.softmax_cross_entropy_with_integer_labels(m.logits(X), labels).mean()
        )
        updates, state = optimiser.update(slopes(model), state, model)
        return (optax.apply_updates(model, updates), state), None

    (trained, _), _ = jax.lax.scan(step, (model, optimiser.init(model)), length=200)
    assert (model(X).argmax(axis=1) == labels).mean() < 0.8
    assert jaxcov.measure(trained, X, labels=labels).accuracy == 1
    run = jaxcov.generate("bim", trained, X, labels, linf=1.0, out=tmp_path / "run")
    assert run.summary["findings"] and jaxcov.replay(tmp_path / "run").ok  # not with the file's weights
    jaxcov.save_model(trained, tmp_path / "after.safetensors")
    np.testing.assert_array_equal(jaxcov.load_model(tmp_path / "after.safetensors")(X), trained(X))
