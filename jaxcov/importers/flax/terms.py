"""Turns the jaxpr for a batch of one into expressions that patterns can match, with its layers named."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxcov.graph.ops import Shape
from jaxcov.importers.flax.taps import ModuleCall, Stated

_INLINED = ("jit", "remat2", "checkpoint", "closed_call")
MOVES = ("reshape", "squeeze", "broadcast_in_dim", "slice")
_KEEP_TOKENS = (*MOVES, "convert_element_type", "transpose", "rev", "pad", "concatenate", "select_n")


@dataclass(eq=False, repr=False)
class Term:
    """A primitive's result, or an "input", "weight", "constant", "mark", or "pick" among several results."""

    kind: str
    args: tuple["Term", ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    aval: Any = None  # None if there are several results
    equation: Any = None
    layer: ModuleCall | None = None
    varies: bool = field(init=False)  # with the input

    def __post_init__(self) -> None:
        self.varies = self.kind == "input" or any(arg.varies for arg in self.args)

    @property
    def shape(self) -> Shape:
        return () if self.aval is None else self.aval.shape

    @property
    def node_shape(self) -> Shape:
        """The shape without the batch. A value that does not begin with the batch stays whole."""
        return self.shape[1:] if self.shape[:1] == (1,) else self.shape

    @property
    def number(self) -> float | None:
        return float(self.params["value"]) if self.kind == "constant" and not self.shape else None

    def is_a(self, dtype: Any) -> bool:
        return self.aval is not None and jax.dtypes.issubdtype(self.aval.dtype, dtype)


def _constant(value: Any, aval: Any) -> Term:
    return Term("constant", (), {"value": value}, aval)


def unfold(closed: Any, args: Sequence[Term], terms: list[Term]) -> list[Term]:
    """Returns a jaxpr's results as terms of `args`, and appends each new term to `terms` in running order."""
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = map(_constant, getattr(closed, "consts", ()), (var.aval for var in jaxpr.constvars))
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(var: Any) -> Term:
        return _constant(var.val, var.aval) if isinstance(var, core.Literal) else known[var]

    for equation in jaxpr.eqns:
        kind, params, inputs = equation.primitive.name, equation.params, tuple(map(read, equation.invars))
        avals = [var.aval for var in equation.outvars]
        if kind in _INLINED and not Stated.parse(params.get("name", "")):
            results = unfold(params.get("jaxpr") or params["call_jaxpr"], inputs, terms)
        elif kind == "copy":
            results = list(inputs)
        elif kind == "convert_element_type" and inputs[0].number is not None:
            results = [_constant(np.asarray(inputs[0].params["value"]).astype(avals[0].dtype), avals[0])]
        elif kind == "name" and (call := ModuleCall.parse(params["name"])):
            terms += (results := [Term("mark", inputs, {}, avals[0], layer=call)])
        elif len(avals) == 1:
            terms += (results := [Term(kind, inputs, params, avals[0], equation)])
        else:
            every = Term(kind, inputs, params, None, equation)
            results = [Term("pick", (every,), {"index": i}, aval) for i, aval in enumerate(avals)]
            terms += [every, *results]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def walk_equations(params: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the equations, at any depth, in the parameters of a loop, a branch or the like."""
    for jaxpr in core.jaxprs_in_params(params):
        for equation in jaxpr.eqns:
            yield equation
            yield from walk_equations(equation.params)


def _name_loops(terms: list[Term]) -> None:
    """Makes each loop or branch outside any layer into one layer, named after the modules that it hides."""
    layers = {term.layer.name for term in terms if term.layer}
    results: dict[Term, Term] = {}
    for term in (arg for reader in terms for arg in reader.args):
        if term.is_a(jnp.float32) and term.varies and term.node_shape:
            loop = term.args[0] if term.kind == "pick" else term
            results[loop] = max(term, results.get(loop, term), key=lambda each: each.aval.size)
    for loop, result in results.items():
        marks = (each.params["name"] for each in walk_equations(loop.params) if each.primitive.name == "name")
        calls = [call for call in map(ModuleCall.parse, marks) if call and call.dropout is None]
        if calls := [call for call in calls if not layers & {call.name, *call.callers}]:
            result.layer = min(calls, key=lambda call: len(call.callers))._replace(whole=True)


def keep_layers(terms: list[Term], output: Term) -> Term:
    """Drops all marks but those of layers, which call no other module. Returns the new output term."""
    for term in terms:
        if not (term.varies and term.node_shape):
            term.layer = None
    calls = (term.layer for term in terms if term.layer and term.layer.dropout is None)
    callers = {(caller, depth) for call in calls for depth, caller in enumerate(call.callers)}
    skipped: dict[Term, Term] = {}
    for term in terms:
        term.args = tuple(skipped.get(arg, arg) for arg in term.args)
        if term.layer and (term.layer.name, len(term.layer.callers)) in callers:
            term.layer = None
        if term.kind == "mark" and not term.layer:
            skipped[term] = term.args[0]
    _name_loops(terms)
    terms[:] = [term for term in terms if term not in skipped]
    return skipped.get(output, output)


def find_vocabulary_size(terms: list[Term], x: Term) -> int | None:
    """Returns the vocabulary's size, if the input's own numbers index a table or are made one-hot."""
    tokens, sizes = {x}, []
    for term in terms:
        if tokens.isdisjoint(term.args):
            continue
        if term.kind == "gather" and not term.args[0].varies:
            sizes.append(term.args[0].shape[term.params["dimension_numbers"].start_index_map[0]])
        elif term.kind == "eq" and any(arg.kind == "iota" for arg in term.args):
            sizes.append(term.shape[-1])
        elif term.kind in _KEEP_TOKENS and (term.is_a(jnp.integer) or term.aval.size == x.aval.size):
            tokens.add(term)
    return max(sizes, default=None)
