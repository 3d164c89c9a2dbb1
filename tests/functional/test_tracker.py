"""The public tracker gives what `measure` gives, or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcov
from jaxcov.coverage.registry import NEURAL, RECURRENT
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from tests import sequence_toys, several_inputs
from tests.toys import echo_model, random_params

RNG = np.random.default_rng(0)
TRAIN, IMAGES = (RNG.integers(256, size=(rows, 6, 6, 3), dtype=np.uint8) for rows in (200, 60))
RAW = ["nc_raw:t=0.3", "nlc"]  # which any other scaling changes


def image_model(*, channels_first=False, **fields):
    net = GraphBuilder((6, 6, 3))
    net.add("conv", ops.Conv((3, 3), (1, 1), ((0, 0), (0, 0)), 5, (1, 1)), activation="tanh")
    net.add("flat", ops.Reshape())
    net.add("hidden", ops.Dense(6), activation="tanh")
    net.add("scores", ops.Dense(3), activation="softmax")
    graph = net.graph(channels_first=channels_first)
    return jaxcov.Model(graph, random_params(graph, np.random.default_rng(1)), **fields)


def scan(tracker, x, size=20):
    batches = jax.tree.map(lambda rows: rows.reshape(-1, size, *rows.shape[1:]), x)
    return jax.jit(lambda tracker: jax.lax.scan(tracker.update, tracker.init(), batches))(tracker)


def track(model, x, criteria=RAW, **settings):
    tracker = jaxcov.CoverageTracker(model, criteria, **settings)
    return tracker.results(jax.jit(tracker.update)(tracker.init(), x)[0])


def assert_same(ours, theirs):
    assert [each.criterion for each in ours] == [each.criterion for each in theirs]
    for own, other in zip(ours, theirs, strict=True):
        if isinstance(other.covered, float) and other.total is None:
            assert own.covered == pytest.approx(other.covered, rel=1e-4), own.criterion
        else:
            assert own[:4] == other[:4] and own.sections == other.sections


def test_a_case_worked_by_hand():
    tracker = jaxcov.CoverageTracker(echo_model(4), "nc_raw:t=0.5", layers="d0")
    x = np.float32([[1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, np.nan, 0, 1], [0, 1, 0, 0]])
    state, novel = tracker.update(tracker.init(), x, np.array([True, True, False, True, True]))
    assert novel.tolist() == [True, False, False, False, True]
    assert (state.rows, state.not_finite) == (4, 1)
    assert tracker.results(state)["nc_raw:t=0.5"][1:3] == (2, 4)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("names", "model", "train", "x"),
    [
        (NEURAL, image_model().with_preprocessing(mean=0.5, std=0.1), TRAIN, IMAGES),
        (
            RECURRENT,
            sequence_toys.text_classifier(),
            sequence_toys.texts(200),
            sequence_toys.texts(60, seed=1),
        ),
    ],
    ids=["neural", "recurrent"],
)
def test_every_criterion_equals_measure_in_a_scan_and_after_a_merge(names, model, train, x):
    names = list(names)
    profile = jaxcov.profile(model, train, names)
    tracker, truth = (
        jaxcov.CoverageTracker(model, names, profile=profile),
        jaxcov.measure(model, x, names, profile=profile),
    )
    assert_same(tracker.results(scan(tracker, x)[0]), truth)
    halves = [tracker.update(tracker.init(), half)[0] for half in np.split(x, 2)]
    merged = tracker.results(tracker.merge(*halves))
    free = [name for name in names if name not in ("cluster", "nlc_rising")]  # of the order
    assert_same([merged[name] for name in free], [truth[name] for name in free])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model", "x", "settings"),
    [
        (image_model(), IMAGES, {}),
        (image_model(), np.float32(IMAGES / 255), {}),
        (image_model(span=255.0), IMAGES, {}),
        (image_model(span=1.0), IMAGES / 255, {}),
        (
            image_model(channels_first=True),
            IMAGES.transpose(0, 3, 1, 2),
            {"mean": (0.1, 0.5, 0.9), "bgr": True},
        ),
        (image_model(), np.float32(IMAGES), {"divide": 100}),
        (
            echo_model(3),
            np.float32(RNG.normal(500, 99, (30, 3))),
            {"mean": (490, 500, 510), "std": (99, 9, 50)},
        ),
        (sequence_toys.recogniser(), sequence_toys.sounds(6), {}),
        (several_inputs.make_model(), several_inputs.make_data(), {}),
    ],
)
def test_inputs_are_scaled_as_measure_scales_them(model, x, settings):
    truth = jaxcov.measure(model, x, RAW, **settings)
    assert_same(track(model, x, **settings), truth)
    assert_same(track(model, x, example=x, **settings), truth)


@pytest.mark.integration
def test_the_training_data_or_a_profile_of_bytes_serves_as_in_measure(tmp_path):
    model, floats = image_model(), np.float32(IMAGES / 255)
    jaxcov.profile(model, TRAIN).save(tmp_path / "profile.npz")
    truth = jaxcov.measure(model, IMAGES, "kmnc:k=10", profile=TRAIN)
    assert_same(track(model, IMAGES, "kmnc:k=10", profile=TRAIN), truth)
    assert_same(track(model, floats, "kmnc:k=10", profile=tmp_path / "profile.npz"), truth)
    with pytest.raises(jaxcov.InputError, match="dividing by 255 may be wrong"):
        track(model, floats, "kmnc:k=10", profile=tmp_path / "profile.npz", divide=255)
    with pytest.raises(jaxcov.InputError, match="for other weights"):
        jaxcov.CoverageTracker(jax.tree.map(np.negative, model), "kmnc", profile=tmp_path / "profile.npz")


def test_timestamps_keep_their_seconds():
    x = np.c_[1.7e9 + np.arange(4.0), np.zeros(4)]
    tracker = jaxcov.CoverageTracker(echo_model(2), "nc_raw:t=2.5", mean=(1.7e9, 0), std=(1, 1))
    assert tracker.update(tracker.init(), x)[1].tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("model", "x", "settings", "message"),
    [
        (image_model(), np.float32(IMAGES), {}, "floats from 0 to 255.*example=.*divide="),
        (image_model(), IMAGES // 32, {}, "bytes from 0 to 7"),
        (image_model(span=255.0), IMAGES / 255, {}, "dividing by 1 may be wrong"),
        (image_model(), IMAGES / 255, {"example": IMAGES}, "inputs of type float32"),
        (image_model(), np.float32(IMAGES), {"example": IMAGES / 255}, "dividing by 1 may be wrong"),
        (sequence_toys.row_classifier(shape=(6, 6)), IMAGES[..., 0], {}, "inputs of type uint8"),
        (sequence_toys.text_classifier(), sequence_toys.texts(4) - 1, {}, "tokens run from -1"),
        (image_model(), IMAGES[:, :5], {}, r"rows of shape \(6, 6, 3\)"),
        (image_model(), IMAGES, {"out": "folder"}, "out"),
    ],
)
def test_a_doubt_is_an_error_and_no_figure(model, x, settings, message):
    with pytest.raises(jaxcov.InputError, match=message):
        track(model, x, "nc", **settings)


@pytest.mark.integration
def test_padding_that_no_mask_shows_must_be_stated_or_seen():
    net = GraphBuilder((8,))
    net.add("embedded", ops.Embedding(20, 4))
    net.add("flat", ops.Reshape())
    net.add("scores", ops.Dense(2), activation="softmax")
    model, x = jaxcov.Model(net.graph(), random_params(net.graph(), RNG)), sequence_toys.texts(20)
    with pytest.raises(jaxcov.InputError, match="padding=0"):
        jaxcov.CoverageTracker(model)
    for settings in ({"padding": 0}, {"example": x}, {"profile": jaxcov.profile(model, x)}):
        assert_same(track(model, x, **settings), jaxcov.measure(model, x, RAW))


def test_a_state_that_runs_out_of_room_says_how_much_it_needs():
    x = np.float32(np.c_[np.arange(5000), np.zeros(5000)])  # each is a cluster of its own
    small, large = (jaxcov.CoverageTracker(echo_model(2), "cluster:t=0.5", capacity=n) for n in (0, 5000))
    with pytest.raises(jaxcov.InputError, match=r"cluster:t=0.5 ran out of room.*capacity=5000"):
        small.results(scan(small, x, 250)[0])
    assert large.results(scan(large, x, 250)[0])[0].covered == 5000
    with pytest.raises(jaxcov.InputError, match=r"outside jax.jit"):
        jax.jit(small.merge)(small.init(), small.init())


def test_groups_of_rows_skip_masked_ones_and_are_never_cut():
    tracker, x = (
        jaxcov.CoverageTracker(echo_model(3), "nlc_rising:batch=4"),
        np.float32(RNG.normal(size=(12, 3))),
    )
    valid = np.arange(12) % 3 > 0
    masked, dense = tracker.update(tracker.init(), x, valid), tracker.update(tracker.init(), x[valid])
    assert_same(tracker.results(masked[0]), tracker.results(dense[0]))
    assert masked[1][valid].tolist() == dense[1].tolist() and not masked[1][~valid].any()
    with pytest.raises(jaxcov.InputError, match="multiple of 4"):
        tracker.results(scan(tracker, x, 6)[0])


def test_suites_run_side_by_side_under_vmap():
    tracker = jaxcov.CoverageTracker(echo_model(4), ["nc_raw:t=0.5", "tknp"], layers="d0")
    suites = np.eye(4, dtype=np.float32)[[[0, 0, 0], [0, 1, 2]]]
    states, novel = jax.vmap(lambda x: tracker.update(tracker.init(), x))(suites)
    assert novel.tolist() == [[True, False, False], [True, True, True]]
    assert [each.covered for each in tracker.results(jax.tree.map(lambda leaf: leaf[1], states))] == [3, 3]
    with pytest.raises(jaxcov.InputError, match="one state"):
        tracker.results(states)


def test_the_current_weights_count_and_no_gradient_flows():
    model, x = echo_model(4), -np.eye(4, dtype=np.float32)[:3]
    tracker = jaxcov.CoverageTracker(model, ["nc_raw:t=0.5", "cluster"], layers="d0")

    def loss(model):
        return model(x).sum(), tracker.update(tracker.init(), x, model=model)[0]

    negated = jax.tree.map(jnp.negative, model)
    slopes, state = jax.jit(jax.grad(loss, has_aux=True))(negated)
    assert (tracker.results(state)[0].covered, tracker.results(loss(model)[1])[0].covered) == (3, 0)
    jax.tree.map(np.testing.assert_allclose, slopes, jax.grad(lambda model: model(x).sum())(negated))
    with pytest.raises(jaxcov.InputError, match="layers of the tracker's"):
        tracker.update(state, x, model=echo_model(5))


def test_a_criterion_of_the_callers_own():
    @jaxcov.as_criterion
    def negative(values):
        return values < 0

    x = np.float32([[-1, 0, 0], [0, 0, -1]])
    for criteria in (negative, [negative, "nc"]):
        assert track(echo_model(3), x, criteria, layers="d0")["negative"][1:3] == (2, 3)


@pytest.mark.integration
def test_an_open_length_comes_from_the_profile():
    model, x = sequence_toys.row_classifier(), np.float32(RNG.normal(size=(20, 5, 8)))
    profile = jaxcov.profile(model, x)
    assert_same(track(model, x, profile=profile), jaxcov.measure(model, x, RAW))
    with pytest.raises(jaxcov.InputError, match="example= sets it"):
        track(model, x)


@pytest.mark.integration
def test_the_state_keeps_its_types_in_64_bit_mode():
    criteria = [*RAW, "tknp", "cluster"]
    truth = jaxcov.measure(image_model(), IMAGES / 255, criteria)
    with jax.enable_x64():
        tracker = jaxcov.CoverageTracker(image_model(), criteria)
        assert_same(tracker.results(scan(tracker, IMAGES / 255)[0]), truth)
