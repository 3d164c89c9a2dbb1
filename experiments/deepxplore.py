"""DeepXplore's tables beside ours and unguided searches: python -m experiments.deepxplore --out=DIR"""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import jaxcov
from experiments.papers import deepxplore_pollution, deepxplore_retraining, driver
from experiments.papers.deepxplore_domains import (
    Domain,
    adversarial,
    columns,
    differences,
    domains,
    drawn,
    paired,
    repeats,
    runs,
    shown,
)
from experiments.papers.driver import Context, estimates
from experiments.papers.tables import Measure, Published, Row, Span, Table
from jaxcov.core.files import PathLike
from jaxcov.store.folder import Run

# The published figures, by model.
_SEEDS = 2000
_DIFFERENCES = {
    "mnist": (1073, 1968, 827),
    "pdf": (1103, 789, 1253),
    "driving": (1720, 1866, 1930),
    "imagenet": (1969, 1976, 1996),
}
_TEN_INPUTS = {"mnist": (0.327, 0.331, 0.257), "pdf": (0.198, 0.173, 0.173)}
_TO_FULL = {"mnist": (9, (6.6, 6.8, 7.6)), "pdf": (6, (31.1, 29.7, 23.2))}  # seeds and seconds

_UNSTATED = "cause not found; the paper's constraint and step limit are not known to us"
_THRESHOLDS = (0, 0.25, 0.5, 0.75)


def _counts(run: Run) -> tuple[float, ...]:
    seeds, findings = run.summary["data"]["rows"], run.summary["findings"]
    return seeds, findings, findings / seeds, run.summary["already_failing"], run.summary["evaluations"]


def _differences(context: Context) -> Table:
    rows = []
    for domain in domains(context):
        for index, (target, pair) in enumerate(differences(context, domain).items()):
            theirs = _DIFFERENCES[domain.key]
            share: Published = theirs[index] / _SEEDS
            if domain.stand_in:
                share = Span(min(theirs) / _SEEDS, max(theirs) / _SEEDS)
            published = (_SEEDS, None if domain.stand_in else theirs[index], share, None, None)
            ours, unguided = (columns(map(_counts, runs(point))) for point in pair)
            rows.append(Row((domain.name, target), ours, published, unguided, domain.stand_in, _UNSTATED))
    about = (
        "We read the paper's count for a model as that with the model as the target. Unguided is λ2 = 0, "
        "here and below, on the same seeds and with at most the guided search's mean evaluations. MNIST and "
        "PDF have the published weights. The three Dave networks are trained on the 150 driving frames that "
        "are also their seeds. ImageNet has ResNet-50 against ResNet-18, without the VGGs. Drebin has no "
        "row: the ten apps at hand are all malware, so no classifier can be trained on them, and the "
        "release has no weights."
    )
    measures = [
        Measure("seeds"),
        Measure("differences"),
        Measure("as a share", ".1%"),
        Measure("seeds that differ already"),
        Measure("evaluations"),
    ]
    return Table("Differences", about, ("Domain", "Target"), measures, rows)


def _nc(model: PathLike, x: np.ndarray) -> list[float]:
    """At each threshold."""
    return [each.value for each in jaxcov.measure(model, x, [f"nc:t={t}" for t in _THRESHOLDS])]


def _ten_inputs(context: Context) -> Table:
    rows, draws = [], context.sized(2, 20, 100)
    for domain in domains(context, *_TEN_INPUTS):
        test, models = jaxcov.load_data(domain.data), domain.models(context)
        for i in shown(context, domain):
            ours = columns(_nc(models[i], test.take(drawn(10, len(test), s)))[-1:] for s in range(draws))
            published = (_TEN_INPUTS[domain.key][i],)
            rows.append(Row((domain.name, domain.names[i]), ours, published, stand_in=domain.stand_in))
    about = f"Over {draws} draws of ten test inputs. Nothing is searched."
    return Table("Coverage of ten inputs", about, ("Domain", "Model"), [Measure("NC at 0.75", ".1%")], rows)


def _coverage_rows(context: Context, domain: Domain) -> Iterator[Row]:
    test, models, indices = jaxcov.load_data(domain.data), domain.models(context), shown(context, domain)
    count, thresholds = len(test) // 100, context.sized(_THRESHOLDS[:1], _THRESHOLDS, _THRESHOLDS)
    base = domain.settings(context, "coverage") | {"rows": f"0:{4 * count}"}
    pairs = paired(context, f"coverage-{domain.key}", base, {f"t={t}": {"threshold": t} for t in thresholds})

    def nc(pools: Sequence[np.ndarray], seed: int) -> np.ndarray:
        """Of a draw from each model's pool, averaged over the models."""
        each = [_nc(models[i], pools[i][drawn(count, len(pools[i]), seed)]) for i in indices]
        return np.mean(each, axis=0)[: len(thresholds)]

    def searched(side: int, seed: int) -> list[float]:
        found = (runs(pair[side])[seed].findings["x"][:count] for pair in pairs)
        return [nc([x] * len(indices), seed)[place] for place, x in enumerate(found)]

    def cells(figures: Any, *more: Any) -> list[Any]:
        return [*columns(figures), *[None] * (len(_THRESHOLDS) - len(thresholds)), *more]

    seeds = range(repeats(context))
    ours, unguided = (np.array([searched(side, seed) for seed in seeds]) for side in (0, 1))
    yield Row((domain.name, "DeepXplore's"), cells(ours, None), baseline=cells(unguided, None))
    for kind, pools, published in (
        ("random", [test.take(slice(None))] * len(indices), 0.344),
        ("FGSM's", [run.findings["x"] for run in adversarial(context, domain)], 0.332),
    ):
        theirs = np.array([nc(pools, seed) for seed in seeds])
        lead = driver.estimate(list(ours.mean(axis=1) / theirs.mean(axis=1) - 1))
        yield Row(
            (domain.name, kind),
            cells(theirs, lead),
            (*[None] * len(_THRESHOLDS), published),
            stand_in=domain.stand_in,
            cause="cause not found; the published figure is an average, not this domain's",
        )


