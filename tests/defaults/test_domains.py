"""Findings are inputs that could exist, within bounds that suit each column or channel."""

import numpy as np
import pandas as pd
import pytest
from torch import nn

import jaxcov
from jaxcov.data.domains import robust
from jaxcov.data.domains.inference import DomainOptions, infer_domain
from jaxcov.data.domains.onehot import one_hot_groups
from tests.defaults.nets import fitted, mlp, outputs, search
from tests.tiers import in_tiers
from tests.toys import dense_model, threshold_model

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.3])


def inferred(x, shape=None, **options):
    data = jaxcov.load_data(x)
    return infer_domain(data, shape or data.shape, DomainOptions(**options))


def random_classifier(x, rng):
    """Linear, with its boundary through the middle of the data."""
    flat = x.reshape(len(x), -1).astype(float)
    weights = rng.normal(size=flat.shape[1]) / np.where(flat.std(axis=0) > 0, flat.std(axis=0), 1)
    shape = x.shape[1:] if x.ndim > 2 else None
    return threshold_model(weights, np.median(flat @ weights), shape).with_preprocessing(divide=1)


@pytest.mark.parametrize("share", [0.005, 0.2, 0.7])
def test_a_code_for_missing_values_leaves_the_deviation_as_it_is(rng, share):
    x = np.c_[rng.normal(50, 2, 2000), rng.integers(0, 2, 2000), rng.poisson(0.3, 2000)]
    spoilt = np.where(rng.random(x.shape) < share, -9999, x)
    np.testing.assert_allclose(robust.moments(spoilt)[1], x.std(axis=0), rtol=0.1)


@pytest.mark.integration
def test_one_outlier_does_not_widen_the_bound(cancer):
    x, y = cancer
    net, dirty = fitted(mlp(30, 2), x[:400], y[:400]), x[400:].copy()
    dirty[0, 21] = -9999
    clean, spoilt = (search(net, a, y[400:]).summary["failing_seeds"] for a in (x[400:], dirty))
    assert abs(spoilt - clean) <= 3


@pytest.mark.parametrize(
    ("method", "deviations"), in_tiers([("auto", 0.1), ("bim", 0.05), ("dlfuzz", 0.125)])
)
def test_each_column_has_its_own_default_bound_and_the_flags_repeat_it(
    rng, cli, tmp_path, method, deviations
):
    x = rng.normal(size=(300, 3)) * [1e-3, 1, 1e4]
    run = jaxcov.generate(method, random_classifier(x, rng), x, out=tmp_path / "run")
    moved = np.abs(run.findings["x"] - x[run.findings["seed_row"]]).max(axis=0) / x.std(axis=0)
    assert (moved <= deviations * 1.001).all() and (moved > deviations / 4).all()
    assert cli("generate", f"--flagfile={tmp_path}/run/flags.txt", f"--out={tmp_path}/again")[0] == 0
    np.testing.assert_array_equal(jaxcov.load_run(tmp_path / "again").findings["x"], run.findings["x"])


def test_a_std_of_1_on_some_columns_leaves_the_others_their_bound(rng):
    x = np.c_[rng.normal(5e4, 1e4, 300), rng.integers(0, 2, (300, 4))]
    model = threshold_model([1, 0, 0, 0, 0], 0).with_preprocessing(
        mean=[5e4, 0, 0, 0, 0], std=[1e4, 1, 1, 1, 1]
    )
    reachable = np.abs(x[:, 0] - 5e4) < 0.1 * x[:, 0].std()
    assert set(search(model, x).findings["seed_row"]) == set(np.flatnonzero(reachable))


@pytest.mark.integration
def test_the_pdf_features_move_by_a_tenth_of_their_deviation_at_most(assets):
    model, file = f"pdf1@{assets}/models/deepxplore/pdf/Model1.h5", assets / "data/pdf.npz"
    found, x = search(model, file, rows="0:1000").findings, np.load(file)["x_test"]
    assert len(found["x"]) and np.abs(found["x"] - x[found["seed_row"]]).max() < 0.5  # x is standardised


