"""Handles the layers in which a mask hides scores behind a huge number, as attention does before its softmax.

Such a number is no activation, and a mean over it overflows. So the layer's name and neurons go to a twin
that computes the same with 0 in its place, and that nothing reads.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from jaxcov.graph.ops import (
    Activate,
    Dropout,
    GlobalPool,
    Mask,
    MaxPool,
    Merge,
    Rescale,
    Reshape,
    Slice,
    Transpose,
)
from jaxcov.graph.ops.tensor import HIDING, Apply, Constant, Move, PerChannel
from jaxcov.importers.onnx.views import Draft

_TESTS = ("equal", "less", "less_equal", "greater", "greater_equal", "nonzero")
_CARRIERS = (Merge, Rescale, Reshape, Transpose, Slice, Dropout, Move)


def _function(draft: Draft) -> str:
    return draft.op.function if isinstance(draft.op, Apply) else ""


def _carries(draft: Draft) -> bool:
    """Tells whether a huge number in a node's inputs is still huge in its value."""
    if isinstance(draft.op, Activate):
        return draft.activation.partition(":")[0] in ("linear", "log_softmax", "leaky_relu", "clip")
    logic = _function(draft).startswith("logical")
    return isinstance(draft.op, _CARRIERS) or logic or _function(draft) in ("where", "negative", "divide")


def _discards(draft: Draft) -> bool:
    """Tells whether a hidden score has no effect on a node's value."""
    pools = isinstance(draft.op, MaxPool) or (
        isinstance(draft.op, GlobalPool) and draft.op.reduction == "max"
    )
    reduces = _function(draft) in ("max", "min", "argmax", "logsumexp", "exp", "rank")
    return pools or reduces or draft.activation in ("softmax", "log_softmax", "sigmoid")


def _is_huge(draft: Draft) -> bool:
    if isinstance(draft.op, Constant | PerChannel):
        return not draft.op.learnt and bool((np.abs(draft.params["value"]) >= HIDING).any())
    if isinstance(draft.op, Rescale):
        return abs(draft.op.scale) >= HIDING
    return _function(draft) == "log"  # of a flag


def _find_masks(drafts: Sequence[Draft], given: Collection[Draft]) -> set[Draft]:
    """Returns the drafts that are made of flags and constants alone, and that hold a huge number."""
    flags, masks = set(given), set[Draft]()
    for draft in drafts:
        source = isinstance(draft.op, Constant | Mask) or _function(draft) in _TESTS
        plain = _carries(draft) or _function(draft) == "log" or isinstance(draft.op, PerChannel)
        if source or (plain and flags.issuperset(draft.inputs)):
            flags.add(draft)
            if _is_huge(draft) or (not source and not masks.isdisjoint(draft.inputs)):
                masks.add(draft)
    return masks


def add_visible_twins(drafts: Sequence[Draft], flags: Collection[Draft] = ()) -> list[Draft]:
    """Returns the drafts, in which each layer that holds hidden scores has handed its name to a twin.

    `flags` are the model's inputs that are masks.
    """
    discarded = set[Draft]()
    for draft in reversed(drafts):
        if _discards(draft) or (draft in discarded and _carries(draft)):
            discarded.update(draft.inputs)
    masks, hidden = _find_masks(drafts, flags), set[Draft]()
    added: list[Draft] = []

    @functools.cache
    def twin(draft: Draft) -> Draft:
        if draft in masks or (draft in hidden and draft.params):
            added.append(Draft(Apply("visible"), [draft], draft.shape, label=draft.label, mask=draft.mask))
        elif draft in hidden:
            added.append(replace(draft, inputs=list(map(twin, draft.inputs)), layer=None))
        else:
            return draft
        return added[-1]

    for draft in drafts:
        added.append(draft)
        if draft not in discarded and draft.activation != "log_softmax":
            continue
        adds_mask = isinstance(draft.op, PerChannel) and draft.op.function == "add" and _is_huge(draft)
        if draft in masks or adds_mask or (_carries(draft) and not hidden.isdisjoint(draft.inputs)):
            hidden.add(draft)
            if draft.layer and draft.op.has_neurons:
                twin(draft).layer, draft.layer = draft.layer, None
    return added
