"""Shows one finding on a page, beside its seed and their difference."""

from typing import Any

import numpy as np

from jaxcov.core.domain import AUDIO, IMAGE, TEXT
from jaxcov.core.terminal import format_count
from jaxcov.data.readers.sound import wav_bytes
from jaxcov.planning.inputs import Inputs
from jaxcov.reporting import sheet
from jaxcov.reporting.html.page import Example, Marked, Table, embed_image, uri
from jaxcov.reporting.listing import diff_texts, diff_tokens
from jaxcov.reporting.pictures import draw_answer
from jaxcov.reporting.showing import describe_answers
from jaxcov.store.folder import Part

_TITLES = "seed", "finding", "difference"
_SMALL_SIDE, _LARGE_SIDE = 108, 168


def _encode_sounds(inputs: Inputs, seed: np.ndarray, x: np.ndarray) -> list[str]:
    """Returns URIs of the seed, the finding and their difference, which keeps its loudness."""
    moved = x.astype(float) - seed
    moved = moved if x.dtype.kind == "f" else moved.clip(-(2**15), 2**15 - 1).astype(np.int16)
    rate = inputs.data.sample_rate
    return [uri("audio/wav", wav_bytes(sound, rate)) if rate else "" for sound in (seed, x, moved)]


def _draw_change(inputs: Inputs, seed: np.ndarray, x: np.ndarray) -> list[Any]:
    domain = inputs.inferred.domain
    if domain.kind == TEXT:
        return [Marked(list(diff_tokens(seed, x, inputs.models[0].vocabulary, domain.padding)))]
    if domain.kind == AUDIO:
        drawn = sheet.draw_waveforms(inputs, seed, x)
        return list(map(embed_image, drawn, _TITLES, _encode_sounds(inputs, seed, x)))
    if domain.kind == IMAGE:
        side = _SMALL_SIDE if max(domain.shape[:2]) <= _SMALL_SIDE else _LARGE_SIDE
        return list(map(embed_image, sheet.draw_images(inputs, seed, x, side), _TITLES))
    rows, others = sheet.list_changed_features(inputs, seed, x)
    if others:
        rows.append([f"and {others:,} more", "", "", ""])
    return [Table(["feature", *_TITLES], rows)]


def format_distance(inputs: Inputs | None, distance: float) -> str:
    if inputs and inputs.inferred.domain.kind == TEXT:
        return format_count(int(distance), "edit")
    return f"{distance:,.0f}" if distance >= 1000 else f"{distance:.3g}"


def make_example(inputs: Inputs, names: list[str], finding: Part, answers: str = "") -> Example:
    """Shows a finding. `answers` takes the place of the usual words for what was expected and given."""
    row, (expected, *got) = (
        int(finding["seed_row"][0]) - inputs.data.first_row,
        describe_answers(inputs, finding, 0),
    )
    said = got[0] if len(got) == 1 else ", ".join(map(" from ".join, zip(got, names, strict=True)))
    change = format_distance(inputs, finding["distance"][0])
    if "l0" in finding:
        change = f"{format_count(int(finding['l0'][0]), 'value')} changed by up to {change}"
    if inputs.inferred.domain.kind not in (IMAGE, AUDIO, TEXT):
        # Its table has each change in the data's units.
        change = f"{format_count(int(finding['l0'][0]), 'value')} changed"
    detail = [finding[name][0] for name in ("detail", "mutation") if name in finding and finding[name][0]]
    answers = answers or f"expected {expected}, got {said}"
    sizes = [] if "text" in finding else [change]  # one typo may change several subwords
    caption = "; ".join([f"{inputs.data.describe_row(row)}: {answers}", *detail, *sizes])
    seed = inputs.data.take(np.array([row]))
    if "text" in finding:
        shown: list[Any] = [Marked(list(diff_texts(finding["seed_text"][0], finding["text"][0])))]
    else:
        shown = _draw_change(inputs, seed, finding["x"])
    return Example(caption, draw_answer(inputs, finding, shown))
