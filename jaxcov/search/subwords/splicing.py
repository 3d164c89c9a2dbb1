"""The attack of `auto` on raw text. The device splices the tokens of ready variants into a seed's row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxcov.core.domain import Batch, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike
from jaxcov.core.task import TaskTraits
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.data.settings import START
from jaxcov.search.auto.attack import Flags
from jaxcov.search.auto.retyping import SlipWalk
from jaxcov.search.mutators.slips import Tokens
from jaxcov.search.mutators.synonyms import read_synonym_words
from jaxcov.search.subwords.texts import Parts, RawTexts, apply_splices, as_parts
from jaxcov.search.subwords.typos import NO_WORD, Lexicon, VariantTable, list_letters, make_lexicon


class WordWalk(NamedTuple):
    """A `Walk` with the seed's words. A word's code stands at its first token, and numbers its variant."""

    kept: Any
    tried: Any
    entries: Any


class Splicing(SlipWalk):
    """Changes words of the raw text. A variant has tokens of its own, so the rest of the row shifts."""

    table: VariantTable
    lexicon: Lexicon = struct.field(pytree_node=False)
    kinds: tuple[str, ...] = struct.field(pytree_node=False)
    most_variants: int = struct.field(pytree_node=False)
    # From this place on, a row that has grown too long loses tokens. If None, such a change is void.
    cut: int | None = struct.field(pytree_node=False)
    pads_left: bool = struct.field(pytree_node=False)  # entries and codes count from the first token anyway

    @classmethod
    def over(
        cls, texts: RawTexts, task: TaskTraits, synonyms: PathLike | None, max_edits: float
    ) -> "Splicing":
        listed = read_synonym_words(synonyms, list_letters(texts)) if synonyms else {}
        lexicon, table = make_lexicon(texts, task, listed)
        used = np.unique(lexicon.entries).tolist()
        if not (kinds := {variant.kind for entry in used for variant in lexicon.variants[entry]}):
            raise InputError(
                "no word of these texts can take a typo that keeps its meaning; give longer texts, "
                "--synonyms, or --changes=gradient to try any other word"
            )
        known, side = texts.vocabulary, texts.data.options.truncate
        cut = int(known.start is not None) if side == START else texts.data.shape[0] - (known.end is not None)
        names, most = tuple(sorted(kinds, reverse=True)), int(table.counts.max())
        return cls(max_edits, table, lexicon, names, most, cut if side else None, texts.pads_left)

    def name_kinds(self) -> tuple[str, ...]:
        return self.kinds

    def encode_rows(self, domain: Domain, data: Dataset, rows: Int[np.ndarray, " b"], seeds: Rows) -> Any:
        return self.lexicon.entries[rows]

    def start(self, domain: Domain, seeds: Batch, encoded: Any) -> WordWalk:
        zeros = jnp.zeros(seeds.shape, jnp.int32)
        return WordWalk(zeros, zeros, encoded)

    def list_choices(self, seeds: Batch, memory: Any) -> tuple[Bool[Array, "b length codes"], Tokens, Array]:
        counts, entries = jnp.asarray(self.table.counts)[memory.entries], memory.entries
        places = jnp.broadcast_to(jnp.arange(entries.shape[1])[None], entries.shape)
        allowed = jnp.arange(self.most_variants)[None, None] < counts[..., None]
        return allowed, places, (entries != NO_WORD).sum(axis=1)

    def _splice(self, padding: int, tokens: Array, entries: Array, codes: Array) -> Int[Array, " length"]:
        table, places = jax.tree.map(jnp.asarray, self.table), jnp.arange(len(tokens), dtype=jnp.int32)
        tokens = jnp.roll(tokens, (tokens != padding).sum()) if self.pads_left else tokens
        changed, variant = codes > 0, table.first[entries] + jnp.maximum(codes - 1, 0)
        gone = places < lax.cummax(jnp.where(changed, places + table.spans[entries], 0))
        new_sizes = table.starts[variant + 1] - table.starts[variant]
        sizes = jnp.where(changed, new_sizes, (~gone & (tokens != padding)).astype(jnp.int32))
        ends = sizes.cumsum()
        excess = jnp.maximum(ends[-1] - len(tokens), 0)
        wanted = places if self.cut is None else jnp.where(places >= self.cut, places + excess, places)
        source = jnp.minimum(jnp.searchsorted(ends, wanted, side="right"), len(tokens) - 1)
        new = table.tokens[table.starts[variant[source]] + wanted - (ends - sizes)[source]]
        row = jnp.where(wanted < ends[-1], jnp.where(changed[source], new, tokens[source]), padding)
        fits = (row != NO_TOKEN).all() & ((excess == 0) | (self.cut is not None))
        row = jnp.where(fits, row, tokens)
        return jnp.roll(row, (row == padding).sum()) if self.pads_left else row

    def render(self, domain: Domain, seeds: Batch, change: Batch, memory: Any) -> Batch:
        padding = NO_TOKEN if domain.padding is None else int(domain.padding)
        splice = jax.vmap(lambda *row: self._splice(padding, *row))
        return splice(seeds.astype(jnp.int32), memory.entries, memory.tried).astype(jnp.float32) - seeds

    def _write(self, row: int, codes: Int[np.ndarray, " length"]) -> Parts:
        slips, (seed,) = self.lexicon.find_slips(row, codes), self.lexicon.texts.read(np.array([row]))
        return apply_splices(seed, (place._replace(text=variant.word) for place, variant in slips))

    def write_texts(
        self, rows: Int[np.ndarray, " b"], record: Mapping[str, Any], own: Flags
    ) -> dict[int, Any]:
        places = np.flatnonzero(own).tolist()
        return {place: self._write(int(rows[place]), record["slips"][place]) for place in places}

    def _list_rows(self, columns: Mapping[str, np.ndarray]) -> list[int]:
        return (columns["seed_row"] - self.lexicon.texts.data.first_row).tolist()

    def describe(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return self.tabulate_slips(
            [(new.kind, f"{old.text} → {new.word}") for old, new in slips]
            for slips in map(self.lexicon.find_slips, self._list_rows(columns), columns["slips"])
        )

    def follows(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Flags:
        rows, codes = self._list_rows(columns), columns["slips"]
        entries = self.lexicon.entries[rows]
        obeys = ((codes >= 0) & (codes <= np.asarray(self.table.counts)[entries])).all(axis=1)
        obeys &= (codes > 0).sum(axis=1) <= np.asarray(self.limit(jnp.sum(entries != NO_WORD, axis=1)))
        each = zip(obeys, rows, codes, as_parts(columns["text"]), strict=True)
        return np.array(
            [is_legal and self._write(row, own) == text for is_legal, row, own, text in each], bool
        )
