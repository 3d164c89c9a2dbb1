"""Checks a model's accuracy on the clean rows, since wrong preprocessing fails silently."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from jaxcov.binding.bound_model import BoundModel
from jaxcov.binding.scalings import Errors, ScalingTrial, move_padding
from jaxcov.core.domain import AUDIO, IMAGE, SERIES, TABLE
from jaxcov.core.errors import InputError
from jaxcov.core.options import SHARE, Options, option
from jaxcov.data.classes import check_guessed_labels
from jaxcov.data.labels import target_values
from jaxcov.data.settings import LEFT, RIGHT
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.quality import error_rates, perplexity, spelt
from jaxcov.planning.vision_checks import find_feeding_fault
from jaxcov.tasks.arrays import ArrayTask
from jaxcov.tasks.unmasked import reads_padding

CHECKED_ROWS = 1000

_LEAST_ROWS = 20  # with fewer, a good model can look like chance
_GOOD_ACCURACY, _GOOD_RMSE = 0.95, 0.25  # no other scaling could be clearly better; the latter in deviations
_BAD_RMSE = 3  # deviations of the labels
_FEW_ROWS = 4  # of a rare class, all of which a good model may miss
_GO_ON = "To go on all the same, give --min_accuracy=0"


@dataclass(frozen=True)
class SkillOptions(Options):
    min_accuracy: float | None = option(
        SHARE,
        None,
        "Stop if a model's accuracy on the data is lower. By default it stops near chance, and where another "
        "scaling of the input is clearly better.",
    )


class Scores(NamedTuple):
    """Each model's score on the clean rows."""

    measure: str  # "accuracy", "rmse", "wer", "perplexity", or an `ArrayTask`'s own
    values: list[float]  # by model
    rows: int
    commonest: float = 0.0  # the accuracy of the best answer that ignores the input
    constant: Sequence[bool] = ()  # by model, whether it gives every row the same answer


def clean_scores(
    inputs: Inputs, rows: Int[np.ndarray, " rows"], answers: Shaped[np.ndarray, "rows models ..."]
) -> Scores:
    """Returns the task's own measure of each model's answers to these rows."""
    subject = inputs.subjects[0]
    if isinstance(task := subject.meaning, ArrayTask):
        known = task.targets(inputs.data, subject.graph.outputs)[rows]
        values = [task.score(own, known, inputs.calibration) for own in answers.swapaxes(0, 1)]
        return Scores(task.measure, values, len(rows))
    if subject.meaning.discrete:
        targets = subject.meaning.targets(inputs.data, subject.graph.outputs)[rows]
        answers, targets = answers.reshape(*answers.shape[:2], -1), targets.reshape(len(rows), -1)
        accuracies = (answers == targets[:, None]).all(axis=2).mean(axis=0).tolist()
        commonest = np.unique(targets, axis=0, return_counts=True)[1].max() / len(rows)
        constant = (answers == answers[:1]).all(axis=(0, 2)).tolist()
        return Scores("accuracy", accuracies, len(rows), float(commonest), constant)
    if inputs.meaning.sequential and inputs.data.y is not None:
        labels, by_model = inputs.data.y[rows], answers.swapaxes(0, 1)
        if inputs.meaning.predicts_next:
            return Scores("perplexity", [perplexity(own, labels) for own in by_model], len(rows))
        right, *said = ([spelt(inputs, row) for row in each] for each in (labels, *by_model))
        return Scores("wer", [error_rates(right, own)["wer"] for own in said], len(rows))
    outputs = answers.reshape(len(rows), answers.shape[1], -1).astype(float)
    errors = outputs - target_values(inputs.data)[rows, None]
    return Scores("rmse", np.sqrt(np.square(errors).mean(axis=(0, 2))).tolist(), len(rows))


def least_accuracy(classes: int, rows: int, given: float | None) -> float:
    """Returns the accuracy that a model needs: as given, or else a tenth of the way from chance to 1."""
    usual = 0.1 + 0.9 / classes if rows >= _LEAST_ROWS else 0.0
    return usual if given is None else given


