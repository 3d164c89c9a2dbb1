"""Writes the findings of a black box's table as rows of that table, with their strings."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxcov.core.files import write_table
from jaxcov.data.tables.form import TableForm
from jaxcov.planning.plan import Plan
from jaxcov.reporting.showing import describe_answers
from jaxcov.store.folder import Part


def _list_rows(plan: Plan, form: TableForm, part: Part) -> Iterator[list[Any]]:
    frame, seeds = form.decode(part["x"]), plan.data.take(part["seed_row"] - plan.data.first_row)
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    for index, (cells, moved) in enumerate(zip(rows, seeds != part["x"], strict=True)):
        changed = "; ".join(map(str, frame.columns[moved]))
        yield [*cells, part["seed_row"][index], changed, *describe_answers(plan, part, index)]


def write_rows(path: Path, plan: Plan, parts: Iterable[Part]) -> None:
    """Writes the table's own columns, and then the seed's row, the changed columns and the answers."""
    form = plan.data.form
    assert form
    names = [str(column.name) for column in form.columns]
    answers = ["got"] if len(plan.names) == 1 else [f"got_{model}" for model in range(len(plan.names))]
    added = [f"{name}_" if name in names else name for name in ("seed_row", "changed", "expected", *answers)]
    write_table(path, names + added, (row for part in parts for row in _list_rows(plan, form, part)))
