"""Reductions beside random subsets, and retraining: python -m experiments.mutation [--jobs=lenet5]"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import app, flags

import jaxcov
from experiments.assets import (
    ASSETS,
    CIFAR,
    CIFAR_SCALING,
    LENET5,
    LENETS,
    MNIST,
    PDF,
    PDF_MODELS,
    RESNET20,
    STELLAR_LSTM,
)
from experiments.benchmarks.harness import begin, print_row

_LENET1 = ASSETS / "models/deephunter/lenet1.h5"
# The probe's constants were chosen on LeNet-1 and LeNet-5 with seed 0, so other seeds are used here.
_SUBJECTS: dict[str, dict[str, Any]] = {
    "lenet1": {"model": _LENET1, "data": MNIST, "mutants": 1000},
    "lenet5": {"model": LENET5, "data": MNIST, "mutants": 400},
    "resnet20": {"model": RESNET20, "data": CIFAR, "mutants": 250, **CIFAR_SCALING},
    "lenet4": {"model": LENETS[1], "data": MNIST, "mutants": 400},
    "pdf": {"model": PDF_MODELS[1], "data": PDF, "mutants": 400},
    "lstm": {"model": STELLAR_LSTM, "data": MNIST, "rows": "0:2000", "mutants": 150},
}
_KERNELS = ("lenet1", "lenet5", "resnet20", "lenet4")

_JOBS = flags.DEFINE_list("jobs", [*_SUBJECTS, "retrained"], "The subjects to reduce, and retrained.")
_SEEDS = flags.DEFINE_list("seeds", ["1"], "Each gives other mutants and other test sets.")
_MUTANTS = flags.DEFINE_integer("mutants", None, "For each operator, in place of the subject's own number.")


def _errors(figures: dict[str, Any]) -> str:
    values = (figures[name] for name in ("score_error", "worst_score_error", "aer_error"))
    return " / ".join(f"{each['mean'] if isinstance(each, dict) else each:.4f}" for each in values)


def _reduce(name: str, method: str, seed: int) -> None:
    settings: dict[str, Any] = _SUBJECTS[name] | ({"mutants": _MUTANTS.value} if _MUTANTS.value else {})
    run = jaxcov.mutate(reduce=method, seed=seed, **settings).summary
    own = run["reduction"]
    errors = "; ".join(
        f"{key} {_errors(own[key])}" for key in ("unweighted", "weighted", "random") if key in own
    )
    spearman = ", ".join(
        f"{value:.4f}" for value in own["diversity_and_effectiveness"].values() if value is not None
    )
    print_row(
        [
            f"{name}, {method}, seed {seed}",
            f"{run['mutants']:,} made, {run['passed']:,} passed, score {run['mutation_score']:.1%}; "
            f"{own['removed']:.1%} removed, {own['duplicates']:,} duplicates; "
            f"mean / worst / AER error: {errors} "
            f"(± {own['random']['score_error']['deviation']:.4f}); random's diversity "
            f"{own['random']['diversity']['mean']:.2f}; Spearman {spearman}",
        ]
    )


def _retrained() -> None:
    settings = {"operators": "source", "mutants": 2, "profile_rows": "0:10000", "epochs": 5}
    for ratio in (0.01, 0.3):
        run = jaxcov.mutate(_LENET1, MNIST, ratio=ratio, **settings)  # type: ignore[arg-type]
        control = run.summary["control_accuracies"]
        print_row(
            [f"control, ratio {ratio}", f"accuracy {np.mean(control):.2%} ± {np.std(control, ddof=1):.2%}"]
        )
        for row, name in enumerate(run.mutants["name"]):
            own = {
                column: run.mutants[column][row] for column in ("change", "errors", "p", "effect", "killed")
            }
            verdict = (
                f"p {own['p']:.3f}, d {own['effect']:.2f}, {'killed' if own['killed'] else 'not killed'}"
            )
            print_row(
                [name, f"{own['change']}; one run kills {np.count_nonzero(own['errors'])} classes; {verdict}"]
            )


def main(argv: Sequence[str]) -> None:
    begin(argv, _JOBS.value, [*_SUBJECTS, "retrained"], ("job", "result"))
    for name in _JOBS.value:
        if name == "retrained":
            _retrained()
            continue
        for method in ("probe", *["deepkernel"] * (name in _KERNELS)):
            for seed in _SEEDS.value:
                _reduce(name, method, int(seed))


if __name__ == "__main__":
    app.run(main)
