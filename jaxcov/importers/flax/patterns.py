"""Recognises the usual layers in a trace, since as the graph's own operations they can be lowered."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcov.graph import ops
from jaxcov.graph.activations import ACROSS_CHANNELS, ACTIVATIONS
from jaxcov.graph.ops import Shape, Tensor
from jaxcov.importers.flax.taps import Stated
from jaxcov.importers.flax.terms import MOVES, Term, unfold


class Match(NamedTuple):
    op: ops.Op
    inputs: tuple[Term, ...]
    weights: Mapping[str, Term] = {}
    activation: str = "linear"
    name: str | None = None  # if it was stated, not recognised


def _plain_softmax(x: Tensor) -> Tensor:
    return (powers := jnp.exp(x)) / powers.sum(axis=-1, keepdims=True)


_SLOPE = 0.3125  # in a template, it stands for any number
_SAME = "softmax log_softmax sigmoid tanh relu6 elu selu gelu gelu_tanh silu hard_silu mish softplus softsign"
_TEMPLATES: list[tuple[str, Callable[[Tensor], Tensor]]] = [
    ("relu", jax.nn.relu),
    ("relu", lambda x: jnp.maximum(x, 0)),
    ("relu", lambda x: jnp.maximum(0, x)),
    ("hard_sigmoid", jax.nn.hard_sigmoid),
    ("leaky_relu", lambda x: jax.nn.leaky_relu(x, _SLOPE)),
    *((name, ACTIVATIONS[name]) for name in _SAME.split()),
    ("softmax", _plain_softmax),
    ("softmax", lambda x: _plain_softmax(x - x.max(axis=-1, keepdims=True))),
    ("softmax", lambda x: jnp.exp(jax.nn.log_softmax(x))),
    ("log_softmax", lambda x: jnp.log(jax.nn.softmax(x))),
    ("log_softmax", lambda x: x - jax.nn.logsumexp(x, axis=-1, keepdims=True)),
    ("sigmoid", lambda x: 1 / (1 + jnp.exp(-x))),
    ("angle", ACTIVATIONS["angle"]),
]
_MERGES = {"add": "add", "sub": "subtract", "mul": "multiply", "max": "maximum", "min": "minimum"}


@functools.lru_cache(4096)
def _template(function: Callable[..., Tensor], *shapes: Shape) -> Term:
    avals = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    inputs = [Term("input", (), {"index": index}, aval) for index, aval in enumerate(avals)]
    return unfold(jax.make_jaxpr(function)(*avals), inputs, [])[0]


def _settings(term: Term) -> dict[str, str]:
    return {name: str(value) for name, value in term.params.items() if not name.endswith("_fun")}


def _unify(template: Term, term: Term, bound: dict[Any, Any]) -> bool:
    if template.kind == "input":
        return bound.setdefault(template.params["index"], term) is term and term.shape == template.shape
    if template.number == _SLOPE:
        return bound.setdefault("slope", term.number) is not None
    if template.kind == "constant":
        return term.number == template.number
    same = template.kind == term.kind and _settings(template) == _settings(term)
    return same and all(_unify(*pair, bound) for pair in zip(template.args, term.args, strict=True))


def _match_activation(term: Term) -> Match | None:
    for name, function in _TEMPLATES:
        bound: dict[Any, Any] = {}
        likely = _template(function, (1, 2)).kind == term.kind and (
            term.node_shape or name not in ACROSS_CHANNELS
        )
        if likely and _unify(_template(function, term.shape), term, bound):
            slope = f":{bound['slope']}" if "slope" in bound else ""
            return Match(ops.Activate(), (bound[0],), activation=name + slope)
    return None


def activation_name(function: Callable[[Tensor], Tensor]) -> str | None:
    """Returns the graph's name for an elementwise activation function, or None if it has none."""
    found = _match_activation(_template.__wrapped__(function, (1, 2)))
    known = found and found.inputs[0].kind == "input" and found.activation not in ACROSS_CHANNELS
    return found.activation if found and known else None


