"""Each task's own picture of a finding, in a module that has the task's name.

A module defines `draw(inputs, finding, change)`. It is given a finding as a part of one row, and the blocks
that show the change to the input. It returns the blocks of the whole example.
"""

import importlib
import pkgutil
from typing import Any

from jaxcov.planning.inputs import Inputs
from jaxcov.store.folder import Part


def draw_answer(inputs: Inputs, finding: Part, change: list[Any]) -> list[Any]:
    """Returns the blocks that show a finding: its `change`, with the task's picture if it has one."""
    name = inputs.meaning.name
    if name not in (module.name for module in pkgutil.iter_modules(__path__)):
        return change
    return importlib.import_module(f"{__name__}.{name}").draw(inputs, finding, change)
