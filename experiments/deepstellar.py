"""DeepStellar's detector and guided testing: python -m experiments.deepstellar --out=DIR"""

import functools
import sys
from typing import Any

from experiments.papers import driver
from experiments.papers.driver import Context, beside_random, estimates
from experiments.papers.recurrent_pairs import ratio
from experiments.papers.recurrent_subjects import STELLAR, subject
from experiments.papers.tables import Measure, Published, Row, Span, Table
from jaxcov.jobs.sweep.results import Result
from jaxcov.store.folder import Run

_ATTACKS = {"fgsm": "FGSM", "bim": "BIM", "deepfool": "DeepFool", "cw": "C&W"}
_BEST_AUROC = {STELLAR: 0.97, "speech": 0.89}
_STATES, _TRANSITIONS = "bscov:k=3,m=10", "btcov:k=3,m=10"
_GUIDES = {"BTCov": {"criterion": (_TRANSITIONS, _STATES)}, "BSCov": {"criterion": (_STATES, _TRANSITIONS)}}
# Each with the multiple of its failures that the paper reports for guided testing on MNIST.
_RIVALS: dict[str, Published] = {"random": Span(3, 40), "seeds": Span(3, 40), "deeptest": 300}


def _candidates(run: Run) -> dict[str, float]:
    return {f"auroc.{c['measure']}.{c['k']}.{c['m']}": c["held_out"] for c in run.summary["candidates"]}


def _choice(run: Run) -> str:
    best = max(run.summary["candidates"], key=lambda candidate: candidate["fitting"])
    return f"{best['measure'].upper()} ({best['k']}, {best['m']})"


@functools.cache
def _detectors(context: Context, name: str) -> dict[str, Result]:
    """By attack."""
    images = context.sized(("fgsm",), *[("fgsm", "bim", "deepfool")] * 2)
    file, attacks = ("detect_speech", ("cw",)) if name == "speech" else ("detect", images)
    base, repeats = subject(context, name) | context.flags(file, "detect"), context.sized(1, 2, 5)
    sweep = context.sweep(
        f"detect {name}", base, {"attack": attacks}, command="detect", repeats=repeats, metrics=_candidates
    )
    return {_ATTACKS[attack]: sweep.at(attack=attack) for attack in attacks}


def _detection(context: Context) -> Table:
    rows = []
    for name in context.sized((STELLAR,), *[(STELLAR, "mnist_gru", "speech")] * 2):
        points = _detectors(context, name)
        best = max(points.values(), key=lambda point: point.estimates["auroc"].mean)
        for attack, point in points.items():
            chosen = dict.fromkeys(_choice(outcome.run) for outcome in point.outcomes if outcome.run)
            rows.append(
                Row(
                    (name, attack, " or ".join(chosen)),
                    estimates(point, "auroc", "benign", "adversarial"),
                    (_BEST_AUROC[name], None, None) if point is best and name in _BEST_AUROC else (),
                    stand_in=name != STELLAR,
                )
            )
    about = (
        "Half of the seeds choose the similarity and (k, m), and the other half gives the AUROC; a repeat "
        "draws the halves anew. Guessing scores 0.5. The ASE paper gives a subject's best figure alone, "
        "which stands beside our best attack. Its figure for speech is DeepSpeech 0.1.1's."
    )
    measures = [Measure("AUROC", ".3f"), Measure("benign inputs"), Measure("adversarial inputs")]
    return Table("Detection", about, ("BoundModel", "Attack", "Chosen"), measures, rows)


def _grids(context: Context) -> Table:
    points = _detectors(context, STELLAR)
    metrics = [metric for metric in points["FGSM"].estimates if metric.startswith("auroc.")]
    rows = [
        Row(tuple(metric.upper().split(".")[1:]), [point.estimates[metric] for point in points.values()])
        for metric in sorted(metrics, key=lambda metric: metric.split(".")[1])
    ]
    about = (
        f"Held-out AUROC of every candidate on {STELLAR}. The paper's 13 settings and their figures are not "
        "known to us. It reports that a finer grid is not always better."
    )
    measures = [Measure(attack, ".3f") for attack in points]
    return Table("Detection by grid and attack", about, ("Similarity", "k", "m"), measures, rows)


@functools.cache
def _searches(context: Context) -> dict[str, dict[str, Result]]:
    """By subject, then by guide or rival."""
    searches: dict[str, Any] = _GUIDES | {rival: {"baseline": rival} for rival in _RIVALS}
    searches = {name: searches[name] for name in context.sized(("BTCov", "random"), searches, searches)}
    points = {}
    for name in context.sized((STELLAR,), (STELLAR, "mnist_gru"), (STELLAR, "mnist_gru", "sst2", "speech")):
        base, repeats = subject(context, name) | context.flags("fuzz"), context.sized(1, 2, 5)
        sweep = context.sweep(f"fuzz {name}", base, {"search": searches}, repeats=repeats)
        points[name] = {search: sweep.at(search=search) for search in searches}
    return points


def _fuzzing(context: Context) -> Table:
    metrics = (
        "evaluations",
        "findings",
        "failing_seeds",
        f"coverage.0.{_STATES}",
        f"coverage.0.{_TRANSITIONS}",
    )
    rows = [
        row
        for name, points in _searches(context).items()
        for row in beside_random((name,), points, metrics, stand_in=name != STELLAR)
    ]
    about = (
        "At (k, m) = (3, 10), guided by BTCov or BSCov. The authors' program has two forms of random "
        "testing: `random` queues every mutant, and `seeds` mutates the seeds alone. `deeptest` has the "
        "same budget, but ends where its stack runs out. The paper reports that guidance covers more than "
        "random and DeepTest."
    )
    measures = [*map(Measure, ("mutants", "failures", "failing seeds"))]
    measures += [Measure(name, ".1%") for name in ("BSCov", "BTCov")]
    return Table("Guided testing", about, ("BoundModel", "Search"), measures, rows, "`random`")


def _margins(context: Context) -> Table:
    rows = [
        Row(
            (name, guide, rival),
            [ratio(points[guide], points[rival], "findings")],
            [published] if name in (STELLAR, "mnist_gru") else (),
            stand_in=name != STELLAR,
        )
        for name, points in _searches(context).items()
        for guide in _GUIDES
        for rival, published in _RIVALS.items()
        if {guide, rival} <= points.keys()
    ]
    about = (
        "Of the same runs. The published figures are the ASE paper's, for MNIST and a budget of time that "
        "is not known to us. Nor is it known which form of random testing they are of."
    )
    measures = [Measure("guided failures, as a multiple of the rival's", ",.2f")]
    return Table(
        "Against random testing and DeepTest", about, ("BoundModel", "Guide", "Rival"), measures, rows
    )


TABLES = {"detection": _detection, "grids": _grids, "fuzzing": _fuzzing, "margins": _margins}
main = functools.partial(driver.main, "deepstellar", "DeepStellar", TABLES)

if __name__ == "__main__":
    sys.exit(main())
