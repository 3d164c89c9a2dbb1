"""The unguided run that a search is shown beside."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.jobs.generate import generate
from jaxcov.methods.registry import find_method
from jaxcov.planning.inputs import Inputs
from jaxcov.plugins.records import recall_plugins
from jaxcov.store.folder import Run
from jaxcov.store.provenance import locate, recorded_settings
from jaxcov.store.resuming import UNFINISHED

BASELINE = "baseline"  # its folder, inside the run's

_LEFT_OUT = ("seconds", "until_coverage", "min_coverage", "max_failing_seeds", "save_corpus")


def unguided(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of a run's baseline at equal evaluations, or none if coverage guided no step."""
    changed = find_method(summary["method"]).unguided
    wandered = [family.get("wandered", True) for family in summary.get("families", {}).values()]
    if changed.items() <= summary["settings"].items() or (wandered and not any(wandered)):
        return {}
    return {**changed, "evaluations": max(summary["evaluations"], 1)}


def run_baseline(run: Run, inputs: Inputs, out: Path | None, seconds: float | None = None) -> Run:
    """Runs the unguided baseline on the run's own `inputs`, or resumes one that was begun in `out`."""
    assert run.path
    recall_plugins(run.summary, exactly=True)
    recorded = recorded_settings(run.summary, run.path, inputs.data.source)
    settings = {name: value for name, value in recorded.items() if name not in _LEFT_OUT}
    settings |= unguided(run.summary) | {"seconds": seconds, "domain": inputs.settings.get("domain")}
    if "seed_coverage" in run.summary:  # from the same rows, though its time is shorter
        settings.setdefault("survey_rows", 0)
    settings["min_accuracy"] = 0  # the run has checked the model already
    data = inputs.data.source or locate(run.summary["data"]["source"], run.path)
    baseline = generate(run.summary["method"], inputs.models, data, out=out, resume=bool(out), **settings)
    if baseline.summary["stopped"] == "interrupted":
        raise KeyboardInterrupt
    return baseline


def check_comparable(run: Run, baseline: Run) -> None:
    def measured(summary: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "other models": [model["checksum"] for model in summary["models"]],
            "other seeds": summary["data"]["sha256"],
            "other criteria or layers": [
                (e["model"], e["criterion"], [*e["layers"]]) for e in summary["coverage"]
            ],
        }

    if "timeline" not in baseline.summary or baseline.summary["stopped"] in UNFINISHED:
        raise InputError(f"the baseline {baseline.path} is no search that has ended")
    ours, theirs = measured(run.summary), measured(baseline.summary)
    if differs := [what for what in ours if ours[what] != theirs[what]]:
        raise InputError(f"the baseline {baseline.path} has {differs[0]} than the run")
