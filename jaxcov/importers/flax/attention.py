"""Finds attention within a part of a trace that stays opaque, so that its heads can be read."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxcov.graph.ops import Tensor
from jaxcov.importers.flax.terms import Term, unfold

_PRODUCTS = ("dot_general", "conv_general_dilated")


class Gathering(NamedTuple):
    """The product of attention's shares with its values."""

    equation: int  # its place in the jaxpr
    heads: int
    size: int
    axes: tuple[tuple[int, ...], ...]  # of its result: those of the queries, of the heads, and of the values

    def arrange(self, result: Tensor) -> Tensor:
        """Returns the product's result for one input as (queries, heads, size)."""
        return jnp.transpose(result, sum(self.axes, ())).reshape(-1, self.heads, self.size)


def _holds_shares(term: Term) -> bool:
    """Tells whether a term comes from a softmax, with no product in between."""
    seen, waiting = {term}, [term]
    while waiting:
        term = waiting.pop()
        if term.kind == "div" and term.args[0].kind == "exp":
            return True
        if term.kind not in _PRODUCTS:
            waiting += set(term.args) - seen
            seen.update(term.args)
    return False


def _describe(term: Term, side: int, place: int) -> Gathering:
    """Describes a product whose operand on this `side` holds the shares."""
    summed, shared = term.params["dimension_numbers"]
    start, left = len(shared[0]), len(term.args[0].shape) - len(summed[0])
    free = tuple(range(start, left)), tuple(range(left, len(term.shape)))
    # Any further shared axes are the batch's, or those of windows.
    axes = (*range(start - 1), *free[side]), tuple(range(start))[-1:], free[1 - side]
    heads, size = (math.prod(term.shape[axis] for axis in each) for each in axes[1:])
    return Gathering(place, heads, size, axes)


def find_gathering(closed: Any, weights: int) -> Gathering | None:
    """Returns the first attention among the equations of a jaxpr, whose first inputs are `weights`."""
    inputs = [Term("weight" if i < weights else "input", aval=aval) for i, aval in enumerate(closed.in_avals)]
    terms: list[Term] = []
    unfold(closed, inputs, terms)
    places = {id(equation): place for place, equation in enumerate(closed.jaxpr.eqns)}
    for term in terms:
        if term.kind == "dot_general" and id(term.equation) in places and len(term.shape) > 1:
            shares = list(map(_holds_shares, term.args))
            if sum(shares) == 1 and all(arg.varies for arg in term.args):
                return _describe(term, shares.index(True), places[id(term.equation)])
    return None


def run_to_gathering(closed: Any, gathering: Gathering, *arguments: Any) -> Tensor:
    """Runs a jaxpr as far as its attention, and returns the heads' outputs."""
    equations = closed.jaxpr.eqns[: gathering.equation + 1]
    about = core.DebugInfo("jaxcov", "attention", None, None)
    jaxpr = closed.jaxpr.replace(eqns=equations, outvars=equations[-1].outvars, debug_info=about)
    (result,) = jax.tree.leaves(core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, closed.consts))(*arguments))
    return gathering.arrange(result)
