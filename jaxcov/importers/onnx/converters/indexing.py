"""Converts operations that pick parts of a tensor. Indexing a constant table by the input is an embedding."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcov.core.inputs import MAX_EXACT
from jaxcov.graph.ops import Embedding, Rescale, Slice
from jaxcov.graph.ops.tensor import Apply, Move, OneHot
from jaxcov.importers.onnx.folding import slice_ranges
from jaxcov.importers.onnx.idioms import skip_token_casts
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.registry import converts, require
from jaxcov.importers.onnx.views import MIXES, BatchAxis, Operand, Unsupported, View, align


def slice_view(net: Network, x: View, ranges: dict[int, range]) -> View:
    ranges = {x.check_axes(axis)[0]: r for axis, r in ranges.items() if r != range(x.full_shape[axis])}
    if not ranges:
        return x
    axes = x.axes(also=ranges)
    every = (ranges.get(axis, range(x.shape[axis])) for axis in axes)
    return net.apply(Slice(tuple((r.start, None if r.stop < 0 else r.stop, r.step) for r in every)), x, axes)


def _slice_or_empty(net: Network, x: View, ranges: dict[int, range]) -> Operand:
    """Slices a tensor. An empty slice becomes a constant, since a node cannot be empty."""
    ranges = {axis % x.ndim: r for axis, r in ranges.items()}
    shape = [len(ranges.get(axis, range(n))) for axis, n in enumerate(x.full_shape)]
    return slice_view(net, x, ranges) if all(shape) else np.zeros(shape, x.dtype)


@converts("Slice")
def slice_(
    net: Network,
    x: View,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Operand:
    return _slice_or_empty(net, x, slice_ranges(x.full_shape, starts, ends, axes, steps))


@converts("Split")
def split(
    net: Network, x: View, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Operand]:
    length, parts = x.full_shape[axis], len(net.wanted)
    ends = itertools.accumulate(split or [-(-length // parts)] * parts, initial=0)
    return [_slice_or_empty(net, x, {axis: range(length)[a:b]}) for a, b in itertools.pairwise(ends)]


@converts("ReverseSequence")
def reverse(net: Network, x: View, lengths: np.ndarray, *, batch_axis: int = 1, time_axis: int = 0) -> View:
    if (lengths != x.full_shape[time_axis]).any():
        raise Unsupported("it is supported only on whole sequences")
    return slice_view(net, x, {time_axis: range(x.full_shape[time_axis])[::-1]})


def _embed(net: Network, op: Embedding | OneHot, tokens: View, **weights: Any) -> View:
    tokens = replace(tokens, node=skip_token_casts(net, tokens.node, op.vocabulary))
    axes, rank = [axis for axis, n in enumerate(tokens.shape) if n > 1], tokens.ndim
    axes = axes or list(range(rank))[-1:]
    node = net.add(op, net.lay_out(tokens, axes), **weights)
    return View.of(
        node if rank else net.reshape_node(node, node.shape[1:]), [*axes, rank], rank + 1, tokens.batch
    )


@converts("OneHot")
def one_hot(net: Network, tokens: View, depth: float, values: list[float], *, axis: int = -1) -> View:
    y, (off, on), axes = _embed(net, OneHot(int(depth)), tokens), values, list(range(tokens.ndim))
    axes.insert(axis % y.ndim, tokens.ndim)
    return (y if (off, on) == (0, 1) else net.apply(Rescale(on - off, off), y)).transpose(axes)


def _own_rows(batch: BatchAxis, at: np.ndarray) -> tuple[np.ndarray, BatchAxis]:
    """Converts indices along the batch's axis to those of one input, if each picks only its own rows."""
    outer, owner, inner = at // (batch.inner * batch.size), at // batch.inner % batch.size, at % batch.inner
    for axis, n in enumerate(at.shape):
        if n == batch.size and (np.moveaxis(owner, axis, -1) == np.arange(n)).all():
            found = BatchAxis(axis, 1, n)
            return found.take_one_input(outer * batch.inner + inner), found
    raise Unsupported(MIXES)


@converts("Gather")
def gather(net: Network, x: Operand, at: Operand, *, axis: int = 0) -> View:
    axis %= x.ndim
    if isinstance(x, np.ndarray) and isinstance(at, View) and axis == 0 and x.ndim == 2:
        return _embed(net, Embedding(*x.shape), at, embeddings=x)
    x, picked = net.lift(x), at.batch if isinstance(at, View) else None
    length, batch = x.full_shape[axis], x.batch
    if length > MAX_EXACT:
        raise Unsupported(f"picking among more than {MAX_EXACT:,} values is not supported")
    if isinstance(at, np.ndarray):
        if ((at < -length) | (at >= length)).any():
            raise ValueError(f"it reads beyond an axis of size {length}")
        at = np.asarray(at % length)
        if at.size == 1:
            y = slice_view(net, x, {axis: range(at.item(), at.item() + 1)})
            return net.reshape(y, (*y.full_shape[:axis], *at.shape, *y.full_shape[axis + 1 :]))
        if batch and batch.axis == axis:
            (at, picked), batch = _own_rows(batch, at), None
    if batch and (picked or batch.axis == axis):
        raise Unsupported(MIXES)
    batch = picked.shift(axis) if picked else batch and batch.shift(at.ndim - 1 if batch.axis > axis else 0)
    axes, grown = x.axes(also=[axis]), max(at.ndim, 1)
    node = net.add(Move("take", (axes.index(axis),)), net.lay_out(x, axes), net.lay_out(at, range(at.ndim)))
    after = [
        j for i in axes for j in (range(i, i + grown) if i == axis else [i + grown - 1 if i > axis else i])
    ]
    y = View.of(node, after, x.ndim + grown - 1, None)
    return replace(net.reshape(y, (*x.shape[:axis], *at.shape, *x.shape[axis + 1 :])), batch=batch)


@converts("GatherND")
def gather_points(net: Network, x: View, indices: np.ndarray, *, batch_dims: int = 0) -> View:
    require("batch_dims", batch_dims, 0)
    grid, rest = x.full_shape[: indices.shape[-1]], x.full_shape[indices.shape[-1] :]
    points = np.moveaxis(np.where(indices < 0, indices + grid, indices), -1, 0)
    at = np.asarray(np.ravel_multi_index(tuple(points), grid))
    return gather(net, net.reshape(x, (math.prod(grid), *rest)), at)


@converts("GatherElements")
def gather_elements(net: Network, x: Operand, at: Operand, *, axis: int = 0) -> View:
    if isinstance(x, View):
        x.check_axes(axis)
    elif isinstance(at, View):
        at.check_axes(axis)
    (x, at), batch = align((x, at))
    x, axes = net.lift(x), range(x.ndim)
    fitted = {i: range(n) for i, n in enumerate(at.shape) if i != axis % x.ndim and n < x.shape[i]}
    node = net.add(
        Move("take_along", (axis,)), net.lay_out(slice_view(net, x, fitted), axes), net.lay_out(at, axes)
    )
    return View.of(node, axes, x.ndim, batch)


@converts("TopK")
def top(net: Network, x: View, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Operand]:
    (axis,) = x.check_axes(axis)
    if x.shape[axis] == 1:  # as when a batch of one is sorted by length
        return [x, np.zeros(x.full_shape, np.int64)]
    axes = x.axes()
    at = slice_view(net, net.apply(Apply("rank", (axes.index(axis), bool(largest))), x), {axis: range(k)})
    return [gather_elements(net, x, at, axis=axis), at]
