"""Coverage measurement and test generation for neural networks, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcov.core.errors import InputError

if TYPE_CHECKING:
    from jaxcov.coverage.profile import Profile
    from jaxcov.coverage.recurrent.abstraction import Abstraction, load_abstraction
    from jaxcov.coverage.recurrent.similarity import similarity
    from jaxcov.data.dataset import Dataset
    from jaxcov.data.loading import load_data
    from jaxcov.graph.model import Model
    from jaxcov.graph.saving import save_model
    from jaxcov.importers.loading import load_model
    from jaxcov.jobs.audit import audit
    from jaxcov.jobs.detection.detector import Detector, load_detector
    from jaxcov.jobs.detection.job import detect
    from jaxcov.jobs.export import export
    from jaxcov.jobs.generate import generate
    from jaxcov.jobs.measure import measure, profile
    from jaxcov.jobs.mutate.job import load_mutant, mutate
    from jaxcov.jobs.prioritize import prioritize
    from jaxcov.jobs.recipes.cache import train_recipe
    from jaxcov.jobs.repair.job import repair
    from jaxcov.jobs.replay import replay
    from jaxcov.jobs.report.job import report
    from jaxcov.jobs.sweep.job import sweep
    from jaxcov.jobs.sweep.results import Sweep
    from jaxcov.jobs.tracing import abstract, traces
    from jaxcov.store.folder import Run, load_run
    from jaxcov.training.training import train

__version__ = "0.3.0"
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
    "Detector": "jobs.detection.detector",
    "Model": "graph.model",
    "Profile": "coverage.profile",
    "Run": "store.folder",
    "Sweep": "jobs.sweep.results",
    "abstract": "jobs.tracing",
    "audit": "jobs.audit",
    "detect": "jobs.detection.job",
    "export": "jobs.export",
    "generate": "jobs.generate",
    "load_abstraction": "coverage.recurrent.abstraction",
    "load_data": "data.loading",
    "load_detector": "jobs.detection.detector",
    "load_model": "importers.loading",
    "load_mutant": "jobs.mutate.job",
    "load_run": "store.folder",
    "measure": "jobs.measure",
    "mutate": "jobs.mutate.job",
    "prioritize": "jobs.prioritize",
    "profile": "jobs.measure",
    "repair": "jobs.repair.job",
    "replay": "jobs.replay",
    "report": "jobs.report.job",
    "save_model": "graph.saving",
    "similarity": "coverage.recurrent.similarity",
    "sweep": "jobs.sweep.job",
    "traces": "jobs.tracing",
    "train": "training.training",
    "train_recipe": "jobs.recipes.cache",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxcov' has no attribute {name!r}")
    from jaxcov.backends.compiling import guard_memory_maps

    guard_memory_maps()
    return getattr(importlib.import_module(f"jaxcov.{_HOMES[name]}"), name)
