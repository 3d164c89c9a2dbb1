"""The page of a search: its verdict, its faults and its coverage."""

import io
from typing import Any

import numpy as np

from jaxcov.core.domain import IMAGE, TEXT
from jaxcov.core.files import print_table
from jaxcov.core.task import find_task
from jaxcov.core.terminal import format_count
from jaxcov.data.labels import class_labels
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.sampling import describe_sample
from jaxcov.reporting.comparison import hold_to_first, state_verdict
from jaxcov.reporting.html import comparison, coverage, examples, faults
from jaxcov.reporting.html.faults import Group
from jaxcov.reporting.html.page import (
    DownloadLink,
    Fold,
    Page,
    Picture,
    Section,
    Share,
    Table,
    embed_figure,
    uri,
)
from jaxcov.reporting.messages import describe_black_box
from jaxcov.reporting.progress import plot_progress
from jaxcov.search.auto.portfolio import DISCRETE, NATURAL
from jaxcov.store.folder import Part, Run

# So that a page stays small, however many findings there are.
_SHOWN_GROUPS, _OPEN_GROUPS, _EXAMPLES, _MEDIA_BYTES = 20, 4, 3, 8 * 2**20
_CLASSES = 20
_BOUNDS = ("constraint", "linf", "patch_size", "alpha", "beta", "radius", "max_edits")
_ENDINGS = {
    "running": "The run has not ended, so these are the figures so far.",
    "interrupted": "The run was interrupted, so these are the figures so far.",
}


def _share(part: int, whole: int) -> str:
    return f"{part / (whole or 1):.1%}"


def _keeps_answer(summary: dict[str, Any], inputs: Inputs | None) -> bool:
    """Tells whether the changes that were found leave the right answer as it is."""
    if "families" in summary:
        return all(
            own.get("keeps_answer", True) for own in summary["families"].values() if own["failing_seeds"]
        )
    is_text = inputs is not None and inputs.inferred.domain.kind == TEXT
    return not is_text or summary["settings"].get("mutations") == ["smiles"]


def _verdict(summary: dict[str, Any], cut_short: bool, keeps_answer: bool) -> str:
    if "comparison" in summary:
        return state_verdict(summary, cut_short)
    right = summary["seeds"] - summary["already_failing"]
    searched = summary.get("changed", right)
    if failing := summary["failing_seeds"]:
        how = (
            "fail after a change"
            if keeps_answer
            else "get another answer after a change that may deserve one"
        )
        if len(summary["compared"]) > 1:
            how = "make the models disagree after a change"
        sentence = f"{failing:,} of {format_count(right, 'input')} ({_share(failing, right)}) {how}"
        return f"At least {sentence}" if cut_short else sentence
    if summary["seeds"] and not right:
        return "Every input fails before any change"
    if not searched:
        return "No input was searched, since " + (
            "the search was cut short" if cut_short else "none could be changed"
        )
    sentence = f"No failure was found from {format_count(searched, 'input')}"
    return f"{sentence}, but the search was cut short" if cut_short else sentence


