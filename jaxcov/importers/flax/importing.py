"""Imports a Flax module that is given as a pure function, and checks each graph against that function."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import Graph, MisfitError
from jaxcov.graph.model_builder import ModelBuilder, Output, Sizes, as_inputs
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Tensor
from jaxcov.graph.parity import TOLERANCE, ReferenceModule, batch_size, draw_inputs, in_batches, jit_quickly
from jaxcov.importers.flax.cutting import cut
from jaxcov.importers.flax.recurrent import restate_rnn
from jaxcov.importers.flax.taps import is_float, noting_carries, restating
from jaxcov.importers.flax.terms import Term, find_vocabulary_size, keep_layers, unfold, walk_equations
from jaxcov.importers.outputs import make_builder, named_parts
from jaxcov.importers.padding import record_padding
from jaxcov.importers.signatures import Signature

# Arguments and attributes that choose the mode, with their values for inference.
INFERENCE = dict.fromkeys(("train", "training", "is_training", "is_train"), False) | dict.fromkeys(
    ("deterministic", "use_running_average", "inference"), True
)
_OUTPUT_KEYS = ("logits", "output", "outputs", "out", "probs", "probabilities", "prediction", "predictions")
_ANY_TOKEN = 2**24  # the vocabulary of a module that takes integers and does not show how many

Path = tuple[str, ...]


class Variable(NamedTuple):
    path: Path  # of the module that holds it, and then its own name
    value: Any
    name: str  # in a file
    learnt: bool


class Pure(NamedTuple):
    """A Flax module in inference mode, as a pure function and its variables."""

    name: str
    variables: list[Variable]
    # From the variables' values and a batch, to the module's result and their values afterwards.
    apply: Callable[[list[Any], Any], tuple[Any, list[Any]]]
    signature: Signature
    has_rngs: bool = False


def inference_arguments(module: Any) -> dict[str, Any]:
    if not callable(module):
        raise InputError(f"{type(module).__name__} has no __call__; wrap it in a module that has one")
    taken = list(inspect.signature(module.__call__).parameters)[1:]
    return {name: value for name, value in INFERENCE.items() if name in taken}


def read_signature(module: Any) -> Signature:
    return Signature.of(module.__call__, (*INFERENCE, "rngs"))


def _make_placeholders(sizes: Sizes, batch: int) -> list[jax.ShapeDtypeStruct]:
    """Returns the shape of a batch of each input, as a graph holds it."""
    return [jax.ShapeDtypeStruct((batch, *each.graph_shape), jnp.float32) for each in as_inputs(sizes)]


def _to_module_input(sizes: Sizes, batches: Sequence[Tensor], integers: bool) -> Any:
    """Returns the batches as the module takes them: one array, or a dictionary of several."""
    if len(batches) == 1:
        return batches[0].astype(jnp.int32) if integers else batches[0]
    pairs = zip(sizes, batches, strict=True)
    return {each.name: x.astype(each.dtype).reshape(len(x), *each.shape) for each, x in pairs}


def not_in_inference(name: str, symptom: str) -> InputError:
    return InputError(
        f"{name} {symptom} even in inference mode. Its __call__ should take train, training or "
        "deterministic, and pass that on to its Dropout and BatchNorm layers"
    )


def _first_output(name: str, parts: Mapping[str, Any]) -> str:
    """Returns the name of the floats under a usual key, or else of the first that are least nested."""
    if not (floats := [key for key, part in parts.items() if is_float(part)]):
        raise InputError(f"{name} must give an array of floats, alone or in a tuple, a dict or a record")
    return next((key for key in _OUTPUT_KEYS if key in floats), min(floats, key=lambda key: key.count(".")))


def _has_spare_axis(term: Term) -> bool:
    """Tells whether a convolution's input has an axis too many.

    Flax folds such an axis into the batch, so a wrong shape can run by accident.
    """
    if term.kind != "conv_general_dilated" or not (x := term.args[0]).varies:
        return False
    return x.shape[0] != 1 or (x.kind == "reshape" and len(x.args[0].shape) > len(x.shape))


class _Traced(NamedTuple):
    jaxpr: Any  # gives each output of floats, for one input
    integers: bool  # the module insists on them
    outputs: list[Output]


class Importer:
    def __init__(self, module: Pure, guessing: bool) -> None:
        self.module, self.guessing = module, guessing
        self._traces: dict[Sizes, _Traced] = {}
        self._references: dict[tuple[Sizes, str], ReferenceModule] = {}
        for path, value, *_ in module.variables:
            is_array = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
            if not is_array or jnp.issubdtype(jnp.result_type(value), jax.dtypes.prng_key):
                raise InputError(f"variable {'/'.join(path)} of {module.name} is not an array of numbers")
        arrays = [np.asarray(each.value) for each in module.variables]
        self.dtypes = [jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays]
        self.values = [
            array.astype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype)
            for array, dtype in zip(arrays, self.dtypes, strict=True)
        ]

    def run(self, values: list[Any], x: Any) -> tuple[dict[str, Any], list[Any]]:
        """Returns the parts of the module's result by name, and whether each variable has changed."""
        values = [value.astype(dtype) for value, dtype in zip(values, self.dtypes, strict=True)]
        try:
            with jax.default_matmul_precision("highest"):
                result, after = self.module.apply(values, x)
        except InputError:
            raise
        except Exception as error:  # the user's code may raise anything
            cause = f"{type(error).__name__}: {str(error).partition(' (https://')[0]}"
            shape = jax.tree.map(jnp.shape, x)
            raise MisfitError(f"{self.module.name} fails on a batch of shape {shape}: {cause}") from error
        changes = [a is not b and jnp.any((a != b) & (a == a)) for a, b in zip(values, after, strict=True)]
        return dict(named_parts(result)), changes

    def _trace(self, shape: Sizes, integers: bool) -> _Traced:
        outputs: list[Output] = []

        def is_summary(name: str, part: Tensor) -> bool:
            """Tells whether an output keeps its shape for a larger batch, as a loss does."""
            again = jax.eval_shape(
                lambda w, x: self.run(w, _to_module_input(shape, x, integers))[0][name],
                self.values,
                _make_placeholders(shape, 2),
            )
            return bool(again.shape == part.shape)

        def floats(values: list[Any], x: list[Tensor]) -> list[Tensor]:
            with noting_carries() as carries:
                parts = self.run(values, _to_module_input(shape, x, integers))[0]
            first = _first_output(self.module.name, parts)
            for name, part in parts.items():
                if not is_float(part):
                    outputs.append(Output(name, None))
                    continue
                build = functools.partial(self.build, shape, output=name)
                batched = part.shape[:1] == (1,)
                aside = any(part is carry for carry in carries) or (not batched and is_summary(name, part))
                size = part.shape[1:] if batched else part.shape
                reference = functools.partial(self._references.__getitem__, (shape, name))
                marks = aside, name == first, name in _OUTPUT_KEYS
                outputs.append(Output(name, build, size, *marks, reference=reference))
            return [part.astype(jnp.float32) for part in parts.values() if is_float(part)]

        with restating(restate_rnn):  # but not in the check, which runs Flax's own code
            jaxpr = jax.make_jaxpr(floats)(self.values, _make_placeholders(shape, 1))
        return _Traced(jaxpr, integers, outputs)

    def trace(self, shape: Sizes) -> _Traced:
        errors = []
        for integers in (False, True) if len(as_inputs(shape)) == 1 else (False,):
            try:
                self._traces[shape] = self._traces.get(shape) or self._trace(shape, integers)
                return self._traces[shape]
            except MisfitError as error:
                errors.append(error)
        raise errors[-1 if "integer" in str(errors[0]) else 0]

    def build(
        self, shape: Sizes, values: list[Any] | None = None, output: str | None = None
    ) -> tuple[Graph, Params]:
        """Builds the graph of an output. It is checked against the module unless `values` are given."""
        name, specs = self.module.name, as_inputs(shape)
        inputs = {
            Term("input", aval=x): spec for x, spec in zip(_make_placeholders(shape, 1), specs, strict=True)
        }
        jaxpr, integers, outputs = self.trace(shape)
        output = output or next(each.name for each in outputs if each.first)
        if self.module.has_rngs and any(
            each.primitive.name == "random_bits" for each in walk_equations({"": jaxpr})
        ):
            raise not_in_inference(name, "draws random numbers")
        held = zip(self.module.variables, values or self.values, jaxpr.in_avals, strict=False)
        weights = [
            Term("weight", (), {"path": each.path, "value": value}, aval) for each, value, aval in held
        ]
        terms: list[Term] = []
        names = [each.name for each in outputs if each.build]
        y = keep_layers(terms, unfold(jaxpr, [*weights, *inputs], terms)[names.index(output)])
        if not y.varies:
            raise InputError(f"the output of {name} does not depend on its input")
        if self.guessing and max(len(each.shape) for each in specs) <= 3 and any(map(_has_spare_axis, terms)):
            raise MisfitError(f"{name} convolves parts of an input of shape {shape} apart; give an example")
        graph, params = cut(
            terms,
            inputs,
            y,
            {x: find_vocabulary_size(terms, x) or (_ANY_TOKEN if integers else 0) for x in inputs},
        )
        halves = any(term.is_a(jnp.bfloat16) or term.is_a(jnp.float16) for term in terms)
        if values is None:
            tolerance = 5e-2 if halves else TOLERANCE
            self._references[shape, output] = self.check(graph, params, output, integers, tolerance)
        return record_padding(graph, params), params

    def _answer(
        self, output: str, graph: Graph, integers: bool, values: list[Any], x: Any
    ) -> tuple[Tensor, list[Any]]:
        batches = [x[each.name] for each in graph.inputs] or [x]
        parts, changes = self.run(values, _to_module_input(graph.inputs, batches, integers))
        return parts[output].astype(jnp.float32), changes

    def check(
        self, graph: Graph, params: Params, output: str, integers: bool, tolerance: float
    ) -> ReferenceModule:
        """Checks that a graph traced for one input gives what the module gives for a batch of several."""
        name, shape, tokens, size = self.module.name, graph.input_shape, graph.vocabulary, batch_size(graph)
        answer = functools.partial(
            jit_quickly(functools.partial(self._answer, output, graph, integers)), self.values
        )
        x: Any = np.random.default_rng(0).random((size, *shape), np.float32)
        x = np.floor(x * (2 if tokens == _ANY_TOKEN else tokens)) if tokens else x
        x[1, 1 + shape[0] // 2 :] = 0  # padding, which a module may treat in a way of its own
        x = draw_inputs(graph, size) if graph.inputs else x
        expected, changes = jax.device_get(answer(x))
        if any(changes):
            raise not_in_inference(
                name, f"changes {'/'.join(self.module.variables[np.argmax(changes)].path)}"
            )
        reference = ReferenceModule(
            lambda x: in_batches(lambda batch: answer(batch)[0], x, size), tolerance, integers
        )
        if expected.shape != (size, *graph.nodes[-1].shape) or reference.find_gaps(graph, params, x).any():
            raise MisfitError(
                f"{name} does not give one output for each input of a batch of shape "
                f"{jax.tree.map(np.shape, x)}, whatever the other inputs are. "
                "The batch must be the first axis, of an example too"
            )
        if tokens != _ANY_TOKEN:
            try:
                reference.check_extremes(graph, params)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        return reference


def open_flax(module: Pure, example: Any) -> ModelBuilder:
    inputs, example = module.signature.read_example(example, module.name)
    is_one = example is not None and len(inputs) < 2
    if is_one and len(np.shape(example)) < 2:
        raise InputError(
            "the example must be one array, a batch of inputs with the batch first; "
            f"got a {type(example).__name__} of shape {np.shape(example)}"
        )
    shape = tuple(np.shape(example))[1:] if is_one else None
    importer = Importer(module, guessing=example is None)
    return make_builder(shape, lambda shape: importer.trace(shape).outputs, inputs)
