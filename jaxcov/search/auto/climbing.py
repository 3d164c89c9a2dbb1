"""Tactics that need no gradient: they try a natural change, and keep it if the margin rises."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int
from rapidfuzz.distance import Levenshtein

from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Rows
from jaxcov.graph.layout import stored
from jaxcov.search import hashing
from jaxcov.search.auto.attack import Attack, Flags, Vectors, Walk, in_batches, running
from jaxcov.search.auto.margin import Attempt
from jaxcov.search.auto.transforms import Amounts, Transforms
from jaxcov.search.gradient.constraints import Constraint
from jaxcov.search.gradient.update_rules import Move, Slots
from jaxcov.search.mutators.tokens import TokenMutator

_STEPS = 32
_EDITS = {"replace": "replacement", "insert": "insertion", "delete": "deletion"}


def _changes(tactic: "Transformed", domain: Domain, seeds: Batch, amounts: Amounts) -> Batch:
    change = stored(tactic.transforms(domain, seeds, amounts)) - seeds
    return Constraint(0, tactic.linf).within(domain, seeds, change)


class Edits(NamedTuple):
    kinds: Int[Any, "b together"]
    amounts: Float[Any, "b together"]

    def spread(self, count: int) -> Amounts:
        """By kind, for NumPy and JAX arrays alike."""
        own = self.kinds[..., None] == np.arange(count, dtype=np.int32)[None, None]
        return (own * self.amounts[..., None]).sum(axis=1).clip(-1, 1)


class Transformed(Attack):
    """It holds a transform in each of `together` slots, and changes one slot a step.

    A first attempt fills them in turn, trying every transform at both its limits. A later one draws them.
    """

    blind = True
    halvings, drops = 4, 8

    transforms: Transforms
    linf: float
    together: int = struct.field(pytree_node=False)

    def bound(self, domain: Domain) -> str:
        cut = f"; cut back so that no value changes by more than {self.linf:g}" * (self.linf < np.inf)
        return f"at most {self.together} of {self.transforms.bound(domain)}{cut}"

    def plan(self, number: Int[np.ndarray, " b"], most_steps: int, rivals: int) -> Attempt:
        return super().plan(number, min(2 * len(self.transforms.kinds) * self.together, most_steps), rivals)

    def start(self, domain: Domain, seeds: Rows) -> Walk:
        zeros = np.zeros((len(seeds), self.together), np.int32)
        return Walk(*[Edits(zeros, zeros.astype(np.float32))] * 2)

    def moved(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Move:
        count, later, steps = len(self.transforms.kinds), slots.goal.number > 0, slots.steps
        # A new start is kept even if the seed's margin was better.
        kept = select_rows(improved | (later & (steps == 1)), slots.memory.tried, slots.memory.kept)
        keys = hashing.folded(slots.key[:, 0], steps)
        luck = jax.vmap(lambda key: hashing.uniform(key, (2, self.together)))(keys)
        # Half the draws lie at a limit, where most failures are.
        drawn = Edits((luck[:, 0] * count).astype(jnp.int32), jnp.clip(4 * luck[:, 1] - 2, -1, 1))
        # Each seed begins with another kind, or the first would take the blame for most.
        kind = (steps // 2 + (slots.key[:, 1] % count).astype(jnp.int32)) % count
        swept = Edits(kind[:, None], (1 - 2 * (steps % 2)).astype(jnp.float32)[:, None])
        slot = jnp.where(later, steps, steps // (2 * count)) % self.together
        changed = (jnp.arange(self.together)[None] == slot[:, None]) | (later & slots.fresh)[:, None]
        tried = jax.tree.map(functools.partial(jnp.where, changed), select_rows(later, drawn, swept), kept)
        # A slot that fails must remember the amounts that it failed with.
        walk = Walk(kept, select_rows(slots.fails, slots.memory.tried, tried))
        return running(slots, _changes(self, domain, slots.seed, stored(tried.spread(count))), walk)

    def vectors(self, progress: Any) -> Vectors:
        return progress.memory.own.tried.spread(len(self.transforms.kinds))

    def changes(self, domain: Domain, seeds: Rows, vectors: Vectors) -> Float[np.ndarray, "b values"]:
        return in_batches(_changes, self, domain, seeds, vectors)

    def described(self, domain: Domain, seeds: Rows, vectors: Vectors) -> dict[str, np.ndarray]:
        kinds, told = self.transforms.kinds, self.transforms.told
        details = [
            ", ".join(f"{kind} {told(domain, kind, a)}" for kind, a in zip(kinds, row, strict=True) if a)
            for row in vectors.tolist()
        ]
        main = np.array([kind.partition("_")[0] for kind in kinds])[np.abs(vectors).argmax(axis=1)]
        return {"change": main, "detail": np.array(details, str), "amounts": vectors.astype(np.float32)}

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        # A slower sound is longer, and so reaches into the padding.
        return Constraint(0, self.linf).holds(domain.replace(padding=None), seed, x)

    def follows(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Flags:
        x, amounts = columns["x"], columns["amounts"]
        apart = np.abs(domain.difference(domain.realise(seeds, self.changes(domain, seeds, amounts)), x))
        # Another machine may round a value to the next level, or to the next float16.
        slack = (2e-3 if domain.half_precision else 1e-4) * domain.span + domain.grid * domain.integer
        same = (apart <= slack).all(axis=1)
        within = (np.abs(amounts) <= 1).all(axis=1) & (np.count_nonzero(amounts, axis=1) <= self.together)
        return same & within & self.holds(domain, seeds, x)


class Edited(Attack):
    """Each step is one of the fuzzers' mutations of a text."""

    blind = True
    drops = 16

    mutator: TokenMutator
    limit: str = struct.field(pytree_node=False)  # its bound
    fair: bool = struct.field(pytree_node=False)  # its edits keep the meaning

    @property
    def keeps_answer(self) -> bool:
        return self.fair

    def bound(self, domain: Domain) -> str:
        return self.limit

    def plan(self, number: Int[np.ndarray, " b"], most_steps: int, rivals: int) -> Attempt:
        steps = np.minimum(_STEPS * (number + 1), most_steps)
        return super().plan(number, most_steps, rivals)._replace(steps=steps)

    def start(self, domain: Domain, seeds: Rows) -> Walk:
        return Walk(*[self.mutator.encode(domain, seeds)] * 2)

    def moved(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Move:
        kept = select_rows(improved, slots.memory.tried, slots.memory.kept)
        keys = hashing.folded(slots.key[:, 0], slots.steps)
        made = jax.vmap(lambda key, text: self.mutator(key, text, jnp.int32(1), 1).genomes)(keys, kept)
        tried = jax.tree.map(lambda part: part[:, 0], made)
        return running(slots, self.mutator.inputs(domain, tried) - slots.seed, Walk(kept, tried))

    def _edits(self, domain: Domain, seeds: Rows, vectors: Vectors) -> list[tuple[Any, Any, list[Any]]]:
        """Each seed's tokens, its failure's, and the stretches in which they differ."""
        before, after = (
            [row[row != NO_TOKEN].tolist() for row in self.mutator.unpadded(domain, rows)[0]]
            for rows in (seeds, domain.realise(seeds, vectors))
        )
        return [
            (old, new, [block for block in Levenshtein.opcodes(old, new) if block.tag != "equal"])
            for old, new in zip(before, after, strict=True)
        ]

    def without(
        self, domain: Domain, seeds: Rows, vectors: Vectors, part: Int[np.ndarray, " b"]
    ) -> tuple[Vectors, Flags]:
        genomes, has = self.mutator.encode(domain, seeds), np.zeros(len(seeds), bool)
        tokens = genomes.tokens.copy()
        for index, (old, new, blocks) in enumerate(self._edits(domain, seeds, vectors)):
            if len(blocks) > max(part[index], 1):
                _, start, stop, here, end = blocks[part[index]]
                if len(row := new[:here] + old[start:stop] + new[end:]) <= domain.size:
                    tokens[index], has[index] = row + [NO_TOKEN] * (domain.size - len(row)), True
        x = self.mutator.columns(domain, genomes._replace(tokens=tokens), seeds)["x"]
        return domain.difference(seeds, x), has & self.holds(domain, seeds, x)

    def described(self, domain: Domain, seeds: Rows, vectors: Vectors) -> dict[str, np.ndarray]:
        tags = [{_EDITS[b.tag] for b in blocks} for *_, blocks in self._edits(domain, seeds, vectors)]
        return {"change": np.array([own.pop() if len(own) == 1 else "several edits" for own in tags], str)}

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        return self.mutator.holds(domain, seed, {"x": x})
