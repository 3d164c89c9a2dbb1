"""Loads models and data together, since either may take its shape from the other."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxcov.binding.black_boxes import describe_wanted, fit_black_boxes, share_columns
from jaxcov.binding.class_order import share_classes
from jaxcov.binding.varying import (
    InputOptions,
    check_inputs,
    check_same_bytes,
    check_trained_scaling,
    choose_varied,
    share_names,
)
from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input
from jaxcov.core.task import find_task, task_named
from jaxcov.core.task_names import BINARY_LOSS, NO_TOKEN, REGRESSION_LOSS
from jaxcov.data.classes import check_folder_numbers, read_class_names
from jaxcov.data.dataset import DataOptions, Dataset, evenly_spaced
from jaxcov.data.domains.inference import DomainOptions
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.loading import Data, drop_source, read_data
from jaxcov.data.readers.streams import collect
from jaxcov.data.settings import GEOMETRY, SIZING
from jaxcov.data.tokens.sequences import check_tokens
from jaxcov.graph.graph import INPUT, Graph, MisfitError
from jaxcov.graph.model import Model
from jaxcov.graph.model_builder import OpenShape
from jaxcov.graph.ops import Mask, Recurrent, Reshape, Shape, Windowed
from jaxcov.graph.ops.tokens import FirstSteps
from jaxcov.graph.preprocessing import Preprocessing, split_preprocessing
from jaxcov.importers.loading import Opened, Spec, ask_for_outputs, check_outputs, open_model
from jaxcov.importers.outputs import OutputOptions
from jaxcov.importers.padding import assumed_mask, mask_as_padded
from jaxcov.importers.tokenizers import check_padding_side
from jaxcov.tasks.inference import TaskOptions

_RESHAPING = (*GEOMETRY, "length", "truncate", "padding_side", "sample_rate")
LEARNT = ("vocabulary", "output_vocabulary", "sample_rate")


def wanted_shape(model: Model | Opened) -> OpenShape | None:
    """Returns the shape that a model takes, with the channels last and None for a size left open."""
    if isinstance(model, Model) and model.builder is None:
        return model.graph.input_shape
    stated = model.builder and model.builder.input_shape
    return (*stated[1:], stated[0]) if stated and len(stated) == 3 and stated[2] is None else stated


def in_model_columns(data: Dataset, models: Sequence[Model], options: DomainOptions) -> Dataset:
    """Returns the data in the columns that the models were trained on, or that --domain lists."""
    listed = options.vocabulary()
    known = {model.features for model in models if model.features} | ({listed} if listed else set())
    if len(known) > 1:
        raise InputError("the models, and --domain if given, must agree on the list of features")
    return data.with_features(*known) if known and (data.sparse or listed or len(data.shape) == 1) else data


def mask_padding(graph: Graph) -> float | None:
    """Returns the value that marks a step of the input as padding, if the model looks for one."""
    same = {INPUT}
    for node in graph.nodes:
        if node.inputs[0] in same and isinstance(node.op, Mask) and (node.op.features or graph.embedding):
            return node.op.padding if node.op.features or node.op.padding != NO_TOKEN else None
        if node.inputs[0] in same and isinstance(node.op, Reshape):
            same.add(node.name)
    return None


def _peek_graph(model: Model | Opened) -> Graph | None:
    """Returns the graph at any length, if it may take sequences and can be built before there is data."""
    if isinstance(model, Model):
        return model.graph
    if len(model.builder.input_shape or ()) in (1, 2):
        with contextlib.suppress(InputError):
            return model.sized(None).graph
    return None


def _agree_on(what: str, values: Iterable[Any]) -> Any:
    if len(found := {value for value in values if value is not None}) > 1:
        raise InputError(f"the models must agree on their {what.replace('_', ' ')}")
    return next(iter(found), None)


def _count_classes(graphs: Sequence[Graph], models: Sequence[Model], task: str | None) -> int | None:
    """Returns `InputSpec.class_count`, as far as it is known before there are labels."""
    losses = {model.loss for model in models}
    if find_task(task).structured:
        return None
    if find_task(task).continuous or (task is None and REGRESSION_LOSS in losses):
        return 0
    count = max((graph.outputs for graph in graphs), default=None)
    return 2 if count == 1 and (find_task(task).single_class or BINARY_LOSS in losses) else count


def _describe_wanted(
    opened: Sequence[Model | Opened], settings: Mapping[str, Any], varied: tuple[str, ...] = ()
) -> InputSpec:
    shapes = [shape for shape in map(wanted_shape, opened) if shape]
    shape = max(shapes, key=lambda shape: (len(shape), None not in shape), default=None)
    models = [model for model in opened if isinstance(model, Model)]
    graphs = [graph for graph in map(_peek_graph, opened) if graph]
    graphs = [graph for graph in graphs if not graph.host_call] or graphs  # a black box's shows nothing yet
    tasks = [TaskOptions.among(settings).task, *(model.task for model in models)]
    ends = [graph.nodes[-1].shape for graph in graphs]
    task = task_named(next(filter(None, tasks), None))
    is_stated = DataOptions.among(settings).padding is not None
    listed = DataOptions.among(settings).class_names
    wanted = InputSpec(
        shape,
        task,
        **{name: _agree_on(name, (getattr(each, name, None) for each in opened)) for name in LEARNT},
        domain=DomainOptions.among(settings).path,
        has_model=True,
        tokens=min((graph.vocabulary or 0 for graph in graphs), default=0 if len(shape or ()) > 2 else None),
        outputs=min((end[1] if len(end) == 2 and min(end) > 1 else 0 for end in ends), default=None),
        padding=_agree_on(
            "padding", (mask_padding(g) for g in graphs if not (is_stated and assumed_mask(g)))
        ),
        stepwise=any(graph.recurrent or graph.embedding for graph in graphs) or not (graphs or shape),
        classes=share_classes(opened, listed and read_class_names(listed)),
        class_count=_count_classes(graphs, models, task),
        features=next((model.features for model in models if model.features), None),
        inputs=share_names([model.inputs for model in opened]),
        varied=varied,
        output_shape=ends[0] if ends and find_task(task).reads_series else None,
    )
    wanted = describe_wanted(wanted, opened)
    return wanted._replace(shape=None, tokens=0, padding=None) if len(varied) > 1 else wanted


def _check_side(model: Model, rows: Dataset) -> None:
    if (padding := mask_padding(model.graph)) is None or not any(
        type(n.op) is FirstSteps for n in model.graph.nodes
    ):
        return
    for _, x in rows.chunks():
        if ((x[:, 0] == padding) & (x[:, -1] != padding)).any():
            raise InputError(
                f"{model.name} reads the first tokens of a row, but the data is padded on the left; "
                "give --padding_side=right"
            )


def _adopt_vocabularies(model: Model, rows: Dataset, *, asks: bool) -> Model:
    """Checks a model against the rows, and returns it with their vocabularies and sample rate."""
    if rows.layout:
        check_inputs(model, rows)
    if (size := model.graph.vocabulary) and len(rows.layout) < 2:
        check_tokens(rows, size, model.name)
        if model.preprocessing.divide not in (None, 1):
            raise InputError(f"{model.name} takes token numbers, which --divide would spoil")
        _check_side(model := mask_as_padded(model, rows, asks=asks), rows)
    found = {
        name: value for name in LEARNT if (value := getattr(rows, name)) and value != getattr(model, name)
    }
    return model.changed(**found) if found else model


def _can_be_read_again(given: Dataset, rows: Dataset, wanted: InputSpec) -> bool:
    """Tells whether the source would give these rows with only the models and the settings to go by."""
    reads = wanted.vocabulary or wanted.domain
    writes = reads or wanted.output_vocabulary or rows.options.label_vocabulary
    refitted = (given.sample_rate, given.shape) != (rows.sample_rate, rows.shape) and not rows.texts
    is_sequence = given.sample_rate or given.vocabulary
    return not (
        (rows.vocabulary and not reads)
        or (rows.output_vocabulary and not writes)
        or (is_sequence and refitted)
    )


def _choose_outputs(
    opened: Sequence[Model | Opened], before: Sequence[Model | Opened] = (), **known: Any
) -> list[Model | Opened]:
    """Tells the networks what is known of their output, and builds those of a fixed size.

    A model in `before` is kept if it has the output that is now chosen.
    """
    decided = [each.choosing(**known) if isinstance(each, Opened) else each for each in opened]
    for index, each in enumerate(decided):
        if isinstance(each, Opened) and not each.is_open:
            old = before[index] if before else None
            decided[index] = old if isinstance(old, Model) and old.output == each.chosen else each.sized(None)
    return decided


def _size(opened: Model | Opened, shape: Shape) -> Model:
    """Sizes a model, but refuses rows that fit only because each value is broadcast to a row of its own.

    That happens to a module that standardises a table of another width.
    """
    if isinstance(opened, Model) and opened.graph.inputs:
        return opened
    model = opened.sized(shape)
    graph = model.graph
    if len(shape) > 1 or graph.input_shape != (*shape, 1) or graph.nodes[-1].shape[:1] != shape:
        return model
    if graph.embedding or any(isinstance(node.op, Recurrent | Windowed) for node in graph.nodes):
        return model
    widened = next((node for node in graph.nodes if node.shape[:1] == shape and node.shape[1:] > (1,)), None)
    if widened and "kernel" not in graph.weights.get(widened.owner, {}):
        raise MisfitError(
            f"{model.name} takes rows of {widened.shape[1]} values, but the data's have {shape[0]}"
        )
    return model


def _try_one_column_narrower(opened: Sequence[Model | Opened], rows: Dataset) -> list[Model] | None:
    """Returns modules that state no width, if a table without labels has one column too many for them."""
    is_table = len(rows.shape) == 1 and not rows.sparse and (rows.features or rows.lines is not None)
    if not is_table or rows.y is not None or rows.texts or rows.shape == (1,):
        return None
    for width in (rows.shape[0], rows.shape[0] - 1):
        with contextlib.suppress(MisfitError):
            models = [_size(model, (width,)) for model in opened]
            return None if rows.shape == (width,) else models
    return None


def _fit_several(
    asked: Sequence[Model | Opened], data: Data, options: DataOptions, reading: Mapping[str, Any]
) -> list[Model | Opened]:
    """Tells models with several inputs how the data holds each, which fixes their open sizes."""
    if len(names := share_names([each.inputs for each in asked])) < 2:
        return list(asked)
    if flag := next(iter(options.only(*_RESHAPING).given()), None):
        raise InputError(f"--{flag} would change one of several inputs alone; prepare the arrays beforehand")
    wanted, shown = InputSpec(has_model=True, tokens=0, inputs=names), options.only("split", "x_key").given()
    rows = read_data(data, None, wanted, shown | {"ignore_labels": True}, **reading)
    stored = {name: Input.like(name, array) for name, array in rows.named_arrays(slice(1)).items()}
    return [
        each.sized(stored).changed(builder=None) if isinstance(each, Model) else replace(each, stored=stored)
        for each in asked
    ]


def _find_varied(opened: Sequence[Model | Opened], settings: Mapping[str, Any]) -> tuple[str, ...]:
    first = opened[0]
    return choose_varied(first, InputOptions.among(settings)) if isinstance(first, Model) else ()


def _set_varied(opened: Sequence[Model | Opened], varied: Sequence[str]) -> list[Model | Opened]:
    """Returns the models with the first of the `varied` inputs as the `INPUT` of their graphs."""
    return [
        each.changed(graph=each.graph.with_varied_input(varied[0]))
        if varied and isinstance(each, Model)
        else each
        for each in opened
    ]


def _read_as_processor(options: DataOptions, opened: Sequence[Model | Opened], data: Data) -> DataOptions:
    """Adds the settings of the models' image processor, as far as the user has not chosen others."""
    own = (each.reading or None for each in opened if isinstance(each, Model))
    if isinstance(data, Dataset) and data.options.only(*GEOMETRY).given():
        return options
    if options.only(*SIZING).given():
        own = (reading and tuple(item for item in reading if item[0] == "resample") for reading in own)
    return DataOptions(**dict(_agree_on("image_processor", own) or ()) | options.given())


