"""The contact sheet: for some findings, the seed, the finding, their difference and each model's answer."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from jaxcov.data.domain import AUDIO, IMAGE
from jaxcov.files import writing
from jaxcov.runs.folder import Part
from jaxcov.runs.plan import Plan
from jaxcov.search.settlement import NOT_FINITE

MOST_FINDINGS = 16

_COLUMNS = 2
_SIDE, _GAP, _LINE, _TEXT_WIDTH = 112, 10, 16, 230
_INK, _FAINT, _RED = (20, 20, 20), (110, 110, 110), (200, 30, 30)
_LISTED_CHANGES = 6
_WAVE_WIDTH, _WAVE_HEIGHT = 240, 65

Write = Callable[..., None]  # (x, y, text, colour, width)
Answers = Callable[[int], Sequence[str]]  # of the finding in that place: the expected one, then each model's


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


def _waveform(sound: Float[np.ndarray, " samples"], peak: float, colour: tuple[int, int, int]) -> Image.Image:
    """Each column spans the least and the greatest of its samples, so that no click is lost."""
    heights = ((1 - sound / (peak or 1)) * (_WAVE_HEIGHT - 1) / 2).round()
    starts, rows = np.arange(_WAVE_WIDTH) * len(sound) // _WAVE_WIDTH, np.arange(_WAVE_HEIGHT)[:, None]
    inked = (np.minimum.reduceat(heights, starts) <= rows) & (rows <= np.maximum.reduceat(heights, starts))
    return Image.fromarray(np.where(inked[..., None], colour, 255).astype(np.uint8))


def _waveforms(plan: Plan, seed: np.ndarray, x: np.ndarray) -> list[Image.Image]:
    """Up to the end of the longer clip. The two share a scale, and their difference has its own."""
    domain = plan.search.domain
    both = np.nan_to_num(domain.arranged(np.concatenate([seed, x])).astype(float))
    before, after = both = both[:, : max(domain.real(both).sum(axis=1).max(), 1)]
    clips = [_waveform(clip, np.abs(both).max(), _INK) for clip in both]
    return [*clips, _waveform(after - before, np.abs(after - before).max(), _RED)]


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


def _told(findings: Part, index: int, answers: Answers | None) -> tuple[Sequence[str], list[bool]]:
    """The expected answer and then each model's, and which models are at fault."""
    expected, got = findings["expected"][index], findings["got"][index]
    told = answers(index) if answers else [_answer(value) for value in (expected, *got)]
    if got.dtype.kind == "i":
        return told, [answer != told[0] for answer in told[1:]]
    return told, [model == findings["odd_model"][index] for model in range(len(got))]


def write_sheet(path: Path, plan: Plan, findings: Part, answers: Answers | None = None) -> None:
    """Without `answers`, they are shown as the numbers that are stored."""
    count, kind = min(len(findings["x"]), MOST_FINDINGS), plan.search.domain.kind
    draw = {IMAGE: _pictures, AUDIO: _waveforms}.get(kind)
    # Sounds and their transcripts are wide, so each has a row of the sheet to itself.
    across, down, text_width, columns = (
        (_WAVE_WIDTH, _WAVE_HEIGHT, 2 * _TEXT_WIDTH, 1)
        if kind == AUDIO
        else (_SIDE, _SIDE, _TEXT_WIDTH, min(count, _COLUMNS))
    )
    width, height = 3 * (across + _GAP) + text_width, max(down, (len(plan.names) + 3) * _LINE) + _GAP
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
        seed = plan.data.take(np.array([row - plan.data.first_row]))
        for offset, title in titles.items() if index < columns else ():
            write(left + offset, _GAP, title, _FAINT)
        if draw:
            for offset, picture in zip(titles, draw(plan, seed, x), strict=True):
                sheet.paste(picture, (left + offset, top))
                pen.rectangle(
                    (left + offset - 1, top - 1, left + offset + picture.width, top + picture.height),
                    outline=_FAINT,
                )
        else:
            _list_changes(plan, seed, x, write, left, top)
        left += 3 * (across + _GAP)
        (expected, *got), odd = _told(findings, index, answers)
        write(left, top, f"row {row}, expected {expected}")
        for model, name in enumerate(plan.names):
            write(left, top + (model + 1) * _LINE, f"{name}: {got[model]}", _RED if odd[model] else _INK)
        remark = "; an output is not finite" * (findings["kind"][index] == NOT_FINITE)
        write(
            left,
            top + (len(plan.names) + 1) * _LINE,
            f"largest change {findings['distance'][index]:.3g}{remark}",
            _FAINT,
        )
    with writing(path) as partial:
        sheet.save(partial, "PNG", compress_level=1)
