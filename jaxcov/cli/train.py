"""jaxcov train"""

from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE
from jaxcov.models.training import GROUPS, train


def define(flags: Flags) -> None:
    flags.text("out", "A new .safetensors file for the graph and its weights.")
    flags.inputs()
    flags.options(*GROUPS)


def run(flags: Flags) -> int:
    spec, preprocessing = flags.spec()
    train(
        spec,
        flags.required("data"),
        out=flags.required("out"),
        verbose=True,
        **preprocessing,
        **flags.settings(),
    )
    return DONE
