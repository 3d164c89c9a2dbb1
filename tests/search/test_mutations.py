"""Each mutation against OpenCV, or against its stated distribution."""

import cv2
import jax
import numpy as np
import pytest

from jaxcov.search import hashing
from jaxcov.search.mutators.mutations import CANDIDATES, MUTATIONS

RNG = np.random.default_rng(0)
IMAGES = [RNG.integers(256, size=shape, dtype=np.uint8) for shape in ((28, 28, 1), (13, 22, 3))]


def mutants(kind, image, choices, key=0):
    """As (cards, height, width, channels), not rounded."""
    choices = np.resize(np.int32(choices), CANDIDATES)
    made = jax.jit(MUTATIONS[kind].apply)(np.uint32(key), image.transpose(2, 0, 1), choices)
    return np.asarray(made).transpose(0, 2, 1).reshape(CANDIDATES, *image.shape)


def warp(image, matrix):
    return cv2.warpAffine(np.float32(image), np.float64(matrix), image.shape[1::-1])


def scale(image, factor):
    sizes = [round(factor * size) for size in image.shape[:2]]
    y = cv2.resize(np.float32(image), sizes[::-1], interpolation=cv2.INTER_CUBIC).reshape(*sizes, -1)
    for axis, (n, size) in enumerate(zip(sizes, image.shape, strict=False)):
        at = np.arange(size) + (n // 2 - size // 2 if n >= size else -((size - n) // 2))
        y = np.moveaxis(np.moveaxis(y, axis, -1)[..., at % n] * ((at >= 0) & (at < n)), -1, axis)
    return y


def blur(image, name):
    if name == "bilateral":
        return cv2.bilateralFilter(image, 6, 50, 50)
    kind, size = name[:-1], int(name[-1])
    if kind == "median":
        return cv2.medianBlur(image, size)
    return cv2.blur(image, (size, size)) if kind == "box" else cv2.GaussianBlur(image, (size, size), 0)


OPENCV = {
    "translation": lambda x, at: warp(x, np.c_[np.eye(2), list(map(int, at.split(",")))]),
    "scale": scale,
    "shear": lambda x, f: warp(x, [[1, -f, 0], [0, 1, 0]]),
    "rotation": lambda x, d: warp(x, cv2.getRotationMatrix2D((x.shape[1] / 2, x.shape[0] / 2), d, 1)),
    "contrast": lambda x, gain: cv2.convertScaleAbs(x, alpha=gain),
    "brightness": lambda x, bias: cv2.add(x, np.full(x.shape, bias, np.int16), dtype=cv2.CV_8U),
    "blur": blur,
}


@pytest.mark.parametrize("image", IMAGES, ids=["grey", "colour"])
@pytest.mark.parametrize("kind", OPENCV)
def test_against_opencv(kind, image):
    parameters = MUTATIONS[kind].parameters
    if kind in ("rotation", "shear"):
        # OpenCV 4 rounds positions to 1/32 of a pixel, which a smooth image with dark edges hides.
        image = np.uint8(cv2.GaussianBlur(image, (0, 0), 2).reshape(image.shape) / 5)
    for start in range(0, len(parameters), CANDIDATES):
        choices = range(start, min(start + CANDIDATES, len(parameters)))
        for choice, ours in zip(choices, mutants(kind, image, choices), strict=False):
            theirs = OPENCV[kind](image, parameters[choice]).reshape(image.shape)
            np.testing.assert_allclose(
                ours.clip(0, 255), theirs.clip(0, 255), atol=1, err_msg=str(parameters[choice])
            )


def test_pixel_changes_and_noise():
    grey = np.full((40, 50, 3), 100, np.uint8)
    changed = np.stack([mutants("pixels", grey, range(9), key) for key in range(60)])
    counts, values = (changed != 100).sum(axis=(2, 3, 4)), changed[changed != 100]
    assert counts.max(axis=0).tolist() == np.median(counts, axis=0).tolist() == list(range(1, 10))
    assert (values.min(), values.max(), values.mean()) == (0, 255, pytest.approx(127.5, abs=5))
    gaussian, grains, speckle = mutants("noise", grey, 0).reshape(3, 3, -1)
    assert (gaussian.mean(), gaussian.var()) == pytest.approx((100, 0.1), abs=0.01)
    assert (speckle.mean(), speckle.std()) == pytest.approx((100, 100), abs=2)
    assert [np.median((grains == value).sum(axis=1)) for value in (0, 100, 255)] == [12, 5976, 12]
    assert abs(np.corrcoef([*gaussian, *speckle]) - np.eye(6)).max() < 0.05
    assert mutants("white_noise", grey, 0).std() == pytest.approx(25.5, abs=0.3)


def test_fingerprints_tell_rows_apart():
    rows = np.concatenate([np.eye(785, dtype=np.uint8) * level for level in (1, 2, 128)])
    keys = np.asarray(hashing.fingerprints(np.concatenate([rows, rows[:5]])))
    assert len(np.unique(keys, axis=0)) == len(rows) and (keys[-5:] == keys[:5]).all()


def test_a_rotation_keeps_the_pixel_at_its_centre():
    image = RNG.integers(256, size=(6, 6, 1), dtype=np.uint8)
    for start in range(0, len(MUTATIONS["rotation"].parameters), CANDIDATES):
        turned = mutants("rotation", image, range(start, start + CANDIDATES))
        np.testing.assert_allclose(turned[:, 3, 3, 0], image[3, 3, 0], atol=0.01)
