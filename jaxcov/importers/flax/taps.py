"""Marks each submodule's result in the trace itself, so that no tracer ever leaves a transform."""

import ast
import contextlib
import contextvars
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxcov.graph import ops
from jaxcov.graph.ops import Tensor, Weights

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

_PREFIX = "jaxcov:"
# Part of `jit`'s cache key, so that a jitted submodule never reuses a trace with other marks, or none.
_cache_key = jax.make_user_context(None)
_callers = contextvars.ContextVar[tuple[tuple["ModuleCall", type], ...]]("callers", default=())
_restate = contextvars.ContextVar[Callable[..., Any] | None]("restate", default=None)
_carries = contextvars.ContextVar[list[Any] | None]("carries", default=None)


class ModuleCall(NamedTuple):
    """One call of a submodule."""

    name: str
    callers: list[str]
    whole: bool  # one layer, whatever it calls
    dropout: float | None

    @classmethod
    def parse(cls, mark: str) -> "ModuleCall | None":
        return cls(*json.loads(mark.removeprefix(_PREFIX))) if mark.startswith(_PREFIX) else None


class Stated(NamedTuple):
    """One of the graph's operations, called in a trace. Its weights are the first operands."""

    name: str
    op: ops.Op
    weights: list[str]
    rank: int  # of its result, which a `vmap` would raise

    @classmethod
    def parse(cls, function: str) -> "Stated | None":
        if not function.startswith(_PREFIX):
            return None
        name, kind, settings, *rest = ast.literal_eval(unquote(function.removeprefix(_PREFIX)))
        return cls(name, getattr(ops, kind)(**settings), *rest)


def call_op(name: str, op: ops.Op, w: Weights, *x: Tensor) -> Tensor:
    """Calls `op(w, *x)` as one equation of the trace, whose name records the operation."""

    def run(w: Weights, *x: Tensor) -> Tensor:
        return op(w, *x)

    rank = 1 + len(op.shape(*(each.shape[1:] for each in x)))
    run.__name__ = _PREFIX + quote(repr((name, type(op).__name__, vars(op), sorted(w), rank)))
    return jax.jit(run)(w, *x)


@contextlib.contextmanager
def restating(restate: Callable[..., Any]) -> Iterator[None]:
    """Lets `restate` compute the result of any submodule's call in its place, within the block."""
    token = _restate.set(restate)
    try:
        yield
    finally:
        _restate.reset(token)


@contextlib.contextmanager
def noting_carries() -> Iterator[list[Any]]:
    """Collects the states that recurrent layers return beside their outputs."""
    carries: list[Any] = []
    token = _carries.set(carries)
    try:
        yield carries
    finally:
        _carries.reset(token)


def is_float(value: object) -> bool:
    return isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.floating)


def is_recurrent(module: object, flax: Any) -> bool:
    """Tells whether a module's tuple would be (carry, output). `flax` is linen or NNX, which agree."""
    return isinstance(module, flax.RNN | flax.Bidirectional | flax.RNNCellBase)


def _mark_result(result: Any, call: ModuleCall, recurrent: bool) -> Any:
    floats = list(filter(is_float, jax.tree.leaves(result)))
    if not floats:
        return result
    after_carry = recurrent or (isinstance(result, tuple) and isinstance(result[0], tuple))
    output = floats[-1 if after_carry else 0]
    marked = checkpoint_name(output.astype(jnp.float32), _PREFIX + json.dumps(call)).astype(output.dtype)
    carries = _carries.get()
    if carries and any(output is carry for carry in carries):  # an enclosing module hands it on
        carries.append(marked)
    return jax.tree.map(lambda leaf: marked if leaf is output else leaf, result)


def tap(
    module: Any, path: tuple[Any, ...], flax: Any, run: Callable[[], Any], given: Arguments | None
) -> Any:
    """Calls `run`, which runs a method of the module at `path`, and marks its result.

    `given` holds the arguments, if that method is `__call__`.
    """

    def try_restating(name: str, mark: Callable[[Tensor], Tensor]) -> Any:
        return restate(module, flax, given, name, mark) if (restate := _restate.get()) and given else None

    name, callers = "/".join(map(str, path)) or type(module).__name__, _callers.get()
    if callers:
        caller, kind = callers[-1]
        if caller.whole or (caller.name == name and issubclass(kind, type(module))):
            return run() if (result := try_restating(caller.name, lambda y: y)) is None else result
    recurrent = is_recurrent(module, flax)
    attention = isinstance(module, getattr(flax, "MultiHeadDotProductAttention", flax.MultiHeadAttention))
    rate = module.rate if isinstance(module, flax.Dropout) else None
    dropout = None if rate is None else float(rate) if isinstance(rate, int | float) else 0.0
    call = ModuleCall(name, [caller.name for caller, _ in callers], recurrent or attention, dropout)
    token = _callers.set((*callers, (call, type(module))))
    try:
        with _cache_key((*call.callers, name, _restate.get())):
            if (result := try_restating(name, lambda y: _mark_result(y, call, recurrent))) is None:
                result = _mark_result(run(), call, recurrent)
    finally:
        _callers.reset(token)
    if recurrent and isinstance(result, tuple) and (carries := _carries.get()) is not None:
        carries += jax.tree.leaves(result[0])
    return result
