"""The mutations of an image (Xie et al., "DeepHunter", ISSTA 2019). Each makes nine candidates at once."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcov.graph.layout import stored
from jaxcov.search import hashing
from jaxcov.search.hashing import Key
from jaxcov.search.mutators import blurs, geometry
from jaxcov.search.mutators.geometry import Image, Images

CANDIDATES = 9  # a multiple of the number of blurs, and of the kinds of noise

Choices = Int[Array, " candidates"]  # indices into a mutation's parameters


class ImageMutation(NamedTuple):
    parameters: Sequence[Any]
    apply: Callable[[Key, Image, Choices], Images]
    affine: Callable[[int, int], geometry.Maps] | None = None  # each parameter's map, by height and width
    in_turn: bool = False  # it takes its parameters in order, equally often, and ignores the choices
    clipped: bool = False  # it is cut back to the rule's L∞ bound


def _tenths(first: int, last: int) -> list[float]:
    return [n / 10 for n in range(first, last + 1)]


_OFFSETS = list(itertools.product(range(-3, 3), range(-3, 3)))
_BIASES = list(range(-20, 20))
_WHITE_NOISE = 25.5  # its deviation: TensorFuzz's 0.2 on a range of 2


def _pick_parameters(parameters: Any, choices: Choices) -> Float[Array, "candidates ..."]:
    return stored(jnp.asarray(parameters, jnp.float32)[choices])


def _values(image: Image) -> Float[Array, "1 channels pixels"]:
    return image.reshape(1, len(image), -1).astype(jnp.float32)


def _warp(parameters: Sequence[Any], maps: Callable[[int, int], geometry.Maps]) -> ImageMutation:
    def apply(key: Key, image: Image, choices: Choices) -> Images:
        return geometry.warp(image, _pick_parameters(maps(*image.shape[1:]), choices))

    return ImageMutation(parameters, apply, maps)


def _overwrite(key: Key, image: Image, values: Int[Array, "n changes"], used: Any = True) -> Images:
    """Returns `n` copies, in each of which random elements take a row of the values."""
    places = hashing.below(key, values.shape, image.size) + image.size * np.arange(len(values))[:, None]
    copies = jnp.tile(image.ravel(), len(values))
    changed = copies.at[jnp.where(used, places, copies.size)].set(values.astype(np.uint8), mode="drop")
    return changed.reshape(len(values), len(image), -1).astype(jnp.float32)


def _pixels(key: Key, image: Image, choices: Choices) -> Images:
    values = hashing.below(hashing.folded(key, 0), (CANDIDATES, 9), 256)
    return _overwrite(key, image, values, np.arange(9)[None] <= choices[:, None])


def _noise(key: Key, image: Image, choices: Choices) -> Images:
    v, each = _values(image), CANDIDATES // 3
    normal = stored(hashing.normal(hashing.folded(key, 0), (2, each, *v.shape[1:])))
    grains = jnp.asarray(np.tile(np.repeat([255, 0], math.ceil(0.002 * image.size)), (each, 1)))
    return jnp.concatenate(
        [v + math.sqrt(0.1) * normal[0], _overwrite(key, image, grains), v + v * normal[1]]
    )


def _white_noise(key: Key, image: Image, choices: Choices) -> Images:
    return _values(image) + _WHITE_NOISE * hashing.normal(key, (CANDIDATES, *_values(image).shape[1:]))


def _table(
    scales: list[float], shears: list[float], degrees: list[int], gains: list[float]
) -> dict[str, ImageMutation]:
    return {
        "translation": _warp(
            [f"{right},{down}" for right, down in _OFFSETS], lambda *_: geometry.translations(_OFFSETS)
        ),
        "scale": ImageMutation(
            scales,
            lambda key, image, choices: geometry.rescale(image, scales)[choices],
            lambda *size: geometry.scalings(scales, *size),
        ),
        "shear": _warp(shears, lambda *_: geometry.shears(shears)),
        "rotation": _warp(degrees, lambda *size: geometry.rotations(degrees, *size)),
        "contrast": ImageMutation(
            gains,
            lambda key, image, choices: _values(image) * _pick_parameters(gains, choices)[:, None, None],
        ),
        "brightness": ImageMutation(
            _BIASES,
            lambda key, image, choices: _values(image) + _pick_parameters(_BIASES, choices)[:, None, None],
        ),
        "blur": ImageMutation(
            blurs.NAMES, lambda key, image, choices: blurs.apply_blurs(image), in_turn=True
        ),
        "pixels": ImageMutation(range(1, 10), _pixels),
        "noise": ImageMutation(("gaussian", "salt_and_pepper", "speckle"), _noise, in_turn=True),
        "white_noise": ImageMutation([_WHITE_NOISE], _white_noise, clipped=True),
    }


RANGES = {
    "deephunter": _table(_tenths(7, 11), _tenths(-6, 5), list(range(-50, 50)), _tenths(5, 12)),
    "deepstellar": _table(_tenths(8, 10), _tenths(-5, 4), list(range(-30, 30)), _tenths(6, 11)),
}
MUTATIONS = RANGES["deephunter"]
