"""jaxcov's own search. docs/auto.md tells how it spends its budget."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxcov.data.dataset import evenly_spaced
from jaxcov.data.domain import AUDIO, BINARY, IMAGE, TABLE, TEXT, Batch
from jaxcov.data.inference import column_deviations
from jaxcov.data.tasks import REGRESSION
from jaxcov.devices.compiling import on_device
from jaxcov.errors import InputError, choose
from jaxcov.methods.common import (
    Context,
    GradientSettings,
    changeable_tokens,
    changed_answer,
    embedding_table,
    holds_molecules,
    one_model,
    rewrites_text,
    usual_gap,
    usual_linf,
)
from jaxcov.methods.mutating import (
    SMILES,
    MutationSettings,
    looks_like_pictures,
    sequence_defaults,
    sequence_mutator,
)
from jaxcov.models.subject import Subject
from jaxcov.options import POSITIVE, SWITCH, number, one_of, option, whole
from jaxcov.search.auto import ascent, climbing, transforms
from jaxcov.search.auto.campaign import NATURAL, Campaign
from jaxcov.search.auto.margin import Margin
from jaxcov.search.auto.tactic import Tactic
from jaxcov.search.mutators.audio import AUDIO_MUTATIONS
from jaxcov.search.mutators.text import INSERTION, SYNONYM
from jaxcov.search.step import Search
from jaxcov.search.substitution import Substitution

GUIDE = "nc:t=0.25"

_SAMPLE = 32  # seeds whose outputs set the default --max_gap
# What a gradient changes in each kind of data, and its usual bound as a share of the span.
_FINE = {
    IMAGE: ("pixel", 8 / 255),
    AUDIO: ("sample", 1 / 1000),
    TABLE: ("feature", 1 / 10),
    BINARY: ("feature", 1),
    TEXT: ("token", 1),
}


@dataclass(frozen=True)
class Settings(GradientSettings, MutationSettings):
    changes: str | None = option(
        one_of("all", "gradient", NATURAL), None, f"Those that auto tries: all, gradient or {NATURAL}."
    )
    gradient_linf: float | None = option(
        POSITIVE,
        None,
        "Without --linf, it bounds auto's gradient steps alone. By default 8/255 of an image's range, "
        "1/1000 of a sound's and 1/10 of each column's deviation.",
    )
    strength: float | None = option(
        number("a number above 0, up to 3", lambda x: 0 < x <= 3),
        None,
        "Multiplies the limits of auto's natural changes to an image (1).",
    )
    together: int | None = option(whole(1, 8), None, "How many of them, or of a sound's, it combines (2).")
    additions: int | None = option(whole(1, 10**6), None, "The most binary features that auto adds (20).")
    shrink: bool | None = option(SWITCH, None, "auto moves each finding back towards its seed. On.")


def _gradient_defaults(context: Context, given: Settings) -> dict[str, Any] | None:
    """None where a gradient can make no fair change."""
    subject, domain = context.subjects[0], context.domain
    if domain.kind == BINARY:
        return {"additions": 20}
    if domain.kind == TEXT:
        unfair = rewrites_text(context) or holds_molecules(context)
        return None if unfair or embedding_table(subject) is None else {}
    usual, least = float(f"{domain.span * _FINE[domain.kind][1]:.2g}"), ascent.least_steps(domain)
    if not len(least):
        raise InputError("the rules of --domain let no feature change")
    flag, bound = ("linf", given.linf) if given.linf else ("gradient_linf", given.gradient_linf)
    usual = usual_linf(domain, bound, usual, flag)
    enough = math.ceil(np.quantile(least, 0.5, method="higher") * 100) / 100  # for half of the features
    if bound and bound < least.min():
        raise InputError(f"--{flag}={bound:g} lets no whole number change; try --{flag}={enough:g}")
    return {} if given.linf else {"gradient_linf": enough if usual < least.min() else usual}


def _natural_defaults(context: Context, given: Settings) -> dict[str, Any] | None:
    """None for data that has no natural changes."""
    domain = context.domain
    if domain.kind in (TEXT, AUDIO):
        return (
            {"mutations": None}
            | ({"synonyms": None} if domain.kind == TEXT else {"together": 2})
            | sequence_defaults(context, given)
        )
    axes = len(context.subjects[0].graph.input_shape)
    # Turning a series would mix its measurements, and turning a stack of frames would mix those.
    pictured = domain.kind == IMAGE and domain.padding is None and axes <= 3
    pictured = pictured and bool(given.mutations or looks_like_pictures(context, any_values=axes == 3))
    return {"mutations": tuple(transforms.IMAGE_LIMITS), "strength": 1.0, "together": 2} if pictured else None


def _gradient(context: Context, s: Any) -> Tactic:
    if context.domain.kind == BINARY:
        return ascent.Additions(s.additions)
    if context.domain.kind != TEXT:
        return ascent.Ascent(s.linf or s.gradient_linf)
    table: Any = embedding_table(context.subjects[0])
    return ascent.Replacement(
        Substitution.over(table, changeable_tokens(context), np.array([0.0, 1, 1]), True, True)
    )


def _transformed(own: transforms.Transforms, s: Any) -> Tactic:
    return climbing.Transformed(own, s.linf or math.inf, min(s.together, len(own.kinds)))


def _natural(context: Context, s: Any) -> Tactic:
    if context.domain.kind == IMAGE:
        for kind in s.mutations:
            choose("mutation for auto", kind, transforms.IMAGE_LIMITS)
        return _transformed(transforms.ImageTransforms(s.mutations, s.strength), s)
    mutator: Any = sequence_mutator(context, s)
    if context.domain.kind == AUDIO:
        return _transformed(transforms.SoundTransforms(s.mutations or AUDIO_MUTATIONS, mutator), s)
    if s.mutations == (SMILES,):
        return climbing.Edited(mutator, "the same molecule, spelt another way")
    edits = f"{', '.join(mutator.names)}; at most {s.max_edits:.0%} of a text is edited, or 2 tokens"
    guessed = not s.synonyms and not mutator.typos and {SYNONYM, INSERTION} & set(mutator.names)
    return climbing.Edited(
        mutator, edits + "; without --synonyms a new word may even be an opposite" * bool(guessed)
    )


def _in_deviations(context: Context) -> Context:
    """A bound that the user did not give cannot count in one unit for columns of many scales."""
    if context.domain.kind != TABLE or np.any(context.domain.unit != 1):
        return context
    deviations = column_deviations(context.data)
    return context._replace(
        domain=context.domain.replace(unit=np.where(deviations > 0, deviations, 1), span=1.0)
    )


@jax.jit
def _outputs(subject: Subject, x: Batch) -> Float[Array, "b outputs"]:
    return subject(x).output


def _usual_gap(context: Context) -> float | None:
    """Half the deviation of the widest output over the seeds, since a quantity may have any scale."""
    rows = context.data.take(evenly_spaced(len(context.data), _SAMPLE))
    outputs = np.asarray(_outputs(on_device(context.subjects[0]), context.domain.view(rows)), float)
    outputs = outputs[np.isfinite(outputs).all(axis=1)]
    spread = outputs.std(axis=0).max() if len(outputs) > 1 else 0
    return float(f"{spread / 2:.2g}") or usual_gap(context.subjects[0])


def compose(context: Context, given: Settings) -> tuple[Campaign, Settings]:
    """The campaign, and the settings in force."""
    context = context if given.linf else _in_deviations(context)
    subject, domain = one_model(context, "auto"), context.domain
    if given.linf and domain.kind in (TEXT, BINARY):
        flag = "--max_edits" if domain.kind == TEXT else "--additions"
        raise InputError(f"--linf bounds values that vary smoothly; for this data give {flag}")
    if given.linf == math.inf:
        raise InputError("auto bounds every change; give a finite --linf, or leave it out")
    usual_linf(domain, given.linf, 1)
    fine = _gradient_defaults(context, given) if given.changes != NATURAL else None
    natural = _natural_defaults(context, given) if given.changes != "gradient" else None
    if fine is None and natural is None:
        raise InputError(f"--changes={given.changes} leaves nothing to try on this data; leave it out")
    defaults: dict[str, Any] = {
        "criterion": (GUIDE,),
        "max_gap": _usual_gap(context)
        if given.max_gap is None and subject.task == REGRESSION
        else usual_gap(subject),
        "linf": None,
        "steps": 100,
    }
    defaults |= {"changes": "all", "guided": True, "shrink": True}
    s = given.within(defaults | (fine or {}) | (natural or {}))
    tactics = {} if fine is None else {_FINE[domain.kind][0]: _gradient(context, s)}
    tactics |= {} if natural is None else {NATURAL: _natural(context, s)}
    oracle, guided = changed_answer(context, s.max_gap or 0.0), s.guided and bool(subject.layers)
    searches = {
        family: Search(
            [subject],
            domain,
            Margin(s.max_gap or 0.0, subject.decoder, guided and not tactic.blind),
            tactic,
            oracle,
            s.steps,
        )
        for family, tactic in tactics.items()
    }
    return Campaign(searches, not s.linf, s.shrink), s
