"""Works out how a model's output holds its mask or its boxes, and asks where two readings remain."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxcov.core.errors import InputError
from jaxcov.core.options import PART, SHARE, Options, one_of, option, whole
from jaxcov.core.task_names import DETECTION, REGRESSION_LOSS, SEGMENTATION
from jaxcov.data.dataset import Dataset
from jaxcov.data.readers.text import some
from jaxcov.graph.activations import ACROSS_CHANNELS
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.model import Model
from jaxcov.graph.ops import Activate, Conv, ConvTranspose, Dense, Dropout, Resample, Reshape, Transpose
from jaxcov.importers.detectors import is_box_list, is_named_pair
from jaxcov.tasks.vision.boxes import (
    CORNERS,
    DETR,
    END_TO_END,
    OTHER_COLUMNS,
    RT_DETR,
    TRANSPOSED,
    YOLOV5,
    YOLOV8,
)
from jaxcov.tasks.vision.detection import ObjectDetection
from jaxcov.tasks.vision.masks import find_planes
from jaxcov.tasks.vision.segmentation import Segmentation

CHANNELS_FIRST, CHANNELS_LAST = "channels_first", "channels_last"
WHOLE, CENTRE = "whole", "centre"

_STRIDES = (0.25, 0.5, 1, 2, 3, 4, 7, 8, 14, 16, 32)
_LEAST_PIXELS, _LEAST_SHARE = 128, 0.02  # of a mask, for the default of --min_pixels
_LIKELY = 0.25  # the confidence from which YOLO reports a box
# Among so many boxes, this share are narrower than their centres are far from the edge. Corners are in order.
_MANY_BOXES, _REVERSED = 8, 0.02
# As the models' own libraries report boxes.
_NMS_IOU = {YOLOV5: 0.45, YOLOV8: 0.7, TRANSPOSED: 0.7, CORNERS: 0.7}
_BOX_LAYOUTS = {
    DETR: "a row holds a box's centre and size, and then logits with 'no object' last",
    RT_DETR: "a row holds a box's centre and size, and then a logit for each class",
    YOLOV5: "a row holds a box's centre and size, its objectness, and the classes' scores",
    YOLOV8: "a column holds a box's centre and size, and the classes' scores",
    TRANSPOSED: "a row holds a box's centre and size, and the classes' scores",
    CORNERS: "a row holds left, top, right, bottom, and the classes' scores",
    END_TO_END: "a row holds left, top, right, bottom, confidence and class",
}


@dataclass(frozen=True)
class VisionOptions(Options):
    output_layout: str | None = option(
        one_of(CHANNELS_FIRST, CHANNELS_LAST, *_BOX_LAYOUTS)._replace(hint="str"),
        None,
        f"How the output holds a mask ({CHANNELS_FIRST}, {CHANNELS_LAST}) or boxes "
        f"({', '.join(_BOX_LAYOUTS)}). By default the one that fits its shape and values.",
    )
    mask_covers: str | None = option(
        one_of(WHOLE, CENTRE),
        None,
        f"Whether a mask smaller than the image covers its {WHOLE} or its {CENTRE}.",
    )
    ignore_label: int | None = option(
        whole(0, 2**16 - 1), None, "The value of a mask's pixels that do not count. By default 255."
    )
    min_pixels: int | None = option(
        whole(1), None, "In an IoU's fall, a smaller union counts as this large: 2% of a mask, or 128."
    )
    confidence: float | None = option(
        PART, None, "From which a box is reported: 0.5 for DETRs, or else 0.25."
    )
    nms_iou: float | None = option(
        SHARE, None, "Drops the less sure of two boxes that overlap more: 0.45 for YOLOv5, 0.7 for YOLOv8."
    )


_APPLYING = {
    SEGMENTATION: ("mask_covers", "ignore_label", "min_pixels"),
    DETECTION: ("confidence", "nms_iou"),
}


def check_applies(options: VisionOptions, task: str) -> None:
    """Refuses the settings that this task has no use for."""
    layouts = {SEGMENTATION: (CHANNELS_FIRST, CHANNELS_LAST), DETECTION: tuple(_BOX_LAYOUTS)}
    for name, value in options.given().items():
        if name not in _APPLYING.get(task, ()) and value not in layouts.get(task, ()):
            raise InputError(f"--{name}={value} does not apply to --task={task}")


def _find_closing(graph: Graph) -> Node:
    """Returns the last node that does more than to rearrange or resize values."""
    by_name, node = {node.name: node for node in graph.nodes}, graph.nodes[-1]
    idle = Activate | Dropout | Resample | Reshape | Transpose
    while isinstance(node.op, idle) and node.activation == "linear" and node.inputs[0] in by_name:
        node = by_name[node.inputs[0]]
    return node


def _list_grids(shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
    first = {CHANNELS_FIRST: tuple(shape[1:])} if len(shape) == 3 else {}
    return {CHANNELS_LAST: tuple(shape[:2])} | first


def _spans(grid: Sequence[int], image: Sequence[int]) -> bool:
    """Tells whether one usual stride leads from the image to the grid."""
    pairs = list(zip(grid, image, strict=True))
    return min(grid) > 1 and any(all(abs(side / step - own) < 1 for own, side in pairs) for step in _STRIDES)


def _is_cropped(grid: Sequence[int], image: Sequence[int]) -> bool:
    """Tells whether convolutions without padding could have taken a margin off the image."""
    return 0 < image[0] - grid[0] == image[1] - grid[1] < 2 * min(grid)


def infer_vision_task(model: Model, data: Dataset) -> str | None:
    """Returns segmentation or detection, if the output and the labels leave no other reading."""
    graph, y = model.graph, data.y
    shape, closing = graph.nodes[-1].shape, _find_closing(graph).activation
    image = graph.input_shape[:2]
    if (
        len(graph.input_shape) != 3
        or len(shape) not in (2, 3)
        or model.loss == REGRESSION_LOSS
        or graph.recurrent
    ):
        return None
    if is_named_pair(model.output or ""):
        return DETECTION
    grids = [grid for grid in _list_grids(shape).values() if _spans(grid, image) or _is_cropped(grid, image)]
    if y is None:
        return SEGMENTATION if grids and len(shape) == 3 and closing in ACROSS_CHANNELS else None
    if grids and (planes := find_planes(y[:64], [image, *grids])) is not None:
        is_deep = graph.outputs > planes.shape[3] * math.prod(grids[0])
        are_flags = np.isin(planes, (0, 1, 255)).mean() > 0.9 and planes.max() > 0
        is_image = np.array_equal(y[0].ravel() > 0, data.take(slice(1)).ravel() > 0)  # an autoencoder's
        if is_deep or (are_flags and not is_image):
            return None if (planes.astype(float) % 1).any() else SEGMENTATION
    are_boxes = y.ndim == 3 and y.shape[2] == 5 and y.shape[1:] != shape
    return DETECTION if are_boxes and ObjectDetection().suits(shape) else None


def advise_vision_tasks(graph: Graph) -> str:
    """Returns a sentence that names the tasks which could read this model's output, if it takes images."""
    shape = graph.nodes[-1].shape
    meanings = {Segmentation(): "if they score each pixel", ObjectDetection(): "if they list boxes"}
    fitting = [f"--task={task.name} {meaning}" for task, meaning in meanings.items() if task.suits(shape)]
    return f"Give {', or '.join(fitting)}. " if fitting and len(graph.input_shape) == 3 else ""


