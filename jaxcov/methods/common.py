"""The settings that several methods share, and the `Context` from which a method composes its search."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.backends.compiling import kernel, on_device
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import pad_rows
from jaxcov.core.domain import AUDIO, BINARY, IMAGE, SERIES, TABLE, TEXT, Batch, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.options import (
    LIMIT,
    NOT_NEGATIVE,
    POSITIVE,
    SWITCH,
    TEXTS,
    Kind,
    Options,
    one_of,
    option,
    several,
    whole,
)
from jaxcov.data.dataset import Dataset, FixedInputs, evenly_spaced
from jaxcov.data.domains import robust
from jaxcov.data.domains.base import Choices, Inferred
from jaxcov.data.tokens.vocabulary import CHARACTERS
from jaxcov.graph.model import Model
from jaxcov.search import oracles, transcripts
from jaxcov.search.array_oracles import AnyArray, ChangedArray, DifferentArrays
from jaxcov.tasks.arrays import ArrayTask

DATA, SPREAD = "data", "spread"

_SAMPLE = 32  # seeds whose outputs set the default --max_gap
_ALIKE = 3  # outputs whose deviations differ by less than this factor share one gap
_MOLECULE = re.compile(r"(?=.*[Cc])(\[[^]]+]|Br|Cl|[-BCNOPSFIbcnops\d()=#$:/\\.%@+])+")


class Context(NamedTuple):
    subjects: Sequence[BoundModel]
    domain: Domain
    seed: int
    profiled: bool  # a profile was given, or the data has a training split
    model: Model  # the first
    data: Dataset
    choices: Choices | None = None  # the changes that its discrete values allow
    gated: bool = False  # the run must reach every seed to pass, so that comes first
    evaluations: int | None = None  # the run's budget, if the user gave one
    calibration: Any = None  # what an `ArrayTask` has learnt from the data


def _parse_gaps(value: Any) -> float | tuple[float, ...]:
    gaps = several(NOT_NEGATIVE, repeats=True).parse(value)
    return gaps if len(gaps) > 1 else gaps[0]


@dataclass(frozen=True)
class SearchSettings(Options):
    criterion: tuple[str, ...] | None = option(
        TEXTS, None, "Repeatable; the first guides the search. See below."
    )
    max_gap: float | tuple[float, ...] | None = option(
        Kind(f"{NOT_NEGATIVE.wanted}, or one for each output as A,B", _parse_gaps, "float | Sequence[float]"),
        None,
        "How far regression outputs may lie apart (by default suited to their deviation), "
        "the word error rate may rise (0), perplexity as a share (0.5), or another task's own error.",
    )
    bound_unit: str | None = option(
        one_of(DATA, SPREAD),
        None,
        f"What --linf, --step and --radius count in: the {DATA}'s own units, or each column's or channel's "
        f"{SPREAD}. By default {DATA} if any of them is given.",
    )
    guided: bool | None = option(SWITCH, None, "Off, a method runs its unguided baseline.")

    def usual_unit(self, inferred: Inferred) -> str:
        """Returns the default of --bound_unit.

        A bound that the user did not give cannot count in one unit for values of many sizes.
        """
        given = any(getattr(self, name, None) for name in ("linf", "step", "radius"))
        return DATA if given or inferred.standardised else SPREAD

    @property
    def records_bound(self) -> bool:
        """Whether a default bound is recorded as --linf or --radius, so that its unit must be as well."""
        return True


@dataclass(frozen=True)
class GradientSettings(SearchSettings):
    step: float | None = option(POSITIVE, None, "Step size in the data's units, such as grey levels.")
    steps: int | None = option(whole(1, 10**6), None, "The most steps for one seed.")
    linf: float | None = option(LIMIT, None, "The largest change of any one value, in the units of --step.")


def in_unit(domain: Domain, unit: str) -> Domain | None:
    """Returns the domain whose bounds count in that unit, or None if it is this one."""
    uneven_image = domain.kind == IMAGE and np.ptp(domain.spread) > 0
    if unit != SPREAD or not (domain.kind in (TABLE, SERIES) or uneven_image):
        return None
    return domain.in_spreads()


def check_movable(domain: Domain, bound: float, flag: str = "linf") -> None:
    """Refuses a bound within which no value can change, since its search would pass any model."""
    if domain.kind in (TEXT, BINARY):
        return
    if not len(steps := domain.least_steps):
        raise InputError(
            "no value can change by small steps: each is constant, a category, or frozen by the rules"
        )
    if bound < (least := float(steps.min())) * (1 - 1e-6):
        whole_numbers = np.all(domain.grid == 1) and np.all(domain.unit == 1)
        counts = {IMAGE: "; it counts in grey levels", AUDIO: "; it counts in steps of the 16-bit scale"}
        raise InputError(
            f"--{flag}={bound:g} allows no change to {'whole numbers' if whole_numbers else 'any value'}"
            f"{counts.get(domain.kind, '') if whole_numbers else ''}; try --{flag}={round_up(least):g}"
        )


def round_up(value: float) -> float:
    """Returns the least number of two significant digits that is not below the value, up to rounding."""
    digit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / digit - 1e-6) * digit:.2g}")


def usual_linf(domain: Domain, given: float | None, default: float, flag: str = "linf") -> float:
    """Returns the default bound, widened if need be so that the levels of an image or a sound can change."""
    if domain.kind in (IMAGE, AUDIO) and len(steps := domain.least_steps):
        default = max(default, float(steps.max()))
    check_movable(domain, given or default, flag)
    return default


def require_one_model(context: Context, method: str) -> BoundModel:
    if len(context.subjects) > 1:
        raise InputError(f"{method} takes one --model, got {len(context.subjects)}")
    return context.subjects[0]


def _outputs(subject: BoundModel, x: Batch, fixed: FixedInputs) -> Float[Array, "b outputs"]:
    return subject(x, fixed=fixed).output


def predict_rows(
    subject: BoundModel, domain: Domain, data: Dataset, rows: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, "rows outputs"]:
    """Returns a model's outputs for these rows of the data."""
    size = default_batch_size([subject], len(rows), gradients=False)
    lowered = on_device(subject.lowered(size, gradients=False))
    groups = (rows[at : at + size] for at in range(0, len(rows), size))
    batches = ((domain.view(data.take(some)), data.take_fixed(some)) for some in groups)
    parts = [kernel(_outputs)(lowered, *pad_rows(batch, size, repeat=True)) for batch in batches]
    return np.concatenate(parts)[: len(rows)]