@pytest.mark.integration
@pytest.mark.parametrize("channels_first", [False, True])
def test_each_channel_of_a_series_has_its_own_bound(rng, channels_first):
    x = np.stack(
        [rng.normal(0.5, 0.05, (200, 24)), rng.normal(1000, 10, (200, 24))], 1 if channels_first else 2
    )
    x[0, 0, 0] = -9999
    run = search(random_classifier(x[1:], rng), x, changes="gradient")
    moved = np.abs(run.findings["x"] - x[run.findings["seed_row"]]).max(axis=(0, 2 if channels_first else 1))
    np.testing.assert_allclose(moved, [0.005, 1], rtol=0.1)
    assert inferred(x).description.startswith("series of 24 steps with 2 channels")


def census(rng, rows=400):
    """Two numbers, a rating, a flag, a code, a full one-hot group and one without its first category."""
    numbers = np.c_[
        rng.normal(40, 12, rows), rng.random(rows), rng.integers(1, 6, rows), rng.integers(0, 2, rows)
    ]
    groups = np.eye(3)[rng.integers(0, 3, rows)], np.eye(4)[rng.integers(0, 4, rows), 1:]
    return np.c_[numbers, rng.choice([1, 2, 5, 9], rows), *groups]


def assert_could_exist(found):
    assert len(found)
    assert np.isin(found[:, 2], range(1, 6)).all() and np.isin(found[:, 4], (1, 2, 5, 9)).all()
    assert np.isin(found[:, [3, *range(5, 11)]], (0, 1)).all()
    assert (found[:, 5:8].sum(axis=1) == 1).all() and (found[:, 8:].sum(axis=1) <= 1).all()


@pytest.mark.parametrize("standardised", in_tiers([False, True]))
@pytest.mark.parametrize(
    ("method", "settings"),
    [("auto", {}), ("auto", {"linf": 3}), ("auto", {"changes": "discrete"}), ("deepxplore", {})],
)
def test_findings_are_rows_that_could_exist(rng, tmp_path, method, settings, standardised):
    raw = census(rng)
    mean, std = (raw.mean(axis=0), raw.std(axis=0)) if standardised else (0, 1)
    x = ((raw - mean) / std).astype("f4")
    models = [random_classifier(x, rng) for _ in range(1 + (method == "deepxplore"))]
    run = jaxcov.generate(method, models, x, out=tmp_path / "run", **settings)
    found = (run.findings["x"] * std + mean).round(4)
    assert_could_exist(found)
    assert standardised or 0 <= found[:, 1].min() <= found[:, 1].max() <= 1
    assert jaxcov.replay(run).ok
    if not settings and method == "auto":  # a default change keeps the right answer
        assert (found[:, 2:] == raw[run.findings["seed_row"], 2:]).all()


def test_discrete_changes_find_every_seed_that_one_of_them_flips(rng):
    x = census(rng, 200)
    model, flips = random_classifier(x, rng), np.zeros(200, bool)
    options = [
        (slice(3, 4), [0, 1]),
        (slice(4, 5), [1, 2, 5, 9]),
        (slice(5, 8), np.eye(3)),
        (slice(8, 11), np.eye(4)[:, 1:]),
    ]
    options += [(slice(2, 3), [(x[:, 2:3] + step).clip(1, 5) for step in (1, -1)])]
    for columns, values in options:
        for value in values:
            changed = x.copy()
            changed[:, columns] = value
            flips |= np.asarray(model(changed).argmax(axis=1) != model(x).argmax(axis=1))
    run = search(model, x, changes="discrete", steps=5)
    assert sorted(run.findings["seed_row"]) == np.flatnonzero(flips).tolist()
    assert run.summary["stopped"] == "finished"


