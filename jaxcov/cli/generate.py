"""jaxcov generate"""

from jaxcov.cli import distributed
from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE, FAILED, INTERRUPTED
from jaxcov.jobs.generate import generate
from jaxcov.methods.registry import find_method, list_methods
from jaxcov.planning.plan import GROUPS
from jaxcov.store.folder import Run, find_free_name


def define(flags: Flags) -> None:
    flags.text("method", f"One of {', '.join(list_methods())}.", "deepxplore")
    flags.text("out", "A new folder for the run. By default the first free runs/METHOD-N.")
    flags.inputs()
    flags.profile()
    flags.options(*(method.settings for method in list_methods().values()), *GROUPS)
    distributed.define(flags)


def run(flags: Flags) -> int:
    find_method(flags["method"])
    out = flags["out"] or (None if flags["resume"] else find_free_name(flags["method"].lower()))
    with distributed.join_hosts(flags) as settings:
        models, data = flags.models(), flags.required("data")
        result = generate(flags["method"], models, data, out=out, verbose=True, **settings)
    return status(result)


def status(run: Run) -> int:
    return INTERRUPTED if run.summary["stopped"] == "interrupted" else DONE if run.passed else FAILED
