"""An output that lists objects, each with a box and a class."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcov.core.buffers import select_rows
from jaxcov.core.errors import InputError
from jaxcov.core.motion import Motion, make_still
from jaxcov.core.task_names import CROWD, DETECTION, NO_OBJECT
from jaxcov.data.dataset import Dataset
from jaxcov.graph.trace import Trace
from jaxcov.tasks.arrays import ExpectedAnswer, JudgedAnswer
from jaxcov.tasks.vision.base import VisionTask
from jaxcov.tasks.vision.boxes import (
    DETR,
    END_TO_END,
    OTHER_COLUMNS,
    YOLOV8,
    ScoredBoxes,
    decode,
    make_frame,
    measure_area,
    measure_iou,
    measure_shared,
    suppress,
    to_logit,
)
from jaxcov.tasks.vision.objects import MATCH, KnownObjects, move_boxes

# A row holds left, top, right, bottom, confidence and class. The surest come first.
BoxTable = Float[Any, "b _boxes 6"]

_MOST_BOXES = 100  # in an answer, as in COCO's evaluation
_ASCENDED_BOXES = 256  # before suppression, of which any may take the place of the one that is reported
_TIE_LOGITS = 100  # a near tie, as a share, times this is one in logits


def _tabulate(found: ScoredBoxes) -> BoxTable:
    columns = jnp.stack([jax.nn.sigmoid(found.logit), found.label.astype(jnp.float32)], axis=2)
    return jnp.concatenate([found.boxes, columns], axis=2)


def _read_table(table: BoxTable) -> ScoredBoxes:
    return ScoredBoxes(table[..., :4], to_logit(table[..., 4]), table[..., 5].astype(jnp.int32))


def count_matches(found: Float[np.ndarray, "found 6"], true: Float[np.ndarray, "true 6"]) -> list[int]:
    """Returns an image's hits, false alarms and misses. Boxes take their best free label, surest first."""
    crowds, true = true[true[:, 5] == CROWD], true[true[:, 5] >= 0]
    fits = measure_iou(found[:, None, :4], true[None, :, :4]) * (found[:, None, 5] == true[None, :, 5])
    hits = alarms = 0
    for box, own in zip(found[:, :4], fits, strict=True):
        if own.max(initial=0) >= MATCH:
            hits, fits[:, own.argmax()] = hits + 1, 0
        else:
            alarms += not (measure_shared(box[None], crowds[:, :4]) > MATCH * measure_area(box)).any()
    return [hits, alarms, len(true) - hits]


