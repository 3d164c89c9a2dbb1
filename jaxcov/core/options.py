"""Settings declared once, as dataclass fields, for the Python API, the flags and a run's record."""

import dataclasses
import difflib
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

from jaxcov.core.errors import InputError
from jaxcov.core.files import as_path
from jaxcov.core.spelling import keep_verbatim, spell_setting


class Kind(NamedTuple):
    """The values that a setting takes."""

    wanted: str  # in words, for an error
    parse: Callable[[Any], Any]  # reads a Python value or a flag's text, and raises ValueError
    hint: str = "Any"  # the type of the Python values, as `core/keywords.py` writes it


def _require(condition: bool, value: Any) -> Any:
    if not condition:
        raise ValueError
    return value


def whole(least: int, most: int | None = None) -> Kind:
    """Returns the kind of the whole numbers from `least` to `most`, or to the largest of 64 bits."""

    def parse(value: Any) -> int:
        _require(isinstance(value, str | numbers.Integral), value)
        return _require(least <= int(value) <= (2**63 - 1 if most is None else most), int(value))

    return Kind(f"a whole number from {least}" + ("" if most is None else f" to {most:,}"), parse, "int")


def number(wanted: str, allowed: Callable[[float], bool]) -> Kind:
    return Kind(wanted, lambda value: _require(allowed(float(value)), float(value)), "float")


def _split(value: Any, separators: str = "[,x×:]") -> list[Any]:
    parts = re.split(separators, value) if isinstance(value, str) else value
    return list(parts) if isinstance(parts, Iterable) else [parts]


def pair(kind: Kind, *, repeat: bool = False) -> Kind:
    """Returns the kind of two values, typed as A,B. With `repeat`, one value stands for both."""

    def parse(value: Any) -> tuple[Any, ...]:
        parts = _split(value)
        parts = parts * 2 if repeat and len(parts) == 1 else parts
        return _require(len(parts) == 2, tuple(map(kind.parse, parts)))

    if repeat:
        return Kind(
            f"one or two values A,B, each {kind.wanted}", parse, f"{kind.hint} | Sequence[{kind.hint}]"
        )
    return Kind(f"two values A,B, each {kind.wanted}", parse, f"Sequence[{kind.hint}]")


def several(kind: Kind, *, repeats: bool = False) -> Kind:
    """Returns the kind of a list, typed as A,B,C. Each value counts once, unless the list keeps `repeats`."""

    def parse(value: Any) -> tuple[Any, ...]:
        parts = (part.strip() if isinstance(part, str) else part for part in _split(value, ","))
        values = tuple(map(kind.parse, parts))
        return _require(bool(values), values if repeats else tuple(dict.fromkeys(values)))

    each = "str" if kind.hint.startswith("Literal") else kind.hint  # "a,b" is no literal
    return Kind(f"one or more values A,B, each {kind.wanted}", parse, f"{each} | Sequence[{each}]")


def one_of(*choices: str | int) -> Kind:
    """Returns the kind of a choice among names, in any letter case, or among numbers."""
    names = list(map(str, choices))
    wanted = ", ".join(name if name[0].isalnum() else repr(name) for name in names)
    return Kind(
        f"one of {wanted}",
        lambda value: choices[names.index(str(value).lower())],
        f"Literal{json.dumps(choices)}",
    )


_LARGEST = 1e15  # leaves a product of settings room in float32

FINITE = number("a number within ±1e15", lambda x: abs(x) <= _LARGEST)
POSITIVE = number("a number above 0, up to 1e15", lambda x: 0 < x <= _LARGEST)
NOT_NEGATIVE = number("a number from 0 to 1e15", lambda x: 0 <= x <= _LARGEST)
LIMIT = number("a number above 0, up to 1e15, or inf", lambda x: 0 < x <= _LARGEST or x == math.inf)
SHARE = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
PART = number("a number above 0, up to 1", lambda x: 0 < x <= 1)
SEED = whole(0, 2**32 - 1)
SHAPE = Kind("sizes such as 3,224,224", lambda value: tuple(map(whole(1, 2**31).parse, _split(value))))
TEXT = Kind("text", os.fspath, "str | PathLike[str]")
PATH = Kind("a path", lambda path: str(as_path(path).absolute()), TEXT.hint)
NAME = Kind("a name", lambda value: TEXT.parse(value).lower(), "str")
SWITCH = Kind("true or false", lambda value: _require(value in (True, False), bool(value)), "bool")
TEXTS = Kind(
    "one text or more",
    lambda value: (value,) if isinstance(value, str) else _require(len(value) > 0, tuple(map(str, value))),
    "str | Sequence[str]",
)


def option(kind: Kind, default: Any, help: str) -> Any:
    """Declares a setting, which becomes a flag, a keyword and a line of a run's record."""
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help})


@dataclasses.dataclass(frozen=True)
class Options:
    """A group of settings, parsed and checked when it is made. None stands for the default."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            kind, value = field.metadata["kind"], getattr(self, field.name)
            if isinstance(value, str):
                keep_verbatim(value)
            try:
                object.__setattr__(self, field.name, field.default if value is None else kind.parse(value))
            except (TypeError, ValueError):
                raise InputError(f"{spell_setting(field.name)} takes {kind.wanted}, got {value!r}") from None

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def kind(cls, name: str) -> Kind:
        return cls.__dataclass_fields__[name].metadata["kind"]

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> Self:
        """Makes this group from settings that may hold other groups' too."""
        return cls(**{name: settings[name] for name in cls.names() if name in settings})

    def within(self, defaults: Mapping[str, Any]) -> Any:
        """Returns the settings that `defaults` names, as given or else by default. Others have no effect."""
        return type(self)(**{**defaults, **{name: v for name, v in self.given().items() if name in defaults}})

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.names() if getattr(self, name) is not None}


def refuse_unknown(settings: Iterable[str], *groups: type[Options]) -> None:
    known = [name for group in groups for name in group.names()]
    for name in settings:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise InputError(f"unknown setting {name!r}; {hint}")
