"""Prints the results of `mutate`."""

from typing import Any

from jaxcov.core.terminal import Terminal, format_count
from jaxcov.jobs.mutate.results import LISTING
from jaxcov.mutation.operators.catalogue import find_operator
from jaxcov.store.folder import Part

_CLASSES, _SURVIVORS = 20, 10  # that are shown
_COUNTS = ("mutants", "passed", "kept", "survived")
_APPRAISAL = {
    "score_error": "score error",
    "worst_score_error": "worst",
    "aer_error": "AER error",
    "rank_correlation": "rank correlation",
    "diversity": "diversity",
    "distance": "distance",
}


def _percent(value: float | None) -> str:
    return "" if value is None else f"{value:.2%}"


def _number(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['mean']:.4f} ± {value['deviation']:.4f}"
    return "none" if value is None else f"{value:.4f}"


def group_notes(notes: dict[str, str]) -> list[str]:
    """Returns each different note once, after the operators that it is about."""
    return [
        f"{', '.join(name for name in notes if notes[name] == note)}: {note}"
        for note in dict.fromkeys(notes.values())
    ]


def _print_operators(terminal: Terminal, summary: dict[str, Any]) -> None:
    counts = [name for name in _COUNTS if name != "kept" or "reduction" in summary]
    made = {name: own for name, own in summary["operators"].items() if own["mutants"]}
    rows = [
        [
            name,
            find_operator(name).title if name in made else "",
            *(own[n] for n in counts),
            _percent(own["mutation_score"]),
            _percent(own["aer"]),
        ]
        for name, own in (made | {"all": summary}).items()
    ]
    terminal.table(["operator", "", *counts, "score", "AER"], rows, text_columns=2)
    for line in group_notes({name: own["note"] for name, own in summary["operators"].items() if own["note"]}):
        terminal.say(line)


def _warn_of_filter(terminal: Terminal, summary: dict[str, Any]) -> None:
    """Prints a warning if the filter, more than the test set, decides the score."""
    right, limit = sum(own["rows"] for own in summary["classes"]), summary["settings"].get("max_error", 1)
    if right * limit < 1:
        terminal.say(
            f"\nWith {format_count(right, 'row')}, the filter drops every mutant that is killed. "
            "Give --max_error=1, or --reuse the mutants of a larger test set."
        )
    elif 2 * summary["passed"] < summary["mutants"]:
        gap = " or --max_gap" if "max_gap" in summary["settings"] else ""
        terminal.say(
            f"\nThe filter dropped most mutants. Lower --ratio or --sigma, or raise --max_error{gap}."
        )


def _print_classes(terminal: Terminal, summary: dict[str, Any]) -> None:
    ranked = sorted(summary["classes"], key=lambda own: (own["mutation_score"], own["aer"] or 0))[:_CLASSES]
    rows = [
        [own["name"], own["rows"], _percent(own["mutation_score"]), _percent(own["aer"])] for own in ranked
    ]
    terminal.say()
    terminal.table(["class", "rows right", "score", "AER"], rows)
    weakest = ", ".join(summary["classes"][label]["name"] for label in summary["weakest_classes"])
    terminal.say(f"Weakest classes, whose rows expose the fewest mutants: {weakest}")


def _print_retrained(terminal: Terminal, summary: dict[str, Any]) -> None:
    low, high = (_percent(end(summary["control_accuracies"])) for end in (min, max))
    accuracy = low if low == high else f"{low} to {high}"
    terminal.say(f"\nRetrained mutants are held to a control with accuracy {accuracy}.")
    if own := summary.get("statistical"):
        terminal.say(
            f"Killed by DeepCrime's test: {own['killed']:,} of {own['tested']:,}. "
            f"Unstable, for a power below 0.8: {format_count(own['unstable'], 'verdict')}."
        )
        terminal.say(
            "That test decides which of them survived. Their score is of the first training alone, "
            "so it holds noise too. A larger --ratio or more --repeats give the test more power."
        )
    else:
        terminal.say("With --repeats=1, a kill of theirs may be nothing but the noise of training.")


def _print_reduction(terminal: Terminal, summary: dict[str, Any]) -> None:
    own = summary["reduction"]
    terminal.say(
        f"\n{own['method']} kept {summary['kept']:,} of {summary['passed']:,} mutants "
        f"({own['removed']:.1%} removed), which score {_percent(own['mutation_score'])}. "
        f"It found {format_count(own['groups'], 'group')}; "
        f"{own['duplicates']:,} mutants have the same features as another."
    )
    terminal.say(
        f"Against all of them, on {own['test_sets']} test sets from {format_count(own['test_rows'], 'row')} "
        "that played no part in the choice:"
    )
    subsets = {
        "unweighted": "kept",
        "weighted": "kept, weighted",
        "random": f"{own['random_subsets']} random",
    }
    rows = [
        [title, *(_number(own[key][name]) for name in _APPRAISAL)]
        for key, title in subsets.items()
        if key in own
    ]
    terminal.table(["subset", *_APPRAISAL.values()], rows)
    spearman = own["diversity_and_effectiveness"]
    if None in spearman.values():
        return
    terminal.say(
        f"Spearman's correlation of diversity with effectiveness: {_number(spearman['all_subsets'])} over "
        f"random subsets of all sizes, {_number(spearman['equal_size'])} at this size."
    )


def closing(terminal: Terminal, summary: dict[str, Any], table: Part, saved: bool) -> None:
    if terminal.quiet:
        return
    terminal.say()
    _print_operators(terminal, summary)
    _warn_of_filter(terminal, summary)
    if not summary["kept"]:
        terminal.say("No mutant passed, so there is no score.")
        return
    if summary["weakest_classes"]:
        _print_classes(terminal, summary)
    if survivors := summary["survivors"]:
        where = f"; {LISTING} lists them all" if saved and len(survivors) > _SURVIVORS else ""
        terminal.say(f"\n{format_count(len(survivors), 'mutant')} survived{where}:")
        changes = dict(zip(table["name"].tolist(), table["change"].tolist(), strict=True))
        shown = survivors[:: -(-len(survivors) // _SURVIVORS)]
        terminal.table(["", ""], [[name, changes[name]] for name in shown], text_columns=2)
    if "control_accuracies" in summary:
        _print_retrained(terminal, summary)
    if "reduction" in summary:
        _print_reduction(terminal, summary)
    terminal.say(
        f"\nMutation score: {_percent(summary['mutation_score'])} "
        f"of {format_count(summary['passed'], 'mutant')}"
    )
