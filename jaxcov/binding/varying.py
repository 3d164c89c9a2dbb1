"""Chooses which of a model's several inputs a search may change."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import BOOLEAN, FLOAT, MAX_EXACT, Input, is_mask, quote_names
from jaxcov.core.options import TEXTS, Kind, Options, option
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.data.mapped import pieces
from jaxcov.graph.graph import INPUT, Graph, source_name
from jaxcov.graph.model import Model
from jaxcov.graph.ops import Concatenate, Constant
from jaxcov.graph.preprocessing import Preprocessing

_SAMPLED_ROWS = 256
_HIDING = -1e3  # added to a score, it leaves nothing after a softmax


@dataclass(frozen=True)
class InputOptions(Options):
    vary: tuple[str, ...] | None = option(
        TEXTS,
        None,
        "Which of a model's several inputs a search may change: repeatable, or as A,B. The others stay as "
        "they are. By default the only one that is neither ids nor a mask.",
    )
    tokenizer: str | None = option(  # or, in Python, the tokenizer itself
        Kind("a tokenizer", lambda value: value),
        None,
        "For a text model whose file has none: a name on the Hugging Face hub, a folder or a tokenizer.json.",
    )

    @property
    def varied(self) -> tuple[str, ...]:
        names = (name.strip() for text in self.vary or () for name in text.split(","))
        return tuple(dict.fromkeys(names))


def _holds_ids(graph: Graph, spec: Input) -> bool:
    return spec.dtype != FLOAT or bool(graph.with_varied_input(spec.name).vocabulary)


def _only_gates(graph: Graph, name: str) -> bool:
    """Tells whether an input meets the others before any kernel reads it, and is not put beside them."""
    graph = graph.with_varied_input(name)
    reached, mixed = {INPUT, *(node.name for node in graph.reached)}, graph.sources.keys() - {INPUT}
    for node in graph.nodes:
        if isinstance(node.op, Constant):
            continue
        is_mixed, alone = not mixed.isdisjoint(node.inputs), reached.intersection(node.inputs) - mixed
        if node.inputs[0] in alone and any("kernel" in each for each in graph.weights.get(node.owner, ())):
            return False
        if alone and is_mixed and isinstance(node.op, Concatenate):
            return False
        if is_mixed:
            mixed.add(node.name)
    return True


def _holds_flags(data: Dataset, name: str) -> bool:
    """Tells whether an input holds only 0 and 1, or only 0 and the huge negative numbers that hide a step."""
    x = data.named_arrays(evenly_spaced(len(data), _SAMPLED_ROWS))[name]
    return bool(((x == 0) | (x == 1)).all() or ((x == 0) | (x.astype(float) <= _HIDING)).all())


def find_candidates(graph: Graph, data: Dataset | None = None) -> list[str]:
    """Returns the inputs that a search might be meant to change, the largest first.

    An input that is only called a mask is among them, unless the graph and the `data` treat it as one.
    """

    def is_doubtful(spec: Input) -> bool:
        if spec.dtype == BOOLEAN or (_holds_ids(graph, spec) and not _holds_ids(graph, found[0])):
            return False
        return not (_only_gates(graph, spec.name) and (data is None or _holds_flags(data, spec.name)))

    read = [each for each in graph.inputs if graph.with_varied_input(each.name).reached] or list(graph.inputs)
    unmasked = [each for each in read if not is_mask(each)] or read
    found = [each for each in unmasked if not _holds_ids(graph, each)] or unmasked
    found = found + [each for each in read if each not in unmasked and is_doubtful(each)]
    return [each.name for each in sorted(found, key=lambda each: -np.prod(each.shape))]


def choose_varied(model: Model, options: InputOptions) -> tuple[str, ...]:
    """Returns the inputs that `x` holds, or none for a model with one input."""
    graph, names = model.graph, [each.name for each in model.inputs]
    if unknown := [name for name in options.varied if name not in names]:
        known = ", ".join(each.describe() for each in model.inputs)
        raise InputError(f"--vary={unknown[0]} is no input of {model.name}, which takes {known}")
    return options.varied or tuple(find_candidates(graph)[:1]) if graph.inputs else ()


def require_choice(model: Model, data: Dataset, options: InputOptions) -> None:
    """Stops a search that has not been told which of several inputs it may change, or cannot change one."""
    if not options.varied and len(candidates := find_candidates(model.graph, data)) > 1:
        raise InputError(
            f"a search may change any of {quote_names(candidates)} of {model.name}; "
            f"say which with --vary={candidates[0]}, or name several as --vary={','.join(candidates[:2])}"
        )
    for name in options.varied if model.graph.inputs else ():
        if not model.graph.with_varied_input(name).reached:
            raise InputError(f"--vary={name} changes nothing, since the output of {model.name} ignores it")


def check_trained_scaling(model: Model, varied: str, given: Preprocessing) -> None:
    """Refuses to put the preprocessing that a model was trained with on another of its inputs."""
    if model.task and varied != model.graph.varied and model.preprocessing != given:
        raise InputError(
            f"{model.name} was trained with a preprocessing of {model.graph.varied!r}, which would now go to "
            f"{varied!r}; name {model.graph.varied} first in --vary"
        )


@contextlib.contextmanager
def blaming_joined(method: str, data: Dataset) -> Iterator[None]:
    """Explains a method's refusal of a table, if that table is several varied inputs."""
    try:
        yield
    except InputError as error:
        if len(data.layout) < 2:
            raise
        names = ",".join(each.name for each in data.layout)
        raise InputError(
            f"{method} sees --vary={names} as one row of a table, and refuses: {error}"
        ) from None


