"""The operations of a graph. Tensors have the batch first and the channels last; shapes omit the batch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import initializers
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcov.errors import InputError

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]
Tensor = Float[Array, "..."]
Weights = Mapping[str, Tensor]

# Accelerators round products by default, which can turn a near tie into a false finding.
PRECISION = lax.Precision.HIGHEST


class Weight(NamedTuple):
    shape: Shape
    init: Callable[..., Tensor]


@dataclass(frozen=True)
class Op:
    """Passes its input on. Subclasses override what differs."""

    has_neurons: ClassVar[bool] = True
    # True if each output element depends on the same element of the inputs alone.
    elementwise: ClassVar[bool] = False

    def shape(self, *inputs: Shape) -> Shape:
        (only,) = inputs
        return only

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        """In the order in which Keras stores them."""
        return {}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return x[0]


@dataclass(frozen=True)
class Stochastic(Op):
    """An operation that behaves otherwise in training."""

    def train(self, w: Weights, key: PRNGKeyArray, x: Tensor) -> tuple[Tensor, Weights]:
        """The output, and new values for the weights that no gradient sets."""
        return self(w, x), {}


@dataclass(frozen=True)
class Activate(Op):
    """A layer that is its node's activation and nothing else."""

    elementwise = True


@dataclass(frozen=True)
class Rectify(Op):
    """ReLU with a slope below zero and an optional ceiling."""

    slope: float = 0.0
    ceiling: float | None = None
    elementwise = True

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        y = jnp.where(x[0] <= 0, self.slope * x[0], x[0])
        return y if self.ceiling is None else jnp.where(y >= self.ceiling, self.ceiling, y)


@dataclass(frozen=True)
class Rescale(Op):
    scale: float
    offset: float = 0.0
    elementwise = True

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return x[0] * self.scale + self.offset


@dataclass(frozen=True)
class Dropout(Stochastic):
    rate: float
    has_neurons = False
    elementwise = True

    def train(self, w: Weights, key: PRNGKeyArray, x: Tensor) -> tuple[Tensor, Weights]:
        return jnp.where(jax.random.bernoulli(key, self.rate, x.shape), 0, x / (1 - self.rate)), {}


@dataclass(frozen=True)
class Reshape(Op):
    """To `target`, in which one size may be -1."""

    target: Shape = (-1,)
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        size = math.prod(inputs[0])
        shape = tuple(size // -math.prod(self.target) if n == -1 else n for n in self.target)
        if math.prod(shape) != size:
            raise InputError(f"cannot reshape {inputs[0]} to {self.target}")
        return shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return x[0].reshape(len(x[0]), *self.shape(x[0].shape[1:]))


@dataclass(frozen=True)
class Pad(Op):
    padding: Padding
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        *extent, channels = inputs[0]
        return (*(n + sum(pair) for n, pair in zip(extent, self.padding, strict=True)), channels)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.pad(x[0], ((0, 0), *self.padding, (0, 0)))


def _kernel_and_bias(shape: Shape, bias: bool, deviation: float | None = None) -> dict[str, Weight]:
    init = initializers.glorot_uniform() if deviation is None else initializers.truncated_normal(deviation)
    return {"kernel": Weight(shape, init)} | (
        {"bias": Weight(shape[-1:], initializers.zeros)} if bias else {}
    )


def add_bias(w: Weights, y: Tensor) -> Tensor:
    return y + w["bias"] if "bias" in w else y


@dataclass(frozen=True)
class Dense(Op):
    features: int
    bias: bool = True
    init_deviation: float | None = None  # Glorot's uniform rule if None

    def shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0][:-1], self.features)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return _kernel_and_bias((inputs[0][-1], self.features), self.bias, self.init_deviation)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return add_bias(w, jnp.matmul(x[0], w["kernel"], precision=PRECISION))


