"""Sweeps a new coverage criterion against two built-in ones, on a local Dask cluster.

Each guides a fuzzer for the same budget. It needs `pip install '.[cluster]'`, and downloads nothing.
"""

import jax
import jax.numpy as jnp

import jaxcov
import jaxcov.testing


@jaxcov.as_criterion
def deviations(values: jax.Array, mean: jax.Array, std: jax.Array, k: int = 8) -> jax.Array:
    """Bands, half a standard deviation wide, about each neuron's mean in training."""
    band = jnp.floor(2 * (values - mean) / (std + 1e-6)) + k // 2
    return band[..., None] == jnp.arange(k)


if __name__ == "__main__":  # Dask's workers import this file
    jaxcov.testing.check(deviations)
    model = jaxcov.train("lenet1", "digits", epochs=20, learning_rate=5e-3)
    base = {"method": "deephunter", "model": model, "data": "digits", "rows": ":50", "evaluations": 4000}
    grid = {"criterion": [deviations, "nc:t=0.75", "kmnc:k=8"]}
    result = jaxcov.sweep(base, grid, repeats=2, cluster="local", out="runs/deviations")
    for point in result.points:
        coverage, findings = (point.estimates[name].mean for name in ("coverage", "findings"))
        print(f"{point.labels['criterion']:12} coverage {coverage:.2f}, {findings:.0f} findings")
