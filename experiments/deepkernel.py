"""DeepKernel's reduction beside ours and random subsets: python -m experiments.deepkernel --out=DIR"""

import functools
import sys
from typing import Any

from experiments.assets import (
    CIFAR,
    CIFAR_SCALING,
    LENET1,
    LENET5,
    LENETS,
    MNIST,
    PDF,
    PDF_MODELS,
    RESNET20,
    STELLAR_LSTM,
)
from experiments.papers import driver
from experiments.papers.driver import Context, estimates
from experiments.papers.tables import Measure, Row, Table
from jaxcov.jobs.sweep.results import Result

_BOTH, _PROBE = ("deepkernel", "probe"), ("probe",)
# Each with its flag file and reductions. The probe's constants were chosen on the first two, at seed 0.
_SUBJECTS: dict[str, tuple[str, dict[str, Any], tuple[str, ...]]] = {
    "LeNet-1": ("lenet1", {"model": LENET1, "data": MNIST}, _BOTH),
    "LeNet-5": ("lenet5", {"model": LENET5, "data": MNIST}, _BOTH),
    "ResNet-20": ("resnet20", {"model": RESNET20, "data": CIFAR, **CIFAR_SCALING}, _BOTH),
    "LeNet-4": ("lenet5", {"model": LENETS[1], "data": MNIST}, _BOTH),
    "PDF MLP": ("lenet5", {"model": PDF_MODELS[1], "data": PDF}, _PROBE),
    "MNIST LSTM": ("lstm", {"model": STELLAR_LSTM, "data": MNIST}, _PROBE),
}
_PAPERS = ("LeNet-1", "LeNet-5")  # its other subjects are not available
_ERRORS = ("score_error", "worst_score_error", "aer_error", "rank_correlation")


@functools.cache
def _points(context: Context) -> dict[tuple[str, str], Result]:
    points: dict[tuple[str, str], Result] = {}
    for subject in context.sized(("LeNet-1",), tuple(_SUBJECTS), tuple(_SUBJECTS)):
        file, inputs, methods = _SUBJECTS[subject]
        base, repeats = inputs | context.flags(file, "mutate"), context.sized(1, 1 + (subject in _PAPERS), 5)
        sweep = context.sweep(subject, base, {"reduce": methods}, command="mutate", repeats=repeats)
        points |= {(subject, method): sweep.at(reduce=method) for method in methods}
    return points


def _stands_in(subject: str, method: str) -> bool:
    return method == "deepkernel" and subject not in _PAPERS


def _reduction(context: Context) -> Table:
    rows = [
        Row(
            key,
            estimates(point, "mutants", "passed", "reduction.duplicates", "reduction.removed"),
            (None, None, None, 0.6347) if key[1] == "deepkernel" else (),
            stand_in=_stands_in(*key),
            cause="the paper's share of each cluster is unknown, and its figure is a mean over four models",
        )
        for key, point in _points(context).items()
    ]
    measures = [
        Measure("made"),
        Measure("passed"),
        Measure("with another's features"),
        Measure("removed", ".1%"),
    ]
    about = "Mutants are of the operators that need no training. Both reductions have `--keep=0.2`."
    return Table("Reduction", about, ("BoundModel", "Reduction"), measures, rows)


def _effectiveness(context: Context) -> Table:
    rows = [
        Row(
            (subject, f"{method}, weighted" if method == "deepkernel" and kind == "weighted" else method),
            estimates(point, *(f"reduction.{kind}.{name}" for name in _ERRORS)),
            baseline=estimates(point, *(f"reduction.random.{name}.mean" for name in _ERRORS)),
            stand_in=_stands_in(subject, method),
        )
        for (subject, method), point in _points(context).items()
        for kind in ("unweighted", "weighted")[method == "probe" :]
    ]
    names = ("mean error in score", "worst error in score", "mean error in AER", "rank correlation")
    about = (
        "Against the full set, on 30 test sets that played no part in the choice. The baseline is the "
        "mean of 30 random subsets of equal size. The paper reports that DeepKernel does better than those."
    )
    return Table(
        "Effectiveness",
        about,
        ("BoundModel", "Reduction"),
        [Measure(n, ".4f") for n in names],
        rows,
        "Random",
    )


def _diversity(context: Context) -> Table:
    kinds = ("means_by_size", "all_subsets", "equal_size")
    rows = [
        Row(
            key,
            estimates(
                point,
                "reduction.weighted.diversity",
                *(f"reduction.diversity_and_effectiveness.{k}" for k in kinds),
            ),
            (None, 0.9689, None, None) if key[1] == "deepkernel" else (),
            estimates(point, "reduction.random.diversity.mean", *[""] * len(kinds)),
            _stands_in(*key),
        )
        for key, point in _points(context).items()
    ]
    names = (
        "groups touched",
        "Spearman over the means of 19 sizes",
        "over all subsets",
        "at the kept set's size",
    )
    about = (
        "Spearman's correlation of a random subset's diversity with its effectiveness. The paper's "
        "formula is not known to us. Both rise with a subset's size, and at "
        "one size little of the correlation is left."
    )
    return Table(
        "Diversity", about, ("BoundModel", "Reduction"), [Measure(n, ".4f") for n in names], rows, "Random"
    )


TABLES = {"reduction": _reduction, "effectiveness": _effectiveness, "diversity": _diversity}
main = functools.partial(driver.main, "deepkernel", "DeepKernel", TABLES)

if __name__ == "__main__":
    sys.exit(main())
