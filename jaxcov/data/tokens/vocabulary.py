"""The tokens that a model reads or writes, by number."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

WORDS, CHARACTERS, SUBWORDS = "words", "characters", "subwords"
MAX_TOKENS = 2**24

ROLES = {
    "padding": ("pad", "padding"),
    "unknown": ("unk", "unknown", "oov"),
    "start": ("s", "bos", "sos", "start", "go", "cls"),
    "end": ("eos", "/s", "end", "stop", "sep"),
    "blank": ("blank", "blk", "ctc"),
    "unused": ("unused", "mask"),
}
_ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
# In square brackets [S] is sulphur, and _go may be a word.
_MARKED = re.compile(r"(?i:<(/?[a-z]+) ?\d*>|\[([a-z]{3,})\d*\]|__([a-z]+)__)|_([A-Z]+)|(PAD|UNK|OOV|EOS)")


def role_of(token: str) -> str | None:
    """Returns what a token stands for, if it is spelt as a special one."""
    match = _MARKED.fullmatch(token)
    return _ROLE_OF.get(match[match.lastindex or 0].lower()) if match else None if token else "padding"


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...] = field(repr=False)
    unit: str = WORDS
    padding: int | None = None
    unknown: int | None = None
    start: int | None = None
    end: int | None = None
    blank: int | None = None  # CTC's

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    @property
    def words(self) -> tuple[str, ...]:
        """Each token as a reader sees it."""
        return self.tokens

    @property
    def special(self) -> set[int]:
        """The tokens that are no text."""
        return {n for n in (self.padding, self.unknown, self.start, self.end, self.blank) if n is not None}

    @property
    def space(self) -> int | None:
        """The token between two words, if a token is a character."""
        return self.numbers.get(" ") if self.unit == CHARACTERS else None

    def spelt(self, numbers: Iterable[int]) -> list[str]:
        """Returns the tokens of these numbers, without padding."""
        return [self.tokens[n] for n in map(int, numbers) if n >= 0 and n != self.padding]

    def decode(self, numbers: Iterable[int]) -> str:
        return (" " if self.unit == WORDS else "").join(self.spelt(numbers))
