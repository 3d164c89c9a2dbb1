"""The recurrent criteria against values from the original programs."""

import numpy as np
import pytest

import jaxcov
from jaxcov.backends.compiling import on_device
from jaxcov.coverage.recurrent.series import Series
from jaxcov.coverage.registry import parse_criterion
from jaxcov.planning.inputs import load_inputs
from jaxcov.planning.plan import make_plan
from jaxcov.search.mutators.continuous import distance

pytestmark = pytest.mark.integration

STELLAR, TESTRNN = "models/deepstellar/model.h5", "models/testrnn/mnist_lstm.h5"


def close(count, wanted):
    return abs(count - wanted) <= max(3, 0.005 * wanted)


def test_deepstellar(assets, reference, mnist):
    cases, model = reference("deepstellar")["abstractions"], jaxcov.load_model(assets / STELLAR)
    names = {"BSCov": "bscov", "WSCov": "wscov", "BTCov": "btcov", "WTCov": "wtcov"}

    def spelt(key, case):
        return f"{names.get(key, 'sbcov')}:k={case['k']},m={case['m']}" + f",n={key[0]}" * (key not in names)

    grids = [spelt("BSCov", case) for case in cases]
    profile = jaxcov.profile(model, assets / "data/mnist.npz", grids, rows="0:10000")
    for case in cases:
        made, wanted = jaxcov.abstract(model, profile, k=case["k"], m=case["m"]), case["corrected"]
        signs = np.sign((made.components * case["pca"]["components"]).sum(axis=1))
        np.testing.assert_allclose(made.components * signs[:, None], case["pca"]["components"], atol=1e-4)
        np.testing.assert_allclose(made.mean, case["pca"]["mean"], atol=1e-4)  # theirs is a float32 sum
        np.testing.assert_allclose(made.explained, case["pca"]["explained_variance_ratio"], atol=1e-4)
        assert made.inputs == case["profiled_inputs"]
        assert close(len(made.states), wanted["states_without_start"])
        assert close(len(made.transitions), wanted["transitions_including_from_start"])

        traces = jaxcov.traces(model, mnist[0][:18], made)
        trace = {f"x_test[{row}]": each for row, each in enumerate(traces)}
        for row, cells in case["abstract_traces"].items():
            assert np.where(signs > 0, trace[row], made.m - 1 - trace[row]).tolist() == cells
        for pair in wanted["similarity_as_numerator_denominator"]:
            a, b = ([trace[row]] for row in pair.pop("pair"))
            for key, (shared, either) in pair.items():
                assert jaxcov.similarity(a, b, key[:6], multiset="multi" in key) == shared / either

        for rows, figures in wanted["coverage"].items():
            results = jaxcov.measure(
                model, mnist[0], [spelt(key, case) for key in figures], rows=rows[7:-1], profile=profile
            )
            for result, figure in zip(results, figures.values(), strict=True):
                if isinstance(figure, float):
                    assert result.value == pytest.approx(figure, abs=0.002)
                else:
                    assert close(result.covered, figure["covered"]) and close(result.total, figure["total"])


def test_testrnn_of_2019(assets, reference, mnist):
    (case,) = reference("testrnn")["metrics_2019"]
    criteria = ["cell:t=6,layer=lstm_2", "gate:t=0.8,layer=lstm_2", "sequence:first=19,last=23"]
    for rows, wanted in case["coverage"].items():
        cell, gate, words = jaxcov.measure(assets / TESTRNN, mnist[0], criteria, rows=rows[7:-1])
        assert (cell.value, gate.value) == pytest.approx((wanted["CC"], wanted["GC"]))
        assert [covered / total for covered, total in words.layers.values()] == [
            wanted["SQ_positive"],
            wanted["SQ_negative"],
        ]


