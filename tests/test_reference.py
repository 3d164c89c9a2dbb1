"""Against values computed with the original programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcov
from experiments.assets import LENETS, PDF, PDF_MODELS
from jaxcov.backends.compiling import kernel, on_device
from jaxcov.core.buffers import join_rows
from jaxcov.jobs.coverage_job import CoverageJob
from jaxcov.planning.plan import make_plan
from jaxcov.search.gradient.constraints import Light, normalise
from jaxcov.search.gradient.objectives import JointGoal

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("optimised")]


@pytest.mark.parametrize("index", range(7))
def test_logits_and_accuracy(index, assets, reference):
    case = reference("logits")["models"][index]
    model = jaxcov.load_model(LENETS[index] if index < 3 else assets / case["model_file"])
    with np.load(assets / case["data_file"]) as file:
        x, y = np.float32(file["x_test"]), file["y_test"]
    x = (x - [125.307, 122.95, 113.865]) / [62.9932, 62.0887, 66.7048] if x.ndim == 4 else x / 255
    assert model.source.sha256 == case["model_sha256"]
    np.testing.assert_allclose(model.logits(x[:5]), case["logits"], atol=1e-4, rtol=0)
    if "probabilities" in case:
        np.testing.assert_allclose(model(x[:5]), case["probabilities"], atol=1e-5)
    correct = sum(
        (model(a).argmax(axis=1) == b).sum() for a, b in zip(np.split(x, 10), np.split(y, 10), strict=True)
    )
    assert correct == case.get("correct_of_10000", 915)


@pytest.mark.parametrize(("index", "correct", "neurons"), [(0, 1891, 404), (1, 1899, 604), (2, 1879, 804)])
def test_pdf_models(index, correct, neurons, assets):
    model, data = jaxcov.load_model(PDF_MODELS[index]), jaxcov.load_data(PDF)
    assert (model(data.x).argmax(axis=1) == data.y).sum() == correct
    assert sum(model.graph.neurons().values()) == neurons


@pytest.mark.parametrize(
    ("name", "neurons"), [("lenet1", 42), ("lenet4", 138), ("lenet5", 258), ("resnet", 1194)]
)
def test_deephunter_neuron_counts(name, neurons, assets):
    graph = jaxcov.load_model(assets / f"models/deephunter/{name}.h5").graph
    assert sum(graph.neurons(exclude_layers="batch|activation").values()) == neurons


@pytest.mark.parametrize("index", range(3))
def test_scaled_neuron_coverage(index, reference, mnist):
    case, model = reference("deepxplore_coverage")["models"][index], jaxcov.load_model(LENETS[index])
    assert list(map(list, model.graph.neurons().items())) == case["layers_counted"]
    for expected in case["results"]:
        (got,) = jaxcov.measure(model, mnist[0], f"nc:t={expected['threshold']}", rows=expected["rows"])
        assert (got.covered, got.total) == (expected["covered"], expected["total"])
        assert [covered for covered, _ in got.layers.values()] == expected["covered_per_layer"]


def _objective_and_gradient(search, x, label, goal, before):
    """With `before`, through the memo of a pass over that input."""
    memos = [None if before is None else subject(before).memo for subject in search.subjects]

    def objective(x):
        values = search.objective(
            [s(x, memo) for s, memo in zip(search.subjects, memos, strict=True)], label, goal
        )
        return values.sum(), values

    gradient, values = jax.grad(objective, has_aux=True)(x)
    return values, gradient * search.domain.span


@pytest.mark.parametrize("path", ["plain", "lowered", "patched"])
def test_joint_objective_and_its_gradient(path, reference, mnist):
    search = make_plan("deepxplore", LENETS, mnist[0][:1], None, {"constraint": "occl"}).search
    subjects, domain, lanes = search.subjects, search.domain, 96
    if path != "plain":
        subjects = [s.lowered(lanes).restricted(search.constraint.patch, domain) for s in subjects]
    for case in reference("deepxplore_gradient")["cases"]:
        x = domain.view(mnist[0][case["row"]][None])
        if case["input"] == "dithered":
            x = np.float32(x + 255 * 0.05 * (7919 * np.arange(784) % 1009) / 1009)
        neurons = []
        for spec, (_, layer, channel) in zip(LENETS, case["neurons"], strict=True):
            widths = jaxcov.load_model(spec).graph.neurons()
            neurons.append(sum(list(widths.values())[: list(widths).index(layer)]) + channel)
        x, goal = x.repeat(lanes, axis=0), JointGoal(np.zeros(lanes, np.int32), np.int32([neurons] * lanes))
        before = x.reshape(-1, 28, 28).copy()
        before[:, :10, :10] = 200
        values, gradient = kernel(_objective_and_gradient)(
            on_device(search.replace(subjects=subjects)),
            x,
            np.full(lanes, case["label"], np.int32),
            goal,
            before.reshape(x.shape) if path == "patched" else None,
        )
        unit, bits = normalise(gradient), np.zeros((lanes, 2), np.uint32)
        np.testing.assert_allclose(values, case["objective"], atol=1e-4)
        np.testing.assert_allclose(
            jnp.sqrt(jnp.square(gradient).mean(1)), case["raw_gradient_rms"], atol=1e-4
        )
        np.testing.assert_allclose(unit, [case["normalised_gradient"]] * lanes, atol=1e-4, rtol=0)
        np.testing.assert_allclose(
            Light(1, 1).direction(domain, unit, bits), case["light_direction"], atol=1e-4
        )
        occl = search.constraint.direction(domain, unit, bits).sum(axis=1)
        np.testing.assert_allclose(occl, case["occl"]["sum"], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("rows", [100, 1000])
def test_deephunter_coverage(assets, reference, mnist, rows):
    values, model = reference("deephunter_coverage"), assets / "models/deephunter/lenet5.h5"
    profile = jaxcov.profile(model, assets / "data/mnist.npz", rows="0:5000")
    for name, ours in profile.of(dict(values["layers_counted"]))._asdict().items():
        np.testing.assert_allclose(ours, values["profile"][name], atol=1e-4)
    forms = {"nc": "nc:t={parameter}", "kmnc": "kmnc:k={parameter}"}
    cases = {
        forms.get(case["criterion"], "{criterion}_graded:k={parameter}").format(**case): case
        for case in values["results"]
        if case["rows"] == [0, rows]
    }
    (plain,) = (case for case in values["plain_counts"] if case["rows"] == [0, rows])
    others = {"snac": plain["upper_corners"], "nbc": plain["upper_corners"] + plain["lower_corners"]}
    others |= {f"tknp:k={k}": count for k, count in plain["tknp"].items()}
    others |= {n.replace("_graded", ""): case["neurons_touched"] for n, case in cases.items() if "knc_" in n}
    job = CoverageJob(model, mnist[0][:rows], None, [*cases, *others], {"profile": profile})
    job.start(detailed=True)
    seen = join_rows(results.seen for _, results in job.rows)

    def close(count):
        return pytest.approx(count, rel=0.001, abs=2)

    for criterion, own, result in zip(job.tracker.criteria, seen, job.conclude(), strict=True):
        case = cases.get(result.criterion)
        assert result.covered == close(case["covered"] if case else others[result.criterion]), (
            result.criterion
        )
        if case:
            assert result.total == case["total"]
            assert [covered for covered, _ in result.layers.values()] == close(case["covered_per_layer"])
            new = criterion.update(jnp.asarray(criterion.init()), own, np.ones(rows, bool))[1]
            assert int(new.sum()) == close(case["inputs_adding_coverage"]), result.criterion
