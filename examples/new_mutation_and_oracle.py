"""Fuzzes with a new mutation and a new oracle, and replays the findings. It downloads nothing.

Afterwards this replays them too: jaxcov replay runs/drift --plugin=examples/new_mutation_and_oracle.py
"""

import jax
import jax.numpy as jnp

import jaxcov


@jaxcov.as_mutation
def dead_row(key: jax.Array, x: jax.Array) -> jax.Array:
    """One row of the sensor reads zero."""
    return x.at[jax.random.randint(key, (), 0, len(x))].set(0)


@jaxcov.as_oracle
def drifts(seed_output: jax.Array, output: jax.Array) -> jax.Array:
    """Some class's probability moves by more than 0.2, even if the answer stays."""
    return jnp.abs(output - seed_output).max() > 0.2


if __name__ == "__main__":
    model = jaxcov.train("lenet1", "digits", epochs=20, learning_rate=5e-3)
    parts = {"mutations": [dead_row], "oracle": drifts}
    run = jaxcov.generate("deephunter", model, "digits", evaluations=4000, out="runs/drift", **parts)
    replayed = jaxcov.replay("runs/drift")
    print(f"{run.summary['findings']} findings, of which {len(replayed.failing)} fail again")
    assert replayed.ok