def test_testrnn_of_2020(assets, reference, mnist):
    (case,), model = reference("testrnn")["metrics_2020"], jaxcov.load_model(assets / TESTRNN)
    criteria = [f"{name}_code:first=4,last=24" for name in ("stepwise", "boundary", "temporal")]
    profile = jaxcov.profile(model, assets / "data/mnist.npz", criteria, rows="0:10000")
    change, size = profile.statistics.values()
    ours = size["mean"], size["std"], change["high"], change["low"], size["high"], size["low"]
    np.testing.assert_allclose(np.ravel(ours), list(case["statistics"].values()), atol=1e-3)
    criteria += ["hidden_sections", "hidden_bounds", "hidden_bounds:t=0"]
    for rows, wanted in case["coverage"].items():
        sc, bc, tc, kmnc, nbc, nc = jaxcov.measure(
            model, mnist[0], criteria, rows=rows[7:-1], profile=profile
        )
        assert (sc.value, bc.value) == pytest.approx((wanted["SC"]["value"], wanted["BC"]["value"]))
        assert tc.total == 243 and abs(tc.covered - wanted["TC"]["covered"]) <= 1
        ours = kmnc.value, nbc.value, nbc.sections[1] / 128, nc.sections[1] / 128
        assert ours == pytest.approx([wanted[name] for name in ("KMNC", "NBC", "SNAC", "NC")])


@pytest.mark.parametrize("rows", [1, 10, 30])
def test_rnntest(assets, reference, mnist, rows):
    wanted = reference("rnntest")["cumulative"][f"first_{rows}"]
    hidden, cell = jaxcov.measure(assets / TESTRNN, mnist[0][:rows], ["hidden_state", "cell_state"])
    assert hidden.total == cell.total / 5 == wanted["total"]
    assert abs(hidden.covered - wanted["hidden_covered"]) <= 2
    np.testing.assert_allclose(cell.sections, wanted["cell_covered_per_section"], atol=2)


def bound(assets, x, text):
    inputs = load_inputs([assets / TESTRNN], x, None, {})
    (subject,) = on_device(inputs.subjects)
    return parse_criterion(text).bound(subject), subject(inputs.inferred.domain.view(x)), inputs


def test_testrnn_input_by_input(assets, reference, mnist):
    (old,), (new,) = (reference("testrnn")[f"metrics_{year}"] for year in (2019, 2020))
    criterion, trace, _ = bound(assets, mnist[0][:2], "temporal_code:first=4,last=24")
    series = {"xi_plus": "positive", "xi_minus": "negative", "cell_change": "change"}
    series |= {"xi_all_steps": "sum", "delta_all_steps": "sum_change"}
    ((ours, _),) = Series(criterion.layers, "h", tuple(series.values()))(trace)
    rows = [a | b for a, b in zip(old["per_input"], new["per_input"], strict=True)]
    np.testing.assert_allclose(ours.swapaxes(1, 2), [[row[key] for key in series] for row in rows], atol=1e-3)
    criterion = criterion.replace(**{key: np.full((1, 1), new["statistics"][key]) for key in ("mean", "std")})
    seen = criterion.observe({criterion.tap.name: criterion.tap(trace)})
    for row, word, paa, losses in zip(rows, seen.hits, seen.values, criterion.losses(seen), strict=True):
        assert word[0] == int(row["word"].translate(str.maketrans("abc", "012")), 3)
        np.testing.assert_allclose(
            [*paa[0], losses[0]], [*row["paa"], row["TC_fitness_for_aaaaa"]], atol=1e-3
        )


def test_testrnns_radius(assets, reference, mnist):
    case, x = reference("testrnn")["oracle_2020"], mnist[0][:8].reshape(8, -1) / 255
    domain = load_inputs([assets / TESTRNN], x.reshape(8, 28, 28), None, {}).inferred.domain
    ours = distance("code", domain, x[:4], np.clip(x[:4] + 0.25 * np.sign(x[4:] - 0.5), 0, 1))
    np.testing.assert_allclose(ours * case["changed_pixels"], case["spectral_norm"], atol=1e-3)
    assert (ours <= case["radius"]).tolist() == case["accepted"]


@pytest.mark.parametrize("guide", ["hidden_state", "cell_state"])
def test_rnntests_targets(assets, reference, mnist, guide):
    wanted, x = reference("rnntest")["targets_for_first_row"], mnist[0][:1]
    search = make_plan(
        "rnntest", [assets / TESTRNN], x, None, {"criterion": guide, "states": wanted["n"]}
    ).search
    criterion, trace, _ = bound(assets, x, guide)
    goal = search.objective.draw(np.zeros((1, 1)), [criterion.guidance(criterion.init())])
    aim = search.objective.pinned([trace], None, goal, search.domain.view(x))
    places = np.transpose(np.unravel_index(aim.targets[0], (2, 28, 128)))
    assert {
        way: sorted(places[aim.signs[0] == sign].tolist()) for way, sign in (("raise", 1), ("lower", -1))
    } == wanted[guide]
