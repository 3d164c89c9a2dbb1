"""Trains a zoo architecture from scratch, or a loaded model further, with optax."""

import dataclasses
from typing import Any, Unpack

import jax
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import ArrayLike

from jaxcov.binding.bind import bind
from jaxcov.binding.bound_model import BoundModel
from jaxcov.binding.checks import check_parity
from jaxcov.binding.domains import shared_domain
from jaxcov.binding.pairing import LEARNT, in_model_columns, load_paired, mask_padding
from jaxcov.binding.scalings import with_divisors, with_pixel_scale
from jaxcov.binding.varying import InputOptions, choose_varied
from jaxcov.core.domain import AUDIO, IMAGE, Batch, Domain
from jaxcov.core.errors import InputError, explaining_memory
from jaxcov.core.files import PathLike, as_path
from jaxcov.core.inputs import quote_names
from jaxcov.core.keywords import TrainKeywords
from jaxcov.core.options import refuse_unknown
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.core.terminal import Terminal
from jaxcov.data.dataset import DataOptions, Dataset, FixedInputs, Rows
from jaxcov.data.domains.inference import DomainOptions
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.loading import Data, read_data
from jaxcov.data.mapped import slices
from jaxcov.data.tokens.subwords import read_tokenizer
from jaxcov.graph.model import Model
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.graph.saving import can_be_saved, check_destination, save_model
from jaxcov.graph.tying import describe_frozen
from jaxcov.graph.zoo.recurrent import RECURRENT, SizeOptions
from jaxcov.importers.loading import check_outputs, find_architecture
from jaxcov.importers.outputs import OutputOptions
from jaxcov.tasks.inference import TaskOptions
from jaxcov.training import sizing
from jaxcov.training.fitting import TrainOptions, fit

GROUPS = (DataOptions, DomainOptions, TaskOptions, InputOptions, OutputOptions, TrainOptions, SizeOptions)


def _build_from_zoo(
    name: str, data: Data, labels: ArrayLike | None, settings: dict[str, Any]
) -> tuple[Model, Dataset]:
    options, task = TrainOptions.among(settings), sizing.find_zoo_task(name, TaskOptions.among(settings).task)
    reading, legal = DataOptions.among(settings).given(), DomainOptions.among(settings)
    known = read_tokenizer(source) if (source := settings.get("tokenizer")) else None
    sequences = InputSpec(task=task, vocabulary=known, domain=legal.path, stepwise=True)
    wanted = sequences if name in RECURRENT else InputSpec(tokens=0)
    rows = read_data(data, labels, wanted, reading, training=True)
    if rows.layout:
        raise InputError(
            f"{name} takes one input, but the data holds {quote_names(rows.named_arrays(slice(1)))}"
        )
    if name in RECURRENT:
        return sizing.build_recurrent(name, rows, task, options, SizeOptions.among(settings)), rows
    rows = in_model_columns(rows, [], legal)
    return sizing.build_feed_forward(name, rows, task, options), rows


def targets(subject: BoundModel, data: Dataset) -> Rows:
    """Returns the labels as the loss takes them."""
    return subject.meaning.targets(data, subject.graph.outputs)


def _check_scaling(model: Model, subject: BoundModel) -> None:
    """Refuses a scaling that would change the padding or the tokens before the model reads them."""
    padding, tokens = mask_padding(model.graph), model.graph.vocabulary
    if (kept := 1.0 if tokens else padding) is None:
        return
    if subject.mean.any() or (kept / subject.divide / subject.std != kept).any():
        spoilt = "the numbers of the tokens" if tokens else "the padding; scale the data before it is padded"
        raise InputError(f"--divide, --mean or --std would change {spoilt}")


@jax.jit
def _count_output_steps(subject: BoundModel, x: Batch, fixed: FixedInputs) -> Int[Array, " b"]:
    assert subject.decoder
    return subject.decoder.read(subject(x, fixed=fixed)).sum(axis=1)


def _check_transcripts(subject: BoundModel, domain: Domain, data: Dataset, y: Rows) -> None:
    """Refuses a label too long for CTC, which writes a token a step and a blank between two alike."""
    written = y != NO_TOKEN
    needed = written.sum(axis=1) + (written[:, 1:] & (y[:, 1:] == y[:, :-1])).sum(axis=1)
    batches = ((domain.view(data.take(rows)), data.take_fixed(rows)) for rows in slices(data.x.shape))
    steps = np.concatenate([_count_output_steps(subject, *batch) for batch in batches])
    if (short := steps < needed).any():
        row = int(short.argmax())
        raise InputError(
            f"the label of {data.describe_row(row)} needs {needed[row]:,} steps, but its input gives "
            f"{steps[row]:,}; correct the label, or make the tokens longer with --tokens=words"
        )