def _spell(errors: Errors, discrete: bool) -> str:
    """Puts the errors into words, for a message."""
    return (
        f"{1 - errors.mean():.1%} of the rows right"
        if discrete
        else f"an RMSE of {np.sqrt(errors.mean()):.4g}"
    )


def _check_threshold(name: str, subject: BoundModel, trial: ScalingTrial) -> None:
    """Stops if bare outputs part at 0.5, as after least squares on 0 and 1, where logits part at 0."""
    head = subject.graph.head
    if (
        subject.probabilities
        or (head and head.activation != "tanh")
        or subject.graph.outputs != trial.targets[0].size
    ):
        return
    read = trial.predict(trial.in_use)
    as_logits, halved = trial.errors_of(read.answers), trial.errors_of(read.output > 0.5)
    if np.mean(np.abs(read.output - 0.5) < 1.5) > 0.9 and trial.beats(halved, as_logits):
        raise InputError(
            f"{name} gets {_spell(as_logits, True)} if its outputs are logits, but {_spell(halved, True)} "
            f"if they part at 0.5. Subtract 0.5 from them, or give --task=regression --max_gap=0.5. {_GO_ON}"
        )


def _check_scaling(name: str, subject: BoundModel, trial: ScalingTrial) -> None:
    if discrete := subject.meaning.discrete:
        _check_threshold(name, subject, trial)
    if found := trial.find_better():
        better, errors, now = found
        raise InputError(
            f"{name} gets {_spell(now, discrete)} as it is fed, but {_spell(errors, discrete)} with "
            f"{better.advice()}. The likely cause is preprocessing. {_GO_ON}"
        )


def _check_padding_side(name: str, subject: BoundModel, trial: ScalingTrial) -> None:
    """Stops if a model that reads its padding does clearly better with that on the other side."""
    domain, discrete = trial.domain, subject.meaning.discrete
    now = trial.errors(trial.in_use)
    moved = trial.errors(lambda x: trial.in_use(move_padding(domain, x)))
    if trial.beats(moved, now):
        side = LEFT if domain.real(trial.read_values(trial.rows[:100]))[:, 0].all() else RIGHT
        raise InputError(
            f"{name} gets {_spell(now, discrete)} as it is fed, but {_spell(moved, discrete)} with "
            f"--padding_side={side}. {_GO_ON}"
        )


def _is_good(inputs: Inputs, scores: Scores, model: int) -> bool:
    """Tells whether a score leaves no room for a clearly better one. A rare class needs more accuracy."""
    if scores.measure == "rmse":
        return bool(scores.values[model] <= _GOOD_RMSE * target_values(inputs.data).std(axis=0).mean())
    return scores.values[model] >= max(_GOOD_ACCURACY, (1 + scores.commonest) / 2)


def _check_responds(inputs: Inputs, scores: Scores) -> None:
    """Stops if a model ignores its input, or is far from its labels. No change would make such a one fail."""
    for index, name in enumerate(inputs.names[: len(inputs.models)] if scores.rows >= _LEAST_ROWS else ()):
        if any(scores.constant[index : index + 1]) and (1 - scores.commonest) * scores.rows > _FEW_ROWS:
            raise InputError(
                f"{name} gives every row the same answer. The likely cause is preprocessing, or an "
                "output that is neither a logit nor a probability: check --divide, --mean, --std and --task. "
                f"{_GO_ON}"
            )
        if scores.measure == "rmse":
            deviation = np.sqrt(target_values(inputs.data).var(axis=0).mean())
            if scores.values[index] > _BAD_RMSE * deviation > 0:
                raise InputError(
                    f"{name} has an RMSE of {scores.values[index]:.4g}, where the labels' deviation is only "
                    f"{deviation:.4g}. Check --task and the preprocessing; if the labels are in other "
                    f"units than the outputs, give --ignore_labels. {_GO_ON}"
                )


