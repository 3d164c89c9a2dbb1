"""DeepHunter's and DeepGauge's tables: python -m experiments.deephunter --out=DIR"""

import functools
import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np

import jaxcov
from experiments.assets import CIFAR, CIFAR_SCALING, LENET1, LENET5, LENETS, MNIST, RESNET20
from experiments.papers import driver
from experiments.papers.driver import Context, estimates
from experiments.papers.tables import Measure, Row, Table
from jaxcov.store.folder import write_arrays

# The published tables fit the graded variants of DeepHunter's program.
_CRITERIA = {
    "KMNC": "kmnc:k=1000",
    "NBC": "nbc_graded:k=10",
    "SNAC": "snac_graded:k=10",
    "TKNC": "tknc_graded:k=10",
    "NC": "nc:t=0.75",
}
# Those that follow the newest entry need to see it at once.
_SCHEDULERS: dict[str, dict[str, Any]] = {
    "prob": {"scheduler": "prob"},
    "uniform": {"scheduler": "uniform"},
    "deeptest": {"scheduler": "deeptest", "round_size": 20},
    "tensorfuzz": {"scheduler": "tensorfuzz", "round_size": 20},
}
# The rows hold about 1,000 that each model gets right.
_SUBJECTS: dict[str, dict[str, Any]] = {
    "LeNet-5": {"model": LENET5, "data": MNIST, "rows": "0:1010"},
    "LeNet-1": {"model": LENET1, "data": MNIST, "rows": "0:1030"},
    "ResNet-20": {"model": RESNET20, "data": CIFAR, "exclude_layers": "batch|activation", **CIFAR_SCALING},
}

# Tables 3 to 5: coverage in percent, unique failures and failing seeds, in the order of the criteria.
_PUBLISHED = {
    ("LeNet-5", "prob"): [
        (69.14, 1207.0, 539.4),
        (7.49, 2403.3, 843.4),
        (10.56, 2529.4, 871.4),
        (85.11, 2627.0, 866.6),
        (70.31, 2833.3, 895.4),
    ],
    ("LeNet-5", "uniform"): [
        (65.61, 664.2, 257.0),
        (6.23, 2510.0, 831.8),
        (8.93, 2589.2, 839.2),
        (85.24, 2570.5, 825.0),
        (70.16, 2730.4, 873.4),
    ],
    ("LeNet-5", "deeptest"): [
        (29.58, 208.1, 1.0),
        (4.16, 706.6, 451.8),
        (4.23, 692.8, 441.6),
        (83.75, 789.0, 497.0),
        (68.53, 692.0, 485.0),
    ],
    ("LeNet-5", "tensorfuzz"): [
        (55.33, 618.5, 67.8),
        (4.47, 618.8, 302.2),
        (5.14, 590.0, 306.6),
        (83.67, 981.0, 289.4),
        (67.83, 1635.2, 312.6),
    ],
    ("LeNet-1", "prob"): [
        (87.84, 1530.3, 731.0),
        (16.28, 2287.1, 973.0),
        (15.85, 2375.0, 976.4),
        (88.57, 2354.4, 972.8),
        (26.19, 2350.4, 977.6),
    ],
    ("ResNet-20", "prob"): [
        (74.7, 4070.5, 724.6),
        (13.92, 4372.9, 802.0),
        (19.23, 4726.0, 855.2),
        (68.78, 5213.0, 909.0),
        (20.0, 6228.5, 952.4),
    ],
}
# Table 6: unique failures in ten hours, with 10%, 50% and all of the weights cut to 16 bits.
_QUANTISED = {
    ("LeNet-5", "NBC"): (10.4, 11.0, 33.2),
    ("LeNet-5", "KMNC"): (6.2, 8.1, 19.2),
    ("LeNet-5", "TensorFuzz"): (7.1, 15.0, 20.4),
    ("ResNet-20", "NBC"): (45.3, 72.1, 120.3),
    ("ResNet-20", "KMNC"): (19.2, 49.1, 88.4),
    ("ResNet-20", "TensorFuzz"): (35.1, 54.4, 130.3),
}
_SHARES = (0.1, 0.5, 1.0)
# DeepGauge's figure 3: scaled NC of the MNIST test set on LeNet-1, LeNet-4 and LeNet-5, by threshold.
_GAUGED = {
    0: (1, 1, 0.993),
    0.2: (0.731, 0.791, 0.851),
    0.5: (0.385, 0.682, 0.735),
    0.75: (0.385, 0.662, 0.653),
}
_LENETS = dict(zip(("LeNet-1", "LeNet-4", "LeNet-5"), LENETS, strict=True))
_GAUGES = ("kmnc:k=1000", "nbc", "snac", "tknc:k=1")
_ATTACKS = ("fgsm", "bim", "deepfool")
_FUZZED = ("coverage", "findings", "failing_seeds")


