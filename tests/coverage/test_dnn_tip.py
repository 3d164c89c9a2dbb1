"""Against the dnn-tip package, wherever the definitions coincide."""

import numpy as np
import pytest
from dnn_tip import apfd, neuron_coverage, prioritizers, surprise

import jaxcov
from tests.toys import echo_model

pytestmark = pytest.mark.filterwarnings("ignore:The version of scipy")

RNG, MODEL = np.random.default_rng(0), echo_model(9, 4)
MIX = np.eye(9) + RNG.normal(size=(9, 9)) / 4
TRAIN, TEST = (np.float32(RNG.normal(size=(n, 9)) @ MIX * s).astype(float) for n, s in ((900, 1), (300, 1.2)))
SEEN, PREDICTED = (x[:, :4].argmax(axis=1) for x in (TRAIN, TEST))
LABELS = (TEST[:, :4] + RNG.normal(size=(300, 4)) / 2).argmax(axis=1)
RANGES = [TRAIN.min(axis=0)], [TRAIN.max(axis=0)]


def ranked(criterion):
    return jaxcov.prioritize(MODEL, TEST, criterion, labels=LABELS, profile=TRAIN, layers="d0")


@pytest.mark.parametrize(
    ("criterion", "theirs"),
    [
        ("nc_raw:t=1.5", neuron_coverage.NAC(1.5)),
        ("kmnc:k=20", neuron_coverage.KMNC(*RANGES, 20)),
        ("nbc", neuron_coverage.NBC(*RANGES, [TRAIN.std(axis=0)], 0)),
        ("nbc:c=0.5", neuron_coverage.NBC(*RANGES, [TRAIN.std(axis=0)], 0.5)),
        ("snac", neuron_coverage.SNAC(RANGES[1], [TRAIN.std(axis=0)], 0)),
        ("tknc:k=2", neuron_coverage.TKNC(2)),
    ],
)
def test_bits_orders_and_apfd(criterion, theirs):
    ours, (scores, bits) = ranked(criterion), theirs([TEST])
    bits = bits.reshape(len(TEST), -1)
    assert ours.scores[criterion].tolist() == scores.tolist()
    assert ours.coverage[0][1:3] == (bits.any(axis=0).sum(), bits.shape[1])
    cam = np.array(list(prioritizers.cam(scores, bits)))
    greedy = bits[cam].cumsum(axis=0).astype(bool).sum(axis=1).argmax() + 1
    assert ours.order[:greedy].tolist() == cam[:greedy].tolist()
    # Its sort is not stable, so rows of equal score may swap.
    assert scores[ours.order].tolist() == scores[cam].tolist()
    assert scores[ours.orders[f"ctm {criterion}"]].tolist() == scores[list(prioritizers.ctm(scores))].tolist()
    for name, order in ours.orders.items():
        assert ours.apfd[name] == pytest.approx(apfd.apfd_from_order(LABELS != PREDICTED, order))


def by_class(kind, **settings):
    return surprise.MultiModalSA.build_by_class(TRAIN, SEEN, lambda x, _: kind(x, **settings))(
        TEST, PREDICTED
    )


@pytest.mark.parametrize(
    ("criterion", "theirs"),
    [
        ("dsa:u=2", lambda: surprise.DSA(TRAIN, SEEN, badge_size=300)(TEST, PREDICTED)),
        ("lsa:u=30", lambda: by_class(surprise.LSA)),
        ("lsa:most=5,u=30", lambda: by_class(surprise.LSA, max_features=5)),
        ("mdsa:u=5", lambda: by_class(surprise.MDSA) ** 0.5),
    ],
)
def test_surprise_and_its_coverage(criterion, theirs):
    ours, values = ranked(f"{criterion},buckets=50"), theirs()
    np.testing.assert_allclose(ours.scores[f"{criterion},buckets=50"], values, rtol=1e-4)
    buckets = surprise.SurpriseCoverageMapper(50, float(criterion.rpartition("=")[2]))
    assert ours.coverage[0].covered == buckets.get_coverage_profile(values).any(axis=0).sum()
