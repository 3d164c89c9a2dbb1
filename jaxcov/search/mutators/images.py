"""DeepHunter's mutator: any number of small changes, and one affine step, for each line of descent.

Let L0 be the number of values that differ from the reference image, and L∞ the largest difference. A mutant
is valid if L0 < α·size or L∞ < β·255. The reference is the seed until the affine step, which is not checked.
Its result then becomes the reference, and the distances so far are carried: L0′ + L0 and max(L∞′, L∞).
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxcov.core.domain import Batch, Domain
from jaxcov.core.motion import Motion, make_still
from jaxcov.data.dataset import Rows
from jaxcov.graph.layout import in_stages, stored
from jaxcov.search import hashing
from jaxcov.search.hashing import Key
from jaxcov.search.mutators.base import Mutator, Offspring
from jaxcov.search.mutators.custom import BoundMutation
from jaxcov.search.mutators.geometry import Image, Images, to_motion
from jaxcov.search.mutators.mutations import CANDIDATES, RANGES, Choices, ImageMutation

Levels = UInt8[Any, "*b values"]  # channel by channel


class ImageGenomes(NamedTuple):
    image: Levels
    reference: Levels
    spent: Bool[Any, "*b"]  # the one affine step has been taken
    carried_l0: Int[Any, "*b"]
    carried_linf: Int[Any, "*b"]
    motion: Float[Any, "*b 2 3"] | None = None  # of the affine step, if an answer follows it


class _Draws(NamedTuple):
    images: Levels
    mutation: Int[Array, " n"]
    valid: Bool[Array, " n"]


def _abs_difference(images: Levels, reference: UInt8[Any, "*#b values"]) -> Levels:
    xp = images.__array_namespace__()
    return xp.maximum(images, reference) - xp.minimum(images, reference)


class ImageMutator(Mutator):
    """Mutates 8-bit images. If a candidate is invalid, another is drawn, with a new choice of mutation.

    Candidates come in shuffled decks that hold each mutation equally often, so that none pays for a mutation
    that it does not get. A parent's mutants are the first valid candidates of as many decks as it takes.
    """

    l0_limit: int  # ⌊α·size⌋
    linf_limit: int  # ⌊β·255⌋
    tries: int  # draws for each mutant, on average, after which a parent is given up
    shape: tuple[int, ...] = struct.field(pytree_node=False)  # (height, width, channels)
    once: tuple[str, ...] = struct.field(pytree_node=False)  # mutations that take the one unchecked step
    repeatable: tuple[str, ...] = struct.field(pytree_node=False)
    ranges: str = struct.field(pytree_node=False, default="deephunter")  # whose parameters, of `RANGES`
    custom: Sequence[BoundMutation] = ()  # those of the names that users wrote
    moves: bool = struct.field(pytree_node=False, default=False)  # the expected answer follows the image

    @property
    def _table(self) -> Mapping[str, ImageMutation]:
        own = {each.name: ImageMutation([None], partial(self._apply_custom, each)) for each in self.custom}
        return RANGES[self.ranges] | own

    def _apply_custom(self, mutation: BoundMutation, key: Key, image: Image, choices: Choices) -> Images:
        domain, channels = mutation.domain.centre(), self.shape[2]
        row = self._values(domain, image.reshape(1, -1), jnp.float32)[0].astype(jnp.float32)
        changes = jax.vmap(lambda own: mutation.propose(own, stored(row)))(hashing.bits(key, (CANDIDATES,)))
        levels = changes if domain.eight_bit else changes * jnp.reshape(255 / domain.spread, (1, -1))
        by_channel = levels.clip(-255, 255).reshape(CANDIDATES, -1, channels).swapaxes(1, 2)
        return image.reshape(1, channels, -1).astype(jnp.float32) + by_channel

    @property
    def names(self) -> Sequence[str]:
        return [
            kind if parameter is None else f"{kind}:{parameter}"
            for kind in self.once + self.repeatable
            for parameter in self._table[kind].parameters
        ]

    def _first_name(self, kind: str) -> int:
        return [name.partition(":")[0] for name in self.names].index(kind)

    def find_motion(self, mutation: Int[Array, " b"]) -> Motion:
        size, kinds = (self.shape[0], self.shape[1]), (self._table[k] for k in self.once + self.repeatable)
        table = [
            to_motion(each.affine(*size), *size) if each.affine else make_still(len(each.parameters))
            for each in kinds
        ]
        return jnp.asarray(np.concatenate(table))[mutation]

    def _levels(self, domain: Domain, x: Rows) -> Levels:
        levels = ((domain.arrange(x) - domain.low) * (255 / domain.spread)).round().clip(0, 255)
        pixels = levels.astype(np.uint8).reshape(len(x), domain.size // self.shape[2], self.shape[2])
        return pixels.swapaxes(1, 2).reshape(len(x), domain.size)

    def _values(self, domain: Domain, levels: Levels, dtype: Any) -> Any:
        pixels = levels.reshape(len(levels), self.shape[2], domain.size // self.shape[2]).swapaxes(1, 2)
        values = pixels.reshape(len(levels), domain.size)
        if domain.eight_bit:  # the levels are the values
            return values
        return domain.round_as_stored(
            (values.astype(dtype) * (domain.spread / 255) + domain.low).clip(max=domain.high)
        )

    def encode(self, domain: Domain, seeds: Rows) -> ImageGenomes:
        levels, zeros = self._levels(domain, seeds), np.zeros(len(seeds), np.int32)
        motion = make_still(len(seeds)) if self.moves else None
        return ImageGenomes(levels, levels, zeros.astype(bool), zeros, zeros, motion)

    def identity(self, genomes: ImageGenomes) -> Levels:
        return genomes.image

    def inputs(self, domain: Domain, genomes: ImageGenomes) -> Batch:
        return stored(self._values(domain, genomes.image, jnp.float32).astype(jnp.float32))

    def potential(self, genomes: ImageGenomes) -> Float[Array, " b"]:
        """Returns β·255·size − Σ|image − reference|, or 0 if that is less."""
        difference = _abs_difference(genomes.image, genomes.reference).astype(jnp.float32)
        return jnp.maximum(self.linf_limit - difference.mean(axis=1), 0) * difference.shape[1]

    def _distances(self, images: Levels, of: ImageGenomes) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
        difference = stored(_abs_difference(images, of.reference[None]))
        l0, linf = (
            in_stages(jnp.sum, (difference > 0).astype(jnp.int32), 1),
            in_stages(jnp.max, difference, 1),
        )
        return l0.astype(jnp.int32) + of.carried_l0, jnp.maximum(linf.astype(jnp.int32), of.carried_linf)

    def _within(self, l0: Any, linf: Any) -> Any:
        return (l0 < self.l0_limit) | (linf < self.linf_limit)

    def _draw(self, kinds: Sequence[str], key: Key, parent: ImageGenomes) -> _Draws:
        images, names = [parent.image[None][:0]], [jnp.zeros(0, jnp.int32)]
        for kind in kinds:
            mutation, own = self._table[kind], hashing.folded(key, self._first_name(kind))
            count = len(mutation.parameters)
            in_turn = jnp.arange(CANDIDATES, dtype=jnp.int32) * count // CANDIDATES
            choices = in_turn if mutation.in_turn else hashing.below(own, (CANDIDATES,), count)
            planes = parent.image.reshape(self.shape[2], *self.shape[:2])
            y = mutation.apply(hashing.folded(own, 1), planes, choices).reshape(CANDIDATES, -1)
            if mutation.clipped:
                centre, reach = (
                    parent.reference[None].astype(jnp.float32),
                    jnp.maximum(self.linf_limit - 1, 0),
                )
                y = jnp.clip(y, centre - reach, centre + reach)
            images.append(stored(jnp.clip(y.round().astype(jnp.int32), 0, 255).astype(np.uint8)))
            names.append(self._first_name(kind) + choices)
        return _Draws(
            stored(jnp.concatenate(images)), jnp.concatenate(names), jnp.ones(CANDIDATES * len(kinds), bool)
        )

    def _draw_and_check(self, kinds: Sequence[str], key: Key, parent: ImageGenomes) -> _Draws:
        candidates = self._draw(kinds, key, parent)
        return (
            candidates._replace(valid=self._within(*self._distances(candidates.images, parent)))
            if kinds
            else candidates
        )

    def __call__(self, key: Key, parent: ImageGenomes, quota: Int[Array, ""], most: int) -> Offspring:
        # The blurs draw nothing, so they serve every deck.
        blurs = self._draw_and_check([kind for kind in self.repeatable if kind == "blur"], key, parent)
        others = [kind for kind in self.repeatable if kind != "blur"]
        draws = CANDIDATES * (len(self.repeatable) + len(self.once) * ~parent.spent)

        def deck(carry: tuple[Array, Array, _Draws]) -> tuple[Array, Array, _Draws]:
            (number, filled, mutants), own = carry, hashing.folded(key, carry[0])
            none = jax.tree.map(
                lambda part: jnp.zeros((CANDIDATES * len(self.once), *part.shape[1:]), part.dtype), blurs
            )
            once = lax.cond(parent.spent, lambda: none, lambda: self._draw(self.once, own, parent))
            candidates: _Draws = jax.tree.map(
                lambda *parts: stored(jnp.concatenate(parts)),
                once,
                blurs,
                self._draw_and_check(others, own, parent),
            )
            if self.ranges != "deephunter":  # which counts a copy of the parent as a mutant
                moved = in_stages(jnp.max, stored(_abs_difference(candidates.images, parent.image[None])), 1)
                candidates = candidates._replace(valid=candidates.valid & (moved > 0))
            order = stored(hashing.bits(own, candidates.valid.shape))
            place = filled + (candidates.valid[:, None] & (order[:, None] < order[None])).sum(
                axis=0, dtype=jnp.int32
            )
            lands = (candidates.valid & (place < quota))[:, None] & (place[:, None] == jnp.arange(most)[None])
            taken = jax.tree.map(lambda part: part[lands.argmax(axis=0)], candidates)
            new = lands.any(axis=0)
            mutants = jax.tree.map(
                lambda a, b: jnp.where(new.reshape(-1, *[1] * (a.ndim - 1)), a, b), taken, mutants
            )
            return number + 1, filled + candidates.valid.sum(dtype=jnp.int32), mutants

        def unfinished(carry: tuple[Array, Array, _Draws]) -> Array:
            return (carry[1] < quota) & (draws > 0) & (carry[0] * draws < self.tries * quota)

        copies = _Draws(jnp.tile(parent.image, (most, 1)), jnp.zeros(most, jnp.int32), jnp.zeros(most, bool))
        _, _, (images, mutation, valid) = lax.while_loop(
            unfinished, deck, (jnp.int32(0), jnp.int32(0), copies)
        )
        stepped = valid & (mutation < sum(len(self._table[kind].parameters) for kind in self.once))
        l0, linf = self._distances(parent.image[None], parent)
        reference = jnp.where(stepped[:, None], images, parent.reference[None])
        carried = jnp.where(stepped, l0, parent.carried_l0), jnp.where(stepped, linf, parent.carried_linf)
        motion = None if parent.motion is None else parent.motion[None] + self.find_motion(mutation)
        genomes = ImageGenomes(images, reference, parent.spent | stepped, *carried, motion)
        return Offspring(genomes, mutation, valid)

    def columns(self, domain: Domain, genomes: ImageGenomes, like: Rows) -> dict[str, np.ndarray]:
        x, reference = (
            domain.restore(self._values(domain, levels, np.float64), like) for levels in genomes[:2]
        )
        carried = {"carried_l0": genomes.carried_l0, "carried_linf": genomes.carried_linf}
        carried |= {"motion": genomes.motion} if self.moves else {}
        return {"x": x, "reference": reference, "affine": genomes.spent, **carried}

    def distances(self, domain: Domain, seeds: Rows, x: Rows) -> dict[str, np.ndarray]:
        """Compares bytes as integers, which gives the numbers of `domain.distances` many times faster."""
        if x.dtype != np.uint8 or np.any(domain.unit != 1):
            return domain.distances(seeds, x)
        difference = _abs_difference(x, seeds).reshape(len(x), domain.size)
        whole = np.min_scalar_type(255**2 * domain.size)
        return {
            "distance": difference.max(axis=1).astype(float),
            "l2": np.sqrt(np.square(difference, dtype=np.uint16).sum(axis=1, dtype=whole), dtype=float),
            "l0": (difference > 0).view(np.uint8).sum(axis=1, dtype=whole).astype(int),
        }

    def holds(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        seed, x, reference = (
            self._levels(domain, rows) for rows in (seeds, columns["x"], columns["reference"])
        )
        difference = _abs_difference(x, np.where(columns["affine"][:, None], reference, seed))
        l0, linf = (
            (difference > 0).sum(axis=1) + columns["carried_l0"],
            np.maximum(difference.max(axis=1), columns["carried_linf"]),
        )
        return self._within(l0, linf) | ((l0 == 0) & columns["affine"])
