"""Results as pandas frames, and as HTML for a notebook."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pandas import DataFrame

SHOWN_ROWS = 10

_INPUTS = ("x", "raw_change")  # as large as the data, so they stay in `Run.findings`


def make_frame(content: Any, columns: Sequence[str] | None = None) -> "DataFrame":
    import pandas as pd

    return pd.DataFrame(content, columns=columns)


def tabulate_coverage(entries: Sequence[Mapping[str, Any]]) -> "DataFrame":
    """Returns a row for each entry of a summary's `coverage`, with its model only if there are several."""
    columns = ["criterion", "covered", "total", "value"]
    return make_frame(entries, ["model", *columns] if any(each["model"] for each in entries) else columns)


def tabulate_findings(parts: Iterable[Mapping[str, np.ndarray]]) -> "DataFrame":
    """Returns a row for each finding, without its input. A cell holds an array if an answer is one."""
    columns: dict[str, list[Any]] = {"seed_row": [], "expected": []}
    for part in parts:
        arrays = {name: array for name, array in part.items() if name not in _INPUTS}
        if (got := arrays["got"]).shape[1] == 1:
            arrays["got"] = got[:, 0]
        else:
            arrays |= {f"got_{model}": own for model, own in enumerate(arrays.pop("got").swapaxes(0, 1))}
        for name, array in arrays.items():
            columns.setdefault(name, []).extend(array.ravel() if array.size == len(array) else array)
    return make_frame(columns)


def render_html(lines: Sequence[str], *frames: "DataFrame", rows: int = SHOWN_ROWS) -> str:
    """Returns the lines and the first rows of each frame. All text is escaped, since users supply it."""
    paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
    tables = (frame.head(rows).to_html(index=False, border=0, na_rep="") for frame in frames if len(frame))
    return f"<div>{paragraphs}{''.join(tables)}</div>"
