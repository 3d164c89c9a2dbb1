"""The zoo's recurrent architectures. Each masks its padding and takes sequences of any length."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from jaxcov.core.options import SWITCH, Options, number, option, whole
from jaxcov.core.task_names import CTC, NEXT_TOKEN, SEQUENCE
from jaxcov.graph import ops
from jaxcov.graph.graph import INPUT, GraphBuilder
from jaxcov.graph.ops import Shape
from jaxcov.graph.zoo.feedforward import Architecture


@dataclass(frozen=True)
class SizeOptions(Options):
    units: int = option(whole(1, 2**14), 128, "Of each recurrent layer of the zoo, in each direction.")
    depth: int = option(whole(1, 64), 1, "How many recurrent layers are stacked.")
    bidirectional: bool | None = option(
        SWITCH, None, "Reads the sequence both ways. By default seq2seq and ctc do."
    )
    embedding: int | None = option(
        whole(1, 2**14),
        None,
        "The width of a token's embedding, by default 64. It marks the inputs as tokens.",
    )
    dropout: float = option(
        number("a number from 0 to below 1", lambda x: 0 <= x < 1),
        0.0,
        "The share of values dropped in training, after the embedding and each recurrent layer.",
    )


class Design(NamedTuple):
    """Everything that decides a network, except for the shape of its input and the number of its outputs."""

    size: SizeOptions = SizeOptions()
    tokens: int | None = None  # how many there are, if it reads text
    sample_rate: int | None = None  # if it reads sound
    padding: float | None = None  # a token, or each value of a step
    regression: bool = False
    extra: int = 8  # how many more tokens a decoder may write than it read


def _add_dropout(design: Design, net: GraphBuilder, index: int, mask: str | None) -> None:
    if design.size.dropout:
        net.add(f"dropout_{index}", ops.Dropout(design.size.dropout), mask=mask)


def _add_features(design: Design, net: GraphBuilder) -> str | None:
    """Adds the layers that turn the input into steps of features, and returns the name of their mask."""
    mask, shape = None, net.shapes[INPUT]
    if design.sample_rate:
        features = ops.LogMel(design.sample_rate)
        mask = net.add("mask", ops.SoundMask(features.stride), inner=True)
        net.add("features", features, INPUT, mask=mask)
        net.add("projection", ops.Dense(design.size.units), activation="relu", mask=mask)
    elif design.tokens:
        if design.padding is not None:
            mask = net.add("mask", ops.Mask(design.padding), inner=True)
        net.add("embedding", ops.Embedding(design.tokens, design.size.embedding or 64), INPUT, mask=mask)
    else:
        if len(shape) == 3:
            net.add("rows", ops.Reshape((-1, shape[1] * shape[2])))
        if design.padding is not None:
            steps, mask = net.last, net.add("mask", ops.Mask(design.padding, features=True), inner=True)
            net.last = steps
        return mask
    _add_dropout(design, net, 0, mask)
    return mask


def _add_recurrent_stack(
    design: Design, net: GraphBuilder, cell: str, name: str, result: str, *, both: bool
) -> str | None:
    """Adds the input and recurrent layers, the last of which gives `result`. Returns their mask."""
    mask, size = _add_features(design, net), design.size
    for index in range(1, size.depth + 1):
        gives = result if index == size.depth else "sequence"
        layer, kept = f"{name}_{index}", mask if gives == "sequence" else None
        inputs = (net.last, mask) if mask else (net.last,)
        op = partial(
            ops.Recurrent,
            cell,
            size.units,
            gives,
            reset_after=cell == "gru",
            masked=bool(mask),
            zero_padding=True,
        )
        if both if size.bidirectional is None else size.bidirectional:
            halves = [
                net.add(f"{layer}:{way}", op(reverse=way == "backward"), *inputs, inner=True, mask=kept)
                for way in ("forward", "backward")
            ]
            net.add(layer, ops.Concatenate(), *halves, mask=kept)
        else:
            net.add(layer, op(), *inputs, mask=kept)
        _add_dropout(design, net, index, kept)
    return mask


def _one_answer(cell: str, name: str, design: Design, net: GraphBuilder, outputs: int) -> None:
    _add_recurrent_stack(design, net, cell, name, "last", both=False)
    if design.regression:
        net.add("prediction", ops.Dense(outputs))
    else:
        net.add("before_softmax", ops.Dense(outputs))
        net.add("predictions", ops.Activate(), activation="softmax")


def _each_step(design: Design, net: GraphBuilder, tokens: int, *, both: bool) -> None:
    mask = _add_recurrent_stack(design, net, "lstm", "lstm", "sequence", both=both)
    net.add("logits", ops.Dense(tokens), mask=mask)


def _encoder_decoder(design: Design, net: GraphBuilder, tokens: int) -> None:
    mask, encoded = _add_recurrent_stack(design, net, "lstm", "encoder", "sequence", both=True), net.last
    mask = mask or net.add("mask", ops.Mask(float("inf"), features=True), inner=True)  # every step is real
    answered = net.add("answered", ops.AnswerMask(design.extra), mask, inner=True)
    decoder = ops.AttentionDecoder(tokens, design.size.units, design.size.embedding or 64, design.extra)
    net.add("decoder", decoder, encoded, mask, mask=answered)


class Family(NamedTuple):
    layers: Callable[..., None]
    task: str | None  # None for classes or regression
    # What it is shown with before any data has sized it.
    design: Design
    input_shape: Shape
    outputs: int

    def architecture(self, design: Design | None = None) -> Architecture:
        return Architecture(partial(self.layers, design or self.design), self.input_shape, self.outputs)


_ROWS: tuple[Any, ...] = (None, Design(), (28, 28), 10)

RECURRENT = {
    "lstm": Family(partial(_one_answer, "lstm", "lstm"), *_ROWS),
    "gru": Family(partial(_one_answer, "gru", "gru"), *_ROWS),
    "rnn": Family(partial(_one_answer, "simple", "rnn"), *_ROWS),
    "language_model": Family(
        partial(_each_step, both=False), NEXT_TOKEN, Design(tokens=10_000, padding=0), (32,), 10_000
    ),
    "seq2seq": Family(_encoder_decoder, SEQUENCE, Design(tokens=32, padding=0), (32,), 32),
    "ctc": Family(partial(_each_step, both=True), CTC, Design(sample_rate=16_000), (16_000,), 29),
}
