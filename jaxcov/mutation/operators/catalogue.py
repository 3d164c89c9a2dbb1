"""The operators by name, and a mutant as its recipe: an operator and a key."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxcov.core.plugins import OPERATOR, choose_part
from jaxcov.mutation.operators import examples, layers, recurrent, weights
from jaxcov.mutation.operators.change import Change, Maker, MutationTarget, Random
from jaxcov.mutation.operators.custom import make_maker

MODEL, RECURRENT, SOURCE = "model", "recurrent", "source"  # the last are retrained


class CatalogueEntry(NamedTuple):
    level: str
    title: str
    maker: Callable[[MutationTarget], Maker]


def _stepwise(title: str, gates: bool, how: str, *, always: bool = False) -> CatalogueEntry:
    return CatalogueEntry(RECURRENT, title, partial(recurrent.on_steps, gates, how, always=always))


# A name is part of its mutants' recipes, as is the order in which its maker draws random numbers.
OPERATORS = {
    "gf": CatalogueEntry(MODEL, "Gaussian fuzzing", weights.gaussian_fuzzing),
    "ws": CatalogueEntry(MODEL, "weight shuffling", weights.weight_shuffling),
    "neb": CatalogueEntry(MODEL, "neuron effect blocking", weights.effect_blocking),
    "nai": CatalogueEntry(MODEL, "neuron activation inverse", weights.activation_inverse),
    "ns": CatalogueEntry(MODEL, "neuron switch", weights.neuron_switch),
    "ld": CatalogueEntry(MODEL, "layer deactivation", layers.deactivation),
    "lam": CatalogueEntry(MODEL, "layer addition", layers.repetition),
    "afrm": CatalogueEntry(MODEL, "activation removal", layers.activation_removal),
    "weight_fuzz": CatalogueEntry(RECURRENT, "weight fuzzing", partial(recurrent.on_weights, "fuzz")),
    "weight_round": CatalogueEntry(RECURRENT, "weight rounding", partial(recurrent.on_weights, "round")),
    "weight_sign": CatalogueEntry(RECURRENT, "weight quantisation", partial(recurrent.on_weights, "sign")),
    "state_clear": _stepwise("state clearing", False, "clear"),
    "state_reset": _stepwise("state reset", False, "reset"),
    "state_fuzz": _stepwise("state fuzzing", False, "fuzz"),
    "state_round": _stepwise("state rounding", False, "round"),
    "gate_clear": _stepwise("gate clearing", True, "clear"),
    "gate_fuzz": _stepwise("gate fuzzing", True, "fuzz"),
    "gate_round": _stepwise("gate rounding", True, "round"),
    "gate_fuzz_always": _stepwise("gate fuzzing at every step", True, "fuzz", always=True),
    "gate_round_always": _stepwise("gate rounding at every step", True, "round", always=True),
    "dr": CatalogueEntry(SOURCE, "data repetition", examples.repetition),
    "le": CatalogueEntry(SOURCE, "label error", examples.label_error),
    "dm": CatalogueEntry(SOURCE, "data missing", examples.missing),
    "df": CatalogueEntry(SOURCE, "data shuffle", examples.shuffle),
    "np": CatalogueEntry(SOURCE, "noise perturbation", examples.noise),
    "lr": CatalogueEntry(SOURCE, "layer removal", layers.removal),
    "las": CatalogueEntry(SOURCE, "layer addition", layers.addition),
    "afrs": CatalogueEntry(SOURCE, "activation removal", layers.activation_removal),
}
FAMILIES = {
    level: [name for name, operator in OPERATORS.items() if operator.level == level]
    for level in (MODEL, RECURRENT, SOURCE)
} | {"all": list(OPERATORS)}

_PATIENCE, _PATIENCE_EACH = 300, 6  # draws that bring nothing new: at least, and for each mutant so far


def expand_operators(names: Iterable[str]) -> list[str]:
    known = {name: [name] for name in OPERATORS} | FAMILIES
    for name in (names := list(names)):
        choose_part(OPERATOR, name, known)
    return list(dict.fromkeys(each for name in names for each in known.get(name.lower(), [name.lower()])))


def find_operator(name: str) -> CatalogueEntry:
    """Returns the entry of a built-in operator, or makes one for the user's."""
    if name in OPERATORS:
        return OPERATORS[name]
    own = choose_part(OPERATOR, name, OPERATORS)
    return CatalogueEntry(MODEL, own.title, partial(make_maker, name, own))


class MutantId(NamedTuple):
    operator: str
    key: int

    @property
    def name(self) -> str:
        return f"{self.operator}-{self.key}"

    @property
    def retrained(self) -> bool:
        return find_operator(self.operator).level == SOURCE


class MutantFactory:
    """Makes the mutants of one model. The same recipe always gives the same change."""

    def __init__(self, target: MutationTarget) -> None:
        self.target = target
        self._maker = functools.cache(lambda operator: find_operator(operator).maker(target))

    def __call__(self, recipe: MutantId) -> Change:
        bits = np.random.PCG64([self.target.options.seed, zlib.crc32(recipe.operator.encode()), recipe.key])
        return self._maker(recipe.operator)(recipe.key, Random(bits))

    def distinct(self, operator: str) -> Iterator[tuple[MutantId, Change, int]]:
        """Yields the mutants that differ from the original and from each other, with their checksums.

        It ends once no new ones turn up.
        """
        seen, last = set[int](), 0
        for key in itertools.count():
            if key - last > max(_PATIENCE, _PATIENCE_EACH * len(seen)):
                return
            change = self(recipe := MutantId(operator, key))
            if (change.weights or change.graph or change.examples) and (
                checksum := change.checksum()
            ) not in seen:
                seen.add(checksum)
                last = key
                yield recipe, change, checksum
