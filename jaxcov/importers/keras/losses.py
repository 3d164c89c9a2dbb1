"""Reads the loss that a Keras model was compiled with, which tells what its outputs mean."""

from collections.abc import Sequence
from typing import Any

from jaxcov.core.task_names import BINARY_LOSS, CATEGORICAL_LOSS, REGRESSION_LOSS
from jaxcov.importers.keras.architecture import decode_json, is_custom

# In lower case and without underscores, so that a function and its class have one name. The losses that are
# left out, such as Dice, KL divergence and cosine similarity, serve more than one task.
_NAMES = {
    CATEGORICAL_LOSS: (
        "categoricalcrossentropy", "categoricalfocalcrossentropy", "categoricalgeneralizedcrossentropy",
        "categoricalhinge", "sparsecategoricalcrossentropy", "sparsecategoricalfocalcrossentropy",
    ),
    BINARY_LOSS: ("bce", "binarycrossentropy", "binaryfocalcrossentropy", "hinge", "squaredhinge"),
    REGRESSION_LOSS: (
        "huber", "huberloss", "logcosh", "mae", "mape", "meanabsoluteerror", "meanabsolutepercentageerror",
        "meansquarederror", "meansquaredlogarithmicerror", "mse", "msle", "poisson",
    ),
}  # fmt: skip
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names}


def _classify_loss(loss: Any) -> str | None:
    match loss:
        case str():
            return _KINDS.get(loss.lower().replace("_", ""))
        case {"class_name": "function", "module": "builtins"}:
            # Keras 2 and early Keras 3 record this module for every function, and load it by its name.
            return _classify_loss(loss.get("config"))
        case {"class_name": str()} if is_custom(loss):
            return None
        case {"class_name": "function", "config": name} | {"class_name": name}:
            return _classify_loss(name)
    return None


def _split_by_output(loss: Any, names: Sequence[str]) -> list[Any]:
    """Returns each output's loss. Keras takes one for all, a list in their order, or a dictionary."""
    if isinstance(loss, dict) and "class_name" not in loss:
        loss = list(loss.values()) if len(loss) == len(names) == 1 else [loss.get(name) for name in names]
    if not isinstance(loss, list):
        return [loss] * len(names)
    return loss if len(loss) == len(names) else [None] * len(names)


def read_losses(
    architecture: str | None, training: str | None, names: Sequence[str]
) -> dict[str, str | None]:
    """Returns the kind of loss of each output that has one, with None for a loss that tells nothing.

    An `.h5` file has a `training` record beside its architecture. Newer files hold it in the architecture.
    """
    try:
        record = decode_json(training) if training else decode_json(architecture or "{}")["compile_config"]
        losses = zip(names, _split_by_output(record["loss"], names), strict=True)
        return {name: _classify_loss(loss) for name, loss in losses if loss}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return {}  # a model runs without this record
