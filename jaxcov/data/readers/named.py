"""Data sets that `--data` knows by name."""

import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from jaxcov.core.errors import InputError, choose
from jaxcov.core.files import reading
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.mapped import gather_bytes
from jaxcov.data.readers.arrays import read_npz
from jaxcov.data.settings import DataOptions
from jaxcov.data.tokens.corpus import Texts


class Download(NamedTuple):
    url: str
    sha256: str


DOWNLOADS = {
    "mnist": Download(  # the copy that Keras uses
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz",
        "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
    ),
    "cifar10": Download(  # the binary version, since the one for Python is a pickle
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
}

_CIFAR_BATCHES = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}
_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def _fetch(name: str) -> Path:
    import pooch  # slow to import

    url, sha256 = DOWNLOADS[name]
    path = platformdirs.user_cache_path("jaxcov") / "data" / url.rpartition("/")[2]
    try:
        downloader = pooch.HTTPDownloader(timeout=30)
        pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        cause = "its SHA-256 is not the expected one"
        if isinstance(error, OSError):  # as those of requests are, in whose text a cause is hard to find
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"HTTP status {status}" if status else error.strerror or type(error).__name__
        raise InputError(
            f"cannot download {name} from {url} ({cause}); fetch that file yourself and save it as {path}, "
            "or give --data a file of your own"
        ) from error
    return path


def digits(split: str) -> Dataset:
    """Loads scikit-learn's digits (E. Alpaydin and C. Kaynak) as 8×8 8-bit images.

    Every fourth is a test row.
    """
    from sklearn.datasets import load_digits  # slow to import

    source = load_digits()
    is_test = np.arange(len(source.target)) % 4 == 3
    rows = choose("split", split, {"train": ~is_test, "test": is_test})
    x = np.round(source.images[rows] * 255 / 16).astype(np.uint8)
    return Dataset(x, source.target[rows], options=DataOptions(split=split))


def mnist(split: str) -> Dataset | Texts:
    """Loads MNIST (Y. LeCun, C. Cortes and C. Burges)."""
    choose("split", split, dict.fromkeys(("train", "test")))  # before any download
    return read_npz(_fetch("mnist"), DataOptions(split=split), False, InputSpec())


def cifar10(split: str) -> Dataset:
    """Loads CIFAR-10 (A. Krizhevsky, V. Nair and G. Hinton).

    A record is a label, then a red, a green and a blue plane.
    """
    wanted, path = choose("split", split, _CIFAR_BATCHES), _fetch("cifar10")
    batches = {}
    with reading(path, "CIFAR-10's archive", tarfile.TarError), tarfile.open(path, "r:gz") as archive:
        for member in archive:  # in their own order, since going back means unpacking again
            if (name := member.name.rpartition("/")[2]) in wanted and (file := archive.extractfile(member)):
                batches[name] = np.frombuffer(file.read(), np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        y = np.concatenate([batches[name][:, 0] for name in wanted])
        planes = (batches.pop(name)[:, 1:].reshape(-1, 3, 32, 32) for name in wanted)
        x = gather_bytes((np.moveaxis(batch, 1, -1) for batch in planes), np.uint8).reshape(-1, 32, 32, 3)
    return Dataset(x, y, options=DataOptions(split=split), classes=_CIFAR_CLASSES)


NAMED: dict[str, Callable[[str], Dataset | Texts]] = {"digits": digits, "mnist": mnist, "cifar10": cifar10}
