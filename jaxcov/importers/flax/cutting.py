"""Cuts a trace into the nodes of a graph: at each layer, and around each operation that it recognises."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping

from jaxcov.core.inputs import Input
from jaxcov.graph import ops
from jaxcov.graph.graph import INPUT, Graph, GraphBuilder
from jaxcov.graph.module import Params
from jaxcov.importers.flax.patterns import Match, recognise
from jaxcov.importers.flax.terms import Term
from jaxcov.importers.flax.traced import Tokens, evaluate_constant, make_traced_op

_WORTH_A_NODE = (ops.Windowed, ops.Recurrent, ops.OneHot)


def _as_layer(term: Term, uses: Counter[Term]) -> Match | None:
    if term.kind != "mark" or not term.layer:
        return None
    (result,) = term.args
    if term.layer.dropout is not None:
        return Match(ops.Dropout(term.layer.dropout), term.args)
    if result.layer or result.kind == "input" or uses[result] > 1:
        return Match(ops.Activate(), term.args)
    match = recognise(result)
    if match and term.layer.whole and not isinstance(match.op, ops.Recurrent | ops.Concatenate):
        return Match(ops.Activate(), term.args) if match.name else None
    # A closing product or sum, as in RMSNorm, would part the layer from its weights.
    return None if match and isinstance(match.op, ops.Merge) else match


def _find_cuts(terms: list[Term], output: Term) -> dict[Term, Match | None]:
    """Returns the terms that become nodes, in running order, each with its operation if recognised."""
    uses = Counter(arg for term in terms for arg in term.args)
    cuts: dict[Term, Match | None] = {}
    readers: dict[Term, set[Term]] = defaultdict(set)
    for term in reversed(terms):
        wanted = term.layer or term is output
        if not term.varies or term.kind == "input" or not (wanted or readers[term]):
            continue
        match = _as_layer(term, uses) if term.layer else recognise(term)
        inside = not wanted and len(readers[term]) == 1 and not cuts[next(iter(readers[term]))]
        # Amid unrecognised code a node pays only if it can be lowered, or shows the input or the steps.
        scales = match and isinstance(match.op, ops.Rescale) and match.inputs[0].kind == "input"
        if inside and not scales and not (match and isinstance(match.op, _WORTH_A_NODE)):
            for arg in term.args:
                readers[arg] |= readers[term]
            continue
        cuts[term] = match
        for arg in match.inputs if match else term.args:
            readers[arg].add(term)
    return dict(reversed(cuts.items()))


def _make_unique(name: str, taken: Container[str]) -> str:
    names = itertools.chain([name], (f"{name}:{n}" for n in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _find_owner(weights: Iterable[Term]) -> tuple[str, ...]:
    """Returns the path of the innermost module that holds all these weights."""
    columns = zip(*(weight.params["path"][:-1] for weight in weights), strict=False)
    return tuple(column[0] for column in itertools.takewhile(lambda keys: len(set(keys)) == 1, columns))


def _list_upstream(root: Term, nodes: Container[Term]) -> list[Term]:
    """Returns the terms from the nearest nodes up to `root`, in running order."""
    order: dict[Term, None] = {}
    stack = [root]
    while stack:
        args = () if stack[-1] in nodes else stack[-1].args
        if waiting := [arg for arg in args if arg not in order]:
            stack += reversed(waiting)
        else:
            order[stack.pop()] = None
    return list(order)


class _Cutter:
    def __init__(self, inputs: Mapping[Term, Input]) -> None:
        self.builder = GraphBuilder(next(iter(inputs)).node_shape, list(inputs.values()))
        self.names = {x: self.builder.source(spec.name) for x, spec in inputs.items()}
        self.held: dict[str, Mapping[str, Term]] = {}  # the weights of the nodes that are not tied
        self.holders: dict[Term, str] = {}
        self.packed: dict[tuple[object, ...], Term] = {}
        self.constants: dict[Term, str] = {}
        self.masks: dict[str, str | None] = {}

    def find_holder(self, weights: Mapping[str, Term]) -> str | None:
        """Returns the earlier node that holds all these weights under the same names, if there is one."""
        name = next((self.holders.get(weight) for weight in weights.values()), None)
        return name if name and weights == self.held[name] else None

    def wrap_unrecognised(self, root: Term) -> Match:
        """Wraps the terms from the nearest nodes up to `root` in one opaque operation."""
        terms = _list_upstream(root, self.names)
        inputs, needed = [t for t in terms if t in self.names], [t for t in terms if t.kind == "weight"]
        weights = dict(self.held[self.holders[needed[0]]]) if needed and needed[0] in self.holders else {}
        if not set(needed) <= set(weights.values()):
            weights, depth = {}, len(_find_owner(needed))
            for weight in needed:
                weights[_make_unique("/".join(weight.params["path"][depth:]), weights)] = weight
        steps = [term for term in terms if term not in self.names and term.kind != "weight"]
        return Match(make_traced_op(steps, weights, inputs), tuple(inputs), weights)

    def pack_weight(self, name: str, term: Term) -> Term:
        """Returns one weight in place of an array that is made from several, the same for each call."""
        steps = _list_upstream(term, ())
        if (key := (name, *(step for step in steps if step.kind == "weight"))) not in self.packed:
            self.packed[key] = Term(
                "weight", (), {"path": (name,), "value": evaluate_constant(steps)}, term.aval
            )
        return self.packed[key]

    def source(self, term: Term) -> str:
        """Returns the node that gives a term. A first state or a length may need a new constant node."""
        if not term.varies and term not in self.constants:
            steps, name = _list_upstream(term, ()), _make_unique("(constant)", self.builder.shapes)
            op = ops.Constant(term.node_shape, any(step.kind == "weight" for step in steps))
            self.constants[term] = self.builder.add(name, op, INPUT, inner=True)
            self.held[name] = {"value": Term("weight", (), {"value": evaluate_constant(steps)[0]})}
        return self.names[term] if term.varies else self.constants[term]

    def find_mask(self, op: ops.Op, shape: ops.Shape, sources: list[str]) -> str | None:
        """Returns a new node's mask. A recurrent layer's lengths also hold for the steps that follow it."""
        own = sources[1:2] if isinstance(op, ops.Recurrent) and op.masked else []
        masks = filter(None, (*own, *map(self.masks.get, sources)))
        fitting = (mask for mask in masks if len(shape) > 1 and self.builder.shapes[mask] == shape[:1])
        return None if isinstance(op, ops.Slice) else next(fitting, None)

    def add(self, term: Term, match: Match | None) -> None:
        if match and match.name:
            match = match._replace(
                weights={name: self.pack_weight(name, w) for name, w in match.weights.items()}
            )
        # Weights that no tie can share are copied. As traced code, the copies are never trained apart.
        if (
            match
            and any(map(self.holders.get, match.weights.values()))
            and not self.find_holder(match.weights)
        ):
            match = None
        op, inputs, weights, activation, stated = match or self.wrap_unrecognised(term)
        sources = list(map(self.source, inputs))
        step = activation.partition(":")[0] if activation != "linear" else type(op).__name__.lower()
        name = (
            term.layer.name
            if term.layer
            else stated or f"({'/'.join(_find_owner(weights.values())) or step})"
        )
        name, tied = _make_unique(name, self.builder.shapes), self.find_holder(weights)
        if weights and not tied:
            self.held[name] = weights
            self.holders = dict.fromkeys(weights.values(), name) | self.holders
        mask = self.masks[name] = self.find_mask(op, term.node_shape, sources)
        self.builder.add(
            name, op, *sources, activation=activation, inner=not term.layer, tied=tied, mask=mask
        )
        self.names[term] = name


def cut(
    terms: list[Term], inputs: Mapping[Term, Input], output: Term, vocabularies: Mapping[Term, int | None]
) -> tuple[Graph, Params]:
    cutter, cuts = _Cutter(inputs), _find_cuts(terms, output)
    builder = cutter.builder
    embedded = [m.inputs for m in cuts.values() if m and isinstance(m.op, ops.Embedding | ops.OneHot)]
    for x, vocabulary in vocabularies.items():
        if vocabulary and (x,) not in embedded:
            name = _make_unique("(tokens)", builder.shapes)
            cutter.names[x] = builder.add(name, Tokens(vocabulary), cutter.names[x], inner=True)
    for term, match in cuts.items():
        cutter.add(term, match)
    if builder.last != cutter.names[output] or output in inputs:
        builder.add("(output)", ops.Reshape(output.node_shape), cutter.names[output], inner=True)
    params = {name: {key: w.params["value"] for key, w in held.items()} for name, held in cutter.held.items()}
    return builder.graph(), params
