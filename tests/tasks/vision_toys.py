"""Scenes of coloured rectangles, models that read them exactly, and verdicts in plain NumPy."""

import jax.numpy as jnp
import numpy as np
import torch
from scipy.ndimage import map_coordinates
from torch import nn

import jaxcov
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.trace import Trace

HEIGHT, WIDTH = 24, 32
GEOMETRIC = "rotation,shift_right,shift_down,scale,shear"


def draw_scenes(count, level=230):
    """Returns images with a red and a green rectangle, their masks, and their boxes."""
    rng = np.random.default_rng(0)
    x, masks = np.full((count, HEIGHT, WIDTH, 3), 20, np.uint8), np.zeros((count, HEIGHT, WIDTH), np.uint8)
    boxes = np.zeros((count, 2, 5), np.float32)
    for row, colour in np.ndindex(count, 2):
        left, top = 1 + 16 * colour + rng.integers(5), 1 + rng.integers(10)
        right, bottom = left + rng.integers(8, 11), top + rng.integers(9, 13)
        x[row, top:bottom, left:right, colour], masks[row, top:bottom, left:right] = level, colour + 1
        boxes[row, colour] = left, top, right, bottom, colour
    return x, masks, boxes


def colour_segmenter(*, binary=False, first=False, stride=1, activation="linear", level=0.5):
    """Scores each pixel by its own colour alone, so it is equivariant."""
    kernel, bias = 20 * np.eye(3, k=1), np.array([20 * level, 0, 0])
    if binary:
        kernel, bias = kernel[:, 1:2], -bias[:1]
    net = GraphBuilder((HEIGHT, WIDTH, 3))
    spread = np.broadcast_to(kernel / stride**2, (stride, stride, *kernel.shape))
    conv = ops.Conv((stride, stride), (stride, stride), ((0, 0), (0, 0)), len(bias), (1, 1))
    net.add("scores", conv, activation=activation)
    if first:
        net.add("first", ops.Transpose((2, 0, 1)))
    return jaxcov.Model(net.graph(), {"scores": {"kernel": np.float32(spread), "bias": np.float32(bias)}})


class ColourDetector(nn.Module):
    """Puts a box around the red pixels and one around the green, as sure as those are bright."""

    def __init__(self, layout, level=0.5):
        super().__init__()
        self.layout, self.colours = layout, nn.Conv2d(3, 2, 1)
        self.colours.weight.data = torch.eye(2, 3)[..., None, None]
        self.colours.bias.data = torch.full((2,), -level)

    def forward(self, x):
        scores, sides = self.colours(x), []
        for profile in (scores.amax(2), scores.amax(3)):
            size, inside = profile.shape[2], (profile > 0).float()
            places = torch.arange(size).float() + 1
            sides.append((size - (inside * (size + 1 - places)).amax(2), (inside * places).amax(2)))
        low, high = (torch.stack(pair, 2) for pair in zip(*sides, strict=True))
        high = torch.maximum(low, high)
        boxes = torch.cat([(low + high) / 2, high - low], 2)
        logit, own = 40 * scores.amax((2, 3))[..., None], torch.eye(2)
        sure = logit.sigmoid()

        def pad(rows):  # with boxes that show nothing
            return torch.cat([rows, *[0 * rows] * 4], 1)

        if self.layout == "end_to_end":
            return pad(torch.cat([low, high, sure, 0 * sure + own[:, 1:]], 2))
        if self.layout == "yolov5":
            return pad(torch.cat([boxes, sure, 0 * sure + own], 2))
        if self.layout == "yolov8":  # which reports each box twice
            rows = torch.cat([boxes, sure * own], 2)
            return pad(torch.cat([rows, rows * 0.99], 1)).transpose(1, 2)
        shares, logits = pad(boxes / torch.tensor([WIDTH, HEIGHT] * 2)), pad((logit + 30) * own) - 30
        if self.layout == "detr":
            logits = torch.cat([logits, 0 * logits[..., :1]], 2)
        return {"logits": logits, "pred_boxes": shares}


def as_trace(outputs):
    flat = jnp.asarray(outputs, np.float32).reshape(len(outputs), -1)
    return Trace(flat, flat, {}, {}, {})


def move_mask(mask, motion):
    """Returns a mask as SciPy moves it, with -1 where a pixel blends classes or comes from outside."""
    y, x = (np.indices(mask.shape) + 0.5) / np.reshape(mask.shape, (2, 1, 1))
    right, down = np.tensordot(motion, [x, y, np.ones_like(x)], 1)
    places = [(y + down) * mask.shape[0] - 0.5, (x + right) * mask.shape[1] - 0.5]
    shares = [
        map_coordinates(1.0 * (mask == n), places, order=1, mode="grid-constant")
        for n in range(mask.max() + 1)
    ]
    return np.where(np.max(shares, axis=0) > 0.999, np.argmax(shares, axis=0), -1)


def fall_in_iou(now, before, truth):
    """Returns the most by which the IoU of a class has fallen, over the pixels that count."""

    def iou(mask, number):
        given, true = mask[truth >= 0] == number, truth[truth >= 0] == number
        return (given & true).sum() / (given | true).sum() if (given | true).any() else 1

    return max(iou(before, number) - iou(now, number) for number in {*np.unique(now), *np.unique(before)})


def box_iou(a, b):
    shared = np.prod(np.clip(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0, None))
    return shared / max(np.prod(a[2:4] - a[:2]) + np.prod(b[2:4] - b[:2]) - shared, 1e-9)


def boxes_differ(found, expected):
    """Tells whether a row (box, confidence, class) of either table has no match in the other."""

    def is_matched(box, others):
        return any(box[5] == other[5] and box_iou(box, other) >= 0.5 for other in others)

    return not (all(is_matched(b, expected) for b in found) and all(is_matched(b, found) for b in expected))
