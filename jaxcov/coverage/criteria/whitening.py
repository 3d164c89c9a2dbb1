"""For each class, the map under which its vectors have mean 0 and unit covariance."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.graph.ops import PRECISION

MAX_ENTRIES = 2**28

# A direction that varies less than this share of the widest is float32's rounding, or drowns in it.
_FLAT = 1e-10


class Whitening(NamedTuple):
    """The whitening map of each class. The arrays of a class of lower rank are padded with zeros."""

    columns: Int[Any, "classes kept"]
    means: Float[Any, "classes kept"]
    matrices: Float[Any, "classes kept rank"]

    def of_class(self, z: Float[np.ndarray, "b d"], index: int) -> Float[np.ndarray, "b rank"]:
        return (z[:, self.columns[index]] - self.means[index]) @ self.matrices[index]

    def __call__(self, z: Float[Array, "b d"], classes: Int[Array, " b"]) -> Float[Array, "b rank"]:
        columns, means, matrices = map(jnp.asarray, self)
        centred = jnp.take_along_axis(z, columns[classes], axis=1) - means[classes]
        # Row by row, since a matrix for each row at once could fill the memory.
        return lax.map(
            lambda row: jnp.matmul(row[0], matrices[row[1]], precision=PRECISION), (centred, classes)
        )


def _principal_axes(
    z: Float[np.ndarray, "n d"],
) -> tuple[Float[np.ndarray, " rank"], Float[np.ndarray, "d rank"]]:
    """Returns the variances and directions of centred vectors, from their smaller Gram matrix."""
    tall = len(z) >= z.shape[1]
    variances, axes = np.linalg.eigh((z.T @ z if tall else z @ z.T) / len(z))
    real = variances > _FLAT * variances.max(initial=0)
    variances, axes = variances[real], axes[:, real]
    return variances, axes if tall else z.T @ axes / np.sqrt(len(z) * variances)


def whiten(
    groups: list[Float[np.ndarray, "_ d"]], least: float = 0.0, most: int | None = None
) -> tuple[Whitening, list[Float[np.ndarray, " _"]]]:
    """Returns each class's whitening, and the variances along its principal axes.

    A class keeps the `most` columns that vary most, among those with a variance of `least` or more.
    """
    kept = min(groups[0].shape[1], most or groups[0].shape[1])
    shape = (len(groups), kept, min(kept, max(map(len, groups))))
    if np.prod(shape) > MAX_ENTRIES:
        raise InputError(
            f"its covariances have more than {MAX_ENTRIES:,} entries; "
            "choose a narrower layer=, or fewer --profile_rows"
        )
    result = Whitening(
        np.zeros(shape[:2], np.int32), np.zeros(shape[:2], np.float32), np.zeros(shape, np.float32)
    )
    spectra = [np.zeros(0)] * len(groups)
    for index, group in enumerate(groups):
        if len(group):
            mean = group.mean(axis=0, dtype=float)
            centred = group - mean
            variance = np.einsum("nd,nd->d", centred, centred) / len(group)
            columns = np.argsort(-variance, kind="stable")[: min(kept, np.count_nonzero(variance >= least))]
            spectra[index], axes = _principal_axes(centred[:, columns])
            result.columns[index, : len(columns)], result.means[index, : len(columns)] = (
                columns,
                mean[columns],
            )
            result.matrices[index, : len(columns), : axes.shape[1]] = axes / np.sqrt(spectra[index])
    return result, spectra
