"""The one operation of a black box, which hands a batch to a function on the host."""

import contextlib
import functools
import logging
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxcov.core.errors import InputError
from jaxcov.graph.ops import Op, Shape, Tensor, Weights

Answer = Callable[[Float[np.ndarray, "b ..."]], Float[np.ndarray, "b ..."]]

_LONGEST_CAUSE = 400
_REPORTED = re.compile(r"BlackBoxError: (.*)")


class BlackBoxError(InputError):
    """Reports that a black box raised an exception, or gave something that is no answer."""


@functools.cache
def _find_lock(function_id: int) -> threading.RLock:
    return threading.RLock()


@dataclass(frozen=True, eq=False)
class BlackBox:
    """A function from a batch to outputs, with what is known of it before there is data."""

    predict: Callable[[Any], Any]
    name: str
    reason: str  # why it is a black box, as a clause
    is_scaled: bool = False  # like any model file, it takes floats that jobs scale, and not the data as it is
    row_by_row: bool = False  # an answer depends on the other rows of its batch
    takes_frames: bool = True  # a table with named columns stays a frame
    # The columns that it takes as categories, each with the strings that it knows, or None for numbers.
    categories: Mapping[str, tuple[str, ...] | None] = field(default_factory=dict)
    columns: Mapping[str, int] | None = None  # the place of each of its own, if another model takes more
    token_inputs: tuple[str, ...] = ()  # the input of a file's tokens, and those that follow from it

    def __call__(self, batch: Any) -> Any:
        """Calls the function, which no other thread is then in."""
        try:
            with _find_lock(id(self.predict)):
                return self.predict(batch)
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            frames = traceback.extract_tb(error.__traceback__)
            own = [each for each in frames if not {"site-packages", "jaxcov"} & {*Path(each.filename).parts}]
            where = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
            form = f"{batch.dtype} array" if isinstance(batch, np.ndarray) else type(batch).__name__
            cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
            raise BlackBoxError(
                f"{self.name} failed{where} on a {form} of shape {np.shape(batch)} "
                f"with {type(error).__name__}: {cause}"
            ) from error


@dataclass(frozen=True)
class HostCall(Op):
    """Runs a black box. Its gradient is zero, and rows of NaNs are padding, which the box never sees."""

    has_neurons: ClassVar[bool] = False

    box: BlackBox
    output_shape: Shape = (1,)
    answer: Answer | None = None  # the box as a function of the graph's input, once data has shown its form
    row_by_row: bool = False  # as the box's own, or as the data has shown
    is_suspect: bool = False  # its answers might depend on the batch without showing it

    def shape(self, *inputs: Shape) -> Shape:
        return self.output_shape

    def for_verdicts(self) -> "HostCall":
        """Returns the call by which findings and seeds are judged."""
        return replace(self, row_by_row=self.row_by_row or self.is_suspect)

    def _answer_real_rows(self, batch: Any) -> Float[np.ndarray, "b ..."]:
        assert self.answer
        x, y = np.asarray(batch), np.zeros((len(batch), *self.output_shape), np.float32)
        if (real := ~np.isnan(x.reshape(len(x), -1)[:, 0])).any():
            parts = x[real, None] if self.row_by_row else [x[real]]
            y[real] = np.concatenate(list(map(self.answer, parts)))
        return y

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        if self.answer is None:
            raise InputError(f"{self.box.name} is a black box, which only a job can give its data")
        _silence_jax()
        like = jax.ShapeDtypeStruct((len(x[0]), *self.output_shape), np.float32)
        batch = jax.lax.stop_gradient(x[0])
        return jax.pure_callback(self._answer_real_rows, like, batch, vmap_method="sequential")


def scale_exactly(x: Tensor, divide: Any, mean: Any, std: Any) -> Tensor:
    """Returns (x / divide - mean) / std as NumPy and PyTorch round it in float32.

    XLA would multiply by reciprocals, and the last bit of an input can change a quantised model's answer.
    """
    x = jax.lax.stop_gradient(x).astype(np.float32)
    for apply, number in ((jnp.divide, divide), (jnp.subtract, mean), (jnp.divide, std)):
        x = apply(*jax.lax.optimization_barrier((x, jnp.broadcast_to(number, x.shape).astype(x.dtype))))
    return x


@functools.cache
def _silence_jax() -> None:
    """Keeps JAX from logging the traceback of an error that the job will report."""
    logging.getLogger("jax._src.callback").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], BlackBoxError))
    )


@contextlib.contextmanager
def blaming_black_boxes() -> Iterator[None]:
    """Restores the error of a black box within a kernel, of which XLA passes on only the text."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if isinstance(error, InputError) or not (messages := _REPORTED.findall(str(error))):
            raise
        raise BlackBoxError(messages[-1]) from error
