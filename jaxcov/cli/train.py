"""jaxcov train"""

from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE
from jaxcov.core.errors import InputError
from jaxcov.jobs.recipes.cache import train_recipe
from jaxcov.training.recipes.catalogue import RECIPES
from jaxcov.training.training import GROUPS, train

_WITH_RECIPE = ("recipe", "data", "out", "seed")


def define(flags: Flags) -> None:
    flags.text("out", "A new .safetensors file for the graph and its weights.")
    flags.text(
        "recipe",
        f"One of {', '.join(RECIPES)}, in place of --model and the settings. "
        "The result is cached, and --out is optional.",
    )
    flags.inputs()
    flags.options(*GROUPS)


def run(flags: Flags) -> int:
    if flags["recipe"]:
        if fixed := [name for name in flags.values if flags[name] is not None and name not in _WITH_RECIPE]:
            raise InputError(f"a recipe fixes --{fixed[0]}; give only --data, --out and --seed with it")
        train_recipe(
            flags["recipe"], flags.required("data"), out=flags["out"], seed=flags["seed"], verbose=True
        )
        return DONE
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
