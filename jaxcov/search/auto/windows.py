"""Chooses the seeds that are on the device. Data that is too large for it goes there a window at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxcov.core.buffers import make_zeros, take_rows
from jaxcov.core.domain import Domain
from jaxcov.data.dataset import Dataset
from jaxcov.search import hashing
from jaxcov.search.auto.attack import UNLIMITED, Attack
from jaxcov.search.auto.schedule import SeedQueue
from jaxcov.search.auto.slots import SeedRows
from jaxcov.search.oracles import Expected

WINDOW_BYTES = 2**28

_ROWS_PER_SLOT, _ROWS = (
    64,
    2**16,
)  # a window has at most the greater of these, since each batch ranks them all
_READ_VALUES = 2**22  # at once


class Windows:
    """Chooses and reads the windows, and keeps the queue of all seeds.

    Every seed gets its first attempts in a random order. Then each window has the seeds that came closest.
    """

    def __init__(
        self, data: Dataset, domain: Domain, attacks: Sequence[Attack], given: Expected, seed: int, slots: int
    ) -> None:
        self.data, self._domain, self._attacks, self._given, self._seed = data, domain, attacks, given, seed
        self._order = np.random.default_rng(seed).permutation(len(data))
        self.queue, self.rows = SeedQueue.create(len(attacks), len(data)), self._order[:0]
        self._like = self._read(self._order[:1])
        fitting = WINDOW_BYTES // sum(leaf.nbytes for leaf in jax.tree.leaves(self._like))
        most = min(fitting, max(_ROWS, _ROWS_PER_SLOT * slots))
        # A power of 2, so that data of about one size shares its kernels.
        self.size = max(min(1 << (len(data) - 1).bit_length(), most), slots)

    @property
    def streams(self) -> bool:
        return len(self.data) > self.size

    def _read(self, rows: Int[np.ndarray, " b"]) -> SeedRows:
        x = self.data.take(rows)
        key: Any = np.full(len(rows), self._seed, np.uint32)
        key = hashing.mixed(
            hashing.mixed(hashing.mixed(key) + (self.data.first_row + rows).astype(np.uint32))
        )
        encoded = [attack.encode_rows(self._domain, self.data, rows, x) for attack in self._attacks]
        given = take_rows(self._given, rows)
        return SeedRows(self._domain.pack(x), self.data.take_fixed(rows), given, key, encoded)

    def read_seeds(self) -> SeedRows:
        """Returns the window's seeds, padded with zeros."""
        seeds, step = make_zeros(self._like, self.size), max(_READ_VALUES // self._domain.size, 1)
        for start in range(0, len(self.rows), step):
            parts = jax.tree.leaves(self._read(self.rows[start : start + step]))
            for whole, part in zip(jax.tree.leaves(seeds), parts, strict=True):
                whole[start : start + len(part)] = part
        return seeds

    def read_queue(self) -> SeedQueue:
        """Returns the window's part of the queue, padded with closed seeds."""
        padding = (0, 0), (0, self.size - len(self.rows))
        return SeedQueue._make(np.pad(part[:, self.rows], padding) for part in self.queue)

    def write_queue(self, queue: SeedQueue) -> None:
        for whole, part in zip(self.queue, queue, strict=True):
            whole[:, self.rows] = part[:, : len(self.rows)]

    def choose_next(self, required: Bool[np.ndarray, " families"]) -> int:
        """Moves to the next window, which is empty if no seed is left. Returns the attempts allowed."""
        lacking = self.queue.lacks_first_attempt[required].any(axis=0)[self._order]
        if lacking.any():
            self.rows = self._order[lacking][: self.size]
            return 1 if self.streams else UNLIMITED
        priorities = self.queue.rank(np.array([a.most_attempts for a in self._attacks]))[:, self._order]
        # The families take turns to name a seed, since their priorities do not compare.
        ranks = priorities.argsort(axis=1, kind="stable").argsort(axis=1)
        ranks = np.where(priorities < np.inf, ranks, np.inf).min(axis=0)
        self.rows = self._order[ranks.argsort(kind="stable")[: min((ranks < np.inf).sum(), self.size)]]
        return UNLIMITED
