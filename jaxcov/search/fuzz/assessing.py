"""Runs the models on a fuzzer's batches, in pieces if a whole batch would keep a core for long."""

import threading
from collections.abc import Sequence

import jax

from jaxcov.backends import mesh
from jaxcov.backends.compiling import backend
from jaxcov.core.buffers import join_rows, make_zeros, take_rows
from jaxcov.coverage.criterion import Criterion
from jaxcov.graph.cost import estimate_work
from jaxcov.search.fuzz import step
from jaxcov.search.fuzz.step import Assessment, Fuzz, Mutants

_PIECE_WORK = 2**37  # multiplications, about a second of a core


def choose_piece_size(fuzz: Fuzz, lanes: int) -> int:
    """Returns how many of a batch's `lanes` mutants go through the models at once. It divides `lanes`."""
    if backend() != "cpu":
        return lanes
    affordable = _PIECE_WORK // estimate_work(*(subject.graph for subject in fuzz.subjects))
    return max(size for size in range(1, min(max(affordable, 1), lanes) + 1) if lanes % size == 0)


class Assessor:
    """Applies `step.assess` to batches that are shaped like `nothing`, in pieces of `size` mutants."""

    def __init__(self, fuzz: Fuzz, criteria: Sequence[Criterion], nothing: Mutants, size: int) -> None:
        self._kernel = mesh.Batched(step.assess, fuzz, criteria)
        self._pieces = [slice(start, start + size) for start in range(0, len(nothing.valid), size)]
        self._blank_piece = make_zeros(self._kernel.lower(take_rows(nothing, self._pieces[0])))
        self.blank: Assessment = join_rows([self._blank_piece] * len(self._pieces))
        self.halt = threading.Event()  # once it is set, results are not wanted and pieces are left out

    def compile(self) -> None:
        self._kernel.compile()

    def _assess_piece(self, pieces: Sequence[Mutants]) -> list[Assessment]:
        if self.halt.is_set() or not any(piece.valid.any() for piece in pieces):
            return [self._blank_piece] * len(pieces)
        return jax.device_get(self._kernel((piece,) for piece in pieces))

    def __call__(self, batches: Sequence[Mutants]) -> list[tuple[Mutants, Assessment]]:
        """Returns each batch with its assessment, once that is computed."""
        if len(self._pieces) == 1:
            found = self._kernel((mutants,) for mutants in batches)
            jax.block_until_ready(found[0].fails)
        else:
            on_host = jax.device_get(list(batches))
            pieces = [self._assess_piece(take_rows(on_host, piece)) for piece in self._pieces]
            found = [join_rows(own) for own in zip(*pieces, strict=True)]
        return list(zip(batches, found, strict=True))