def _coverage(context: Context) -> Table:
    about = (
        "Each set has 1% as many inputs as the test set: the first differences of a search guided at that "
        "threshold, random test inputs, or inputs on which FGSM succeeds against the model. NC is the mean "
        "of the three models. The lead is DeepXplore's mean NC over the row's, less 1. Published: Fig. 9."
    )
    measures = [*(Measure(f"NC at {t}", ".1%") for t in _THRESHOLDS), Measure("DeepXplore's lead", ".1%")]
    rows = [row for domain in domains(context, "mnist", "pdf") for row in _coverage_rows(context, domain)]
    return Table(
        "Coverage against random and adversarial inputs", about, ("Domain", "Inputs"), measures, rows
    )


def _lambda2(context: Context) -> Table:
    (domain,) = domains(context, "mnist")
    test, base = jaxcov.load_data(domain.data), domain.settings(context, "lambda2")

    def l1(run: Run) -> dict[str, float]:
        change = run.findings["x"].astype(float) - test.take(run.findings["seed_row"])
        return {"l1": np.abs(change).sum() / 255 / max(len(change), 1)}

    (pair,) = paired(context, "lambda2", base, {"1": {"lambda2": 1}}, metrics=l1)
    ours, unguided = (estimates(point, "l1", "coverage", "findings", "evaluations") for point in pair)
    rows = [
        Row(("0",), unguided, (237.9, 0.694, 871, None), (), domain.stand_in, _UNSTATED),
        Row(("1",), ours, (283.3, 0.706, 776, None), (), domain.stand_in, _UNSTATED),
    ]
    about = (
        "MNIST with a drawn target. The first row is the unguided search. L1 is a difference's mean "
        "distance from its seed in pixels / 255, so a patch of 10 × 10 allows 100 at most; the paper's unit "
        "is not known to us. NC is the mean of the three models. Published: the first run of Table 5."
    )
    measures = [
        Measure("L1", ".1f"),
        Measure("NC at 0.25", ".1%"),
        Measure("differences"),
        Measure("evaluations"),
    ]
    return Table("The effect of λ2", about, ("λ2",), measures, rows)


def last_rise(summary: dict[str, Any], model: int) -> tuple[float, ...]:
    """A model's final NC, and the seeds, evaluations and seconds after which it had that."""
    final, timeline = summary["coverage"][model], summary["timeline"]
    place = [point["covered"][model] for point in timeline].index(final["covered"])
    seeds = min((place + 1) * summary["settings"]["round_size"], summary["seeds"])
    return final["value"], seeds, timeline[place]["evaluations"], timeline[place]["seconds"]


def _full_coverage(context: Context) -> Table:
    rows, size = [], context.sized(16, 100, 250)  # a timeline is thinned beyond 256 points
    starts = range(0, size * context.sized(1, 3, 8), size)
    for domain in domains(context, *_TO_FULL):
        base = domain.settings(context, "full_coverage") | {
            "layers": "^block" if domain.name == "MNIST" else None
        }
        blocks = {f"from {start}": {"rows": f"{start}:{start + size}"} for start in starts}
        pairs = paired(context, f"full_coverage-{domain.key}", base, blocks, repeats=1)
        seeds, seconds = _TO_FULL[domain.key]
        for i in shown(context, domain):
            ours, unguided = (
                columns(last_rise(runs(point)[0].summary, i) for point in side)
                for side in zip(*pairs, strict=True)
            )
            cause = "the seconds are another machine's; for the rest, cause not found"
            published = (Span(1, 1), seeds, None, seconds[i])
            rows.append(
                Row((domain.name, domain.names[i]), ours, published, unguided, domain.stand_in, cause)
            )
    about = (
        f"Each repeat searches its own {size} test rows, one at a time. The cells tell when coverage last "
        "rose, which is the time to full coverage only where NC is 100%. As in the paper, the LeNets' dense "
        "layers are left out. Seconds are of the search alone, and vary with the machine's load."
    )
    measures = [
        Measure("NC at 0", ".1%"),
        Measure("seeds", ".1f"),
        Measure("evaluations"),
        Measure("seconds", ".2f"),
    ]
    return Table("Time to full coverage", about, ("Domain", "Model"), measures, rows)


TABLES = {
    "differences": _differences,
    "ten_inputs": _ten_inputs,
    "coverage": _coverage,
    "lambda2": _lambda2,
    "full_coverage": _full_coverage,
    "retraining": deepxplore_retraining.table,
    "pollution": deepxplore_pollution.table,
}
main = functools.partial(driver.main, "deepxplore", "DeepXplore", TABLES)

if __name__ == "__main__":
    sys.exit(main())
