"""What the fuzz engine asks of a mutator."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.core.domain import Batch, Domain
from jaxcov.data.dataset import Rows
from jaxcov.search.hashing import Key

Genomes = Any  # a pytree of rows: an input, and what its validity rule must remember


class Offspring(NamedTuple):
    genomes: Genomes
    mutation: Int[Array, " b"]  # an index into the mutator's `names`
    valid: Bool[Array, " b"]


class Mutator(struct.PyTreeNode, metaclass=abc.ABCMeta):
    """`encode`, `columns` and `holds` run on the host. The others are traceable."""

    side_by_side: ClassVar[bool] = False  # it runs a model, so even a CPU mutates all parents at once

    @property
    @abc.abstractmethod
    def names(self) -> Sequence[str]:
        """Of each mutation with each of its parameters."""

    @abc.abstractmethod
    def encode(self, domain: Domain, seeds: Rows) -> Genomes: ...

    @abc.abstractmethod
    def __call__(self, key: Key, parent: Genomes, quota: Int[Array, ""], most: int) -> Offspring:
        """`most` rows from one parent, of which up to `quota` are valid, each one mutation away."""

    @abc.abstractmethod
    def identity(self, genomes: Genomes) -> Shaped[Array, "b values"]:
        """Rows that are equal if the inputs are."""

    @abc.abstractmethod
    def inputs(self, domain: Domain, genomes: Genomes) -> Batch:
        """What `domain.view` would give for the stored input."""

    def fair(self, genomes: Genomes) -> Bool[Array, " b"] | bool:
        """Which are close enough to their seeds to be findings, if not every valid mutant is."""
        return True

    @abc.abstractmethod
    def potential(self, genomes: Genomes) -> Float[Array, " b"]:
        """How much room the validity rule leaves each."""

    @abc.abstractmethod
    def columns(self, domain: Domain, genomes: Genomes, like: Rows) -> dict[str, np.ndarray]:
        """`x`, of the type and shape of the rows `like`, and whatever `holds` needs."""

    @abc.abstractmethod
    def holds(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        """Whether stored rows obey the validity rule."""
