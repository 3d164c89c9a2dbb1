"""The rows that kill each mutant, and DeepMutation's scores.

T′ holds the rows that the original gets right. A row of T′ with label c kills class c of a mutant that gets
it wrong. The mutation score is the share of (mutant, class) pairs that are killed, and the average error
rate (AER) the mean over the mutants of the share of T′ that each gets wrong.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.mutation.scoring import Bits

_CHUNK = 2**24  # bits unpacked at once


class ErrorCounts(NamedTuple):
    errors: Int[np.ndarray, "mutants classes"]
    rows_right: Int[np.ndarray, "mutants classes"]  # rows of T′

    @property
    def killed(self) -> Bool[np.ndarray, "mutants classes"]:
        return self.errors > 0

    @property
    def scores(self) -> Float[np.ndarray, " mutants"]:
        return self.killed.mean(axis=1)

    @property
    def error_rates(self) -> Float[np.ndarray, " mutants"]:
        return self.errors.sum(axis=1) / np.maximum(self.rows_right.sum(axis=1), 1)

    @property
    def class_error_rates(self) -> Float[np.ndarray, "mutants classes"]:
        return self.errors / np.maximum(self.rows_right, 1)


class Kills(NamedTuple):
    """The rows that kill each mutant. A retrained mutant's original is the control."""

    bits: Bits  # flags the rows that kill
    right: Bool[np.ndarray, "originals rows"]
    original: Int[np.ndarray, " mutants"]  # each mutant's row of `right`
    labels: Int[np.ndarray, " rows"]
    classes: int

    def take(self, mutants: Any) -> "Kills":
        return self._replace(bits=self.bits[mutants], original=self.original[mutants])

    def count_errors(self, rows: Int[np.ndarray, " some"] | None = None) -> ErrorCounts:
        """Counts the errors on the test set of these rows, or of all."""
        rows = np.arange(len(self.labels)) if rows is None else rows
        rows = rows[self.labels[rows].argsort(kind="stable")]
        present, starts = np.unique(self.labels[rows], return_index=True)

        def by_class(flags: np.ndarray) -> np.ndarray:
            counts = np.zeros((len(flags), self.classes), np.int32)
            counts[:, present] = np.add.reduceat(flags.take(rows, axis=1), starts, axis=1, dtype=np.int32)
            return counts

        step = max(_CHUNK // len(self.labels), 1)
        chunks = np.split(self.bits, range(step, len(self.bits), step))
        errors = np.concatenate([by_class(np.unpackbits(chunk, axis=1)) for chunk in chunks])
        return ErrorCounts(errors, by_class(self.right)[self.original])
