"""jaxcov export"""

import jaxcov
from jaxcov.cli import replay
from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE
from jaxcov.errors import InputError
from jaxcov.files import as_path
from jaxcov.models.store import check_destination, save_model
from jaxcov.runs.export import export
from jaxcov.terminal import Terminal

ARGUMENTS = ("RUN",)


def define(flags: Flags) -> None:
    flags.text("out", "A new folder for the findings, or a new .safetensors file for the mutant.")
    flags.text("mutant", "The name of a mutant, such as gf-12, if RUN is a run of mutate.")
    replay.define(flags)
    flags.text("profile", "Where the training data of a retrained mutant is now, if it has moved.")


def run(flags: Flags, folder: str) -> int:
    out, moved = as_path(flags.required("out")), {"data": flags["data"], "domain": flags["domain"]}
    if flags["mutant"]:
        check_destination(out)
        if len(models := flags["model"] or [None]) > 1:
            raise InputError(f"a mutant has one --model, got {len(models)}")
        save_model(
            jaxcov.load_mutant(folder, flags["mutant"], model=models[0], profile=flags["profile"], **moved),
            out,
        )
    else:
        export(folder, out, models=flags["model"], **moved)
    Terminal().say(f"Saved in {out}")
    return DONE
