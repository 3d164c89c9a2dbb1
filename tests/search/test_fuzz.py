"""The parts of the fuzz engine, against loops over one input at a time."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcov
from jaxcov.core.buffers import make_zeros
from jaxcov.coverage.criteria.counted import BUCKETS, Counted
from jaxcov.coverage.criteria.neuron import RawNeuronCoverage
from jaxcov.planning.plan import make_plan
from jaxcov.planning.profiling import fit_criteria
from jaxcov.search.fuzz import schedulers
from jaxcov.search.fuzz.corpus import Corpus, Entries
from jaxcov.search.mutators.images import ImageGenomes, ImageMutator
from jaxcov.search.oracles import TIE

AFFINE = ("translation", "scale", "shear", "rotation")


@pytest.mark.parametrize("settings", [{}, {"scheduler": "pool", "mutants": 4, "corpus_size": 100}])
def test_batches_keep_what_a_loop_keeps_and_obey_the_rule(digit_models, digits, settings):
    model, k = jaxcov.load_model(digit_models[0]), 30
    settings = settings | {"criterion": f"kmnc:k={k}", "alpha": 0.1, "rows": "0:30", "min_accuracy": 0}
    settings |= {"round_size": 240, "loop": "host"}
    plan, profile = make_plan("deephunter", [model], digits, None, settings), jaxcov.profile(model, "digits")
    meter = plan.search.make_tracker(fit_criteria(plan.criteria[0], profile))
    driver, batches = plan.search.make_driver([meter], plan.data, 0, plan.execution, 240), []
    take_turn = driver.loop._take_turn

    def watched(shard):
        before, flags = int(driver.state.corpus.queued), take_turn(shard)
        corpus = driver.state.corpus
        slots = corpus.slots(before + np.arange(plan.execution.batch_size))
        added = np.asarray(corpus.entries.genomes.image)[np.asarray(slots)[: int(corpus.queued) - before]]
        batches.append((*jax.device_get((shard.mutants, shard.assessment.observed[0])), added))
        return flags

    driver.loop._take_turn = watched
    findings = np.concatenate([result.findings["x"] for result in driver.run(3000)])
    # Each entry: image, reference, whether its affine step is spent, the carried distances, and its label.
    queue, covered, failures, judged, names = [], {meter.criteria[0].size}, {}, 0, plan.search.mutator.names
    for mutants, hits, added in batches:
        images, before_batch = mutants.entries.genomes.image.astype(int), len(queue)
        logits = np.asarray(model.logits(images.reshape(-1, 8, 8) / 255))
        predicted, tied = (
            logits.argmax(axis=1),
            np.ptp(np.sort(logits)[:, -2:], axis=1) < TIE * abs(logits).max(axis=1),
        )
        for row in np.flatnonzero(mutants.valid):
            image, is_seed = images[row], mutants.parent[row] < 0
            if not is_seed and (judged := judged + 1) > 3000:
                break
            if is_seed:
                rest = image, False, 0, 0, digits.y[mutants.entries.root[row]]
            else:
                before, reference, spent, l0, linf, label = queue[mutants.parent[row]]
                is_affine = names[mutants.mutation[row]].startswith(AFFINE)
                apart = abs((before if is_affine else image) - reference)
                distances = l0 + np.count_nonzero(apart), max(linf, apart.max())
                assert (distances[0] < 6 or distances[1] < 51) and not (is_affine and spent)
                rest = (image, True, *distances, label) if is_affine else (reference, spent, l0, linf, label)
            passes = predicted[row] == rest[-1]
            keep = passes and (is_seed or not covered >= set(hits[row]))
            covered |= set(hits[row]) if passes else set()
            queue += [(image, *rest)] * bool(keep)
            failures |= {} if passes or is_seed or tied[row] else {image.tobytes(): image}
        assert added.tolist() == [entry[0].tolist() for entry in queue[before_batch:]]
    assert findings.reshape(-1, 64).tolist() == [image.tolist() for image in failures.values()]
    assert meter.results()[0].covered == len(covered) - 1
    assert len(failures) > 20 and len(queue) > 160


def test_each_mutation_is_drawn_equally_often_among_those_that_are_valid():
    mutator = ImageMutator(0, 256, 50, (6, 6, 1), ("shear",), ("brightness", "blur", "pixels"))
    image = np.random.default_rng(0).integers(256, size=36, dtype=np.uint8)

    def shares(mutator, spent):
        parent = ImageGenomes(image, image, jnp.bool_(spent), jnp.int32(0), jnp.int32(0))
        made = jax.jit(
            jax.vmap(lambda key: mutator(key, jax.tree.map(jnp.asarray, parent), jnp.int32(20), 20))
        )(np.arange(300, dtype=np.uint32))
        assert made.valid.all()
        return Counter(name.split(":")[0] for name in np.array(mutator.names)[made.mutation].ravel())

    assert list(shares(mutator, False).values()) == pytest.approx([1500] * 4, rel=0.07)
    assert list(shares(mutator, True).values()) == pytest.approx([2000] * 3, rel=0.07)
    strict = shares(mutator.replace(l0_limit=4, linf_limit=0), True)  # 1 to 3 pixels, or a brightness of 0
    assert set(strict) == {"pixels", "brightness"} and strict["brightness"] < strict["pixels"] / 10


def corpus_of(size, capacity=50, seeds=2):
    entries = Entries((), *np.int32([range(size)] * 2))
    corpus = jax.device_put(Corpus.create(make_zeros(entries, capacity))._replace(seeds=np.int32(seeds)))
    for row in range(size):
        corpus = corpus.add(Entries((), entries.expected[[row]], entries.root[[row]]), np.ones(1, bool))
    return corpus


def pick(scheduler, state, corpus, count, key=0):
    state, ids, picked = scheduler.pick(jax.device_put(state), corpus, jnp.uint32(key), np.ones(count, bool))
    return state, np.asarray(ids)[np.asarray(picked)].tolist()


def test_a_full_corpus_drops_its_oldest_mutant_and_keeps_its_seeds():
    corpus = corpus_of(9, capacity=5)
    ids = corpus.at(np.arange(corpus.size))
    assert ids.tolist() == corpus.get(ids).root.tolist() == [0, 1, 6, 7, 8]
    assert jax.device_get(corpus).list_entries().root.tolist() == ids.tolist()
    assert np.flatnonzero(corpus.holds(np.arange(9))).tolist() == ids.tolist()


def test_the_chances_of_the_schedulers():
    corpus = corpus_of(10)

    def shares(scheduler, corpus):
        return np.bincount(pick(scheduler, scheduler.init(50), corpus, 20_000)[1]) / 20_000

    np.testing.assert_allclose(shares(schedulers.Uniform(1), corpus), 0.1, atol=0.01)
    np.testing.assert_allclose(
        shares(schedulers.Recent(1), corpus), (np.arange(10) // 5 + 0.1) / 6, atol=0.01
    )
    worn = corpus._replace(picks=corpus.picks.at[:4].set(np.int32([5, 10, 11, 99])))
    chances = np.array([0.75, 0.5, 0.5, 0.5, *[1] * 6])
    np.testing.assert_allclose(shares(schedulers.Probabilistic(1), worn), chances / chances.sum(), atol=0.005)
    assert pick(schedulers.Probabilistic(1), np.int32(8), corpus, 4) == (2, [8, 9, 0, 1])


def test_the_power_schedule():
    pool = schedulers.Pool(5, size=4)
    assert pick(pool, np.int32(2), corpus_of(10), 4)[1] == [8, 9]
    picked = np.array([True, True, True, False])
    assert pool.quotas(picked, lambda: np.float32([1, 0, 3, 9])).tolist() == [4, 0, 12, 0]
    assert pool.quotas(picked, lambda: np.zeros(4, np.float32)).tolist() == [5, 5, 5, 0]


def test_depth_first_drops_a_parent_without_children():
    scheduler, corpus = schedulers.DepthFirst(2), corpus_of(6)
    state = jax.device_put(scheduler.init(50))
    state = scheduler.record(state, corpus._replace(queued=0), np.full(3, -1), np.ones(3, bool))
    state, first = pick(scheduler, state, corpus, 2)
    state = scheduler.record(
        state, corpus._replace(queued=3), np.array([1, 1, 2, 2]), np.array([True, True, False, False])
    )
    assert (first, pick(scheduler, state, corpus, 9)[1]) == ([1, 2], [0, 1, 3, 4])


def test_hit_buckets():
    inner = RawNeuronCoverage((("layer", 2),))
    counted, seen = Counted(inner.widths, inner, BUCKETS), np.array([[True, False]] * 9 + [[True, True]])
    state, new = counted.update(jax.device_put(counted.init()), seen, np.arange(10) != 1)
    assert np.flatnonzero(new).tolist() == [0, 2, 3, 4, 8, 9]
    assert (counted.guidance(state).tolist(), counted.value(state).covered) == ([9, 1], 2)
