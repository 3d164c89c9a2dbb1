"""Spells the settings in a message as flags on the command line, and as keywords in Python.

The source writes every message with flags, and it is respelt when it is shown.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import is_typeddict

from jaxcov.core import keywords

_TYPES = {
    name: hint
    for group in filter(is_typeddict, vars(keywords).values())
    for name, hint in group.__annotations__.items()
}
_SWITCHES = {name for name, hint in _TYPES.items() if hint == bool | None}
_PARAMETERS = {"model", "against", "data", "out", "command", "cluster", "adversarial", "mutant"}
# The values of these hold no space, so it is known where they end and they can be quoted.
_QUOTED = {name for name, hint in _TYPES.items() if "Literal" in str(hint)} | {
    *("method", "task", "criterion", "oracle", "constraint", "scheduler", "changes", "strategy"),
    *("neuron_choice", "cluster", "rows", "profile_rows"),
}

_IN_QUOTES = r"""(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|`[^`\n]*`)(?!\w)"""
_END = r"(?=[,.;:)]*(?:\s|$))"
_FLAG = rf"""(?<![^\s(])--(?P<name>\w+)(?:=(?P<value>[^\s'"]*?{_END})?| (?=')|{_END})"""
_LIST = re.compile(r"(?:-?[\d.]+(?:e[-+]\d+)?|[A-Z]+)(?:,(?:-?[\d.]+(?:e[-+]\d+)?|[A-Z]+))+")

_verbatim: set[str] = set()
_commands: list[None] = []  # one entry for each command that is running, on any thread


@contextlib.contextmanager
def command_line() -> Iterator[None]:
    """Leaves the flags of all messages as they are, until the block ends."""
    _commands.append(None)
    try:
        yield
    finally:
        _commands.pop()


def keep_verbatim(text: str) -> None:
    """Notes a user's path or value, so that no part of it is taken for a flag when a message repeats it."""
    if re.search(_FLAG, text):
        _verbatim.add(text)


def spell_setting(name: str) -> str:
    """Returns a setting's name as the caller types it."""
    return f"--{name}" if _commands else f"{name}="


def _write_keyword(match: re.Match[str], renamed: Mapping[str, str]) -> str:
    name, value = match["name"], match["value"]
    if name not in _TYPES and name.removeprefix("no") in _SWITCHES:
        return f"{name[2:]}=False"
    if name not in _TYPES and name not in _PARAMETERS:
        return match[0]
    if name in _SWITCHES and "=" not in match[0]:
        value = "True"
    elif value and name in _QUOTED and not value.isdecimal():
        value = repr(value)
    elif value and _LIST.fullmatch(value):
        value = f"({value.replace(',', ', ')})"
    return f"{renamed.get(name, name)}={value or ''}"


def respell(message: str, renamed: Mapping[str, str] | None = None) -> str:
    """Returns the message with keywords in place of jaxcov's flags, unless a command is running.

    Quoted text and what `keep_verbatim` has seen stay as they are. `renamed` maps a flag to its keyword,
    where the two differ.

    >>> respell("'a --rows b' is odd; give --task=classes, --bounds=0,1 or --noheader, or fewer --rows.")
    "'a --rows b' is odd; give task='classes', bounds=(0, 1) or header=False, or fewer rows=."
    """
    if _commands or "--" not in message:
        return message
    users = "|".join([*map(re.escape, sorted(_verbatim, key=len, reverse=True)), _IN_QUOTES])
    kept = [range(*match.span()) for match in re.finditer(users, message)]

    def replace(match: re.Match[str]) -> str:
        is_kept = any(match.start() in span for span in kept)
        return match[0] if is_kept else _write_keyword(match, renamed or {})

    return re.sub(_FLAG, replace, message)
