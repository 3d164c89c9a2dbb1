"""jaxcov audit"""

from jaxcov.cli.common import Flags
from jaxcov.cli.generate import status
from jaxcov.core.errors import InputError, choose
from jaxcov.jobs.audit import audit
from jaxcov.methods import auto
from jaxcov.planning.plan import GROUPS


def define(flags: Flags) -> None:
    flags.text("out", "A new folder for the run and its report. By default the first free runs/audit-N.")
    flags.inputs()
    flags.text("against", "A second --model. The search is then for inputs on which the two differ.")
    flags.profile()
    flags.options(*GROUPS, auto.AutoSettings)
    flags.text("method", "Always auto; a run's flags.txt names it.", "auto")


def run(flags: Flags) -> int:
    choose("--method for audit", flags["method"], {"auto": None})
    (model, *others), data = flags.models(*filter(None, [flags["against"]])), flags.required("data")
    if len(others) > 1:
        raise InputError(f"audit takes one --model, and one to compare it --against, got {1 + len(others)}")
    against = others[0] if others else None
    return status(audit(model, data, against=against, out=flags["out"], verbose=True, **flags.settings()))