@pytest.mark.integration
def test_a_table_without_small_changes_reports_changed_answers_and_no_faults(rng, tmp_path):
    colour, flag, rating = rng.integers(0, 3, 400), rng.integers(0, 2, 400), rng.integers(1, 6, 400)
    x, y = np.c_[np.eye(3)[colour], flag, rating].astype("f4"), ((colour == 2) | (rating > 3)).astype(int)
    run = jaxcov.audit(fitted(mlp(5, 2), x, y), x, y, evaluations=10_000, out=tmp_path / "run")
    found = run.findings["x"]
    assert len(found) and np.isin(found[:, :4], (0, 1)).all() and (found[:, :3].sum(1) == 1).all()
    assert np.isin(found[:, 4], range(1, 6)).all()
    assert "get another answer after a change that may deserve one" in (run.path / "report.html").read_text()


def test_one_hot_groups_are_found_in_any_order_and_not_by_chance(rng):
    on = np.c_[
        np.eye(3)[rng.integers(0, 3, 300)], np.eye(4)[rng.integers(0, 4, 300)], rng.random((300, 40)) < 0.03
    ]
    order = rng.permutation(on.shape[1])
    group = one_hot_groups(on[:, order] > 0, None)[np.argsort(order)]
    assert len({*group[:3]}) == len({*group[3:7]}) == 1 and -1 != group[0] != group[3] != -1
    assert (group[7:] == -1).all()


def test_names_show_a_group_in_few_rows():
    frame = pd.get_dummies(
        pd.DataFrame({"age": [1.5, 2, 3, 4], "hair_colour": list("abca"), "hair_cut": list("xyxx")})
    )
    assert inferred(frame).choices.group.tolist() == [-1, 1, 1, 1, 4, 4]


def test_rules_declare_what_the_data_leaves_in_doubt(rng, tmp_path):
    x = np.array([[0.5, 3, 1, 0, 7, 0], [1.5, 7, 0, 1, 2, 0], [2.5, 3, 0, 0, 4, 0]])
    rules = tmp_path / "rules.csv"
    rules.write_text(
        "feature,rule,type,values,group\nsize,free,,,\ncode,free,,3 7 11,\nred,free,,,Colour\n"
        "blue,free,,,colour\nweight,free,number,,\nmember,free,flag,,\n"
    )
    found = inferred(x, domain=rules)
    assert found.domain.can_grow.tolist() == [True, False, False, False, True, True]
    assert found.domain.integer[4:].tolist() == [False, True] and found.domain.high[5] == 1
    place, target, *_ = found.choices
    assert target[place == 1].tolist() == [3, 7, 11] and sorted(target[place == 2]) == [0, 1]
    for column, value, fault in [(1, 4, "list of values"), (3, 1, "several columns")]:
        wrong = x.copy()
        wrong[0, column] = value
        with pytest.raises(jaxcov.InputError, match=fault):
            inferred(wrong, domain=rules)


def test_a_uint8_table_or_series_is_not_divided(rng):
    x = rng.integers(0, 6, (400, 8))
    y = (x[:, 0] + x[:, 1] > 7).astype(int)
    net = nn.Sequential(nn.Flatten(), fitted(mlp(8, 2), x, y))
    for shape in [(400, 8), (400, 4, 2)]:
        accuracy = jaxcov.measure(net, x.astype("u1").reshape(shape), labels=y).accuracy
        assert accuracy == (outputs(net, x).argmax(axis=1) == y).mean()


@pytest.mark.parametrize("labelled", [False, True])
def test_pixels_mean_the_same_in_any_type(digit_models, digits, labelled):
    model, y = jaxcov.load_model(digit_models[1]).changed(span=None), digits.y if labelled else None
    covered = {
        jaxcov.measure(model, digits.x.astype(kind), "nc_raw:t=0.5", labels=y)[0].covered
        for kind in ("u1", "i2", "i8", "f4")
    }
    assert len(covered) == 1


@pytest.mark.integration
def test_a_model_trained_on_undivided_floats_still_gets_them(digits):
    x, y = digits.x.astype("f4"), digits.y.astype(int)
    net = fitted(nn.Sequential(nn.Flatten(), mlp(64, 10)), x, y)
    assert jaxcov.measure(net, x, labels=y).accuracy == (outputs(net, x).argmax(axis=1) == y).mean()


