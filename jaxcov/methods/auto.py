"""jaxcov's own search. docs/auto.md tells how it spends its budget."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import AUDIO, BINARY, IMAGE, SERIES, TABLE, TEXT
from jaxcov.core.errors import InputError
from jaxcov.core.options import NAME, POSITIVE, SWITCH, Kind, number, one_of, option, several, whole
from jaxcov.core.plugins import MUTATION, ORACLE, choose_part
from jaxcov.data.domains.base import Inferred
from jaxcov.data.tokens.vocabulary import CHARACTERS
from jaxcov.methods.common import (
    DATA,
    SPREAD,
    Context,
    GradientSettings,
    changeable_tokens,
    check_movable,
    embedding_table,
    holds_molecules,
    rewrites_text,
    round_up,
    usual_gap,
    usual_linf,
)
from jaxcov.methods.comparing import choose_margin, choose_oracle
from jaxcov.methods.mutating import (
    SMILES,
    MutationSettings,
    bind_custom,
    has_levels,
    is_picture,
    sequence_defaults,
    sequence_mutator,
)
from jaxcov.search.auto import ascent, climbing, square, transforms
from jaxcov.search.auto.attack import Attack
from jaxcov.search.auto.discrete import OneChoice
from jaxcov.search.auto.portfolio import CUSTOM, DISCRETE, NATURAL, Portfolio
from jaxcov.search.auto.retyping import Retyping
from jaxcov.search.auto.sampling import Sampled
from jaxcov.search.auto.sensors import SENSOR_LIMITS, SensorFaults, find_smooth_channels
from jaxcov.search.gradient.step import Search
from jaxcov.search.gradient.substitution import Substitution
from jaxcov.search.mutators.audio import AUDIO_MUTATIONS
from jaxcov.search.mutators.slips import CharacterSlips, Slips, WordSlips
from jaxcov.search.mutators.synonyms import read_synonyms
from jaxcov.search.mutators.text import SYNONYM
from jaxcov.search.mutators.tokens import row_layout
from jaxcov.search.subwords.splicing import Splicing
from jaxcov.search.subwords.texts import RawTexts

GUIDE = "nc:t=0.25"
ALL, GRADIENT = "all", "gradient"

# What a gradient changes in each kind of data.
_GRADIENT_FAMILIES = {IMAGE: "pixel", AUDIO: "sample", TEXT: "token"}
_DEVIATIONS = 0.1  # the usual bound for a table or a series
_SHARES = {IMAGE: 8 / 255, AUDIO: 1 / 1000}  # the usual bounds, as shares of the range
_CHANGES = several(one_of(ALL, GRADIENT, NATURAL, DISCRETE))


@dataclass(frozen=True)
class AutoSettings(GradientSettings, MutationSettings):
    changes: str | None = option(
        Kind(_CHANGES.wanted, lambda value: ",".join(_CHANGES.parse(value))),
        None,
        f"Those that auto tries: {ALL} that keep the right answer, or some of {GRADIENT}, {NATURAL} and "
        f"{DISCRETE}, as A,B.",
    )
    gradient_linf: float | None = option(
        POSITIVE,
        None,
        "Without --linf, it bounds auto's gradient steps alone. By default 8/255 of an image's range, "
        "1/1000 of a sound's, and 0.1 standard deviations of a column or of a series' channel.",
    )
    strength: float | None = option(
        number("a number above 0, up to 3", lambda x: 0 < x <= 3),
        None,
        "Multiplies the limits of auto's natural changes to an image or a series (1).",
    )
    together: int | None = option(whole(1, 8), None, "How many of them, or of a sound's, it combines (2).")
    additions: int | None = option(whole(1, 10**6), None, "The most binary features that auto adds (20).")
    oracle: str | None = option(NAME, None, "What counts as a failure: label, or your own oracle.")
    shrink: bool | None = option(SWITCH, None, "auto moves each finding back towards its seed. On.")

    def usual_unit(self, inferred: Inferred) -> str:
        return DATA if self.linf else SPREAD

    @property
    def records_bound(self) -> bool:
        return False

    def names_change(self, change: str) -> bool:
        return change in (self.changes or "").split(",")

    def admits(self, change: str) -> bool:
        return not self.changes or self.names_change(ALL) or self.names_change(change)


def choose_guide(subject: BoundModel) -> str:
    """Returns the default criterion. A transformer's few outliers would decide any that scales a layer."""
    return "nc_raw:t=0" if subject.blocks_read else GUIDE


