"""testRNN's mutation of a molecule: RDKit numbers its atoms at random and writes its SMILES string anew."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.domain import Domain
from jaxcov.core.errors import InputError
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Rows
from jaxcov.data.tokens.tokenising import tokenise
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary
from jaxcov.search.hashing import Key
from jaxcov.search.mutators.base import Offspring
from jaxcov.search.mutators.tokens import TokenMutator, Tokens, row_layout

_TRIES = 4  # spellings for each mutant, on average, after which a parent is given up
_LOGS = threading.Lock()  # RDKit has one switch for all threads


class SmilesGenomes(NamedTuple):
    tokens: Tokens
    left: Bool[Any, "*b"]


def _molecule(smiles: str) -> Any:
    """Parses a SMILES string strictly, or returns None. RDKit would skip characters, and read a name."""
    from rdkit import Chem, rdBase

    if not (smiles and smiles.isascii() and smiles.isprintable()) or " " in smiles:
        return None
    with _LOGS, rdBase.BlockLogs():
        return Chem.MolFromSmiles(smiles)


def _canonical(smiles: str) -> str | None:
    from rdkit import Chem

    molecule = _molecule(smiles)
    return None if molecule is None else Chem.MolToSmiles(molecule)


def _parts(vocabulary: Vocabulary, tokens: Tokens) -> tuple[list[int], str, list[int]]:
    """Returns the start token, the text and the end token. Any other special token empties the text."""
    row = tokens[tokens != NO_TOKEN].tolist()
    start, end = [n for n in row[:1] if n == vocabulary.start], [n for n in row[-1:] if n == vocabulary.end]
    row, special = row[len(start) : len(row) - len(end)], vocabulary.special
    legible = all(0 <= n < len(vocabulary) and n not in special for n in row)
    return start, vocabulary.decode(row) if legible else "", end


class SmilesMutator(TokenMutator):
    """Respells a molecule, differently for each mutant of a parent. A seed that is no molecule has none."""

    vocabulary: Vocabulary = struct.field(pytree_node=False)
    usable: frozenset[int] = struct.field(pytree_node=False)

    @property
    def names(self) -> Sequence[str]:
        return ("respelling",)

    def encode(self, domain: Domain, seeds: Rows) -> SmilesGenomes:
        return SmilesGenomes(*self.unpadded(domain, seeds))

    def potential(self, genomes: SmilesGenomes) -> Float[Array, " b"]:
        return jnp.ones(len(genomes.tokens), jnp.float32)

    def _respelt(self, key: int, tokens: Tokens, quota: int) -> list[list[int]]:
        from rdkit import Chem

        start, smiles, end = _parts(self.vocabulary, tokens)
        if not quota or (molecule := _molecule(smiles)) is None:
            return []
        rng, seen, canonical = np.random.default_rng(key), {smiles}, Chem.MolToSmiles(molecule)
        rows: list[list[int]] = []
        for _ in range(_TRIES * quota):
            order = rng.permutation(molecule.GetNumAtoms()).tolist()
            spelling = Chem.MolToSmiles(Chem.RenumberAtoms(molecule, order), canonical=False)
            text = tokenise([spelling], self.vocabulary, "molecules", strict=False).rows[0]
            room = len(tokens) - len(start + text + end)
            known = self.usable.issuperset(text) and self.vocabulary.decode(text) == spelling
            fits = known and (room == 0 if self.padding is None else room >= 0)
            # Read back as `holds` will read it, so that no finding can fail there.
            if fits and spelling not in seen and _canonical(spelling) == canonical:
                seen.add(spelling)
                rows.append(start + text + end + [NO_TOKEN] * room)
            if len(rows) == quota:
                break
        return rows

    def __call__(self, key: Key, parent: SmilesGenomes, quota: Int[Array, ""], most: int) -> Offspring:
        def on_host(*given: Array) -> tuple[Tokens, Bool[np.ndarray, " most"]]:
            own, row, wanted = map(np.asarray, given)
            rows = self._respelt(int(own), row, min(int(wanted), most))
            return np.array(rows + [row] * (most - len(rows)), np.int32), np.arange(most) < len(rows)

        shapes = (
            jax.ShapeDtypeStruct((most, len(parent.tokens)), np.int32),
            jax.ShapeDtypeStruct((most,), bool),
        )
        tokens, valid = jax.pure_callback(
            on_host, shapes, key, parent.tokens, quota, vmap_method="sequential"
        )
        return Offspring(
            SmilesGenomes(tokens, jnp.full(most, parent.left)), jnp.zeros(most, jnp.int32), valid
        )

    def holds(self, domain: Domain, seeds: Rows, columns: Mapping[str, np.ndarray]) -> Bool[np.ndarray, " b"]:
        def meaning(tokens: Tokens) -> tuple[list[int], str | None, list[int]]:
            start, smiles, end = _parts(self.vocabulary, tokens)
            return start, _canonical(smiles), end

        before, after = (map(meaning, self.unpadded(domain, rows)[0]) for rows in (seeds, columns["x"]))
        same = [seed[1] is not None and seed == x for seed, x in zip(before, after, strict=True)]
        return np.array(same, bool) & self.padded_alike(domain, seeds, columns["x"])


def smiles_mutator(domain: Domain, vocabulary: Vocabulary | None, seeds: Rows | None = None) -> SmilesMutator:
    """Returns the mutator, having checked that at least one of any `seeds` is a molecule."""
    layout = row_layout(domain, seeds)
    try:
        import rdkit  # noqa: F401
    except ImportError:
        raise InputError("respelling molecules needs RDKit: pip install 'jaxcov[smiles]'") from None
    if vocabulary is None or vocabulary.unit != CHARACTERS:
        raise InputError("respelling molecules needs a vocabulary of characters")
    mutator = SmilesMutator(
        *layout, vocabulary, frozenset(np.flatnonzero(np.asarray(domain.usable)).tolist())
    )
    rows = [] if seeds is None else list(mutator.unpadded(domain, seeds)[0])
    if rows and all(_molecule(_parts(vocabulary, row)[1]) is None for row in rows):
        raise InputError(
            f"no seed is a molecule that RDKit can read as SMILES; one is {vocabulary.decode(rows[0])!r}"
        )
    return mutator