@pytest.mark.integration
def test_a_clearly_better_scaling_stops_the_job_and_its_advice_works(digits, cancer, cli, tmp_path):
    x, y = digits.x, digits.y.astype(int)
    jaxcov.save_model(
        jaxcov.load_model(fitted(nn.Sequential(nn.Flatten(), mlp(64, 10)), x / 127.5 - 1, y), x[:1] / 1),
        tmp_path / "net.safetensors",
    )
    command = "coverage", f"--model={tmp_path}/net.safetensors", "--data=digits"
    status, _, errors = cli(*command)
    assert status == 2 and "as it is fed, but" in errors
    advice = errors.partition(" with ")[2].partition(". ")[0].split()
    status, text, _ = cli(*command, *advice)
    assert status == 0 and float(text.partition("Accuracy: ")[2][:4]) > 95
    assert cli(*command, "--min_accuracy=0")[0] == 0

    x, y = cancer
    raw = x * np.arange(1, 31) + 3 * np.arange(30)
    with pytest.raises(jaxcov.InputError, match="standardising each column"):
        search(fitted(mlp(30, 2), x, y), raw, y)
    with pytest.raises(jaxcov.InputError, match="an RMSE of"):
        search(dense_model((np.ones((30, 1)), [0], "linear")), raw, x.sum(axis=1))


@pytest.mark.integration
def test_resnet_without_its_mean_is_refused(assets):
    with pytest.raises(jaxcov.InputError, match=r"mean=\(0\.4"):
        jaxcov.measure(assets / "models/deephunter/resnet.h5", assets / "data/cifar10.npz", rows="0:100")


STORED = {
    "unit range": (lambda v: v / 255, lambda x: x * 255),
    "centred": (lambda v: v / 127.5 - 1, lambda x: (x + 1) * 127.5),
    "by channel": (lambda v: (v / 255 - MEAN) / STD, lambda x: (x * STD + MEAN) * 255),
    "less a mean": (lambda v: v - 255 * MEAN, lambda x: x + 255 * MEAN),
}


@pytest.fixture(scope="module")
def photos():
    """Smooth colour images that use every level."""
    rng = np.random.default_rng(1)
    coarse = rng.normal(128, 90, (120, 3, 3, 3)).repeat(3, axis=1).repeat(3, axis=2)
    return (coarse + rng.normal(0, 8, coarse.shape)).round().clip(0, 255)


@pytest.mark.parametrize(
    ("form", "dtype", "flat", "method"),
    in_tiers(
        [
            ("unit range", "f4", True, "auto"),
            ("unit range", "f2", False, "auto"),
            ("centred", "f8", False, "bim"),
            ("by channel", "f4", False, "auto"),
            ("by channel", "f4", True, "auto"),
            ("by channel", "f2", False, "dlfuzz"),
            ("by channel", "f4", False, "deephunter"),
            ("less a mean", "f4", False, "auto"),
        ]
    ),
)
def test_float_images_stay_on_their_grid_and_in_their_range(photos, rng, tmp_path, form, dtype, flat, method):
    stored, levels = STORED[form]
    x = stored(photos).astype(dtype).reshape((120, -1) if flat else photos.shape)
    run = jaxcov.generate(method, random_classifier(x, rng), x, evaluations=3000, out=tmp_path / "run")
    found = levels(run.findings["x"].reshape(-1, 9, 9, 3).astype(float))
    slack = 0.15 if dtype == "f2" else 1e-3
    assert len(found) and found.min() >= -slack and found.max() <= 255 + slack
    np.testing.assert_allclose(found, found.round(), atol=slack, rtol=0)
    assert jaxcov.replay(run).ok
    if method == "auto":
        moved = np.abs(found - photos[run.findings["seed_row"]])[run.findings["family"] == "pixel"]
        assert moved.max(axis=(0, 1, 2)).round().tolist() == [8, 8, 8]


