"""The attacks that DeepStellar's detector is tested on.

FGSM (Goodfellow et al., 2015), BIM (Kurakin et al., 2017), DeepFool (Moosavi-Dezfooli et al., 2016), and
Carlini and Wagner's attack on speech (2018).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.core.domain import AUDIO, BINARY, TEXT
from jaxcov.core.errors import InputError
from jaxcov.core.options import NOT_NEGATIVE, option, whole
from jaxcov.core.options import TEXT as ANY_TEXT
from jaxcov.data.tokens.vocabulary import WORDS
from jaxcov.methods.common import (
    Context,
    GradientSettings,
    changed_answer,
    require_one_model,
    usual_gap,
    usual_linf,
)
from jaxcov.search.gradient import attacks
from jaxcov.search.gradient.driver import GradientSearch
from jaxcov.search.gradient.objectives import Objective
from jaxcov.search.gradient.update_rules import UpdateRule
from jaxcov.search.transcripts import ReachedPhrase

NAMES = ("fgsm", "bim", "deepfool", "cw")


@dataclass(frozen=True)
class AttackSettings(GradientSettings):
    overshoot: float | None = option(NOT_NEGATIVE, None, "deepfool goes this share past the boundary (0.02).")
    rivals: int | None = option(whole(1), None, "How many of the next classes deepfool weighs (9).")
    phrase: str | None = option(
        ANY_TEXT, None, "What cw makes a recogniser write. By default another seed's label."
    )
    successes: int | None = option(whole(1), None, "cw lowers its cap until it has succeeded this often (8).")
    l2_weight: float | None = option(NOT_NEGATIVE, None, "cw adds this times the change's mean square (0).")


def _defaults(method: str, context: Context, given: AttackSettings) -> dict[str, Any]:
    domain, span = context.domain, context.domain.span
    if method == "deepfool":
        return {"steps": 50, "linf": usual_linf(domain, given.linf, span / 4), "overshoot": 0.02, "rivals": 9}
    if method == "cw":
        # On the 16-bit scale a cap of 2,000 and a rate of 100.
        cap = usual_linf(domain, given.linf, span * 2000 / 65535 if domain.kind == AUDIO else span / 8)
        return {"steps": 1000, "linf": cap, "step": (given.linf or cap) / 20, "successes": 8, "l2_weight": 0}
    linf = usual_linf(domain, given.linf, given.linf or span / (1000 if domain.kind == AUDIO else 20))
    return {"linf": linf} | ({"steps": 10, "step": linf / 5} if method == "bim" else {})


def _encode_phrase(context: Context, text: str | None) -> np.ndarray | None:
    if text is None:
        return None
    vocabulary = context.model.output_vocabulary
    known = {str(n): n for n in range(context.model.graph.nodes[-1].shape[-1])}
    known = vocabulary.numbers if vocabulary else known
    parts = list(" ".join(text.split())) if vocabulary and vocabulary.unit != WORDS else text.split()
    tokens = [
        next((known[form] for form in (part, part.lower(), part.upper()) if form in known), -1)
        for part in parts
    ]
    if -1 in tokens or not tokens:
        fault = f"holds {parts[tokens.index(-1)]!r}, which the model never writes" if tokens else "is empty"
        raise InputError(f"--phrase {fault}")
    return np.array(tokens, np.int32)


def compose(method: str, context: Context, given: AttackSettings) -> tuple[GradientSearch, AttackSettings]:
    """Returns the search, and the settings in force."""
    subject, domain = require_one_model(context, method), context.domain
    if domain.kind in (TEXT, BINARY):
        raise InputError(
            f"{method} needs values that vary smoothly; try {'rnntest' if domain.kind == TEXT else 'dlfuzz'}"
        )
    if method == "deepfool" and not subject.meaning.single_class:
        raise InputError("deepfool needs a classifier; try bim")
    decoder = subject.decoder if method == "cw" else None  # cw makes such a model write a phrase
    defaults = {
        "criterion": "nc:t=0.5",
        **({"phrase": None} if decoder else {"max_gap": usual_gap(context, given)}),
    }
    s = given.within(defaults | _defaults(method, context, given))
    objective: Objective = attacks.Loss(subject.meaning)
    update_rule: UpdateRule = attacks.Sign(s.step or s.linf, s.linf)
    oracle = changed_answer(context, s.max_gap or 0)
    if method == "deepfool":
        objective = attacks.Gaps(min(s.rivals, subject.classes - 1))
        update_rule = attacks.NearestBoundary(1 + s.overshoot, s.linf)
    if method == "cw":
        update_rule = attacks.ShrinkingCap(s.step, s.linf, s.successes, s.l2_weight)
    if decoder:
        objective = attacks.TowardsPhrase(decoder)
        oracle = ReachedPhrase(decoder, context.data.y is not None, _encode_phrase(context, s.phrase))
    return GradientSearch(
        [subject], domain.replace(linf=s.linf), objective, update_rule, oracle, s.steps or 1
    ), s
