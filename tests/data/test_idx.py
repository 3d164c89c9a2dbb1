import gzip
import struct

import numpy as np
import pytest

from jaxcov import InputError, load_data

X = np.random.default_rng(0).integers(0, 256, (5, 3, 4), np.uint8)
Y = np.uint8([7, 2, 1, 0, 4])


def write(path, x, magic=None):
    """MNIST's magic numbers are 2051 for images and 2049 for labels."""
    content = struct.pack(f">{1 + x.ndim}i", magic or {3: 2051, 1: 2049}[x.ndim], *x.shape) + x.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


@pytest.mark.parametrize("images", ["t10k-images-idx3-ubyte", "t10k-images.idx3-ubyte.gz"])
@pytest.mark.parametrize("labels", ["t10k-labels-idx1-ubyte.gz", "t10k-labels.idx1-ubyte"])
def test_labels_are_found_beside_the_images(tmp_path, images, labels):
    assert load_data(write(tmp_path / images, X)).y is None
    write(tmp_path / labels, Y)
    data = load_data(tmp_path / images)
    assert (data.x.dtype, data.x.tolist(), data.y.tolist()) == (np.uint8, X.tolist(), Y.tolist())
    assert isinstance(data.x, np.memmap) != images.endswith(".gz")
    assert load_data(tmp_path / images, resize=8).shape == (8, 8)


@pytest.mark.parametrize("place", [".", "MNIST/raw"])
def test_a_folder_has_splits(tmp_path, place):
    (folder := tmp_path / place).mkdir(parents=True, exist_ok=True)
    for name, rows in {"train": slice(3), "t10k": slice(3, 5)}.items():
        write(folder / f"{name}-images-idx3-ubyte", X[rows])
        write(folder / f"{name}-images-idx3-ubyte.gz", X[rows])
        write(folder / f"{name}-labels-idx1-ubyte.gz", Y[rows])
    test = load_data(tmp_path)
    assert (test.y.tolist(), test.options.split) == ([0, 4], "test")
    assert load_data(tmp_path, split="test").x.tolist() == X[3:].tolist()
    assert load_data(tmp_path, training=True).y.tolist() == [7, 2, 1]
    with pytest.raises(InputError, match="no split 'val'"):
        load_data(tmp_path, split="val")


def test_wider_types_are_big_endian(tmp_path):
    x = load_data(write(tmp_path / "a.idx", (X / 4).astype(">f4"), 0x0D03)).x
    assert (x.dtype, x.tolist()) == (np.float32, (X / 4).tolist())


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("keep", [0, 3, 10, -5])
def test_truncated_files(tmp_path, suffix, keep):
    path = write(tmp_path / f"a-images-idx3-ubyte{suffix}", X)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"a-images.*cut short"):
        load_data(path)


def test_files_that_do_not_fit(tmp_path):
    images, labels = write(tmp_path / "images-idx3-ubyte", X), write(tmp_path / "labels-idx1-ubyte", Y[:4])
    with pytest.raises(InputError, match=r"5 images, but .* 4 labels"):
        load_data(images)
    with pytest.raises(InputError, match="holds labels; give the file of images"):
        load_data(labels)
    with pytest.raises(InputError, match="does not begin as an IDX file"):
        load_data(write(images, X, 0x1F8B0803))
    (tmp_path / "huge.idx.gz").write_bytes(gzip.compress(struct.pack(">4i", 2051, 2**30, 28, 28)))
    with pytest.raises(InputError, match="more than 16 GiB"):
        load_data(tmp_path / "huge.idx.gz")
