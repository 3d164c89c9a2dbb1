"""The images over which masks and boxes are drawn."""

import colorsys

import numpy as np
from PIL import Image

from jaxcov.planning.inputs import Inputs
from jaxcov.reporting.sheet import draw_images
from jaxcov.store.folder import Part

SIDE = 240

Colour = tuple[int, int, int]


def draw_finding(inputs: Inputs, finding: Part) -> Image.Image:
    return draw_images(inputs, finding["x"], finding["x"], SIDE)[0]


def choose_colour(number: int) -> Colour:
    """Returns a class's colour. Steps by the golden ratio keep near numbers far apart in hue."""
    red, green, blue = (
        (np.array(colorsys.hsv_to_rgb((0.53 + 0.618 * number) % 1, 0.85, 1)) * 255).astype(int).tolist()
    )
    return red, green, blue
