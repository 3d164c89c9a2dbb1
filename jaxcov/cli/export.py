"""jaxcov export"""

from jaxcov.cli import replay
from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE
from jaxcov.runs.export import export
from jaxcov.terminal import Terminal

ARGUMENTS = ("RUN",)


def define(flags: Flags) -> None:
    flags.text("out", "A new folder for the files.")
    replay.define(flags)


def run(flags: Flags, folder: str) -> int:
    out = export(
        folder, flags.required("out"), models=flags["model"], data=flags["data"], domain=flags["domain"]
    )
    Terminal().say(f"Saved in {out}")
    return DONE
