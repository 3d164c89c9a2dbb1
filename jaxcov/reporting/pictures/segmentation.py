"""Shows the expected mask and the model's over a finding, and the pixels that have turned wrong."""

from typing import Any

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image, ImageDraw, ImageFont

from jaxcov.planning.inputs import Inputs
from jaxcov.reporting.html.page import embed_image
from jaxcov.reporting.pictures.overlays import choose_colour, draw_finding
from jaxcov.reporting.showing import read_answers
from jaxcov.store.folder import Part
from jaxcov.tasks.vision import Segmentation
from jaxcov.tasks.vision.masks import IGNORED

_LINE, _NAMED_CLASSES = 15, 6
_WRONG = (255, 0, 60, 230)


def _overlay(task: Segmentation, image: Image.Image, colours: UInt8[np.ndarray, "h w 4"]) -> Image.Image:
    width, height = (np.array(image.size) * task.extent[::-1]).round().astype(int).tolist()
    layer, shown = Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST), image.copy()
    shown.paste(layer, ((image.width - width) // 2, (image.height - height) // 2), layer)
    return shown


def _draw_mask(
    task: Segmentation, image: Image.Image, mask: Int[np.ndarray, "h w"], names: Any
) -> Image.Image:
    """Draws a mask in its classes' colours, with a key to the largest below it."""
    palette = np.array([*((*choose_colour(n), 150) for n in range(task.classes)), (0, 0, 0, 255)], np.uint8)
    palette[0, 3] = 60  # mostly the background
    counts = np.bincount(mask[mask != IGNORED], minlength=task.classes)
    key = [
        (number, task.name_class(number, names)) for number in np.argsort(-counts).tolist() if counts[number]
    ]
    key = key[:_NAMED_CLASSES] + ([(IGNORED, "does not count")] if (mask == IGNORED).any() else [])
    shown = Image.new("RGB", (image.width, image.height + _LINE * (len(key) + 1) // 2 + _LINE // 2), "white")
    shown.paste(_overlay(task, image, palette[mask]))
    pen, font = ImageDraw.Draw(shown), ImageFont.load_default(12)
    for place, (number, name) in enumerate(key):
        left, top = place % 2 * image.width // 2, image.height + 2 + place // 2 * _LINE
        pen.rectangle((left, top + 2, left + 10, top + 12), tuple(palette[number, :3].tolist()))
        pen.text((left + 14, top), " ".join(name.split())[:20], "black", font)
    return shown


def draw(inputs: Inputs, finding: Part, change: list[Any]) -> list[Any]:
    task: Any = inputs.meaning
    image, judged = draw_finding(inputs, finding), read_answers(inputs, finding, 0)[-1]
    (truth, own, _), names = judged.expected, inputs.data.classes
    turned = (judged.got != truth) & (judged.got != own) & (truth != IGNORED)
    wrong = _overlay(
        task,
        image.convert("L").convert("RGB"),
        np.outer(turned, _WRONG).astype(np.uint8).reshape(*turned.shape, 4),
    )
    return [
        *change,
        embed_image(_draw_mask(task, image, truth, names), "expected mask"),
        embed_image(_draw_mask(task, image, judged.got, names), "the model's mask"),
        embed_image(wrong, "newly wrong"),
    ]
