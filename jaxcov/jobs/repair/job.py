"""`jaxcov repair` from start to finish: the checks, the training, the new file and the comparison."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxcov.binding.bind import bind
from jaxcov.core.errors import InputError, explaining_memory, naming
from jaxcov.core.files import PathLike, as_path, check_new
from jaxcov.core.keywords import RepairKeywords
from jaxcov.core.options import Options, refuse_unknown
from jaxcov.core.terminal import Terminal, format_count
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.data.loading import Data
from jaxcov.graph.model import Batches, Model
from jaxcov.graph.module import Params
from jaxcov.graph.parity import as_source_takes
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.graph.tying import WeightTying, describe_frozen, find_constants
from jaxcov.importers.loading import Spec
from jaxcov.importers.writing.destination import Destination, pin_spec
from jaxcov.jobs.repair.rows import split_rows, take_subset
from jaxcov.jobs.repair.searching import Figures, Searcher, score_clean
from jaxcov.jobs.repair.tuning import RepairOptions, Tuning
from jaxcov.methods.registry import find_method
from jaxcov.planning import inputs as loading
from jaxcov.planning.accuracy import require_skill
from jaxcov.planning.inputs import Inputs, load_inputs
from jaxcov.planning.profiling import ProfileOptions
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.reporting import messages
from jaxcov.training.training import targets

GROUPS: tuple[type[Options], ...] = (RepairOptions, *loading.GROUPS, ProfileOptions)

_SHARED = (  # with each search
    "task",
    "vary",
    "domain",
    "bounds",
    "data_kind",
    "domain_version",
    "padding",
    "layers",
    "exclude_layers",
    "neurons",
)
# Their defaults depend on the rows that are searched.
_BOUNDS = ("linf", "gradient_linf", "step", "radius", "bound_unit", "max_gap")
_PROFILED_ROWS, _CHECKED_ROWS = 5000, 16
_NOTABLE_LOSS = 0.01


@dataclass(frozen=True)
class Repair:
    """The held-out figures of a model before and after its repair, and of a control trained on clean rows."""

    before: Figures
    control: Figures
    after: Figures
    path: Path | None
    findings: int  # that were learnt from
    steps: int
    frozen: tuple[str, ...]  # weights that stayed, since the source freezes, quantises or derives them
    model: Model = field(repr=False)


def _bind_to_rows(inputs: Inputs, data: Dataset) -> Inputs:
    """Returns the job's inputs for other rows, whose texts or sounds may be padded to another length."""
    (model,), domain = inputs.models, inputs.inferred.domain
    if data.shape != inputs.data.shape:
        sized = model.sized(data.shape)
        if sized.graph == model.graph or sized.checksum() != model.checksum() or domain.padding is None:
            raise InputError(
                f"the training rows have shape {data.shape} and the held-out rows {inputs.data.shape}; "
                "make them alike with --length or --resize"
            )
        model, domain = sized, domain.replace(shape=(data.shape[0], *domain.shape[1:]))
    if (data.x.dtype == np.uint8) != (inputs.data.x.dtype == np.uint8):
        raise InputError(
            f"the training rows are {data.x.dtype} and the held-out rows {inputs.data.x.dtype}; "
            "store both in the same type and units"
        )
    inferred, subject = inputs.inferred._replace(domain=domain), bind(model, domain, inputs.task)
    return dataclasses.replace(inputs, models=[model], data=data, inferred=inferred, subjects=[subject])


def _take_examples(inputs: Inputs) -> Batches:
    """Returns some rows as the source framework takes them."""
    (subject,), data = inputs.subjects, inputs.data
    rows = evenly_spaced(len(data), _CHECKED_ROWS)
    x = jnp.asarray(inputs.inferred.domain.view(data.take(rows)))
    return as_source_takes(subject.graph, subject.feed(x, data.take_fixed(rows)))


def _report(terminal: Terminal, result: Repair, wanted: int) -> None:
    named = {"before": result.before, "control": result.control, "repaired": result.after}
    families = list(result.before.families) if len(result.before.families) > 1 else []
    rows = (
        [
            name,
            f"{each.rmse:.4g}" if each.accuracy is None else f"{each.accuracy:.2%}",
            f"{each.failing_seeds:,} of {each.seeds - each.already_failing:,}",
            f"{each.failure_rate:.1%}",
            *(each.families.get(family, 0) for family in families),
            each.evaluations,
        ]
        for name, each in named.items()
    )
    measure = "RMSE" if result.before.accuracy is None else "accuracy"
    terminal.say()
    terminal.table(["held out", measure, "failing seeds", "rate", *families, "evaluations"], rows)
    terminal.say(f"\nThe control took the same {format_count(result.steps, 'step')} on clean rows alone.")
    if min(each.seeds for each in named.values()) < wanted:
        terminal.say("A search ran out before its last seed, so compare the rates, or raise --evaluations")
    if result.after.failure_rate >= min(result.before.failure_rate, result.control.failure_rate):
        terminal.say("The findings gained nothing on this measure; try another bound, or more --rounds")
    if (lost := (result.before.accuracy or 0) - (result.after.accuracy or 0)) > _NOTABLE_LOSS:
        terminal.say(
            f"The repair costs {100 * lost:.1f} points of accuracy; "
            "to keep more, lower --learning_rate, --finding_share or the bound"
        )


