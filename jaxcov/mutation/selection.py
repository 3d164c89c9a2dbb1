"""Holds a few mutants that stand for all, and measures how well they do so."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcov.mutation.kills import Kills

Numbers = Int[np.ndarray, " _some"]
Features = Float[np.ndarray, "mutants features"]

TEST_SETS = RANDOM_SUBSETS = 30
_MEASURED = 2000  # mutants at most whose distance to a kept one is averaged
_HEAVY = 0.8  # the share of the favoured class in an unbalanced test set, as in DeepMutation
_SHARES = np.arange(1, 20) / 20  # of the mutants, in the subsets that relate diversity to effectiveness


class Selection(NamedTuple):
    kept: Numbers
    weights: Float[np.ndarray, " some"]  # how many mutants each stands for
    groups: Int[np.ndarray, " mutants"]  # numbered from 0
    features: Features


def draw_test_set(
    labels: Numbers, size: int, rng: np.random.Generator, *, heavy: bool, replace: bool = False
) -> Numbers:
    """Draws the rows of a test set. A `heavy` one favours one class, as far as that has rows."""
    favoured = labels == rng.choice(labels)
    odds = np.where(favoured, _HEAVY / favoured.sum(), (1 - _HEAVY) / max((~favoured).sum(), 1))
    return rng.choice(len(labels), size, replace=replace, p=odds / odds.sum() if heavy else None)


def draw_test_sets(labels: Numbers, rows: Numbers, rng: np.random.Generator) -> Iterator[Numbers]:
    """Yields test sets from a twentieth of `rows` to all of them. Every other one favours one class."""
    for index, size in enumerate(
        np.geomspace(max(len(rows) / 20, 1), len(rows), TEST_SETS).round().astype(int)
    ):
        yield rows[draw_test_set(labels[rows], size, rng, heavy=index % 2 == 0)]


def _spearman(a: Any, b: Any) -> float | None:
    """Returns Spearman's rank correlation, or None if either series is constant."""
    from scipy import stats  # slow to import

    with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):
        value = float(stats.spearmanr(a, b).statistic)
    return None if np.isnan(value) else value


class Appraiser:
    """Compares subsets with the full set, on test sets that are drawn from `rows`."""

    def __init__(self, kills: Kills, rows: Numbers, selection: Selection, rng: np.random.Generator) -> None:
        self.selection, self.rng = selection, rng
        figures = [
            (m.scores, m.error_rates)
            for m in map(kills.count_errors, draw_test_sets(kills.labels, rows, rng))
        ]
        self.scores, self.rates = np.array(figures).transpose(1, 2, 0)  # by mutant and test set

    def _errors(self, figures: np.ndarray, kept: Numbers, weights: Any = None) -> Float[np.ndarray, " sets"]:
        return np.abs(np.average(figures[kept], axis=0, weights=weights) - figures.mean(axis=0))

    def _diversity(self, kept: Numbers) -> float:
        return len(np.unique(self.selection.groups[kept])) / (int(self.selection.groups.max()) + 1)

    def _random(self, size: int) -> Numbers:
        return self.rng.choice(len(self.scores), size, replace=False)

    def subset(self, kept: Numbers, weights: Any = None) -> dict[str, float | None]:
        """Returns the figures that tell how well these mutants stand for all."""
        from sklearn.metrics import pairwise_distances_argmin_min  # slow to import

        features, errors = self.selection.features, self._errors(self.scores, kept, weights)
        some = features[:: -(-len(features) // _MEASURED)]
        return {
            "score_error": float(errors.mean()),
            "worst_score_error": float(errors.max()),
            "aer_error": float(self._errors(self.rates, kept, weights).mean()),
            "rank_correlation": _spearman(
                np.average(self.scores[kept], axis=0, weights=weights), self.scores.mean(axis=0)
            ),
            "diversity": self._diversity(kept),
            "distance": float(pairwise_distances_argmin_min(some, features[kept])[1].mean()),
        }

    def random_subsets(self) -> dict[str, dict[str, float] | None]:
        """Returns the mean and the deviation of each figure, over random subsets of the selection's size."""
        each = [self.subset(self._random(len(self.selection.kept))) for _ in range(RANDOM_SUBSETS)]
        known = {
            name: [value for figures in each if (value := figures[name]) is not None] for name in each[0]
        }
        return {
            name: {"mean": float(np.mean(v)), "deviation": float(np.std(v))} if v else None
            for name, v in known.items()
        }

    def diversity_and_effectiveness(self) -> dict[str, float | None]:
        """Returns Spearman's correlation of diversity with a small error in score, over random subsets."""

        def figures(size: int) -> Float[np.ndarray, "subsets 2"]:
            subsets = (self._random(size) for _ in range(RANDOM_SUBSETS))
            return np.array(
                [(self._diversity(kept), -self._errors(self.scores, kept).mean()) for kept in subsets]
            )

        by_size = np.array([figures(size) for size in np.ceil(_SHARES * len(self.scores)).astype(int)])
        return {
            "means_by_size": _spearman(*by_size.mean(axis=1).T),
            "all_subsets": _spearman(*by_size.reshape(-1, 2).T),
            "equal_size": _spearman(*figures(len(self.selection.kept)).T),
        }
