"""The report as Markdown tables."""

from collections.abc import Iterator
from typing import Any

from experiments.benchmarks.accelerator.processes import Result
from experiments.benchmarks.workloads import WORKLOADS

Column = tuple[str, str, str]  # a heading, the keys that lead to its value, and a format

_REPLAYED: list[Column] = [
    ("Findings", "findings", ","),
    ("Replayed on the CPU", "replayed", ","),
    ("All hold", "ok", ""),
]
_COLUMNS: dict[str, list[Column]] = {
    "parity": [
        ("Largest logit error", "logit_error", ".1e"),
        ("Largest count error", "count_error", ".3%"),
        ("Agrees with the CPU", "ok", ""),
    ],
    "replay": _REPLAYED,
    "speed": [
        ("Yardstick, a second", "yardstick rate", ",.0f"),
        ("Compiled yardstick", "compiled_yardstick rate", ",.0f"),
        ("jaxcov", "jaxcov rate", ",.0f"),
        ("Ratio", "ratio", ".2f"),
        ("Failing seeds", "jaxcov failing_seeds", ","),
        ("Peak host GB", "jaxcov peak_host_gb", ".2f"),
        ("Peak device GB", "jaxcov peak_device_gb", ".2f"),
    ],
    "floor": [
        ("Evaluations for each dispatch", "evaluations_per_dispatch", ",.0f"),
        ("Calling thread, µs for each", "calling_thread_us", ".2f"),
        ("All Python threads, µs", "python_threads_us", ".2f"),
        ("Meets the floor", "meets_floor", ""),
    ],
    "busy": [
        ("Busy", "share", ".0%"),
        ("Seconds, traced", "traced_seconds", ".2f"),
        ("Seconds, untraced", "seconds", ".2f"),
        ("Trace cut short", "truncated", ""),
    ],
    "precision": [("Rate, a second", "rate", ",.0f"), *_REPLAYED],
}


def _format_cell(result: Result, keys: str, spec: str) -> str:
    value: Any = result
    for key in keys.split():
        if (value := value.get(key)) is None:
            return ""
    return ("yes" if value else "no") if isinstance(value, bool) else format(value, spec)


def _list_rows(part: str, jobs: dict[str, Result]) -> Iterator[tuple[str, Result]]:
    for job, result in jobs.items():
        if part == "precision":
            yield from ((f"{WORKLOADS[job].title}, {precision}", own) for precision, own in result.items())
        else:
            yield WORKLOADS[job].title, result


def format_table(part: str, jobs: dict[str, Result]) -> str:
    """Returns one part's table, without the columns that are empty."""
    rows = dict(_list_rows(part, jobs))
    cells = [
        [heading, *(_format_cell(row, *how) for row in rows.values())] for heading, *how in _COLUMNS[part]
    ]
    columns = [[part.capitalize(), *rows], *(column for column in cells if any(column[1:]))]
    header, *body = (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    return "\n".join([header, "|---" * len(columns) + "|", *body])
