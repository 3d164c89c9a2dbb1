"""Moves a model's weights as a fine-tuning may, and writes them back."""

import jax
import numpy as np

import jaxcov
from jaxcov.importers.writing.destination import Destination, pin_spec


def rewritten(spec, x, out, size=0.1):
    """What the new file should answer to `x`, and the weights that were frozen."""
    model = jaxcov.load_model(spec := pin_spec(spec)).sized(x.shape[1:])
    destination, rng = Destination(spec, model, out), np.random.default_rng(0)
    noise = jax.tree.map(lambda w: np.float32(rng.normal(size=np.shape(w)) * size), model.params)
    params = jax.tree.map(np.add, model.params, jax.device_get(destination.origins.tying()(noise)))
    destination.write(params, x)
    wanted = np.asarray(model.changed(params=params)(x))
    assert np.abs(wanted - model(x)).max() > 1e-3
    return wanted, destination.origins.list_frozen()


def assert_close(got, wanted, tolerance=1e-4):
    np.testing.assert_allclose(got, wanted, atol=tolerance * max(np.abs(wanted).max(), 1), rtol=0)