def check_feeding(inputs: Inputs, scores: Scores | None = None) -> None:
    """Stops if a usual scaling, or the other side for the padding, suits a model clearly better.

    Known `scores` spare the trial where they leave no room for that.
    """
    domain, data = inputs.inferred.domain, inputs.data
    if data.y is None or len(data) < _LEAST_ROWS or inputs.subjects[0].decoder or domain.parts:
        return
    if inputs.meaning.structured:
        return
    for index, (name, subject) in enumerate(zip(inputs.names, inputs.subjects, strict=False)):
        box = inputs.models[index].black_box  # a function takes the data as it is, and no other scaling
        if (scores and _is_good(inputs, scores, index)) or (box and not box.is_scaled):
            continue
        # Scaling would turn padding into values. Tokens, sound and binary features have only one scale.
        if domain.padding is None and domain.kind in (IMAGE, SERIES, TABLE):
            _check_scaling(name, subject, ScalingTrial(subject, domain, data))
        elif domain.padding is not None and domain.kind != AUDIO and reads_padding(subject.graph):
            _check_padding_side(name, subject, ScalingTrial(subject, domain, data))


def _check_own_score(inputs: Inputs, task: ArrayTask, scores: Scores, least: float | None) -> None:
    for name, value in zip(inputs.names[: len(inputs.models)], scores.values, strict=False):
        if least and task.score_is_share and value < least:
            raise InputError(f"{name} has a clean {scores.measure} of {value:.1%}, below {least:.1%}")
        if least is None and scores.rows >= _LEAST_ROWS and value < task.least_score:
            raise InputError(
                f"{name} has a clean {scores.measure} of only {value:.1%}. Check the tokenizer, and that the "
                f"labels number the classes as the model does; names are safer. {_GO_ON}"
            )
        if least is None and scores.rows >= _LEAST_ROWS and value > task.worst_score:
            raise InputError(
                f"{name} has a clean {scores.measure} of {value:.3g}. Check --mean and --std; if the labels "
                f"are in other units than the outputs, give --ignore_labels. {_GO_ON}"
            )


def require_skill(inputs: Inputs, scores: Scores | None, least: float | None) -> None:
    """Stops if a model does so badly on the clean rows that it is probably fed wrongly."""
    if scores and isinstance(task := inputs.meaning, ArrayTask):
        _check_own_score(inputs, task, scores, least)
    if (is_default := least is None) and scores:
        check_feeding(inputs, scores)
        if scores.rows >= _LEAST_ROWS and (fault := find_feeding_fault(inputs, scores.values, CHECKED_ROWS)):
            raise InputError(f"{fault}. {_GO_ON}")
        if scores.measure == "rmse":
            _check_responds(inputs, scores)
    if scores and scores.measure == "wer":
        if least is None:
            least = 0.05 if scores.rows >= _LEAST_ROWS else 0.0
        if (right := max(1 - scores.values[worst := int(np.argmax(scores.values))], 0)) < least:
            raise InputError(
                f"{inputs.names[worst]} gets {right:.1%} of the words right, below {least:.1%}. Check the "
                f"vocabulary, --task and --sample_rate. {_GO_ON}"
            )
    if scores is None or scores.measure != "accuracy":
        return
    if scores.rows >= _LEAST_ROWS:
        check_guessed_labels(inputs.data, max(scores.values))
    chance = inputs.meaning.chance(inputs.subjects[0].graph.outputs)
    if not inputs.meaning.single_class:  # few rows have all of many labels right, even for a good model
        least = least or 0
    least = least_accuracy(inputs.subjects[0].classes, scores.rows, least)
    for name, accuracy in zip(inputs.names, scores.values[: len(inputs.models)], strict=False):
        if accuracy < least:
            flag = "--against_class_names" if [name] == inputs.names[1:] else "--class_names"
            raise InputError(
                f"{name} gets {accuracy:.1%} of the rows right, below {least:.1%} (chance is {chance:.1%}). "
                "The likely cause is preprocessing: check --divide, --mean, --std and --bgr. "
                f"If the classes are numbered otherwise, give {flag}; if the outputs are no class "
                f"scores, give --task, such as --task=embedding. {_GO_ON}"
            )
    if is_default:
        _check_responds(inputs, scores)
