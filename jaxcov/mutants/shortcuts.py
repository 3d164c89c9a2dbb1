"""A mutant of a narrow convolution changes few of its kernel's rows, or few of its channels.

Such layers are most of a small network's work, so only the difference from the original is computed.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxcov.models.activations import ACROSS_CHANNELS
from jaxcov.models.graph import Node
from jaxcov.models.lowering.corrected import NewChannels, NewInputs, NewRows
from jaxcov.models.lowering.tiled import GatherPool, TiledConv
from jaxcov.models.module import Params
from jaxcov.models.ops import Activate, Dropout

_FEW = 1 / 3  # of the rows or channels, up to which a shortcut is quicker


def _before(name: str) -> str:
    """Names the original's value. No layer's name starts so."""
    return f"\0{name}"


def _as_before(nodes: Sequence[Node], *, linear: bool) -> list[Node]:
    """A straight run of the original's layers. If `linear`, it stops before the last activation."""
    inputs = [nodes[0].inputs, *((_before(node.name),) for node in nodes[:-1])]
    run = [
        replace(n, name=_before(n.name), inputs=i, tied=n.owner) for n, i in zip(nodes, inputs, strict=True)
    ]
    return [*run[:-1], replace(run[-1], activation="linear")] if linear else run


def _rows(old: Any, new: Any) -> np.ndarray:
    return np.flatnonzero((old["kernel"] != new["kernel"]).any(axis=-1))


def _channels(old: Any, new: Any) -> Any:
    """Flags those that differ."""
    return np.concatenate([(old[name] != new[name]).reshape(-1, old[name].shape[-1]) for name in old]).any(
        axis=0
    )


@dataclass(frozen=True)
class FewRows:
    size: int

    def rewritten(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """What the original must work out first, and the mutant's layers in place of `nodes`."""
        first, op = nodes[0], NewRows(**dataclasses.asdict(nodes[0].op))
        return _as_before([first], linear=True), [
            replace(first, op=op, inputs=(*first.inputs, _before(first.name))),
            *nodes[1:],
        ]

    def weights(self, nodes: Sequence[Node], old: Params, new: Params) -> dict[str, Any]:
        """For the layers of `rewritten` that it has changed. Rows to spare change nothing."""
        was, now = old[nodes[0].owner], new[nodes[0].owner]
        own, features = _rows(was, now), nodes[0].shape[-1]
        rows, delta = np.zeros(self.size, np.int32), np.zeros((features, self.size), np.float32)
        rows[: len(own)], delta[:, : len(own)] = (
            own,
            (now["kernel"] - was["kernel"]).reshape(-1, features)[own].T,
        )
        return {nodes[0].name: {"rows": rows, "delta": delta}}


@dataclass(frozen=True)
class FewChannels:
    size: int
    length: int  # of the run of layers that keep the channels apart
    onward: bool  # the convolution after them takes the difference too

    def rewritten(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        run, last = nodes[: self.length], nodes[self.length - 1]
        narrow = [replace(node, shape=(*node.shape[:-1], self.size)) for node in run]
        narrow[0] = replace(narrow[0], op=replace(run[0].op, features=self.size))  # type: ignore[call-arg]
        if not self.onward:
            narrow[-1] = replace(narrow[-1], name=_before(_before(last.name)), tied=last.owner)
            joined = Node(last.name, NewChannels(), (narrow[-1].name, _before(last.name)), last.shape)
            return _as_before(run, linear=False), [*narrow, joined, *nodes[self.length :]]
        reader, *later = nodes[self.length :]
        op = replace(NewInputs(**dataclasses.asdict(reader.op)), bias=False)
        joined = replace(reader, op=op, inputs=(last.name, _before(last.name), _before(reader.name)))
        return _as_before([*run, reader], linear=True), [*narrow, joined, *later]

    def weights(self, nodes: Sequence[Node], old: Params, new: Params) -> dict[str, Any]:
        first: Any = nodes[0]
        joined: Any = nodes[self.length]
        channels = np.argsort(~_channels(old[first.owner], new[first.owner]), kind="stable")[: self.size]
        own = {"channels": channels.astype(np.int32)}
        if self.onward:
            own |= joined.op.pack({"kernel": old[joined.owner]["kernel"][..., channels, :]})
        return {
            first.name: first.op.pack({name: w[..., channels] for name, w in new[first.owner].items()}),
            joined.name: own,
        }


Shortcut = FewRows | FewChannels


def _rounded(count: int) -> int:
    """Up to one of a few sizes, since each needs a kernel."""
    step = 1 << max(count.bit_length() - 2, 1)
    return -(-count // step) * step


def _straight_run(nodes: Sequence[Node]) -> tuple[int, Node | None]:
    """How many layers keep the first's channels apart, and the one layer that reads the last of them."""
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


def shortcut(nodes: Sequence[Node], old: Params, changed: Params) -> Shortcut | None:
    """For a mutant whose first changed layer is the first of `nodes`."""
    first = nodes[0]
    if (
        not isinstance(first.op, TiledConv)
        or first.owner not in changed
        or first.activation in ACROSS_CHANNELS
    ):
        return None
    was, now = old[first.owner], {**old[first.owner], **changed[first.owner]}
    rows, channels = _rounded(len(_rows(was, now))), _rounded(int(_channels(was, now).sum()))
    few_rows = "bias" not in changed[first.owner] and rows <= _FEW * math.prod(was["kernel"].shape[:-1])
    if channels <= _FEW * first.op.features:
        length, reader = _straight_run(nodes)
        onward = reader is not None and isinstance(reader.op, TiledConv) and reader.owner not in changed
        if onward or not few_rows:
            return FewChannels(channels, length, onward)
    return FewRows(rows) if few_rows else None