def _check_values(graph: Graph, spec: Input, array: np.ndarray, data: Dataset, taker: str) -> None:
    ids = 2 if spec.dtype == BOOLEAN else graph.with_varied_input(spec.name).vocabulary
    is_exact = array.dtype.kind != "f" and spec.name in data.fixed and graph.looks_up(source_name(spec.name))
    low, high, start = 0 if ids else -MAX_EXACT, ids - 1 if ids else MAX_EXACT, 0
    high = high if is_exact else min(high, MAX_EXACT)
    for piece in pieces(array):
        x = piece.reshape(len(piece), -1).astype(float)
        if (wrong := (x < low) | (x > high) | (x % 1 != 0)).any():
            raise InputError(
                f"the input {spec.name!r} holds {x[wrong][0]:.10g} in "
                f"{data.describe_row(start + int(wrong.any(axis=1).argmax()))}, "
                f"but {taker} takes whole numbers from {low:,} to {high:,} there"
            )
        start += len(piece)


def check_inputs(model: Model, data: Dataset) -> None:
    """Refuses an array of another shape than its input's, and ids that the model does not know."""
    arrays = data.named_arrays()
    for spec in model.graph.inputs:
        if not spec.fits(stored := arrays[spec.name].shape[1:]):
            raise InputError(
                f"the input {spec.name!r} of {model.name} has shape {spec.shape}, but the data's is {stored}"
            )
        if _holds_ids(model.graph, spec):
            _check_values(model.graph, spec, arrays[spec.name], data, model.name)


def find_bytes(graph: Graph, data: Dataset) -> list[str]:
    """Names the inputs other than `INPUT` that a model takes as floats, but that are stored as bytes."""
    types = {name: array.dtype for name, array in data.named_arrays(slice(1)).items()}
    return [
        name
        for name, spec in graph.further.items()
        if types[name] == np.uint8 and not _holds_ids(graph, spec)
    ]


def check_same_bytes(model: Model, data: Dataset) -> None:
    """Refuses a second set for a job's model, such as a profile, that its `divisors` would not suit."""
    if odd := set(find_bytes(model.graph, data)) ^ dict(model.divisors).keys():
        raise InputError(f"the input {min(odd)!r} must be stored as bytes in both sets, or in neither")


def share_names(inputs: Sequence[Sequence[Input]]) -> tuple[str, ...]:
    """Returns the names of the inputs that some models take, which must be the same if they are several."""
    names = [tuple(each.name for each in own) for own in inputs]
    if any(len(own) > 1 for own in names) and len(set(map(frozenset, names))) > 1:
        described = " and ".join(f"({quote_names(own)})" if len(own) > 1 else "one input" for own in names)
        raise InputError(f"the models must take the same inputs, but they take {described}")
    return names[0]
