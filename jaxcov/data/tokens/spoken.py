"""Spells a written transcript as a model of speech can."""

import unicodedata
from collections.abc import Sequence

from jaxcov.data.tokens.vocabulary import Vocabulary


def drop_punctuation(transcripts: Sequence[str], alphabet: Vocabulary) -> list[str]:
    """Removes the punctuation that the alphabet lacks, which would count as errors. A dash parts words."""
    if alphabet.space is None:
        return list(transcripts)

    def respell(sign: str) -> str:
        kind = unicodedata.category(sign)
        if sign in alphabet.numbers or kind[0] != "P":
            return sign
        return "'" if sign == "\u2019" and "'" in alphabet.numbers else " " if kind == "Pd" else ""

    spelt = ("".join(map(respell, text)) for text in transcripts)
    return [" ".join(word for word in text.split() if word != "'") for text in spelt]
