"""testRNN's mutations of continuous inputs, and its radius, outside which a test is no finding."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import take_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.data.dataset import FixedInputs, Rows
from jaxcov.graph.layout import in_stages, stored
from jaxcov.search import hashing
from jaxcov.search.hashing import Key
from jaxcov.search.mutators.base import Mutator, Offspring
from jaxcov.search.oracles import Oracle

NORMS = ("rms", "l2", "linf", "code")

_INSIDE = 0.98  # of the radius, which leaves room for rounding to whole numbers
_MOST_STEPS = 5


class ContinuousGenomes(NamedTuple):
    x: Float[Any, "*b values"]
    seed: Float[Any, "*b values"]


def distance(norm: str, domain: Domain, seed: Any, x: Any) -> Any:
    """Returns each row's distance from its seed, for NumPy and JAX arrays alike.

    The norm `code` is the change's largest singular value, divided by the number of values that changed.
    """
    xp, change = x.__array_namespace__(), (x - seed) / domain.unit
    if norm == "linf":
        return xp.abs(change).max(axis=1)
    if norm == "code":
        matrices = change.reshape(len(x), domain.shape[0], domain.size // domain.shape[0])
        spectral = functools.partial(xp.linalg.matrix_norm, ord=2)
        # One at a time: a batch of SVDs waits for XLA's threads, and hangs if other kernels hold them all.
        largest = spectral(matrices) if xp is np else lax.map(spectral, matrices)
        return largest / xp.maximum((change != 0).sum(axis=1), 1)
    squares = in_stages(jnp.sum, change**2, 1) if xp is not np else (change**2).sum(axis=1)
    return xp.sqrt(squares / (xp.maximum(domain.real(seed).sum(axis=1), 1) if norm == "rms" else 1))


class ContinuousMutator(Mutator):
    """Mutates continuous inputs. A seed's mutant may lie anywhere, but later ones stay within the radius."""

    domain: Domain
    radius: float
    norm: str = struct.field(pytree_node=False)

    @abc.abstractmethod
    def changes(self, key: Key, parent: ContinuousGenomes, most: int) -> tuple[Batch, Int[Array, " b"]]:
        """Returns changes to the parent in the data's units, and for each an index into `names`."""

    def encode(self, domain: Domain, seeds: Rows) -> ContinuousGenomes:
        return ContinuousGenomes(domain.view(seeds), domain.view(seeds))

    def __call__(self, key: Key, parent: ContinuousGenomes, quota: Int[Array, ""], most: int) -> Offspring:
        (changes, names), seed = self.changes(key, parent, most), parent.seed[None]
        x = jnp.clip(
            parent.x[None] + changes, jnp.minimum(self.domain.low, seed), jnp.maximum(self.domain.high, seed)
        )
        free = self.domain.real(seed) & jnp.where(x > seed, self.domain.can_grow, self.domain.can_shrink)
        x = stored(jnp.where(free, x, seed))
        if self.norm != "code":
            room = _INSIDE * self.radius / distance(self.norm, self.domain, seed, x)
            x = (
                seed
                + (x - seed) * jnp.where((parent.x != parent.seed).any(), jnp.minimum(room, 1), 1)[:, None]
            )
        x = stored(self.domain.apply(seed, jnp.nan_to_num(x - seed) * self.domain.scale))
        valid = (jnp.arange(most) < quota) & in_stages(jnp.any, x != parent.x[None], 1)
        return Offspring(ContinuousGenomes(x, jnp.broadcast_to(seed, x.shape)), names, valid)

    def identity(self, genomes: ContinuousGenomes) -> Batch:
        return genomes.x

    def inputs(self, domain: Domain, genomes: ContinuousGenomes) -> Batch:
        return genomes.x

    def fair(self, genomes: ContinuousGenomes) -> Bool[Array, " b"]:
        return distance(self.norm, self.domain, genomes.seed, genomes.x) <= self.radius

    def potential(self, genomes: ContinuousGenomes) -> Float[Array, " b"]:
        return jnp.maximum(self.radius - distance(self.norm, self.domain, genomes.seed, genomes.x), 0)

    def columns(self, domain: Domain, genomes: ContinuousGenomes, like: Rows) -> dict[str, np.ndarray]:
        return {"x": domain.restore(genomes.x + domain.origin, like)}

    def holds(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        seed, x = (domain.view(rows).astype(float) for rows in (seeds, columns["x"]))
        padding_stays = ((x == seed) | domain.real(seed)).all(axis=1)
        return padding_stays & (distance(self.norm, domain, seed, x) <= self.radius * (1 + 1e-4))


class GaussianMutator(ContinuousMutator):
    variance: Float[Any, " 2"]  # its range, for values that span 1

    @property
    def names(self) -> Sequence[str]:
        return ("gaussian",)

    def changes(self, key: Key, parent: ContinuousGenomes, most: int) -> tuple[Batch, Int[Array, " b"]]:
        low, high = self.variance
        deviation = jnp.sqrt(low + (high - low) * hashing.uniform(key, (most, 1))) * self.domain.span
        # A key for each row, so that more padding changes no draw.
        noise = jax.vmap(lambda own: hashing.normal(own, parent.x.shape))(
            hashing.bits(hashing.folded(key, 0), (most,))
        )
        return deviation * self.domain.unit * noise, jnp.zeros(most, jnp.int32)


class GradientMutator(ContinuousMutator):
    """Takes one to five steps of ε·sign ∇loss, away from the parent's answer."""

    side_by_side = True

    subject: BoundModel
    epsilon: Float[Any, " 2"]  # its range, for values that span 1
    oracle: Oracle
    fixed: FixedInputs = struct.field(default_factory=dict)  # one row, the parent's

    def with_fixed(self, fixed: FixedInputs) -> Self:
        return self.replace(fixed=take_rows(fixed, None))

    @property
    def names(self) -> Sequence[str]:
        return [f"gradient:{steps}" for steps in range(1, _MOST_STEPS + 1)]

    def changes(self, key: Key, parent: ContinuousGenomes, most: int) -> tuple[Batch, Int[Array, " b"]]:
        (low, high), start = self.epsilon, jnp.tile(parent.x, (most, 1))
        size = (low + (high - low) * hashing.uniform(key, (most, 1))) * self.domain.span * self.domain.unit
        last, real = hashing.below(hashing.folded(key, 0), (most,), _MOST_STEPS), self.domain.real(start)
        own = self.oracle.own([self.subject(parent.x[None], fixed=self.fixed)])
        answer, fixed = jax.tree.map(lambda row: row.repeat(most, axis=0), (own, self.fixed))
        answer = self.oracle.target(answer) if self.subject.meaning.structured else answer

        def loss(x: Batch) -> Float[Array, ""]:
            return self.subject.meaning.attack_loss(self.subject(x, fixed=fixed), answer).sum()

        def climb(step: Array, x: Batch) -> Batch:
            slope = jax.grad(loss)(x)
            moved = jnp.clip(x + size * jnp.nan_to_num(jnp.sign(slope)), self.domain.low, self.domain.high)
            return jnp.where((step <= last[:, None]) & real, moved, x)

        return lax.fori_loop(0, _MOST_STEPS, climb, start) - start, last
