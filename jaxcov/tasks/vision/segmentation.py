"""An output that gives each pixel a class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.motion import Motion, to_seed
from jaxcov.core.task_names import SEGMENTATION
from jaxcov.data.dataset import Dataset
from jaxcov.graph.trace import Trace
from jaxcov.tasks.arrays import ExpectedAnswer, JudgedAnswer
from jaxcov.tasks.base import finite_log
from jaxcov.tasks.vision.base import VisionTask
from jaxcov.tasks.vision.masks import IGNORED, read_mask_labels

Masks = Int[Any, "b h w"]

_ON_PIXEL = 1e-3  # a place this near to a pixel's centre shows that pixel alone
_ROUNDING = 1e-6


def count_overlaps(masks: Masks, truth: Masks, classes: int) -> tuple[Any, Any]:
    """Returns each class's intersection and union in pixels, for NumPy and JAX arrays alike."""
    each = np.arange(classes, dtype=np.int16)[None, :, None]
    masks, truth = (part.reshape(len(part), 1, -1) for part in (masks, truth))
    given, true = (masks == each) & (truth != IGNORED), truth == each
    return (given & true).sum(axis=2), (given | true).sum(axis=2)


@dataclass(frozen=True)
class Segmentation(VisionTask):
    """An input fails if the IoU of a class falls by more than --max_gap below that of the seed's answer.

    Both IoUs are taken against the label, or without one against the seed's answer. So the `baseline` of an
    expectation is the seed's own mask, which moves as the label does.
    """

    name = SEGMENTATION
    needs = "scores for each pixel"
    measure = "mean_iou"
    gap = "a fall in a class's IoU"

    channels_first: bool = False
    centred: bool = False  # the output's pixels are the image's central ones, or else they span it
    gives_logits: bool = False  # or else the values show whether they are probabilities
    ignore_label: int | None = None
    min_pixels: int = 1  # a smaller union counts as this large

    def suits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) in (2, 3) and sum(size > 1 for size in shape) > 1

    @property
    def grid(self) -> tuple[int, ...]:
        """The height and width of a mask."""
        return self.shape[-2:] if self.channels_first else self.shape[:2]

    @property
    def classes(self) -> int:
        return max(math.prod(self.shape) // math.prod(self.grid), 2)

    @property
    def extent(self) -> Float[np.ndarray, " 2"]:
        """The shares of the image's height and width that a mask covers."""
        return np.divide(self.grid, self.image) if self.centred else np.ones(2)

    def locate_pixels(self) -> list[Float[np.ndarray, " _size"]]:
        """Returns where the centres of a mask's rows, and of its columns, lie in the image, as shares."""
        each = zip(self.grid, self.extent, strict=True)
        return [0.5 + ((np.arange(size) + 0.5) / size - 0.5) * share for size, share in each]

    def targets(self, data: Dataset, outputs: int | None) -> Any:
        if not all(self.image):
            return data.y
        return read_mask_labels(data, self.classes, self.ignore_label, self.image, self.locate_pixels())

    def _read_logits(self, trace: Trace) -> Float[Array, "b classes pixels"]:
        values, rows, pixels = trace.logits, len(trace.logits), math.prod(self.grid)
        if self.channels_first:
            values = values.reshape(rows, -1, pixels)
        else:
            values = values.reshape(rows, pixels, -1).swapaxes(1, 2)
        if not self.gives_logits:
            are_shares = (jnp.abs(values - 0.5) <= 0.5 + _ROUNDING).all(axis=(1, 2), keepdims=True)
            odds = finite_log(values) - (finite_log(1 - values) if values.shape[1] == 1 else 0)
            values = jnp.where(are_shares, odds, values)
        return jnp.concatenate([-values, values], axis=1) / 2 if values.shape[1] == 1 else values

    def _decide(self, logits: Float[Array, "b classes pixels"]) -> Masks:
        return logits.argmax(axis=1).astype(jnp.int16).reshape(len(logits), *self.grid)

    def answers(self, trace: Trace) -> Masks:
        return self._decide(self._read_logits(trace))

    def _mark_classes(self, masks: Masks) -> Bool[Array, "b classes pixels"]:
        return masks.reshape(len(masks), 1, -1) == jnp.arange(self.classes)[None, :, None]

    def measure_falls(self, masks: Masks, expected: ExpectedAnswer) -> Float[Any, "b classes"]:
        """Returns how far each class's IoU lies below that of the seed's answer.

        So that a speck is no fault, pixels that are added count against a union of at least `min_pixels`.
        Those that are missed need a quarter of that, since a small object may be all that matters.
        """
        size = count_overlaps(expected.answer, expected.answer, self.classes)[0]
        now, before = (
            (size - shared) / union.clip(self.min_pixels / 4) + (union - size) / union.clip(self.min_pixels)
            for shared, union in (
                count_overlaps(each, expected.answer, self.classes) for each in (masks, expected.baseline)
            )
        )
        return now - before

    def error(self, answers: Masks, expected: ExpectedAnswer) -> Float[Any, " b"]:
        return self.measure_falls(answers, expected).max(axis=1)

    def score(self, answers: Masks, targets: np.ndarray, calibration: Any) -> float:
        """Returns the mean over the classes that occur of their IoU over all pixels, as PASCAL VOC does."""
        rows = zip(answers[:, None], targets[:, None], strict=True)
        shared, union = np.sum([np.concatenate(count_overlaps(*row, self.classes)) for row in rows], axis=0)
        return float((shared[union > 0] / union[union > 0]).mean()) if union.any() else np.nan

    def score_guess(self, targets: np.ndarray) -> float:
        counts = np.sum(
            [np.bincount(mask[mask != IGNORED], minlength=self.classes) for mask in targets], axis=0
        )
        return float(counts.max() / max(counts.sum() * np.count_nonzero(counts), 1))

    def given(self, data: Dataset, labelled: bool) -> ExpectedAnswer:
        blank = np.broadcast_to(np.int16(0), (len(data), *self.grid))
        return ExpectedAnswer(self.targets(data, None) if labelled else blank, blank)

    def hold_to(self, answers: Any, given: ExpectedAnswer, labelled: bool) -> ExpectedAnswer:
        return given._replace(answer=given.answer if labelled else answers, baseline=answers)

    def move(self, expected: ExpectedAnswer, motion: Motion) -> ExpectedAnswer:
        """Moves both masks. A pixel counts no more if it blends two classes, or comes from outside."""
        centres = np.array(np.meshgrid(*self.locate_pixels()[::-1]), np.float32).reshape(2, 1, -1)
        x, y = to_seed(motion, *(jnp.broadcast_to(each, (len(motion), each.size)) for each in centres))
        is_inside, sides = jnp.ones(x.shape, bool), []
        for place, size, share in zip((y, x), self.grid, self.extent.tolist(), strict=True):
            index = ((place - 0.5) / share + 0.5) * size - 0.5
            low, high = jnp.floor(index + _ON_PIXEL), jnp.ceil(index - _ON_PIXEL)
            is_inside &= (low >= 0) & (high < size)
            sides.append([side.astype(jnp.int32).clip(0, size - 1) for side in (low, high)])
        corners = jnp.stack([row * self.grid[1] + column for row in sides[0] for column in sides[1]])
        # One gather reads both masks.
        pairs = expected.answer.astype(jnp.int32) << 16 | expected.baseline.astype(jnp.int32)
        read = jnp.take_along_axis(pairs.reshape(1, len(motion), -1), corners, axis=2)
        answer = jnp.where(is_inside & (read == read[:1]).all(axis=0), read[0] >> 16, IGNORED)
        answer, baseline = (
            part.astype(jnp.int16).reshape(pairs.shape) for part in (answer, read[0] & 0xFFFF)
        )
        return expected._replace(answer=answer, baseline=baseline)

    def fails(self, trace: Trace, expected: ExpectedAnswer, max_gap: Any, tie: Any) -> Bool[Array, " b"]:
        """Tells which inputs fail, even if every near tie goes to the expected class."""
        logits = self._read_logits(trace)
        slack = jnp.reshape(tie, (-1, 1, 1)) * jnp.maximum(jnp.abs(logits).max(axis=1, keepdims=True), 1)
        masks = self._decide(logits + slack * self._mark_classes(expected.answer))
        return self.error(masks, expected) > max_gap + _ROUNDING

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        """Returns 1 − the mean soft IoU of the classes that are expected.

        Its softmax is as warm as the logits are large, so that even sure pixels keep a slope.
        """
        logits, true = self._read_logits(trace), self._mark_classes(expected.answer)
        spread = lax.stop_gradient(jnp.ptp(logits, axis=1, keepdims=True).mean(axis=2, keepdims=True))
        soft = jax.nn.softmax(logits / jnp.maximum(spread / 8, 1), axis=1) * true.any(axis=1, keepdims=True)
        shared, sizes = (soft * true).sum(axis=2), true.sum(axis=2)
        union = jnp.maximum(soft.sum(axis=2) + sizes - shared, self.min_pixels / 4)
        return 1 - (shared / union).sum(axis=1) / jnp.maximum((sizes > 0).sum(axis=1), 1)

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b 1"]:
        """Returns the largest fall's excess, times the soft IoU, so that it rises before any pixel turns."""
        loss, excess = self.attack_loss(trace, expected), self.error(self.answers(trace), expected) - max_gap
        return (lax.stop_gradient(excess * jnp.maximum(1 - loss, _ROUNDING) - loss) + loss)[:, None]

    def name_class(self, number: int, names: Sequence[str] | None) -> str:
        usual = ("background", "foreground") if self.classes == 2 else ()
        return super().name_class(number, names or usual)

    def _compare(self, judged: JudgedAnswer) -> tuple[int, float, float]:
        """Returns the class whose IoU fell most, with the seed's IoU and the finding's."""
        truth, own, got = (mask[None] for mask in (*judged.expected[:2], judged.got))
        worst = int(self.measure_falls(got, ExpectedAnswer(truth, own)).argmax())
        counts = (np.array(count_overlaps(mask, truth, self.classes))[:, 0, worst] for mask in (own, got))
        before, now = (shared / union if union else 1.0 for shared, union in counts)
        return worst, before, now

    def describe_finding(self, judged: JudgedAnswer) -> tuple[str, str]:
        worst, before, now = self._compare(judged)
        name = self.name_class(worst, judged.data.classes)
        if not (judged.expected.answer == worst).any():
            pixels = np.count_nonzero((judged.got == worst) & (judged.expected.answer != IGNORED))
            return f"no {name}", f"{pixels:,} pixels of it"
        return f"{name} at IoU {before:.2f}", f"IoU {now:.2f}"

    def name_fault(self, judged: JudgedAnswer) -> tuple[str, str]:
        """Returns the commonest confusion that involves the class whose IoU fell most."""
        (truth, own, _), got, worst = judged.expected, judged.got, self._compare(judged)[0]
        wrong = (got != truth) & (got != own) & (truth != IGNORED) & ((got == worst) | (truth == worst))
        if not wrong.any():
            return super().name_fault(judged)
        pairs = truth[wrong].astype(int) * self.classes + got[wrong]
        true, given = divmod(int(np.bincount(pairs).argmax()), self.classes)
        return self.name_class(true, judged.data.classes), self.name_class(given, judged.data.classes)
