"""Words the refusal of a model's layers, so that each cause is told once however many layers share it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxcov.core.inputs import quote_names
from jaxcov.core.terminal import format_count

AS_BLACK_BOX = "To test the model without gradients or neurons, give its predict function to jaxcov.black_box"

_NAMED_LAYERS, _NAMED_KINDS, _NAMED_CAUSES = 3, 8, 8


class Refusal(NamedTuple):
    """One layer that an importer cannot translate."""

    layer: str
    kind: str
    cause: str


def _describe_group(group: Sequence[Refusal]) -> str:
    names = quote_names(each.layer for each in group[:_NAMED_LAYERS])
    if len(group) == 1:
        return f"{names} ({group[0].kind})"
    if len(group) > _NAMED_LAYERS:
        names += f" and {len(group) - _NAMED_LAYERS:,} more"
    kinds = [f"{count:,} {kind}" for kind, count in Counter(each.kind for each in group).most_common()]
    return f"{names} ({', '.join(kinds[:_NAMED_KINDS])}{', ...' if len(kinds) > _NAMED_KINDS else ''})"


def explain_refusals(refusals: Iterable[Refusal], *remedies: str) -> str:
    """Returns a message with a line for each cause, in the order of the layers, and one for each remedy.

    >>> refusals = [Refusal(f"q{n}", "Quantize", "the operation is not supported") for n in range(40)]
    >>> print(explain_refusals(refusals, "Give the float model"))
    40 layers are not supported:
      'q0', 'q1', 'q2' and 37 more (40 Quantize): the operation is not supported
    Give the float model
    """
    groups: dict[str, list[Refusal]] = defaultdict(list)
    for refusal in (distinct := dict.fromkeys(refusals)):  # a loop meets its layers again at each step
        groups[refusal.cause].append(refusal)
    lines = [f"{_describe_group(group)}: {cause}" for cause, group in groups.items()]
    if len(lines) > _NAMED_CAUSES + 1:
        rest = [each for group in list(groups.values())[_NAMED_CAUSES:] for each in group]
        lines[_NAMED_CAUSES:] = [f"{_describe_group(rest)}: {len(lines) - _NAMED_CAUSES:,} other causes"]
    heading = f"{format_count(len(distinct), 'layer')} {'is' if len(distinct) == 1 else 'are'} not supported:"
    return "\n".join([heading, *(f"  {line}" for line in lines), *remedies])
