"""Shows which row of the data lies nearest to a seed, and which to its finding."""

from typing import Any

import numpy as np

from jaxcov.core.domain import IMAGE, TEXT
from jaxcov.planning.inputs import Inputs
from jaxcov.reporting.html.page import Table, embed_image
from jaxcov.reporting.listing import mark_changes
from jaxcov.reporting.sheet import draw_images
from jaxcov.reporting.showing import read_answers
from jaxcov.store.folder import Part


def _describe(inputs: Inputs, row: int) -> str:
    data, domain = inputs.data, inputs.inferred.domain
    name = data.describe_row(row)
    if data.y is not None and data.y.size == len(data):
        label = data.y[row].item()
        name += f", label {data.classes[int(label)] if data.classes else f'{label:g}'}"
    if domain.kind != TEXT:
        return name
    (tokens,) = data.take(np.array([row]))
    return f"{name}: {mark_changes(tokens, tokens, inputs.models[0].vocabulary, domain.padding)}"


def draw(inputs: Inputs, finding: Part, change: list[Any]) -> list[Any]:
    judged, gallery = read_answers(inputs, finding, 0)[-1], inputs.calibration
    if not (gallery.rows != judged.row).any():
        return change
    vectors = np.stack([judged.expected.answer, judged.got])
    distances, pictures = gallery.measure_distances(vectors).clip(0), []
    rows = [["the seed", _describe(inputs, judged.row), "0", f"{max(1 - vectors[0] @ vectors[1], 0):.3g}"]]
    old, new = (gallery.find_nearest(vector, judged.row) for vector in vectors)
    roles = {old: "old and new neighbour"} if old == new else {old: "old neighbour", new: "new neighbour"}
    for place, role in roles.items():
        row = int(gallery.rows[place])
        rows.append([role, _describe(inputs, row), *(f"{each:.3g}" for each in distances[:, place])])
        if inputs.inferred.domain.kind == IMAGE:
            x = inputs.data.take(np.array([row]))
            pictures.append(embed_image(draw_images(inputs, x, x)[0], role))
    return [*change, *pictures, Table(["cosine distance", "", "from the seed", "from the finding"], rows, 2)]
