import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends.compiling import on_device
from jaxcov.graph.ops import Steps
from jaxcov.planning.plan import make_plan
from jaxcov.search.gradient.states import measure_inconsistency, sum_runners_up
from jaxcov.search.gradient.substitution import Substitution
from tests import sequence_toys as toys
from tests.tiers import in_tiers

MODEL, TEXTS = toys.text_classifier(), toys.texts(30)


def by_seed(run):
    return {
        row: x[x > 0].tolist() for row, x in zip(run.findings["seed_row"], run.findings["x"], strict=True)
    }


def test_orientations_by_hand():
    h, c = np.float32([[[1, 1]], [[2, 3]], [[0, 1]]]), np.float32([[[0, 1]], [[4, 4]], [[1, 1]]])
    assert measure_inconsistency(Steps({"h": h, "c": c}, None, False)).tolist() == [[-1, 5, 6]]
    assert measure_inconsistency(Steps({"h": h, "c": c}, None, True)).tolist() == [[4, 4, 1]]
    assert measure_inconsistency(Steps({"h": h}, np.array([[True], [True], [False]]), False)).tolist() == [
        [-2, -3, 0]
    ]
    assert sum_runners_up(jax.numpy.float32([[1, 7, 3, 4]])) == 4 + 3 - 7


def test_the_token_is_the_one_that_the_papers_loop_over_scales_finds():
    rng = np.random.default_rng(0)
    table, g = (
        np.float32(rng.normal(size=(40, 5))),
        np.float32(rng.normal(size=(200, 5)) * rng.random((200, 1)) ** 3),
    )
    own, allowed, scales = rng.integers(3, 40, 200), np.arange(40) > 2, np.arange(0, 66, 5)
    tokens, sizes = on_device(Substitution.over(table, allowed, np.array([0, 5, 65.0]), False, True)).nearest(
        own, g, endless=False
    )
    for token, size, first, slope in zip(tokens.tolist(), sizes.tolist(), own, g, strict=True):
        nearest = [3 + np.linalg.norm(table[3:] - table[first] - s * slope, axis=1).argmin() for s in scales]
        hits = [(row, np.linalg.norm(table[row] - table[first])) for row in nearest if row != first]
        assert (token, size) == pytest.approx(hits[0], rel=1e-5) if hits else size == np.inf
    assert 20 < np.isinf(sizes).sum() < 180


@pytest.mark.integration
def test_one_legal_token_changes_and_retries_only_add_findings(tmp_path, cli):
    run = jaxcov.generate("rnntest", MODEL, TEXTS, out=tmp_path / "run")
    once = jaxcov.generate("rnntest", MODEL, TEXTS, retry=False)
    seeds, x = TEXTS[run.findings["seed_row"]], run.findings["x"]
    assert (
        ((x != seeds).sum(axis=1) == 1).all() and (x[x != seeds] > 2).all() and (seeds[x != seeds] > 2).all()
    )
    assert (MODEL(x).argmax(axis=1) != MODEL(seeds).argmax(axis=1)).all()
    assert 0 < len(by_seed(once)) < len(by_seed(run)) and once.summary["evaluations"] <= 2 * len(TEXTS)
    assert all(by_seed(run)[row] == text for row, text in by_seed(once).items())
    assert cli("replay", run.path)[0] == 0 and cli("export", run.path, f"--out={tmp_path / 'all'}")[0] == 0
    listing = (run.path / "findings.txt").read_text()
    assert listing.count("-]{+") == len(x) and (tmp_path / "all/findings.txt").read_text().count(
        "-]{+"
    ) == len(x)

    left = np.array([np.pad(row[row > 0], (11 - np.count_nonzero(row), 0)) for row in TEXTS])
    other = jaxcov.generate("rnntest", MODEL, left)
    assert by_seed(other) == by_seed(run) and other.summary["coverage"] == run.summary["coverage"]


def test_the_guide_passes_over_covered_states():
    search = make_plan("rnntest", [MODEL], TEXTS[:1], None, {"criterion": "cell_state", "states": 4}).search
    objective, x = on_device(search.objective), search.domain.view(TEXTS[:1])
    marks, traces = np.zeros((5, objective.criterion.neurons), bool), [search.subjects[0](x)]

    def aimed():
        return (
            objective.pinned(traces, None, objective.draw(np.zeros((1, 1)), [marks]), x).targets[0].tolist()
        )

    before = aimed()
    marks[4, before[0]] = marks[0, before[2]] = True
    after = aimed()
    assert (after[0], after[2]) == (before[1], before[3])


