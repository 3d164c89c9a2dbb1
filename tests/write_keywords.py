"""Writes jaxcov/core/keywords.py from the `Options` classes: `python -m tests.write_keywords`."""

import dataclasses
from pathlib import Path

from jaxcov.backends.execution import ExecutionOptions
from jaxcov.data.settings import DataOptions
from jaxcov.jobs import coverage_job
from jaxcov.jobs.detection import job as detection
from jaxcov.jobs.mutate import settings as mutate
from jaxcov.jobs.prioritize import RankingOptions
from jaxcov.jobs.repair import job as repair
from jaxcov.jobs.sweep.job import SweepOptions
from jaxcov.methods.registry import METHODS
from jaxcov.planning import inputs, plan
from jaxcov.planning.gates import CoverageGate
from jaxcov.planning.profiling import ProfileOptions
from jaxcov.planning.resume_options import ResumeOptions
from jaxcov.training import training

FILE = Path(__file__).parents[1] / "jaxcov/core/keywords.py"

HEAD = '''"""The keywords of the public functions, as types for editors and type checkers.

`python -m tests.write_keywords` writes this file from the `Options` classes. None stands for the default.
"""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, TypedDict
'''

# These take a plug-in's object as well as a name.
PARTS = {"criterion", "mutations", "oracle", "constraint", "scheduler", "operators", "task", "method"}
PLUGIN = {"plugin": "Any"}
PREPROCESSING = {"divide": "float", "mean": "Any", "std": "Any", "bgr": "bool"}
SEARCHES = [
    method.settings for method in METHODS.values() if method.settings.__module__.startswith("jaxcov.")
]

# Each class has its bases, its groups of options, and the keywords that belong to no group.
CLASSES = {
    "Preprocessing": ([], [], PREPROCESSING),
    "Data": ([], [DataOptions], {}),
    "Input": (["Preprocessing", "Data"], inputs.GROUPS, {}),
    "Tracker": (["Input"], [ProfileOptions], PLUGIN),
    "Profile": (["Input"], [ExecutionOptions], PLUGIN),
    "Coverage": (["Profile"], coverage_job.GROUPS, {"profile": "Any", "save_profile": "str | PathLike[str]"}),
    "Measure": (["Coverage"], [CoverageGate, ResumeOptions], {}),
    "Prioritize": (["Coverage"], [RankingOptions], {}),
    "Auto": ([], [METHODS["auto"].settings], {"oracle": "Any"}),
    "Method": (["Auto"], SEARCHES, {}),
    "Run": (["Profile"], plan.GROUPS, {}),
    "Audit": (["Run", "Auto"], [], {}),
    "Generate": (["Run", "Method"], [], {}),
    "Repair": (["Input", "Method"], repair.GROUPS, PLUGIN),
    "Mutate": (["Profile"], mutate.GROUPS, {"profile": "Any"}),
    "Detect": (["Input"], detection.GROUPS, PLUGIN),
    "Train": (["Preprocessing", "Data"], training.GROUPS, {}),
    "Sweep": ([], [SweepOptions], PLUGIN),
}


def write():
    text, known = HEAD, {}
    for name, (bases, groups, hints) in CLASSES.items():
        fields = (field for group in groups for field in dataclasses.fields(group))
        hints = hints | {f.name: "Any" if f.name in PARTS else f.metadata["kind"].hint for f in fields}
        inherited = {key for base in bases for key in known[base]}
        known[name] = inherited | set(hints)
        parents = ", ".join(f"{base}Keywords" for base in bases) or "TypedDict"
        lines = [
            f"    {key}: {hint if hint == 'Any' else f'{hint} | None'}\n"
            for key, hint in hints.items()
            if key not in inherited
        ]
        text += f"\n\nclass {name}Keywords({parents}, total=False):\n" + ("".join(lines) or "    pass\n")
    return text


if __name__ == "__main__":
    FILE.write_text(write(), encoding="utf-8")