def _choose_channels(model: Model, image: tuple[int, int], options: VisionOptions) -> str:
    shape = model.graph.nodes[-1].shape
    grids = _list_grids(shape)
    if len(shape) == 2 or options.output_layout or model.task == SEGMENTATION:
        return options.output_layout if len(shape) == 3 and options.output_layout else CHANNELS_LAST
    for fits in (_spans, _is_cropped):
        if len(fitting := [layout for layout, grid in grids.items() if fits(grid, image)]) == 1:
            return fitting[0]
    raise InputError(
        f"{model.name} gives shape {shape} for images of {image[0]}×{image[1]}, so the axis of its classes "
        f"is unknown. Give --output_layout={CHANNELS_FIRST} or --output_layout={CHANNELS_LAST}"
    )


def fit_segmentation(models: Sequence[Model], image: tuple[int, int], options: VisionOptions) -> Segmentation:
    model, shape = models[0], models[0].graph.nodes[-1].shape
    task = Segmentation(shape, image, _choose_channels(model, image, options) == CHANNELS_FIRST)
    size = f"a mask of {task.grid[0]}×{task.grid[1]} for images of {image[0]}×{image[1]}"
    if not options.mask_covers and not _spans(task.grid, image) and _is_cropped(task.grid, image):
        raise InputError(
            f"{model.name} gives {size}. Give --mask_covers={CENTRE} if its convolutions cut off the edges, "
            f"or --mask_covers={WHOLE} if the mask is scaled down"
        )
    if options.mask_covers == CENTRE and np.any(np.greater(task.grid, image)):
        raise InputError(f"--mask_covers={CENTRE} does not suit {model.name}, which gives {size}")
    ends = [(each.graph.head, _find_closing(each.graph)) for each in models]
    if (
        model.graph.outputs > math.prod(task.grid)
        and ends[0][1].activation == "sigmoid"
        and not options.output_layout
    ):
        layout = CHANNELS_FIRST if task.channels_first else CHANNELS_LAST
        raise InputError(
            f"{model.name} ends in a sigmoid for each of {task.classes} channels, so its masks may overlap, "
            "which jaxcov cannot judge. If a pixel's class is its largest channel, give "
            f"--output_layout={layout}"
        )
    kernels = Conv | ConvTranspose | Dense
    return dataclasses.replace(
        task,
        centred=options.mask_covers == CENTRE,
        gives_logits=all(
            head or (isinstance(n.op, kernels) and n.activation == "linear") for head, n in ends
        ),
        ignore_label=options.ignore_label,
        min_pixels=options.min_pixels or max(round(_LEAST_SHARE * math.prod(task.grid)), _LEAST_PIXELS),
    )


