import numpy as np
import pytest

from jaxcov import Dataset
from jaxcov.backends.compiling import on_device
from jaxcov.data.domains.inference import DomainOptions, infer_domain
from jaxcov.search.gradient.constraints import AddOnly, Blackout, Constraint, Light, Occlusion

IMAGE_CONSTRAINTS = [
    Light(40, 30.5, gain=3),
    Occlusion(70, np.inf, (1, 2), (3, 2)),
    Blackout(50, 120, (2, 3)),
]


def domain_of(x, shape=None, **options):
    return infer_domain(Dataset(x), shape or x.shape[1:], DomainOptions(**options)).domain


def walk(constraint, domain, seeds, gradients):
    change = np.zeros((len(seeds), domain.size), np.float32)
    for index, gradient in enumerate(gradients):
        bits = np.random.default_rng(index).integers(2**32, size=(len(seeds), 2), dtype=np.uint32)
        change = constraint.move(
            on_device(domain.centre()), domain.view(seeds), change, np.float32(gradient), bits
        )
    return domain.realise(seeds, np.asarray(change))


@pytest.mark.parametrize("constraint", IMAGE_CONSTRAINTS, ids=lambda c: type(c).__name__)
@pytest.mark.parametrize("layout", ["last", "first", "float"])
def test_any_walk_stays_legal(constraint, layout):
    rng = np.random.default_rng(0)
    seeds = rng.integers(0, 256, (16, 3, 5, 6) if layout == "first" else (16, 5, 6, 3), np.uint8)
    seeds = np.float32(seeds * 0.999) if layout == "float" else seeds
    domain = domain_of(seeds, (5, 6, 3))
    x = walk(constraint, domain, seeds, rng.normal(size=(10, 16, 90)))
    moved = x.astype(float) - seeds
    assert (x.dtype, x.shape) == (seeds.dtype, seeds.shape)
    assert 0 < np.abs(moved).max() <= constraint.linf + 1e-4
    assert 0 <= x.min() <= x.max() <= 255
    assert constraint.holds(domain, seeds, x).all()
    for other in IMAGE_CONSTRAINTS:
        assert other is constraint or not other.holds(domain, seeds, x).all()


def test_light_is_one_offset_even_after_saturating():
    seeds = np.uint8([[[0, 10], [100, 250]]])
    x = walk(Light(1, np.inf), domain_of(seeds), seeds, [np.full((1, 4), g) for g in (-30, 50, -12)])
    assert x.tolist() == [[[8, 18], [108, 255]]]


def test_occlusion_changes_its_rectangle_and_saves_up_nothing_past_white():
    seeds = np.full((1, 3, 3), 200, np.uint8)
    x = walk(
        Occlusion(100, np.inf, (1, 0), (1, 2)), domain_of(seeds), seeds, [np.full((1, 9), g) for g in (5, -1)]
    )
    assert x[0].tolist() == [[200] * 3, [155, 155, 200], [200] * 3]


def test_blackout_darkens_one_square_anywhere_and_only_downhill():
    seeds, blackout = np.full((400, 4, 5), 100, np.uint8), Blackout(30, np.inf, (2, 2))
    assert (walk(blackout, domain_of(seeds), seeds, [np.ones((400, 20))]) == 100).all()
    x = walk(blackout, domain_of(seeds), seeds, [-np.ones((400, 20))])
    corners = {tuple(np.argwhere(image == 70)[0]) for image in x}
    assert corners == {(row, column) for row in range(3) for column in range(4)}
    assert ((x == 70).sum(axis=(1, 2)) == 4).all()


def test_table_rules_by_hand(tmp_path):
    rules = tmp_path / "rules.csv"
    rules.write_text(
        "feature,rule,integer,max\na,free,no\nb,grow,yes\nc,frozen,no\nd,free,yes,7\ne,shrink,no\n"
    )
    seeds = np.array([[0.5, 2, 1.5, 5, 9.5]] * 2)
    domain, constraint = domain_of(seeds, domain=rules), Constraint(0.4, np.inf)
    x = walk(constraint, domain, seeds, [[[1] * 5, [-1] * 5]] * 7)
    np.testing.assert_allclose(x, [[3.3, 5, 1.5, 7, 9.5], [0, 2, 1.5, 2, 6.7]], atol=1e-6)
    assert constraint.holds(domain, seeds, x).all()
    for column, change in ((1, -4), (1, 0.5), (2, 1), (3, 6), (4, 4)):
        wrong = x.copy()
        wrong[:, column] += change
        assert not constraint.holds(domain, seeds, wrong).any()


def test_a_timestamp_moves_by_whole_seconds():
    seeds = np.array([[1_343_604_477, 3]], np.int64)
    assert np.float32(seeds[0, 0] + 3) == np.float32(seeds[0, 0])
    assert walk(Constraint(3.2, np.inf), domain_of(seeds), seeds, [[[1, -2]]]).tolist() == [
        [1_343_604_480, 0]
    ]


def test_binary_features_are_only_added_and_only_in_the_manifest():
    names = ("permission::a", "permission::b", "intent::c", "api_call::d", "activity::e")
    seeds = np.array([[1, 0, 0, 0, 0]], bool)
    domain = infer_domain(Dataset(seeds, features=names), (5,), DomainOptions()).domain
    x = walk(AddOnly(1, 1), domain, seeds, [[[-1, 0.01, -1, 1, 0]]])
    assert x.tolist() == [[True, True, False, False, False]]
    assert not AddOnly(1, 1).holds(domain, x, seeds).any()
