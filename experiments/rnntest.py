"""RNN-Test's orientations and guides, and retraining: python -m experiments.rnntest --out=DIR"""

import functools
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from experiments.papers import driver
from experiments.papers.driver import Context, estimates
from experiments.papers.recurrent_subjects import TESTRNN, subject
from experiments.papers.rnntest_retraining import retraining
from experiments.papers.tables import Measure, Published, Row, Table
from jaxcov.jobs.sweep.results import Result
from jaxcov.search.gradient.states import ORIENTATIONS
from jaxcov.store.folder import Run

Objective = tuple[str, str]  # an orientation and a guide

_GUIDES: dict[str, dict[str, Any]] = {
    "hidden_state": {},
    "cell_state": {"criterion": "cell_state"},
    "unrolled": {"criterion": "unrolled"},
    "none": {"state_weight": 0},
}
_EVERY = [pair for pair in itertools.product(ORIENTATIONS, _GUIDES) if set(pair) != {"none"}]
_ORIENTED = [(orientation, "hidden_state") for orientation in ORIENTATIONS[:3]]
# Each objective costs a compilation, so small takes a cross through the grid, and the guides alone.
_SOME = [pair for pair in _EVERY if pair in _ORIENTED or pair[0] in ("inconsistency", "none")]
_PUBLISHED: dict[tuple[str, str, str], Sequence[Published]] = {
    ("ptb", "inconsistency", "hidden_state"): (None, 0.5811, None, None),
    ("spelling", "inconsistency", "hidden_state"): (0.7344, None, None, None),
    ("spelling", "inconsistency", "cell_state"): (0.7917, None, None, None),
}
_MEASURES = {
    "adversary_rate": Measure("success rate", ".1%"),
    "perplexity_rise": Measure("rise in perplexity", ".1%"),
    "quality.wer.tests": Measure("WER", ".1%"),
    "evaluations": Measure("evaluations"),
}


def _rise(run: Run) -> dict[str, float]:
    pair = run.summary.get("quality", {}).get("perplexity")
    return {"perplexity_rise": pair["tests"] / pair["seeds"] - 1} if pair else {}


def equal_steps(point: Result) -> int:
    """With which a search that never stops early makes no fewer evaluations. One is of the seed itself."""
    evaluations, seeds = (point.estimates[metric].mean for metric in ("evaluations", "seeds"))
    return max(math.ceil(evaluations / seeds) - 1, 1)


def _rows(context: Context, name: str, objectives: Sequence[Objective]) -> Iterator[Row]:
    file = "mnist" if name == TESTRNN else name
    base = subject(context, name) | context.flags(file)
    sweep = functools.partial(context.sweep, repeats=context.sized(1, 2, 5), metrics=_rise)
    grid = {f"{way} + {guide}": {"orientation": way} | _GUIDES[guide] for way, guide in objectives}
    points = sweep(file, base, {"objective": grid}).points
    steps = sorted(set(map(equal_steps, points)))
    unguided = sweep(f"{file} unguided", base | {"guided": False}, {"steps": steps})
    for objective, point in zip(objectives, points, strict=True):
        yield Row(
            (name, *objective),
            estimates(point, *_MEASURES),
            _PUBLISHED.get((name, *objective), ()),
            estimates(unguided.at(steps=equal_steps(point)), *_MEASURES),
            name != TESTRNN,
        )


def _objectives(context: Context) -> Table:
    tasks = ("ptb", "spelling", "speech")
    chosen = context.sized(
        {"ptb": _EVERY[:1]},
        dict.fromkeys(tasks, _SOME) | {TESTRNN: _ORIENTED},
        dict.fromkeys((*tasks, TESTRNN), _EVERY),
    )
    about = (
        "A changed input succeeds if its perplexity rises by half (`ptb`), a correction is lost "
        "(`spelling`), its word error rate rises (`speech`) or its class changes. Text gets one try, as in "
        "the paper. The baseline has the same seeds and the row's mean evaluations for each, of which it "
        "leaves some unspent where it succeeds. `unrolled` is neuron coverage. 58.11% and 73.44% are from "
        "the 2019 abstract, for an objective not known to us, and 79.17% is from the log that comes with "
        "the program."
    )
    rows = [row for name, objectives in chosen.items() for row in _rows(context, name, objectives)]
    columns = ("BoundModel", "Orientation", "Guide")
    return Table("Orientation and guidance", about, columns, [*_MEASURES.values()], rows)


TABLES = {"objectives": _objectives, "retraining": retraining}
main = functools.partial(driver.main, "rnntest", "RNN-Test", TABLES)

if __name__ == "__main__":
    sys.exit(main())
