"""Keeps the advice in an error to the flags of the command that prints it.

The lower layers word an error once for all commands. `replay`, for one, takes the settings of its data from
the run, and so has no flag for them.
"""

import re
from collections.abc import Container

_FLAG = re.compile(r"(?<![\w-])--(\w+)")
_CLAUSE_START = re.compile(r"(?=; |\. |(?:,|(?<!,)) or (?:give |leave out )?--)")
_ADVICE = re.compile(
    r"\b(give|say|try|check|use|add|name|list|leave|raise|lower|with|or|set|make|choose)\b", re.IGNORECASE
)


def flags_named(text: str) -> set[str]:
    return set(_FLAG.findall(text))


def is_flag(name: str, flags: Container[str]) -> bool:
    """Tells whether the command takes that flag, whose name may have `no` in front to turn a switch off."""
    return name in flags or name.removeprefix("no") in flags or name in ("flagfile", "help")


def fit_advice(message: str, flags: Container[str]) -> str:
    """Returns the message without the advice that names a flag which is not among `flags`.

    Its first clause states the cause, and always stays.
    """
    kept, *clauses = _CLAUSE_START.split(message)
    orphaned = False  # the clause before was dropped, so one that begins with "or" has nothing to follow
    for clause in clauses:
        foreign = not all(is_flag(name, flags) for name in flags_named(clause))
        is_alternative = not clause.startswith(("; ", ". "))
        if foreign and _ADVICE.search(clause):
            orphaned = orphaned or not is_alternative
        elif is_alternative and orphaned:
            kept, orphaned = f"{kept}; give {clause[clause.index('--') :]}", False
        else:
            kept, orphaned = kept + clause, False
    return kept
