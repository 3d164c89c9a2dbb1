"""How many rows a timed search looks at before it begins. The count follows from the model, not a clock."""

import sys
from collections.abc import Mapping
from typing import Any

from jaxcov.backends.batches import estimate_rate
from jaxcov.graph.cost import estimate_work
from jaxcov.planning.inputs import Inputs

_LEAST_SECONDS = 5.0
_LEAST_ROWS = 20  # the check of accuracy refuses no model on fewer


def count_affordable(inputs: Inputs, seconds: float | None) -> int:
    """Returns how many rows go through the models in about as long as a search of `seconds` takes."""
    if not seconds:
        return sys.maxsize
    work = estimate_work(*(subject.graph for subject in inputs.subjects))
    return int(max(min(max(seconds, _LEAST_SECONDS) * estimate_rate() / work, sys.maxsize), _LEAST_ROWS))


def describe_sample(summary: Mapping[str, Any]) -> list[str]:
    """Returns a sentence if a run's coverage starts from a sample of its rows, and else none."""
    surveyed, rows = summary["settings"].get("survey_rows"), summary["data"]["rows"]
    if not surveyed or surveyed >= rows:
        return []
    return [f"The coverage counts {surveyed:,} of the {rows:,} rows; --survey_rows=0 takes all."]
