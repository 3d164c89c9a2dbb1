"""jaxcov coverage"""

from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE
from jaxcov.coverage.measure import GROUPS, measure
from jaxcov.coverage.registry import USAGE
from jaxcov.terminal import Terminal


def define(flags: Flags) -> None:
    flags.inputs()
    flags.texts("criterion", f"Repeatable: {USAGE}. By default nc.")
    flags.options(*GROUPS)


def run(flags: Flags) -> int:
    spec, preprocessing = flags.model()
    results = measure(
        spec, flags.required("data"), flags["criterion"] or "nc", **preprocessing, **flags.settings()
    )
    rows = [
        [layer, *("{}/{}".format(*result.layers[layer]) for result in results)] for layer in results[0].layers
    ]
    rows.append(["all layers", *(f"{result.covered}/{result.total}" for result in results)])
    rows.append(["", *(f"{result.value:.2%}" for result in results)])
    Terminal().table(["layer", *(result.criterion for result in results)], rows)
    return DONE
