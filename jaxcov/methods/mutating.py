"""The settings that all fuzzers share, and the mutator that suits each kind of data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.core.domain import AUDIO, IMAGE, SERIES, TABLE, TEXT, Domain
from jaxcov.core.errors import InputError, choose
from jaxcov.core.options import (
    FINITE,
    LIMIT,
    NAME,
    PATH,
    POSITIVE,
    SHARE,
    SWITCH,
    one_of,
    option,
    pair,
    several,
    whole,
)
from jaxcov.core.plugins import MUTATION, choose_part, find_plugin
from jaxcov.data.tokens.vocabulary import CHARACTERS
from jaxcov.methods.common import Context, SearchSettings, embedding_table, holds_molecules, rewrites_text
from jaxcov.search.auto.transforms import IMAGE_LIMITS
from jaxcov.search.mutators.audio import AUDIO_MUTATIONS, audio_mutator
from jaxcov.search.mutators.base import Mutator
from jaxcov.search.mutators.continuous import NORMS
from jaxcov.search.mutators.custom import BoundMutation, CustomMutator, Mutation
from jaxcov.search.mutators.images import ImageMutator
from jaxcov.search.mutators.mutations import MUTATIONS
from jaxcov.search.mutators.smiles import smiles_mutator
from jaxcov.search.mutators.synonyms import embedding_synonyms, read_synonyms
from jaxcov.search.mutators.text import TEXT_MUTATIONS, text_mutator

PAPERS = ("translation", "scale", "shear", "rotation", "contrast", "brightness", "blur", "pixels", "noise")
SMILES = "smiles"
BUILT_IN = (*MUTATIONS, *IMAGE_LIMITS, *TEXT_MUTATIONS, *AUDIO_MUTATIONS, SMILES)  # of all methods

_UNCHECKED = {"paper": (), "code": ("contrast", "brightness", "blur")}  # beside the affine ones
_CORPUS_BYTES = 2**28
_USUAL: dict[str, dict[str, Any]] = {
    TEXT: {"neighbours": 5, "edit_share": (0.01, 0.2), "max_edits": 0.4},
    AUDIO: {"snr": (20, 40), "volume": 6, "speed": 0.1},
}


@dataclass(frozen=True)
class MutationSettings(SearchSettings):
    mutations: tuple[str, ...] | None = option(
        several(NAME),
        None,
        f"For images, some of {', '.join(MUTATIONS)}; for text, of synonym, insertion, swap and deletion, "
        f"or {SMILES}; for sound, of gain, noise and speed; or your own.",
    )
    synonyms: str | None = option(
        PATH,
        None,
        "A file with a word and its synonyms on each line. By default its neighbours in the embedding.",
    )
    neighbours: int | None = option(whole(1, 64), None, "How many such neighbours a word has. By default 5.")
    edit_share: tuple[float, float] | None = option(
        pair(SHARE, repeat=True), None, "One mutation changes this share of a text, drawn from 0.01,0.2."
    )
    max_edits: float | None = option(
        SHARE, None, "A text's edit distance from its seed is at most this share of it (0.4), or 2."
    )
    snr: tuple[float, float] | None = option(
        pair(FINITE, repeat=True), None, "A sound's signal-to-noise ratio in dB, drawn from 20,40."
    )
    volume: float | None = option(POSITIVE, None, "A sound's largest gain either way, in dB (6).")
    speed: float | None = option(SHARE, None, "The largest change of a sound's speed, as a share (0.1).")


@dataclass(frozen=True)
class FuzzSettings(MutationSettings):
    mutants: int | None = option(whole(1, 256), None, "Mutants of each parent, K: 20, or 10 for testrnn.")
    corpus_size: int | None = option(
        whole(1, 2**26), None, "Mutants that the corpus holds. By default 256 MiB of them."
    )
    save_corpus: bool = option(
        SWITCH, False, "Write corpus.npz into --out: the queue, or testrnn's minimal suite."
    )
    variance: tuple[float, float] | None = option(
        pair(POSITIVE, repeat=True),
        None,
        "Of testrnn's noise and that on a series, for values that span 1, drawn from 0.005,0.02.",
    )
    norm: str | None = option(one_of(*NORMS), None, f"How --radius is measured: {', '.join(NORMS)}.")
    radius: float | None = option(
        LIMIT, None, "A test further from its seed is no finding. By default an RMS of 1/8 of the range."
    )


def corpus_size(context: Context, given: FuzzSettings) -> int:
    """Returns the default --corpus_size. An entry holds its input and a reference, as bytes for images."""
    value_bytes = 2 if context.domain.kind == IMAGE and not is_series(context, given) else 8
    return max(min(_CORPUS_BYTES // (value_bytes * context.domain.size), 2**20), 1)


def is_series(context: Context, given: MutationSettings) -> bool:
    """Tells whether the inputs are steps of measurements, to which a fuzzer adds noise."""
    domain = context.domain
    if domain.kind == SERIES:
        return True
    if domain.kind not in (IMAGE, TABLE) or not context.subjects[0].graph.recurrent:
        return False
    if domain.kind == TABLE or domain.padding is not None:
        return True
    return not given.mutations and not (is_picture(domain) and has_levels(context))


def has_levels(context: Context) -> bool:
    """Tells whether the values lie on 256 levels, as those of pictures do in any type."""
    domain = context.domain
    levels = (domain.view(context.data.take(slice(100))) - domain.low) * (255 / domain.spread)
    return bool(np.all(domain.integer) or np.abs(levels - levels.round()).max() <= 0.01)


def is_picture(domain: Domain) -> bool:
    """Tells whether the images are large enough to be turned and shifted."""
    return min(domain.shape[:2]) >= 8


def noise_defaults(context: Context, given: FuzzSettings) -> dict[str, Any]:
    domain, norm = context.domain, given.norm or "rms"
    if norm == "l2" and domain.padding is not None and not given.radius:
        raise InputError("--norm=l2 needs a --radius here, since the sequences differ in length; or use rms")
    shares = {"rms": 1 / 8, "l2": math.sqrt(domain.size) / 8, "linf": 1 / 2, "code": 0.01}
    return {"norm": norm, "radius": shares[norm] * domain.span, "variance": (0.005, 0.02)}


def bind_custom(context: Context, names: Sequence[str] | None) -> list[BoundMutation]:
    """Returns those of the mutations that users wrote."""
    own = filter(None, (find_plugin(MUTATION, name) for name in names or ()))
    bound = [BoundMutation(each.part, context.domain, each.name, context.data.shape) for each in own]
    for mutation in bound:
        mutation.require_pure()
    return bound


def needs_custom_mutator(context: Context, given: MutationSettings, *, images: bool = True) -> bool:
    """Tells whether users' mutations are given, other than beside the built-in ones for 8-bit `images`."""
    if not (custom := bind_custom(context, given.mutations)):
        return False
    domain, others = context.domain, set(given.mutations or ()) - {each.name for each in custom}
    is_image = images and domain.kind == IMAGE and domain.padding is None and domain.shape[1:] != (1, 1)
    if is_image and (others or domain.eight_bit):
        return False
    for name in sorted(others):
        choose_part(MUTATION, name, dict.fromkeys(BUILT_IN))
        raise InputError(f"this method cannot mix {name} with your own mutations here; give those alone")
    return True


