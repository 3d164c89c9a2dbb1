"""What an importer gives: a network that becomes a graph once the size of its input is known."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxcov.errors import InputError
from jaxcov.models.graph import Graph, MisfitError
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


class Blueprint(NamedTuple):
    """Shapes here are the source framework's, without the batch."""

    input_shape: OpenShape | None  # None for each size that is left open, or for all if nothing is stated
    build: Callable[[Shape], tuple[Graph, Params]]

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
