"""DeepKernel, the probe and DeepCrime's test, on cases worked by hand."""

import numpy as np
import pytest
from scipy import stats

from jaxcov.core.errors import InputError
from jaxcov.graph.zoo.feedforward import ZOO
from jaxcov.methods import deepkernel
from jaxcov.methods.deepkernel import KernelOptions
from jaxcov.mutation import probing
from jaxcov.mutation.kills import Kills
from jaxcov.mutation.selection import Appraiser, Selection, draw_test_sets
from jaxcov.mutation.significance import compare_runs


def rng():
    return np.random.default_rng(0)


def test_sparsity_entropy_and_features_by_hand():
    kernels = [
        [(0, 0), (3, 4), (3, 4)],  # nearest distances 5, 0, 0
        [(0, 0), (0, 1), (0, -2)],  # 1, 1, 2
        [(4, 4), (4, 4), (4, 4)],  # none
    ]
    kernel = np.moveaxis(kernels, 2, 0)[None]  # 1 × 2 windows, 3 channels, 3 outputs
    sparsity, entropy = deepkernel.sparsity_and_entropy(kernel, 1)
    assert (sparsity.tolist(), entropy.tolist()) == ([14, 3, 24], pytest.approx([0, 1.5, 0]))
    assert deepkernel.features(kernel, 1) == pytest.approx([np.sqrt(11 / 21), 0, 1])
    assert deepkernel.sparsity_and_entropy(kernel, 2)[1][0] == pytest.approx(1.5)  # 10, 5, 5
    assert deepkernel.features(np.ones((1, 1, 3, 4)), 2).tolist() == [0, 0, 0]


def test_it_reads_the_last_convolution_that_has_features():
    graph = ZOO["lenet1"].graph()
    assert deepkernel.layer_of(graph, KernelOptions()) == "block2_conv1"
    with pytest.raises(InputError, match="choose from block2_conv1"):
        deepkernel.layer_of(graph, KernelOptions("block1_conv1"))
    with pytest.raises(InputError, match="reduce='probe' suits any model"):
        deepkernel.layer_of(ZOO["pdf1"].graph(), KernelOptions())


def test_it_keeps_those_nearest_each_centroid_and_every_outlier():
    ring = [(r * np.cos(a), r * np.sin(a)) for r in (1, 2, 3) for a in np.arange(6) * np.pi / 3]
    blob = np.array([(0, 0), (0.1, 0), (-0.1, 0), *ring])
    points = np.vstack([blob, blob + np.array([40, 0]), blob + np.array([0, 40]), [(300, 300), (-300, 250)]])
    selection = deepkernel.select(points @ rng().normal(size=(2, 5)), 0.1, KernelOptions(), rng())
    assert selection.kept.tolist() == [0, 1, 2, 21, 22, 23, 42, 43, 44, 63, 64]  # ⌈2.1⌉ of each 21
    assert selection.weights.tolist() == [7] * 9 + [1, 1]
    assert sorted(np.bincount(selection.groups)) == [1, 1, 21, 21, 21]


@pytest.mark.parametrize(("copies", "others", "kept"), [(30, 0, 6), (30, 3, 6 + 3), (1, 2, 3)])
def test_equal_features_are_one_cluster(copies, others, kept):
    vectors = np.vstack([np.full((copies, 3), 0.3), np.eye(3)[:others]])
    selection = deepkernel.select(vectors, 0.2, KernelOptions(), rng())
    assert len(selection.kept) == kept and selection.weights.sum() == len(vectors)


def test_quadrature_takes_one_of_each_kind_and_weighs_it_by_its_share():
    kinds = np.array([0] * 5 + [1] * 3 + [2] * 2)
    weights = probing.fit_quadrature((kinds[:, None] == kinds) + 1e-9 * np.eye(10), 3)
    assert np.bincount(kinds, weights) == pytest.approx([0.5, 0.3, 0.2]) and np.count_nonzero(weights) == 3


