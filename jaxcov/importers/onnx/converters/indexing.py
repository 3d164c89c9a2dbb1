"""Operations that pick parts of a tensor. Picking rows of a constant table by the input is an embedding."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcov.graph.ops import Embedding, Rescale, Slice
from jaxcov.graph.ops.tensor import EXACT, Apply, Move, OneHot
from jaxcov.importers.onnx.folding import slice_ranges
from jaxcov.importers.onnx.idioms import plain_tokens
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.registry import converts, only
from jaxcov.importers.onnx.views import MIXES, Batch, Unsupported, Value, View, aligned


def sliced(net: Network, x: View, ranges: dict[int, range]) -> View:
    ranges = {x.across(axis)[0]: r for axis, r in ranges.items() if r != range(x.full_shape[axis])}
    if not ranges:
        return x
    axes = x.axes(also=ranges)
    every = (ranges.get(axis, range(x.shape[axis])) for axis in axes)
    return net.through(
        Slice(tuple((r.start, None if r.stop < 0 else r.stop, r.step) for r in every)), x, axes
    )


def _part(net: Network, x: View, ranges: dict[int, range]) -> Value:
    """A node cannot be empty, but an empty part is a constant."""
    ranges = {axis % x.ndim: r for axis, r in ranges.items()}
    shape = [len(ranges.get(axis, range(n))) for axis, n in enumerate(x.full_shape)]
    return sliced(net, x, ranges) if all(shape) else np.zeros(shape, x.dtype)


@converts("Slice")
def slice_(
    net: Network,
    x: View,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Value:
    return _part(net, x, slice_ranges(x.full_shape, starts, ends, axes, steps))


@converts("Split")
def split(
    net: Network, x: View, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    length, parts = x.full_shape[axis], len(net.wanted)
    ends = itertools.accumulate(split or [-(-length // parts)] * parts, initial=0)
    return [_part(net, x, {axis: range(length)[a:b]}) for a, b in itertools.pairwise(ends)]


@converts("ReverseSequence")
def reverse(net: Network, x: View, lengths: np.ndarray, *, batch_axis: int = 1, time_axis: int = 0) -> View:
    if (lengths != x.full_shape[time_axis]).any():
        raise Unsupported("it is supported only on whole sequences")
    return sliced(net, x, {time_axis: range(x.full_shape[time_axis])[::-1]})


def _embed(net: Network, op: Embedding | OneHot, tokens: View, **weights: Any) -> View:
    tokens = replace(tokens, node=plain_tokens(net, tokens.node, op.vocabulary))
    axes, rank = [axis for axis, n in enumerate(tokens.shape) if n > 1], tokens.ndim
    axes = axes or list(range(rank))[-1:]
    node = net.add(op, net.lay(tokens, axes), **weights)
    return View.of(node if rank else net.shaped(node, node.shape[1:]), [*axes, rank], rank + 1, tokens.batch)


@converts("OneHot")
def one_hot(net: Network, tokens: View, depth: float, values: list[float], *, axis: int = -1) -> View:
    y, (off, on), axes = _embed(net, OneHot(int(depth)), tokens), values, list(range(tokens.ndim))
    axes.insert(axis % y.ndim, tokens.ndim)
    return (y if (off, on) == (0, 1) else net.through(Rescale(on - off, off), y)).transposed(axes)


def _own_rows(batch: Batch, at: np.ndarray) -> tuple[np.ndarray, Batch]:
    """Indices into the batch's axis as those of one input, if each input picks from its own rows alone."""
    outer, owner, inner = at // (batch.inner * batch.size), at // batch.inner % batch.size, at % batch.inner
    for axis, n in enumerate(at.shape):
        if n == batch.size and (np.moveaxis(owner, axis, -1) == np.arange(n)).all():
            found = Batch(axis, 1, n)
            return found.one_of(outer * batch.inner + inner), found
    raise Unsupported(MIXES)


@converts("Gather")
def gather(net: Network, x: Value, at: Value, *, axis: int = 0) -> View:
    axis %= x.ndim
    if isinstance(x, np.ndarray) and isinstance(at, View) and axis == 0 and x.ndim == 2:
        return _embed(net, Embedding(*x.shape), at, embeddings=x)
    x, picked = net.lift(x), at.batch if isinstance(at, View) else None
    length, batch = x.full_shape[axis], x.batch
    if length > EXACT:
        raise Unsupported(f"picking among more than {EXACT:,} values is not supported")
    if isinstance(at, np.ndarray):
        if ((at < -length) | (at >= length)).any():
            raise ValueError(f"it reads beyond an axis of size {length}")
        at = np.asarray(at % length)
        if at.size == 1:
            y = sliced(net, x, {axis: range(at.item(), at.item() + 1)})
            return net.reshape(y, (*y.full_shape[:axis], *at.shape, *y.full_shape[axis + 1 :]))
        if batch and batch.axis == axis:
            (at, picked), batch = _own_rows(batch, at), None
    if batch and (picked or batch.axis == axis):
        raise Unsupported(MIXES)
    batch = picked.moved(axis) if picked else batch and batch.moved((at.ndim - 1) * (batch.axis > axis))
    axes, grown = x.axes(also=[axis]), max(at.ndim, 1)
    node = net.add(Move("take", (axes.index(axis),)), net.lay(x, axes), net.lay(at, range(at.ndim)))
    after = [j for i in axes for j in (range(i, i + grown) if i == axis else [i + (grown - 1) * (i > axis)])]
    y = View.of(node, after, x.ndim + grown - 1, None)
    return replace(net.reshape(y, (*x.shape[:axis], *at.shape, *x.shape[axis + 1 :])), batch=batch)


@converts("GatherND")
def gather_points(net: Network, x: View, indices: np.ndarray, *, batch_dims: int = 0) -> View:
    only("batch_dims", batch_dims, 0)
    grid, rest = x.full_shape[: indices.shape[-1]], x.full_shape[indices.shape[-1] :]
    points = np.moveaxis(np.where(indices < 0, indices + grid, indices), -1, 0)
    at = np.asarray(np.ravel_multi_index(tuple(points), grid))
    return gather(net, net.reshape(x, (math.prod(grid), *rest)), at)


@converts("GatherElements")
def gather_elements(net: Network, x: Value, at: Value, *, axis: int = 0) -> View:
    if isinstance(x, View):
        x.across(axis)
    elif isinstance(at, View):
        at.across(axis)
    (x, at), batch = aligned((x, at))
    x, axes = net.lift(x), range(x.ndim)
    fitted = {i: range(n) for i, n in enumerate(at.shape) if i != axis % x.ndim and n < x.shape[i]}
    node = net.add(Move("take_along", (axis,)), net.lay(sliced(net, x, fitted), axes), net.lay(at, axes))
    return View.of(node, axes, x.ndim, batch)


@converts("TopK")
def top(net: Network, x: View, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    (axis,) = x.across(axis)
    if x.shape[axis] == 1:  # as when a batch of one is sorted by length
        return [x, np.zeros(x.full_shape, np.int64)]
    axes = x.axes()
    at = sliced(net, net.through(Apply("rank", (axes.index(axis), bool(largest))), x), {axis: range(k)})
    return [gather_elements(net, x, at, axis=axis), at]
