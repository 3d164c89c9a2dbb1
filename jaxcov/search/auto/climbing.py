"""Hill-climbing attacks, which need no gradient: they try a change, and keep it if the margin rises."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from rapidfuzz.distance import Levenshtein

from jaxcov.core.buffers import select_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.core.motion import Motion
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Rows
from jaxcov.graph.layout import stored
from jaxcov.search import hashing
from jaxcov.search.auto.attack import Attack, Flags, Vectors, Walk, remake_changes, running
from jaxcov.search.auto.margin import Attempt
from jaxcov.search.auto.transforms import Amounts, Transforms
from jaxcov.search.gradient.constraints import Constraint
from jaxcov.search.gradient.update_rules import Slots, Update
from jaxcov.search.mutators.tokens import TokenMutator, Tokens
from jaxcov.tasks.decoding import compact

_STEPS = 32
_EDITS = {"replace": "replacement", "insert": "insertion", "delete": "deletion"}


class Combination(NamedTuple):
    """The transforms that are applied together."""

    kinds: Int[Any, "b together"]
    amounts: Float[Any, "b together"]

    def spread(self, count: int) -> Amounts:
        """Returns the total amount of each of `count` kinds of transform."""
        own = self.kinds[..., None] == np.arange(count, dtype=np.int32)[None, None]
        return (own * self.amounts[..., None]).sum(axis=1).clip(-1, 1)


class Transformed(Attack):
    """Hill-climbs over a combination of `together` transforms, and changes one of them at each step.

    A first attempt fills them in turn, trying every transform at both its limits. A later one draws them.
    """

    blind = True
    halvings, drops = 4, 8

    transforms: Transforms
    linf: float
    together: int = struct.field(pytree_node=False)

    def bound(self, domain: Domain) -> str:
        cut = f"; cut back so that no value changes by more than {self.linf:g}" if self.linf < np.inf else ""
        return f"at most {self.together} of {self.transforms.bound(domain)}{cut}"

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        steps = number.__array_namespace__().minimum(
            2 * len(self.transforms.kinds) * self.together, most_steps
        )
        return super().plan(number, steps, rivals)

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> Walk:
        zeros = jnp.zeros((len(seeds), self.together), jnp.int32)
        return Walk(*[Combination(zeros, zeros.astype(jnp.float32))] * 2)

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        count, later, steps = len(self.transforms.kinds), slots.goal.number > 0, slots.steps
        # A new start is kept even if the seed's margin was better.
        kept = select_rows(improved | (later & (steps == 1)), slots.memory.tried, slots.memory.kept)
        keys = hashing.folded(slots.key[:, 0], steps)
        luck = jax.vmap(lambda key: hashing.uniform(key, (2, self.together)))(keys)
        # Half the draws lie at a limit, where most failures are.
        drawn = Combination((luck[:, 0] * count).astype(jnp.int32), jnp.clip(4 * luck[:, 1] - 2, -1, 1))
        # Each seed begins with another kind, or the first would take the blame for most.
        kind = (steps // 2 + (slots.key[:, 1] % count).astype(jnp.int32)) % count
        swept = Combination(kind[:, None], (1 - 2 * (steps % 2)).astype(jnp.float32)[:, None])
        place = jnp.where(later, steps, steps // (2 * count)) % self.together
        changed = (jnp.arange(self.together)[None] == place[:, None]) | (later & slots.fresh)[:, None]
        tried = jax.tree.map(functools.partial(jnp.where, changed), select_rows(later, drawn, swept), kept)
        # A slot that fails must remember the amounts that it failed with.
        walk = Walk(kept, select_rows(slots.fails, slots.memory.tried, tried))
        return running(slots, slots.change, walk)

    def changes(self, domain: Domain, seeds: Batch, amounts: Amounts) -> Batch:
        change = stored(self.transforms(domain, seeds, amounts)) - seeds
        return Constraint(0, self.linf).within(domain, seeds, change)

    def vectors(self, change: Batch, memory: Walk) -> Amounts:
        return memory.tried.spread(len(self.transforms.kinds))

    def hold(self, vectors: Vectors, change: Batch, memory: Walk) -> tuple[Batch, Walk]:
        kinds = lax.top_k(jnp.abs(vectors), self.together)[1]
        return change, memory._replace(tried=Combination(kinds, jnp.take_along_axis(vectors, kinds, axis=1)))

    def render(self, domain: Domain, seeds: Batch, change: Batch, memory: Walk) -> Batch:
        return self.changes(domain, seeds, stored(self.vectors(change, memory)))

    def find_motion(self, domain: Domain, change: Batch, memory: Walk) -> Motion:
        return self.transforms.find_motion(domain, self.vectors(change, memory))

    def record(self, memory: Walk) -> dict[str, Array]:
        return {"amounts": memory.tried.spread(len(self.transforms.kinds))}

    def describe(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
        kinds = self.transforms.kinds
        describe = functools.cache(functools.partial(self.transforms.describe_amount, domain))
        amounts = columns["amounts"]
        details = [
            ", ".join(f"{kind} {describe(kind, a)}" for kind, a in zip(kinds, row, strict=True) if a)
            for row in amounts.tolist()
        ]
        main = np.array([kind.partition("_")[0] for kind in kinds])[np.abs(amounts).argmax(axis=1)]
        return {"change": main, "detail": np.array(details, str)}

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        # A slower sound is longer, and so reaches into the padding.
        return Constraint(0, self.linf).holds(domain.replace(padding=None), seed, x)

    def follows(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Flags:
        x, amounts = columns["x"], columns["amounts"]
        remade = domain.realise(seeds, remake_changes(self, domain, seeds, amounts))
        apart = np.abs(domain.difference(remade, x))
        # Another machine may round a value to the next level, or to the next float16.
        slack = (2e-3 if domain.half_precision else 1e-4) * domain.span + domain.grid * domain.integer
        same = (apart <= slack).all(axis=1)
        within = (np.abs(amounts) <= 1).all(axis=1) & (np.count_nonzero(amounts, axis=1) <= self.together)
        return same & within & self.holds(domain, seeds, x)


class TextWalk(NamedTuple):
    kept: Any
    tried: Any
    seed: Tokens  # without padding


class Mutated(Attack):
    """Hill-climbs over texts, with one of the fuzzers' mutations at each step."""

    blind = True

    mutator: TokenMutator
    limit: str = struct.field(pytree_node=False)  # its bound
    fair: bool = struct.field(pytree_node=False)  # its edits keep the meaning

    @property
    def keeps_answer(self) -> bool:
        return self.fair

    def bound(self, domain: Domain) -> str:
        return self.limit

    def plan(self, number: Int[Any, " b"], most_steps: Any, rivals: int) -> Attempt:
        steps = number.__array_namespace__().minimum(_STEPS * (number + 1), most_steps)
        return super().plan(number, steps, rivals)

    def encode(self, domain: Domain, seeds: Rows) -> Any:
        return self.mutator.encode(domain, seeds)

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> TextWalk:
        return TextWalk(encoded, encoded, encoded.tokens)

    def move(self, domain: Domain, slots: Slots, improved: Bool[Array, " b"]) -> Update:
        kept = select_rows(improved, slots.memory.tried, slots.memory.kept)
        keys = hashing.folded(slots.key[:, 0], slots.steps)
        made = jax.vmap(lambda key, text: self.mutator(key, text, jnp.int32(1), 1).genomes)(keys, kept)
        tried = jax.tree.map(lambda part: part[:, 0], made)
        # A slot that fails must remember the text that it failed with.
        walk = TextWalk(kept, select_rows(slots.fails, slots.memory.tried, tried), slots.memory.seed)
        return running(slots, slots.change, walk)

    def render(self, domain: Domain, seeds: Batch, change: Batch, memory: TextWalk) -> Batch:
        return self.mutator.inputs(domain, memory.tried) - seeds

    def describe(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
        before, after = (
            [row[row != NO_TOKEN].tolist() for row in self.mutator.unpadded(domain, rows)[0]]
            for rows in (seeds, columns["x"])
        )
        tags = [{_EDITS[edit.tag] for edit in edits} for edits in map(Levenshtein.editops, before, after)]
        return {"change": np.array([own.pop() if len(own) == 1 else "several edits" for own in tags], str)}

    def holds(self, domain: Domain, seed: Rows, x: Rows) -> Flags:
        return self.mutator.holds(domain, seed, {"x": x})


class Alignment(NamedTuple):
    """A seed and a text, aligned token by token. An insertion or a deletion is paired with `NO_TOKEN`."""

    old: Int[Array, "b places"]
    new: Int[Array, "b places"]


class Edited(Mutated):
    """Hill-climbs with a `TextMutator`, whose genomes record the edits. It shrinks by runs of like edits."""

    drops = 16

    def vectors(self, change: Batch, memory: TextWalk) -> Alignment:
        def read(rows: Tokens, at: Int[Array, " b"]) -> Int[Array, " b"]:
            return jnp.take_along_axis(rows, at[:, None], axis=1, mode="fill", fill_value=NO_TOKEN)[:, 0]

        def pair(places: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Alignment]:
            in_seed, in_text = places
            old = read(memory.seed, in_seed)
            new, was = read(memory.tried.tokens, in_text), read(memory.tried.was, in_text)
            inserted = (was == NO_TOKEN) & (new != NO_TOKEN)
            deleted = ~inserted & (was != old)
            both = Alignment(jnp.where(inserted, NO_TOKEN, old), jnp.where(deleted, NO_TOKEN, new))
            return (in_seed + ~inserted, in_text + ~deleted), both

        zeros = jnp.zeros(len(change), jnp.int32)
        return jax.tree.map(jnp.transpose, lax.scan(pair, (zeros, zeros), length=2 * change.shape[1])[1])

    def hold(self, vectors: Vectors, change: Batch, memory: TextWalk) -> tuple[Batch, TextWalk]:
        real, length = vectors.new != NO_TOKEN, change.shape[1]
        was, tokens = (compact(row, real, NO_TOKEN)[:, :length] for row in vectors)
        return change, memory._replace(tried=memory.tried._replace(tokens=tokens, was=was))

    def without(self, vectors: Vectors, part: Int[Array, " b"]) -> tuple[Alignment, Int[Array, " b"]]:
        old, new = vectors
        kinds = (old != new) * (1 + (old == NO_TOKEN) + 2 * (new == NO_TOKEN))
        starts = (kinds > 0) & (kinds != jnp.pad(kinds, ((0, 0), (1, 0)))[:, :-1])
        ranks = starts.cumsum(axis=1, dtype=jnp.int32)
        new = jnp.where(ranks == part[:, None] + 1, old, new)
        # A text that would outgrow its row becomes its seed, which passes, so that the edit stays.
        fits = 2 * (new != NO_TOKEN).sum(axis=1) <= new.shape[1]
        return Alignment(old, select_rows(fits, new, old)), ranks[:, -1]
