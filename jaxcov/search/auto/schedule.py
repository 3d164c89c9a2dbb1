"""Who gets the next attempt: which family of changes, and which seeds. It reads no clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Bool, Float, Int

_LEAST_SHARE = 0.2  # of the work, for a family that is reported apart
_NEAR, _FAR = 0.02, 4.0  # the ends of a seed's distance from failing
_FEW, _LATEST, _LEAST_PATIENCE = 16, 256, 0.25


@dataclass
class BanditStats:
    """What one family has cost and found."""

    cost: float  # in forward passes; a head start of the others counts too
    recent: float = 0.0  # failing seeds, weighted by the square of how far into its work each came

    def add(self, cost: float, found: int) -> None:
        self.recent = self.recent * (self.cost / (self.cost + cost)) ** 2 + found
        self.cost += cost


def next_family(ledgers: Sequence[BanditStats], apart: bool) -> int:
    """The one that has lately found most for its cost. One more find each keeps a dry one in the running."""
    costs = np.array([ledger.cost for ledger in ledgers])
    if apart and costs.min() < _LEAST_SHARE * costs.sum():
        return int(costs.argmin())
    return int(np.argmax([(ledger.recent + 1) / ledger.cost for ledger in ledgers]))


class SeedQueue(struct.PyTreeNode):
    """One family's record of each seed. Its arrays change in place."""

    attempts: Int[np.ndarray, " seeds"]
    distance: Float[np.ndarray, " seeds"]  # the least margin left, over the margin gained; inf if unknown
    queue: Int[np.ndarray, " some"]
    needed: Float[np.ndarray, " latest"]  # the patience of the first attempts that found a failure

    @classmethod
    def of(cls, order: Int[np.ndarray, " seeds"]) -> "SeedQueue":
        seeds = len(order)
        return cls(np.zeros(seeds, np.int32), np.full(seeds, np.inf, np.float32), order, np.ones(1))

    @property
    def patience(self) -> float:
        """Twice what three in four needed. Where it cuts many off, those that it lets through raise it."""
        if len(self.needed) < _FEW:
            return 1.0
        return max(2 * float(np.sort(self.needed)[len(self.needed) * 3 // 4]), _LEAST_PATIENCE)

    def having_needed(self, patience: Float[np.ndarray, " b"]) -> "SeedQueue":
        """A failure at the first step needs none. Those come in first, and would drag it down."""
        return self.replace(needed=np.append(self.needed, patience[patience > 0])[-_LATEST:])

    def note(self, rows: Int[np.ndarray, " b"], first: Float[Any, "*b"], best: Float[Any, "*b"]) -> None:
        with np.errstate(all="ignore"):
            distance = np.nan_to_num(-best / np.maximum(best - first, 0), nan=_FAR)
        np.minimum.at(self.distance, rows, np.clip(distance, 0, _FAR))

    def taken(
        self, room: int, open_seeds: Bool[np.ndarray, " seeds"], most_attempts: float
    ) -> tuple["SeedQueue", Int[np.ndarray, " b"]]:
        """Each seed once, and then those that came closest for the attempts that they have had."""
        queue, rows = self.queue, self.queue[:0]
        while len(queue) and len(rows) < room:
            more, queue = np.split(queue, [room - len(rows)])
            rows = np.append(rows, more[open_seeds[more]])
        if not len(rows):
            ready = np.flatnonzero(open_seeds & np.isfinite(self.distance) & (self.attempts < most_attempts))
            order = np.argsort((self.distance[ready] + _NEAR) * self.attempts[ready], kind="stable")
            # A sixteenth at a time, so that sorting costs little for each.
            rows, queue = np.split(ready[order[: max(room // 4, len(ready) // 16, 1)]], [room])
        self.attempts[rows] += 1
        return self.replace(queue=queue), rows