def _record_scale(model: Model, subject: BoundModel, domain: Domain) -> Model:
    """Returns the model with the scale that it was trained on, unless the data will tell that again."""
    if model.graph.inputs or domain.kind == AUDIO:
        return model
    if domain.kind == IMAGE:
        return dataclasses.replace(model, span=domain.span / subject.divide)
    return model.with_preprocessing(divide=subject.divide)


@explaining_memory("batch_size")
def train(
    model: Model | PathLike,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    out: PathLike | None = None,
    verbose: bool = False,
    **keywords: Unpack[TrainKeywords],
) -> Model:
    """Trains a model with Optax.

    Classes and tokens are fitted by cross-entropy, transcripts by the CTC loss, and quantities by squared
    error.

    Args:
        model: Anything that `load_model` takes. An architecture of the zoo is sized to the data and starts
            from fresh weights.
        data: The training inputs, as `load_data` takes them.
        labels: Their labels, unless the data holds them.
        out: A new `.safetensors` file to save the model in.
        verbose: Whether to print what the command prints.
        **keywords: The other flags of `jaxcov train`.

    Returns:
        The trained model.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> jaxcov.measure(model, "digits").accuracy > 0.5
        True
    """
    settings: dict[str, Any] = dict(keywords)
    preprocessing, settings = split_preprocessing(settings)
    refuse_unknown(settings, *GROUPS)
    options, legal, terminal = (
        TrainOptions.among(settings),
        DomainOptions.among(settings),
        Terminal(not verbose),
    )
    name = str(model).lower() if find_architecture(model) else None
    sizes = [flag for flag in SizeOptions.names() if settings.get(flag) is not None]
    if sizes and name not in RECURRENT:
        raise InputError(f"--{sizes[0]} sizes a new recurrent model: one of {', '.join(RECURRENT)}")
    if out is not None:
        check_destination(as_path(out))
    if name:
        start, rows = _build_from_zoo(name, data, labels, settings)
        check_outputs([start], OutputOptions.among(settings))
        choose_varied(start, InputOptions.among(settings))  # which refuses a name that is no input
        start = start.with_preprocessing(**preprocessing)
    else:
        (start,), rows = load_paired([model], data, labels, preprocessing, settings, training=True)
        start.require_white_box("train", "weights")
        if rows.guessed_column is not None:  # which no accuracy can confirm before the model has learnt it
            raise InputError(f"to train on the column {rows.guessed_column!r}, name it with --label_column")
        if not can_be_saved(start):
            raise InputError(f"{start.name} has code that jaxcov can run but not train; train it with Flax")
    learnt = ("features", "classes", *LEARNT)
    start = start.changed(**{field: getattr(rows, field) or getattr(start, field) for field in learnt})
    inferred = shared_domain(rows, start.graph, start.preprocessing, legal)
    domain, task = inferred.domain, TaskOptions.among(settings).resolve(start, rows)
    terminal.say(f"Training {start.name} for {task} on {len(rows):,} rows: {inferred.description}")
    if rows.options.y_key:
        terminal.say(f"Labels: {rows.options.y_key}")
    fed = with_divisors(start, rows)
    if not name and (scaled := with_pixel_scale(fed, domain, rows, task)) is not fed:
        start = fed = scaled
    subject = bind(fed, domain, task)
    check_parity(start, subject, domain, rows)
    y = targets(subject, rows)
    _check_scaling(start, subject)
    if subject.meaning.has_blank:
        _check_transcripts(subject, domain, rows, y)
    tying = start.find_tying()
    tying.check_trainable(start.graph, start.name)
    if frozen := tying.list_frozen(start.graph):
        terminal.say(describe_frozen(frozen))
    params = fit(subject, domain, rows, y, options, terminal, any_length=start.any_length, tying=tying)
    trained = _record_scale(dataclasses.replace(start, params=params, task=task), subject, domain)
    if out is not None:
        save_model(trained, out)
        terminal.say(f"Saved in {out}")
    return trained
