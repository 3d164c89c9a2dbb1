"""Shows the expected boxes and the model's over a finding."""

from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from jaxcov.core.task_names import CROWD
from jaxcov.planning.inputs import Inputs
from jaxcov.reporting.html.page import embed_image
from jaxcov.reporting.pictures.overlays import choose_colour, draw_finding
from jaxcov.reporting.showing import read_answers
from jaxcov.store.folder import Part
from jaxcov.tasks.vision import ObjectDetection


def _draw_boxes(
    task: ObjectDetection, image: Image.Image, table: Float[np.ndarray, "boxes 6"], fault: Any, names: Any
) -> Image.Image:
    """Draws the boxes that are reported, and around the one at `fault` a red frame."""
    shown, zoom = image.copy(), np.tile(np.divide(image.size, task.image[::-1]), 2)
    pen, font = ImageDraw.Draw(shown), ImageFont.load_default(11)
    if fault is not None:
        corners = np.sort((fault[:4] * zoom).reshape(2, 2), axis=0) + np.array([[-3], [3]])
        pen.rectangle(corners.ravel().tolist(), outline="red", width=3)
    for row in table[(table[:, 4] >= task.confidence) & np.isfinite(table).all(axis=1)][::-1]:
        label, corners = int(row[5]), np.sort((row[:4] * zoom).reshape(2, 2), axis=0).ravel().tolist()
        name, colour = (
            ("crowd", (190,) * 3) if label == CROWD else (task.name_class(label, names), choose_colour(label))
        )
        text = " ".join(name.split())[:24] + ("" if row[4] == 1 else f" {row[4]:.2f}")
        at = min(corners[0], shown.width - font.getlength(text)), max(corners[1] - 13, 0)
        pen.rectangle(corners, outline=colour, width=2)
        pen.rectangle(pen.textbbox(at, text, font), "black")
        pen.text(at, text, "white", font)
    return shown


def draw(inputs: Inputs, finding: Part, change: list[Any]) -> list[Any]:
    task: Any = inputs.meaning
    image, judged = draw_finding(inputs, finding), read_answers(inputs, finding, 0)[-1]
    each = zip((judged.expected.answer, judged.got), task.find_fault(judged), strict=True)
    drawn = [_draw_boxes(task, image, table, fault, inputs.data.classes) for table, fault in each]
    return [*change, *map(embed_image, drawn, ("expected boxes", "the model's boxes"))]
