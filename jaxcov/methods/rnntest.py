"""RNN-Test (Guo, Zhao, Han, Jiang and Sun, arXiv 1911.06155): gradient search on recurrent states.

docs/rnntest.md lists where this departs from the paper and from its programs, and why.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.core.domain import AUDIO, TEXT
from jaxcov.core.errors import InputError
from jaxcov.core.options import NAME, NOT_NEGATIVE, POSITIVE, SWITCH, Kind, one_of, option, whole
from jaxcov.coverage.recurrent.steps import choose_directions
from jaxcov.coverage.registry import CRITERIA, blaming, parse_criterion
from jaxcov.methods.common import (
    Context,
    GradientSettings,
    changeable_tokens,
    changed_answer,
    corrects_spelling,
    embedding_table,
    holds_molecules,
    require_one_model,
    rewrites_text,
    usual_gap,
    usual_linf,
)
from jaxcov.search.gradient.attacks import Noise, RawGradient
from jaxcov.search.gradient.constraints import Constraint
from jaxcov.search.gradient.driver import GradientSearch
from jaxcov.search.gradient.states import GUIDES, ORIENTATIONS, StateObjective
from jaxcov.search.gradient.substitution import Substitution
from jaxcov.search.gradient.update_rules import UpdateRule
from jaxcov.search.transcripts import LostCorrection

_CORRECTION = "lost_correction"


def _parse_scales(value: Any) -> tuple[float, ...]:
    first, stride, last = value.split(",") if isinstance(value, str) else value
    return NOT_NEGATIVE.parse(first), POSITIVE.parse(stride), POSITIVE.parse(last)


@dataclass(frozen=True)
class RNNTestSettings(GradientSettings):
    orientation: str | None = option(
        one_of(*ORIENTATIONS), None, f"What rnntest ascends: {', '.join(ORIENTATIONS)}. By default the first."
    )
    state_weight: float | None = option(
        NOT_NEGATIVE, None, "The weight λ of its coverage term, which the first --criterion gives (1)."
    )
    states: int | None = option(whole(1, 10**4), None, "How many states that term moves (10).")
    uncovered: bool | None = option(SWITCH, None, "It moves uncovered states only. On, unlike the programs.")
    retry: bool | None = option(SWITCH, None, "It tries a text's other tokens if the first fails. On.")
    scales: tuple[float, ...] | None = option(
        Kind("FIRST,STRIDE,LAST", _parse_scales),
        None,
        "Of the first try: 0,5,65 for words, 1,2,199 for characters.",
    )
    raw_gradient: bool | None = option(SWITCH, None, "--step multiplies the gradient without normalising it.")
    oracle: str | None = option(NAME, None, f"label or {_CORRECTION}.")


def _defaults(context: Context, given: RNNTestSettings) -> dict[str, Any]:
    subject, domain, model = context.subjects[0], context.domain, context.model
    lstm = all(layer.cell == "lstm" for layer in choose_directions(subject, None, every=True))
    corrects = corrects_spelling(context)
    rewrites = rewrites_text(context)
    if not given.oracle and (rewrites or holds_molecules(context)):
        raise InputError(
            f"another token changes the right answer for {'this model' if rewrites else 'a molecule'}; to "
            "search all the same, give --oracle=label and a --max_gap that allows for that"
        )
    oracle = given.oracle or (_CORRECTION if corrects else "label")
    if oracle != "label" and not (corrects and oracle == _CORRECTION):
        raise InputError(f"--oracle takes label or, for a spell checker, {_CORRECTION}; got {oracle!r}")
    criteria = ("hidden_state", "cell_state") if lstm else ("hidden_state",)
    defaults: dict[str, Any] = {"criterion": criteria, "guided": True, "oracle": oracle}
    defaults |= {"max_gap": usual_gap(context, given)} if oracle == "label" else {}
    if guided := given.guided is not False:
        defaults |= {"orientation": ORIENTATIONS[0], "state_weight": 1.0, "states": 10, "uncovered": True}
    if domain.kind == TEXT:
        characters = model.vocabulary and model.vocabulary.space is not None
        scales = {"scales": (1, 2, 199) if characters else (0, 5, 65)} if guided else {}
        return defaults | {"retry": True, "steps": 50} | scales
    span = domain.span / 64 if domain.kind == AUDIO else domain.span  # speech fills little of its range
    steps = {"steps": 100, "step": span / 64, "linf": usual_linf(domain, given.linf, span / 8)}
    return defaults | steps | ({"raw_gradient": False} if guided else {})


def _bind_guide(context: Context, s: Any) -> tuple[Any, str]:
    if not s.state_weight:
        if s.orientation == "none":
            raise InputError(
                "--orientation=none with --state_weight=0 leaves nothing to ascend; try --noguided"
            )
        return None, ""
    criterion = parse_criterion(s.criterion[0])
    with blaming(s.criterion[0]):
        if not (named := [name for name in GUIDES if CRITERIA[name] is type(criterion)]):
            raise InputError(
                f"it cannot guide rnntest; give one of {', '.join(GUIDES)} first, or --state_weight=0"
            )
        return criterion.bound(context.subjects[0]), named[0]


def compose(context: Context, given: RNNTestSettings) -> tuple[GradientSearch, RNNTestSettings]:
    """Returns the search, and the settings in force."""
    subject, domain = require_one_model(context, "rnntest"), context.domain
    defaults = _defaults(context, given)
    s = given.within(defaults)
    layers, (criterion, guide) = choose_directions(subject, None, every=True), _bind_guide(context, s)
    corrector = None
    if s.oracle == _CORRECTION and subject.decoder:
        corrector = LostCorrection(subject.decoder, context.data.y is not None)

    changeable = None
    update_rule: UpdateRule
    if domain.kind == TEXT:
        if (table := embedding_table(subject)) is None:
            raise InputError("rnntest changes tokens by their embeddings, and finds none in this model")
        changeable = changeable_tokens(context)
        update_rule = Substitution.over(
            table, changeable, np.array(s.scales or (0, 1, 1), float), s.retry, s.guided
        )
    else:
        update_rule = (Noise if not s.guided else RawGradient if s.raw_gradient else Constraint)(
            s.step, s.linf
        )
    count = 1 if guide in ("unrolled", "") else min(s.states, criterion.neurons)
    objective = StateObjective(
        s.state_weight or 0.0,
        criterion,
        changeable,
        corrector,
        s.orientation or "none",
        guide,
        count,
        bool(s.uncovered),
        tuple(layer.name for layer in layers),
        domain.size if domain.kind == TEXT else layers[0].steps,
        subject.meaning,
        subject.decoder,
        bool(s.retry),
    )
    oracle = corrector or changed_answer(context, s.max_gap)
    return GradientSearch(
        [subject],
        domain.replace(linf=s.linf or math.inf),
        objective,
        update_rule,
        oracle,
        s.steps,
        every_test=True,
    ), s
