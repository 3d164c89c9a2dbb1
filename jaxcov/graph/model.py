"""A model as users hold it: a graph, its weights and its preprocessing."""

import copy
import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import FLOAT, INTEGER, Input, as_numpy, check_names, narrow, quote_names
from jaxcov.core.pytree import outside_trace
from jaxcov.data.tokens.vocabulary import Vocabulary
from jaxcov.graph.graph import Graph
from jaxcov.graph.host_call import BlackBox
from jaxcov.graph.model_builder import ModelBuilder, Stored
from jaxcov.graph.module import Params, run_plainly
from jaxcov.graph.parity import Original
from jaxcov.graph.preprocessing import Preprocessing
from jaxcov.graph.tying import LazyWeightTying, WeightTying

Batches = ArrayLike | Mapping[str, ArrayLike]  # one batch, or a batch of each input by its name


class Source(NamedTuple):
    """Where a model was loaded from, with the hashes that show whether it is still the same."""

    spec: str  # as `--model` takes it, with absolute paths
    sha256: str | None  # of the file of weights; None for an untrained architecture
    architecture_sha256: str | None  # of a JSON file, if there is one
    checksum: int  # of the weights as they were loaded


@functools.partial(jax.jit, static_argnums=0)
def _forward(graph: Graph, params: Params, x: Any) -> tuple[Array, Array]:
    trace = run_plainly(graph, params, x)
    return trace.output.reshape(len(trace.output), *graph.nodes[-1].shape), trace.logits


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False)
class Model:
    """A network and its weights, as `load_model` and `train` return them.

    Calling it gives what the source framework gives: `preprocessing` is applied to data by jobs alone.

    It is a pytree whose leaves are the weights, `params[layer][name]`, so it passes through `jax.jit`,
    `jax.grad`, `jax.vmap` and Optax. The result is a model again, which can be measured, searched and saved.

    Example:
        >>> import jax, jaxcov, numpy as np
        >>> model = jaxcov.load_model("lenet1")
        >>> halved = jax.tree.map(lambda weight: weight / 2, model)
        >>> halved(np.zeros((3, 28, 28, 1))).shape
        (3, 10)
    """

    graph: Graph = field(repr=False)
    params: Params = field(repr=False)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    name: str = "model"
    features: tuple[str, ...] | None = field(default=None, repr=False)  # names of the input's columns
    task: str | None = None  # that it was trained for
    span: float | None = None  # the range of the images that it was trained on, after division
    vocabulary: Vocabulary | None = field(default=None, repr=False)  # of the text that it reads
    output_vocabulary: Vocabulary | None = field(default=None, repr=False)  # and of what it writes
    sample_rate: int | None = None  # of the sound that it takes
    reading: tuple[tuple[str, Any], ...] = field(default=(), repr=False)  # its processor's `DataOptions`
    any_length: bool = False  # its layers and weights serve for any size of the input's first axis
    classes: tuple[str, ...] | None = field(default=None, repr=False)  # names, by class number
    loss: str | None = None  # the kind that its file says it was trained with, such as `BINARY_LOSS`
    output: str | None = None  # the one that it gives, if its source has several
    output_names: tuple[str, ...] = field(default=(), repr=False)  # of all that its source returns, in order
    input_name: str | None = field(default=None, repr=False)  # if it has one input, and its source names that
    tying: LazyWeightTying | None = field(default=None, repr=False)  # frozen weights, and constraints
    # Not an argument, so that a model rebuilt with another graph cannot claim to be the file.
    source: Source | None = field(default=None, init=False, repr=False)
    builder: ModelBuilder | None = field(default=None, init=False, repr=False)  # if input sizes are open
    # Not fields, since they are no part of what the model computes.
    divisors = cast(tuple[tuple[str, float], ...], ())  # a job's, for inputs that `preprocessing` is not for
    class_places = cast(tuple[int, ...], ())  # where it has each of a job's classes, if in another order
    processor_scaling = cast(Preprocessing | None, None)  # which tells it from one that the user has chosen
    clips = cast(str | None, None)  # the --clips that a job has built into its graph
    original = cast(Original | None, None)  # the PyTorch or Flax module, which jobs check it against
    given_tokenizer = cast(Any, None)  # the `vocabulary`, if that came from --tokenizer and not the source

    def __post_init__(self) -> None:
        for layer, weights in self.graph.weights.items():
            for name, weight in weights.items():
                if name not in self.params.get(layer, {}):
                    raise InputError(f"layer {layer!r} has no {name}")
                if (shape := np.shape(self.params[layer][name])) != weight.shape:
                    raise InputError(f"layer {layer!r} needs a {name} of shape {weight.shape}, got {shape}")
        if self.any_length:
            vars(self).update(builder=ModelBuilder.of_any_length(self.graph, self.params))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Params]], tuple[tuple[str, Any], ...]]:
        static = tuple((name, value) for name, value in sorted(vars(self).items()) if name != "params")
        return [(jax.tree_util.GetAttrKey("params"), self.params)], static

    @classmethod
    def tree_unflatten(cls, static: tuple[tuple[str, Any], ...], children: Sequence[Any]) -> "Model":
        model = object.__new__(cls)  # unchecked, since JAX also puts masks and stacked weights at the leaves
        vars(model).update(static, params=children[0])
        return model

    @property
    def inputs(self) -> tuple[Input, ...]:
        """Its inputs, each with its name, shape and type. Ids are integers, whatever the source declares."""
        graph = self.graph
        lone = Input(self.input_name or "x", graph.source_shape, FLOAT, graph.channels_first)
        return tuple(
            each._replace(dtype=INTEGER) if graph.with_varied_input(each.name).vocabulary else each
            for each in graph.inputs or (lone,)
        )

    @property
    def black_box(self) -> BlackBox | None:
        return call.box if (call := self.graph.host_call) else None

    @property
    def is_black_box(self) -> bool:
        """Whether it has outputs and nothing else: no gradients, neurons or weights."""
        return self.black_box is not None

    def require_white_box(self, what: str, needs: str) -> None:
        """Refuses a black box for `what`, a job or a flag that `needs` gradients, neurons or weights."""
        if box := self.black_box:
            raise InputError(
                f"{what} needs {needs}, but {self.name} is a black box, since {box.reason}; "
                "audit and the method auto can test it"
            )

    def __call__(self, x: Batches) -> Any:
        """Returns the output for a batch, or for a dictionary with a batch of each input."""
        return self.black_box(x) if self.black_box else self._run(x)[0]

    def logits(self, x: Batches) -> Float[Array, "b outputs"]:
        """Returns the values before a closing softmax, sigmoid, tanh or arctangent."""
        self.require_white_box("logits", "layers")
        return self._run(x)[1]

    def checksum(self) -> int:
        """Returns a CRC of the weights, which shows whether they have changed since they were loaded."""
        return functools.reduce(
            lambda crc, weight: zlib.crc32(np.ascontiguousarray(weight).data, crc),
            jax.tree.leaves(self.params),
            0,
        )

    def fingerprint(self) -> int:
        """Returns a CRC of the weights and the layers."""
        layers = [(n.name, type(n.op).__name__, n.activation) for n in self.graph.nodes if not n.inner]
        return zlib.crc32(repr(layers).encode(), self.checksum())

    def find_tying(self) -> WeightTying:
        """Returns what the model's source allows training to do to its weights."""
        return self.tying.value.restrict_to(self.graph) if self.tying else WeightTying()

    def with_preprocessing(self, **settings: Any) -> "Model":
        """Returns a copy whose inputs jobs scale in another way.

        Args:
            **settings: Any of `divide`, `mean`, `std` and `bgr`, as `load_model` takes them.
        """
        return self.changed(preprocessing=self.preprocessing.override(**settings))

    def _is_edited(self, builder: ModelBuilder) -> bool:
        """Tells whether the weights are others than the builder gives."""
        if self.source or self.is_black_box:
            return bool(self.source and self.source.checksum != self.checksum())
        built = outside_trace(builder.build, self.graph.source_shape)[1]
        return self.changed(params=built).checksum() != self.checksum()

    def sized(self, shape: Stored) -> "Model":
        """Returns the model for inputs that are stored in this shape, if it leaves any size open."""
        if self.builder is None or shape == self.graph.source_shape:
            return self
        if isinstance(shape, Mapping) and all(each.fits(shape[each.name].shape) for each in self.inputs):
            return self
        if self.any_length:  # from the weights as they are now
            return self.changed(graph=ModelBuilder.of_any_length(self.graph, self.params).for_data(shape)[0])
        is_traced = any(isinstance(weight, jax.core.Tracer) for weight in jax.tree.leaves(self.params))
        if is_traced or self._is_edited(self.builder):
            raise InputError(
                f"to {'trace' if is_traced else 'edit'} the weights of {self.name}, "
                f"load it with an example of shape {shape}"
            )
        graph, params = outside_trace(self.builder.for_data, shape)
        model = self.changed(graph=graph, params=params)
        return model.changed(source=self.source and self.source._replace(checksum=model.checksum()))

    def changed(self, **fields: Any) -> "Model":
        """Returns a copy with these fields replaced. Unlike `dataclasses.replace`, it keeps the source."""
        model = copy.copy(self)
        vars(model).update(fields)
        return model

    def _run_named(self, batches: Batches) -> tuple[Array, Array]:
        names = [each.name for each in self.inputs]
        if not isinstance(batches, Mapping):
            raise InputError(f"{self.name} takes a dictionary with a batch of each of {quote_names(names)}")
        check_names(names, batches, "the dictionary")
        x = {name: batches[name] for name in names}
        x = {name: a if isinstance(a, jax.Array) else narrow(as_numpy(a)) for name, a in x.items()}
        if len(sizes := {np.shape(array)[:1] for array in x.values()}) > 1 or () in sizes:
            shapes = ", ".join(f"{name!r} has shape {np.shape(array)}" for name, array in x.items())
            raise InputError(f"the inputs must be batches of one size, but {shapes}")
        model = self.sized({name: Input.like(name, array) for name, array in x.items()})
        return _forward(model.graph, model.params, x)

    def _run(self, x: Batches) -> tuple[Array, Array]:
        if self.graph.inputs:
            return self._run_named(x)
        if isinstance(x, Mapping):
            name = next(iter(x)) if len(x) == 1 else self.inputs[0].name
            check_names([name], x, "the dictionary")
            x = x[name]
        x = jnp.asarray(x, jnp.float32)
        model = self.sized(x.shape[1:]) if self.builder and self.builder.allows(x.shape[1:]) else self
        graph, wanted = model.graph, model.graph.source_shape
        if wanted not in (x.shape[1:], (1, *x.shape[1:]) if graph.channels_first else (*x.shape[1:], 1)):
            stated = self.builder.input_shape if self.builder else wanted
            raise InputError(
                f"{self.name} takes a batch of inputs of shape {stated}, got an array of {x.shape}"
            )
        return _forward(graph, model.params, x.reshape(len(x), *wanted))
