"""Cases worked by hand, and plain NumPy loops."""

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import jaxcov
from jaxcov import InputError
from jaxcov.coverage import keyset
from tests.toys import dense_model, echo_model


def covered(x, *criteria, profile=None):
    x, profile = np.float32(x), None if profile is None else np.float32(profile)
    results = jaxcov.measure(echo_model(x.shape[1]), x, criteria, profile=profile, layers="d0")
    return [(result.covered, result.total) for result in results]


def surprises(x, name, profile, **settings):
    model = echo_model(np.shape(x)[1], settings.pop("classes", 2))
    return jaxcov.prioritize(model, np.float32(x), name, profile=np.float32(profile), **settings).scores[name]


def test_ranges_by_hand():
    profile = [[0, 10, 5], [4, 20, 5]]  # deviations 2, 5 and 0
    x = [[0, 20, 5], [1, 19, 5], [4.005, 4, 5.12], [7, 9.99, 5]]
    assert covered(x, "kmnc:k=4", "nbc", "snac", "nbc:c=1", "nbc:c=1.4", profile=profile) == [
        (3, 12),  # sections 0 and 1 of the first neuron, 3 of the second, and none of the constant one
        (3, 6),
        (2, 3),
        (3, 6),
        (2, 6),
    ]
    # Overshoots of 1.25 and 750 units, and 2.4 units of 0.05; undershoots of 600 units and of 1.
    assert covered(x, "snac_graded:k=3", "nbc_graded:k=3", profile=profile) == [(3, 12), (5, 24)]


def test_ranks_by_hand():
    x = [[5, 5, 1, 0], [1, 7, -0.0, 0], [7, 2, 0, 1]]
    assert covered(x, "tknc:k=1", "tknc:k=3", "tknc:k=9", "bknc:k=1") == [(2, 4), (4, 4), (4, 4), (2, 4)]
    assert covered(x[:2], "tknc:k=3", "tknc_graded:k=2", "bknc_graded:k=5") == [(3, 4), (4, 8), (6, 20)]
    assert covered(x, "tknp:k=1", "tknp:k=2", "tknp:k=3") == [(2, None), (1, None), (2, None)]


def test_a_key_set_is_a_set_as_it_grows():
    rng, held, truth = np.random.default_rng(0), keyset.empty(), set()
    for _ in range(12):
        keys = np.uint32(rng.integers([20_000, 4], size=(5000, 2)) * [7919, 2])
        held, new = keyset.insert(keyset.reserve(held, len(keys)), keys, np.ones(len(keys), bool))
        assert new.tolist() == [key not in truth and not truth.add(key) for key in map(tuple, keys.tolist())]
    assert held.size == len(truth) > len(keyset.empty().slots) / 2


def test_clusters_follow_the_order_even_far_from_the_origin():
    assert covered([[0, 0], [3, 0], [6, 0]], "cluster:t=3") == [(2, None)]
    assert covered([[3, 0], [0, 0], [6, 0]], "cluster:t=3") == [(1, None)]
    x = np.float32(np.random.default_rng(0).normal(size=(6000, 5)) + 1000)
    members = x[:1]
    for row in x:
        members = np.vstack([members, row]) if np.linalg.norm(members - row, axis=1).min() > 0.4 else members
    assert covered(x, "cluster:t=0.4") == [(len(members), None)]
    assert len(members) > 4096  # so the list had to grow


def test_neural_coverage():
    assert covered([[0, 0], [2, -4]], "nlc") == [((1 + 2 + 2 + 4) / 4, None)]
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2500, 4)) @ rng.normal(size=(4, 4)) + 50

    def term(rows):
        return np.abs(np.cov(rows.T, bias=True)).mean() if len(rows) else 0

    kept = x[:0]
    for batch in np.split(x, range(7, len(x), 7)):
        kept = max(kept, np.vstack([kept, batch]), key=term)
    values = [value for value, _ in covered(x, "nlc", "nlc_rising:batch=7")]
    assert values == pytest.approx([term(x), term(kept)], rel=1e-4)


