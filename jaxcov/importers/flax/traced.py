"""The fallback for whatever no pattern recognises: an operation that runs that part of the module's trace."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.nn import initializers

from jaxcov.graph.ops import Op, Shape, Tensor, Weight, Weights
from jaxcov.importers.flax.attention import Gathering, find_gathering, run_to_gathering
from jaxcov.importers.flax.terms import Term, walk_equations


class _Results(tuple[Tensor, ...]):
    """The several results of a loop, which pass between nodes in place of one array."""

    shape = ()


@dataclass(frozen=True)
class Traced(Op):
    """Runs part of a jaxpr. Two that compute the same are equal, so equal modules share their kernels."""

    digest: str
    result: Shape
    needs: tuple[tuple[str, Shape], ...]
    jaxpr: Any = field(compare=False, repr=False)  # for one input
    tree: Any = field(compare=False, repr=False)  # of its results

    def shape(self, *inputs: Shape) -> Shape:
        return self.result

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return {name: Weight(shape, initializers.zeros) for name, shape in self.needs}

    @functools.cached_property
    def _gathering(self) -> Gathering | None:
        return find_gathering(self.jaxpr, len(self.needs))

    @property
    def head_shape(self) -> tuple[int, int] | None:
        return (found.heads, found.size) if (found := self._gathering) else None

    @property
    def picks(self) -> bool:
        """Whether it takes only a part of some array."""
        return any(each.primitive.name in ("slice", "dynamic_slice", "gather") for each in self.jaxpr.eqns)

    def _map(self, run: Callable[..., Any], w: Weights, x: Sequence[Tensor]) -> Any:
        def one(*inputs: Any) -> Any:
            flat = [*(w[name] for name, _ in self.needs), *jax.tree.leaves(inputs)]
            pairs = zip(flat, self.jaxpr.in_avals, strict=True)
            return run(*(_cast(array.reshape(aval.shape), aval) for array, aval in pairs))

        return jax.vmap(one)(*(list(each) if isinstance(each, _Results) else each for each in x))

    def attend(self, w: Weights, *x: Tensor) -> Any:
        """Returns each head's output, as (batch, queries, heads, size), if it holds an attention."""
        assert self._gathering
        return self._map(functools.partial(run_to_gathering, self.jaxpr, self._gathering), w, x)

    def __call__(self, w: Weights, *x: Tensor) -> Any:
        y = self.tree.unflatten(self._map(core.jaxpr_as_fun(self.jaxpr), w, x))
        return _Results(y) if isinstance(y, list) else y.reshape(len(y), *self.result)


@dataclass(frozen=True)
class Tokens(Op):
    """Passes the input on, and tells the graph that it holds the numbers of tokens."""

    vocabulary: int


def _cast(array: Tensor, aval: Any) -> Tensor:
    return array if array.dtype == aval.dtype else array.astype(aval.dtype)


def _apply(term: Term, args: list[Any]) -> Any:
    if term.kind in ("constant", "weight"):
        return term.params["value"]
    if term.kind in ("mark", "pick"):
        return args[0][term.params["index"]] if term.params else args[0]
    old = term.equation
    new = old.replace(invars=[core.Var(var.aval) for var in old.invars])
    about = core.DebugInfo("jaxcov", term.kind, None, None)
    jaxpr = core.Jaxpr([], new.invars, new.outvars, [new], new.effects, about)
    results = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*args)
    return results if term.aval is None else results[0]


def _evaluate(steps: Sequence[Term], known: dict[Term, Any]) -> Any:
    for step in steps:
        known[step] = _apply(step, [known[arg] for arg in step.args])
    return known[steps[-1]]


def evaluate_constant(steps: Sequence[Term]) -> np.ndarray:
    """Evaluates steps that do not depend on the input, and returns the last one's value."""
    return np.asarray(_evaluate(steps, {}), np.float32)


def _digest(closed: Any) -> str:
    """Hashes a jaxpr's text, and the arrays that the text leaves out."""
    constants = list(closed.consts)
    for equation in walk_equations({"": closed}):
        constants += [var.val for var in equation.invars if isinstance(var, core.Literal)]
        for value in jax.tree.leaves(equation.params):
            constants += getattr(value, "consts", ())
    digest = hashlib.sha256(str(closed).encode())
    for value in constants:
        is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
    return digest.hexdigest()


def _digest_custom_gradient(closed: Any) -> str:
    """Hashes a jaxpr's custom gradient, since two modules may differ in nothing else."""

    def backward(*args: Any) -> Any:
        def total(*args: Any) -> Tensor:
            results = core.jaxpr_as_fun(closed)(*args)
            return sum((y.sum() for y in results if jnp.issubdtype(y.dtype, jnp.floating)), jnp.zeros(()))

        return jax.grad(total, tuple(range(len(args))), allow_int=True)(*args)

    if any(equation.primitive.name.startswith("custom_") for equation in walk_equations({"": closed})):
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):  # coverage needs no gradient
            return _digest(jax.make_jaxpr(backward)(*closed.in_avals))
    return ""


def _like(term: Term) -> Any:
    if term.aval is None:
        return [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in term.equation.outvars]
    return jax.ShapeDtypeStruct(term.shape, term.aval.dtype)


def make_traced_op(steps: Sequence[Term], weights: Mapping[str, Term], inputs: Sequence[Term]) -> Traced:
    """Returns the operation that runs these steps and gives the last one's value."""
    given = [*weights.values(), *inputs]

    def run(*values: Any) -> Any:
        return _evaluate(steps, dict(zip(given, values, strict=True)))

    jaxpr, results = jax.make_jaxpr(run, return_shape=True)(*map(_like, given))
    needs = tuple((name, weight.shape) for name, weight in weights.items())
    digest = _digest(jaxpr) + _digest_custom_gradient(jaxpr)
    return Traced(digest, steps[-1].node_shape, needs, jaxpr, jax.tree.structure(results))
