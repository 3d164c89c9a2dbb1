"""The interface between the fuzzer and its mutators."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.core.domain import Batch, Domain
from jaxcov.core.motion import Motion, make_still
from jaxcov.core.pytree import PyTreeNode
from jaxcov.data.dataset import FixedInputs, Rows
from jaxcov.search.hashing import Key

Genomes = Any  # a pytree of rows: an input, and what its validity rule must remember


class Offspring(NamedTuple):
    genomes: Genomes
    mutation: Int[Array, " b"]  # an index into the mutator's `names`
    valid: Bool[Array, " b"]


class Mutator(PyTreeNode, metaclass=abc.ABCMeta):
    """Makes mutants of one kind of input. `encode`, `columns`, `distances` and `holds` run on the host."""

    side_by_side: ClassVar[bool] = False  # it runs a model, so even a CPU mutates all parents at once

    @property
    @abc.abstractmethod
    def names(self) -> Sequence[str]:
        """The name of each mutation with each of its parameters."""

    @abc.abstractmethod
    def encode(self, domain: Domain, seeds: Rows) -> Genomes: ...

    def with_fixed(self, fixed: FixedInputs) -> Self:
        """Returns the mutator for a parent with these fixed inputs, which matter if it runs a model."""
        return self

    @abc.abstractmethod
    def __call__(self, key: Key, parent: Genomes, quota: Int[Array, ""], most: int) -> Offspring:
        """Returns `most` rows from one parent, of which up to `quota` are valid, each one mutation away."""

    @abc.abstractmethod
    def identity(self, genomes: Genomes) -> Shaped[Array, "b values"]:
        """Returns rows by which duplicates are found: they are equal if the inputs are."""

    @abc.abstractmethod
    def inputs(self, domain: Domain, genomes: Genomes) -> Batch:
        """Returns what `domain.view` would give for the stored input."""

    def find_motion(self, mutation: Int[Array, " b"]) -> Motion:
        """Returns how each of these mutations moves an image. At most one of a line of descent may."""
        return make_still(len(mutation))

    def fair(self, genomes: Genomes) -> Bool[Array, " b"] | bool:
        """Tells which inputs are close enough to their seeds to be findings.

        By default all valid ones are.
        """
        return True

    @abc.abstractmethod
    def potential(self, genomes: Genomes) -> Float[Array, " b"]:
        """Returns how much further the validity rule lets each input change."""

    @abc.abstractmethod
    def columns(self, domain: Domain, genomes: Genomes, like: Rows) -> dict[str, np.ndarray]:
        """Returns `x`, of the type and shape of the rows `like`, and whatever `holds` needs."""

    def distances(self, domain: Domain, seeds: Rows, x: Rows) -> dict[str, np.ndarray]:
        """Returns what `domain.distances` does."""
        return domain.distances(seeds, x)

    @abc.abstractmethod
    def holds(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        """Tells whether stored rows obey the validity rule."""
