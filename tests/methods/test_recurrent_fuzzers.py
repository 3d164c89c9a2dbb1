"""DeepStellar's and testRNN's searches."""

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends.compiling import on_device
from jaxcov.planning.plan import make_plan
from jaxcov.search.fuzz.corpus import Corpus, Entries
from jaxcov.search.fuzz.genetic import Genetic
from jaxcov.search.fuzz.schedulers import Discouraged, Seeds
from tests import sequence_toys as toys

ROWS = toys.row_classifier(classes=3)
IMAGES = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)


def corpus_of(seeds):
    corpus = on_device(Corpus.create(Entries(*np.zeros((3, 20), np.int32))))
    return corpus._replace(queued=np.int32(seeds), seeds=np.int32(seeds))


def test_deepstellars_chances_fall_after_barren_picks_alone():
    scheduler, corpus = Discouraged(2), corpus_of(4)
    corpus = corpus._replace(picks=corpus.picks.at[:4].set(np.array([2, 2, 4, 3])))
    parents, kept = np.array([0, 0, 1, 1, 2, 3, -1]), np.arange(7) == 3
    _, barren = scheduler.record(on_device(scheduler.init(20)), corpus, parents, kept)
    np.testing.assert_allclose(scheduler.chances(barren[:5]), [0.4, 0.8, 0.8, 0.2, 0.8], rtol=1e-6)


def test_seeds_come_in_turn():
    state, ids, _ = Seeds(2).pick(np.int32(2), corpus_of(3), np.uint32(0), jax.numpy.ones(5, bool))
    assert (state, ids.tolist()) == (1, [2, 0, 1, 2, 0])


def test_the_population_is_the_closest_tests_that_pass():
    scheduler, corpus, every = Genetic(1, 100, 2), corpus_of(3), jax.numpy.ones(4, bool)
    losses = jax.numpy.float32(
        [[5, 2], [1, 0], [3, 1], [4, 3]]
    )  # the second row fails, but meets a condition
    state, kept = scheduler.admit(
        on_device(scheduler.init(20, [2])), corpus, losses, every, every.at[1].set(False), ~every
    )
    assert (kept.tolist(), state.met.tolist(), state.closest[0].tolist()) == (
        [False, False, True, True],
        [False, True],
        [3, 4],
    )
    state, ids, _ = scheduler.pick(state, corpus._replace(queued=np.int32(5)), np.uint32(0), every)
    assert state.target == 0 and ids[:2].tolist() == [0, 1] and set(ids[2:].tolist()) <= {3, 4}


def test_criteria_take_turns_to_give_their_nearest_target():
    scheduler, corpus, targets = Genetic(1, 2, 1), corpus_of(3), []
    state = on_device(scheduler.init(20, [2, 1])._replace(losses=np.array([[3.0], [1], [50]])))
    for _ in range(6):
        state = scheduler.pick(state, corpus, np.uint32(0), jax.numpy.ones(4, bool))[0]
        targets.append(state.target)
    assert targets == [1, 2, 1, 2, 0, 2]


def test_a_series_gets_noise_and_no_image_mutation_in_either_shape():
    model, x = toys.row_classifier(shape=(12, 1)), np.random.default_rng(0).random((5, 12))
    for method in ("deepstellar", "testrnn"):
        flat, upright = (make_plan(method, [model], each, None, {}) for each in (x, x[..., None]))
        assert flat.search.mutator.names == ("gaussian",) and flat.settings == upright.settings
        assert (flat.settings["radius"], flat.settings["bound_unit"]) == (6 / 8, "spread")
    assert "rotation" in make_plan("deepstellar", [ROWS], IMAGES / 255, None, {}).settings["mutations"]


