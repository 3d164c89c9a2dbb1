"""Shortcuts that compute a mutant's first changed layer as a difference from the original's output.

A mutant changes few of a dense layer's weights, or few rows or channels of a narrow convolution's, and such
a layer is most of a small network's work.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from jaxcov.backends.compiling import is_cpu
from jaxcov.backends.cpu.corrected import (
    FUSED_ROWS,
    NewChannels,
    NewInputs,
    NewRows,
    NewWeights,
    Tiled,
    Turned,
)
from jaxcov.backends.cpu.tiled import GatherPool, TiledConv
from jaxcov.graph.activations import ACROSS_CHANNELS
from jaxcov.graph.graph import Node
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Activate, Dense, Dropout

_FEW = 1 / 3  # of the rows or channels, up to which a shortcut is quicker
_SHARES = (1 / 384, 1 / 96, 1 / 32)  # of a dense layer's weights, each of which needs a kernel
_TERM = 24  # multiplications of a matrix product that take as long as one scattered term


def _before(name: str) -> str:
    """Names the original's value, or a step of a shortcut. No layer's name starts so."""
    return f"\0{name}"


def _as_before(nodes: Sequence[Node], *, linear: bool) -> list[Node]:
    """Returns a straight run of the original's layers. If `linear`, it stops before the last activation."""
    inputs = [nodes[0].inputs, *((_before(node.name),) for node in nodes[:-1])]
    run = [
        replace(n, name=_before(n.name), inputs=i, tied=n.owner) for n, i in zip(nodes, inputs, strict=True)
    ]
    return [*run[:-1], replace(run[-1], activation="linear")] if linear else run


def _rows(old: Any, new: Any) -> np.ndarray:
    return np.flatnonzero((old["kernel"] != new["kernel"]).any(axis=-1))


def _channels(old: Any, new: Any) -> Any:
    """Flags the channels that differ."""
    return np.concatenate([(old[name] != new[name]).reshape(-1, old[name].shape[-1]) for name in old]).any(
        axis=0
    )


