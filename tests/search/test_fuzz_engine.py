"""The fuzz engine under both loops, and the settings that drive it."""

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends import fuzzing
from jaxcov.coverage import keyset
from jaxcov.planning.plan import make_plan
from jaxcov.planning.profiling import fit_criteria
from jaxcov.search.fuzz import engine
from jaxcov.search.mutators.images import ImageMutator
from tests.runs.crashing import tiny_case
from tests.sequence_toys import row_classifier
from tests.tiers import in_tiers

MODEL, X = tiny_case(50)
SMALL = {"round_size": 80, "corpus_size": 100}
CASES = {
    "deephunter": (MODEL, X, SMALL | {"criterion": "tknp:k=2", "mutations": "shear,brightness,pixels"}),
    "testrnn": (row_classifier(), X[..., 0], SMALL),
}


def make_driver(method, **more):
    model, x, settings = CASES[method]
    plan = make_plan(method, [model], x, None, settings | more)
    tracker = plan.search.make_tracker(fit_criteria(plan.criteria[0], None))
    return plan.search.make_driver([tracker], plan.data, 0, plan.execution, plan.settings["round_size"])


def run_to_end(driver):
    rounds = list(driver.run(700))
    assert sum(own.counts["findings"] for own in rounds) > 10
    return [tuple(own) for own in rounds], driver.corpus(), driver.describe(ended=True)


@pytest.mark.parametrize("method", in_tiers(CASES))
def test_both_loops_agree_and_the_step_exports(method, monkeypatch):
    host = make_driver(method, loop="host")
    monkeypatch.setattr(fuzzing, "mutates_at_once", lambda: True)
    device = make_driver(method, loop="device")
    with jax.transfer_guard("disallow"):
        on_device = run_to_end(device)
    np.testing.assert_equal(on_device, run_to_end(host))
    assert device.tracker.results() == host.tracker.results()

    plain = device.engine.replace(parts=device.parts)
    leaves, structure = jax.tree.flatten((plain, device.loop.snapshot()))
    step = jax.jit(lambda *flat: jax.tree.leaves(engine.FuzzEngine.step(*structure.unflatten(flat))))
    assert jax.export.export(step, platforms=["cuda", "tpu"])(*leaves).platforms == ("cuda", "tpu")


def test_full_buffers_and_growing_sets_lose_nothing(monkeypatch):
    model, x, settings = CASES["deephunter"]
    roomy = jaxcov.generate("deephunter", model, x, evaluations=1500, **settings)
    monkeypatch.setattr(engine, "_HELD_BYTES", 0)
    monkeypatch.setattr(engine, "_HELD_FAILURES", 0)
    monkeypatch.setattr(keyset, "_LEAST_SLOTS", 256)
    tight = jaxcov.generate("deephunter", model, x, evaluations=1500, **settings)
    np.testing.assert_equal(tight.findings, roomy.findings)
    assert tight.summary["coverage"] == roomy.summary["coverage"] and tight.summary["findings"] > 128
    assert len(tight.summary["timeline"]) > len(roomy.summary["timeline"])


@pytest.mark.parametrize(
    ("given", "batch_size", "shards"),
    [
        ({"round_size": 20}, 20, 1),
        ({"round_size": 20, "batch_size": 200, "shards": 4}, 20, 1),
        ({"round_size": 240, "shards": 4}, 60, 4),
        ({"round_size": 240, "batch_size": 40}, 40, 6),
        ({"batch_size": 1024, "shards": 2, "precision": "bfloat16"}, 1020, 2),
        ({"scheduler": "pool", "shards": 3}, 210, 3),
    ],
)
def test_a_run_records_the_execution_that_it_uses(given, batch_size, shards):
    settings = make_plan("deephunter", [MODEL], X, None, given).settings
    recorded = {name: settings[name] for name in ("batch_size", "shards", "precision", "round_size")}
    assert tuple(recorded.values()) == (batch_size, shards, "float32", batch_size * shards)
    assert make_plan("deephunter", [MODEL], X, None, given | recorded).settings == settings


def test_a_corpus_that_the_device_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(fuzzing, "limit_corpus_bytes", lambda: 2**10)
    with pytest.raises(jaxcov.InputError, match="smaller corpus_size="):
        make_driver("deephunter")


def test_the_distances_of_bytes_are_those_of_the_domain():
    search = make_plan("deephunter", [MODEL], X, None, {}).search
    assert isinstance(search.mutator, ImageMutator)
    changed = np.where(X > 100, X[::-1], X)
    ours, usual = search.mutator.distances(search.domain, X, changed), search.domain.distances(X, changed)
    np.testing.assert_equal(ours, usual)
    assert [own.dtype for own in ours.values()] == [own.dtype for own in usual.values()]