def _look_up(x: Tensor, table: Tensor) -> Tensor:
    return jnp.take(table, x.astype(jnp.int32), axis=0)


def _match_embedding(term: Term) -> Match | None:
    bound: dict[Any, Any] = {}
    match term:
        case Term("gather", (Term("weight", shape=(rows, features)) as table, _)):
            if _unify(_template(_look_up, term.shape[:-1], table.shape), term, bound):
                return Match(ops.Embedding(rows, features), (bound[0],), {"embeddings": table})
        case Term("convert_element_type", (Term("eq", (_, Term("iota") as places)),)):
            rows, dtype = term.shape[-1], places.aval.dtype
            one_hot = _template(lambda x: jax.nn.one_hot(x.astype(dtype), rows), term.shape[:-1])
            if _unify(one_hot, term, bound):
                return Match(ops.OneHot(rows, wraps=False), (bound[0],))
    return None


def _find_channel_weight(term: Term, channels: int) -> Term | None:
    """Returns the weight behind `term`, if that has one number for each channel."""
    if term.shape[-1:] != (channels,) or math.prod(term.shape) != channels:
        return None
    while term.kind in ("reshape", "broadcast_in_dim"):
        term = term.args[0]
    return term if term.kind == "weight" and term.shape == (channels,) else None


def _match_product(term: Term, bias: Term | None) -> Match | None:
    weights, p = {"bias": bias} if bias else {}, term.params
    match term:
        case Term("dot_general", (x, Term("weight") as kernel)) if len(kernel.shape) == 2 <= len(x.shape):
            if p["dimension_numbers"] == (((len(x.shape) - 1,), (0,)), ((), ())):
                return Match(ops.Dense(term.shape[-1], bool(bias)), (x,), {"kernel": kernel} | weights)
        case Term("conv_general_dilated", (x, Term("weight") as kernel)) if 3 <= len(x.shape) <= 5:
            n = len(x.shape) - 2
            image, padding = (0, n + 1, *range(1, n + 1)), tuple((int(a), int(b)) for a, b in p["padding"])
            usual = p["dimension_numbers"] == (image, (n + 1, n, *range(n)), image)
            if usual and max(*p["lhs_dilation"], p["batch_group_count"]) == 1 and np.min(padding) >= 0:
                window = kernel.shape[:n], p["window_strides"], padding
                conv = ops.Conv(
                    *window, term.shape[-1], p["rhs_dilation"], p["feature_group_count"], bool(bias)
                )
                return Match(conv, (x,), {"kernel": kernel} | weights)
    return None


def _match_batch_norm(term: Term, bias: Term | None) -> Match | None:
    if term.kind != "mul" or term.args[0].kind != "sub":
        return None
    (x, mean), gain, parts = term.args[0].args, term.args[1], {}
    if gain.kind == "mul":
        gain, parts["gamma"] = gain.args
    match gain:
        case Term("rsqrt", (Term("add", (variance, Term(number=float(epsilon)))),)):
            parts |= {"moving_mean": mean, "moving_variance": variance}
            weights = {
                name: w for name, part in parts.items() if (w := _find_channel_weight(part, term.shape[-1]))
            }
            if len(weights) == len(parts) and x.shape == term.shape:
                norm = ops.BatchNorm(epsilon, "gamma" in weights, bool(bias))
                return Match(norm, (x,), weights | ({"beta": bias} if bias else {}))
    return None


def _match_weighted(term: Term) -> Match | None:
    bias = _find_channel_weight(term.args[1], term.shape[-1]) if term.kind == "add" else None
    if bias and term.args[0].shape != term.shape:
        return None
    term = term.args[0] if bias else term
    return _match_product(term, bias) or _match_batch_norm(term, bias)