@naming()
@explaining_memory("batch_size", "round_seeds", "test_seeds")
@accepts_plugins
def repair(
    model: Spec,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    profile: Data | None = None,
    out: PathLike | None = None,
    verbose: bool = False,
    **keywords: Unpack[RepairKeywords],
) -> Repair:
    """Fine-tunes a model on findings from its training data, and measures the gain beside a control.

    The model that is given stays as it is.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        data: The held-out inputs that judge the result, as `load_data` takes them.
        labels: Their labels, unless the data holds them.
        profile: The training data. By default the train split of the data, or else most of its rows.
        out: A new file in the form in which the model came: Keras or ONNX, or safetensors with a PyTorch or
            Flax module's weights under their own names. A Keras model in memory is saved as by `save_model`.
            For a Hugging Face model it is a new folder, which `from_pretrained` loads.
        verbose: Whether to print what the command prints.
        **keywords: The other flags of `jaxcov repair`.

    Returns:
        The repaired `model`, its `path`, and the figures `before`, `after` and of the `control`.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> result = jaxcov.repair(model, "digits", method="fgsm", linf=1, rounds=1, round_seeds=100)
        >>> result.findings > 0, result.model.checksum() == model.checksum()
        (True, False)
    """
    settings: dict[str, Any] = dict(keywords)
    terminal, options = Terminal(not verbose), RepairOptions.among(settings)
    method = find_method(options.method).settings
    refuse_unknown(split_preprocessing(settings)[1], *GROUPS, method)
    searching = {name: settings[name] for name in method.among(settings).given() if name in settings}
    if out is not None:
        check_new(as_path(out))
    inputs = load_inputs([model := pin_spec(model)], data, labels, settings, white_box_job="repair")
    if inputs.meaning.sequential or inputs.meaning.structured:
        raise InputError(f"repair takes a classifier or a regression model, but the task is {inputs.task}")
    inputs.require_varied()
    (start,) = inputs.models
    targets(inputs.subjects[0], inputs.data)
    split = split_rows(inputs, profile, options.seed, settings)
    shapes = {split.held_out.shape, split.training.shape}
    if len(shapes) > 1 and start.builder and start.vocabulary and not start.any_length:
        settings["length"] = max(shapes)[0]  # its positions' weights depend on the length
        (start,) = (inputs := load_inputs([start], data, labels, settings)).models
        split = split_rows(inputs, profile, options.seed, settings)
    held_out, training = _bind_to_rows(inputs, split.held_out), _bind_to_rows(inputs, split.training)
    destination = None if out is None else Destination(model, start, out)
    tying = destination.tying if destination else start.find_tying()
    tying = tying.combine(WeightTying(frozen=frozenset(find_constants(start.graph))))
    tying.check_trainable(start.graph, start.name)
    frozen = tuple(tying.list_frozen(start.graph))
    tuning = Tuning(training, split.usable, tying, options)

    messages.print_inputs(terminal, inputs, None)
    for remark in split.remarks:
        terminal.say(remark)
    terminal.say(
        f"Training on {format_count(len(split.usable), 'row')}, with {len(split.held_out):,} held out"
    )
    if frozen:
        terminal.say(describe_frozen(frozen))
    require_skill(inputs, scores := score_clean(held_out, start.params), options.min_accuracy)

    searching |= {name: value for name, value in inputs.settings.items() if name in _SHARED}
    profiled = take_subset(split.training, split.usable[evenly_spaced(len(split.usable), _PROFILED_ROWS)])
    seeds = take_subset(split.held_out, evenly_spaced(len(split.held_out), options.test_seeds))
    budget = options.evaluations or 100 * len(seeds)
    # A finding at the very boundary teaches little, and shrinking it changes no count.
    searching = ({"shrink": False} if "shrink" in method.names() else {}) | searching
    search = Searcher(options.method, start, profiled, searching)
    first = search(start.params, seeds, budget, options.seed)
    bounds = {name: value for name, value in first.summary["settings"].items() if name in _BOUNDS}
    search, before = search._replace(settings=searching | bounds), Figures.of(scores, first)
    bound_flags = "".join(f" --{name}={messages.setting_text(value)}" for name, value in bounds.items())
    terminal.say(f"--method={options.method}{bound_flags} makes {before.failure_rate:.1%} of the seeds fail")

    tuned = tuning.run(search._replace(model=training.models[0]), terminal)
    params = destination.write(tuned.repaired, _take_examples(held_out)) if destination else tuned.repaired
    if destination:
        terminal.say(f"Saved in {destination.path}, as {destination.kind}")

    def judged(params: Params) -> Figures:
        return Figures.of(score_clean(held_out, params), search(params, seeds, budget, options.seed))

    figures, path = (before, judged(tuned.control), judged(params)), destination.path if destination else None
    repaired = dataclasses.replace(start, params=params)
    result = Repair(*figures, path, tuned.findings, tuned.steps, frozen, repaired)
    _report(terminal, result, len(seeds))
    return result
