"""Marks what each submodule gives, in the trace itself, so that no tracer ever leaves a transform."""

import contextvars
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

_PREFIX = "jaxcov:"
# Part of `jit`'s cache key, so that a jitted submodule never reuses a trace with other marks, or none.
_cache_key = jax.make_user_context(None)
_callers = contextvars.ContextVar[tuple[tuple["Call", type], ...]]("callers", default=())


class Call(NamedTuple):
    """One call of a submodule."""

    name: str
    callers: list[str]
    whole: bool  # one layer, whatever it calls
    dropout: float | None

    @classmethod
    def parse(cls, mark: str) -> "Call | None":
        return cls(*json.loads(mark.removeprefix(_PREFIX))) if mark.startswith(_PREFIX) else None


def is_float(value: object) -> bool:
    return isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.floating)


def is_recurrent(module: object, flax: Any) -> bool:
    """These give (carry, output), if they give a tuple. `flax` is linen or NNX, which use the same names."""
    return isinstance(module, flax.RNN | flax.Bidirectional | flax.RNNCellBase)


def _marked(result: Any, call: Call, recurrent: bool) -> Any:
    floats = list(filter(is_float, jax.tree.leaves(result)))
    if not floats:
        return result
    after_carry = recurrent or (isinstance(result, tuple) and isinstance(result[0], tuple))
    output = floats[-1 if after_carry else 0]
    marked = checkpoint_name(output.astype(jnp.float32), _PREFIX + json.dumps(call)).astype(output.dtype)
    return jax.tree.map(lambda leaf: marked if leaf is output else leaf, result)


def tap(module: Any, path: tuple[Any, ...], flax: Any, run: Callable[[], Any]) -> Any:
    """`run()`, which calls a method of the module at `path`, with its result marked."""
    name, callers = "/".join(map(str, path)) or type(module).__name__, _callers.get()
    if callers:
        caller, kind = callers[-1]
        if caller.whole or (caller.name == name and issubclass(kind, type(module))):
            return run()
    recurrent = is_recurrent(module, flax)
    attention = isinstance(module, getattr(flax, "MultiHeadDotProductAttention", flax.MultiHeadAttention))
    rate = module.rate if isinstance(module, flax.Dropout) else None
    dropout = None if rate is None else float(rate) if isinstance(rate, int | float) else 0.0
    call = Call(name, [caller.name for caller, _ in callers], recurrent or attention, dropout)
    token = _callers.set((*callers, (call, type(module))))
    try:
        with _cache_key((*call.callers, name)):
            result = run()
    finally:
        _callers.reset(token)
    return _marked(result, call, recurrent)