@dataclass(frozen=True)
class FewRows:
    """The shortcut for a convolution in which at most `size` rows of the kernel have changed."""

    size: int

    def rewrite(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """Returns what the original must work out first, and the mutant's layers in place of `nodes`."""
        first, (linear,) = nodes[0], _as_before(nodes[:1], linear=True)
        x = Node(_before(f"{first.name}/x"), Tiled(), first.inputs, ())
        y = replace(linear, name=_before(f"{first.name}/y"))
        op = NewRows(**dataclasses.asdict(first.op))
        return [x, y], [replace(first, op=op, inputs=(x.name, y.name)), *nodes[1:]]

    def make_weights(self, nodes: Sequence[Node], old: Params, new: Params) -> dict[str, Any]:
        """Returns the weights of the layers that `rewrite` has changed. Unused rows change nothing."""
        was, now = old[nodes[0].owner], new[nodes[0].owner]
        own, features = _rows(was, now), nodes[0].shape[-1]
        rows, delta = np.zeros(self.size, np.int32), np.zeros((features, self.size), np.float32)
        rows[: len(own)] = own
        delta[:, : len(own)] = (now["kernel"] - was["kernel"]).reshape(-1, features)[own].T
        return {nodes[0].name: {"rows": rows, "delta": delta}}


@dataclass(frozen=True)
class FewChannels:
    """The shortcut for a convolution in which at most `size` output channels have changed."""

    size: int
    length: int  # of the run of layers that keep the channels apart
    onward: bool  # the convolution after them takes the difference too
    rows: FewRows | None = None  # the shortcut to those channels, if few of their weights differ

    def rewrite(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        setup = _as_before(nodes[: self.length + self.onward], linear=self.onward)
        if self.rows:
            (x, y), nodes = self.rows.rewrite(nodes)
            setup[:1] = x, y, replace(setup[0], op=Activate(), inputs=(y.name,), tied=None)
        run, last = nodes[: self.length], nodes[self.length - 1]
        narrow = [replace(node, shape=(*node.shape[:-1], self.size)) for node in run]
        narrow[0] = replace(narrow[0], op=replace(run[0].op, features=self.size))  # type: ignore[call-arg]
        if not self.onward:
            narrow[-1] = replace(narrow[-1], name=_before(f"{last.name}/narrow"), tied=last.owner)
            joined = Node(last.name, NewChannels(), (narrow[-1].name, _before(last.name)), last.shape)
            return setup, [*narrow, joined, *nodes[self.length :]]
        reader, *later = nodes[self.length :]
        op = replace(NewInputs(**dataclasses.asdict(reader.op)), bias=False)
        joined = replace(reader, op=op, inputs=(last.name, _before(last.name), _before(reader.name)))
        return setup, [*narrow, joined, *later]

    def make_weights(self, nodes: Sequence[Node], old: Params, new: Params) -> dict[str, Any]:
        first: Any = nodes[0]
        joined: Any = nodes[self.length]
        channels = np.argsort(~_channels(old[first.owner], new[first.owner]), kind="stable")[: self.size]
        own = {"channels": channels.astype(np.int32)}
        was, now = ({name: w[..., channels] for name, w in each[first.owner].items()} for each in (old, new))
        if self.rows:
            narrow = self.rows.make_weights(nodes, {first.owner: was}, {first.owner: now})[first.name] | own
        else:
            narrow = first.op.pack(now)
        if self.onward:
            own |= joined.op.pack({"kernel": old[joined.owner]["kernel"][..., channels, :]})
        return {first.name: narrow, joined.name: own}


@dataclass(frozen=True)
class FewWeights:
    """The shortcut for a dense layer in which at most `size` weights have changed."""

    size: int

    def rewrite(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        first, (before,) = nodes[0], _as_before(nodes[:1], linear=True)
        turned = [
            Node(_before(f"{first.name}/{part}"), Turned(), (name,), ())
            for part, name in (("x", first.inputs[0]), ("y", before.name))
        ]
        return [before, *turned], [
            replace(first, op=NewWeights(), inputs=tuple(node.name for node in turned)),
            *nodes[1:],
        ]

    def make_weights(self, nodes: Sequence[Node], old: Params, new: Params) -> dict[str, Any]:
        was, now = (cast(Any, params[nodes[0].owner]) for params in (old, new))
        own, features = np.flatnonzero(was["kernel"] != now["kernel"]), nodes[0].shape[-1]
        places, delta = np.zeros(self.size, np.int32), np.zeros(self.size, np.float32)
        places[: len(own)], delta[: len(own)] = own, now["kernel"].take(own) - was["kernel"].take(own)
        bias = now["bias"] - was["bias"] if "bias" in was else np.zeros(features, np.float32)
        return {
            nodes[0].name: {
                "rows": places // features,
                "columns": places % features,
                "delta": delta,
                "bias": bias,
            }
        }


Shortcut = FewRows | FewChannels | FewWeights


def _round_up(count: int) -> int:
    """Rounds up to one of a few sizes, since each needs a kernel."""
    step = 1 << max(count.bit_length() - 2, 1)
    return -(-count // step) * step


def _straight_run(nodes: Sequence[Node]) -> tuple[int, Node | None]:
    """Returns how many layers keep the first's channels apart, and the one that reads the last of them."""
    for length, node in enumerate(nodes, 1):
        readers = [later for later in nodes[length:] if node.name in later.inputs]
        if len(readers) != 1 or readers[0] is not nodes[length]:
            break
        if (
            not isinstance(readers[0].op, GatherPool | Activate | Dropout)
            or readers[0].activation in ACROSS_CHANNELS
        ):
            return length, readers[0]
    return length, None


def _of_dense(was: Any, now: Any) -> Shortcut | None:
    count, kernel = np.count_nonzero(was["kernel"] != now["kernel"]), was["kernel"]
    sizes = (math.ceil(share * kernel.size) for share in _SHARES)
    return next((FewWeights(n) for n in sizes if count <= n <= kernel.size / _TERM - kernel.shape[1]), None)


def find_shortcut(nodes: Sequence[Node], old: Params, changed: Params) -> Shortcut | None:
    """Returns the shortcut, if any pays, for a mutant whose first changed layer is the first of `nodes`."""
    first = nodes[0]
    if not is_cpu() or first.owner not in changed or first.activation in ACROSS_CHANNELS:
        return None
    was, now = old[first.owner], {**old[first.owner], **changed[first.owner]}
    if isinstance(first.op, Dense) and len(first.shape) == 1:
        return _of_dense(was, now)
    if not isinstance(first.op, TiledConv):
        return None
    rows, channels = _round_up(len(_rows(was, now))), _round_up(int(_channels(was, now).sum()))
    few_rows = "bias" not in changed[first.owner] and rows <= _FEW * math.prod(was["kernel"].shape[:-1])
    if channels <= _FEW * first.op.features:
        length, reader = _straight_run(nodes)
        onward = reader is not None and isinstance(reader.op, TiledConv) and reader.owner not in changed
        if onward or not few_rows:
            return FewChannels(
                channels, length, onward, FewRows(rows) if few_rows and rows <= FUSED_ROWS else None
            )
    return FewRows(rows) if few_rows else None