def seed_outputs(context: Context) -> Float[np.ndarray, "rows outputs"]:
    """Returns the first model's finite outputs for a sample of the seeds."""
    rows = evenly_spaced(len(context.data), _SAMPLE)
    outputs = predict_rows(context.subjects[0], context.domain, context.data, rows).astype(float)
    return outputs[np.isfinite(outputs).all(axis=1)]


def steers(subject: BoundModel) -> bool:
    """Tells whether the model gives a steering angle, as DeepXplore's driving models do."""
    return subject.graph.head is not None and subject.graph.head.activation == "angle"


def usual_gap(context: Context, given: SearchSettings, published: float | None = 0.2) -> Any:
    """Returns --max_gap, or its default.

    For quantities that is half of each output's deviation over the seeds. A method's `published` gap serves
    instead where it is of that order.
    """
    subject = context.subjects[0]
    if isinstance(given.max_gap, tuple) and (
        not subject.meaning.continuous or len(given.max_gap) != subject.graph.outputs
    ):
        raise InputError(f"--max_gap has {len(given.max_gap)} values; give one, or one for each quantity")
    if isinstance(task := subject.meaning, ArrayTask):
        return task.usual_gap(context.calibration) if given.max_gap is None else given.max_gap
    if subject.decoder:
        return 0.5 if subject.meaning.predicts_next else 0.0
    if not subject.meaning.continuous:
        return None
    if given.max_gap is not None or (published and steers(subject)):
        return published if given.max_gap is None else given.max_gap
    outputs = seed_outputs(context)
    deviations = robust.moments(outputs)[1] if len(outputs) else np.zeros(1)
    if not (widest := float(deviations.max())):
        if published and np.abs(outputs).max(initial=0) < 100 * published:
            return published
        raise InputError("the outputs do not vary over these rows, so their scale is unknown; give --max_gap")
    deviations = np.where(deviations > 0, deviations, widest)
    if widest > _ALIKE * deviations.min() and len(subject.graph.nodes[-1].shape) == 1:
        return tuple(float(f"{deviation / 2:.2g}") for deviation in deviations)
    return published if published and widest / 20 <= published <= 2 * widest else float(f"{widest / 2:.2g}")


