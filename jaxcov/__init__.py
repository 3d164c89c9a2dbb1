"""Coverage measurement and test generation for neural networks, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcov.errors import InputError

if TYPE_CHECKING:
    from jaxcov.coverage.profile import Profile
    from jaxcov.coverage.recurrent.abstraction import Abstraction, load_abstraction
    from jaxcov.coverage.recurrent.similarity import similarity
    from jaxcov.data.dataset import Dataset
    from jaxcov.data.loading import load_data
    from jaxcov.models.loading import load_model
    from jaxcov.models.model import Model
    from jaxcov.models.store import save_model
    from jaxcov.models.training import train
    from jaxcov.recipes.cache import train_recipe
    from jaxcov.runs.export import export
    from jaxcov.runs.folder import Run, load_run
    from jaxcov.runs.generate import generate
    from jaxcov.runs.measure import measure, profile
    from jaxcov.runs.mutation.job import load_mutant, mutate
    from jaxcov.runs.replay import replay
    from jaxcov.runs.tracing import abstract, traces
    from jaxcov.workflows.audit import audit
    from jaxcov.workflows.detection.detector import Detector, load_detector
    from jaxcov.workflows.detection.job import detect
    from jaxcov.workflows.prioritize import prioritize
    from jaxcov.workflows.repair.job import repair
    from jaxcov.workflows.report.job import report
    from jaxcov.workflows.sweep.job import sweep
    from jaxcov.workflows.sweep.results import Sweep

__version__ = "0.2.0"
__all__ = [
    "Abstraction",
    "Dataset",
    "Detector",
    "InputError",
    "Model",
    "Profile",
    "Run",
    "Sweep",
    "abstract",
    "audit",
    "detect",
    "export",
    "generate",
    "load_abstraction",
    "load_data",
    "load_detector",
    "load_model",
    "load_mutant",
    "load_run",
    "measure",
    "mutate",
    "prioritize",
    "profile",
    "repair",
    "replay",
    "report",
    "save_model",
    "similarity",
    "sweep",
    "traces",
    "train",
    "train_recipe",
]

# Imported on first use, so that `jaxcov --help` does not wait for JAX.
_HOMES = {
    "Abstraction": "coverage.recurrent.abstraction",
    "Dataset": "data.dataset",
    "Detector": "workflows.detection.detector",
    "Model": "models.model",
    "Profile": "coverage.profile",
    "Run": "runs.folder",
    "Sweep": "workflows.sweep.results",
    "abstract": "runs.tracing",
    "audit": "workflows.audit",
    "detect": "workflows.detection.job",
    "export": "runs.export",
    "generate": "runs.generate",
    "load_abstraction": "coverage.recurrent.abstraction",
    "load_data": "data.loading",
    "load_detector": "workflows.detection.detector",
    "load_model": "models.loading",
    "load_mutant": "runs.mutation.job",
    "load_run": "runs.folder",
    "measure": "runs.measure",
    "mutate": "runs.mutation.job",
    "prioritize": "workflows.prioritize",
    "profile": "runs.measure",
    "repair": "workflows.repair.job",
    "replay": "runs.replay",
    "report": "workflows.report.job",
    "save_model": "models.store",
    "similarity": "coverage.recurrent.similarity",
    "sweep": "workflows.sweep.job",
    "traces": "runs.tracing",
    "train": "models.training",
    "train_recipe": "recipes.cache",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxcov' has no attribute {name!r}")
    from jaxcov.devices.compiling import guard_memory_maps

    guard_memory_maps()
    return getattr(importlib.import_module(f"jaxcov.{_HOMES[name]}"), name)
