"""The tokens that a model reads or writes, by number."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

WORDS, CHARACTERS = "words", "characters"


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
