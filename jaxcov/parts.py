"""The engines and their built-in parts, from which a new method, criterion or task is put together."""

from jaxcov.core.options import FINITE, POSITIVE, SHARE, SWITCH, one_of, option, whole
from jaxcov.coverage.criteria.bits import DenseBits, SparseBits
from jaxcov.coverage.reading import LOGITS, NEURONS, SCALED
from jaxcov.graph.trace import Trace
from jaxcov.methods.common import Context, GradientSettings, SearchSettings, changed_answer
from jaxcov.search.fuzz.schedulers import Probabilistic, Seeds, Uniform
from jaxcov.search.fuzz.strategy import Fuzz
from jaxcov.search.gradient.attacks import Loss, Sign
from jaxcov.search.gradient.driver import GradientSearch
from jaxcov.search.gradient.objectives import Objective
from jaxcov.search.gradient.update_rules import UpdateRule
from jaxcov.search.mutators.base import Mutator, Offspring
from jaxcov.tasks.classes import Classes
from jaxcov.tasks.multilabel import MultiLabel
from jaxcov.tasks.regression import Regression

__all__ = [
    "FINITE",
    "LOGITS",
    "NEURONS",
    "POSITIVE",
    "SCALED",
    "SHARE",
    "SWITCH",
    "Classes",
    "Context",
    "DenseBits",
    "Fuzz",
    "GradientSearch",
    "GradientSettings",
    "Loss",
    "MultiLabel",
    "Mutator",
    "Objective",
    "Offspring",
    "Probabilistic",
    "Regression",
    "SearchSettings",
    "Seeds",
    "Sign",
    "SparseBits",
    "Trace",
    "Uniform",
    "UpdateRule",
    "changed_answer",
    "one_of",
    "option",
    "whole",
]
