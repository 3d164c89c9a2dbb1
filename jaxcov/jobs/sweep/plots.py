"""The picture of a sweep: a column for each metric, one axis along x, and the others as lines."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jaxcov.core.files import as_number, writing
from jaxcov.core.terminal import printable
from jaxcov.jobs.sweep.results import Result, Sweep

PLOT = "results.png"

_LINES, _ROWS, _TICKS = 8, 6, 24  # at most: in a row of panels, rows, and named ticks


def _format_label(text: str, width: int = 40) -> str:
    """Shortens a text, and escapes it so that Matplotlib never reads it as mathematics."""
    text = printable(text)
    return (text if len(text) <= width else f"{text[: width // 3]}…{text[-2 * width // 3 :]}").replace(
        "$", r"\$"
    )


def _numbers(texts: Sequence[str]) -> list[float] | None:
    values = [value for value in map(as_number, texts) if value is not None and math.isfinite(value)]
    return values if len(values) == len(texts) > 1 else None


def _choose_x_axis(sweep: Sweep) -> tuple[str, list[str]]:
    """Chooses the axis for x, and returns it with its labels: numbers before names, and then the longest."""
    labels = {axis: list(dict.fromkeys(point.labels[axis] for point in sweep.points)) for axis in sweep.axes}
    return max(labels.items(), key=lambda item: (bool(_numbers(item[1])), len(item[1])), default=("", [""]))


def _draw_panel(
    axes: Any, metric: str, axis: str, ticks: list[str], lines: Sequence[list[Result]]
) -> list[Any]:
    numbers, drawn = _numbers(ticks), []
    places = dict(zip(ticks, numbers or range(len(ticks)), strict=True))
    for index, points in enumerate(lines):
        shift = 0 if numbers else (index - (len(lines) - 1) / 2) * 0.6 / len(lines)
        placed = sorted(
            ((places[p.labels.get(axis, "")] + shift, p) for p in points), key=lambda pair: pair[0]
        )
        found = [point.estimates.get(metric) for _, point in placed]
        means = [each.mean if each else math.nan for each in found]
        spreads = [
            each.ci_high - each.mean if each and each.ci_high is not None else math.nan for each in found
        ]
        style = {"fmt": "o-" if numbers else "o", "color": f"C{index}", "capsize": 3, "markersize": 4}
        drawn.append(axes.errorbar([x for x, _ in placed], means, spreads, **style))
        singles = [(x, run.values[metric]) for x, p in placed for run in p.outcomes if metric in run.values]
        if singles:
            axes.plot(*zip(*singles, strict=True), ".", color=f"C{index}", alpha=0.3)
    if not numbers:
        named = ticks[:: math.ceil(len(ticks) / _TICKS)]
        slant = {"rotation": 30, "ha": "right"} if sum(map(len, named)) > 36 else {}
        axes.set_xticks(
            [places[tick] for tick in named], [_format_label(tick, 24) for tick in named], **slant
        )
        axes.set_xlim(-0.5, len(ticks) - 0.5)
    elif min(numbers) > 0 and max(numbers) >= 50 * min(numbers):
        axes.set_xscale("log")
    axes.set(title=_format_label(metric), xlabel=_format_label(axis))
    return drawn


def write_plot(sweep: Sweep, metrics: Sequence[str]) -> None:
    from matplotlib.figure import Figure  # slow to import

    (axis, ticks), lines = _choose_x_axis(sweep), defaultdict(list)
    varying = [
        name for name in sweep.axes if name != axis and len({p.labels[name] for p in sweep.points}) > 1
    ]
    for point in sweep.points:
        lines[tuple(point.labels[name] for name in varying)].append(point)
    names = list(lines)
    rows = [names[first : first + _LINES] for first in range(0, min(len(names), _LINES * _ROWS), _LINES)]
    figure = Figure((4 * len(metrics) + (3 if varying else 1), 3.4 * len(rows) + 0.4), layout="constrained")
    for row, panels in zip(
        rows, figure.subplots(len(rows), len(metrics), squeeze=False, sharey="col"), strict=True
    ):
        for metric, axes in zip(metrics, panels, strict=True):
            drawn = _draw_panel(axes, metric, axis, ticks, [lines[name] for name in row])
        if varying:
            legend, title = (
                [_format_label(", ".join(name)) for name in row],
                _format_label(", ".join(varying)),
            )
            axes.legend(drawn, legend, title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    cut = f"; the first {_LINES * _ROWS} of {len(names):,} lines" if len(names) > _LINES * _ROWS else ""
    if len(sweep.points[0].outcomes) > 1 or cut:
        note = f"Means with {100 * sweep.confidence:g}% intervals, and single runs as pale dots{cut}"
        figure.supxlabel(note, fontsize="small")
    with writing(sweep.path / PLOT) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it shows as a box
        figure.savefig(partial, format="png", pil_kwargs={"compress_level": 1})