def test_distance_surprise_by_hand():
    # The nearest of its class is (4, 0), at 3. Nearest to that is (0, 3), at 5, though (4, 6.5) is nearer z.
    profile, x = [[4, 0], [20, 0], [0, 3], [4, 6.5]], [[4, 3], [4, 0]]
    np.testing.assert_allclose(surprises(x, "dsa", profile), [0.6, 0])
    result = jaxcov.measure(echo_model(2), np.float32(x), "dsc:u=1,buckets=4", profile=np.float32(profile))[0]
    assert (result.covered, result.total, result.layers) == (1, 4, {"d0": (1, 4)})
    assert result.note == "surprise runs from 0 to 0.6, with 1 of the inputs outside (0, 1]"


def test_singular_covariances_use_their_span():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(5, 2)))[0].T
    train, test = rng.normal(size=(50, 2)), rng.normal(size=(6, 2)) * [1, 30]

    def embedded(z):
        return np.c_[z @ basis + 3, np.zeros(len(z))]

    kernel = np.cov(train.T) * 50 ** (-1 / 3)
    lsa = [np.log(50) - logsumexp(multivariate_normal(z, kernel).logpdf(train)) for z in test]
    gaps = test - train.mean(axis=0)
    mdsa = np.sqrt((gaps @ np.linalg.inv(np.cov(train.T, bias=True)) * gaps).sum(axis=1))
    for name, truth in {"lsa": lsa, "mdsa": mdsa}.items():
        values = surprises(embedded(test), name, embedded(train), task="regression")
        np.testing.assert_allclose(values, truth, rtol=1e-4)
    assert max(lsa) > 750  # where the density itself is 0 even in float64


def test_fewer_rows_than_neurons():
    rng = np.random.default_rng(0)
    train, test = np.float32(rng.normal(size=(4, 9))), np.float32(rng.normal(size=(3, 9)))
    gaps = test - train.mean(axis=0)
    truth = np.sqrt((gaps @ np.linalg.pinv(np.cov(train.T, bias=True), 1e-9) * gaps).sum(axis=1))
    np.testing.assert_allclose(surprises(test, "mdsa", train, task="regression"), truth, rtol=1e-4)


@pytest.mark.parametrize("name", ["lsa", "dsa", "mdsa"])
def test_a_class_that_the_profile_lacks_is_most_surprising(name):
    profile = [[1, 0, 0], [2, 0, 1], [3, 1, 0], [0, 1, 0]]
    values = surprises([[0, 0, 1], [9, 0, 0], [0, 5, 0]], name, profile, classes=3)
    assert np.isfinite(values).all() and values[0] > 1e6 > values[1:].max()


def test_a_profile_s_own_data_has_no_corner_at_any_batch_size(digit_models, digits):
    profile, sections = jaxcov.profile(digit_models[1], digits), []
    for size in (1, 8, 100):
        criteria = ["nbc", "nbc_graded", "kmnc:k=10"]
        results = jaxcov.measure(digit_models[1], digits, criteria, profile=profile, batch_size=size)
        assert results[0].covered == results[1].covered == 0
        sections.append(results[2].covered)
    assert max(sections) - min(sections) <= 1


@pytest.mark.parametrize(
    ("criterion", "settings", "message"),
    [
        ("kmnc", {"profile": None}, "criteria='kmnc' needs profile="),
        ("lsa:layer=d7", {}, "layer=d7 is none of the layers that count: d0, d1"),
        ("dsa", {"task": "regression"}, "compares classes, and this model has none"),
        ("dsa", {"profile": np.float32([[2, 1], [3, 1]])}, "every row of the profile the same"),
        ("nbc", {"profile": np.ones((2, 3))}, r"profile=: echo takes inputs of shape \(2,\)"),
    ],
)
def test_impossible_requests(criterion, settings, message):
    with pytest.raises(InputError, match=message):
        jaxcov.measure(echo_model(2), np.eye(2), criterion, **{"profile": np.eye(2)} | settings)


def test_tables_past_the_limit_are_refused():
    wide = dense_model((np.ones((2, 20_000)), np.zeros(20_000), "relu"))
    for criterion in ("kmnc:k=1000000", "nlc"):
        with pytest.raises(InputError, match=r"more than.*fewer layers="):
            jaxcov.measure(wide, np.eye(2), criterion, profile=np.eye(2))
