"""Applies an operation to each step of a sequence, as Keras's TimeDistributed does."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax

from jaxcov.graph.ops.base import Op, Shape, Tensor, Weight, Weights


@dataclass(frozen=True)
class EachStep(Op):
    """Maps an operation over the time axis. It holds its name and fields, so that it can be saved."""

    kind: str
    settings: tuple[Any, ...]

    @classmethod
    def of(cls, op: Op) -> "EachStep":
        return cls(type(op).__name__, dataclasses.astuple(op))

    @property
    def op(self) -> Op:
        from jaxcov.graph.ops.catalogue import OPS  # which imports this module

        return OPS[self.kind](*self.settings)

    @property
    def has_neurons(self) -> bool:  # type: ignore[override]
        return self.op.has_neurons

    def shape(self, *inputs: Shape) -> Shape:
        return (inputs[0][0], *self.op.shape(*(shape[1:] for shape in inputs)))

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return self.op.weights(*(shape[1:] for shape in inputs))

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jax.vmap(functools.partial(self.op, w), in_axes=1, out_axes=1)(*x)