def _gradient_defaults(context: Context, given: AutoSettings) -> dict[str, Any] | None:
    """Returns the defaults of the gradient attack, or None where a gradient can make no fair change."""
    domain = context.domain
    if domain.kind == BINARY:
        return {"additions": 20}
    if domain.kind == TEXT:  # another token may have another meaning, so the user must ask for it
        unfair = rewrites_text(context) or holds_molecules(context) or not given.names_change(GRADIENT)
        return None if unfair or embedding_table(context.subjects[0]) is None else {}
    flag, bound = ("linf", given.linf) if given.linf else ("gradient_linf", given.gradient_linf)
    if domain.kind in _SHARES:
        usual = domain.span * _SHARES[domain.kind]
        # On a grid, rounding the bound down would cost it a whole level.
        usual = round_up(usual) if domain.kind == IMAGE and np.all(domain.integer) else float(f"{usual:.2g}")
        usual = usual_linf(domain, bound, usual, flag)
    elif bound or given.names_change(GRADIENT):
        usual = usual_linf(domain, bound, _DEVIATIONS, flag)
    elif not (domain.least_steps <= (usual := _DEVIATIONS)).any():
        return None
    return {} if given.linf else {"gradient_linf": usual}


def _edits_freely(context: Context, given: AutoSettings) -> bool:
    """Tells whether the user asks for the fuzzers' edits of a text, and not those that keep its meaning."""
    by_characters = context.model.vocabulary and context.model.vocabulary.unit == CHARACTERS
    asked = given.mutations or given.neighbours or given.edit_share or (given.synonyms and by_characters)
    return bool(asked) or holds_molecules(context)


def _can_be_rotated(context: Context, given: AutoSettings) -> bool:
    """Tells whether the inputs are pictures, which may be rotated and shifted.

    That would mix the measurements of a series, a spectrogram's bands, or a stack of frames.
    """
    domain, axes = context.domain, len(context.subjects[0].graph.input_shape)
    if domain.kind != IMAGE or domain.padding is not None or axes > 3 or domain.shape[1:] == (1, 1):
        return False
    if given.mutations or given.names_change(NATURAL) or context.subjects[0].meaning.moves:
        return True
    height, width, channels = domain.shape
    in_unit_range = bool(np.all(domain.low >= -1) and np.all(domain.high <= 1))
    is_photograph = axes == 3 and (channels == 3 or (height == width and in_unit_range))
    return is_picture(domain) and (is_photograph or has_levels(context))


def _natural_defaults(context: Context, given: AutoSettings) -> dict[str, Any] | None:
    """Returns the defaults of the natural changes, or None for data that has none."""
    kind = context.domain.kind
    if kind == TEXT and not _edits_freely(context, given):
        return {"synonyms": None, "max_edits": 0.4}
    if kind in (TEXT, AUDIO):
        own: dict[str, Any] = {"synonyms": None} if kind == TEXT else {"together": 2}
        return {"mutations": None} | own | sequence_defaults(context, given)
    if kind == SERIES and find_smooth_channels(context.domain).any():
        return {"mutations": tuple(SENSOR_LIMITS), "strength": 1.0, "together": 2}
    if _can_be_rotated(context, given):
        kinds = tuple(transforms.IMAGE_LIMITS)
        if given.linf and context.subjects[0].meaning.moves:  # which would leave a ghost of the seed
            if moving := [name for name in given.mutations or () if name in transforms.GEOMETRIC]:
                raise InputError(f"masks and boxes cannot follow a {moving[0]} that --linf clips; omit one")
            kinds = tuple(name for name in kinds if name not in transforms.GEOMETRIC)
        return {"mutations": kinds, "strength": 1.0, "together": 2}
    return None


