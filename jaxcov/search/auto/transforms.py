"""Natural changes of an image or a sound, each set by one number from −1 to 1."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from jaxcov.core.domain import Batch, Domain
from jaxcov.core.motion import Motion, make_still
from jaxcov.core.pytree import PyTreeNode
from jaxcov.graph.layout import stored
from jaxcov.search.mutators import audio

Amounts = Float[Any, "b kinds"]

# The most of each, and its unit. Shifts are shares of the side, and brightness is one of the range.
IMAGE_LIMITS = {
    "rotation": (15, "°"),
    "shift_right": (10, "%"),
    "shift_down": (10, "%"),
    "scale": (10, "%"),
    "shear": (15, "%"),
    "brightness": (10, "%"),
    "contrast": (25, "%"),
    "blur": (1, " px"),  # a Gaussian's deviation
}
GEOMETRIC = ("rotation", "shift_right", "shift_down", "scale", "shear")

_SMALL_SIDE = 28  # below it the blur shrinks with the image
_TAPS = np.arange(-2, 3)


class Transforms(PyTreeNode, metaclass=abc.ABCMeta):
    kinds: tuple[str, ...] = struct.field(pytree_node=False)

    @abc.abstractmethod
    def __call__(self, domain: Domain, seeds: Batch, amounts: Amounts) -> Batch: ...

    @abc.abstractmethod
    def describe_amount(self, domain: Domain, kind: str, amount: float) -> str:
        """Returns an amount of one kind of transform as text, with its unit."""

    def find_motion(self, domain: Domain, amounts: Amounts) -> Motion:
        """Returns how these amounts move an image."""
        return make_still(len(amounts))

    def bound(self, domain: Domain) -> str:
        return ", ".join(
            f"{kind} {self.describe_amount(domain, kind, 1).replace('+', '±')}" for kind in self.kinds
        )


def _blur(images: Float[Array, "b h w c"], deviation: Float[Array, " b"]) -> Float[Array, "b h w c"]:
    weights = jnp.exp(-0.5 * (_TAPS[:, None] / jnp.maximum(deviation, 1e-3)[None]).astype(jnp.float32) ** 2)
    weights = (weights / weights.sum(axis=0, keepdims=True))[..., None, None, None]
    for axis in (1, 2):
        size = images.shape[axis]
        framed = stored(jnp.take(images, np.arange(-2, size + 2).clip(0, size - 1), axis=axis))
        shifted = (jax.lax.slice_in_dim(framed, at, at + size, axis=axis) for at in range(len(_TAPS)))
        images = sum((weight * part for weight, part in zip(weights, shifted, strict=True)), 0 * images)
    return images


def _locate_in_seed(domain: Domain, own: dict[str, Array], y: Any, x: Any) -> tuple[Array, Array]:
    """Returns the row and the column of the seed that each pixel of the changed image shows."""
    height, width, _ = domain.shape
    y = (y - (height - 1) / 2 - own["shift_down"] * height / 100) / (1 + own["scale"] / 100)
    x = (x - (width - 1) / 2 - own["shift_right"] * width / 100) / (1 + own["scale"] / 100)
    cos, sin = stored((jnp.cos(jnp.radians(own["rotation"])), jnp.sin(jnp.radians(own["rotation"]))))
    x, y = cos * x - sin * y, sin * x + cos * y
    return y + (height - 1) / 2, x + own["shear"] / 100 * y + (width - 1) / 2


class ImageTransforms(Transforms):
    """Applies one affine map about the centre, repeating the edge, then blur, contrast and brightness."""

    strength: float

    def _limit(self, domain: Domain, kind: str) -> Any:
        small = min(min(domain.shape[:2]) / _SMALL_SIDE, 1) if kind == "blur" else 1
        return self.strength * IMAGE_LIMITS[kind][0] * small

    def describe_amount(self, domain: Domain, kind: str, amount: float) -> str:
        value = amount * self._limit(domain, kind)
        return (f"{abs(value):.2g}" if kind == "blur" else f"{value:+.3g}") + IMAGE_LIMITS[kind][1]

    def _in_units(self, domain: Domain, amounts: Amounts) -> dict[str, Float[Array, "b 1"]]:
        own = {kind: jnp.zeros((len(amounts), 1), jnp.float32) for kind in IMAGE_LIMITS}
        return own | {
            kind: amounts[:, i, None] * self._limit(domain, kind) for i, kind in enumerate(self.kinds)
        }

    def find_motion(self, domain: Domain, amounts: Amounts) -> Motion:
        height, width, _ = domain.shape
        # Three corners of the frame fix an affine map.
        y, x = np.array([[[0, height, 0]], [[width, 0, 0]]], np.float32) - 0.5
        seed_y, seed_x = _locate_in_seed(domain, self._in_units(domain, amounts), y, x)
        moved = jnp.stack([(seed_x - x) / width, (seed_y - y) / height], axis=1)
        return jnp.concatenate([moved[..., :2] - moved[..., 2:], moved[..., 2:]], axis=2)

    def __call__(self, domain: Domain, seeds: Batch, amounts: Amounts) -> Batch:
        own = self._in_units(domain, amounts)
        y, x = np.indices(domain.shape[:2], np.float32).reshape(2, 1, -1)
        places = stored(_locate_in_seed(domain, own, y, x))

        def warped(plane: Float[Array, "h w"], *at: Array) -> Float[Array, " pixels"]:
            return map_coordinates(plane, at, order=1, mode="nearest")

        images = jax.vmap(jax.vmap(warped, (2, None, None), 1))(seeds.reshape(-1, *domain.shape), *places)
        images = _blur(stored(images).reshape(-1, *domain.shape), jnp.abs(own["blur"][:, 0]))
        values, mean = images.reshape(seeds.shape), seeds.mean(axis=1, keepdims=True)
        return values + (values - mean) * own["contrast"] / 100 + own["brightness"] * domain.spread / 100


class SoundTransforms(Transforms):
    """Applies the fuzzers' gain, noise and speed, each at the level nearest to its amount."""

    mutator: audio.AudioMutator

    def _choice(self, kind: str, amount: Any) -> Any:
        levels = np.array(self.mutator.levels[audio.AUDIO_MUTATIONS.index(kind)])
        sizes = 10 ** (-levels / 20) if kind == "noise" else levels - levels[0]
        sizes = (sizes / (np.abs(sizes).max() or 1)).astype(np.float32)
        return abs((abs(amount) if kind == "noise" else amount)[:, None] - sizes[None]).argmin(axis=1)

    def describe_amount(self, domain: Domain, kind: str, amount: float) -> str:
        levels = self.mutator.levels[audio.AUDIO_MUTATIONS.index(kind)]
        level = levels[self._choice(kind, np.array([amount]))[0]]
        return {"gain": f"{level:+g} dB", "noise": f"{level:g} dB below the sound"}.get(
            kind, f"{level - 1:+.0%}"
        )

    def __call__(self, domain: Domain, seeds: Batch, amounts: Amounts) -> Batch:
        own = {kind: self._choice(kind, amounts[:, i]) for i, kind in enumerate(self.kinds)}
        zeros, length = jnp.zeros(len(seeds), jnp.int32), domain.real(seeds).sum(axis=1, dtype=jnp.int32)
        choices = jnp.stack([own.get(kind, zeros) for kind in audio.AUDIO_MUTATIONS], axis=1)
        loudness = jnp.sqrt(jnp.square(seeds).sum(axis=1) / jnp.maximum(length, 1))
        genomes = audio.AudioGenomes(seeds, seeds, length, loudness, choices, zeros.astype(np.uint32))
        sounds, fits = jax.lax.map(self.mutator.made, genomes)
        return jnp.where(fits[:, None], sounds, seeds).astype(jnp.float32)
