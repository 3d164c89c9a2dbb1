"""Fits a detector on half of the seeds, and reports its AUROC on the other half."""

import itertools
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jaxcov.coverage.recurrent.abstraction import abstraction_in
from jaxcov.coverage.recurrent.chain import AXES, INTERVALS
from jaxcov.coverage.recurrent.similarity import MEASURES
from jaxcov.data.dataset import Dataset
from jaxcov.data.domain import TEXT as TOKENS
from jaxcov.data.labels import class_labels
from jaxcov.data.loading import Data
from jaxcov.data.tasks import CLASSES, CTC
from jaxcov.errors import InputError
from jaxcov.files import PathLike, as_path
from jaxcov.methods import attacks
from jaxcov.methods.registry import METHODS
from jaxcov.models.loading import Spec
from jaxcov.models.preprocessing import split_preprocessing
from jaxcov.options import SEED, SWITCH, TEXT, Options, one_of, option, refuse_unknown, several, whole
from jaxcov.runs import folder, messages, provenance, survey
from jaxcov.runs.generate import generate
from jaxcov.runs.inputs import Inputs, load_inputs
from jaxcov.runs.profiling import Training, bound_criteria, make_profile, open_profile
from jaxcov.runs.quality import spelt
from jaxcov.runs.tracing import grid_criterion
from jaxcov.terminal import Terminal
from jaxcov.workflows.detection import evidence
from jaxcov.workflows.detection.detector import Detector
from jaxcov.workflows.detection.evidence import Evidence
from jaxcov.workflows.detection.speakers import ESPEAK, Speaker

DETECTOR, ATTACK = "detector.npz", "attack"

_USELESS = 0.6  # an AUROC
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


GROUPS: tuple[type[Options], ...] = (DetectOptions, attacks.Settings, *survey.GROUPS)


class Candidate(NamedTuple):
    k: int
    m: int
    measure: str
    fitting: float  # its AUROC on the half that chooses
    held_out: float


@dataclass(frozen=True)
class Detection:
    detector: Detector
    auroc: float  # on the held-out half, of the candidate that is best on the other
    accuracy: float  # there, with both kinds of input weighted alike
    benign: int
    adversarial: int
    candidates: list[Candidate] = field(repr=False)


def _adversarial(
    inputs: Inputs, given: Any, options: DetectOptions, settings: dict[str, Any], path: Path | None
) -> tuple[Any, Int[np.ndarray, " rows"] | None]:
    """The inputs and, where it is known, the row of each one's seed."""
    if isinstance(given, str | Path) and (as_path(given) / folder.SUMMARY).exists():
        run = as_path(given)
        given = folder.load_run(run / ATTACK if (run / ATTACK).is_dir() else run)
    if given is None:
        attack = str(options.attack)
        own = {
            name: settings[name] for name in (*attacks.Settings.names(), "min_accuracy") if name in settings
        }
        refuse_unknown(own, METHODS[attack].settings, *survey.GROUPS)
        own |= {
            name: value
            for name, value in inputs.settings.items()
            if name in ("task", "domain", "bounds", "padding")
        }
        given = generate(
            attack, inputs.models, inputs.data, out=path and path / ATTACK, seed=options.seed, **own
        )
    if not isinstance(given, folder.Run):
        return given, None
    if [model["checksum"] for model in given.summary["models"]] != [inputs.models[0].checksum()]:
        raise InputError(
            f"the run {given.path or 'given'} did not attack this model alone; give one that did"
        )
    if not given.summary["findings"]:
        raise InputError("the attack found nothing to learn from; give more --rows, or a larger --linf")
    data, found = inputs.data, given.findings
    rows = found["kind"] != "not_finite"
    return Dataset(found["x"][rows], vocabulary=data.vocabulary, sample_rate=data.sample_rate), found[
        "seed_row"
    ][rows]


def _speaker(training: Inputs, source: str | None) -> Speaker:
    data = training.data
    if source and data.sample_rate:
        return Speaker.named(source, data.sample_rate)
    return Speaker.of(data, [""] * len(data) if data.y is None else [spelt(training, row) for row in data.y])


def _halves(
    seeds: Int[np.ndarray, " rows"], hostile: Bool[np.ndarray, " rows"], seed: int
) -> Bool[np.ndarray, " rows"]:
    """Which rows choose and fit. An adversarial input goes with its seed."""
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


def _line(alike: Float[np.ndarray, " rows"], hostile: Bool[np.ndarray, " rows"]) -> tuple[float, float]:
    from sklearn.linear_model import LogisticRegression  # slow to import

    scale = alike.std() or 1  # so that the usual penalty is slight however small the similarities are
    fitted = LogisticRegression(class_weight="balanced").fit(alike[:, None] / scale, hostile)
    return float(fitted.coef_.item() / scale), float(fitted.intercept_.item())