def custom_defaults(context: Context, given: FuzzSettings) -> dict[str, Any]:
    """Returns the bound of repeatable mutations, if there are any."""
    repeated = [each.name for each in bind_custom(context, given.mutations) if each.mutation.repeatable]
    if repeated and context.domain.kind == TEXT:
        raise InputError(f"the mutation {repeated[0]} cannot be repeatable, since no radius bounds a text")
    bound = noise_defaults(context, given) if repeated else {}
    return {"mutations": None} | {name: bound[name] for name in bound.keys() - {"variance"}}


def custom_mutator(context: Context, s: Any) -> CustomMutator:
    return CustomMutator(bind_custom(context, s.mutations), s.radius or math.inf, s.norm or "rms")


def image_mutator(context: Context, s: Any, ranges: str) -> ImageMutator:
    domain = context.domain
    if domain.kind != IMAGE or domain.padding is not None:
        what = "padded sequences" if domain.kind == IMAGE else f"{domain.kind} features"
        raise InputError(
            f"this method mutates images, text and sound, but the data holds {what}; try dlfuzz or deepxplore"
        )
    if domain.shape[1:] == (1, 1):
        raise InputError("the rows hold pixels but do not show their arrangement; try auto or dlfuzz")
    if np.all(domain.integer) and not np.allclose(domain.spread, 255 * domain.grid):
        raise InputError(
            f"this method makes 8-bit images, but the data spans {domain.span:g}; give --bounds=0,255"
        )
    unchecked = choose("--grouping", s.grouping, _UNCHECKED)

    def is_once(kind: str) -> bool:
        mutation = choose_part(MUTATION, kind, MUTATIONS)
        return (
            not mutation.repeatable
            if isinstance(mutation, Mutation)
            else bool(mutation.affine) or kind in unchecked
        )

    once, custom = tuple(filter(is_once, s.mutations)), bind_custom(context, s.mutations)
    limits = (math.floor(round(limit, 6)) for limit in (s.alpha * domain.size, s.beta * 255))
    repeatable = tuple(kind for kind in s.mutations if kind not in once)
    kinds, moves = (once, repeatable, ranges, custom), context.subjects[0].meaning.moves
    return ImageMutator(next(limits), next(limits), s.tries, domain.shape, *kinds, moves)


def sequence_defaults(context: Context, given: MutationSettings) -> dict[str, Any]:
    """Returns defaults for text and sound. A typo would make another molecule, so molecules are respelt."""
    if not given.mutations and holds_molecules(context):
        return {"mutations": SMILES}
    if not given.mutations and rewrites_text(context):
        raise InputError(
            "this model turns a text into another, so most changes to the text change the right answer too; "
            "name the --mutations that do not, and allow for them with --max_gap"
        )
    return {} if given.mutations == (SMILES,) else _USUAL[context.domain.kind]


def sequence_mutator(context: Context, s: Any) -> Mutator:
    domain, vocabulary, subject = context.domain, context.model.vocabulary, context.subjects[0]
    if domain.kind == AUDIO:
        return audio_mutator(domain, s.mutations, s.snr, s.volume, s.speed)
    seeds = context.data.take(slice(None))
    if s.mutations == (SMILES,):
        return smiles_mutator(domain, vocabulary, seeds)
    synonyms = read_synonyms(s.synonyms, domain, vocabulary) if s.synonyms else None
    by_words = not vocabulary or vocabulary.unit != CHARACTERS
    if synonyms is None and by_words and (table := embedding_table(subject)) is not None:
        synonyms = embedding_synonyms(table, domain, vocabulary, s.neighbours, needed=seeds)
    text: dict[str, Any] = {"vocabulary": vocabulary, "seeds": seeds, "in_place": subject.keeps_steps}
    return text_mutator(domain, s.mutations, synonyms, s.edit_share, s.max_edits, **text)
