"""DeepCrime's statistical kill (Humbatova et al., ISSTA 2021), which tells a fault from training's noise."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Real
from scipy import special

LEVEL, LEAST_EFFECT, LEAST_POWER = 0.05, 0.5, 0.8
LEAST_WILCOXON_RUNS = 6  # with fewer, its p is never below the level

Each = Float[np.ndarray, " mutants"]


class StatisticalKills(NamedTuple):
    p: Each
    effect: Each  # Cohen's d, above 0 where the mutant is worse
    power: Each

    @property
    def killed(self) -> Bool[np.ndarray, " mutants"]:
        return (self.p < LEVEL) & (self.effect >= LEAST_EFFECT)


def _signed_rank(differences: Real[np.ndarray, " runs"]) -> float:
    from scipy import stats  # slow to import

    return float(stats.wilcoxon(differences).pvalue) if differences.any() else 1.0


def compare_runs(
    original: Real[np.ndarray, " runs"], mutants: Real[np.ndarray, "mutants runs"], test: str = "glm"
) -> StatisticalKills:
    """Tests each mutant against the original, given how many rows each training run gets right.

    A Gaussian GLM on a group indicator has the difference of the means as its coefficient and the pooled
    variance as its scale, so its Wald statistic is z = d·√(n/2). The power is that test's at the d observed.
    """
    gap = original.mean() - mutants.mean(axis=1)
    pooled = np.sqrt((original.var(ddof=1) + mutants.var(axis=1, ddof=1)) / 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        effect = np.where(gap == 0, 0, gap / pooled)
    z, critical = np.abs(effect) * np.sqrt(len(original) / 2), special.ndtri(1 - LEVEL / 2)
    p = (
        2 * special.ndtr(-z)
        if test == "glm"
        else np.array([_signed_rank(original - each) for each in mutants])
    )
    return StatisticalKills(p, effect, special.ndtr(z - critical) + special.ndtr(-z - critical))
