"""Plots the channel that a finding changes most, and the forecast that suffers most."""

from typing import Any

import numpy as np

from jaxcov.core.domain import SERIES
from jaxcov.planning.inputs import Inputs
from jaxcov.reporting.html.page import embed_figure
from jaxcov.reporting.showing import read_answers
from jaxcov.store.folder import Part
from jaxcov.tasks.forecast import Forecast

_SEED, _FINDING, _TRUTH = "#2f6fbd", "#cf222e", "#1c2128"


def _plot(axes: Any, title: str, lines: list[tuple[np.ndarray, str, str]], first_step: int) -> None:
    for values, label, colour in lines:
        steps, marker = first_step + np.arange(len(values)), "." if len(values) < 30 else ""
        axes.plot(steps, values, ":" if colour == _TRUTH else "-", c=colour, label=label, lw=1, marker=marker)
    axes.set_title(title[:60], fontsize=9, parse_math=False)
    axes.tick_params(labelsize=8)
    axes.locator_params("x", integer=True, nbins=5)
    axes.spines[["top", "right"]].set_visible(False)


def draw(inputs: Inputs, finding: Part, change: list[Any]) -> list[Any]:
    from matplotlib.figure import Figure  # slow to import

    task, domain, judged = inputs.meaning, inputs.inferred.domain, read_answers(inputs, finding, 0)[-1]
    if domain.kind != SERIES or not isinstance(task, Forecast):
        return change
    seed = inputs.data.take(np.array([judged.row]))
    before, after, spread = (
        np.moveaxis(np.reshape(values, domain.shape[:2]), domain.channel_axis, 0)
        for values in (seed, finding["x"], np.broadcast_to(domain.spread, domain.size))
    )
    changed = int(np.square((after - before) / np.where(spread > 0, spread, np.inf)).sum(axis=1).argmax())
    name = inputs.data.channels[changed] if inputs.data.channels else f"channel {changed}"
    figure = Figure((7.2, 2.1), layout="constrained")
    past, future = figure.subplots(1, 2)
    both = [(after[changed], "finding", _FINDING), (before[changed], "seed", _SEED)]
    _plot(past, f"Input: {name}", both, 1 - before.shape[1])
    channel, (answer, baseline, scales) = task.find_worst_channel(judged)[0], judged.expected
    places = scales.places[:, channel]
    lines = [(judged.got[places], "finding", _FINDING), (baseline[places], "seed", _SEED)]
    lines += [] if inputs.data.y is None else [(answer[places], "what followed", _TRUTH)]
    _plot(future, f"Forecast: {task.name_channel(judged, channel)}", lines, 1)
    future.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return [embed_figure(figure, "steps from the last reading")]