def _describe_typical_change(findings: Part, rows: Any, inputs: Inputs | None) -> str:
    """Describes the least and the median, over the seeds, of each seed's smallest change."""
    seeds, distances = findings["seed_row"][rows], findings["distance"][rows]
    order = np.argsort(distances)
    least = np.sort(distances[order][np.unique(seeds[order], return_index=True)[1]])
    smallest, median = (examples.format_distance(inputs, least[at]) for at in (0, (len(least) - 1) // 2))
    return f"the first at a change of {smallest}" + (f" and half by {median}" if len(least) > 2 else "")


def _list_reasons(run: Run, findings: Part, inputs: Inputs | None) -> list[str]:
    summary, settings = run.summary, run.summary["settings"]
    reasons = [_ENDINGS[summary["stopped"]]] if summary["stopped"] in _ENDINGS else []
    if run.cut_short and not reasons:
        reasons.append(
            "The budget ended before every row had been searched; a larger one may find many more."
        )
    models = zip(summary["compared"], summary["models"], strict=False)
    reasons += [describe_black_box(name, own["black_box"]) for name, own in models if "black_box" in own]
    if compares := "comparison" in summary:
        reasons += comparison.list_reasons(summary, findings, inputs)
    if judges := [each for each in summary.get("plugins", ()) if each["role"] in ("oracle", "task")]:
        judge = min(judges, key=lambda each: each["role"] != "oracle")
        reasons.append(f"The {judge['role']} {judge['name']}, a plug-in, decides what is a failure.")
    elif settings.get("max_gap") is not None and (
        gap := (inputs.meaning if inputs else find_task(settings["task"])).gap
    ):
        gaps = ",".join(f"{each:g}" for each in np.ravel(settings["max_gap"]))
        what = "Held to the first model, the second differs with" if compares else "A failure is"
        reasons.append(f"{what} {gap} of more than --max_gap={gaps}.")
    for name, own in summary.get("families", {}).items():
        count = own["failing_seeds"]
        outcome = "fail" if own.get("keeps_answer", True) else "get another answer"
        outcome = "differ" if compares else outcome
        sentence = f"{name.capitalize()} changes make {count:,} {outcome} of the {own['seeds']:,} tried"
        sentence = sentence if own["seeds"] else f"{name.capitalize()} changes were not tried"
        if count and name not in (NATURAL, DISCRETE):
            sentence += f", {_describe_typical_change(findings, findings['family'] == name, inputs)}"
        reasons.append(f"{sentence}. Bound: {own['bound']}.")
        if count and not own.get("keeps_answer", True) and not compares:
            reasons[-1] += " Such a change may alter the right answer, so these need not be faults."
    if summary["findings"] and "families" not in summary:
        found = format_count(summary["findings"], "finding")
        typical = _describe_typical_change(findings, slice(None), inputs)
        reasons.append(f"The search made {found} from these inputs, {typical}.")
    if "families" not in summary and (bounds := [name for name in _BOUNDS if name in settings]):
        reasons.append(f"Bound: {' '.join(f'--{name}={settings[name]}' for name in bounds)}.")
    if broken := summary.get("not_finite"):
        reasons.append(f"In {format_count(broken, 'finding')} an output is NaN or infinite.")
    if (wrong := summary.get("already_failing")) and not compares:
        reasons.append(f"Apart from these, {format_count(wrong, 'input')} failed before any change.")
    if untried := summary["data"]["rows"] - summary["seeds"]:
        reasons.append(f"The search ended with {format_count(untried, 'row')} untried.")
    if entries := summary.get("seed_coverage") or summary["coverage"]:
        what = "The data's own rows" if "seed_coverage" in summary else "The search's inputs"
        model = f" on {summary['compared'][0]}" if entries[-1]["model"] else ""
        reasons.append(f"{coverage.describe_coverage(entries, what)}{model}.")
        reasons += describe_sample(summary) + coverage.weakest_layers(entries)
    return reasons


def _fold_examples(run: Run, groups: list[Group], inputs: Inputs) -> list[Fold]:
    # Each kind of change has its largest group shown, or a common kind would hide a graver one.
    leading = set({group.change: index for index, group in reversed(list(enumerate(groups)))}.values())
    chosen = sorted(range(len(groups)), key=lambda index: index not in leading)[:_SHOWN_GROUPS]
    groups = [groups[index] for index in chosen]
    places = [group.seeds[:_EXAMPLES].tolist() for group in groups]
    whole = faults.read_whole_findings(run, [place for own in places for place in own])
    folds, room = list[Fold](), _MEDIA_BYTES
    show = comparison.make_example if "comparison" in run.summary else examples.make_example
    for group, own in zip(groups, places, strict=True):
        shown = []
        for place in own:
            if room > 0:
                shown.append(show(inputs, run.summary["compared"], whole[place]))
                room -= sum(len(p.uri) + len(p.sound) for p in shown[-1].shown if isinstance(p, Picture))
        if shown:
            note = f"{group.change}; {format_count(len(group.seeds), 'seed')}"
            folds.append(Fold(f"{group.expected} → {group.got}", shown, len(folds) < _OPEN_GROUPS, note))
    return folds


def _report_faults(run: Run, findings: Part, inputs: Inputs | None) -> list[Any]:
    sides = ["expected", "got"]
    if compares := "comparison" in run.summary:
        sides, findings = run.summary["compared"], hold_to_first(findings, run.summary["settings"]["task"])
    if not (groups := faults.group_findings(run, findings, inputs)):
        return []
    if compares:
        groups = [own._replace(expected=comparison.name_reference(own.expected, inputs)) for own in groups]
    details = findings.get("detail", [""] * len(findings["kind"]))
    header = [*sides, "change", "seeds", "findings", "smallest change", "its seed's row"]
    rows = [
        [
            *own[:3],
            len(own.seeds),
            own.findings,
            details[first] or examples.format_distance(inputs, float(findings["distance"][first])),
            str(findings["seed_row"][first]),
        ]
        for own in groups
        for first in own.seeds[:1]
    ]
    print_table(text := io.StringIO(), [header, *rows])
    every = [Table(header, rows, 3), DownloadLink(uri("text/csv", text.getvalue().encode()), "faults.csv")]
    folds = _fold_examples(run, groups, inputs) if inputs else []
    legend = f"By {' → '.join(sides)} and kind of change, with the smallest examples first."
    if inputs and inputs.inferred.domain.kind == IMAGE:
        legend += " In a difference, red is brighter and blue is darker."
    return [legend, *folds, Fold(f"Every group ({len(groups):,})", every, open=not folds)]


def _report_classes(findings: Part, inputs: Inputs | None) -> list[Any]:
    if not inputs or not inputs.meaning.single_class or inputs.data.y is None:
        return []
    labels, count = class_labels(inputs.data), inputs.subjects[0].classes
    seeds = np.unique(findings.get("seed_row", np.zeros(0, int))) - inputs.data.first_row
    rows, failing = (np.bincount(own, minlength=count) for own in (labels, labels[seeds]))
    names, shares = dict(enumerate(inputs.data.classes or ())), failing / np.maximum(rows, 1)
    worst = [int(n) for n in np.argsort(-shares, kind="stable") if rows[n]][:_CLASSES]
    table = [
        [names.get(n, str(n)), int(rows[n]), int(failing[n]), Share(f"{shares[n]:.1%}", shares[n])]
        for n in worst
    ]
    absent = [names.get(n, str(n)) for n in np.flatnonzero(rows == 0).tolist()]
    blocks: list[Any] = [Table(["class", "rows", "failing seeds", "share"], table)]
    if absent:
        more = ", ..." if len(absent) > _CLASSES else ""
        blocks.append(f"No row has these {len(absent):,} classes: {', '.join(absent[:_CLASSES])}{more}")
    return blocks


def _failing_after(summary: dict[str, Any], evaluations: int) -> int:
    spent, failing = ([0, *(p[key] for p in summary["timeline"])] for key in ("evaluations", "failing_seeds"))
    return round(np.interp(evaluations, spent, failing))


def _report_coverage(summary: dict[str, Any], unguided: dict[str, Any] | str) -> list[Any]:
    columns = {"the data": summary["seed_coverage"]} if "seed_coverage" in summary else {}
    columns["with the findings" if columns else "this run"] = summary["coverage"]
    timeline, sentence = summary.get("timeline"), unguided
    if isinstance(unguided, dict):
        spent, title = unguided["evaluations"], "unguided"
        if abs(spent - summary["evaluations"]) > summary["evaluations"] / 20:
            title += f", {format_count(spent, 'evaluation')}"
        columns[title] = unguided["coverage"]
        spent = min(spent, summary["evaluations"])
        ours, theirs = (_failing_after(each, spent) for each in (summary, unguided))
        sentence = (
            f"Failing seeds by evaluation {spent:,}, read off the plot: {ours:,}, and {theirs:,} unguided."
        )
    blocks = coverage.tables(columns, summary["compared"][: 1 + max(e["model"] for e in summary["coverage"])])
    if timeline:
        figure = plot_progress(summary, unguided if isinstance(unguided, dict) else None)
        blocks.append(embed_figure(figure, "Coverage and failures as the search went on"))
    return [*blocks, sentence]


def search_page(run: Run, inputs: Inputs | None, unguided: dict[str, Any] | str) -> Page:
    """Builds the page of a search. `unguided` is the baseline's summary, or the reason why there is none."""
    # A run that was killed as it began has no counts yet.
    summary, findings = {"already_failing": 0, **run.summary}, faults.read_light_columns(run)
    verdict = _verdict(summary, run.cut_short, _keeps_answer(summary, inputs))
    page = Page("", verdict, _list_reasons(run, findings, inputs))
    measures = [
        [name, *(f"{v or 0:.4g}" for v in own.values())] for name, own in summary.get("quality", {}).items()
    ]
    page.sections = [
        Section("Differences without a change", comparison.report_unchanged(summary, inputs)),
        Section(
            "Differences after a change" if "comparison" in summary else "Faults",
            _report_faults(run, findings, inputs),
        ),
        Section("Classes", _report_classes(findings, inputs)),
        Section("Quality", [Table(["measure", "seeds", "tests"], measures)] if measures else []),
        Section("Coverage", _report_coverage(summary, unguided) if summary["coverage"] else []),
    ]
    return page
