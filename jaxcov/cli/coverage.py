"""jaxcov coverage"""

from collections.abc import Callable, Sequence
from typing import Any

from jaxcov.cli import distributed
from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE, FAILED
from jaxcov.core.options import Options
from jaxcov.jobs.coverage_job import GROUPS
from jaxcov.jobs.measure import measure
from jaxcov.planning.gates import CoverageGate
from jaxcov.store.resuming import ResumeOptions


def define(
    flags: Flags, default: str = "nc", own: Sequence[type[Options]] = (CoverageGate, ResumeOptions)
) -> None:
    flags.inputs()
    flags.texts("criterion", f"Repeatable; see below. By default {default}.")
    flags.profile()
    flags.text("save_profile", "A new file for the profile, which --profile then reads.")
    flags.text("out", "A new folder for the results.")
    flags.options(*GROUPS, *own)
    distributed.define(flags)


def run(flags: Flags, job: Callable[..., Any] = measure) -> int:
    with distributed.join_hosts(flags) as settings:
        model, data = flags.model(), flags.required("data")
        criteria = filter(None, [flags["criterion"]])
        result = job(model, data, *criteria, out=flags["out"], verbose=True, **settings)
    return DONE if getattr(result, "passed", True) else FAILED
