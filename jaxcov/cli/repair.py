"""jaxcov repair"""

from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE
from jaxcov.jobs.repair.job import GROUPS, repair
from jaxcov.methods.registry import list_methods


def define(flags: Flags) -> None:
    flags.text("out", "A new file of the model's own kind; for PyTorch or Flax, a .safetensors file.")
    flags.inputs()
    flags.text("profile", "The data to learn from. By default the train split of --data.")
    flags.options(*GROUPS, *(method.settings for method in list_methods().values()))


def run(flags: Flags) -> int:
    spec, preprocessing = flags.spec()
    data, out = flags.required("data"), flags.required("out")
    repair(spec, data, out=out, verbose=True, **preprocessing, **flags.settings())
    return DONE
