"""Shows the words of a finding that have lost their tags."""

from typing import Any

from jaxcov.planning.inputs import Inputs
from jaxcov.reporting.html.page import Table
from jaxcov.reporting.showing import read_answers
from jaxcov.store.folder import Part


def draw(inputs: Inputs, finding: Part, change: list[Any]) -> list[Any]:
    task: Any = inputs.meaning
    judged = read_answers(inputs, finding, 0)[-1]
    words = task.list_words(inputs.data, finding["x"][0])
    rows = [
        [
            " ".join([*words[max(word - 3, 0) : word], f"[{words[word]}]", *words[word + 1 : word + 4]]),
            old,
            new,
        ]
        for word, old, new in task.list_lost(judged)
    ]
    return [*change, Table(["word", "expected", "got"], rows, 3)] if rows else change
