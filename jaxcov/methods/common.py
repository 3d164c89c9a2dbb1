"""Settings that several methods share, and what a method is told beside its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxcov.data.dataset import Dataset
from jaxcov.data.domain import AUDIO, IMAGE, TEXT, Domain
from jaxcov.data.tasks import CLASSES, NEXT_TOKEN, SEQUENCE
from jaxcov.data.vocabulary import CHARACTERS
from jaxcov.errors import InputError
from jaxcov.models.model import Model
from jaxcov.models.subject import Subject
from jaxcov.options import LIMIT, NOT_NEGATIVE, POSITIVE, SWITCH, TEXTS, Options, option, whole
from jaxcov.search import oracles, transcripts

_MOLECULE = re.compile(r"(?=.*[Cc])(\[[^]]+]|Br|Cl|[-BCNOPSFIbcnops\d()=#$:/\\.%@+])+")


class Context(NamedTuple):
    subjects: Sequence[Subject]
    domain: Domain
    seed: int
    profiled: bool  # a profile was given, or the data has a training split
    model: Model  # the first
    data: Dataset


@dataclass(frozen=True)
class SearchSettings(Options):
    criterion: tuple[str, ...] | None = option(
        TEXTS, None, "Repeatable; the first guides the search. See below."
    )
    max_gap: float | None = option(
        NOT_NEGATIVE,
        None,
        "How far regression outputs may lie apart (0.2; 1 for testrnn; half their deviation for auto), "
        "the word error rate may rise (0), or perplexity may rise as a share (0.5).",
    )
    guided: bool | None = option(SWITCH, None, "Off, a method runs its unguided baseline.")


@dataclass(frozen=True)
class GradientSettings(SearchSettings):
    step: float | None = option(POSITIVE, None, "Step size in the data's units, such as grey levels.")
    steps: int | None = option(whole(1, 10**6), None, "The most steps for one seed.")
    linf: float | None = option(LIMIT, None, "The largest change of any one value, in the units of --step.")


def usual_linf(domain: Domain, given: float | None, default: float, flag: str = "linf") -> float:
    """A bound that lets whole numbers change."""
    if domain.kind not in (IMAGE, AUDIO) or not domain.integer:
        return default
    if given and given < 1:
        raise InputError(
            f"--{flag}={given:g} allows no change to whole numbers; it counts in "
            + ("grey levels" if domain.kind == IMAGE else "steps of the 16-bit scale")
        )
    return max(default, 1)


def one_model(context: Context, method: str) -> Subject:
    if len(context.subjects) > 1:
        raise InputError(f"{method} takes one --model, got {len(context.subjects)}")
    return context.subjects[0]


def usual_gap(subject: Subject, regression: float = 0.2) -> float | None:
    if subject.decoder:
        return 0.5 if subject.task == NEXT_TOKEN else 0.0
    return None if subject.task == CLASSES else regression


def changed_answer(context: Context, max_gap: float) -> oracles.Oracle:
    """Holds a changed input to its seed's label or, without one, to the answer to its seed."""
    subject, labelled = context.subjects[0], context.data.y is not None
    if subject.decoder is None:
        return oracles.ChangedLabel() if subject.task == CLASSES else oracles.ChangedOutput(max_gap, False)
    if subject.task != NEXT_TOKEN:
        return transcripts.WordErrors(subject.decoder, labelled, max_gap)
    if not labelled:
        raise InputError("a language model is judged by the tokens that follow; leave out --ignore_labels")
    return transcripts.Perplexity(subject.decoder, labelled, max_gap)


def embedding_table(subject: Subject) -> Float[np.ndarray, "tokens features"] | None:
    node, tokens = subject.graph.embedding, subject.graph.vocabulary
    if node is None or tokens is None or node.shape == subject.graph.shapes[node.inputs[0]]:
        return None
    weights = subject.params.get(node.owner, {})
    return np.asarray(node.op(weights, jnp.arange(tokens)[None])).reshape(tokens, -1)


def changeable_tokens(context: Context) -> Bool[np.ndarray, " tokens"]:
    usable, vocabulary = np.asarray(context.domain.usable), context.model.vocabulary
    return usable & (np.arange(len(usable)) != (vocabulary and vocabulary.space))


def corrects_spelling(context: Context) -> bool:
    """Whether the model rewrites characters, so that a typo leaves the right answer as it is."""
    reads, writes = context.model.vocabulary, context.model.output_vocabulary
    return (
        context.subjects[0].task == SEQUENCE
        and reads is not None
        and reads == writes
        and reads.space is not None
    )


def rewrites_text(context: Context) -> bool:
    """Whether the model turns a text into another, whose right answer most changes to the text change too."""
    return (
        context.domain.kind == TEXT
        and context.subjects[0].task == SEQUENCE
        and not corrects_spelling(context)
    )


def holds_molecules(context: Context) -> bool:
    vocabulary, seeds = context.model.vocabulary, context.data.take(slice(100))
    if vocabulary is None or vocabulary.unit != CHARACTERS:
        return False
    return bool(np.mean([bool(_MOLECULE.fullmatch(vocabulary.decode(x))) for x in seeds]) > 0.9)
