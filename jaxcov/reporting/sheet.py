"""Draws the contact sheet: some findings with their seeds, their differences and each model's answer."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from jaxcov.core.domain import AUDIO, IMAGE
from jaxcov.core.files import writing
from jaxcov.planning.inputs import Inputs
from jaxcov.search.confirmation import NOT_FINITE
from jaxcov.store.folder import Part

MOST_FINDINGS = 16

_COLUMNS = 2
_SIDE, _GAP, _LINE, _TEXT_WIDTH = 112, 10, 16, 230
_INK, _FAINT, _RED = (20, 20, 20), (110, 110, 110), (200, 30, 30)
_LISTED_CHANGES = 6
_CHANGE_COLUMNS = (0, _INK, 165), (170, _INK, 60), (232, _INK, 60), (294, _RED, 66)
_WAVE_WIDTH, _WAVE_HEIGHT = 240, 65

Write = Callable[..., None]  # (x, y, text, colour, width)
Answers = Callable[[int], Sequence[str]]  # of the finding in that place: the expected one, then each model's


def _to_image(values: Float[np.ndarray, "h w 3"], side: int) -> Image.Image:
    image = Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8))
    zoom = side / max(image.size)
    size = (max(1, round(image.width * zoom)), max(1, round(image.height * zoom)))
    return image.resize(size, Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX)


def draw_images(inputs: Inputs, seed: np.ndarray, x: np.ndarray, side: int = _SIDE) -> list[Image.Image]:
    """Draws one seed, its finding and their difference."""
    domain = inputs.inferred.domain
    before, after = (
        ((domain.arrange(v) - domain.low) / domain.spread).reshape(domain.shape) for v in (seed, x)
    )
    # Red is brighter and blue darker, at full strength for the largest change.
    moved = after - before
    moved = np.take_along_axis(moved, np.abs(moved).argmax(axis=2, keepdims=True), axis=2)
    moved = moved / (np.abs(moved).max() or 1)
    difference = 1 - np.concatenate([(-moved).clip(0), np.abs(moved), moved.clip(0)], axis=2)
    shown = [
        v if v.shape[2] == 3 else v.mean(axis=2, keepdims=True).repeat(3, axis=2) for v in (before, after)
    ]
    return [_to_image(values, side) for values in (*shown, difference)]


def _draw_waveform(
    sound: Float[np.ndarray, " samples"], peak: float, colour: tuple[int, int, int]
) -> Image.Image:
    """Draws a sound. Each column spans the least and the greatest of its samples, so no click is lost."""
    heights = ((1 - sound / (peak or 1)) * (_WAVE_HEIGHT - 1) / 2).round()
    starts, rows = np.arange(_WAVE_WIDTH) * len(sound) // _WAVE_WIDTH, np.arange(_WAVE_HEIGHT)[:, None]
    inked = (np.minimum.reduceat(heights, starts) <= rows) & (rows <= np.maximum.reduceat(heights, starts))
    return Image.fromarray(np.where(inked[..., None], colour, 255).astype(np.uint8))


def draw_waveforms(inputs: Inputs, seed: np.ndarray, x: np.ndarray) -> list[Image.Image]:
    """Draws a seed and its finding on one scale, and their difference on its own, less padding."""
    domain = inputs.inferred.domain
    both = np.nan_to_num(domain.arrange(np.concatenate([seed, x])).astype(float))
    before, after = both = both[:, : max(domain.real(both).sum(axis=1).max(), 1)]
    clips = [_draw_waveform(clip, np.abs(both).max(), _INK) for clip in both]
    return [*clips, _draw_waveform(after - before, np.abs(after - before).max(), _RED)]


def list_changed_features(inputs: Inputs, seed: np.ndarray, x: np.ndarray) -> tuple[list[list[str]], int]:
    """Returns the features that moved most as (name, before, after, change), and how many others did."""
    domain, names = inputs.inferred.domain, inputs.inferred.features or ()
    moved = domain.difference(seed, x)[0]
    changed = np.flatnonzero(moved)
    largest = changed[np.argsort(-np.abs(moved / domain.unit)[changed], kind="stable")[:_LISTED_CHANGES]]
    rows = [[names[i], *(f"{float(v.flat[i]):.4g}" for v in (seed, x)), f"{moved[i]:+.4g}"] for i in largest]
    if form := inputs.data.form:
        for row, i in zip(rows, largest, strict=True):
            row[1:] = form.columns[i].describe_change(seed.flat[i], x.flat[i])
    return rows, len(changed) - len(largest)


def _write_changes(
    inputs: Inputs, seed: np.ndarray, x: np.ndarray, write: Write, left: int, top: int
) -> None:
    rows, others = list_changed_features(inputs, seed, x)
    for line, row in enumerate(rows):
        for text, (offset, colour, width) in zip(row, _CHANGE_COLUMNS, strict=True):
            write(left + offset, top + line * _LINE, text, colour, width)
    if others:
        write(left, top + len(rows) * _LINE, f"and {others:,} more", _FAINT)


def _judge_answers(findings: Part, index: int, answers: Answers) -> tuple[Sequence[str], list[bool]]:
    """Returns the expected answer followed by each model's, and a flag for each model that is at fault."""
    captions, got = answers(index), findings["got"][index]
    if got.dtype.kind == "i":
        return captions, [answer != captions[0] for answer in captions[1:]]
    return captions, [model == findings["odd_model"][index] for model in range(len(got))]


