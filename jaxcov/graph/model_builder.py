"""What an importer gives: a network that becomes a graph once the size of its input is known."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import Graph, GraphBuilder, MisfitError
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Shape
from jaxcov.graph.parity import Reference
from jaxcov.graph.tying import WeightTying

OpenShape = tuple[int | None, ...]
T = TypeVar("T")

_TRIAL_SIZES = (32, 224, 8)


def _readings(shape: Shape) -> Iterator[Shape]:
    """The shapes in which a network might take inputs that are stored in this one."""
    yield shape
    if len(shape) == 3:
        yield from ((shape[2], *shape[:2]), (*shape[1:], shape[0]))
        shape = shape[:2] if shape[2] == 1 else shape[1:] if shape[0] == 1 else shape
    if len(shape) == 2:
        yield from (shape, (1, *shape), (*shape, 1), (shape[0] * shape[1],))
    if len(shape) == 1:
        yield from ((*shape, 1), (1, *shape))


def with_input(graph: Graph, shape: Shape) -> Graph:
    """The same layers for another input, which suits a graph whose operations state no size of it."""
    net = GraphBuilder(shape)
    for node in graph.nodes:
        marks: dict[str, Any] = {"inner": node.inner, "mask": node.mask, "tied": node.tied}
        net.add(node.name, node.op, *node.inputs, activation=node.activation, **marks)
    return net.graph()


class Output(NamedTuple):
    """One of the things that a network returns, for inputs of one shape."""

    name: str  # its position, if it has no name
    build: Callable[[], tuple[Graph, Params]] | None  # None for what is no array, which only takes a position
    shape: Shape | None = None  # for one input; None if only building it tells
    aside: bool = False  # it is no answer: a recurrent state, a constant, or whole numbers beside scores
    first: bool = False  # `--output=first` takes it
    usual: bool = False  # its name marks the answer, unless the labels fit another better
    loss: str | None = None  # as `Model.loss`
    reference: Callable[[], Reference] | None = None  # if its source can be run, and once it is built

    def built(self) -> tuple[Graph, Params]:
        if self.build is None:
            raise InputError(f"output {self.name} is not an array")
        return self.build()


class ModelBuilder(NamedTuple):
    """Shapes here are the source framework's, without the batch."""

    input_shape: OpenShape | None  # None for each size that is left open, or for all if nothing is stated
    build: Callable[[Shape], tuple[Graph, Params]]
    loss: str | None = None  # as `Model.loss`
    outputs: Callable[[Shape], Sequence[Output]] | None = None  # if the source can have several
    restraint: Callable[[Graph, str | None], WeightTying] | None = (
        None  # on training a graph, given its output
    )

    @classmethod
    def of_any_length(cls, graph: Graph, params: Params) -> "ModelBuilder":
        return cls((None, *graph.input_shape[1:]), lambda shape: (with_input(graph, shape), params))

    def allows(self, shape: Shape) -> bool:
        stated = (None,) * len(shape) if self.input_shape is None else self.input_shape
        return len(stated) == len(shape) and all(a in (None, b) for a, b in zip(stated, shape, strict=True))

    def giving(self, name: str | None) -> "ModelBuilder":
        """Returns the blueprint of the one output of that name. None leaves the blueprint as it is."""
        if name is None or (outputs := self.outputs) is None:
            return self

        def build(shape: Shape) -> tuple[Graph, Params]:
            return next((each for each in outputs(shape) if each.name == name), Output(name, None)).built()

        return self._replace(build=build, outputs=None)

    def _shapes(self, stored: Shape | None) -> list[Shape]:
        if stored is None:
            if self.input_shape is None:
                raise InputError(
                    "the model does not state its input's shape; give an example, or --input_shape"
                )
            return list(dict.fromkeys(tuple(n or size for n in self.input_shape) for size in _TRIAL_SIZES))
        if not (shapes := list(filter(self.allows, dict.fromkeys(_readings(stored))))):
            raise InputError(
                f"the model takes inputs of shape {self.input_shape}, but the data's are {stored}"
            )
        return shapes

    def first_fit(self, stored: Shape | None, make: Callable[[Shape], T]) -> T:
        """Returns `make` of the first input shape that fits: a reading of `stored`, or else a trial size."""
        errors = []
        for shape in self._shapes(stored):
            try:
                return make(shape)
            except MisfitError as error:
                errors.append(error)
        raise errors[0]

    def for_data(self, shape: Shape) -> tuple[Graph, Params]:
        """For inputs stored in this shape, with their channels moved, added or dropped if need be."""
        return self.first_fit(shape, self.build)

    def for_trial(self) -> tuple[Graph, Params]:
        """With each open size set to one that works."""
        return self.first_fit(None, self.build)
