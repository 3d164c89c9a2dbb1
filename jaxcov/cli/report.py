"""jaxcov report"""

from jaxcov.cli import replay
from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE
from jaxcov.jobs.report.job import MAKE, NONE, REPORT, report

ARGUMENTS = ("RUN",)


def define(flags: Flags) -> None:
    flags.text("out", f"A new .html file. By default RUN/{REPORT}, which is written anew.")
    flags.text(
        "baseline",
        f"An unguided run to show beside a search, {MAKE} or {NONE}. "
        "By default one is made if the search took 30 seconds or less.",
    )
    replay.define_moved(flags)


def run(flags: Flags, folder: str) -> int:
    given = {name: flags[name] for name in ("baseline", "data", "domain")}
    report(folder, flags["out"], models=flags["model"], verbose=True, **given)
    return DONE