@pytest.mark.parametrize("guided", in_tiers([True, False]))
def test_a_language_models_perplexity_is_against_the_seeds_targets(guided):
    model = toys.language_model()
    run = jaxcov.generate("rnntest", model, TEXTS, orientation="cost", max_gap=0.1, guided=guided)

    def losses(x):
        chances = np.take_along_axis(
            np.array(jax.nn.log_softmax(model.logits(x).reshape(*x.shape, -1))),
            np.roll(TEXTS, -1, 1)[..., None],
            2,
        )
        return np.where(TEXTS[:, 1:] > 0, -chances[:, :-1, 0], np.nan)

    x, rows = TEXTS.copy(), run.findings["seed_row"]
    x[rows] = run.findings["x"]
    before, after = (np.exp(np.nanmean(losses(each), axis=1))[rows] for each in (TEXTS, x))
    assert len(rows) and (after > 1.1 * before).all()
    np.testing.assert_allclose(
        [run.findings["baseline"], run.findings["got"][:, 0]], [before, after], rtol=1e-4
    )
    assert run.summary["quality"]["perplexity"]["seeds"] == pytest.approx(
        np.exp(np.nanmean(losses(TEXTS))), rel=1e-4
    )


@pytest.mark.integration
def test_speech_keeps_its_padding_and_its_bound(tmp_path):
    x = toys.sounds(8)
    run = jaxcov.generate("rnntest", toys.recogniser(), x, linf=200, steps=10, out=tmp_path / "run")
    seeds = x[run.findings["seed_row"]].astype(int)
    assert len(seeds) and abs(run.findings["x"] - seeds).max() <= 200 and jaxcov.replay(run).ok
    assert not run.findings["x"][(seeds[:, ::-1] != 0).cumsum(axis=1)[:, ::-1] == 0].any()
    assert run.summary["quality"]["wer"]["tests"] > run.summary["quality"]["wer"]["seeds"] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"criterion": "nc"}, "cannot guide rnntest"),
        ({"orientation": "none", "state_weight": 0}, "nothing to ascend"),
        ({"oracle": "lost_correction"}, "for a spell checker"),
        ({"scales": "1,2"}, "FIRST,STRIDE,LAST"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(jaxcov.InputError, match=message):
        jaxcov.generate("rnntest", MODEL, TEXTS, **settings)


@pytest.mark.integration
def test_a_spell_checker_is_changed_only_in_words_that_it_rewrites():
    model, x = toys.spell_checker(), toys.texts(20, 12, toys.LETTERS)
    run = jaxcov.generate("rnntest", model, x, orientation="boundary", criterion="gate_state")

    def said(rows):
        best = model(rows).argmax(axis=2).tolist()
        answers = ([*row[: np.count_nonzero(own) + 2], 2] for row, own in zip(best, rows, strict=True))
        return [set(toys.LETTERS.decode(row[: row.index(2)]).split()) for row in answers]

    seeds, found = x[run.findings["seed_row"]], run.findings["x"]
    assert len(found) and run.summary["settings"]["oracle"] == "lost_correction"
    for seed, changed, before, after in zip(seeds, found, said(seeds), said(found), strict=True):
        typed = toys.LETTERS.decode(seed).split()
        (word,) = (a for a, b in zip(typed, toys.LETTERS.decode(changed).split(), strict=True) if a != b)
        assert word not in before and before - set(typed) - after


@pytest.mark.integration
def test_a_seed_that_stalls_at_its_bound_is_a_test_too():
    x = np.uint8(np.random.default_rng(0).random((1, 8, 8)) * 255)
    summary = jaxcov.generate("rnntest", toys.row_classifier(), x, linf=2).summary
    assert (summary["stalled"], summary["coverage"][0]["covered"]) == (1, 8)


@pytest.mark.integration
def test_covered_states_are_passed_over_within_a_small_run():
    x = toys.texts(150, seed=3)
    runs = (jaxcov.generate("rnntest", MODEL, x, orientation="none", uncovered=u) for u in (True, False))
    assert by_seed(next(runs)) != by_seed(next(runs))


@pytest.mark.parametrize(
    ("method", "message"), [("rnntest", "oracle='label'"), ("testrnn", "name the mutations=")]
)
def test_a_translator_is_not_held_to_the_answer_for_another_text(method, message):
    with pytest.raises(jaxcov.InputError, match=message):
        jaxcov.generate(method, toys.spell_checker(8, toys.WORDS), TEXTS)
