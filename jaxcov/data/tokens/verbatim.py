"""Holds texts character by character, for a black box that takes them as they are written."""

from typing import Any

import numpy as np
from jaxtyping import Int

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.tokens.corpus import Texts
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary

_PADDING = "<padding 0>"  # which marks such a vocabulary in a saved run too
_ROOM = 8  # typos may lengthen the longest text by one part in so many


def is_verbatim(vocabulary: Vocabulary | None) -> bool:
    return vocabulary is not None and vocabulary.tokens[0] == _PADDING


def spell_out(texts: Texts, wanted: InputSpec) -> Dataset:
    """Returns the texts as rows of characters, from which each can be restored exactly."""
    if wanted.domain or texts.seconds:
        fault = "leave out --domain" if wanted.domain else "give it pairs as one text each"
        raise InputError(f"a black box takes each text as it is written; {fault}")
    if "" in texts.inputs:
        raise InputError(f"{texts.describe_row(texts.inputs.index(''))} has no text")
    signs = {" "}.union(*texts.inputs)
    signs |= {other for sign in signs if len(other := sign.swapcase()) == 1}
    vocabulary = Vocabulary((_PADDING, *sorted(signs)), CHARACTERS, padding=0)
    longest = max(map(len, texts.inputs))
    x = np.zeros((len(texts.inputs), longest + longest // _ROOM + 2), np.int32)
    for row, text in zip(x, texts.inputs, strict=True):
        row[: len(text)] = [vocabulary.numbers[sign] for sign in text]
    return Dataset(
        x,
        texts.y,
        source=texts.source,
        options=texts.options,
        classes=texts.classes,
        classes_sorted=bool(texts.classes) and texts.y is not None and texts.y.dtype.kind in "OUST",
        lines=None if texts.lines is None else np.asarray(texts.lines),
        vocabulary=vocabulary,
        texts=texts._replace(wanted=wanted),
    )


def restore_texts(vocabulary: Vocabulary, x: Int[np.ndarray, "b length"]) -> list[str]:
    signs = np.array(["", *vocabulary.tokens[1:]], object)
    return list(map("".join, signs[x].tolist()))


def tabulate_texts(data: Dataset, findings: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns the columns `text` and `seed_text` of findings, if the data is held verbatim."""
    if data.vocabulary is None or not is_verbatim(data.vocabulary):
        return {}
    rows = {"text": findings["x"], "seed_text": data.take(findings["seed_row"] - data.first_row)}
    return {name: np.array(restore_texts(data.vocabulary, x), str) for name, x in rows.items()}