def _lacks_gradients(context: Context) -> bool:
    return all(subject.is_black_box for subject in context.subjects)


def _make_gradient_attack(context: Context, s: Any) -> Attack:
    blind = _lacks_gradients(context)
    if context.domain.kind == BINARY:  # an addition is known to be harmless only where others are ruled out
        kind = square.RandomAdditions if blind else ascent.Additions
        return kind(s.additions, not np.all(context.domain.can_grow))
    if blind:
        return square.make_random_search(context.domain, s.linf or s.gradient_linf)
    if context.domain.kind != TEXT:
        return ascent.Ascent(s.linf or s.gradient_linf)
    table: Any = embedding_table(context.subjects[0])
    return ascent.Replacement(
        Substitution.over(table, changeable_tokens(context), np.array([0.0, 1, 1]), True, True)
    )


def _make_discrete_attack(context: Context, s: Any) -> Attack:
    choices: Any = context.choices
    origin = np.broadcast_to(context.domain.origin, context.domain.size)[choices.place]
    centred = choices._replace(target=np.where(choices.relative, choices.target, choices.target - origin))
    return OneChoice(centred, min(len(choices.place), s.steps))


def _make_slips(context: Context, s: Any) -> Slips:
    domain, vocabulary = context.domain, context.model.vocabulary
    if vocabulary and vocabulary.unit == CHARACTERS:
        padding, left = row_layout(domain, context.data.take(slice(None)))
        in_place = context.subjects[0].keeps_steps
        return CharacterSlips.over(domain, vocabulary, None if in_place else padding, left)
    return WordSlips.over(
        domain, vocabulary, read_synonyms(s.synonyms, domain, vocabulary) if s.synonyms else None
    )


def _make_transform_attack(own: transforms.Transforms, s: Any) -> Attack:
    return climbing.Transformed(own, s.linf or math.inf, min(s.together, len(own.kinds)))


def _make_natural_attack(context: Context, s: Any) -> Attack:
    if context.domain.kind == SERIES:
        for kind in s.mutations:
            choose_part(MUTATION, kind, SENSOR_LIMITS, "mutation of a series for auto")
        faults = SensorFaults.over(context.domain, s.mutations, context.data.channels or (), s.strength)
        return _make_transform_attack(faults, s)
    if context.domain.kind == IMAGE:
        for kind in s.mutations:
            choose_part(MUTATION, kind, transforms.IMAGE_LIMITS, "mutation for auto")
        return _make_transform_attack(transforms.ImageTransforms(s.mutations, s.strength), s)
    if context.domain.kind == TEXT and not _edits_freely(context, s):
        if texts := RawTexts.of(context.data):
            return Splicing.over(texts, context.subjects[0].meaning, s.synonyms, s.max_edits)
        if not (slips := _make_slips(context, s)).kinds:
            lacks = "has no token for unknown words" if context.model.vocabulary else "is unknown"
            raise InputError(
                f"the vocabulary {lacks}, so no change is known to keep a text's meaning; give --synonyms or "
                f"the vocabulary as --domain, or --changes={GRADIENT} to try any other token"
            )
        return Retyping(s.max_edits, slips)
    mutator: Any = sequence_mutator(context, s)
    if context.domain.kind == AUDIO:
        return _make_transform_attack(transforms.SoundTransforms(s.mutations or AUDIO_MUTATIONS, mutator), s)
    if s.mutations == (SMILES,):
        return climbing.Mutated(mutator, "the same molecule, spelt another way", True)
    edits = f"{', '.join(mutator.names)}; at most {s.max_edits:.0%} of a text is edited, or 2 tokens"
    return climbing.Edited(mutator, edits, bool(s.synonyms) and tuple(mutator.names) == (SYNONYM,))


