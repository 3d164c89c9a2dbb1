"""Coverage measurement and test generation for neural networks, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcov.errors import InputError

if TYPE_CHECKING:
    from jaxcov.coverage.profile import Profile
    from jaxcov.data.dataset import Dataset
    from jaxcov.data.loading import load_data
    from jaxcov.models.loading import load_model
    from jaxcov.models.model import Model
    from jaxcov.models.store import save_model
    from jaxcov.models.training import train
    from jaxcov.runs.folder import Run, load_run
    from jaxcov.runs.generate import generate
    from jaxcov.runs.measure import measure, profile
    from jaxcov.runs.replay import replay
    from jaxcov.workflows.prioritize import prioritize

__version__ = "0.1.0"
__all__ = [
    "Dataset",
    "InputError",
    "Model",
    "Profile",
    "Run",
    "generate",
    "load_data",
    "load_model",
    "load_run",
    "measure",
    "prioritize",
    "profile",
    "replay",
    "save_model",
    "train",
]

# Imported on first use, so that `jaxcov --help` does not wait for JAX.
_HOMES = {
    "Dataset": "data.dataset",
    "Model": "models.model",
    "Profile": "coverage.profile",
    "Run": "runs.folder",
    "generate": "runs.generate",
    "load_data": "data.loading",
    "load_model": "models.loading",
    "load_run": "runs.folder",
    "measure": "runs.measure",
    "prioritize": "workflows.prioritize",
    "profile": "runs.measure",
    "replay": "runs.replay",
    "save_model": "models.store",
    "train": "models.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxcov' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxcov.{_HOMES[name]}"), name)
