"""Lets models that list the same classes in different orders be compared, by the classes' names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxcov.core.errors import InputError
from jaxcov.core.options import Options, option
from jaxcov.data.classes import find_class_places, read_class_names
from jaxcov.data.dataset import DataOptions
from jaxcov.data.readers.text import some
from jaxcov.graph.model import Model


@dataclass(frozen=True)
class ClassOrderOptions(Options):
    against_class_names: str | None = option(
        DataOptions.kind("class_names"),
        None,
        "The second model's classes in its own order, as --class_names takes them. By default those that it "
        "was saved with, or else the first model's.",
    )


def _find_places(model: Model, own: Sequence[str], shared: Sequence[str]) -> tuple[int, ...]:
    """Returns where the model has each of the `shared` classes, or nothing if it has them in that order."""
    if (places := find_class_places(own, shared)) is None:
        raise InputError(
            f"the models must agree on their class names, but {model.name} has {some(own)} in place of "
            f"{some(shared)}"
        )
    return () if list(places) == sorted(places) else places


def share_classes(models: Sequence[Any], listed: Sequence[str] | None) -> tuple[str, ...] | None:
    """Returns the classes of the first model that names any, in whose order the labels are numbered.

    If the very first names none, the user may have `listed` the same classes in its order.
    """
    named = [getattr(model, "classes", None) for model in models]
    shared = next(filter(None, named), None)
    return (
        tuple(listed) if shared and listed and not named[0] and find_class_places(shared, listed) else shared
    )


def align_classes(
    models: Sequence[Model], data_classes: Sequence[str] | None, options: ClassOrderOptions
) -> list[Model]:
    """Returns the models, each of which then presents its outputs in the order of `share_classes`."""
    shared = share_classes(models, data_classes) or ()
    places = [_find_places(model, model.classes, shared) if model.classes else () for model in models]
    if stated := options.against_class_names:
        if len(models) != 2:
            raise InputError("--against_class_names is for the second of two models")
        own = read_class_names(stated)
        places[1] = _find_places(models[1], own, data_classes or [str(n) for n in range(len(own))])
    for model, order in zip(models, places, strict=True):
        if order and len(order) != max((model.graph.nodes[-1].shape or (1,))[-1], 2):
            raise InputError(
                f"{model.name} has its {len(order)} classes in another order, but its output of shape "
                f"{model.graph.nodes[-1].shape} does not end with an axis of those"
            )
    return [model.changed(class_places=order) for model, order in zip(models, places, strict=True)]


def reorder_classes(values: Float[Array, "b n"], places: tuple[int, ...]) -> Float[Array, "b n"]:
    """Returns flat outputs, whose last axis was that of the classes, with the classes from these places."""
    if values.shape[1] == 1:  # whose logits are spread over two classes
        return values
    return values.reshape(len(values), -1, len(places))[..., np.array(places)].reshape(values.shape)