def _check_bound(context: Context, given: AutoSettings) -> None:
    if given.linf and context.domain.kind in (TEXT, BINARY):
        flag = "--max_edits" if context.domain.kind == TEXT else "--additions"
        raise InputError(f"--linf bounds values that vary smoothly; for this data give {flag}")
    if given.linf == math.inf:
        raise InputError("auto bounds every change; give a finite --linf, or leave it out")
    if given.linf and given.names_change(DISCRETE):
        raise InputError(f"--linf does not bound --changes={DISCRETE}; give --gradient_linf in its place")
    if given.linf:
        check_movable(context.domain, given.linf)


def compose(context: Context, given: AutoSettings) -> tuple[Portfolio, AutoSettings]:
    """Returns the portfolio, and the settings in force."""
    if len(context.subjects) > 2:
        raise InputError(f"auto takes one --model, or two to compare, got {len(context.subjects)}")
    subject, domain = context.subjects[0], context.domain.replace(linf=given.linf or math.inf)
    _check_bound(context, given)
    gradient = _gradient_defaults(context, given) if given.admits(GRADIENT) else None
    choose_part(ORACLE, given.oracle or "label", {"label": None}, "--oracle for auto")
    named, custom = given.mutations, bind_custom(context, given.mutations) if given.admits(NATURAL) else []
    if custom:  # they are a family of their own, and the other names choose the natural changes
        own = {each.name for each in custom}
        given = dataclasses.replace(
            given, mutations=tuple(name for name in named or () if name not in own) or None
        )
    has_natural = given.admits(NATURAL) and (given.mutations or not custom)
    natural = _natural_defaults(context, given) if has_natural else None
    # Where no value can change a little, the least change that exists is all there is to try.
    only_discrete = gradient is None and natural is None and not custom and given.admits(ALL)
    discrete = (
        (only_discrete or given.names_change(DISCRETE)) and context.choices and len(context.choices.place)
    )
    if gradient is None and natural is None and not (custom or discrete):
        if domain.kind in (TABLE, SERIES) and given.admits(ALL):
            raise InputError("no feature can change: each is constant, or frozen by the rules of --domain")
        raise InputError(f"--changes={given.changes} leaves nothing to try on this data; leave it out")
    defaults: dict[str, Any] = {
        "criterion": (choose_guide(subject),),
        "max_gap": usual_gap(context, given, published=None),
        "linf": None,
        "steps": square.MOST_STEPS if _lacks_gradients(context) else 100,
        "changes": ALL,
        "guided": not subject.is_black_box,
        "shrink": True,
    }
    s = given.within(defaults | (gradient or {}) | (natural or {}))
    attacks: dict[str, Attack] = {}
    if gradient is not None:
        attacks[_GRADIENT_FAMILIES.get(domain.kind, "feature")] = _make_gradient_attack(context, s)
    if natural is not None:
        attacks[NATURAL] = _make_natural_attack(context, s)
    if custom:
        attacks[CUSTOM], s = Sampled(custom, s.linf or math.inf), dataclasses.replace(s, mutations=named)
    if discrete:
        attacks[DISCRETE] = _make_discrete_attack(context, s)
    oracle, guided = choose_oracle(context, s.max_gap or 0.0), s.guided and bool(subject.layers)
    searches = {
        family: Search(
            context.subjects,
            domain,
            choose_margin(context, attack, s.max_gap or 0.0, guided),
            attack,
            oracle,
            s.steps,
        )
        for family, attack in attacks.items()
    }
    return Portfolio(searches, not s.linf, s.shrink, context.gated or (not s.linf and len(attacks) > 1)), s