@dataclass(frozen=True)
class Windowed(Op):
    """An operation that slides a window over the spatial axes."""

    size: Shape
    stride: Shape
    padding: Padding

    @property
    def span(self) -> Shape:
        """The stretch of input that one output reads."""
        return self.size

    def shape(self, *inputs: Shape) -> Shape:
        *extent, channels = inputs[0]
        if len(extent) != len(self.size):
            raise InputError(f"a {len(self.size)}-D window cannot slide over shape {inputs[0]}")
        axes = zip(extent, self.span, self.stride, self.padding, strict=True)
        return (*((n + sum(pair) - span) // stride + 1 for n, span, stride, pair in axes), channels)

    def padded_same(self, shape: Shape) -> "Windowed":
        """With the padding that Keras calls "same" for an input of this shape."""
        padding = lax.padtype_to_pads(shape[:-1], self.span, self.stride, "SAME")
        return dataclasses.replace(self, padding=tuple((int(a), int(b)) for a, b in padding))


@dataclass(frozen=True)
class Conv(Windowed):
    features: int
    dilation: Shape
    groups: int = 1
    bias: bool = True

    @property
    def span(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def shape(self, *inputs: Shape) -> Shape:
        return (*super().shape(*inputs)[:-1], self.features)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return _kernel_and_bias((*self.size, inputs[0][-1] // self.groups, self.features), self.bias)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        space = "HWD"[: len(self.size)]
        y = lax.conv_general_dilated(
            x[0],
            w["kernel"],
            self.stride,
            self.padding,
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            feature_group_count=self.groups,
            precision=PRECISION,
        )
        return add_bias(w, y)


def _reduce_windows(op: Windowed, x: Tensor, start: float, combine: Callable[..., Any]) -> Tensor:
    padding = ((0, 0), *op.padding, (0, 0))
    return lax.reduce_window(x, start, combine, (1, *op.size, 1), (1, *op.stride, 1), padding)


@dataclass(frozen=True)
class MaxPool(Windowed):
    """A tied window sends its gradient to its first maximum."""

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return _reduce_windows(self, x[0], -math.inf, lax.max)


@dataclass(frozen=True)
class AveragePool(Windowed):
    """Padding is left out of the mean."""

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        counts = _reduce_windows(self, jnp.ones((1, *x[0].shape[1:-1], 1)), 0.0, lax.add)
        return _reduce_windows(self, x[0], 0.0, lax.add) / counts


@dataclass(frozen=True)
class GlobalPool(Op):
    reduction: str  # "mean" or "max"
    keep_axes: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        *extent, channels = inputs[0]
        return (*[1] * len(extent) * self.keep_axes, channels)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        reduce: Any = {"mean": jnp.mean, "max": jnp.max}[self.reduction]
        return reduce(x[0], axis=tuple(range(1, x[0].ndim - 1)), keepdims=self.keep_axes)


@dataclass(frozen=True)
class BatchNorm(Stochastic):
    epsilon: float = 1e-3
    scale: bool = True
    center: bool = True
    elementwise = True

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        one, zero = Weight(inputs[0][-1:], initializers.ones), Weight(inputs[0][-1:], initializers.zeros)
        learned = ({"gamma": one} if self.scale else {}) | ({"beta": zero} if self.center else {})
        return learned | {"moving_mean": zero, "moving_variance": one}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        gain = w.get("gamma", 1.0) * lax.rsqrt(w["moving_variance"] + self.epsilon)
        return (x[0] - w["moving_mean"]) * gain + w.get("beta", 0.0)

    def train(self, w: Weights, key: PRNGKeyArray, x: Tensor) -> tuple[Tensor, Weights]:
        axes = tuple(range(x.ndim - 1))
        batch = {"moving_mean": x.mean(axes), "moving_variance": x.var(axes)}
        # A short memory, so that the statistics have settled by the end of a short training.
        return self({**w, **batch}, x), {name: 0.9 * w[name] + 0.1 * batch[name] for name in batch}


@dataclass(frozen=True)
class Merge(Op):
    how: str  # "add", "subtract", "multiply", "maximum", "minimum" or "average"
    elementwise = True

    def shape(self, *inputs: Shape) -> Shape:
        if len(set(map(len, inputs))) > 1:
            raise InputError(f"cannot merge shapes of different ranks, {inputs}")
        return jnp.broadcast_shapes(*inputs)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        if self.how == "average":
            return functools.reduce(jnp.add, x) / len(x)
        combine: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "add": jnp.add,
            "subtract": jnp.subtract,
            "multiply": jnp.multiply,
            "maximum": jnp.maximum,
            "minimum": jnp.minimum,
        }
        return functools.reduce(combine[self.how], x)


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int = -1  # counts the batch axis

    def shape(self, *inputs: Shape) -> Shape:
        parts = [jax.ShapeDtypeStruct((1, *shape), jnp.float32) for shape in inputs]
        return jax.eval_shape(lambda *x: self({}, *x), *parts).shape[1:]

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.concatenate(x, self.axis)


# The operations that a saved model may name. Their names and fields are part of the file format.
OPS: dict[str, type[Op]] = {
    op.__name__: op
    for op in (
        Activate,
        AveragePool,
        BatchNorm,
        Concatenate,
        Conv,
        Dense,
        Dropout,
        GlobalPool,
        MaxPool,
        Merge,
        Pad,
        Rectify,
        Rescale,
        Reshape,
    )
}
