"""What a sweep says at its end."""

from collections.abc import Sequence

from jaxcov.core.terminal import Terminal, format_count
from jaxcov.jobs.sweep.grid import Point
from jaxcov.jobs.sweep.results import RESULTS, Estimate, Sweep

_SHOWN = 50  # points


def _format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    spread = "" if estimate.ci_high is None else f" ± {estimate.ci_high - estimate.mean:,.4g}"
    return f"{estimate.mean:,.6g}{spread}"


def _find_duplicates(sweep: Sweep) -> tuple[Point, Point] | None:
    """Finds two points whose runs had the same settings in force, as when a method ignores a flag."""
    seen: dict[str, Point] = {}
    for result in sweep.points:
        if run := result.outcomes[0].run:
            point = Point(result.labels, {})
            made = [run.summary[k] for k in ("method", "settings", "models", "data")]
            if (first := seen.setdefault(repr(made), point)) is not point:
                return first, point
    return None


def print_results(terminal: Terminal, sweep: Sweep, metrics: Sequence[str], missing: Sequence[str]) -> None:
    rows = (
        [
            *point.labels.values(),
            sum(bool(each.run) for each in point.outcomes),
            *map(_format_estimate, map(point.estimates.get, metrics)),
        ]
        for point in sweep.points[:_SHOWN]
    )
    terminal.say()
    terminal.table([*sweep.axes, "runs", *metrics], rows, len(sweep.axes))
    if len(sweep.points) > _SHOWN:
        terminal.say(f"... and {format_count(len(sweep.points) - _SHOWN, 'more point')}")
    if len(sweep.points[0].outcomes) > 1:
        terminal.say(f"Means ± half their {100 * sweep.confidence:g}% confidence intervals")
    for metric in missing:
        terminal.say(f"No run has the metric {metric!r} to plot; {RESULTS} lists those there are")
    if pair := _find_duplicates(sweep):
        terminal.say(f"The same settings were in force at {pair[0]} as at {pair[1]}")
    terminal.say(f"Saved in {sweep.path}")
