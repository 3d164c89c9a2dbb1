"""Fits a detector on half of the seeds, and takes its AUROC on the other half."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.core.options import SEED, SWITCH, TEXT, Options, one_of, option, several, whole
from jaxcov.coverage.recurrent.abstraction import find_abstraction
from jaxcov.coverage.recurrent.chain import AXES, INTERVALS
from jaxcov.coverage.recurrent.similarity import MEASURES
from jaxcov.data.labels import class_labels
from jaxcov.jobs.detection import evidence
from jaxcov.jobs.detection.detector import Detector
from jaxcov.jobs.detection.evidence import Evidence
from jaxcov.jobs.detection.speakers import ESPEAK, Speaker
from jaxcov.jobs.tracing import name_grid_criterion
from jaxcov.methods import attacks
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.profiling import Training, bind_criteria, make_profile
from jaxcov.planning.quality import spelt

_LEAST = 5  # inputs of each kind in each half


@dataclass(frozen=True)
class DetectOptions(Options):
    attack: str | None = option(
        one_of(*attacks.NAMES, "rnntest"),
        None,
        f"Makes the adversarial inputs: {', '.join(attacks.NAMES)} or rnntest. By default fgsm, cw for "
        "transcripts, and rnntest for text.",
    )
    k: tuple[int, ...] = option(several(AXES), (2, 3), "The numbers of principal axes to choose from.")
    m: tuple[int, ...] = option(
        several(INTERVALS), (5, 10, 20, 40, 80, 160), "The numbers of intervals to choose from."
    )
    measure: tuple[str, ...] = option(
        several(one_of(*MEASURES)), tuple(MEASURES), "Similarities to choose from."
    )
    multiset: bool = option(SWITCH, False, "A similarity counts repeated visits.")
    layer: str | None = option(TEXT, None, "The recurrent layer. By default the last.")
    references: int | None = option(
        whole(1, 10**4), None, "For each answer: 50 for a class, 5 for a transcript."
    )
    speaker: str | None = option(
        TEXT,
        None,
        f"Reads transcripts out: {ESPEAK}, or a folder with a subfolder of WAV files for each word. "
        "By default the training data's recordings of single words.",
    )
    seed: int = option(SEED, 0, "Decides the two halves, and the attack's random choices.")


class Candidate(NamedTuple):
    """One grid and measure, with its AUROC on each half."""

    k: int
    m: int
    measure: str
    fitting: float  # its AUROC on the half that chooses
    held_out: float


@dataclass(frozen=True)
class Detection:
    """A fitted detector, and how well it does on the held-out half."""

    detector: Detector
    auroc: float  # on the held-out half, of the candidate that is best on the other
    accuracy: float  # there, with both kinds of input weighted alike
    benign: int
    adversarial: int
    candidates: list[Candidate] = field(repr=False)


def choose_speaker(training: Inputs, source: str | None) -> Speaker:
    data = training.data
    if source and data.sample_rate:
        return Speaker.named(source, data.sample_rate)
    return Speaker.of(data, [""] * len(data) if data.y is None else [spelt(training, row) for row in data.y])


def _split_halves(
    seeds: Int[np.ndarray, " rows"], hostile: Bool[np.ndarray, " rows"], seed: int
) -> Bool[np.ndarray, " rows"]:
    """Flags the half of the rows that chooses and fits. An adversarial input goes with its seed."""
    distinct, places = np.unique(seeds, return_inverse=True)
    # In turn, once sorted by what they bring, so that the halves are alike.
    brings = np.bincount(places, hostile), np.bincount(places, ~hostile)
    order = np.lexsort((np.random.default_rng(seed).random(len(distinct)), *brings))
    fits = (order.argsort() % 2 == 0)[places]
    if np.bincount(2 * fits + hostile, minlength=4).min() < _LEAST:
        raise InputError(
            f"{(~hostile).sum():,} benign and {hostile.sum():,} adversarial inputs are too few to fit a "
            f"detector and test it; each half needs {_LEAST} of both"
        )
    return fits


def _check_spoken(benign: np.ndarray, spoken: np.ndarray) -> None:
    if len(missing := benign[~np.isin(benign, spoken) & (benign != "")]) > len(benign) / 10:
        raise InputError(
            f"{len(missing):,} of {len(benign):,} benign transcripts cannot be read out, such as "
            f"{str(missing[0])!r}; give more --profile_rows, or a --speaker that has every word"
        )


def _fit_logistic(
    alike: Float[np.ndarray, " rows"], hostile: Bool[np.ndarray, " rows"]
) -> tuple[float, float]:
    from sklearn.linear_model import LogisticRegression  # slow to import

    scale = alike.std() or 1  # so that the usual penalty is slight however small the similarities are
    fitted = LogisticRegression(class_weight="balanced").fit(alike[:, None] / scale, hostile)
    return float(fitted.coef_.item() / scale), float(fitted.intercept_.item())


def fit(
    inputs: Inputs, source: Training, options: DetectOptions, adversarial: Any, seeds: np.ndarray | None
) -> Detection:
    from sklearn.metrics import balanced_accuracy_score, roc_auc_score  # slow to import

    grids, data = list(itertools.product(sorted(options.k), sorted(options.m))), inputs.data
    criteria = bind_criteria([name_grid_criterion(k, m, options.layer) for k, m in grids], inputs.subjects[0])
    profile: Any = make_profile(source, inputs, 0, list(criteria.values()))
    widest, training = find_abstraction(profile, *grids[-1]), evidence.bind_to_data(inputs, source.data)
    attacked = evidence.bind_to_data(inputs, adversarial)
    benign, hostile_ones = (
        Evidence.joined(evidence.read_evidence(each, widest)) for each in (inputs, attacked)
    )
    right = (
        np.ones(len(data), bool)
        if inputs.meaning.has_blank or data.y is None
        else benign.answers == class_labels(data)
    )
    if inputs.meaning.single_class and attacked.data.y is not None:
        hostile_ones = hostile_ones.only(hostile_ones.answers != class_labels(attacked.data))
    seen = Evidence.joined([benign.only(right), hostile_ones])
    hostile = np.arange(len(seen.answers)) >= right.sum()
    seeds = -1 - np.arange(hostile.sum()) if seeds is None else seeds
    fits = _split_halves(
        np.concatenate([data.first_row + np.flatnonzero(right), seeds]), hostile, options.seed
    )

    count, speaker = options.references or 1, None
    if inputs.meaning.has_blank:
        speaker = choose_speaker(training, options.speaker)
        known = evidence.make_spoken_references(inputs, widest, speaker, seen, count)
        _check_spoken(seen.answers[~hostile], known.answers)
    else:
        labels = None if source.data.y is None else class_labels(source.data)
        known = evidence.pick_class_references(training, widest, labels, count)
    features: dict[tuple[int, int, str], np.ndarray] = {}
    for k, m in grids:
        each = evidence.measure_resemblance(
            seen, known, find_abstraction(profile, k, m), options.measure, options.multiset
        )
        features |= {(k, m, measure): alike for measure, alike in zip(options.measure, each, strict=True)}
    candidates = [
        Candidate(*key, *(float(roc_auc_score(~hostile[half], alike[half])) for half in (fits, ~fits)))
        for key, alike in features.items()
    ]
    best = max(candidates, key=lambda candidate: candidate.fitting)
    alike = features[best[:3]]
    weight, bias = _fit_logistic(alike[fits], hostile[fits])
    abstraction = find_abstraction(profile, best.k, best.m)
    kept = speaker or known._replace(z=known.z[:, : best.k])
    names = source.data.classes or ()
    detector = Detector(abstraction, kept, best.measure, options.multiset, count, weight, bias, names)
    accuracy = float(balanced_accuracy_score(hostile[~fits], weight * alike[~fits] + bias > 0))
    return Detection(detector, best.held_out, accuracy, int(right.sum()), int(hostile.sum()), candidates)
