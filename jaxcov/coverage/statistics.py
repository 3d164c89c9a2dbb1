"""What criteria learn from training. All statistics share one pass, and some add another."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxcov.backends.execution import Execution
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import Domain
from jaxcov.core.errors import InputError
from jaxcov.core.pytree import PyTreeNode
from jaxcov.coverage.moments import Moments
from jaxcov.coverage.passes import DataStream, ModelPass, RowBatch, read_activations
from jaxcov.coverage.reading import FINITE, LOGITS, NEURONS, Activations, Need, Tap
from jaxcov.data.dataset import Dataset

Arrays = dict[str, np.ndarray]


class Sampler(PyTreeNode, metaclass=abc.ABCMeta):
    """Picks sets of vectors from a batch, whose moments are pooled over the training data."""

    covariance: ClassVar[bool] = False  # the moments include it

    @property
    @abc.abstractmethod
    def need(self) -> Need: ...

    @property
    @abc.abstractmethod
    def widths(self) -> list[int]:
        """The width of each set's vectors."""

    @abc.abstractmethod
    def sample(
        self, activations: Activations, right: Bool[Array, " b"]
    ) -> list[tuple[Float[Array, "b steps d"], Bool[Array, "b steps"]]]:
        """Returns each set's vectors, and which count. Rows are `right` unless they are misclassified."""


class NeuronSampler(Sampler):
    """Takes the values of all neurons, from which a profile gets their ranges."""

    neurons: int = struct.field(pytree_node=False)

    @property
    def need(self) -> Need:
        return NEURONS

    @property
    def widths(self) -> list[int]:
        return [self.neurons]

    def sample(self, activations: Activations, right: Bool[Array, " b"]) -> list[tuple[Array, Array]]:
        return [(activations[NEURONS][:, None], jnp.ones((len(right), 1), bool))]


class Statistic(Protocol):
    """Something that a criterion learns from the training data, and a profile stores under its name."""

    @property
    def name(self) -> str: ...

    @property
    def sampler(self) -> Sampler:
        """Statistics with equal samplers share their moments."""

    def result(self, training: "TrainingSet") -> Arrays:
        """Returns the arrays that a profile stores, once `training` has pooled the sampler's moments."""


class KeptRows(NamedTuple):
    """What a profile keeps of each training row."""

    finite: Bool[Any, " b"]
    predicted: Int[Any, " b"]  # None unless the logits are read
    vectors: list[Float[Any, "b _"]]


class ProfilePass(ModelPass):
    """Pools each sampler's moments in its carry, and outputs the neurons in some spans as `KeptRows`."""

    samplers: list[Sampler]
    spans: tuple[tuple[int, int], ...] = struct.field(pytree_node=False)

    def init(self) -> list[Moments]:
        return [Moments.empty(width, each.covariance) for each in self.samplers for width in each.widths]

    def observe(self, batch: RowBatch) -> tuple[list[Any], KeptRows]:
        activations, sets = self.read(batch), list[Any]()
        predicted = activations[LOGITS].argmax(axis=1).astype(jnp.int32) if LOGITS in activations else None
        right = batch.valid if batch.labels is None else predicted == batch.labels
        for sampler in self.samplers:
            for values, real in sampler.sample(activations, right):
                flat = values.reshape(real.size, values.shape[2]), (real & batch.valid[:, None]).ravel()
                # A covariance larger than its vectors is left to `absorb`, so that no shard holds one.
                is_large = sampler.covariance and values.shape[2] > real.size
                sets.append(flat if is_large else Moments.of(*flat, sampler.covariance))
        vectors = [activations[NEURONS][:, start:stop] for start, stop in self.spans]
        return sets, KeptRows(activations[FINITE], predicted, vectors)

    def absorb(self, carry: list[Moments], observed: Any, valid: Bool[Array, " b"]) -> tuple[Any, KeptRows]:
        sets, kept = observed
        new = (each if isinstance(each, Moments) else Moments.of(each[0], each[1], True) for each in sets)
        return [old.join(each) for old, each in zip(carry, new, strict=True)], kept


@dataclass(frozen=True)
class TrainingSet:
    """A model with its training data, and what passes over it have found."""

    subject: BoundModel
    domain: Domain
    data: Dataset
    labels: Int[np.ndarray, " rows"] | None  # its classes, if a statistic may ask which rows are right
    execution: Execution
    moments: dict[Sampler, list[Moments]] = field(default_factory=dict)
    derived: dict[Sampler, Arrays] = field(default_factory=dict)  # by one statistic, for others to reuse

    def pool(
        self, samplers: Iterable[Sampler], spans: Sequence[tuple[int, int]], needs: Iterable[Need]
    ) -> Iterator[tuple[slice, KeptRows]]:
        """Yields what is kept of each stretch of rows. At the end `moments` holds those of the samplers."""
        distinct = list(dict.fromkeys(samplers))
        needs = [*needs, *(sampler.need for sampler in distinct)]
        job = ProfilePass.create(self.subject, needs, self.execution.batch_size, distinct, tuple(spans))
        rows = DataStream(job, self.data, self.domain, self.execution, job.init(), self.labels)
        for stretch, kept in rows:
            if not kept.finite.all():
                row = self.data.first_row + stretch.start + kept.finite.argmin()
                raise InputError(f"row {row} of the profile makes a NaN or an infinity")
            yield stretch, kept
        pooled = iter(jax.device_get(rows.stream.carry))
        self.moments.update({sampler: [next(pooled) for _ in sampler.widths] for sampler in distinct})

    def read(self, tap: Tap) -> Iterator[tuple[Any, Bool[np.ndarray, " b"]]]:
        """Yields what the tap gives for each stretch of rows, and which of those are right."""
        labels = self.labels
        needs: list[Need] = [tap] if labels is None else [tap, LOGITS]
        for rows, parts in read_activations(self.subject, self.domain, self.data, needs, self.execution):
            right = parts[FINITE] if labels is None else parts[LOGITS].argmax(axis=1) == labels[rows]
            yield parts[tap.name], right
