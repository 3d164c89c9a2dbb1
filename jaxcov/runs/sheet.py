"""The contact sheet: for some findings, the seed, the finding, their difference and each model's answer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from jaxcov.data.domain import IMAGE
from jaxcov.files import writing
from jaxcov.runs.folder import Part
from jaxcov.runs.plan import Plan
from jaxcov.search.settlement import NOT_FINITE

MOST_FINDINGS = 16

_COLUMNS = 2
_SIDE, _GAP, _LINE, _TEXT_WIDTH = 112, 10, 16, 230
_INK, _FAINT, _RED = (20, 20, 20), (110, 110, 110), (200, 30, 30)
_LISTED_CHANGES = 6

Write = Callable[..., None]  # (x, y, text, colour, width)


def _picture(values: Float[np.ndarray, "h w 3"]) -> Image.Image:
    image = Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8))
    zoom = _SIDE / max(image.size)
    size = (max(1, round(image.width * zoom)), max(1, round(image.height * zoom)))
    return image.resize(size, Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX)


def _pictures(plan: Plan, seed: np.ndarray, x: np.ndarray) -> list[Image.Image]:
    domain = plan.search.domain
    before, after = ((domain.arranged(v).reshape(domain.shape) - domain.low) / domain.span for v in (seed, x))
    # Red is brighter and blue darker, at full strength for the largest change.
    moved = after - before
    moved = np.take_along_axis(moved, np.abs(moved).argmax(axis=2, keepdims=True), axis=2)
    moved = moved / (np.abs(moved).max() or 1)
    difference = 1 - np.concatenate([(-moved).clip(0), np.abs(moved), moved.clip(0)], axis=2)
    shown = [
        v if v.shape[2] == 3 else v.mean(axis=2, keepdims=True).repeat(3, axis=2) for v in (before, after)
    ]
    return list(map(_picture, (*shown, difference)))


def _list_changes(plan: Plan, seed: np.ndarray, x: np.ndarray, write: Write, left: int, top: int) -> None:
    domain, names = plan.search.domain, plan.inferred.features or ()
    moved = domain.difference(seed, x)[0]
    changed = np.flatnonzero(moved)
    largest = changed[np.argsort(-np.abs(moved / domain.unit)[changed], kind="stable")[:_LISTED_CHANGES]]
    for line, feature in enumerate(largest):
        y = top + line * _LINE
        write(left, y, names[feature], width=165)
        for column, value in enumerate((seed[0, feature], x[0, feature])):
            write(left + 170 + 62 * column, y, f"{float(value):.4g}", width=60)
        write(left + 294, y, f"{moved[feature]:+.4g}", _RED, 66)
    if len(changed) > len(largest):
        write(left, top + len(largest) * _LINE, f"and {len(changed) - len(largest):,} more", _FAINT)


def _answer(value: Any) -> str:
    return " ".join(
        f"{number:.3g}" if isinstance(number, float) else str(number) for number in np.ravel(value).tolist()
    )


def write_sheet(path: Path, plan: Plan, findings: Part) -> None:
    count, is_image = min(len(findings["x"]), MOST_FINDINGS), plan.search.domain.kind == IMAGE
    width, height = 3 * (_SIDE + _GAP) + _TEXT_WIDTH, max(_SIDE, (len(plan.names) + 3) * _LINE) + _GAP
    columns = min(count, _COLUMNS)
    sheet = Image.new(
        "RGB", (_GAP + columns * width, _LINE + 2 * _GAP + -(-count // columns) * height), "white"
    )
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)

    def write(
        x: int, y: int, text: str, colour: tuple[int, int, int] = _INK, width: int = _TEXT_WIDTH - _GAP
    ) -> None:
        text = " ".join(text.split())[-200:]
        while len(text) * 13 > width and font.getlength(text) > width:
            text = "..." + text[4:]  # names that share a prefix differ at the end
        pen.text((x, y), text, colour, font)

    titles = dict(
        zip(
            (0, _SIDE + _GAP, 2 * (_SIDE + _GAP)) if is_image else (170, 232, 294),
            ("seed", "finding", "difference"),
            strict=True,
        )
    )
    for index in range(count):
        left, top = _GAP + index % columns * width, _LINE + 2 * _GAP + index // columns * height
        row, x = int(findings["seed_row"][index]), findings["x"][index : index + 1]
        seed = plan.data.take(np.array([row - plan.data.first_row]))
        for offset, title in titles.items() if index < columns else ():
            write(left + offset, _GAP, title, _FAINT)
        if is_image:
            for offset, picture in zip(titles, _pictures(plan, seed, x), strict=True):
                sheet.paste(picture, (left + offset, top))
                pen.rectangle(
                    (left + offset - 1, top - 1, left + offset + picture.width, top + picture.height),
                    outline=_FAINT,
                )
        else:
            _list_changes(plan, seed, x, write, left, top)
        left += 3 * (_SIDE + _GAP)
        expected, got = findings["expected"][index], findings["got"][index]
        write(left, top, f"row {row}, expected {_answer(expected)}")
        for model, name in enumerate(plan.names):
            odd = got[model] != expected if got.dtype.kind == "i" else model == findings["odd_model"][index]
            write(left, top + (model + 1) * _LINE, f"{name}: {_answer(got[model])}", _RED if odd else _INK)
        kind = "; an output is not finite" * (findings["kind"][index] == NOT_FINITE)
        write(
            left,
            top + (len(plan.names) + 1) * _LINE,
            f"largest change {findings['distance'][index]:.3g}{kind}",
            _FAINT,
        )
    with writing(path) as partial:
        sheet.save(partial, "PNG", compress_level=1)