def _subjects(context: Context) -> tuple[str, ...]:
    return context.sized(("LeNet-1",), ("LeNet-5", "LeNet-1"), tuple(_SUBJECTS))


def _profiled(context: Context, subject: str, file: str) -> dict[str, Any]:
    """The subject's settings, with a profile that is made once for all its runs."""
    settings = _SUBJECTS[subject] | context.flags(file)
    path = context.out / "profiles" / f"{subject}.{context.scale}.npz"
    if not path.exists():
        own = {name: value for name, value in _SUBJECTS[subject].items() if name != "rows"}
        jaxcov.profile(**own, split="train", rows=context.sized("0:500", None, None)).save(path)
    return settings | {"profile": path}


def _fuzzing(context: Context) -> Table:
    rows, criteria = [], dict(list(_CRITERIA.items())[: context.sized(1, None, None)])
    for subject in _subjects(context):
        names = [scheduler for own, scheduler in _PUBLISHED if own == subject]
        grid = {
            "criterion": {name: {"criterion": criterion} for name, criterion in criteria.items()},
            "search": {name: _SCHEDULERS[name] for name in names} | {"random": {"method": "random"}},
        }
        sweep = context.sweep(
            f"fuzzing {subject}",
            _profiled(context, subject, "fuzzing"),
            grid,
            repeats=context.sized(1, 2, 10),
        )
        for name in names:
            for criterion, (covered, *counts) in zip(criteria, _PUBLISHED[subject, name], strict=False):
                ours, unguided = (
                    estimates(sweep.at(criterion=criterion, search=own), *_FUZZED) for own in (name, "random")
                )
                rows.append(Row((subject, name, criterion), ours, (covered / 100, *counts), unguided))
    measures = [Measure("coverage", ".1%"), Measure("unique failures"), Measure("failing seeds")]
    about = (
        "About 1,000 seeds, with the mutations grouped and the criteria graded as in DeepHunter's program. "
        "The paper has 100,000 mutants and means of 10 runs (its tables 3 to 5). "
        "The baseline queues every mutant."
    )
    return Table("Criteria and schedulers", about, ("BoundModel", "Scheduler", "Criterion"), measures, rows)


def _quantisation(context: Context) -> Table:
    guides = {name: {"criterion": _CRITERIA[name]} for name in ("NBC", "KMNC")} | {
        "TensorFuzz": {"method": "tensorfuzz"}
    }
    guides, rows = context.sized({"KMNC": guides["KMNC"]}, guides, guides), []
    for subject in context.sized(("LeNet-1",), ("LeNet-5",), ("LeNet-5", "ResNet-20")):
        grid = {"guide": guides | {"random": {"method": "random"}}, "quantise_share": _SHARES}
        sweep = context.sweep(
            f"quantisation {subject}",
            _profiled(context, subject, "quantisation"),
            grid,
            repeats=context.sized(1, 2, 5),
        )
        found = {
            name: [sweep.at(guide=name, quantise_share=share).estimates["findings"] for share in _SHARES]
            for name in grid["guide"]
        }
        cause = "a budget of mutants, where the paper has ten hours"
        rows += [
            Row(
                (subject, name),
                found[name],
                _QUANTISED.get((subject, name), ()),
                found["random"],
                cause=cause,
            )
            for name in guides
        ]
    measures = [Measure(f"failures with {share:.0%} of the weights in float16", ".1f") for share in _SHARES]
    about = (
        "Inputs on which a model and a quantised variant differ by more than rounding (the paper's table 6)."
    )
    return Table("Quantisation", about, ("BoundModel", "Guide"), measures, rows)


