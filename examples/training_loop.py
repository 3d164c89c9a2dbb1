"""Tracks the coverage of each epoch's batches inside a jitted Optax training loop."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxcov

x, y = load_digits(return_X_y=True)
x = np.float32(x / 16)
batches, x_test, y_test = (x[:1500].reshape(30, 50, 64), y[:1500].reshape(30, 50)), x[1500:], y[1500:]

network = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(32), nn.relu, nn.Dense(10)])
model = jaxcov.load_model(network, x[:1], params=network.init(jax.random.key(0), x[:1]))
# The profile holds each neuron's range before training, so NBC shows how many have left it.
tracker = jaxcov.CoverageTracker(model, ["nc:t=0.75", "kmnc:k=100", "nbc"], profile=x[:1500])
optimiser = optax.adam(3e-3)


def loss(model: jaxcov.Model, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model.logits(x), y).mean()


def train_step(carry: Any, batch: Any) -> tuple[Any, jax.Array]:
    model, moments, coverage = carry
    coverage, novel = tracker.update(coverage, batch[0], model=model)  # with this step's weights
    updates, moments = optimiser.update(jax.grad(loss)(model, *batch), moments)
    return (optax.apply_updates(model, updates), moments, coverage), novel.sum()


@jax.jit
def train_epoch(model: jaxcov.Model, moments: Any, batches: Any) -> Any:
    return jax.lax.scan(train_step, (model, moments, tracker.init()), batches)


moments = optimiser.init(model)
for epoch in range(1, 11):
    (model, moments, coverage), novel = train_epoch(model, moments, batches)
    shares = ", ".join(f"{each.criterion} {each.value:.1%}" for each in tracker.results(coverage))
    print(f"epoch {epoch:2}: {shares}, {novel.sum()} novel inputs")

# The trained pytree is a model like any other.
measured = jaxcov.measure(model, x_test, "nc:t=0.75", labels=y_test)
print(f"test set: accuracy {measured.accuracy:.1%}, NC {measured[0].value:.1%}")
