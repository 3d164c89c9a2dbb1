"""jaxcov mutate"""

from jaxcov.cli import distributed
from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE
from jaxcov.jobs.mutate.job import mutate
from jaxcov.jobs.mutate.settings import GROUPS, METHOD
from jaxcov.store.folder import find_free_name


def define(flags: Flags) -> None:
    flags.text("out", "A new folder for the run. By default runs/mutate, or runs/mutate-2 and so on.")
    flags.inputs()
    flags.text(
        "profile", "The training data, for retraining and the probe. By default the train split of --data."
    )
    flags.options(*GROUPS)
    distributed.define(flags)


def run(flags: Flags) -> int:
    out = flags["out"] or (None if flags["resume"] else find_free_name(METHOD))
    with distributed.join_hosts(flags) as settings:
        model, data = flags.model(), flags.required("data")
        mutate(model, data, out=out, verbose=True, **settings)
    return DONE
