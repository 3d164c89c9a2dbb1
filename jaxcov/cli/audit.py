"""jaxcov audit"""

from jaxcov.cli.common import Flags
from jaxcov.cli.generate import status
from jaxcov.core.errors import choose
from jaxcov.jobs.audit import audit
from jaxcov.methods import auto
from jaxcov.planning.plan import GROUPS


def define(flags: Flags) -> None:
    flags.text("out", "A new folder for the run and its report. By default the first free runs/audit-N.")
    flags.inputs()
    flags.profile()
    flags.options(*GROUPS, auto.AutoSettings)
    flags.text("method", "Always auto; a run's flags.txt names it.", "auto")


def run(flags: Flags) -> int:
    choose("--method for audit", flags["method"], {"auto": None})
    model, data = flags.model(), flags.required("data")
    return status(audit(model, data, out=flags["out"], verbose=True, **flags.settings()))