@pytest.mark.parametrize("dtype", in_tiers(["f2", "f4", "f8"]))
@pytest.mark.parametrize("method", ["auto", "fgsm"])
def test_no_finding_exceeds_linf(photos, rng, dtype, method):
    for x, linf in [(photos / 255, 8 / 255), (rng.normal(3, 1, (200, 20)), 0.07)]:
        x = x.astype(dtype)
        settings = {"shrink": False, "changes": "gradient"} if method == "auto" else {}
        found = jaxcov.generate(
            method, random_classifier(x, rng), x, linf=linf, evaluations=2000, **settings
        ).findings
        assert 0.85 * linf < np.abs(found["x"].astype(float) - x[found["seed_row"]]).max() <= linf


@pytest.mark.integration
def test_a_spectrogram_is_not_turned(rng):
    x = rng.normal(-40, 10, (30, 16, 24, 1)).astype("f4")
    assert list(search(random_classifier(x, rng), x, evaluations=200).summary["families"]) == ["pixel"]


@pytest.mark.integration
def test_a_run_on_some_rows_of_an_array_keeps_the_bounds_of_all(rng, cli, tmp_path):
    x = census(rng)
    run = search(random_classifier(x, rng), x, rows="100:110", gradient_linf=3, out=tmp_path / "run")
    assert_could_exist(run.findings["x"])
    assert jaxcov.replay(run).ok
    assert cli("generate", f"--flagfile={tmp_path}/run/flags.txt", f"--out={tmp_path}/again")[0] == 0
    np.testing.assert_array_equal(jaxcov.load_run(tmp_path / "again").findings["x"], run.findings["x"])


def test_a_few_dirty_rows_leave_the_structure_of_a_table(rng):
    x = census(rng)
    clean = inferred(x)
    x[0], x[1, 4:8], x[2:4, 4] = x.mean(axis=0), -9999, 7
    dirty = inferred(x)
    assert dirty.description == clean.description
    for ours, theirs in zip(dirty.choices, clean.choices, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.integration
@pytest.mark.parametrize("code", [-1, -99, 999])
def test_a_code_among_ages_widens_no_bound_and_stays(rng, code):
    x = np.c_[rng.uniform(18, 90, 400), rng.normal(size=400)]
    deviation, x[:60, 0] = x[60:, 0].std(), code
    found = search(threshold_model([1e-3, 1], 0), x, shrink=False).findings
    moved, coded = np.abs(found["x"] - x[found["seed_row"]])[:, 0], found["seed_row"] < 60
    assert coded.any() and not moved[coded].any()
    assert moved.max() == pytest.approx(0.1 * deviation, rel=1e-3)


def test_standardised_ages_stay_whole(rng):
    ages = rng.integers(18, 90, (400, 1))
    x = ((ages - ages.mean()) / ages.std()).astype("f4")
    found = search(threshold_model([1], 0), x).findings["x"] * ages.std() + ages.mean()
    assert len(found) and np.abs(found - found.round()).max() < 1e-3


def test_whole_numbers_are_pixels_only_if_they_form_a_picture(rng, digits):
    pulses = (rng.integers(60, 160, (300, 1)) + rng.integers(-3, 4, (300, 100)).cumsum(axis=1) // 2).clip(
        40, 200
    )
    assert inferred(pulses).domain.kind == "table" and inferred(pulses[..., None]).domain.kind == "series"
    assert inferred(digits.x.reshape(-1, 64).astype(int)).domain.shape == (8, 8, 1)
    assert inferred(digits.x.reshape(-1, 8, 8) // 16 * 1.0).domain.kind == "image"


def test_a_series_keeps_its_one_hot_channels_beside_large_ones(rng):
    x = np.concatenate(
        [rng.normal([20, 1000], [2, 10], (200, 20, 2)), np.eye(3)[rng.integers(0, 3, (200, 20))]], 2
    )
    assert inferred(x).description == "series of 20 steps with 5 channels (2 free, 3 one-hot)"


def test_nothing_is_inferred_for_features_whose_type_the_rules_name(assets):
    domain = inferred(assets / "data/pdf.npz").domain
    with np.load(assets / "data/pdf.npz") as file:
        np.testing.assert_array_equal(domain.can_grow, file["increase_only"] | file["increase_or_decrease"])
        assert np.isinf(domain.high[file["feature_types"] != "bool"]).all() and domain.missing is None