@dataclass(frozen=True)
class ObjectDetection(VisionTask):
    """An input fails if the model loses an object that it found in the seed, or reports a new one.

    Either must be by a change of over --max_gap in confidence or IoU, so that a box which lies at a threshold
    is no fault. The `baseline` of an expectation holds the packed `KnownObjects`.
    """

    name = DETECTION
    needs = "a table of boxes with their scores"
    measure = "f1"
    gap = "a lost or a new box, with a change in its confidence or IoU"

    layout: str = DETR
    confidence: float = 0.5  # from which a box is reported
    nms_iou: float | None = None  # beyond which the less sure of two boxes is dropped

    def suits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and max(shape) >= 5

    @property
    def table(self) -> tuple[int, ...]:
        """The numbers of the output's boxes, and of its columns."""
        return self.shape[::-1] if self.layout == YOLOV8 else self.shape

    @property
    def classes(self) -> int | None:
        return None if self.layout == END_TO_END else self.table[1] - OTHER_COLUMNS[self.layout]

    def targets(self, data: Dataset, outputs: int | None) -> Any:
        y = data.y
        if y is None or y.ndim != 3 or y.shape[2] != 5 or not y.size or y.dtype.kind not in "uif":
            raise InputError(
                "detection needs rows of (left, top, right, bottom, class) for each image, but the data has "
                f"{'no labels' if y is None else f'labels of shape {y.shape[1:]}'}; give a COCO .json file "
                "as --label_file, or give --ignore_labels"
            )
        if not all(self.image):
            return y
        label, is_real = y[..., 4], y[..., 4] != NO_OBJECT
        faults = {
            "is not finite": ~np.isfinite(y).all(axis=2),
            "is not one of the model's classes": (label % 1 != 0)
            | (label < CROWD)
            | (label >= (self.classes or np.inf)),
            "is not (left, top, right, bottom, class)": (y[..., 2:4] < y[..., :2]).any(axis=2),
            f"does not count in the pixels of a {self.image[0]}×{self.image[1]} image": (
                (y[..., :4] > 1.1 * make_frame(self.image)).any(axis=2) | (y[..., :4].max(initial=0) <= 1)
            ),
        }
        for fault, flags in faults.items():
            for row, place in np.argwhere(flags & is_real)[:1].tolist():
                raise InputError(f"the box {y[row, place].tolist()} of {data.describe_row(row)} {fault}")
        table = np.insert(y.astype(np.float32), 4, is_real, axis=2)
        table[~is_real, :4] = 0
        return table

    def _clip(self, found: ScoredBoxes) -> ScoredBoxes:
        return found._replace(boxes=found.boxes.clip(0, make_frame(self.image)))

    def _decode(self, trace: Trace) -> ScoredBoxes:
        return decode(self.unflatten(trace.output), self.layout, self.image)

    def _detect(self, trace: Trace) -> ScoredBoxes:
        found = self._decode(trace)
        if self.nms_iou is None:
            return self._clip(found.take_best(_MOST_BOXES))
        return self._clip(suppress(found, _MOST_BOXES, self.nms_iou))

    def answers(self, trace: Trace) -> BoxTable:
        return _tabulate(self._detect(trace))

    def score(self, answers: BoxTable, targets: np.ndarray, calibration: Any) -> float:
        """Returns the F1 score of all reported boxes, at an IoU of 0.5."""
        rows = zip(answers, targets, strict=True)
        counts = [count_matches(found[found[:, 4] >= self.confidence], true) for found, true in rows]
        hits, alarms, misses = np.sum(counts, axis=0).tolist()
        return 2 * hits / (2 * hits + alarms + misses) if hits + alarms + misses else np.nan

    def score_guess(self, targets: np.ndarray) -> float:
        return 0.0

    def given(self, data: Dataset, labelled: bool) -> ExpectedAnswer:
        blank = super().given(data, False).answer
        answer = self.targets(data, None) if labelled else blank
        rows = blank.shape[1] + (answer.shape[1] if labelled else 0) + 2
        return ExpectedAnswer(answer, np.broadcast_to(np.float32(0), (len(data), rows, 13)))

    def hold_to(self, answers: Any, given: ExpectedAnswer, labelled: bool) -> ExpectedAnswer:
        """With labels, the objects that must stay are those labels that the seed's answer has found."""
        own = jnp.asarray(answers)
        reported = jnp.where(own[..., 4] >= self.confidence, own[..., 4], 0)
        tables, held, iou = [own], [reported], [jnp.ones_like(reported)]
        if labelled:
            true = given.answer
            fits = measure_iou(true[:, :, None, :4], own[:, None, :, :4])
            matches = (fits >= MATCH) & (true[:, :, None, 5] == own[:, None, :, 5])
            sure = jnp.where(matches, reported[:, None], 0)
            best = jnp.take_along_axis(fits, sure.argmax(axis=2, keepdims=True), axis=2)[..., 0]
            tables, held, iou = [own, true], [0 * reported, sure.max(axis=2)], [*iou, best]
        # Boxes that were too unsure for the answer may lie anywhere, as if in a crowd that fills the image.
        rest = jnp.array([0, 0, *self.image[::-1], 0, CROWD], jnp.float32)[None, None].repeat(len(own), 0)
        rest = rest.at[..., 4].set(own[:, -1:, 4] * (self.table[0] > _MOST_BOXES))
        table = jnp.concatenate([*tables, rest], axis=1)
        boxes, allowed, label = table[..., :4], table[..., 4], table[..., 5]
        found, fitted = (jnp.concatenate([*parts, 0 * rest[..., 4]], axis=1) for parts in (held, iou))
        known = KnownObjects(
            boxes, boxes, label, allowed, found, fitted, 1.0 * (label == CROWD), make_still(len(own))
        )
        return given._replace(answer=given.answer if labelled else own, baseline=known.pack())

    def move(self, expected: ExpectedAnswer, motion: Motion) -> ExpectedAnswer:
        frame = make_frame(self.image)
        outer, inner = move_boxes(jnp.asarray(expected.answer)[..., :4] / frame, motion)
        answer = jnp.asarray(expected.answer).at[..., :4].set(((outer + inner) / 2).clip(0, 1) * frame)
        known = KnownObjects.unpack(jnp.asarray(expected.baseline)).move(motion, self.image)
        answer, baseline = select_rows(motion.any(axis=(1, 2)), (answer, known.pack()), expected[:2])
        return expected._replace(answer=answer, baseline=baseline)

    def measure_faults(self, found: ScoredBoxes, known: KnownObjects, gap: Any) -> tuple[Array, Array]:
        """Returns the margins by which each known object is lost, and by which each box is new."""
        support = known.measure_support(found, self.confidence, gap).max(axis=2)
        if self.table[0] > _MOST_BOXES:  # so a box may be reported and yet have no room in the answer
            unlisted = found.logit[:, -1:] - known.find_least_logit(self.confidence, gap)
            support = jnp.where(unlisted > 0, jnp.maximum(support, unlisted), support)
        novelty = known.measure_novelty(found, self.confidence, gap, self.image)
        return known.measure_losses(support, gap), novelty

    def _measure_worst(self, found: ScoredBoxes, expected: ExpectedAnswer, gap: Any) -> Float[Array, "b 2"]:
        faults = self.measure_faults(found, KnownObjects.unpack(expected.baseline), gap)
        return jnp.stack([each.max(axis=1) for each in faults], axis=1)

    def error(self, answers: BoxTable, expected: ExpectedAnswer) -> Float[Any, " b"]:
        found = _read_table(jnp.asarray(answers))
        return self._measure_worst(found, expected, self.usual_gap(None)).max(axis=1)

    def fails(self, trace: Trace, expected: ExpectedAnswer, max_gap: Any, tie: Any) -> Bool[Array, " b"]:
        worst = self._measure_worst(self._detect(trace), expected, max_gap).max(axis=1)
        return worst > _TIE_LOGITS * tie + 1e-4

    def _soften(self, trace: Trace, expected: ExpectedAnswer, gap: Any) -> Float[Array, "b 2"]:
        """Returns smooth margins of a lost and of a new box, in which the suppressed boxes take part."""
        known = KnownObjects.unpack(expected.baseline)
        found = self._clip(self._decode(trace).take_best(_ASCENDED_BOXES))
        support = jax.nn.logsumexp(4 * known.measure_support(found, self.confidence, gap), axis=2) / 4
        faults = (
            known.measure_losses(support, gap),
            known.measure_novelty(found, self.confidence, gap, self.image),
        )
        return jnp.stack([jax.nn.logsumexp(2 * each, axis=1) / 2 for each in faults], axis=1)

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        return jax.nn.logsumexp(self._soften(trace, expected, self.usual_gap(None)), axis=1)

    def rivals(self, outputs: int) -> int:
        return 2

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b 2"]:
        """Returns the margins of a lost and of a new box, in logits."""
        soft = self._soften(trace, expected, max_gap)
        return lax.stop_gradient(self._measure_worst(self._detect(trace), expected, max_gap) - soft) + soft

    def find_fault(self, judged: JudgedAnswer) -> tuple[Any, Any]:
        """Returns a finding's worst fault as two rows of a table: the lost object and the box in its place.

        The first is None for a box that is new, and the second where no reported box lies on the object.
        """
        got, packed = judged.got, judged.expected.baseline[None]
        lost, new = (np.asarray(each)[0] for each in _measure_stored(self, got[None], packed))
        known, place = KnownObjects.unpack(packed), int(lost.argmax())
        if lost[place] <= min(new.max(), 0):
            return None, got[new.argmax()]
        box = np.r_[(known.outer + known.inner)[0, place] / 2, known.held[0, place], known.label[0, place]]
        fits = measure_iou(box[None, :4], got[:, :4]) * (got[:, 4] >= self.confidence)
        return box, got[fits.argmax()] if fits.max() > MATCH / 2 else None

    def _name_boxes(self, judged: JudgedAnswer, *boxes: Any) -> tuple[str, str]:
        lost, found = (
            "nothing" if box is None else self.name_class(int(box[5]), judged.data.classes) for box in boxes
        )
        return lost, "a misplaced box" if lost == found else found

    def name_fault(self, judged: JudgedAnswer) -> tuple[str, str]:
        return self._name_boxes(judged, *self.find_fault(judged))

    def describe_finding(self, judged: JudgedAnswer) -> tuple[str, str]:
        boxes = self.find_fault(judged)
        each = zip(self._name_boxes(judged, *boxes), boxes, strict=True)
        lost, found = (name if box is None else f"{name} ({box[4]:.2f})" for name, box in each)
        return lost, found


@jax.jit(static_argnums=0)
def _measure_stored(
    task: ObjectDetection, got: BoxTable, packed: Float[Any, "b _rows 13"]
) -> tuple[Array, Array]:
    return task.measure_faults(_read_table(got), KnownObjects.unpack(packed), task.usual_gap(None))