def _fit(
    inputs: Inputs, source: Training, options: DetectOptions, adversarial: Any, seeds: np.ndarray | None
) -> Detection:
    from sklearn.metrics import balanced_accuracy_score, roc_auc_score  # slow to import

    grids, data = list(itertools.product(sorted(options.k), sorted(options.m))), inputs.data
    criteria = bound_criteria([grid_criterion(k, m, options.layer) for k, m in grids], inputs.subjects[0])
    profile: Any = make_profile(source, inputs, 0, list(criteria.values()))
    widest, training = abstraction_in(profile, *grids[-1]), evidence.for_rows(inputs, source.data)
    attacked = evidence.for_rows(inputs, adversarial)
    benign, hostile_ones = (Evidence.joined(evidence.witness(each, widest)) for each in (inputs, attacked))
    right = (
        np.ones(len(data), bool)
        if inputs.task == CTC or data.y is None
        else benign.answers == class_labels(data)
    )
    if inputs.task == CLASSES and attacked.data.y is not None:
        hostile_ones = hostile_ones.only(hostile_ones.answers != class_labels(attacked.data))
    seen = Evidence.joined([benign.only(right), hostile_ones])
    hostile = np.arange(len(seen.answers)) >= right.sum()
    seeds = -1 - np.arange(hostile.sum()) if seeds is None else seeds
    fits = _halves(np.concatenate([data.first_row + np.flatnonzero(right), seeds]), hostile, options.seed)

    count, speaker = options.references or 1, None
    if inputs.task == CTC:
        speaker = _speaker(training, options.speaker)
        known = evidence.spoken_references(inputs, widest, speaker, seen, count)
        _check_spoken(seen.answers[~hostile], known.answers)
    else:
        labels = None if source.data.y is None else class_labels(source.data)
        known = evidence.class_references(training, widest, labels, count)
    features: dict[tuple[int, int, str], np.ndarray] = {}
    for k, m in grids:
        each = evidence.resemblance(
            seen, known, abstraction_in(profile, k, m), options.measure, options.multiset
        )
        features |= {(k, m, measure): alike for measure, alike in zip(options.measure, each, strict=True)}
    candidates = [
        Candidate(*key, *(float(roc_auc_score(~hostile[half], alike[half])) for half in (fits, ~fits)))
        for key, alike in features.items()
    ]
    best = max(candidates, key=lambda candidate: candidate.fitting)
    alike = features[best[:3]]
    weight, bias = _line(alike[fits], hostile[fits])
    abstraction = abstraction_in(profile, best.k, best.m)
    kept = speaker or known._replace(z=known.z[:, : best.k])
    names = source.data.classes or ()
    detector = Detector(abstraction, kept, best.measure, options.multiset, count, weight, bias, names)
    accuracy = float(balanced_accuracy_score(hostile[~fits], weight * alike[~fits] + bias > 0))
    return Detection(detector, best.held_out, accuracy, int(right.sum()), int(hostile.sum()), candidates)


def _report(terminal: Terminal, result: Detection) -> None:
    terminal.say(f"\n{result.benign:,} benign and {result.adversarial:,} adversarial inputs, in two halves\n")
    rows = ([c.measure, c.k, c.m, f"{c.fitting:.4f}", f"{c.held_out:.4f}"] for c in result.candidates)
    terminal.table(["measure", "k", "m", "AUROC, fitting half", "held-out half"], rows)
    chosen = result.detector
    terminal.say(
        f"\nChosen on the fitting half: {chosen.measure}, k={chosen.abstraction.k}, m={chosen.abstraction.m}"
    )
    terminal.say(f"Held out: AUROC {result.auroc:.4f}, balanced accuracy {result.accuracy:.1%}")
    if result.auroc < _USELESS:
        terminal.say("That is little or no better than chance, so do not rely on this detector")


def detect(
    model: Spec,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    profile: Data | None = None,
    adversarial: Any = None,
    out: PathLike | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Detection:
    """Fits a detector to benign `data` and `adversarial` inputs: a run, data, or by default an attack's.

    `profile` is the model's training data. Each flag of `jaxcov detect` is a keyword here.
    """
    started, terminal, path = (
        time.perf_counter(),
        Terminal(not verbose),
        None if out is None else as_path(out),
    )
    refuse_unknown(split_preprocessing(settings)[1], *GROUPS)
    given = DetectOptions.among(settings)
    if path:
        folder.check_free(path)
    inputs = load_inputs([model], data, labels, settings)
    if inputs.task not in (CLASSES, CTC):
        raise InputError(
            f"detect needs a model that gives classes or transcripts, but its task is {inputs.task}"
        )
    if adversarial is not None and (given.attack or attacks.Settings.among(settings).given()):
        raise InputError("give --adversarial, or --attack and its settings, not both")
    attack = "cw" if inputs.task == CTC else "rnntest" if inputs.inferred.domain.kind == TOKENS else "fgsm"
    usual: Any = {
        "references": 5 if inputs.task == CTC else 50,
        "attack": attack if adversarial is None else None,
    }
    options = DetectOptions(**usual | given.given())
    first = bound_criteria(grid_criterion(max(options.k), 1, options.layer), inputs.subjects[0])
    source = open_profile(profile, inputs, first, settings)
    if not isinstance(source, Training):
        raise InputError("--profile must be the training data itself, since the references come from it")
    if inputs.task == CTC:
        _speaker(
            evidence.for_rows(inputs, source.data), options.speaker
        )  # refused before the attack, if at all
    messages.surveying(terminal, inputs, source)

    result = _fit(inputs, source, options, *_adversarial(inputs, adversarial, options, settings, path))
    _report(terminal, result)
    if path:
        result.detector.save(path / DETECTOR)
        own = options.given() | attacks.Settings.among(settings).given()
        own |= (
            {"adversarial": str(as_path(adversarial).absolute())}
            if isinstance(adversarial, str | Path)
            else {}
        )
        record = provenance.record("detect", inputs, own, source, None, path)
        folder.write_text(path / folder.FLAGS, provenance.flag_file(record, path))
        counts = {"seeds": len(inputs.data), "evaluations": result.benign + result.adversarial}
        figures = {
            name: value for name, value in vars(result).items() if name not in ("detector", "candidates")
        }
        figures |= {
            "findings": 0,
            "failing_seeds": 0,
            "candidates": [each._asdict() for each in result.candidates],
        }
        seconds = {"total": time.perf_counter() - started}
        folder.write_summary(path, folder.summary("finished", counts | figures, seconds, [], record))
        terminal.say(f"Saved in {path}; score new inputs with --detector={path / DETECTOR}")
    return result
