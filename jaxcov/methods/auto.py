"""jaxcov's own search. docs/auto.md tells how it spends its budget."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.data.domain import AUDIO, BINARY, IMAGE, TABLE, TEXT
from jaxcov.data.tasks import SEQUENCE
from jaxcov.errors import InputError, choose
from jaxcov.methods.common import (
    Context,
    GradientSettings,
    changeable_tokens,
    changed_answer,
    corrects_spelling,
    embedding_table,
    holds_molecules,
    one_model,
    usual_gap,
    usual_linf,
)
from jaxcov.methods.mutating import SMILES, MutationSettings, is_series, sequence_defaults, sequence_mutator
from jaxcov.options import POSITIVE, SWITCH, number, one_of, option, whole
from jaxcov.search.auto import ascent, climbing, transforms
from jaxcov.search.auto.campaign import NATURAL, Campaign
from jaxcov.search.auto.margin import Margin
from jaxcov.search.auto.tactic import Tactic
from jaxcov.search.mutators.audio import AUDIO_MUTATIONS
from jaxcov.search.step import Search
from jaxcov.search.substitution import Substitution

GUIDE = "nc:t=0.25"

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
        "1/1000 of a sound's and 1/10 of a table's spread.",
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
        rewrites = subject.task == SEQUENCE and not corrects_spelling(context)
        return None if rewrites or holds_molecules(context) or embedding_table(subject) is None else {}
    if given.linf:
        return {}
    usual = float(f"{domain.span * _FINE[domain.kind][1]:.2g}")
    return {"gradient_linf": usual_linf(domain, given.gradient_linf, usual, "gradient_linf")}


def _natural_defaults(context: Context, given: Settings) -> dict[str, Any] | None:
    """None for data that has no natural changes."""
    domain = context.domain
    if domain.kind in (TEXT, AUDIO):
        return (
            {"mutations": None}
            | ({"synonyms": None} if domain.kind == TEXT else {"together": 2})
            | sequence_defaults(context, given)
        )
    if domain.kind != IMAGE or domain.padding is not None or is_series(context, given):
        return None
    pictured = min(domain.shape[:2]) >= 8 or given.mutations  # or else it is a series of few measurements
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
    return climbing.Edited(mutator, edits)


def compose(context: Context, given: Settings) -> tuple[Campaign, Settings]:
    """The campaign, and the settings in force."""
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
        "max_gap": usual_gap(subject),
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
