"""What any layer may ask of a task, and the registry in which tasks are found by name.

`tasks/` holds the tasks themselves, which also read a model's output. Defining a subclass with a `name`
there registers it.
"""

import functools
import importlib
import pkgutil
from typing import Any, ClassVar

from jaxcov.core.plugins import TASK, choose_part

_REGISTRY: dict[str, Any] = {}


class TaskTraits:
    """The facts about a task that need no model. An instance of this class itself is an unknown task."""

    name: ClassVar[str] = ""  # as `--task` takes it
    discrete: ClassVar[bool] = False  # an answer is simply right or wrong, and is read from the logits
    single_class: ClassVar[bool] = False  # an answer is one class among several
    continuous: ClassVar[bool] = False  # an answer is one or more quantities
    structured: ClassVar[bool] = False  # an answer is a whole array, which an `ArrayTask` judges
    reads_series: ClassVar[bool] = False  # the inputs are windows of a series, which a table is cut into
    moves: ClassVar[bool] = False  # the right answer lies in the image, and moves with it
    sequential: ClassVar[bool] = False  # the output scores each token at each step
    predicts_next: ClassVar[bool] = False  # step t predicts token t + 1 of the input, so no token may move
    by_word: ClassVar[bool] = False  # each word of a text has an answer, which its first token gives
    has_end: ClassVar[bool] = False  # an answer is a text of its own, which ends with an end token
    has_blank: ClassVar[bool] = False  # repeated tokens are merged and blanks dropped, as in CTC
    own_tokens: ClassVar[tuple[str, ...]] = ()  # that a new vocabulary needs
    foreign_loss: ClassVar[str | None] = None  # an output that was trained with it cannot serve this task
    gap: ClassVar[str | None] = None  # what --max_gap bounds, in words

    def __init_subclass__(cls, registered: bool = True) -> None:
        """A task that is not `registered` stands in for the one of its name, for some models."""
        if registered and "name" in vars(cls) and cls.__module__.startswith("jaxcov."):
            _REGISTRY[cls.name] = cls

    def suits(self, shape: tuple[int, ...]) -> bool:
        """Tells whether a structured task can read an output of this shape."""
        return True

    def count_kept(self, tokens: int) -> int:
        """Returns how many of the last tokens of so long a text must stay as they are."""
        return 0

    @property
    def answers_each_token(self) -> bool:
        """Whether each step of the output belongs to a token of the input, and means nothing at padding."""
        return self.predicts_next or self.by_word

    @property
    def reads_text(self) -> bool:
        """Whether its inputs can only be tokens."""
        return self.answers_each_token or self.has_end


@functools.cache
def _import_tasks() -> None:
    package = importlib.import_module("jaxcov.tasks")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


def list_tasks() -> list[str]:
    _import_tasks()
    return sorted(_REGISTRY)


def find_task(name: str | None) -> Any:
    """Returns the `Task` of that name, or for None the `TaskTraits` of an unknown task."""
    if not name:
        return TaskTraits()
    if name.lower() not in _REGISTRY:
        _import_tasks()
    found = choose_part(TASK, name, _REGISTRY, "--task")
    return found() if isinstance(found, type) else found


def task_named(name: str | None) -> str | None:
    """Returns the name in lower case, or raises an error that lists the tasks."""
    find_task(name)
    return name.lower() if name else None
