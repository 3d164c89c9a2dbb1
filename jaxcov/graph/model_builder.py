"""What every importer returns: a network that becomes a graph once the size of its input is known."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input, check_names, quote_names
from jaxcov.graph.graph import Graph, GraphBuilder, MisfitError
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Shape
from jaxcov.graph.parity import ReferenceModule
from jaxcov.graph.tying import WeightTying

OpenShape = tuple[int | None, ...]
Sizes = Any  # what a network is built for: the `Shape` of its one input, or a tuple of several `Input`s
Stored = Shape | Mapping[str, Input]  # how the data holds the one input, or each of several
T = TypeVar("T")

_TRIAL_SIZES, _TRIAL_SAMPLES = (32, 224, 8), 16_000


def _candidate_shapes(shape: Shape) -> Iterator[Shape]:
    """Yields the shapes in which a network might take inputs that are stored in this shape."""
    yield shape
    if len(shape) == 3:
        yield from ((shape[2], *shape[:2]), (*shape[1:], shape[0]))
        shape = shape[:2] if shape[2] == 1 else shape[1:] if shape[0] == 1 else shape
    if len(shape) == 2:
        yield from (shape, (1, *shape), (*shape, 1), (shape[0] * shape[1],))
    if len(shape) == 1:
        yield from ((*shape, 1), (1, *shape))


def as_inputs(sizes: Sizes) -> tuple[Input, ...]:
    """Returns the inputs that a network is built for. A lone one has no name."""
    return sizes if sizes and isinstance(sizes[0], Input) else (Input("", sizes),)


def _matches(stated: OpenShape | None, shape: Shape) -> bool:
    stated = (None,) * len(shape) if stated is None else stated
    return len(stated) == len(shape) and all(a in (None, b) for a, b in zip(stated, shape, strict=True))


def _fit_input(stated: Input, stored: Input) -> list[Input]:
    """Returns the forms in which a network might take one of its several inputs."""
    lone = [(), (1,)] if stored.shape in ((), (1,)) else []
    shapes = [
        shape
        for shape in dict.fromkeys([*_candidate_shapes(stored.shape), *lone])
        if _matches(stated.shape, shape)
    ]
    if not shapes:
        raise InputError(
            f"the model's input {stated.name!r} has shape {stated.shape}, but the data's is {stored.shape}"
        )
    return [Input(stated.name, shape, stated.dtype or stored.dtype) for shape in shapes]


def with_input(graph: Graph, shape: Shape) -> Graph:
    """Rebuilds a graph for another input shape. None of its operations may depend on the input's size."""
    net = GraphBuilder(shape, graph.inputs, graph.varied)
    for node in graph.nodes:
        marks: dict[str, Any] = {"inner": node.inner, "mask": node.mask, "tied": node.tied}
        net.add(node.name, node.op, *node.inputs, activation=node.activation, **marks)
    return net.graph()


class Output(NamedTuple):
    """One of a network's outputs, for inputs of one shape."""

    name: str  # its position, if it has no name
    build: Callable[[], tuple[Graph, Params]] | None  # None for what is no array, which only takes a position
    shape: Shape | None = None  # for one input; None if only building it tells
    aside: bool = False  # it is no answer: a recurrent state, a constant, or whole numbers beside scores
    first: bool = False  # `--output=first` takes it
    usual: bool = False  # its name marks the answer, unless the labels fit another better
    loss: str | None = None  # as `Model.loss`
    reference: Callable[[], ReferenceModule] | None = None  # if its source can be run, and once it is built
    record: Mapping[str, Any] | None = None  # the fields of `Model` that its source gives, such as the task

    def build_graph(self) -> tuple[Graph, Params]:
        if self.build is None:
            raise InputError(f"output {self.name} is not an array")
        return self.build()


class ModelBuilder(NamedTuple):
    """Builds a model's graph and weights for a given input shape.

    Shapes here are the source framework's, without the batch.
    """

    input_shape: OpenShape | None  # None for each size that is left open, or for all if nothing is stated
    build: Callable[[Sizes], tuple[Graph, Params]]
    loss: str | None = None  # as `Model.loss`
    outputs: Callable[[Sizes], Sequence[Output]] | None = None  # if the source can have several
    tying: Callable[[Graph, str | None], WeightTying] | None = None  # on training a graph, given its output
    # As its source states them, with an empty type where the data decides. Several replace `input_shape`.
    inputs: tuple[Input, ...] = ()
    for_output: Callable[[str], "ModelBuilder"] | None = None  # if its outputs differ in their inputs

    @property
    def has_several_inputs(self) -> bool:
        return len(self.inputs) > 1

    @property
    def is_open(self) -> bool:
        shapes = [each.shape for each in self.inputs] if self.has_several_inputs else [self.input_shape]
        return any(shape is None or None in shape for shape in shapes)

    @classmethod
    def of_any_length(cls, graph: Graph, params: Params) -> "ModelBuilder":
        return cls((None, *graph.input_shape[1:]), lambda shape: (with_input(graph, shape), params))

    def allows(self, shape: Shape) -> bool:
        return _matches(self.input_shape, shape)

    def select_output(self, name: str | None) -> "ModelBuilder":
        """Returns a builder for the named output alone, or this builder if `name` is None."""
        if name is None or (outputs := self.outputs) is None:
            return self

        def build(shape: Shape) -> tuple[Graph, Params]:
            return next(
                (each for each in outputs(shape) if each.name == name), Output(name, None)
            ).build_graph()

        return self._replace(build=build, outputs=None)

    def _list_several_inputs(self, stored: Stored | None) -> list[tuple[Input, ...]]:
        names = [each.name for each in self.inputs]
        if isinstance(stored, Mapping):
            check_names(names, stored, "the example")
            return list(itertools.product(*(_fit_input(each, stored[each.name]) for each in self.inputs)))
        if stored is not None or any(each.shape is None for each in self.inputs):
            raise InputError(f"the model takes {quote_names(names)}; give an example of each in a dictionary")
        trials = (
            tuple(each._replace(shape=tuple(n or size for n in each.shape)) for each in self.inputs)
            for size in _TRIAL_SIZES
        )
        return list(dict.fromkeys(trials))

    def _list_sizes(self, stored: Stored | None) -> list[Sizes]:
        if self.has_several_inputs:
            return self._list_several_inputs(stored)
        assert not isinstance(stored, Mapping)
        if stored is None:
            if self.input_shape is None:
                raise InputError(
                    "the model does not state its input's shape; give an example, or --input_shape"
                )
            may_be_sound = [n for n in self.input_shape if n != 1] == [None]
            sizes = (*_TRIAL_SIZES, _TRIAL_SAMPLES) if may_be_sound else _TRIAL_SIZES
            return list(dict.fromkeys(tuple(n or size for n in self.input_shape) for size in sizes))
        if not (shapes := list(filter(self.allows, dict.fromkeys(_candidate_shapes(stored))))):
            raise InputError(
                f"the model takes inputs of shape {self.input_shape}, but the data's are {stored}"
            )
        return shapes

    def first_fit(self, stored: Stored | None, make: Callable[[Sizes], T]) -> T:
        """Calls `make` on each candidate shape for `stored`, or on trial sizes, until one fits."""
        errors = []
        for shape in self._list_sizes(stored):
            try:
                return make(shape)
            except MisfitError as error:
                errors.append(error)
        raise errors[0]

    def for_data(self, shape: Stored) -> tuple[Graph, Params]:
        """Builds the model for data of this shape, moving, adding or dropping its channel axis."""
        return self.first_fit(shape, self.build)