def _are_normalised(rows: Dataset) -> bool:
    """Tells whether images have been through a processor already. Raw ones are never far below 0."""
    return rows.x.dtype.kind == "f" and bool(rows.take(evenly_spaced(len(rows), 16)).min() < -0.25)


def _drop_processor(model: Model) -> Model:
    is_own = model.preprocessing == model.processor_scaling
    return model.changed(reading=(), preprocessing=Preprocessing() if is_own else model.preprocessing)


def load_paired(
    specs: Sequence[Spec],
    data: Data,
    labels: Any,
    preprocessing: Mapping[str, Any],
    settings: Mapping[str, Any],
    **reading: Any,
) -> tuple[list[Model], Dataset]:
    """Returns the models, sized to the data, and the data as they take it. Other `settings` are ignored."""
    outputs, task = OutputOptions.among(settings), task_named(TaskOptions.among(settings).task)
    tokenizer = settings.get("tokenizer")
    asked = ask_for_outputs([open_model(spec, tokenizer, **preprocessing) for spec in specs], outputs)
    data, options = collect(data), _read_as_processor(DataOptions.among(settings), asked, data)
    asked = _fit_several(share_columns(asked), data, options, reading)
    # The labels may have to choose an output, and until they are read any output shows what a model takes.
    opened = _choose_outputs(asked, task=task, provisional=True)
    if varied := _find_varied(opened, settings):
        scaling = Preprocessing().override(**{**split_preprocessing(dict(settings))[0], **preprocessing})
        for model in (each for each in opened if isinstance(each, Model)):
            check_trained_scaling(model, varied[0], scaling)
    opened = _set_varied(opened, varied)
    wanted = _describe_wanted(opened, settings, varied)
    # Whether a module takes sequences, and so whether these apply, shows only below.
    later = options.only("padding_side", "length", "truncate").given() if wanted.tokens is None else {}
    rows = read_data(data, labels, wanted, options.given(), deferred=later, **reading)
    if any(isinstance(each, Model) and each.reading for each in opened) and _are_normalised(rows):
        bare = [_drop_processor(each) if isinstance(each, Model) else each for each in opened]
        return load_paired(bare, data, labels, {}, settings, **reading)
    may_read_again = wanted.shape is None and not varied and not isinstance(data, Dataset)
    if may_read_again and (narrower := _try_one_column_narrower(opened, rows)):
        shorter = _describe_wanted(narrower, settings)._replace(shape=(rows.shape[0] - 1,))
        rows = read_data(data, labels, shorter, options.given(), deferred=later, **reading)
    unsized = opened = _set_varied(_choose_outputs(asked, task=task, data=rows, before=opened), varied)
    if _find_varied(opened, settings) != varied:  # the labels have chosen an output that reads other inputs
        return load_paired(opened, data, labels, {}, settings, **reading)
    if wanted.tokens is None and len(rows.shape) < 3 and not rows.sparse and not rows.features:
        # A module shows what it takes only once it has a shape.
        opened = [_size(model, rows.shape) for model in opened]
        again = options.only("tokens", "label_vocabulary").given()
        if (wanted := _describe_wanted(opened, settings)).stepwise or wanted.outputs:
            rows = read_data(rows, None, wanted, again, lenient=True)
    if later := {name: value for name, value in later.items() if getattr(rows.options, name) is None}:
        shape, wanted = rows.shape, wanted._replace(shape=None)
        rows = read_data(rows, None, wanted, later, lenient=reading.get("lenient", False))
        opened = opened if rows.shape == shape else unsized
    if not (wanted.tokens or rows.sample_rate or rows.output_vocabulary):
        known = [model for model in opened if isinstance(model, Model)]
        rows = in_model_columns(rows, known, DomainOptions.among(settings))
    asks = DomainOptions.among(settings).domain_version != 1  # a run of jaxcov 0.1.0 took 0 for the padding
    models = [_adopt_vocabularies(_size(model, rows.shape), rows, asks=asks) for model in opened]
    for model in models:
        check_padding_side(model, rows, task)
    models, rows = fit_black_boxes(models, rows, task, outputs.for_models(len(models)))
    if rows.output_vocabulary and all(model.is_black_box for model in models):
        # They show only now how many tokens they write, and that tells which one is CTC's blank.
        wanted = wanted._replace(outputs=models[0].graph.nodes[-1].shape[-1])
        rows = read_data(data, labels, wanted, options.given(), **reading)
        models = [model.changed(output_vocabulary=rows.output_vocabulary) for model in models]
    if isinstance(data, Dataset) and not _can_be_read_again(data, rows, wanted):
        rows = drop_source(rows)
    check_outputs(models, outputs)
    choose_varied(models[0], InputOptions.among(settings))  # which refuses a name that is no input
    if reading.get("lenient") and varied:
        check_same_bytes(models[0], rows)
    if not (wanted.meaning.continuous or wanted.meaning.structured):
        check_folder_numbers(rows, models[0].graph.outputs)
    return models, rows