def write_sheet(path: Path, inputs: Inputs, findings: Part, answers: Answers) -> None:
    count, kind = min(len(findings["x"]), MOST_FINDINGS), inputs.inferred.domain.kind
    draw = {IMAGE: draw_images, AUDIO: draw_waveforms}.get(kind)
    # Sounds and their transcripts are wide, so each has a row of the sheet to itself.
    across, down, text_width, columns = (
        (_WAVE_WIDTH, _WAVE_HEIGHT, 2 * _TEXT_WIDTH, 1)
        if kind == AUDIO
        else (_SIDE, _SIDE, _TEXT_WIDTH, min(count, _COLUMNS))
    )
    width, height = 3 * (across + _GAP) + text_width, max(down, (len(inputs.names) + 3) * _LINE) + _GAP
    sheet = Image.new(
        "RGB", (_GAP + columns * width, _LINE + 2 * _GAP + -(-count // columns) * height), "white"
    )
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)

    def write(
        x: int, y: int, text: str, colour: tuple[int, int, int] = _INK, width: int = text_width - _GAP
    ) -> None:
        text = " ".join(text.split())[-200:]
        while len(text) * 13 > width and font.getlength(text) > width:
            text = "..." + text[4:]  # names that share a prefix differ at the end
        pen.text((x, y), text, colour, font)

    titles = dict(
        zip(
            (0, across + _GAP, 2 * (across + _GAP)) if draw else (170, 232, 294),
            ("seed", "finding", "difference"),
            strict=True,
        )
    )
    for index in range(count):
        left, top = _GAP + index % columns * width, _LINE + 2 * _GAP + index // columns * height
        row, x = int(findings["seed_row"][index]), findings["x"][index : index + 1]
        seed = inputs.data.take(np.array([row - inputs.data.first_row]))
        for offset, title in titles.items() if index < columns else ():
            write(left + offset, _GAP, title, _FAINT)
        if draw:
            for offset, picture in zip(titles, draw(inputs, seed, x), strict=True):
                sheet.paste(picture, (left + offset, top))
                pen.rectangle(
                    (left + offset - 1, top - 1, left + offset + picture.width, top + picture.height),
                    outline=_FAINT,
                )
        else:
            _write_changes(inputs, seed, x, write, left, top)
        left += 3 * (across + _GAP)
        (expected, *got), odd = _judge_answers(findings, index, answers)
        write(left, top, f"row {row}, expected {expected}")
        for model, name in enumerate(inputs.names):
            write(left, top + (model + 1) * _LINE, f"{name}: {got[model]}", _RED if odd[model] else _INK)
        remark = "; an output is not finite" if findings["kind"][index] == NOT_FINITE else ""
        write(
            left,
            top + (len(inputs.names) + 1) * _LINE,
            f"largest change {findings['distance'][index]:.3g}{remark}",
            _FAINT,
        )
    with writing(path) as partial:
        sheet.save(partial, "PNG", compress_level=1)
