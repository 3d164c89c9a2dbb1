"""The base of the mutators of token rows. A genome holds its tokens first, wherever the data is padded."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Bool, Int

from jaxcov.core.domain import TEXT, Batch, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Rows
from jaxcov.search.mutators.base import Genomes, Mutator

Tokens = Int[Any, "*b length"]  # filled up with NO_TOKEN


def row_layout(domain: Domain, seeds: Rows | None) -> tuple[int | None, bool]:
    """Returns the fields of a `TokenMutator`. A full row is padded where most of the `seeds` are."""
    if domain.kind != TEXT:
        raise InputError(f"these mutations change text, but the data is {domain.kind}")
    padding = None if domain.padding is None else int(domain.padding)
    if seeds is None:
        return padding, False
    first, last = (domain.arrange(seeds)[:, [0, -1]] == padding).sum(axis=0)
    return padding, bool(first > last)


class TokenMutator(Mutator):
    """A mutator whose genomes have the fields `tokens` and `left`, which says that padding comes first."""

    padding: int | None = struct.field(pytree_node=False)
    left: bool = struct.field(pytree_node=False)  # of a seed that has no padding to go by

    def unpadded(self, domain: Domain, x: Rows) -> tuple[Tokens, Bool[np.ndarray, " b"]]:
        """Returns rows with their tokens first, and flags those that were padded on the left.

        Padding that does not reach the padded end stays, as a token that nothing may change.
        """
        x, places = domain.arrange(x).astype(np.int32), np.arange(domain.size)[None]
        real = x != self.padding
        left = real[:, -1] & (~real[:, 0] | self.left)
        start = np.where(left, real.argmax(axis=1), 0)[:, None]
        stop = np.where(real, places + 1, 0).max(axis=1, keepdims=True)
        moved = np.take_along_axis(x, (places + start) % domain.size, axis=1)
        return np.where(places < stop - start, moved, np.int32(NO_TOKEN)), left

    def identity(self, genomes: Genomes) -> Int[Any, "b length"]:
        tokens, xp = genomes.tokens, genomes.tokens.__array_namespace__()
        if self.padding is None:
            return tokens
        start = xp.where(genomes.left, (tokens != NO_TOKEN).sum(axis=1), 0)[:, None]
        tokens = xp.take_along_axis(tokens, (xp.arange(tokens.shape[1])[None] + start) % tokens.shape[1], 1)
        return xp.where(tokens == NO_TOKEN, self.padding, tokens)

    def inputs(self, domain: Domain, genomes: Genomes) -> Batch:
        return self.identity(genomes).astype(jnp.float32)

    def columns(self, domain: Domain, genomes: Genomes, like: Rows) -> dict[str, np.ndarray]:
        return {"x": domain.restore(np.asarray(self.identity(genomes)), like)}

    def padded_alike(self, domain: Domain, seeds: Rows, x: Rows) -> Bool[np.ndarray, " b"]:
        """Tells whether each row is padded at the same end as its seed, if that is padded at one end."""
        (seed, left), (tokens, _) = self.unpadded(domain, seeds), self.unpadded(domain, x)
        ends = np.where(left, domain.arrange(x)[:, -1], domain.arrange(x)[:, 0])
        whole = (tokens != self.padding).all(axis=1) & (ends != self.padding)
        return whole | (seed == self.padding).any(axis=1)
