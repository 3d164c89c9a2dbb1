import pytest

import jaxcov
from jaxcov import InputError


@pytest.fixture
def apps(tmp_path):
    folder = tmp_path / "feature_vectors"
    folder.mkdir()
    (folder / "aa").write_text("url::http://a::b\npermission::SMS\npermission::SMS\n")
    (folder / "bb").write_bytes(b"\xef\xbb\xbf Permission::SMS \r\n\r\nactivity::.Main\r\n")
    (folder / "cc").write_text("")
    (folder / ".DS_Store").write_bytes(b"\xff\x00")
    (tmp_path / "sha256_family.csv").write_text("Malware\nSHA256;family\nBB;Opfake\n")
    return folder


def test_features_and_labels(apps):
    for path in (apps, apps.parent):
        data = jaxcov.load_data(path)
        assert data.features == ("activity::.Main", "permission::SMS", "url::http://a::b")
        assert data.take(slice(None)).tolist() == [[0, 1, 1], [1, 1, 0], [0, 0, 0]]
        assert data.y.tolist() == [1, 0, 1]


def test_a_vocabulary_sets_the_columns(apps):
    data = jaxcov.load_data(apps).with_features(["permission::SMS", "intent::BOOT", "activity::.Main"])
    assert data.take(slice(None)).tolist() == [[1, 0, 0], [1, 0, 1], [0, 0, 0]]
    with pytest.raises(InputError, match="none of the data's features"):
        data.with_features(["other"])


def test_a_trained_model_reads_other_apps_in_its_own_columns(apps, tmp_path):
    jaxcov.train("drebin2", apps, epochs=1, out=tmp_path / "model.safetensors")
    expected = jaxcov.measure(tmp_path / "model.safetensors", apps, "nc:t=0.5", rows="0:1")
    (apps / "bb").unlink()
    (apps / "cc").unlink()
    (apps / "aa").write_text("api_call::new\nurl::http://a::b\npermission::SMS\n")
    assert jaxcov.measure(tmp_path / "model.safetensors", apps, "nc:t=0.5") == expected


def test_a_file_of_something_else_is_named(apps):
    (apps / "notes.txt").write_text("\ncollected in May\n")
    with pytest.raises(InputError, match=r"notes\.txt: line 2 is not of the form family::item"):
        jaxcov.load_data(apps)


def test_the_public_sample(assets):
    data = jaxcov.load_data(assets / "data/drebin")
    files = sorted((assets / "data/drebin/feature_vectors").iterdir())
    for path, row in zip(files, data.take(slice(None)), strict=True):
        assert {name for name, on in zip(data.features, row, strict=True) if on} == set(
            path.read_text().strip().split("\n")
        )
    assert data.y.tolist() == [0] * 10
