"""A run's table of mutants, and the figures of its summary that follow from that."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcov.core.files import write_table
from jaxcov.jobs.mutate.evaluation import Evaluation
from jaxcov.mutation import significance
from jaxcov.mutation.kills import ErrorCounts, Kills
from jaxcov.store.folder import MUTANTS, Part, write_arrays

LISTING = "mutants.csv"
_WEAKEST = 3


def tabulate(evaluation: Evaluation, kills: Kills, counts: ErrorCounts, accuracy: np.ndarray) -> Part:
    """Returns all columns but `passed`, `kept` and `weight`."""
    mutants = evaluation.mutants
    table: dict[str, Any] = {
        "name": np.array([mutant.recipe.name for mutant in mutants]),
        "operator": np.array([mutant.recipe.operator for mutant in mutants]),
        "key": np.array([mutant.recipe.key for mutant in mutants]),
        "checksum": np.array([mutant.checksum for mutant in mutants], np.uint32),
        "change": np.array([mutant.what for mutant in mutants]),
        "retrained": kills.original > 0,
        "accuracy": accuracy,
        "error_rate": counts.error_rates,
        "errors": counts.errors,
        "killed": counts.killed.any(axis=1),
        "killed_by": kills.bits,
        "right": kills.right,
        "labels": kills.labels,
    }
    if evaluation.runs_right[:, 1:].size:
        verdicts = significance.compare_runs(
            evaluation.runs_right[0], evaluation.runs_right[1:], evaluation.mutant_set.retraining.kill_test
        )
        table["killed"][evaluation.retrained] = verdicts.killed
        for name, values in verdicts._asdict().items():
            table[name] = np.full(len(mutants), np.nan)
            table[name][evaluation.retrained] = values
    if evaluation.runs_right.size:
        table["run_accuracies"] = evaluation.runs_right / len(kills.labels)
    return table


def _mean(values: np.ndarray, weights: np.ndarray) -> Any:
    return np.average(values, axis=0, weights=weights).tolist() if weights.any() else None


def _count_figures(
    table: Part, counts: ErrorCounts, weights: np.ndarray, among: np.ndarray
) -> dict[str, Any]:
    weights = weights * among
    return {
        "mutants": int(among.sum()),
        "passed": int((table["passed"] & among).sum()),
        "kept": int((table["kept"] & among).sum()),
        "survived": int((table["passed"] & among & ~table["killed"]).sum()),
        "mutation_score": _mean(counts.scores, weights),
        "aer": _mean(counts.error_rates, weights),
    }


def summarise(
    table: Part,
    kills: Kills,
    counts: ErrorCounts,
    operators: list[str],
    notes: dict[str, str],
    names: Sequence[str],
    *,
    reused: bool,
) -> dict[str, Any]:
    """Returns the summary's entries on the mutants.

    Scores are of all that passed the filter, for which `reused` mutants stand by their weights.
    `names` are the classes', if they have any.
    """
    weights = table["weight" if reused else "passed"].astype(float)
    blank = [None] * kills.classes
    scores, rates = (_mean(each, weights) or blank for each in (counts.killed, counts.class_error_rates))
    rows = np.bincount(kills.labels[kills.right[0]], minlength=kills.classes).tolist()
    classes = [
        {
            "class": label,
            "name": names[label] if label < len(names) else str(label),
            "rows": rows[label],
            "mutation_score": scores[label],
            "aer": rates[label] if rows[label] else None,
        }
        for label in range(kills.classes)
    ]
    ranked = (
        np.lexsort(np.array([rates, scores])).tolist() if table["kept"].any() and kills.classes > 1 else []
    )
    result = _count_figures(table, counts, weights, np.ones(len(kills.bits), bool)) | {
        "operators": {
            name: _count_figures(table, counts, weights, table["operator"] == name)
            | {"note": notes.get(name)}
            for name in operators
        },
        "classes": classes,
        "weakest_classes": ranked[: min(_WEAKEST, kills.classes - 1)],
        "survivors": table["name"][table["passed"] & ~table["killed"]].tolist(),
    }
    if "run_accuracies" in table:
        result["control_accuracies"] = table["run_accuracies"][0].tolist()
    if "p" in table:
        tested = table["retrained"] & table["passed"]
        result["statistical"] = {
            "tested": int(tested.sum()),
            "killed": int(table["killed"][tested].sum()),
            "unstable": int((table["power"][tested] < significance.LEAST_POWER).sum()),
        }
    return result


def write(folder: Path, table: Part, classes: list[str]) -> None:
    write_arrays(folder / MUTANTS, table)
    status = np.select([~table["passed"], table["killed"]], ["filtered", "killed"], "survived")
    columns = {name: table[name] for name in ("name", "operator", "change")} | {"status": status}
    columns |= {
        name: table[name]
        for name in ("weight", "accuracy", "error_rate", "p", "effect", "power")
        if name in table
    }
    names = classes if len(set(classes)) == len(classes) else range(len(classes))  # ImageNet has two cranes
    columns |= {f"errors_{name}": errors for name, errors in zip(names, table["errors"].T, strict=True)}
    cells = (["" if value != value else value for value in column.tolist()] for column in columns.values())
    write_table(folder / LISTING, list(columns), zip(*cells, strict=True))
