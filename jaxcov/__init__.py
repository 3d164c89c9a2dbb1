"""Coverage measurement and test generation for neural networks, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcov.core.errors import InputError

if TYPE_CHECKING:
    from jaxcov.coverage.criterion import Coverage, Criterion
    from jaxcov.coverage.profile import Profile
    from jaxcov.coverage.recurrent.abstraction import Abstraction, load_abstraction
    from jaxcov.coverage.recurrent.similarity import similarity
    from jaxcov.data.dataset import Dataset
    from jaxcov.data.loading import load_data
    from jaxcov.data.tokens.subwords import read_tokenizer
    from jaxcov.functional.activations import activations
    from jaxcov.functional.engine import SearchEngine, make_engine
    from jaxcov.functional.tracker import CoverageTracker
    from jaxcov.graph.model import Model
    from jaxcov.graph.saving import save_model
    from jaxcov.importers.black_box.wrapping import black_box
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
    from jaxcov.methods.registry import Method
    from jaxcov.mutation.operators.custom import Operator
    from jaxcov.plugins.decorators import (
        as_constraint,
        as_criterion,
        as_layer,
        as_method,
        as_mutation,
        as_operator,
        as_oracle,
        as_scheduler,
        as_task,
    )
    from jaxcov.search.fuzz.schedulers import Scheduler
    from jaxcov.search.gradient.constraints import Constraint
    from jaxcov.search.mutators.custom import Mutation
    from jaxcov.search.oracles import Oracle
    from jaxcov.store.folder import Run, load_run
    from jaxcov.tasks.base import Task
    from jaxcov.training.training import train

__version__ = "0.3.0"
__all__ = [
    "Abstraction",
    "Constraint",
    "Coverage",
    "CoverageTracker",
    "Criterion",
    "Dataset",
    "Detector",
    "InputError",
    "Method",
    "Model",
    "Mutation",
    "Operator",
    "Oracle",
    "Profile",
    "Run",
    "Scheduler",
    "SearchEngine",
    "Sweep",
    "Task",
    "abstract",
    "activations",
    "as_constraint",
    "as_criterion",
    "as_layer",
    "as_method",
    "as_mutation",
    "as_operator",
    "as_oracle",
    "as_scheduler",
    "as_task",
    "audit",
    "black_box",
    "detect",
    "export",
    "generate",
    "load_abstraction",
    "load_data",
    "load_detector",
    "load_model",
    "load_mutant",
    "load_run",
    "make_engine",
    "measure",
    "mutate",
    "prioritize",
    "profile",
    "read_tokenizer",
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
    "Constraint": "search.gradient.constraints",
    "Coverage": "coverage.criterion",
    "Criterion": "coverage.criterion",
    "CoverageTracker": "functional.tracker",
    "Dataset": "data.dataset",
    "Detector": "jobs.detection.detector",
    "Method": "methods.registry",
    "Model": "graph.model",
    "Mutation": "search.mutators.custom",
    "Operator": "mutation.operators.custom",
    "Oracle": "search.oracles",
    "Profile": "coverage.profile",
    "Run": "store.folder",
    "Scheduler": "search.fuzz.schedulers",
    "SearchEngine": "functional.engine",
    "Sweep": "jobs.sweep.results",
    "Task": "tasks.base",
    "abstract": "jobs.tracing",
    "as_constraint": "plugins.decorators",
    "as_criterion": "plugins.decorators",
    "as_layer": "plugins.decorators",
    "as_method": "plugins.decorators",
    "as_mutation": "plugins.decorators",
    "as_operator": "plugins.decorators",
    "as_oracle": "plugins.decorators",
    "as_scheduler": "plugins.decorators",
    "as_task": "plugins.decorators",
    "activations": "functional.activations",
    "audit": "jobs.audit",
    "black_box": "importers.black_box.wrapping",
    "detect": "jobs.detection.job",
    "export": "jobs.export",
    "generate": "jobs.generate",
    "load_abstraction": "coverage.recurrent.abstraction",
    "load_data": "data.loading",
    "load_detector": "jobs.detection.detector",
    "load_model": "importers.loading",
    "load_mutant": "jobs.mutate.job",
    "load_run": "store.folder",
    "make_engine": "functional.engine",
    "measure": "jobs.measure",
    "mutate": "jobs.mutate.job",
    "prioritize": "jobs.prioritize",
    "profile": "jobs.measure",
    "read_tokenizer": "data.tokens.subwords",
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
    if name in ("parts", "testing"):
        return importlib.import_module(f"jaxcov.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxcov' has no attribute {name!r}")
    from jaxcov.backends.compiling import guard_memory_maps

    guard_memory_maps()
    return getattr(importlib.import_module(f"jaxcov.{_HOMES[name]}"), name)