def changed_answer(context: Context, max_gap: Any) -> oracles.Oracle:
    """Returns the oracle that compares an answer with the seed's label, or else with the seed's answer."""
    subject, labelled = context.subjects[0], context.data.y is not None
    if isinstance(task := subject.meaning, ArrayTask):
        return ChangedArray(task, labelled and task.held_to_labels, np.array(max_gap), context.calibration)
    if subject.decoder is None:
        return oracles.change(subject.task, max_gap)
    if not subject.meaning.predicts_next:
        return transcripts.WordErrors(subject.decoder, labelled, max_gap)
    if not labelled:
        raise InputError("a language model is judged by the tokens that follow; leave out --ignore_labels")
    return transcripts.Perplexity(subject.decoder, labelled, max_gap)


def differing_answers(context: Context, max_gap: Any, sign_change: bool = False) -> oracles.Oracle:
    """Returns the oracle that compares the models' answers to one input with each other."""
    if isinstance(task := context.subjects[0].meaning, ArrayTask):
        return DifferentArrays(task, False, np.array(max_gap), context.calibration)
    return oracles.disagreement(context.subjects[0].task, max_gap, sign_change)


def broken_answer(context: Context) -> oracles.Oracle:
    """Returns the oracle for which only a NaN or an infinity is a failure."""
    if isinstance(task := context.subjects[0].meaning, ArrayTask):
        return AnyArray(task, False, np.array(np.inf), context.calibration)
    return oracles.not_finite(context.subjects[0].task)


def embedding_table(subject: BoundModel) -> Float[np.ndarray, "tokens features"] | None:
    node, tokens = subject.graph.embedding, subject.graph.vocabulary
    if node is None or tokens is None or node.shape == subject.graph.shapes[node.inputs[0]]:
        return None
    weights = subject.params.get(node.owner, {})
    return np.asarray(node.op(weights, jnp.arange(tokens)[None])).reshape(tokens, -1)


def changeable_tokens(context: Context) -> Bool[np.ndarray, " tokens"]:
    usable, vocabulary = np.asarray(context.domain.usable), context.model.vocabulary
    return usable & (np.arange(len(usable)) != (vocabulary and vocabulary.space))


def corrects_spelling(context: Context) -> bool:
    """Tells whether the model rewrites characters, so that a typo leaves the right answer as it is."""
    reads, writes = context.model.vocabulary, context.model.output_vocabulary
    return (
        context.subjects[0].meaning.has_end
        and reads is not None
        and reads == writes
        and reads.space is not None
    )


def rewrites_text(context: Context) -> bool:
    """Tells whether the model turns a text into another, so that most edits change the right answer."""
    return (
        context.domain.kind == TEXT and context.subjects[0].meaning.has_end and not corrects_spelling(context)
    )


def holds_molecules(context: Context) -> bool:
    vocabulary, seeds = context.model.vocabulary, context.data.take(slice(100))
    if vocabulary is None or vocabulary.unit != CHARACTERS:
        return False
    return bool(np.mean([bool(_MOLECULE.fullmatch(vocabulary.decode(x))) for x in seeds]) > 0.9)
