"""jaxcov demo"""

from jaxcov.cli.common import Flags
from jaxcov.cli.generate import status
from jaxcov.jobs.demo import demo
from jaxcov.store.folder import find_free_name


def define(flags: Flags) -> None:
    flags.text("out", "A new folder for the run. By default the first free runs/demo-N.")
    flags.text("seed", "Decides every random choice. By default 0.", "0")


def run(flags: Flags) -> int:
    return status(demo(flags["out"] or find_free_name("demo"), flags["seed"], verbose=True))
