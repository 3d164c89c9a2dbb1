"""`audit`: measures a model's tests, searches for its faults, and writes the report."""

from typing import Any, Unpack

from numpy.typing import ArrayLike

from jaxcov.core.errors import naming
from jaxcov.core.files import PathLike, as_path
from jaxcov.core.keywords import AuditKeywords
from jaxcov.core.options import refuse_unknown
from jaxcov.core.terminal import Terminal, format_count
from jaxcov.data.loading import Data
from jaxcov.data.readers.streams import collect
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec
from jaxcov.jobs.generate import generate
from jaxcov.jobs.report.baseline import BASELINE, run_baseline, unguided
from jaxcov.jobs.report.job import REPORT, finish_page
from jaxcov.methods import auto
from jaxcov.planning.inputs import Inputs, load_inputs
from jaxcov.planning.plan import GROUPS, RunOptions
from jaxcov.planning.profiling import (
    ProfileOptions,
    Training,
    bind_criteria,
    has_training,
    make_profile,
    open_profile,
)
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.reporting.html.page import html
from jaxcov.reporting.html.search import search_page
from jaxcov.store.folder import Run, check_free, find_free_name, write_text

SECONDS = 60.0
_BASELINE_SHARE = 0.2  # of the search's seconds


def choose_criteria(inputs: Inputs, profiled: bool) -> tuple[str, ...]:
    """Chooses the criteria that suit the model and the data at hand. The first guides the search."""
    subject = inputs.subjects[0]
    names = [auto.choose_guide(subject)]
    if subject.layers:
        names += ["tknc:k=3", "kmnc:k=100", "nbc"] if profiled else ["tknc:k=3"]
    if subject.cells and subject.graph.recurrent:
        names += ["hidden_state", "bscov:k=3,m=10", "btcov:k=3,m=10"] if profiled else ["hidden_state"]
    return tuple(names)


@naming()
@accepts_plugins
def audit(
    model: Spec,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    against: Spec = None,
    profile: Any = None,
    out: PathLike | None = None,
    verbose: bool = False,
    **keywords: Unpack[AuditKeywords],
) -> Run:
    """Measures a model's tests, searches for its faults, and writes `report.html` into the run's folder.

    It runs the method `auto` under criteria that suit the model, for 60 seconds unless a budget is given.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        data: The test inputs, as `load_data` takes them.
        labels: Their labels, unless the data holds them.
        against: Another model. The search is then for inputs on which the two differ.
        profile: The training data or its `Profile`, which adds the criteria that need one.
        out: A new folder for the run. By default the first free one of runs/audit, runs/audit-2 and so on.
        verbose: Whether to print what the command prints.
        **keywords: The other flags of `jaxcov audit`.

    Returns:
        The run.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> run = jaxcov.audit(model, "digits", rows="0:20", changes="gradient", evaluations=500)
        >>> (run.path / "report.html").exists()
        True
    """
    settings: dict[str, Any] = dict(keywords)
    refuse_unknown(split_preprocessing(settings)[1], *GROUPS, auto.AutoSettings)
    options, terminal = RunOptions.among(settings), Terminal(not verbose)
    if not settings.get("resume"):
        check_free(as_path(out := out or find_free_name("audit")))
    data = collect(data)
    inputs = load_inputs([model] if against is None else [model, against], data, labels, settings)
    has_neurons = not inputs.models[0].is_black_box
    if has_neurons and not auto.AutoSettings.among(settings).criterion:
        settings["criterion"] = choose_criteria(
            inputs, profile is not None or has_training(inputs.data, settings)
        )
        if options.min_coverage and len(options.min_coverage) == 1:  # the user chose none of the others
            settings["min_coverage"] = (*options.min_coverage, *[0] * (len(settings["criterion"]) - 1))
    if not options.evaluations and not options.seconds:
        options = RunOptions.among(settings := settings | {"seconds": SECONDS})
        settings["survey_rows"] = options.survey_rows or 0  # the user asked for no hurry
    criteria = bind_criteria(settings["criterion"] if has_neurons else (), inputs.subjects[0])
    source = open_profile(profile, inputs, criteria, settings) if has_neurons else profile
    if isinstance(source, Training):  # once, for the search and its baseline
        terminal.say(
            f"Profiling {format_count(len(source.data), 'training row')}; --profile_rows takes fewer ..."
        )
        source = make_profile(source, inputs, 0, list(criteria.values()))
    settings = {name: value for name, value in settings.items() if name not in ProfileOptions.names()}
    run = generate("auto", inputs.models, data, labels, profile=source, out=out, verbose=verbose, **settings)
    assert run.path
    baseline: Any = "Coverage guided no step of this run, so it has no unguided baseline."
    try:
        if run.summary["stopped"] != "interrupted" and unguided(run.summary):
            terminal.say("\nRunning the unguided baseline ...")
            seconds = _BASELINE_SHARE * options.seconds if options.seconds else None
            baseline = run_baseline(run, inputs, run.path / BASELINE, seconds).summary
    finally:  # Ctrl-C costs the baseline, and not the report
        page = finish_page(run, search_page(run, inputs.calibrated(), baseline))
        write_text(run.path / REPORT, html(page))
        terminal.say("\n".join(["", f"{page.verdict}.", *page.reasons, f"Report: {run.path / REPORT}"]))
    return run
