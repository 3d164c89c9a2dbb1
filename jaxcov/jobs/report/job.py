"""`report`: opens a run or a sweep, and writes its page."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxcov.core.errors import InputError, naming
from jaxcov.core.files import PathLike, as_path, check_new, check_writable, reading
from jaxcov.core.task import find_task
from jaxcov.core.terminal import Terminal, format_count
from jaxcov.importers.loading import Spec
from jaxcov.jobs.report import pages
from jaxcov.jobs.report.baseline import BASELINE, check_comparable, run_baseline, unguided
from jaxcov.planning import gates
from jaxcov.planning.inputs import Inputs, load_inputs
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.plugins.records import is_search, recall_plugins
from jaxcov.reporting.html.page import CommandLine, Page, Section, Table, html
from jaxcov.reporting.html.search import search_page
from jaxcov.store.folder import FLAGS, SUMMARY, Run, load_run, write_text
from jaxcov.store.provenance import flag_file
from jaxcov.store.reopening import reload_inputs
from jaxcov.store.resuming import UNFINISHED

REPORT = "report.html"
MAKE, NONE = "make", "none"

_QUICK = 30  # seconds of search, up to which a baseline is made unasked
_MEASURES = ("accuracy", "rmse", "wer", "perplexity")


def _format_command(name: str, flags: str) -> CommandLine:
    return CommandLine(list(map(shlex.quote, ["jaxcov", name, *flags.splitlines()])))


def _describe_origin(run: Run) -> Section:
    assert run.path
    summary, method, rows = run.summary, run.summary["method"], []
    measures = dict.fromkeys([*_MEASURES, getattr(find_task(summary["settings"].get("task")), "measure", "")])
    for model in summary["models"]:
        scores = [f"{name} {model[name]:.4g}" for name in measures if model.get(name) is not None]
        rows.append(["model", ", ".join([model["name"], *scores])])
    seconds = ", ".join(f"{name} {value:.1f}" for name, value in summary["seconds"].items())
    rows += [
        ["data", f"{format_count(summary['data']['rows'], 'row')} of {summary['data']['source']}"],
        ["work", f"{format_count(summary['evaluations'], 'evaluation')}; seconds: {seconds}"],
        [
            "versions",
            ", ".join(map(" ".join, summary["versions"].items())) + f", on {summary['device']['kind']}",
        ],
    ]
    command = _format_command("generate" if is_search(summary) else method, flag_file(summary, run.path))
    return Section("The run", [Table(["", ""], rows, 2), "This command repeats it:", command])


def finish_page(run: Run, page: Page) -> Page:
    """Adds what the pages of all runs have: the gates, and how the run was made."""
    names = ", ".join(model["name"] for model in run.summary["models"])
    page.title = f"jaxcov {run.summary['method']}: {names}"
    page.gates = [(gate["passed"], gates.describe_gate(gate)) for gate in run.summary.get("gates", ())]
    page.sections.append(_describe_origin(run))
    return page


def _find_baseline(
    run: Run, inputs: Inputs | None, given: Any, keep: bool, terminal: Terminal
) -> dict[str, Any] | str:
    """Returns the summary of the unguided baseline, or why there is none."""
    assert run.path
    if given == NONE:
        return "No unguided baseline was asked for."
    own = run.path / BASELINE
    if (
        given in (None, MAKE)
        and (own / SUMMARY).exists()
        and load_run(own).summary["stopped"] not in UNFINISHED
    ):
        given = own
    if given not in (None, MAKE):
        check_comparable(run, baseline := given if isinstance(given, Run) else load_run(given))
        return baseline.summary
    if not unguided(run.summary):
        return "Coverage guided no step of this run, so it has no unguided baseline."
    if run.summary["stopped"] in UNFINISHED:
        return "The run must end before it has an unguided baseline; --resume carries it on."
    if not (inputs and (given or run.summary["seconds"]["search"] <= _QUICK)):
        return f"There is no unguided baseline; jaxcov report --baseline={MAKE} runs one of equal length."
    terminal.say("Running the unguided baseline ...")
    try:
        return run_baseline(run, inputs, own if keep else None).summary
    except InputError as error:
        if given:
            raise
        return f"The unguided baseline could not be run: {error}"


def _make_search_page(run: Run, moved: dict[str, Any], baseline: Any, keep: bool, terminal: Terminal) -> Page:
    inputs, missing = None, []
    try:
        inputs = reload_inputs(run, **moved, load=load_inputs).calibrated()
    except InputError as error:
        if baseline == MAKE or any(value is not None for value in moved.values()):
            raise
        if keep and run.path and (run.path / REPORT).exists():
            advice = f"{REPORT} would lose its examples; give --model or --data, or another --out"
            raise InputError(f"{error}. {advice}") from None
        missing = [f"No examples are shown: {error}. If files have moved, give --model or --data."]
        terminal.say(missing[0])
    page = search_page(run, inputs, _find_baseline(run, inputs, baseline, keep, terminal))
    page.reasons += missing
    return page


@naming(model="models")
@accepts_plugins
def report(
    run: Run | PathLike,
    out: PathLike | None = None,
    *,
    baseline: Run | PathLike | None = None,
    models: Sequence[Spec] | None = None,
    data: PathLike | None = None,
    domain: PathLike | None = None,
    verbose: bool = False,
    plugin: Any = None,
) -> Path:
    """Writes a run or a sweep as one HTML page.

    Args:
        run: A saved `Run` or `Sweep`, or its folder.
        out: A new file. By default `report.html` in that folder.
        baseline: An unguided run to show beside a search, "make" or "none". By default one is made if the
            search was short.
        models: The run's models, if their files have moved.
        data: Its data, likewise.
        domain: Its file of rules, likewise.
        verbose: Whether to print what the command prints.
        plugin: The modules or parts that the run used as plug-ins.

    Returns:
        The path of the page.

    Example:
        >>> _ = jaxcov.measure("lenet1", np.zeros((2, 28, 28, 1)), out="runs/blank")
        >>> jaxcov.report("runs/blank").as_posix()
        'runs/blank/report.html'
    """
    folder, terminal = (
        run.path if isinstance(run, Run) else as_path(getattr(run, "path", run)),
        Terminal(not verbose),
    )
    if folder is None:
        raise InputError("this run was not saved, so it has no report; give it an `out` folder")
    path = folder / REPORT if out is None else as_path(out)
    if out is not None:
        check_new(path)
    elif folder.is_dir():
        check_writable(folder)
    if (folder / "sweep.json").exists():
        page = pages.make_sweep_page(folder)
        if (folder / FLAGS).exists():
            flags = (folder / FLAGS).read_text(encoding="utf-8")
            page.sections.append(Section("This command repeats the sweep", [_format_command("sweep", flags)]))
    else:
        opened = load_run(folder)
        if opened.summary.get("method") in ("coverage", "mutate") and opened.summary["stopped"] in UNFINISHED:
            raise InputError(f"{folder} has not ended; --resume carries it on")
        with reading(folder, "a run"):
            recall_plugins(opened.summary)
            if is_search(opened.summary):
                moved = {"models": models, "data": data, "domain": domain}
                page = finish_page(opened, _make_search_page(opened, moved, baseline, out is None, terminal))
            else:
                page = finish_page(opened, pages.PAGES[opened.summary["method"]](opened))
    write_text(path, html(page))
    terminal.say(f"{page.verdict}.\nSaved in {path}")
    return path
