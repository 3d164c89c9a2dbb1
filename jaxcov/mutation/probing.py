"""Reduces mutants by their behaviour on a few probe inputs, which shows a change in any layer.

A mutant kills an input if it lowers that input's margin by more than the margin is. So from how far it
lowers the margins of a few probe inputs, and margins drawn at random, follow its scores on many simulated
test sets. Mutants and their weights are then chosen so that they have the full set's mean on all of those.
This is greedy kernel quadrature (Huszár and Duvenaud, UAI 2012).
"""

import numpy as np
from jaxtyping import Float

from jaxcov.mutation.selection import Features, Numbers, Selection, draw_test_set

_SETS, _SHOWN = 1000, 100  # simulated test sets, and those that serve as features
_SET_SIZES = 16, 256
# The widest in a simulated set, over the original's median: narrow ones stand for large sets.
_MARGINS = 0.25, 4.0
_NOISE = 0.1  # the share of a score's binomial variance that is taken to be a mutant's own
_BLOCK = 2000  # mutants that are reduced at once, so that the time grows with their number alone


def simulate_scores(
    drops: Float[np.ndarray, "mutants probes"], labels: Numbers, classes: int, rng: np.random.Generator
) -> tuple[Features, Features]:
    """Returns each mutant's score and error rate on simulated test sets. `drops` are in median margins."""
    by_probe, figures = np.ascontiguousarray(drops.T), np.empty((2, _SETS, len(drops)), np.float32)
    for index in range(_SETS):
        size, widest = (np.exp(rng.uniform(*np.log(ends))) for ends in (_SET_SIZES, _MARGINS))
        rows = draw_test_set(labels, int(size), rng, heavy=index % 2 == 0, replace=True)
        killed = by_probe[rows] > rng.uniform(0, widest, (len(rows), 1)).astype(np.float32)
        by_class = sum(
            killed[labels[rows] == label].any(axis=0).astype(np.int32) for label in np.unique(labels[rows])
        )
        figures[:, index] = by_class / classes, killed.mean(axis=0)
    return figures[0].T, figures[1].T


def fit_quadrature(covariance: Float[np.ndarray, "n n"], count: int) -> Float[np.ndarray, " n"]:
    """Returns weights, `count` at most above 0, that estimate the mean of values with this covariance.

    Each step takes the value that tells most of what is still unknown of the mean: a pivoted Cholesky.
    """
    from scipy.optimize import nnls  # slow to import

    unknown, variance = covariance.mean(axis=1), covariance.diagonal().copy()
    factor, explained, chosen = np.zeros((count, len(unknown))), np.zeros(count), list[int]()
    for step in range(count):
        gains = unknown**2 / variance
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        root = np.sqrt(variance[best])
        factor[step] = (covariance[best] - factor[:step, best] @ factor[:step]) / root
        explained[step] = unknown[best] / root
        unknown, variance = unknown - explained[step] * factor[step], variance - factor[step] ** 2
        variance[chosen] = np.inf
    weights = np.zeros(len(unknown))
    weights[chosen] = nnls(factor[:, chosen], explained, maxiter=30 * count)[0]
    return weights


def select(
    drops: Float[np.ndarray, "mutants probes"],
    labels: Numbers,
    classes: int,
    share: float,
    rng: np.random.Generator,
) -> Selection:
    """Selects at most this `share` of the mutants, but one at least."""
    from sklearn.metrics import pairwise_distances_argmin  # slow to import

    (scores, rates), weights = simulate_scores(drops, labels, classes, rng), np.zeros(len(drops))
    features, nearest = scores[:, :_SHOWN] / np.float32(np.sqrt(_SHOWN)), np.zeros(len(drops), int)
    for block in np.array_split(rng.permutation(len(drops)), -(-len(drops) // _BLOCK)):
        own = scores[block].astype(float)
        figures = np.hstack([own, rates[block]])
        noise = _NOISE * ((own * (1 - own)).mean(axis=1) / classes + 1e-4 / classes)
        # The constant stands for a test set on which all score alike, which makes the weights add up to 1.
        shares = fit_quadrature(
            1 + figures @ figures.T / _SETS + np.diag(noise), max(int(share * len(block)), 1)
        )
        weights[block] = shares * len(block) / shares.sum()
        kept = block[shares > 0]
        nearest[block] = kept[pairwise_distances_argmin(features[block], features[kept])]
    return Selection(
        np.flatnonzero(weights), weights[weights > 0], np.unique(nearest, return_inverse=True)[1], features
    )
