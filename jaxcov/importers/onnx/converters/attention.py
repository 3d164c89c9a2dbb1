"""Converts the Attention operation of opset 23 into the products and the softmax that it stands for."""

import numpy as np

from jaxcov.graph.ops import Rescale
from jaxcov.importers.onnx.converters.elements import activate, apply, arithmetic
from jaxcov.importers.onnx.converters.indexing import gather
from jaxcov.importers.onnx.converters.products import matmul
from jaxcov.importers.onnx.converters.statistics import reduce, softmax
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.registry import converts, require
from jaxcov.importers.onnx.views import Operand, Unsupported, View

_SWAP = (0, 2, 1, 3)


def _split_heads(net: Network, x: View, heads: int) -> View:
    if x.ndim == 4:
        return x
    return net.reshape(x, (*x.full_shape[:2], heads, x.shape[2] // heads)).transpose(_SWAP)


@converts("Attention")
def attention(
    net: Network,
    query: View,
    key: View,
    value: View,
    mask: Operand | None = None,
    *cache: Operand | None,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,  # concerns an output that is refused
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> View:
    require("softmax_precision", softmax_precision, 1, 11)
    if any(each is not None for each in cache):
        raise Unsupported("a cache of keys and values is not supported")
    q, k, v = (
        _split_heads(net, query, q_num_heads),
        *(_split_heads(net, x, kv_num_heads) for x in (key, value)),
    )
    if mask is not None and mask.shape[-1] != k.shape[2]:
        raise Unsupported("a mask that is shorter than the keys is not supported")
    if k.shape[1] not in (1, q.shape[1]):
        shared = np.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
        k, v = (gather(net, x, shared, axis=1) for x in (k, v))
    q = net.apply(Rescale(q.shape[3] ** -0.5 if scale is None else scale), q)
    scores, hidden = matmul(net, q, k.transpose((0, 1, 3, 2))), np.array(-np.inf, np.float32)
    scores = activate(net, scores, "scaled_tanh", softcap, 1 / softcap) if softcap > 0 else scores
    if is_causal:
        net.reserve(q.shape[2] * k.shape[2])
        scores = apply("where", net, np.tri(q.shape[2], k.shape[2]), scores, hidden)
    if mask is None:
        weights = softmax("softmax", net, scores)
    else:
        flags = mask.dtype == bool
        scores = apply("where", net, mask, scores, hidden) if flags else arithmetic("add", net, scores, mask)
        # A query that may see no key gives zeros.
        blind, zero = apply("equal", net, reduce(("", "max", ""), net, scores, [3]), hidden), np.zeros(())
        weights = softmax("softmax", net, apply("where", net, blind, zero, scores))
        weights = apply("where", net, blind, zero, weights)
    y = matmul(net, weights, v)
    if query.ndim == 4:
        return y
    return net.reshape(y.transpose(_SWAP), (*query.full_shape[:2], y.shape[1] * y.shape[3]))
