import dataclasses

import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.data import mapped
from jaxcov.data.domains.inference import DomainOptions, infer_domain
from jaxcov.data.labels import class_labels

X = np.arange(24, dtype=np.uint8).reshape(6, 2, 2)


def test_splits_and_rows(npz):
    path = npz(X_train=X[:4], Y_train=np.arange(4), X_test=X[4:])
    assert np.array_equal(jaxcov.load_data(path).x, X[4:])
    assert len(jaxcov.load_data(path, training=True)) == 4
    for rows in ("1:3", (1, 3), slice(1, 3), range(1, 3), " 1 : 3"):
        data = jaxcov.load_data(path, split="train", rows=rows)
        assert (data.first_row, data.y.tolist(), data.x.tolist()) == (1, [1, 2], X[1:3].tolist())
    assert jaxcov.load_data(data, rows="1:").options.rows == "2:3"


def test_training_finds_the_only_target(npz):
    path = npz(x=X, angle=np.linspace(0, 1, 6), frame=np.arange(6))
    assert jaxcov.load_data(path).y is None
    assert jaxcov.load_data(path, training=True).options.y_key == "angle"
    assert jaxcov.load_data(path, y_key="frame").y.tolist() == list(range(6))


def test_the_hash_is_of_the_values(npz, tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(X))
    hashes = [
        jaxcov.load_data(data).sha256()
        for data in (X, npz(x=X), tmp_path / "x.npy", X + 1, X.astype(np.int8))
    ]
    assert hashes[0] == hashes[1] == hashes[2]
    assert len(set(hashes)) == 3


@pytest.mark.parametrize(
    ("arrays", "settings", "message"),
    [
        ({"images": X}, {}, "no array x .* it holds images.*x_key="),
        ({"x_a": X, "x_b": X}, {}, "choose one with split="),
        ({"x": X}, {"split": "test"}, "no array x_test"),
        ({"x": X}, {"y_key": "labels"}, "no array labels"),
        ({"x": X}, {"rows": "2:9"}, "rows='2:9' .* within 0:6"),
        ({"x": X}, {"rows": "3:3"}, "at least one row"),
        ({"x": X}, {"rows": "5"}, "START:STOP"),
        ({"x": X}, {"row": "1:2"}, "did you mean 'rows'"),
        ({"x": X, "y": np.arange(5)}, {}, "6 inputs but labels of shape"),
        ({"x": X[:0]}, {}, "one or more rows"),
        ({"x": np.where(X == 17, np.nan, X)}, {"rows": "2:"}, "row 4 .* NaN"),
        ({"x": np.array([["a"]])}, {}, "must be numbers"),
        ({"x": np.array([[{}]])}, {}, "Object arrays cannot be loaded"),
    ],
)
def test_bad_archives(npz, arrays, settings, message):
    with pytest.raises(InputError, match=message):
        jaxcov.load_data(npz(**arrays), **settings)


@pytest.mark.parametrize("suffix", ["npz", "npy"])
@pytest.mark.parametrize("keep", [0, 3, 60, -5])
def test_truncated_files(tmp_path, suffix, keep):
    path = tmp_path / f"x.{suffix}"
    np.save(path, X) if suffix == "npy" else np.savez(path, x=X)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=f"x.{suffix} cannot be read"):
        jaxcov.load_data(path)


def test_labels():
    assert class_labels(jaxcov.load_data(X[:2], [[0, 1], [1, 0]])).tolist() == [1, 0]
    with pytest.raises(InputError, match=r"row 2, 7, is not one of the model's classes, 0 to 2"):
        class_labels(jaxcov.load_data(X[:3], [0, 1, 7], rows="1:"), 3)


@pytest.mark.parametrize(
    ("x", "bounds"),
    [
        (X, (0, 255)),
        (X / 30, (0, 1)),
        (X / 30 - 0.5, (-1, 1)),
        (X * 10.0, (0, 230 + 25)),
        (X - 3.0, (-3, 20)),
    ],
)
def test_the_range_of_images_is_inferred(x, bounds):
    domain = infer_domain(jaxcov.load_data(x), (2, 2, 1), DomainOptions()).domain
    assert (domain.low, domain.high, domain.shape) == (*bounds, (2, 2, 1))


