"""Respelt molecules, against spellings listed by hand and against InChI."""

import csv
import sys

import numpy as np
import pytest
from rdkit import Chem

from jaxcov.core.errors import InputError
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary
from jaxcov.search.mutators.smiles import smiles_mutator
from tests.search.mutating import descend, text_domain

ALANINE = "C[C@H](N)C(=O)O"


def prepared(texts, length=24, alphabet="()=@[]CHNOc12 ", left=False, framed=False):
    vocabulary = Vocabulary(("<pad>", "<unk>", "<s>", "</s>", *alphabet), CHARACTERS, 0, 1, 2, 3)
    seeds = np.zeros((len(texts), length), np.int32)
    for row, text in zip(seeds, texts, strict=True):
        numbers = [2] * framed + [vocabulary.numbers.get(c, 1) for c in text] + [3] * framed
        row[slice(-len(numbers), None) if left else slice(len(numbers))] = numbers
    return text_domain(length, len(vocabulary), 0, (1, 2, 3)), vocabulary, seeds


def spellings(texts, **settings):
    domain, vocabulary, seeds = prepared(texts, **settings)
    mutator = smiles_mutator(domain, vocabulary, seeds)
    roots, _, columns, _ = next(descend(mutator, domain, seeds, 1))
    assert mutator.holds(domain, roots, columns).all()
    return [vocabulary.decode(x) for x in columns["x"]]


def test_the_spellings_of_ethanol_that_fit():
    assert sorted(spellings(["CCO"])) == ["C(C)O", "C(O)C", "OCC"]
    assert spellings(["CCO"], length=4) == spellings(["CCO"], alphabet="CO") == ["OCC"]
    assert spellings(["CCO"], length=6, left=True, framed=True) == ["<s>OCC</s>"]


def test_a_token_may_be_an_atom_of_two_letters():
    assert spellings([["C", "Cl"]], length=2, alphabet=["C", "Cl"]) == ["ClC"]


def test_chirality_is_kept_and_the_key_decides():
    made = spellings([ALANINE])
    assert len(set(made) - {ALANINE}) == 16 and made == spellings([ALANINE], length=31, left=True)
    inchi = {Chem.MolToInchi(Chem.MolFromSmiles(text)) for text in made}
    assert inchi == {Chem.MolToInchi(Chem.MolFromSmiles(ALANINE))}


def test_holds_compares_molecules():
    domain, vocabulary, seeds = prepared([ALANINE] * 4 + ["C("])
    x = prepared(["N[C@@H](C)C(=O)O", "C[C@@H](N)C(=O)O", "C[C@H](N", ALANINE + " C", "C("])[2]
    assert smiles_mutator(domain, vocabulary).holds(domain, seeds, {"x": x}).tolist() == [True] + [False] * 4


def test_other_texts_are_passed_over_in_silence(capfd):
    assert spellings(["C1CC", "CO C", "CXO", "c1cccc1", "CO"]) == ["OC"]
    with pytest.raises(InputError, match=r"no seed is a molecule.*'C1CC'"):
        spellings(["C1CC", "CO C"])
    assert capfd.readouterr() == ("", "")


def test_errors(monkeypatch):
    domain, vocabulary, _ = prepared(["C"])
    with pytest.raises(InputError, match="a vocabulary of characters"):
        smiles_mutator(domain, None)
    monkeypatch.setitem(sys.modules, "rdkit", None)
    with pytest.raises(InputError, match=r"jaxcov\[smiles\]"):
        smiles_mutator(domain, vocabulary)


@pytest.mark.integration
def test_drugs(assets):
    with (assets / "data/Lipophilicity.csv").open() as file:
        texts = [row["smiles"] for row in csv.DictReader(file)]
    some = [text for text in texts if "@" in text and len(text) < 60][:8]
    made = spellings(some, length=90, alphabet=sorted(set("".join(texts))))
    keys = [[Chem.MolToInchiKey(Chem.MolFromSmiles(text)) for text in own] for own in (some, made)]
    assert keys[1] == np.repeat(keys[0], 16).tolist()