def test_the_probe_beats_random_subsets_on_inputs_that_it_has_not_seen(monkeypatch):
    monkeypatch.setattr(probing, "_BLOCK", 300)
    random, labels = rng(), np.arange(1100) % 5
    strength = np.exp(random.normal(-1, 1.5, (500, 1)) + random.normal(0, 0.5, (500, 5)))[:, labels]
    drops = strength * random.normal(0, 0.5, (500, 1100))
    selection = probing.select(drops[:, :100], labels[:100], 5, 0.2, random)
    assert 90 <= len(selection.kept) <= 100 and selection.weights.sum() == pytest.approx(500)
    killing = np.packbits(drops > random.uniform(0, 20, 1100), axis=1)
    kills = Kills(killing, np.ones((1, 1100), bool), np.zeros(500, int), labels, 5)
    appraiser = Appraiser(kills, np.arange(100, 1100), selection, random)
    ours = appraiser.subset(selection.kept, selection.weights)
    assert ours["score_error"] < appraiser.random_subsets()["score_error"]["mean"] * 2 / 3


def test_an_appraisal_by_hand():
    """Every row kills mutants 0 and 1, and none the other two, so all test sets give the score 1/2."""
    kills = Kills(
        np.packbits([[1] * 40] * 2 + [[0] * 40] * 2, axis=1),
        np.ones((1, 40), bool),
        np.zeros(4, int),
        np.zeros(40, int),
        1,
    )
    selection = Selection(
        np.array([0, 1, 2]), np.array([1, 1, 2]), np.array([0, 1, 2, 3]), np.array([[0.0], [1], [5], [9]])
    )
    appraiser = Appraiser(kills, np.arange(40), selection, rng())
    errors = dict.fromkeys(("score_error", "worst_score_error", "aer_error"), 1 / 6)
    assert appraiser.subset(selection.kept) == pytest.approx(
        errors | {"rank_correlation": None, "diversity": 0.75, "distance": 1}
    )
    assert appraiser.subset(selection.kept, selection.weights)["score_error"] == 0
    assert appraiser.random_subsets()["score_error"] == pytest.approx({"mean": 1 / 6, "deviation": 0})
    assert appraiser.diversity_and_effectiveness()["means_by_size"] > 0.7


def test_test_sets_vary_in_size_and_balance_and_keep_to_their_rows():
    labels, rows = np.arange(4000) % 4, np.arange(2000, 4000)
    sets = list(draw_test_sets(labels, rows, rng()))
    assert (len(sets), len(sets[0]), sorted(sets[-1])) == (30, 100, rows.tolist())
    assert all(len(set(each)) == len(each) and each.min() >= 2000 for each in sets)
    heavy, even = (np.bincount(labels[each]).max() / len(each) for each in sets[:2])
    assert heavy > 0.7 and even < 0.4


def test_the_statistical_kill_by_hand():
    original = np.array([91.0, 92, 93, 94, 95])  # variance 2.5
    result = compare_runs(original, np.array([original - 3, original - 1, original + 3, original]))
    assert result.effect == pytest.approx(np.array([3, 1, -3, 0]) / np.sqrt(2.5))
    assert result.p == pytest.approx([0.0027, 0.3173, 0.0027, 1], abs=1e-4)  # z = 3, 1, 3, 0
    assert result.power == pytest.approx([0.8508, 0.1701, 0.8508, 0.05], abs=1e-4)
    assert result.killed.tolist() == [True, False, False, False]  # a better mutant is not killed
    fixed = compare_runs(np.full(3, 9.0), np.array([[9.0] * 3, [8.0] * 3]))
    assert (fixed.killed.tolist(), fixed.p.tolist()) == ([False, True], [1, 0])


def test_the_glm_is_a_regression_on_a_group_indicator_and_a_small_effect_kills_nothing():
    original, mutant = rng().normal(size=(2, 400)) - np.array([[0], [0.3]])
    line = stats.linregress([0] * 400 + [1] * 400, [*original, *mutant])
    result = compare_runs(original, mutant[None])
    assert result.p[0] == pytest.approx(2 * stats.norm.sf(abs(line.slope / line.stderr)))
    assert result.p[0] < 0.05 and not result.killed[0]


def test_wilcoxon_pairs_the_runs():
    original = np.arange(6.0)
    result = compare_runs(original, np.array([original - 1 - original / 10, original]), "wilcoxon")
    assert result.p.tolist() == [2 / 2**6, 1] and result.killed.tolist() == [True, False]
