import functools
import hashlib
import http.server
import io
import tarfile
import threading

import numpy as np
import platformdirs
import pytest

from jaxcov import InputError, load_data
from jaxcov.data.readers import named

X = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
Y = np.arange(12) % 10


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Small stand-ins for the two downloads on a local server, and an empty cache."""
    (folder := tmp_path / "served").mkdir()
    np.savez(folder / "mnist.npz", x_train=X[:9, ..., 0], y_train=Y[:9], x_test=X[9:, ..., 0], y_test=Y[9:])
    with tarfile.open(folder / "cifar10.tar.gz", "w:gz") as archive:
        for batch in (3, 5, 0, 2, 1, 4):
            rows = (2 * batch, 2 * batch + 1)
            content = b"".join(
                bytes([Y[r], *X[r, ..., 0].flat, *X[r, ..., 1].flat, *X[r, ..., 2].flat]) for r in rows
            )
            name = "test_batch" if batch == 5 else f"data_batch_{batch + 1}"
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for path in folder.iterdir():
            url, digest = (
                f"http://127.0.0.1:{server.server_port}/{path.name}",
                hashlib.sha256(path.read_bytes()),
            )
            monkeypatch.setitem(
                named.DOWNLOADS, path.name.split(".")[0], named.Download(url, digest.hexdigest())
            )
        monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield folder
        server.shutdown()


def test_mnist_is_downloaded_once(served):
    data = load_data("MNIST")
    assert (data.source, data.x.tolist(), data.y.tolist()) == ("mnist", X[9:, ..., 0].tolist(), [9, 0, 1])
    (served / "mnist.npz").unlink()
    assert len(load_data("mnist", training=True)) == 9


def test_cifar10_is_in_order_with_channels_last(served):
    for split, rows in {"train": slice(10), "test": slice(10, 12)}.items():
        data = load_data("cifar10", split=split)
        assert np.array_equal(data.x, X[rows])
        assert (data.y.tolist(), data.classes[9]) == (Y[rows].tolist(), "truck")


def test_a_failed_download_is_one_error_and_leaves_nothing(served, tmp_path):
    (served / "mnist.npz").write_text("Please sign in")
    with pytest.raises(InputError, match=r"cannot download mnist .*SHA-256.*save it as .*mnist\.npz"):
        load_data("mnist")
    (served / "mnist.npz").unlink()
    with pytest.raises(InputError, match="HTTP status 404"):
        load_data("mnist")
    assert not list((tmp_path / "cache/data").iterdir())
    with pytest.raises(InputError, match="unknown split 'dev'"):
        load_data("mnist", split="dev")


def test_a_local_folder_goes_first(served, tmp_path):
    (tmp_path / "mnist").mkdir()
    (tmp_path / "mnist/app").write_text("permission::SMS\n")
    assert load_data("mnist").source == str(tmp_path / "mnist")
    assert load_data("named:mnist").shape == (32, 32)
