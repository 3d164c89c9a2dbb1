"""DeepKernel (J. Syst. Softw. 2025): picks mutants from the weights of one convolution, and runs none.

Its features are those of KSE (Li et al., CVPR 2019). W[n, c] is the flat 2D kernel from input channel c to
output n, and for each c:
    sparsity  s = Σₙ ‖W[n, c]‖₁
    density   dₙ = the sum of the distances from W[n, c] to its k nearest among the other kernels of c
    entropy   e = −Σₙ pₙ log₂ pₙ, with pₙ = dₙ / Σ d
    feature   v = √(s / (1 + e)), with s, e and v each scaled to [0, 1] over the channels
"""

import functools
import math
import warnings
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int, Real
from scipy import special

from jaxcov.core.errors import InputError
from jaxcov.core.options import TEXT, Options, option, whole
from jaxcov.graph.graph import Graph
from jaxcov.graph.ops import Conv
from jaxcov.mutation.operators.change import unwrap_op
from jaxcov.mutation.selection import Features, Selection

Channels = Float[np.ndarray, " channels"]
Kernel = Real[np.ndarray, "... channels outputs"]

_ROUNDING = 1e-9


@dataclass(frozen=True)
class KernelOptions(Options):
    kernel_layer: str | None = option(
        TEXT, None, "The convolution that deepkernel reads. By default the last that suits."
    )
    neighbours: int = option(whole(1), 3, "The k of deepkernel's entropy.")
    min_cluster_size: int = option(whole(2), 5, "Of deepkernel's HDBSCAN.")


def layer_of(graph: Graph, options: KernelOptions) -> str:
    shapes = {
        n.name: graph.weights[n.name]["kernel"].shape
        for n in graph.nodes
        if isinstance(unwrap_op(n.op), Conv) and not n.tied
    }
    suited = [
        name
        for name, (*_, channels, outputs) in shapes.items()
        if channels > 1 and outputs > options.neighbours
    ]
    needs = f"a convolution with several input channels and more than {options.neighbours} outputs"
    if not suited:
        raise InputError(
            f"--reduce=deepkernel needs {needs}, and the model has none; --reduce=probe suits any model"
        )
    if options.kernel_layer not in (None, *suited):
        raise InputError(
            f"--kernel_layer={options.kernel_layer} is not {needs}; choose from {', '.join(suited)}"
        )
    return options.kernel_layer or suited[-1]


def sparsity_and_entropy(kernel: Kernel, neighbours: int) -> tuple[Channels, Channels]:
    from scipy.spatial.distance import cdist  # slow to import

    kernels = np.moveaxis(kernel.reshape(-1, *kernel.shape[-2:]), 0, 2).astype(float)
    # The nearest of all is the kernel itself, at distance 0.
    density = np.array([np.sort(cdist(own, own), axis=1)[:, : neighbours + 1].sum(axis=1) for own in kernels])
    shares = density / np.maximum(density.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    return np.abs(kernels).sum(axis=(1, 2)), special.entr(shares).sum(axis=1) / math.log(2)


def _scale_to_unit(values: Channels) -> Channels:
    spread = np.ptp(values)
    return (
        (values - values.min()) / spread
        if spread > _ROUNDING * np.abs(values).max()
        else np.zeros_like(values)
    )


def features(kernel: Kernel, neighbours: int) -> Channels:
    sparsity, entropy = map(_scale_to_unit, sparsity_and_entropy(kernel, neighbours))
    # Rounded, so that the order of a sum does not part equal vectors.
    return _scale_to_unit(np.sqrt(sparsity / (1 + entropy))).round(10)


def project(vectors: Features, seed: int) -> Float[np.ndarray, "mutants axes"]:
    """Projects the vectors onto two axes by FastICA, or onto fewer if they vary along fewer."""
    from sklearn.decomposition import FastICA  # slow to import
    from sklearn.exceptions import ConvergenceWarning

    if not (axes := min(int(np.linalg.matrix_rank(vectors - vectors[0], tol=1e-8)), 2)):
        return np.zeros((len(vectors), 1))
    # Whether it converges decides only a rotation of the whitened plane, which changes no distance.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), np.errstate(all="ignore"):
        return FastICA(axes, random_state=seed).fit_transform(vectors)


def find_clusters(points: Features, least: int) -> Int[np.ndarray, " mutants"]:
    """Returns each point's cluster by HDBSCAN, with −1 for outliers, the paper's minority space."""
    from sklearn.cluster import HDBSCAN  # slow to import

    if len(points) <= least:
        return np.full(len(points), -1)
    # Unlike the `hdbscan` package, scikit-learn counts a point among its own neighbours.
    hdbscan = functools.partial(HDBSCAN, least, min_samples=least + 1, copy=True)
    found = hdbscan().fit_predict(points)
    # By default it calls all points noise if they make a single cluster.
    return found if found.max() >= 0 else hdbscan(allow_single_cluster=True).fit_predict(points)


def select(vectors: Features, share: float, options: KernelOptions, rng: np.random.Generator) -> Selection:
    """Keeps the ⌈share · size⌉ members of each cluster that lie nearest its mean, and every outlier."""
    points = project(vectors, int(rng.integers(2**32)))
    groups, weights = find_clusters(points, options.min_cluster_size), np.zeros(len(vectors))
    groups[groups < 0] = groups.max() + 1 + np.arange((groups < 0).sum())
    for group in range(groups.max() + 1):
        members = rng.permutation(np.flatnonzero(groups == group))  # or ties would favour the first operator
        distances = np.linalg.norm(points[members] - points[members].mean(axis=0), axis=1)
        nearest = members[distances.argsort(kind="stable")[: math.ceil(round(share * len(members), 9))]]
        weights[nearest] = len(members) / len(nearest)
    return Selection(np.flatnonzero(weights), weights[weights > 0], groups, vectors)
