"""Mutations that users write, and the mutator that applies them to any kind of data."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.extend.core import Literal
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped, UInt32

from jaxcov.core.code_hash import CodeHash
from jaxcov.core.domain import TEXT, Batch, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.plugins import require_shape
from jaxcov.core.pytree import PyTreeNode
from jaxcov.data.dataset import Rows
from jaxcov.graph.layout import in_stages, stored
from jaxcov.search import hashing
from jaxcov.search.hashing import Key
from jaxcov.search.mutators.base import Mutator, Offspring
from jaxcov.search.mutators.continuous import distance


class Mutation(PyTreeNode, metaclass=abc.ABCMeta):
    """The base of a mutation with settings or tables of its own, which are its dataclass fields.

    A mutation must keep the right answer. jaxcov applies it once on the way from a seed to a finding, unless
    it is `repeatable`. Such a one is applied again and again, within the fuzzer's bound on small changes.

    >>> import jax, jax.numpy as jnp, jaxcov
    >>> class Dim(jaxcov.Mutation):
    ...     least: float = 0.5
    ...     def __call__(self, key, x):
    ...         return x * jax.random.uniform(key, minval=self.least)
    >>> bool(Dim(0.9)(jax.random.key(0), jnp.ones(1))[0] >= 0.9)
    True
    """

    repeatable: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, key: PRNGKeyArray, x: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        """Returns one changed input. Both have the data's shape and units, as float32 or as int32 tokens."""


class FunctionMutation(Mutation):
    function: Callable[..., Any] = struct.field(pytree_node=False)
    repeatable: bool = struct.field(pytree_node=False, default=False, kw_only=True)  # type: ignore[misc]

    def __call__(self, key: PRNGKeyArray, x: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        return self.function(key, x)


class BoundMutation(PyTreeNode):
    """Lets a mutation, which knows the data's own layout and units, work on the flat rows of a kernel."""

    mutation: Mutation
    domain: Domain
    name: str = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False)  # of one input of the data

    def require_pure(self) -> None:
        """Refuses a mutation that draws from NumPy or `random`, whose first draw a kernel would repeat."""

        def hash_constants() -> str:
            row = np.zeros(self.domain.size, np.float32)
            # A new function each time, since JAX would reuse the first trace.
            traced = jax.make_jaxpr(lambda key, x: self.propose(key, x))(np.uint32(0), row)
            literals = (each.val for step in traced.eqns for each in step.invars if isinstance(each, Literal))
            return CodeHash([*traced.consts, *map(np.asarray, literals)], "").sha256

        if hash_constants() != hash_constants():
            raise InputError(
                f"the mutation {self.name} draws random numbers without its key. It is compiled, "
                "so every input would get the same draw; use jax.random with the key"
            )

    def propose(self, key: Key, row: Float[Array, " values"]) -> Float[Array, " values"]:
        """Returns the change that the mutation makes. A value that becomes NaN stays as it was."""
        x = self.domain.unflatten(row + self.domain.origin, self.shape)
        x = x.astype(jnp.int32 if self.domain.kind == TEXT else jnp.float32)
        y = hashing.call_with_key(lambda own: self.mutation(own, x), key)
        require_shape(f"the mutation {self.name}", "one input", y, self.shape)
        change = self.domain.flatten(y.astype(jnp.float32) - x)
        return jnp.where(jnp.isnan(change), 0, change)


def draw_changes(
    mutations: Sequence[BoundMutation], keys: UInt32[Array, " b"], choices: Int[Array, " b"], x: Batch
) -> Batch:
    """Returns, in raw units, the legal change that each row's chosen mutation makes."""
    each = [jax.vmap(mutation.propose)(keys, x) for mutation in mutations]
    change, domain = lax.select_n(jnp.broadcast_to(choices[:, None], x.shape), *each), mutations[0].domain
    if domain.kind != TEXT:  # whose length may change
        free = domain.real(x) & jnp.where(change > 0, domain.can_grow, domain.can_shrink)
        change = jnp.where(free, change, 0)
    return domain.centre().confine(x, domain.snap(change * domain.scale))


def is_legal(domain: Domain, seeds: Rows, x: Rows) -> Bool[np.ndarray, " b"]:
    """Tells whether each changed value lies within its bounds, up to the rounding of its type."""
    before, after = domain.arrange(seeds), domain.arrange(x)
    slack = np.spacing(np.abs(after).astype(np.float32)) if x.dtype.kind == "f" else 0
    low, high = np.minimum(domain.low, before), np.maximum(domain.high, before)
    return ((after == before) | ((after >= low - slack) & (after <= high + slack))).all(axis=1)


class CustomGenomes(NamedTuple):
    x: Float[Any, "*b values"]
    seed: Float[Any, "*b values"]
    ended: Bool[Any, "*b"]  # by a mutation that is not repeatable


class CustomMutator(Mutator):
    """Repeatable mutations must stay within the radius. Any other needs no bound, and ends its line."""

    mutations: Sequence[BoundMutation]
    radius: float
    norm: str = struct.field(pytree_node=False)

    @property
    def names(self) -> Sequence[str]:
        return [mutation.name for mutation in self.mutations]

    @property
    def domain(self) -> Domain:
        return self.mutations[0].domain.centre()

    def encode(self, domain: Domain, seeds: Rows) -> CustomGenomes:
        return CustomGenomes(domain.view(seeds), domain.view(seeds), np.zeros(len(seeds), bool))

    def __call__(self, key: Key, parent: CustomGenomes, quota: Int[Array, ""], most: int) -> Offspring:
        choices = hashing.below(hashing.folded(key, 0), (most,), len(self.mutations))
        before, seed = (jnp.tile(row, (most, 1)) for row in parent[:2])
        changes = draw_changes(self.mutations, hashing.bits(key, (most,)), choices, before)
        x = stored(self.domain.apply(before, stored(changes)))
        ended = ~jnp.array([each.mutation.repeatable for each in self.mutations])[choices]
        allowed = ~parent.ended & (ended | (distance(self.norm, self.domain, seed, x) <= self.radius))
        valid = allowed & (jnp.arange(most) < quota) & in_stages(jnp.any, x != before, 1)
        return Offspring(CustomGenomes(x, seed, ended), choices, valid)

    def identity(self, genomes: CustomGenomes) -> Batch:
        return genomes.x

    def inputs(self, domain: Domain, genomes: CustomGenomes) -> Batch:
        return genomes.x

    def potential(self, genomes: CustomGenomes) -> Float[Array, " b"]:
        return jnp.where(genomes.ended, 0.0, 1.0)

    def columns(self, domain: Domain, genomes: CustomGenomes, like: Rows) -> dict[str, np.ndarray]:
        if len(like) != len(genomes.x):  # they are not these genomes' seeds
            return {"x": domain.restore(genomes.x + domain.origin, like)}
        # From the seeds, whose values that did not change keep all their digits.
        change = (genomes.x.astype(float) - genomes.seed) * domain.scale
        return {"x": domain.realise(like, change), "unbounded": genomes.ended}

    def holds(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        seed, x = (domain.view(rows).astype(float) for rows in (seeds, columns["x"]))
        is_near = distance(self.norm, domain, seed, x) <= self.radius * (1 + 1e-4)
        return is_legal(domain, seeds, columns["x"]) & (columns["unbounded"] | is_near)
