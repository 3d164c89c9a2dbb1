"""What an importer gives: a network that becomes a graph once the size of its input is known."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxcov.errors import InputError
from jaxcov.models.graph import Builder, Graph, MisfitError
from jaxcov.models.module import Params
from jaxcov.models.ops import Shape

OpenShape = tuple[int | None, ...]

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
    net = Builder(shape)
    for node in graph.nodes:
        marks: dict[str, Any] = {"inner": node.inner, "mask": node.mask, "tied": node.tied}
        net.add(node.name, node.op, *node.inputs, activation=node.activation, **marks)
    return net.graph()


class Blueprint(NamedTuple):
    """Shapes here are the source framework's, without the batch."""

    input_shape: OpenShape | None  # None for each size that is left open, or for all if nothing is stated
    build: Callable[[Shape], tuple[Graph, Params]]
    loss: str | None = None  # as `Model.loss`

    @classmethod
    def of_any_length(cls, graph: Graph, params: Params) -> "Blueprint":
        return cls((None, *graph.input_shape[1:]), lambda shape: (with_input(graph, shape), params))

    def allows(self, shape: Shape) -> bool:
        stated = (None,) * len(shape) if self.input_shape is None else self.input_shape
        return len(stated) == len(shape) and all(a in (None, b) for a, b in zip(stated, shape, strict=True))

    def _first(self, shapes: list[Shape]) -> tuple[Graph, Params]:
        errors = []
        for shape in shapes:
            try:
                return self.build(shape)
            except MisfitError as error:
                errors.append(error)
        raise errors[0]

    def for_data(self, shape: Shape) -> tuple[Graph, Params]:
        """For inputs stored in this shape, with their channels moved, added or dropped if need be."""
        if not (shapes := list(filter(self.allows, dict.fromkeys(_readings(shape))))):
            raise InputError(
                f"the model takes inputs of shape {self.input_shape}, but the data's are {shape}"
            )
        return self._first(shapes)

    def for_trial(self) -> tuple[Graph, Params]:
        """With each open size set to one that works."""
        if self.input_shape is None:
            raise InputError("the model does not state its input's shape; give an example, or --input_shape")
        shapes = (tuple(n or size for n in self.input_shape) for size in _TRIAL_SIZES)
        return self._first(list(dict.fromkeys(shapes)))
