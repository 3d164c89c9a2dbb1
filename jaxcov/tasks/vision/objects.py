"""What a detector is held to on a changed image: the objects that its seed is known to show."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcov.core.motion import Motion, from_seed, to_seed
from jaxcov.tasks.vision.boxes import (
    NOTHING,
    ScoredBoxes,
    make_frame,
    measure_area,
    measure_iou,
    measure_shared,
    to_logit,
)

MATCH = 0.5  # the IoU at which two boxes show one object

_IOU_WEIGHT = 16.0  # logits for each unit of IoU
_FAR = 20.0  # the size of a margin that nothing bounds
_AT_EDGE = 0.02  # of the image's side
_LEAST_VISIBLE = 0.8  # of an object's box, for it to be required


class KnownObjects(NamedTuple):
    """The seed's labels and its own boxes, however unsure, with the motion that they have followed.

    A box does not tell the shape within it, so after a rotation or a shear each side is known only to lie
    between that of `outer` and that of `inner`.
    """

    outer: Float[Any, "b n 4"]
    inner: Float[Any, "b n 4"]
    label: Float[Any, "b n"]
    allowed: Float[Any, "b n"]  # the confidence that a box on it may have without being new
    held: Float[Any, "b n"]  # that with which the seed's answer found it, or 0 if it need not be found
    iou: Float[Any, "b n"]  # of that answer
    vague: Float[Any, "b n"]  # 1 for a crowd or a cut object, within which any box may lie
    motion: Motion

    def pack(self) -> Float[Array, "b _rows 13"]:
        """Returns one array, whose last row holds the motion."""
        table = jnp.concatenate([self.outer, self.inner, jnp.stack(self[2:7], axis=2)], axis=2)
        last = jnp.pad(self.motion.reshape(-1, 1, 6), ((0, 0), (0, 0), (0, 7)))
        return jnp.concatenate([table, last], axis=1).astype(jnp.float32)

    @classmethod
    def unpack(cls, packed: Float[Any, "b _rows 13"]) -> "KnownObjects":
        table, motion = packed[:, :-1], packed[:, -1, :6].reshape(-1, 2, 3)
        return cls._make((table[..., :4], table[..., 4:8], *table[..., 8:].transpose(2, 0, 1), motion))

    def move(self, motion: Motion, image: tuple[int, int]) -> "KnownObjects":
        """Returns objects that have not moved yet as the changed image shows them."""
        frame = make_frame(image)
        boxes = self.outer / frame
        # The image's edge is repeated, which draws out an object that touches it.
        is_open = jnp.concatenate([boxes[..., :2] < _AT_EDGE, boxes[..., 2:] > 1 - _AT_EDGE], axis=2)
        outer, inner = move_boxes(boxes, motion)
        middle = (outer + inner) / 2
        is_cut = measure_area(middle.clip(0, 1)) < _LEAST_VISIBLE * measure_area(middle)
        outer = move_boxes(boxes + is_open * np.array([[[-0.5, -0.5, 0.5, 0.5]]], np.float32), motion)[0]
        return self._replace(
            outer=outer.clip(0, 1) * frame,
            inner=inner.clip(0, 1) * frame,
            held=jnp.where(is_cut, 0, self.held),
            vague=jnp.where(is_cut, 1, self.vague),
            motion=motion,
        )

    def measure_fit(self, boxes: Float[Array, "b k 4"]) -> Float[Array, "b n k"]:
        """Returns each box's IoU with the nearest box that each object may have."""
        low, high = (bound(self.outer, self.inner)[:, :, None] for bound in (jnp.minimum, jnp.maximum))
        return measure_iou(boxes[:, None], jnp.clip(boxes[:, None], low, high))

    def measure_support(self, found: ScoredBoxes, least: float, gap: Any) -> Float[Array, "b n k"]:
        """Returns by how much each box still shows each object, in logits. At 0 or below it does not.

        Its confidence and its IoU may each fall to the usual threshold, or by `gap` if that is further.
        """
        sure = found.logit[:, None] - self.find_least_logit(least, gap)[..., None]
        fits = _IOU_WEIGHT * (self.measure_fit(found.boxes) - jnp.minimum(MATCH, self.iou - gap)[..., None])
        # Unlike the lesser of the two, this falls as either does.
        both = jnp.where((sure > 0) & (fits > 0), sure * fits / jnp.maximum(sure + fits, 1e-9), 0)
        support = both + jnp.minimum(jnp.minimum(sure, fits), 0)
        return jnp.where(found.label[:, None] == self.label[..., None], support, -_FAR).clip(-_FAR)

    def find_least_logit(self, least: float, gap: Any) -> Float[Array, "b n"]:
        return to_logit(jnp.minimum(least, self.held - gap))

    def measure_losses(self, support: Float[Array, "b n"], gap: Any) -> Float[Array, "b n"]:
        """Returns the margin by which each object is lost, given its best support."""
        return jnp.where(self.held > gap, -support, -_FAR)

    def measure_novelty(
        self, found: ScoredBoxes, least: float, gap: Any, image: tuple[int, int]
    ) -> Float[Array, "b k"]:
        """Returns by how much each box is new: reported, and over `gap` surer than any known there."""
        boxes = found.boxes
        is_same = (self.measure_fit(boxes) > MATCH / 2) & (found.label[:, None] == self.label[..., None])
        within = measure_shared(boxes[:, None], self.outer[:, :, None]) > MATCH * measure_area(boxes)[:, None]
        is_known = is_same | (within & (self.vague[..., None] > 0))
        needed = jnp.maximum(jnp.where(is_known, self.allowed[..., None], 0).max(axis=1) + gap, least)
        x, y = ((boxes[..., i] + boxes[..., i + 2]) / (2 * image[1 - i]) for i in (0, 1))
        is_inside = (jnp.abs(jnp.stack(to_seed(self.motion, x, y)) - 0.5) <= 0.5).all(axis=0)
        counts = is_inside & (needed < 1) & (found.logit > NOTHING) & (measure_area(boxes) > 0)
        return jnp.where(counts, found.logit - to_logit(needed), -_FAR)


def move_boxes(boxes: Float[Array, "b n 4"], motion: Motion) -> tuple[Array, Array]:
    """Returns the outermost and the innermost sides that boxes, in shares of the image, can have once moved.

    An object lies within its box and touches each of its sides.
    """
    x, y = (boxes[..., corners].reshape(len(boxes), -1) for corners in ([0, 2, 2, 0], [1, 1, 3, 3]))
    corners = jnp.stack(from_seed(motion, x, y), axis=2).reshape(*boxes.shape, 2)
    following = jnp.roll(corners, 1, axis=2)
    outer = corners.min(axis=2), corners.max(axis=2)
    inner = jnp.maximum(corners, following).min(axis=2), jnp.minimum(corners, following).max(axis=2)
    return jnp.concatenate(outer, axis=2), jnp.concatenate(inner, axis=2)
