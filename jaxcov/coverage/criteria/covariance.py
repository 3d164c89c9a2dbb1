"""Neural coverage (Yuan, Pang and Wang, "Revisiting Neuron Coverage for DNN Testing", ICSE 2023)."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.core.options import whole
from jaxcov.coverage.criterion import Coverage, Criterion, Flags, setting
from jaxcov.coverage.reading import NEURONS, Activations
from jaxcov.graph.ops import PRECISION

MAX_ENTRIES = 2**28

Values = Float[Array, "b n"]


class Covariance(NamedTuple):
    """The mean and covariance of one layer's neurons, with divisor `size`."""

    size: Any
    mean: Any
    covariance: Any

    @classmethod
    def of(cls, a: Values, counts: Flags) -> "Covariance":
        size = counts.sum(dtype=jnp.int32)
        share = 1 / jnp.maximum(size, 1)  # XLA would turn a division into this product in some loops alone
        mean = jnp.where(counts[:, None], a, 0).sum(axis=0) * share
        centred = jnp.where(counts[:, None], a - mean[None], 0)
        return cls(size, mean, jnp.matmul(centred.T, centred, precision=PRECISION) * share)

    def merge(self, other: "Covariance") -> "Covariance":
        size, gap = self.size + other.size, other.mean - self.mean
        w = other.size / jnp.maximum(size, 1)
        covariance = (1 - w) * self.covariance + w * other.covariance + w * (1 - w) * jnp.outer(gap, gap)
        return Covariance(size, self.mean + w * gap, covariance)

    def term(self) -> Any:
        return abs(self.covariance).mean()


Layers = list[Covariance]


class NeuralCoverage(Criterion):
    """NLC = Σ over layers of (1/m²) Σ_ij |Σ_ij|, where Σ is the covariance of the layer's m neurons.

    A batch's rows are all new if together they raise the value.
    """

    about = "Sum over layers of the mean absolute covariance of their neurons; unbounded"
    monotone = False
    efficient_rows = 64

    def bound(self, subject: BoundModel) -> Self:
        if sum(width**2 for _, width in subject.widths) > MAX_ENTRIES:
            raise InputError(f"its covariances have more than {MAX_ENTRIES:,} entries; count fewer --layers")
        return super().bound(subject)

    def init(self) -> Layers:
        return [
            Covariance(np.zeros((), np.int32), np.zeros(m, np.float32), np.zeros((m, m), np.float32))
            for _, m in self.widths
        ]

    def observe(self, activations: Activations) -> Values:
        return activations[NEURONS]

    def _moments(self, seen: Values, counts: Flags) -> Layers:
        return [Covariance.of(seen[:, span], counts) for span in self.spans.values()]

    def update(self, state: Layers, seen: Values, counts: Flags) -> tuple[Layers, Flags]:
        after = self.merge(state, self._moments(seen, counts))
        return after, counts & (sum(map(Covariance.term, after)) > sum(map(Covariance.term, state)))

    def merge(self, state: Layers, other: Layers) -> Layers:
        return [ours.merge(theirs) for ours, theirs in zip(state, other, strict=True)]

    def value(self, state: Layers, name: str = "") -> Coverage:
        terms = [float(moments.term()) for moments in jax.device_get(state)]
        return Coverage(
            name,
            sum(terms),
            None,
            {layer: (term, None) for layer, term in zip(self.spans, terms, strict=True)},
        )


class RisingNeuralCoverage(NeuralCoverage):
    """NLC as its authors' program computes it: a batch is merged only into the layers whose term rises."""

    about = "NLC that takes each batch only into the layers where it rises"
    ordered = True
    monotone = True
    batch: int = setting(whole(2, 4096), 10, static=True)

    @property
    def group(self) -> int:
        return self.batch

    def update(self, state: Layers, seen: Values, counts: Flags) -> tuple[Layers, Flags]:
        def offer(before: Layers, batch: tuple[Values, Flags]) -> tuple[Layers, Bool[Array, ""]]:
            offered = self.merge(before, self._moments(*batch))
            rises = [new.term() > old.term() for new, old in zip(offered, before, strict=True)]
            kept = [
                Covariance(*(jnp.where(rise, *pair) for pair in zip(new, old, strict=True)))
                for rise, new, old in zip(rises, offered, before, strict=True)
            ]
            return kept, jnp.array(rises).any()

        rows = (
            jnp.pad(seen, ((0, -len(seen) % self.batch), (0, 0))),
            jnp.pad(counts, (0, -len(seen) % self.batch)),
        )
        batches = rows[0].reshape(-1, self.batch, self.neurons), rows[1].reshape(-1, self.batch)
        state, rose = lax.scan(offer, state, batches)
        return state, counts & rose.repeat(self.batch)[: len(counts)]