def test_bounds_must_hold_the_data():
    with pytest.raises(InputError, match="runs from 0 to 23"):
        infer_domain(jaxcov.load_data(X), (2, 2, 1), DomainOptions(bounds="0,1"))


def test_layouts_give_the_same_coverage(digit_models, digits):
    x = digits.x[:5]
    forms = [x, x[..., None], x[:, None], x.reshape(5, 64), np.float32(x) / 255]
    results = [jaxcov.measure(digit_models[1], form, "nc:t=0.5") for form in forms]
    assert all(result == results[0] for result in results)


def test_rows_that_are_not_one_hot_are_no_classes():
    with pytest.raises(InputError, match="row 1 is neither a class number nor one-hot"):
        class_labels(jaxcov.load_data(X[:2], [[0, 1], [3, -2]]))
    with pytest.raises(InputError, match="3 classes, but each label holds 2"):
        class_labels(jaxcov.load_data(X[:2], [[0, 1], [1, 0]]), 3)


def test_a_few_seeds_do_not_narrow_the_domain():
    x = np.array([[1, 0], [-2.5, 7], [np.nan, 0]])
    domain = infer_domain(jaxcov.load_data(x, rows="0:1"), (2,), DomainOptions()).domain
    assert (domain.kind, domain.low.tolist(), domain.integer.tolist()) == (
        "table",
        [-np.inf, 0],
        [False, True],
    )


def test_a_set_with_other_inputs_is_not_its_file(npz):
    data = jaxcov.load_data(npz(x=X))
    cut = jaxcov.load_data(data, rows="1:4")
    assert (cut.source, dataclasses.replace(data, y=np.arange(6)).source) == (data.source, data.source)
    for rebuilt in (
        dataclasses.replace(data, x=data.x[5:]),
        dataclasses.replace(data, x=data.x[:, ::-1]),
        dataclasses.replace(cut, x=cut.x[:2]),
    ):
        assert (rebuilt.source, rebuilt.first_row, rebuilt.whole, rebuilt.options.given()) == (
            None,
            0,
            None,
            {},
        )


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_large_archives_are_mapped(tmp_path, monkeypatch, save, order):
    for module in ("readers.arrays", "mapped"):
        monkeypatch.setattr(f"jaxcov.data.{module}.SMALL_BYTES", 1000)
    x = np.asarray(np.random.default_rng(0).normal(size=(50, 7, 3)), order=order)
    save(tmp_path / "a.npz", y=np.arange(50), x=x)
    data = jaxcov.load_data(tmp_path / "a.npz", rows="10:")
    assert isinstance(data.x, np.memmap)
    assert np.array_equal(data.take(np.array([5, 0])), x[[15, 10]])
    assert data.sha256() == jaxcov.load_data(x[10:]).sha256()


def test_a_callers_changes_to_a_map_survive(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "SMALL_BYTES", 10)
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="c")
    x += 1
    assert np.array_equal(jaxcov.load_data(x).take(slice(None)), X + 1)


def test_labels_from_another_file(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", np.arange(6) % 2)
    (tmp_path / "y.txt").write_text("cat\ndog\n" * 3)
    for name in ("y.npy", "y.txt"):
        data = jaxcov.load_data(tmp_path / "x.npy", tmp_path / name, rows="1:4")
        assert (
            data.y.tolist() == jaxcov.load_data(data.source, **data.options.given()).y.tolist() == [1, 0, 1]
        )


def test_an_archive_may_name_its_classes(npz):
    path = npz(x=X[:2], y=np.array(["ant", "cat"]), class_names=np.array(["cat", "dog", "ant"]))
    assert class_labels(jaxcov.load_data(path), 3).tolist() == [2, 0]


def test_settings_meant_for_another_set_can_be_passed_over(npz):
    path, settings = npz(x=X), {"label_column": "kind", "label_file": "y.npy", "resize": 4}
    data = jaxcov.load_data(path, lenient=True, **settings)
    assert (data.options.given(), data.shape) == ({"resize": (4, 4)}, (4, 4))
    with pytest.raises(InputError, match="label_column=kind does not apply"):
        jaxcov.load_data(path, label_column="kind")
    assert jaxcov.load_data(X, lenient=True, split="train").options.split is None
