"""Boxes, and how the outputs of detectors hold them. A box is (left, top, right, bottom) in pixels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcov.tasks.base import finite_log

DETR, YOLOV5, YOLOV8, END_TO_END = "detr", "yolov5", "yolov8", "end_to_end"
RT_DETR, TRANSPOSED, CORNERS = "rt_detr", "yolov8_transposed", "corners"
# The columns that hold no class's score.
OTHER_COLUMNS = {DETR: 5, RT_DETR: 4, YOLOV5: 5, YOLOV8: 4, TRANSPOSED: 4, CORNERS: 4, END_TO_END: 5}

NOTHING = -50.0  # the logit of a place in a list that holds no box


class ScoredBoxes(NamedTuple):
    """Boxes, each with its best class."""

    boxes: Float[Array, "b n 4"]
    logit: Float[Array, "b n"]  # of that class's confidence
    label: Int[Array, "b n"]

    def take(self, places: Int[Array, "b k"]) -> "ScoredBoxes":
        return jax.vmap(lambda own, at: jax.tree.map(lambda part: part[at], own))(self, places)

    def take_best(self, count: int) -> "ScoredBoxes":
        return self.take(lax.top_k(self.logit, min(count, self.logit.shape[1]))[1])


def make_frame(image: tuple[int, int]) -> Float[np.ndarray, "1 1 4"]:
    """Returns the factors that take boxes from shares of the image to pixels."""
    return np.array([[image[::-1] * 2]], np.float32)


def to_logit(confidence: Any) -> Array:
    return jnp.maximum(finite_log(confidence), NOTHING) - jnp.log(jnp.maximum(1 - confidence, 1e-7))


def measure_area(boxes: Any) -> Any:
    """Returns the areas, for NumPy and JAX arrays alike, as do the two functions below."""
    return (boxes[..., 2] - boxes[..., 0]).clip(0) * (boxes[..., 3] - boxes[..., 1]).clip(0)


def measure_shared(a: Any, b: Any) -> Any:
    xp = a.__array_namespace__()
    width, height = (
        xp.minimum(a[..., i + 2], b[..., i + 2]) - xp.maximum(a[..., i], b[..., i]) for i in (0, 1)
    )
    return width.clip(0) * height.clip(0)


def measure_iou(a: Any, b: Any) -> Any:
    shared = measure_shared(a, b)
    return shared / (measure_area(a) + measure_area(b) - shared).clip(1e-9)


def decode(output: Float[Array, "b _rows _columns"], layout: str, image: tuple[int, int]) -> ScoredBoxes:
    """Reads a detector's output. Its boxes may count in pixels or in shares of the image."""
    output = output.swapaxes(1, 2) if layout == YOLOV8 else output
    boxes, scores = output[..., :4], output[..., 4:]
    if layout == END_TO_END:
        logit, label = to_logit(scores[..., 0]), scores[..., 1].round()
    elif layout == DETR:  # a softmax over the classes and "no object"
        label = scores[..., :-1].argmax(axis=2)
        others = jnp.where(jnp.arange(scores.shape[2])[None, None] == label[..., None], -jnp.inf, scores)
        logit = scores[..., :-1].max(axis=2) - jax.nn.logsumexp(others, axis=2)
    elif layout == RT_DETR:
        logit, label = scores.max(axis=2), scores.argmax(axis=2)
    else:
        objectness, scores = (scores[..., 0], scores[..., 1:]) if layout == YOLOV5 else (1, scores)
        logit, label = to_logit(objectness * scores.max(axis=2)), scores.argmax(axis=2)
    are_shares = jnp.abs(boxes).max(axis=(1, 2), keepdims=True) <= 2
    boxes = boxes * jnp.where(are_shares, make_frame(image), 1)
    if layout not in (CORNERS, END_TO_END):
        centre, half = boxes[..., :2], boxes[..., 2:] / 2
        boxes = jnp.concatenate([centre - half, centre + half], axis=2)
    return ScoredBoxes(boxes, logit, label.astype(jnp.int32))


def suppress(found: ScoredBoxes, count: int, most_iou: float) -> ScoredBoxes:
    """Returns the `count` best boxes under greedy non-maximum suppression within each class."""
    boxes, logit, label = lax.stop_gradient(found)
    rows = jnp.arange(len(logit))

    def keep_best(left: Float[Array, "b n"], _: None) -> tuple[Array, tuple[Array, Array]]:
        best = left.argmax(axis=1)
        overlaps = measure_iou(boxes[rows, best][:, None], boxes) > most_iou
        is_best = jnp.arange(left.shape[1])[None] == best[:, None]
        dropped = is_best | (overlaps & (label == label[rows, best][:, None]))
        return jnp.where(dropped, -jnp.inf, left), (best, left[rows, best] > -jnp.inf)

    places, is_real = lax.scan(keep_best, logit, length=min(count, logit.shape[1]))[1]
    kept = found.take(places.T)
    return kept._replace(logit=jnp.where(is_real.T, kept.logit, NOTHING))