def _list_box_layouts(
    outputs: Float[np.ndarray, "rows _a _b"], image: tuple[int, int], classes: int
) -> list[str]:
    """Returns the layouts that these outputs of a detector could have."""

    def are_shares(values: np.ndarray) -> bool:
        return bool(values.size and values.min() >= 0 and values.max() <= 1 + 1e-5)

    boxes, scores, (count, columns) = outputs[..., :4], outputs[..., 4:], outputs.shape[1:]
    if is_box_list(outputs):
        return [END_TO_END]
    are_centred = count < _MANY_BOXES or np.mean(boxes[..., 2:] < boxes[..., :2]) > _REVERSED
    are_logits = are_centred and columns > 4 and are_shares(boxes) and not are_shares(scores)
    # Most boxes show nothing, so either "no object" is their best class or all their scores are low.
    best = np.median(scores.max(axis=2, initial=-np.inf))
    last_wins = are_logits and np.mean(scores.argmax(axis=2) == columns - 5) > 0.5
    # A box with a high objectness has a likely class too, whereas two classes are seldom likely at once.
    others = scores[(scores[..., :1] > _LIKELY).any(axis=2)][:, 1:].max(axis=1, initial=0)
    with_class = np.mean(others > _LIKELY) if len(others) else 0.5
    fits = {
        DETR: are_logits and columns > 5 and (last_wins or best > -1),
        RT_DETR: are_logits and best <= -1,
        YOLOV5: are_centred and columns > 5 and are_shares(scores) and with_class >= 0.5,
        YOLOV8: are_shares(outputs[:, 4:]),
        TRANSPOSED: are_centred and are_shares(scores) and best < _LIKELY and with_class <= 0.5,
        CORNERS: not are_centred and are_shares(scores),
    }
    found = [layout for layout, holds in fits.items() if holds]
    # YOLOv8 has an anchor in each cell of three or four grids, and YOLOv5 has three.
    grids = [math.ceil(image[0] / step) * math.ceil(image[1] / step) for step in (8, 16, 32, 64)]
    cells = sum(grids[:3]), sum(grids)
    anchors = {YOLOV5: count / 3, YOLOV8: columns, TRANSPOSED: count}
    found = [layout for layout in found if anchors.get(layout) in cells] or found
    found = [layout for layout in found if (layout == YOLOV8) == (columns > count)] or found  # more boxes
    widths = {layout: (count if layout == YOLOV8 else columns) - OTHER_COLUMNS[layout] for layout in found}
    return [layout for layout in found if widths[layout] == classes] or found


def fit_detection(
    model: Model, image: tuple[int, int], options: VisionOptions, sample: Callable[[], np.ndarray]
) -> ObjectDetection:
    """Returns the task for this detector. `sample` gives its flat outputs for a few images."""
    shape, layout = model.graph.nodes[-1].shape, options.output_layout
    if layout is None and model.task == DETECTION and model.reading:  # as Hugging Face's heads give them
        layout = DETR
    if layout is None:
        outputs = sample().reshape(-1, *shape)
        found = (
            _list_box_layouts(outputs, image, len(model.classes or ())) if np.isfinite(outputs).all() else []
        )
        if len(found) != 1:
            choices = (f"--output_layout={each} if {_BOX_LAYOUTS[each]}" for each in found or _BOX_LAYOUTS)
            raise InputError(
                f"{model.name} gives shape {shape}, with values that fit "
                f"{'several layouts' if found else 'no layout'} of boxes. Give {'; '.join(choices)}"
            )
        (layout,) = found
    confidence = options.confidence or (0.5 if layout in (DETR, RT_DETR) else _LIKELY)
    task = ObjectDetection(
        shape, image, layout, confidence, options.given().get("nms_iou", _NMS_IOU.get(layout))
    )
    if task.table[1] <= OTHER_COLUMNS[layout] or (layout == END_TO_END and task.table[1] != 6):
        raise InputError(
            f"--output_layout={layout} means that {_BOX_LAYOUTS[layout]}, but {model.name} gives shape "
            f"{shape}"
        )
    return task


def number_categories(data: Dataset, model: Model, classes: int | None) -> Dataset:
    """Returns boxes whose classes count as the model's do. COCO's ids have gaps, which have no name."""
    names = data.classes
    if data.y is None or not names or data.options.class_names or model.classes or classes == len(names):
        return data
    named = [number for number, name in enumerate(names) if name]
    if classes is None and len(named) == len(names):
        return data
    if classes != len(named) or data.y.shape[2:] != (5,):
        raise InputError(
            f"the labels name {len(named)} classes ({some([names[n] for n in named])}), but {model.name} "
            f"{f'has {classes}' if classes else 'does not say how many it has'}, so their numbers are "
            "unknown; list the model's classes in order with --class_names, or give --ignore_labels"
        )
    y = data.y.copy()
    y[..., 4] = np.where(y[..., 4] < 0, y[..., 4], np.searchsorted(named, y[..., 4]))
    read = data.source_labels if data.relabelled else y
    return dataclasses.replace(data, y=y, source_labels=read, classes=tuple(filter(None, names)))
