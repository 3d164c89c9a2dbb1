"""The operators by name, and a mutant as its recipe: an operator and a key."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxcov.core.errors import choose
from jaxcov.mutation.operators import examples, layers, recurrent, weights
from jaxcov.mutation.operators.change import Change, Maker, MutationTarget, Random

MODEL, RECURRENT, SOURCE = "model", "recurrent", "source"  # the last are retrained


class Operator(NamedTuple):
    level: str
    title: str
    maker: Callable[[MutationTarget], Maker]


def _stepwise(title: str, gates: bool, how: str, *, always: bool = False) -> Operator:
    return Operator(RECURRENT, title, partial(recurrent.on_steps, gates, how, always=always))


# A name is part of its mutants' recipes, as is the order in which its maker draws random numbers.
OPERATORS = {
    "gf": Operator(MODEL, "Gaussian fuzzing", weights.gaussian_fuzzing),
    "ws": Operator(MODEL, "weight shuffling", weights.weight_shuffling),
    "neb": Operator(MODEL, "neuron effect blocking", weights.effect_blocking),
    "nai": Operator(MODEL, "neuron activation inverse", weights.activation_inverse),
    "ns": Operator(MODEL, "neuron switch", weights.neuron_switch),
    "ld": Operator(MODEL, "layer deactivation", layers.deactivation),
    "lam": Operator(MODEL, "layer addition", layers.repetition),
    "afrm": Operator(MODEL, "activation removal", layers.activation_removal),
    "weight_fuzz": Operator(RECURRENT, "weight fuzzing", partial(recurrent.on_weights, "fuzz")),
    "weight_round": Operator(RECURRENT, "weight rounding", partial(recurrent.on_weights, "round")),
    "weight_sign": Operator(RECURRENT, "weight quantisation", partial(recurrent.on_weights, "sign")),
    "state_clear": _stepwise("state clearing", False, "clear"),
    "state_reset": _stepwise("state reset", False, "reset"),
    "state_fuzz": _stepwise("state fuzzing", False, "fuzz"),
    "state_round": _stepwise("state rounding", False, "round"),
    "gate_clear": _stepwise("gate clearing", True, "clear"),
    "gate_fuzz": _stepwise("gate fuzzing", True, "fuzz"),
    "gate_round": _stepwise("gate rounding", True, "round"),
    "gate_fuzz_always": _stepwise("gate fuzzing at every step", True, "fuzz", always=True),
    "gate_round_always": _stepwise("gate rounding at every step", True, "round", always=True),
    "dr": Operator(SOURCE, "data repetition", examples.repetition),
    "le": Operator(SOURCE, "label error", examples.label_error),
    "dm": Operator(SOURCE, "data missing", examples.missing),
    "df": Operator(SOURCE, "data shuffle", examples.shuffle),
    "np": Operator(SOURCE, "noise perturbation", examples.noise),
    "lr": Operator(SOURCE, "layer removal", layers.removal),
    "las": Operator(SOURCE, "layer addition", layers.addition),
    "afrs": Operator(SOURCE, "activation removal", layers.activation_removal),
}
FAMILIES = {
    level: [name for name, operator in OPERATORS.items() if operator.level == level]
    for level in (MODEL, RECURRENT, SOURCE)
} | {"all": list(OPERATORS)}

_PATIENCE, _PATIENCE_EACH = 300, 6  # draws that bring nothing new: at least, and for each mutant so far


def expand_operators(names: Iterable[str]) -> list[str]:
    known = {name: [name] for name in OPERATORS} | FAMILIES
    return list(dict.fromkeys(each for name in names for each in choose("operator", name, known)))


class MutantId(NamedTuple):
    operator: str
    key: int

    @property
    def name(self) -> str:
        return f"{self.operator}-{self.key}"

    @property
    def retrained(self) -> bool:
        return OPERATORS[self.operator].level == SOURCE


class MutantFactory:
    """Makes the mutants of one model. The same recipe always gives the same change."""

    def __init__(self, target: MutationTarget) -> None:
        self.target = target
        self._maker = functools.cache(lambda operator: OPERATORS[operator].maker(target))

    def __call__(self, recipe: MutantId) -> Change:
        bits = np.random.PCG64([self.target.options.seed, zlib.crc32(recipe.operator.encode()), recipe.key])
        return self._maker(recipe.operator)(recipe.key, Random(bits))

    def distinct(self, operator: str) -> Iterator[tuple[MutantId, Change, int]]:
        """With their checksums. They differ from the original and each other, and end if no more turn up."""
        seen, last = set[int](), 0
        for key in itertools.count():
            if key - last > max(_PATIENCE, _PATIENCE_EACH * len(seen)):
                return
            change = self(recipe := MutantId(operator, key))
            if (change.weights or change.graph or change.examples) and (
                mark := change.checksum()
            ) not in seen:
                seen.add(mark)
                last = key
                yield recipe, change, mark
