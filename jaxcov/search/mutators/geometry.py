"""Affine transformations of an 8-bit image, as OpenCV computes them. Areas left empty are 0."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real, UInt8

from jaxcov.core.motion import Motion
from jaxcov.graph.layout import stored
from jaxcov.graph.ops import PRECISION

Image = UInt8[Array, "channels height width"]
Images = Float[Array, "n channels pixels"]  # not yet rounded
Maps = Real[np.ndarray, "n 2 3"]  # from an output pixel's (x, y, 1) to the place that it reads


def translations(offsets: list[tuple[int, int]]) -> Maps:
    return np.array([[[1, 0, -right], [0, 1, -down]] for right, down in offsets])


def shears(factors: list[float]) -> Maps:
    """Returns the maps that move (x, y) to (x − f·y, y), one for each factor f."""
    return np.array([[[1, factor, 0], [0, 1, 0]] for factor in factors])


def rotations(degrees: list[int], height: int, width: int) -> Maps:
    """Returns the maps that turn an image anticlockwise about (width/2, height/2)."""
    cos, sin, centre = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.array([width, height]) / 2
    turns = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    return np.concatenate([turns, (centre - turns @ centre)[..., None]], axis=2)


def scalings(factors: list[float], height: int, width: int) -> Maps:
    """Returns the maps by which `rescale` reads an image."""
    size = np.array([width, height])
    length = np.maximum(np.round(np.outer(factors, size)), 1)
    start = np.where(length >= size, length // 2 - size // 2, -((size - length) // 2))
    offsets = (start + 0.5) * size / length - 0.5
    return np.concatenate([np.eye(2)[None] * (size / length)[..., None], offsets[..., None]], axis=2)


def to_motion(maps: Maps, height: int, width: int) -> Motion:
    """Returns maps between pixels as motions, which count in shares of the image."""
    to_pixels = np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]])
    return ((maps - np.eye(2, 3)) @ to_pixels / np.array([[width], [height]])).astype(np.float32)


def warp(image: Image, maps: Float[Array, "n 2 3"]) -> Images:
    """Warps bilinearly. Four neighbouring pixels are packed into a word, so that one gather reads them."""
    (channels, height, width), maps = image.shape, stored(maps)
    framed = jnp.pad(image, ((0, 0), (2, 2), (2, 2))).astype(np.uint32)
    pairs = framed[:, :, :-1] | framed[:, :, 1:] << 8
    words = stored((pairs[:, :-1] | pairs[:, 1:] << 16).reshape(channels, -1))
    rows, columns = np.indices((height, width), np.float32).reshape(2, 1, -1)
    x, y = (
        jnp.clip(maps[:, axis, :1] * columns + maps[:, axis, 1:2] * rows + maps[:, axis, 2:] + 2, 0, size + 2)
        for axis, size in enumerate((width, height))
    )
    # Or XLA computes them twice and may round them differently, so that a weight falls on the wrong pixel.
    x, y = stored((x, y))
    places = stored((jnp.floor(y) * (width + 3) + jnp.floor(x)).astype(jnp.int32))
    read = jnp.stack(
        [plane.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False) for plane in words], 1
    )
    a, b, c, d = (
        (stored(read) >> shift & 255).astype(jnp.int32).astype(jnp.float32) for shift in (0, 8, 16, 24)
    )
    right, down = ((part - jnp.floor(part))[:, None] for part in (x, y))
    return (1 - down) * (a + right * (b - a)) + down * (c + right * (d - c))


def _scaling(size: int, factor: float) -> Float[np.ndarray, "size size"]:
    """Returns the bicubic resize of one axis, padded or cropped about its centre to its former size."""
    length = max(round(factor * size), 1)
    places = (np.arange(length) + 0.5) * size / length - 0.5
    taps = np.floor(places).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - places[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((length, size), np.float32)
    np.add.at(matrix, (np.arange(length)[:, None], taps.clip(0, size - 1)), weights)
    if length >= size:
        return matrix[length // 2 - size // 2 :][:size]
    return np.pad(matrix, (((size - length) // 2, (size - length + 1) // 2), (0, 0)))


def rescale(image: Image, factors: list[float]) -> Images:
    down, across = (np.stack([_scaling(size, factor) for factor in factors]) for size in image.shape[1:])
    y = jnp.einsum("nih,chw,njw->ncij", down, image.astype(jnp.float32), across, precision=PRECISION)
    return y.reshape(len(factors), len(image), -1)
