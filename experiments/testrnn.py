"""testRNN's targeted generation against random: python -m experiments.testrnn --out=DIR"""

import functools
import sys

from experiments.papers import driver
from experiments.papers.driver import Context, beside_random, estimates
from experiments.papers.recurrent_pairs import gain
from experiments.papers.recurrent_subjects import TESTRNN, subject
from experiments.papers.tables import Measure, Row, Span, Table
from jaxcov.jobs.sweep.results import Result
from jaxcov.store.folder import Run

_TEXT = ("targeted", "random")
# Each with its flag file and ways to make tests.
_SUBJECTS = {
    TESTRNN: ("mnist", (*_TEXT, "gradient")),
    "sst2": ("text", _TEXT),
    "lipophilicity": ("text", _TEXT),
}
_CRITERIA = {"boundary": "BC", "stepwise": "SC", "temporal": "TC"}
_METRICS = (*_CRITERIA, "adversary_rate")
_ABOVE_ZERO = Span(sys.float_info.epsilon)
_MEASURES = [Measure(name, ".1%") for name in (*_CRITERIA.values(), "adversary rate")]


def _coverage(run: Run) -> dict[str, float]:
    """By the criteria's names, whatever a flag file sets in them."""
    return {result["criterion"].partition(":")[0]: result["value"] for result in run.summary["coverage"]}


@functools.cache
def _points(context: Context) -> dict[tuple[str, str], dict[str, Result]]:
    """By subject and number of tests, then by generation."""
    points, budgets = {}, context.sized((252,), *[(2_000, 20_000)] * 2)
    for name in context.sized((TESTRNN,), tuple(_SUBJECTS), tuple(_SUBJECTS)):
        file, ways = _SUBJECTS[name]
        base, ways = subject(context, name) | context.flags(file), context.sized(_TEXT, ways, ways)
        grid = {"generation": ways, "evaluations": budgets}
        sweep = context.sweep(name, base, grid, repeats=context.sized(1, 3, 10), metrics=_coverage)
        for tests in budgets:
            points[name, f"{tests:,}"] = {way: sweep.at(generation=way, evaluations=tests) for way in ways}
    return points


def _generation(context: Context) -> Table:
    rows = [
        row
        for key, points in _points(context).items()
        for row in beside_random(key, points, (*_METRICS, "failing_seeds"), stand_in=key[0] != TESTRNN)
    ]
    about = (
        "Boundary, step-wise and temporal coverage, and the share of tests that fail. The 2020 preprint "
        "makes 2,000 tests from 500 seeds; its tables' values are not known to us."
    )
    columns, measures = ("BoundModel", "Tests", "Generation"), [*_MEASURES, Measure("failing seeds")]
    return Table("Coverage and adversary rate", about, columns, measures, rows, "Random")


def _gains(context: Context) -> Table:
    rows = [
        Row(
            key,
            [gain(points["targeted"], points["random"], metric) for metric in _METRICS],
            [_ABOVE_ZERO] * len(_METRICS),
            stand_in=key[0] != TESTRNN,
        )
        for key, points in _points(context).items()
    ]
    about = (
        "Differences of the same runs, in percentage points. The preprint reports that targeted mutation "
        "beats random in coverage and in adversarial tests, so only the sign is compared, and a tie fails."
    )
    return Table("Targeted less random", about, ("BoundModel", "Tests"), _MEASURES, rows)


def _log(context: Context) -> Table:
    ways = context.sized(("gradient",), *[("gradient", "random")] * 2)
    base, repeats = subject(context, TESTRNN) | context.flags("log"), context.sized(1, 3, 10)
    sweep = context.sweep("log", base, {"generation": ways}, repeats=repeats, metrics=_coverage)
    ours, *random = (estimates(point, "cell", "gate", "sequence", "adversary_rate") for point in sweep.points)
    row = Row(
        (TESTRNN, "gradient"),
        ours,
        (0.714, 0.893, 0.562, 0.274),
        random[0] if random else (),
        cause="cause not found; the log records neither thresholds nor seeds",
    )
    about = (
        "Cell, gate and sequence coverage of 252 tests, beside the log that comes with the 2019 program. The "
        "thresholds, the window, the distance and the radius are that program's."
    )
    measures = [Measure(name, ".1%") for name in ("CC", "GC", "SQ", "adversary rate")]
    return Table("The 2019 criteria", about, ("BoundModel", "Generation"), measures, [row], "Random")


TABLES = {"generation": _generation, "gains": _gains, "log": _log}
main = functools.partial(driver.main, "testrnn", "testRNN", TABLES)

if __name__ == "__main__":
    sys.exit(main())
