"""How a geometric change has moved an image, so that its mask or boxes can follow.

Places count in shares of the width and the height, from the top left corner. The place (x, y) of the changed
image shows what the seed has at (x, y) + motion · (x, y, 1). So a motion of zeros moves nothing.
"""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

Motion = Float[Any, "b 2 3"]
Places = Float[Array, "b places"]


def make_still(rows: int) -> Motion:
    return np.zeros((rows, 2, 3), np.float32)


def to_seed(motion: Motion, x: Places, y: Places) -> tuple[Places, Places]:
    """Returns the places of the seed that these places of the changed image show."""
    right, down = (row[:, :1] * x + row[:, 1:2] * y + row[:, 2:] for row in (motion[:, 0], motion[:, 1]))
    return x + right, y + down


def from_seed(motion: Motion, x: Places, y: Places) -> tuple[Places, Places]:
    """Returns the places of the changed image that show these places of the seed."""
    (a, b, right), (c, d, down) = motion.transpose(1, 2, 0)[..., None]
    x, y, determinant = x - right, y - down, (1 + a) * (1 + d) - b * c
    return ((1 + d) * x - b * y) / determinant, ((1 + a) * y - c * x) / determinant