def _lenets(context: Context) -> dict[str, dict[str, Any]]:
    return {name: {"model": model} for name, model in list(_LENETS.items())[: context.sized(1, None, None)]}


def _neuron_coverage(context: Context) -> Table:
    criteria = [f"nc:t={threshold}" for threshold in _GAUGED]
    base = {"data": MNIST, "criterion": criteria} | context.flags("gauge", "coverage")
    sweep = context.sweep("neuron coverage", base, {"subject": _lenets(context)}, command="coverage")
    rows = [
        Row((name,), estimates(sweep.at(subject=name), *(f"coverage.0.{c}" for c in criteria)), published)
        for name, published in zip(_lenets(context), zip(*_GAUGED.values(), strict=True), strict=False)
    ]
    measures = [Measure(f"NC at t = {threshold}", ".1%") for threshold in _GAUGED]
    return Table(
        "DeepGauge: neuron coverage",
        "Of the MNIST test set, on DeepXplore's models (figure 3).",
        ("BoundModel",),
        measures,
        rows,
    )


def _enlarged(path: Path, test: np.ndarray, findings: dict[str, np.ndarray], *, noise: bool) -> Path:
    """The test set with the findings or, if `noise`, with the same changes put in random places."""
    x = findings["x"]
    if noise:
        seeds = test[findings["seed_row"]].astype(int)
        changes = np.random.default_rng(0).permuted((x - seeds).reshape(len(x), -1), axis=1)
        x = (seeds + changes.reshape(x.shape)).clip(0, 255).astype(np.uint8)
    if not path.exists():
        write_arrays(path, {"x": np.concatenate([test, x])})
    return path


def _adversarial(context: Context) -> Table:
    rows = []
    attacks = context.sized(_ATTACKS[:1], _ATTACKS, _ATTACKS)
    flags = context.flags("gauge", "coverage")
    test = jaxcov.load_data(MNIST, rows=flags.get("rows")).x
    for name, model in _lenets(context).items():
        found = context.sweep(
            f"attacks {name}", model | {"data": MNIST} | context.flags("attacks"), {"method": attacks}
        )
        sets = {"test": {"data": MNIST, "rows": flags.get("rows")}}
        for attack, noise in itertools.product(attacks, (False, True)):
            run: Any = found.at(method=attack).outcomes[0].run
            suffix = " noise" if noise else ""
            file = run.path.parents[1] / "sets" / f"{run.path.name}{suffix}.npz"
            sets[attack + suffix] = {"data": _enlarged(file, test, run.findings, noise=noise)}
        base = (
            model
            | flags
            | {"rows": None, "split": None, "criterion": _GAUGES, "profile": MNIST, "profile_split": "train"}
        )
        sweep = context.sweep(f"gauge {name}", base, {"inputs": sets}, command="coverage")
        covered = {
            own: estimates(sweep.at(inputs=own), *(f"coverage.0.{c}" for c in _GAUGES)) for own in sets
        }
        rows.append(Row((name, "test set"), covered["test"]))
        for attack in attacks:
            count = found.at(method=attack).estimates["findings"].mean
            rows.append(
                Row(
                    (name, f"and {count:,.0f} by {attack}"),
                    covered[attack],
                    baseline=covered[f"{attack} noise"],
                )
            )
    about = (
        "The baseline adds as many inputs, with each one's changes moved to random pixels. "
        "DeepGauge's own values are not known to us."
    )
    measures = [Measure(criterion, ".1%") for criterion in _GAUGES]
    return Table(
        "DeepGauge: adversarial inputs", about, ("BoundModel", "Inputs"), measures, rows, "Random changes"
    )


TABLES = {
    "fuzzing": _fuzzing,
    "quantisation": _quantisation,
    "neurons": _neuron_coverage,
    "adversarial": _adversarial,
}
main = functools.partial(driver.main, "deephunter", "DeepHunter and DeepGauge", TABLES)

if __name__ == "__main__":
    sys.exit(main())