def _match_pool(term: Term) -> Match | None:
    count, keep = None, 0
    if term.kind == "div":
        term, count = term.args[0], term.args[1].number or math.nan
    if term.kind == "broadcast_in_dim" and term.shape == (*[1] * (len(term.shape) - 1), term.aval.size):
        term, keep = term.args[0], len(term.shape)
    p, how = term.params, "max" if count is None else "sum"
    if term.kind == f"reduce_{how}" and len(shape := term.args[0].shape) > 2:
        over_space = p["axes"] == tuple(range(1, len(shape) - 1)) and keep in (0, len(shape))
        if over_space and count in (None, math.prod(shape[1:-1])):
            return Match(ops.GlobalPool("mean" if count else "max", bool(keep)), term.args)
    if term.kind == f"reduce_window_{how}" and len(term.shape) > 2 and not keep:
        size, stride = p["window_dimensions"], p["window_strides"]
        padding = tuple((int(a), int(b)) for a, b in p["padding"])
        ones = (size[0], size[-1], stride[0], stride[-1], *p["base_dilation"], *p["window_dilation"])
        plain = max(ones) == 1 and padding[0] == padding[-1] == (0, 0) and np.min(padding) >= 0
        # Flax counts the padding in a mean, and the graph's operation does not.
        if plain and (count is None or (count == math.prod(size) and not np.any(padding))):
            pool = ops.AveragePool if count else ops.MaxPool
            return Match(pool(size[1:-1], stride[1:-1], padding[1:-1]), term.args)
    return None


def _match_arithmetic(term: Term) -> Match | None:
    match term:
        case Term("mul", (x, Term(number=float(n))) | (Term(number=float(n)), x)):
            return Match(ops.Rescale(n), (x,))
        case Term("div", (x, Term(number=float(n)))) if n:
            return Match(ops.Rescale(1 / n), (x,))
        case Term("add" | "sub", (x, Term(number=float(n)))):
            return Match(ops.Rescale(1.0, n if term.kind == "add" else -n), (x,))
        case Term("concatenate", parts, {"dimension": axis}) if axis:
            return Match(ops.Concatenate(axis), parts)
        case Term(kind, (a, b)) if kind in _MERGES and len(a.shape) == len(b.shape):
            return Match(ops.Merge(_MERGES[kind]), (a, b))
    return None


def _match_reshape(term: Term) -> Match | None:
    reordered = term.kind == "reshape" and term.params["dimensions"] is not None
    idle = term.kind == "transpose" and (
        wide := [i for i in term.params["permutation"] if term.args[0].shape[i] > 1]
    ) == sorted(wide)
    if (term.kind in MOVES or idle) and term.aval.size == term.args[0].aval.size and not reordered:
        return Match(ops.Reshape(term.node_shape), term.args[:1])
    return None


def _match_stated(term: Term) -> Match | None:
    if not (stated := Stated.parse(term.params["name"])):
        return None
    name, op, weights, rank = stated
    held, inputs = dict(zip(weights, term.args, strict=False)), term.args[len(weights) :]
    plain = len(term.shape) == rank and all(x.shape[:1] == (1,) for x in inputs)
    return Match(op, inputs, held, name=name) if plain and not any(w.varies for w in held.values()) else None


def recognise(term: Term) -> Match | None:
    """Returns the operation that gives exactly `term` from earlier terms, if the graph has one."""
    if term.kind == "jit":
        return _match_stated(term)
    if not term.is_a(jnp.float32):
        return None
    found = _match_activation(term) or _match_reshape(term)
    if not found and term.shape[:1] == (1,) and term.node_shape:
        found = (
            _match_weighted(term) or _match_embedding(term) or _match_pool(term) or _match_arithmetic(term)
        )
        if found and any(x.shape[:1] != (1,) for x in found.inputs):
            return None
    return found if found and all(x.varies and x.is_a(jnp.float32) for x in found.inputs) else None