@pytest.mark.integration
def test_deepstellar_on_text_finds_bounded_failures_that_replay(tmp_path):
    model, x = toys.text_classifier("gru"), toys.texts(40)
    run = jaxcov.generate("deepstellar", model, x[:10], profile=x[10:], evaluations=600, out=tmp_path / "run")
    found, summary = run.findings, run.summary
    assert (model(found["x"]).argmax(axis=1) != model(x[found["seed_row"]]).argmax(axis=1)).all()
    assert summary["findings"] and found["distance"].max() <= 3 and jaxcov.replay(run).ok
    gained = summary["coverage"][0]["covered"] - summary["timeline"][0]["covered"][0]
    assert 0 < summary["queued"] <= gained


@pytest.mark.parametrize(
    ("baseline", "wanted"),
    [
        ("random", ("uniform", False, "btcov")),
        ("seeds", ("seeds", False, "btcov")),
        ("deeptest", ("deeptest", True, "unrolled")),
    ],
)
def test_deepstellars_baselines(baseline, wanted):
    settings = make_plan("deepstellar", [ROWS], IMAGES, None, {"baseline": baseline}).settings
    assert (settings["scheduler"], settings["guided"], settings["criterion"][0].split(":")[0]) == wanted
    assert make_plan("deepstellar", [ROWS], IMAGES, None, settings).settings == settings


@pytest.mark.integration
def test_testrnn_counts_every_mutant_but_finds_within_the_radius_alone(tmp_path):
    criteria = ["cell:t=1.5", "sequence"]
    settings = {"criterion": criteria, "generation": "random", "evaluations": 800, "norm": "l2"}
    wide = jaxcov.generate("testrnn", ROWS, IMAGES, radius=np.inf, **settings)
    near = jaxcov.generate(
        "testrnn", ROWS, IMAGES, radius=210, save_corpus=True, out=tmp_path / "run", **settings
    )
    assert near.summary["coverage"] == wide.summary["coverage"] and near.summary["timeline"][0][
        "covered"
    ] == [0, 0]
    assert 0 < near.summary["findings"] < wide.summary["findings"] and jaxcov.replay(near).ok
    assert near.findings["x"].tolist() == wide.findings["x"][wide.findings["l2"] <= 210].tolist()
    assert near.summary["adversary_rate"] == near.summary["findings"] / 800

    suite = np.load(near.path / "corpus.npz")["x"]
    covered = [result["covered"] for result in near.summary["coverage"]]
    assert [result.covered for result in jaxcov.measure(ROWS, suite, criteria)] == covered
    assert len(suite) <= sum(covered)


@pytest.mark.integration
def test_targeted_generation_meets_conditions_that_random_misses():
    settings = {
        "criterion": "cell:t=2.6",
        "evaluations": 6000,
        "round_size": 160,
        "radius": 100,
        "patience": 400,
    }
    random, targeted = (
        jaxcov.generate("testrnn", ROWS, IMAGES[:4], guided=guided, **settings) for guided in (False, True)
    )
    assert targeted.summary["coverage"][0]["covered"] > random.summary["coverage"][0]["covered"]
    assert (targeted.findings["l2"] <= 100 * 8).all()


@pytest.mark.integration
def test_gradient_generation_takes_whole_steps_and_can_stop_at_a_coverage():
    x = np.full((4, 8, 8), 0.5, np.float32) + IMAGES[:4] / np.float32(2550)
    settings = {
        "epsilon": 0.05,
        "radius": 1,
        "criterion": "sequence",
        "until_coverage": 0.01,
        "bounds": (0, 1),
    }
    run = jaxcov.generate("testrnn", ROWS, x, generation="gradient", **settings)
    steps = (run.findings["x"] - x[run.findings["seed_row"]]) / 0.05
    np.testing.assert_allclose(steps, steps.round(), atol=1e-4)
    assert 1 <= abs(steps).max() < 5.01 and run.summary["stopped"] == "coverage"


def test_molecules_are_respelt_by_default():
    model = toys.text_regressor(
        vocabulary=jaxcov.load_data(texts := ["CCO", "c1ccccc1N"], tokens="characters").vocabulary
    )
    assert make_plan("testrnn", [model], texts, None, {}).settings["mutations"] == ("smiles",)
