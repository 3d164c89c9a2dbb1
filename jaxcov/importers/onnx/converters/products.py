"""Converts matrix products. A product with a constant matrix becomes a dense layer."""

import math
import re
from dataclasses import replace

import numpy as np

from jaxcov.graph.ops import Dense, Transpose
from jaxcov.graph.ops.tensor import Apply
from jaxcov.importers.onnx.converters.elements import arithmetic
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.registry import converts
from jaxcov.importers.onnx.views import MIXES, Operand, Unsupported, View, align


def _swap_last_axes(x: Operand) -> Operand:
    return x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _dense(net: Network, x: View, kernel: np.ndarray) -> View:
    axes, node = x.axes(last=x.check_axes(-1)), x.node
    if node.glue and isinstance(node.op, Transpose) and x.size == x.shape[-1] == len(kernel):
        # Feature maps that were flattened channel by channel: the kernel's rows move instead, once.
        rows = np.arange(x.size).reshape(node.shape).transpose(np.argsort(node.op.axes))
        x, kernel = replace(x, node=node.inputs[0]), kernel[rows.ravel()]
    return net.apply(Dense(kernel.shape[1], bias=False), x, axes, kernel=kernel)


@converts("MatMul")
def matmul(net: Network, a: Operand, b: Operand) -> View:
    if b.ndim == 1:
        column = net.reshape(b, (*b.full_shape, 1)) if isinstance(b, View) else b[:, None]
        y = matmul(net, a, column)
        return net.reshape(y, y.full_shape[:-1])
    if (
        isinstance(a, View)
        and isinstance(b, np.ndarray)
        and math.prod(b.shape[:-2]) == 1
        and a.ndim >= b.ndim - 1
    ):
        y = _dense(net, a, b.reshape(b.shape[-2:]))
        return y if a.ndim == 1 else y.with_rank(max(a.ndim, b.ndim))
    if a.ndim == 1:
        y = matmul(net, a.with_rank(2) if isinstance(a, View) else a[None], b)
        return net.reshape(y, (*y.full_shape[:-2], y.full_shape[-1]))
    if isinstance(a, np.ndarray) and a.ndim == 2 and isinstance(b, View):
        return net.lift(_swap_last_axes(matmul(net, _swap_last_axes(b), a.T)))
    for value, summed in ((a, -1), (b, -2)):
        if isinstance(value, View):
            value.check_axes(summed)
    batched = [value for value in (a, b) if isinstance(value, View) and value.batch]
    if any(value.batch and value.batch.axis >= value.ndim - 2 for value in batched):  # in the rows or columns
        if len(batched) > 1:
            raise Unsupported(MIXES)
        a, b = (net.lift(value).with_rank(max(a.ndim, b.ndim)) for value in (a, b))
    (a, b), batch = align((a, b))
    axes = [axis for axis in range(a.ndim) if axis >= a.ndim - 2 or max(a.shape[axis], b.shape[axis]) > 1]
    return View.of(net.add(Apply("matmul"), net.lay_out(a, axes), net.lay_out(b, axes)), axes, a.ndim, batch)


@converts("Gemm")
def gemm(
    net: Network,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> View:
    def scale(x: Operand, by: float) -> Operand:
        if by == 1:
            return x
        return x * by if isinstance(x, np.ndarray) else arithmetic("multiply", net, x, np.array(by))

    y = matmul(net, _swap_last_axes(a) if transA else a, scale(_swap_last_axes(b) if transB else b, alpha))
    return y if c is None or beta == 0 else arithmetic("add", net, y, scale(c, beta))


def _expand_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Returns the letters of each operand of an einsum and of its result, with "..." spelled out."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spare = "".join(letter for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ" if letter not in equation)
    counts = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in re.findall(r"\w", given) if given.count(c) == 1))
    dots = spare[: max(counts)]
    spelled = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, counts, strict=True)]
    return spelled, result.replace("...", dots)


@converts("Einsum")
def einsum(net: Network, *operands: Operand, equation: str) -> View:
    terms, result = _expand_equation(equation, [value.ndim for value in operands])
    pairs = list(zip(terms, operands, strict=True))
    places = {
        (term[v.batch.axis], v.batch.inner): v.batch for term, v in pairs if isinstance(v, View) and v.batch
    }
    letter, batch = next(((key[0], batch) for key, batch in places.items()), ("", None))
    if len(places) > 1 or letter not in result or (batch and any(term.count(letter) > 1 for term in terms)):
        raise Unsupported(MIXES)
    nodes = []
    for term, value in pairs:
        if batch and letter in term and isinstance(value, np.ndarray):
            value = batch._replace(axis=term.index(letter)).take_one_input(value)
        nodes.append(net.reshape_node(net.lay_out(value, range(value.ndim)), value.shape))
    node = net.add(Apply("einsum", (f"{','.join(terms)}->{result}",)), *nodes)
    batch = batch and batch._replace(axis=result.index(letter))
    return View.of(node if result else net.reshape_node(node, (1,)), range(len(result)), len(result), batch)
