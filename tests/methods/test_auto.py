"""`auto` against what can be worked out exactly: on a linear model, the least change that fails a seed."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jaxcov
from jaxcov.backends import loops
from jaxcov.core.domain import IMAGE, Domain
from jaxcov.core.errors import InputError
from jaxcov.search.auto.schedule import BanditStats, SeedQueue, measure_distance
from jaxcov.search.auto.transforms import IMAGE_LIMITS, ImageTransforms
from jaxcov.store.folder import write_arrays
from tests.sequence_toys import recogniser, sounds, text_classifier, texts
from tests.tiers import in_tiers
from tests.toys import dense_model, threshold_model

RNG = np.random.default_rng(0)
KERNEL = RNG.normal(size=(64, 5)) * RNG.uniform(0.1, 3, 5)
KERNEL -= KERNEL.mean(axis=0)
LINEAR = dense_model((KERNEL, np.zeros(5), "softmax"), shape=(8, 8, 1))
X = RNG.integers(256, size=(60, 8, 8, 1), dtype=np.uint8)

RATER, RATINGS = threshold_model([1, 1], 6.5), RNG.integers(1, 6, (40, 2))


def least_changes(x):
    """Against each rival, every pixel goes as far as it may in the direction of its weight."""
    x, sizes = x.reshape(len(x), 1, 1, -1).astype(float), np.arange(256)[:, None, None]
    slopes = (KERNEL.T[None] - KERNEL.T[(x @ KERNEL).argmax(axis=-1)[:, 0]])[:, None]
    margins = ((x + sizes * np.sign(slopes)).clip(0, 255) * slopes).sum(axis=-1)
    return (margins.max(axis=2) > 0).argmax(axis=1)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return jaxcov.generate("auto", LINEAR, X, evaluations=4000, out=tmp_path_factory.mktemp("auto") / "run")


@pytest.mark.parametrize("guided", in_tiers([True, False]))
def test_it_fails_every_seed_that_can_fail_within_the_bound(guided):
    run = jaxcov.generate("auto", LINEAR, X, linf=9, evaluations=6000, guided=guided)
    found, least = run.findings, least_changes(X)
    assert sorted(found["seed_row"]) == np.flatnonzero(least <= 9).tolist() and 0 < len(found["x"]) < len(X)
    assert (found["distance"] == np.abs(found["x"].astype(int) - X[found["seed_row"]]).max((1, 2, 3))).all()
    assert (least[found["seed_row"]] <= found["distance"]).all() and found["distance"].max() <= 9
    assert (found["got"][:, 0] == (found["x"].reshape(-1, 64) @ KERNEL).argmax(axis=1)).all()
    assert run.summary["stopped"] == "evaluations" and run.summary["evaluations"] == 6000


@pytest.mark.integration
def test_findings_shrink_to_the_boundary_and_it_ends_when_no_seed_is_left():
    model, x = (
        threshold_model(np.ones(4), 2.0, (2, 2, 1)),
        np.uint8([100, 110, 120, 127]).repeat(4).reshape(4, 2, 2, 1),
    )
    for shrink, sizes in ((True, [28, 18, 8, 1]), (False, [30] * 4)):
        run = jaxcov.generate("auto", model, x, linf=30, seconds=600, shrink=shrink)
        assert run.findings["distance"][run.findings["seed_row"].argsort()].tolist() == sizes
        assert run.summary["stopped"] == "finished"


def test_seeds_that_fail_already_are_counted_apart():
    labels = (X.reshape(-1, 64) @ KERNEL).argmax(axis=1)
    labels[:7] = (labels[:7] + 1) % 5
    run = jaxcov.generate("auto", LINEAR, X, labels, linf=255, changes="gradient")
    assert (run.summary["already_failing"], run.summary["seeds"]) == (7, 60)
    assert sorted(run.findings["seed_row"]) == list(range(7, 60))


def test_without_a_bound_the_families_are_apart(both):
    found, families = both.findings, both.summary["families"]
    pixel = found["family"] == "pixel"
    assert sorted(found["seed_row"][pixel]) == np.flatnonzero(least_changes(X) <= 8).tolist()
    assert "more than 8" in families["pixel"]["bound"] and "rotation ±15°" in families["natural"]["bound"]
    assert families["natural"]["failing_seeds"] == len(set(found["seed_row"][~pixel])) == (~pixel).sum() > 20
    assert set(np.count_nonzero(found["amounts"][~pixel], axis=1)) <= {1, 2}
    assert sum(own["evaluations"] for own in families.values()) == both.summary["evaluations"]
    assert both.summary["seed_coverage"][0]["covered"] == jaxcov.measure(LINEAR, X, "nc:t=0.25")[0].covered
    assert jaxcov.replay(both).ok


def test_replay_notices_a_finding_that_is_not_its_transform(both):
    part = max(
        (both.path / "findings").iterdir(), key=lambda path: (np.load(path)["family"] != "pixel").sum()
    )
    stored, kept = dict(np.load(part)), part.read_bytes()
    write_arrays(part, stored | {"amounts": np.roll(stored["amounts"], 1, axis=1)})
    breaking = jaxcov.replay(both).breaking_constraint
    part.write_bytes(kept)
    assert breaking == stored["seed_row"][stored["family"] == "natural"].tolist()


@pytest.mark.integration
def test_the_bound_cuts_natural_changes_too():
    run = jaxcov.generate("auto", LINEAR, X, linf=40, changes="natural", evaluations=1500)
    assert len(run.findings["x"]) > 10 and run.findings["distance"].max() <= 40


def test_the_number_of_threads_changes_nothing(both, monkeypatch):
    monkeypatch.setattr(loops, "workers", lambda: 1)
    np.testing.assert_equal(jaxcov.generate("auto", LINEAR, X, evaluations=4000).findings, both.findings)


def test_transforms_agree_with_scipy():
    image, one = RNG.uniform(0, 255, (30, 40, 2)).astype(np.float32), np.ones(())
    domain = Domain(
        0 * one, 255 * one, 0 * one, one, one, 255.0, ~(one > 0), one > 0, one > 0, IMAGE, image.shape
    ).replace(spread=255.0)
    edge, centre = {"order": 1, "mode": "nearest"}, np.array([14.5, 19.5, 0])

    def about_centre(matrix):
        return ndimage.affine_transform(image, matrix, centre - matrix @ centre, **edge)

    truth = [
        ndimage.rotate(image, 15, reshape=False, **edge),
        ndimage.shift(image, (0, 4, 0), **edge),
        ndimage.shift(image, (3, 0, 0), **edge),
        about_centre(np.diag([1 / 1.1, 1 / 1.1, 1])),
        about_centre(np.array([[1, 0, 0], [0.15, 1, 0], [0, 0, 1]])),
        image + 25.5,
        (image - image.mean()) * 1.25 + image.mean(),
        ndimage.gaussian_filter(image, (1, 1, 0), mode="nearest", radius=2),
        image,
    ]
    ours = ImageTransforms(tuple(IMAGE_LIMITS), 1.0)(
        domain, np.tile(image.ravel(), (9, 1)), np.eye(9, 8, dtype="f")
    )
    np.testing.assert_allclose(ours.reshape(9, *image.shape), truth, atol=0.01)


@pytest.mark.integration
def test_a_regression_output_is_moved_both_ways():
    model, x = dense_model(([[1.0], [1.0]], [0.0], "linear")), np.float32([[0, 0], [1, 1], [0.5, 0.5]])
    run = jaxcov.generate("auto", model, x, linf=0.16, max_gap=0.2, bounds=(0, 1), task="regression")
    order = run.findings["seed_row"].argsort()
    moved = (run.findings["got"][:, 0] - run.findings["expected"])[order]
    assert np.sign(moved[:2]).tolist() == [1, -1] and np.allclose(np.abs(moved), 0.2, atol=0.011)


def test_binary_features_are_added_steepest_first():
    model = threshold_model([0.1, 3, 1, 2, -5, 0], 4.5)
    x = np.uint8([[0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, 1], [0, 0, 0, 0, 1, 0]])
    run = jaxcov.generate("auto", model, x, divide=1, evaluations=300)
    found = dict(zip(run.findings["seed_row"].tolist(), run.findings["x"].tolist(), strict=True))
    assert found == {0: [0, 1, 0, 1, 0, 0], 1: [0, 1, 0, 1, 0, 1]}


@pytest.mark.integration
def test_a_small_budget_keeps_its_failure_and_standardised_binary_features_change():
    model = threshold_model([1, 0, 0], 0).with_preprocessing(mean=(0.5, 0.4, 0.3), std=(0.5, 0.5, 0.5))
    run = jaxcov.generate("auto", model, np.float64([[0, 1, 0]]), evaluations=2)
    assert run.findings["x"].tolist() == [[1, 1, 0]] and run.summary["evaluations"] == 2


def test_where_nothing_else_can_change_one_whole_number_moves_a_step():
    run = jaxcov.generate("auto", RATER, RATINGS, evaluations=1000)
    assert run.findings["l0"].max() == 1 and not run.summary["families"]["discrete"]["keeps_answer"]
    assert sorted(run.findings["seed_row"]) == np.flatnonzero(abs(RATINGS.sum(axis=1) - 6.5) < 1).tolist()


@pytest.mark.integration
def test_default_bounds_follow_the_scale_of_each_column_and_of_the_output():
    model, x = (
        dense_model(([[1000.0], [1.0]], [0.0], "linear")),
        np.float32(RNG.normal(size=(32, 2)) * [1, 1000]),
    )
    assert not jaxcov.generate("auto", model, x, task="regression", evaluations=300).summary["findings"]
    run = jaxcov.generate("auto", model, x, task="regression", gradient_linf=1, evaluations=300)
    gap, moved = run.summary["settings"]["max_gap"], np.abs(run.findings["x"] - x[run.findings["seed_row"]])
    assert gap == pytest.approx((x @ [1000, 1]).std() / 2, rel=0.05) and len(moved) == 32
    np.testing.assert_allclose(
        moved / x.std(axis=0), run.findings["distance"][:, None].repeat(2, 1), rtol=1e-4
    )


@pytest.mark.integration
def test_a_series_is_not_turned_like_a_picture():
    model, x = dense_model((KERNEL, np.zeros(5), "softmax"), shape=(8, 8)), RNG.normal(size=(9, 8, 8))
    summary = jaxcov.generate("auto", model, np.float32(x), evaluations=9).summary
    assert list(summary["families"]) == ["feature", "natural"]
    assert list(summary["settings"]["mutations"]) == ["noise", "drift", "dropped"]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model", "x", "fine"), [(text_classifier(), texts(24), "token"), (recogniser(), sounds(6), "sample")]
)
def test_text_and_sound(model, x, fine, tmp_path):
    run = jaxcov.generate("auto", model, x, changes="gradient,natural", evaluations=900, out=tmp_path / "run")
    assert set(run.findings["family"]) == {fine, "natural"} and jaxcov.replay(run).ok
    page = jaxcov.report(run, baseline="none").read_text()
    assert ("<ins>" if fine == "token" else '<audio controls preload="none" src="data:audio/wav') in page


def test_the_budget_follows_the_finds_and_the_closest_seeds():
    stats, both = BanditStats(np.float32([1000, 4000]), np.float32([0, 30])), np.ones(2, bool)
    assert stats.choose_family(both, apart=False) == 1
    assert stats.choose_family(np.array([True, False]), apart=False) == 0
    for _ in range(40):
        stats = stats.add(np.float32([0, 1000]), 0)
    assert stats.choose_family(both, apart=False) == 0
    assert BanditStats(np.float32([100, 1000]), np.float32([0, 900])).choose_family(both, apart=True) == 0

    queue, most = SeedQueue._make(map(jnp.asarray, SeedQueue.create(1, 3))), jnp.array([100])
    assert queue.count_ready(most) == 3 and queue.choose_attempts(0, most, 3)[0].tolist() == [0, 1, 2]
    queue = queue._replace(attempts=queue.attempts + 1)
    assert queue.count_ready(most) == 0
    queue = queue._replace(distance=measure_distance(jnp.full(3, -4.0), jnp.array([-3, -0.5, -2]))[None])
    assert np.array(queue.choose_attempts(0, most, 3)).tolist() == [[1, 1, 1], [1, 2, 3]]
    order = []
    for _ in range(7):
        rows, _ = queue.choose_attempts(0, most, 1)
        queue = queue._replace(attempts=queue.attempts.at[0, rows].add(1))
        order += rows.tolist()
    assert order == [1] * 6 + [2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"linf": "inf"}, "finite linf="),
        ({"linf": 0.03}, "grey levels"),
        ({"gradient_linf": 0.03}, "gradient_linf=0.03"),
        ({"models": RATER, "data": RATINGS, "linf": 0.5}, "try linf=1"),
        ({"mutations": "noise"}, "choose from rotation"),
        ({"models": [LINEAR] * 3}, "two to compare"),
        ({"models": text_classifier(), "data": texts(4), "linf": 1}, "max_edits="),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        jaxcov.generate("auto", **{"models": LINEAR, "data": X} | settings)
