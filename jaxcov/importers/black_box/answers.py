"""Reads what a black box returns: scores, probabilities, quantities or bare labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxcov.core.inputs import as_numpy, quote_names
from jaxcov.graph.host_call import BlackBoxError
from jaxcov.importers.detectors import is_named_pair, pair_outputs, tabulate_boxes
from jaxcov.importers.outputs import FIRST, named_parts, resolve_name

Scores = Float[np.ndarray, "b classes"]

_TINY = 1e-30
_ROUNDING = 1e-5  # of a probability in float32, which may then lie below 0
_OFF_ONE = 0.05  # by which rounded probabilities may miss a sum of 1


def name_label(label: Any) -> str:
    """Returns a label as text, in which True, 1 and 1.0 are alike."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, bool) or (isinstance(label, float) and label.is_integer()):
        return str(int(label))
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label).strip()


def name_classes(labels: Iterable[Any]) -> tuple[str, ...]:
    return tuple(map(name_label, labels))


def number_labels(labels: Shaped[np.ndarray, " b"], numbers: Mapping[str, int]) -> Int[np.ndarray, " b"]:
    """Returns each label's class number, or -1. `numbers` has the names in lower case."""
    found = {label: numbers.get(name_label(label).casefold(), -1) for label in set(labels.tolist())}
    return np.array([found[label] for label in labels.tolist()])


def are_shares(values: np.ndarray) -> bool:
    return bool(((values >= -_ROUNDING) & (values <= 1 + 1e-3)).all())


def are_distributions(values: np.ndarray) -> bool:
    totals = values.sum(axis=-1)
    return values.shape[-1] > 1 and are_shares(values) and bool((np.abs(totals - 1) < _OFF_ONE).all())


def undo_head(values: Float[np.ndarray, "b ..."], head: str) -> Float[np.ndarray, "b ..."]:
    """Returns the logits from which a softmax or a sigmoid gives these probabilities."""
    if head == "linear":
        return values
    logs = np.log(np.maximum(values, _TINY))
    return logs if head == "softmax" else logs - np.log(np.maximum(1 - values, _TINY))


def follow_labels(labels: Any, scores: Any, classes: Sequence[Any]) -> Scores:
    """Returns probabilities that put each row's own label first, from scores that need not.

    A threshold other than a half, or a calibration, makes a classifier's label differ from its best score.
    """
    from scipy.special import softmax

    chosen = np.reshape(labels, (-1, 1)) == np.asarray(classes)[None]
    scores = chosen * 1.0 if scores is None else np.asarray(scores, float).reshape(len(chosen), -1)
    scores = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
    scores = scores if scores.shape == chosen.shape else chosen * 1.0  # such as one for each pair of classes
    shares = scores if are_distributions(scores) else softmax(scores, axis=1)
    behind = np.where(chosen, 0, shares).max(axis=1, keepdims=True) - (shares * chosen).sum(
        axis=1, keepdims=True
    )
    # A tie stays too narrow for a finding, since another batch may round it the other way.
    lift = np.where(behind > _ROUNDING, 1, (behind + _ROUNDING / 10).clip(min=0))
    return (shares.clip(min=0) + lift * chosen) / (1 + lift)


def as_table(result: Any) -> Any:
    """Returns a list with a dictionary for each row as a frame, or its labels if it has those."""
    first = result[0] if isinstance(result, list) and result else None
    if isinstance(first, list) and first and isinstance(first[0], Mapping) and "score" in first[0]:
        # A pipeline of transformers lists the labels of each row by their scores.
        result = [dict(sorted((each["label"], each["score"]) for each in row)) for row in result]
    elif not isinstance(first, Mapping):
        return result
    import pandas as pd

    frame = pd.DataFrame(result)
    return frame.get("label", frame)


def list_outputs(result: Any) -> dict[str, np.ndarray]:
    """Returns the arrays in a function's result by name. A list holds rows, and a tuple outputs."""
    if boxes := tabulate_boxes(result):
        return boxes
    has_parts = isinstance(result, tuple | Mapping) or hasattr(result, "logits")
    parts = named_parts(result) if has_parts and not isinstance(result, Mapping) else [("0", result)]
    arrays = {}
    for name, part in result.items() if isinstance(result, Mapping) else parts:
        try:
            arrays[str(name)] = as_numpy(as_table(part.toarray() if hasattr(part, "toarray") else part))
        except ValueError:
            arrays[str(name)] = np.array(None)  # ragged, and so no answer
    if pair := pair_outputs({name: array.shape[1:] for name, array in arrays.items()}):
        arrays["+".join(pair)] = np.concatenate([arrays[name] for name in pair], axis=2)
    return arrays


def choose_output(arrays: Mapping[str, np.ndarray], asked: str | None, model: str) -> str:
    """Returns the name of the output that is asked for, or else of the logits or of the only scores."""
    names = list(arrays)
    if len(names) > 1 and asked not in (None, FIRST):
        if (name := resolve_name(asked or "", names)) is None:
            raise BlackBoxError(f"--output={asked} is no output of {model}, which gives {quote_names(names)}")
        return name
    scores = [name for name in names if arrays[name].dtype.kind == "f"] or names
    found = [*filter(is_named_pair, scores)] or [n for n in scores if n.lower() == "logits"] or scores
    if not found or (len(found) > 1 and asked != FIRST):
        raise BlackBoxError(
            f"{model} has {len(found)} outputs: {quote_names(found)}. Name the one to test with --output"
        )
    return found[0]
