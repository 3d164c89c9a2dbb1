"""The family tree of a corpus, which the host keeps since an evicted entry may be a finding's ancestor."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

Numbers = Int[np.ndarray, " n"]


class Lineage:
    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._size = np.array(names), 0
        self._tree = np.zeros((1024, 3), np.int32)  # parent, mutation, and whether it has been reported

    @property
    def rows(self) -> Int[np.ndarray, "entries 3"]:
        return self._tree[: self._size]

    @rows.setter
    def rows(self, rows: Int[np.ndarray, "entries 3"]) -> None:
        self._tree, self._size = np.pad(rows, ((0, 1024), (0, 0))), len(rows)

    def add_seeds(self, count: int) -> None:
        self.add(np.full(count, -1), np.zeros(count, int))

    def add(self, parents: Numbers, mutations: Numbers) -> None:
        """Records the entries that were queued next."""
        start, self._size = self._size, self._size + len(parents)
        if self._size > len(self._tree):
            self._tree = np.pad(self._tree, ((0, self._size), (0, 0)))
        self._tree[start : self._size, 0], self._tree[start : self._size, 1] = parents, mutations

    def report(self, ids: Numbers) -> dict[str, np.ndarray]:
        """Returns these entries and their ancestors, but for seeds and for those reported before."""
        found = [ids[:0]]
        while len(ids := np.unique(ids[(self._tree[ids, 0] >= 0) & (self._tree[ids, 2] == 0)])):
            found.append(ids)
            self._tree[ids, 2] = 1
            ids = self._tree[ids, 0]
        parents, mutations, _ = self._tree[entries := np.concatenate(found)].T
        return {"entry": entries, "parent": parents, "mutation": self.names[mutations]}
