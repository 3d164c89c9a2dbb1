"""The gradient of a convolution with a kernel arranged beforehand, against XLA's own on random shapes."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxcov.backends.cpu.transposed import BothWaysConv
from jaxcov.graph.ops import Conv
from tests.tiers import in_tiers


@pytest.mark.parametrize("seed", in_tiers(range(24)))
def test_the_gradient_by_the_input_does_not_change(seed):
    rng, rank = np.random.default_rng(seed), 2 - seed % 2
    size, stride = (tuple(rng.integers(1, most, rank).tolist()) for most in (8, 5))
    padding = tuple(map(tuple, rng.integers(0, 5, (rank, 2)).tolist()))
    conv = Conv(size, stride, padding, 5, (1,) * rank)
    x = rng.normal(size=(2, *rng.integers(7, 15, rank), 3)).astype(np.float32)
    w = {name: rng.normal(size=w.shape).astype(np.float32) for name, w in conv.weights(x.shape[1:]).items()}
    turned = BothWaysConv(**dataclasses.asdict(conv))
    got = jax.jit(jax.grad(lambda x: jax.numpy.sin(turned(turned.pack(w), x)).sum()))(x)
    # Forwards, since XLA aborts on its own backward pass for some kernels that are larger than the output.
    expected = jax.jit(jax.jacfwd(lambda x: jax.numpy.sin(conv(w, x)).sum()))(x)
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())
