"""Recognises the roundabout forms that exporters emit, where the plain form tells jaxcov more."""

import functools

import numpy as np

from jaxcov.graph.ops import Activate, Merge, Rescale
from jaxcov.graph.ops.tensor import Apply, Constant
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.views import Draft, View


def _over_channels(node: Draft, function: str, source: Draft) -> bool:
    return node.op == Apply(function, ((len(node.shape) - 1,),)) and node.inputs == [source]


def match_softmax(net: Network, top: View, bottom: View) -> View | None:
    """Rewrites exp(x − max x) / Σ exp(x − max x) as one softmax, so that its logits can be found."""
    powers, total, axes = top.node, bottom.node, top.axes()
    if powers.op != Apply("exp") or not _over_channels(total, "sum", powers):
        return None
    if net.lay_out(top, axes) is not powers or bottom.size != np.prod(
        [bottom.shape[axis] for axis in axes[:-1]]
    ):
        return None
    if net.lay_out(bottom, axes) is not total:
        return None
    (x,) = powers.inputs
    if x.op == Merge("subtract") and _over_channels(x.inputs[1], "max", x.inputs[0]):
        x = x.inputs[0]
    return View.of(net.add(Activate(), x, activation="softmax"), axes, top.ndim, top.batch)


def skip_token_casts(net: Network, node: Draft, vocabulary: int) -> Draft:
    """Returns the input if `node` only rounds it and wraps negative ids, as an embedding does anyway.

    Otherwise the model would not be known to take tokens.
    """
    tokens = np.r_[-vocabulary:0, 0 : 2 * vocabulary : 0.5].astype(np.float32)[:, None]

    sources: list[Draft] = []

    @functools.cache
    def value(draft: Draft) -> np.ndarray:
        op = draft.op
        if draft in net.sources:
            sources.append(draft)
            return tokens
        if isinstance(op, Constant) and draft.params["value"].size == 1:
            return np.full_like(tokens, draft.params["value"].item())
        simple = type(op) is Apply and not op.settings and op.function != "matmul"
        if not (simple or isinstance(op, Merge | Rescale)) or draft.shape != node.shape:
            raise LookupError
        return np.asarray(op({}, *map(value, draft.inputs)))  # type: ignore[arg-type]

    def rows(numbers: np.ndarray) -> np.ndarray:
        whole = np.trunc(numbers)
        return np.where((whole < -vocabulary) | (whole >= vocabulary), -1, whole % vocabulary)

    try:
        fits = any(node.shape == source.shape for source in net.sources)
        same = fits and (rows(value(node)) == rows(tokens)).all()
    except (LookupError, RecursionError):
        return node
    return sources[0] if same and len(sources) == 1 else node
