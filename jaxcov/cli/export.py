"""jaxcov export"""

from jaxcov.cli import replay
from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE
from jaxcov.core.terminal import Terminal
from jaxcov.jobs.export import export

ARGUMENTS = ("RUN",)


def define(flags: Flags) -> None:
    flags.text("out", "A new folder for the findings, or a new .safetensors file for the mutant.")
    flags.text("mutant", "The name of a mutant, such as gf-12, if RUN is a run of mutate.")
    replay.define_moved(flags)
    flags.text("profile", "Where the training data of a retrained mutant is now, if it has moved.")


def run(flags: Flags, folder: str) -> int:
    moved = {name: flags[name] for name in ("data", "domain", "profile")}
    out = export(folder, flags.required("out"), mutant=flags["mutant"], models=flags["model"], **moved)
    Terminal().say(f"Saved in {out}")
    return DONE
