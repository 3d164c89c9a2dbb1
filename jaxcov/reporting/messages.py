"""Prints what a job tells its user before and after its work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxcov.core.terminal import Terminal, format_count
from jaxcov.coverage.criterion import Coverage
from jaxcov.data.dataset import Dataset
from jaxcov.graph.blocks.neurons import parse_part
from jaxcov.importers.black_box.wrapping import explain_black_box
from jaxcov.importers.loading import find_architecture
from jaxcov.planning import gates
from jaxcov.planning.accuracy import Scores
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.plan import Plan
from jaxcov.planning.profiling import Source, Training
from jaxcov.planning.sampling import describe_sample
from jaxcov.reporting.blocks import pick_main_entry, print_blocks, tabulate_blocks
from jaxcov.reporting.showing import overview
from jaxcov.tasks.unmasked import reads_padding

_SEARCH_SETTINGS = (
    "constraint",
    "step",
    "steps",
    "linf",
    "gradient_linf",
    "bound_unit",
    "patch_size",
    "patch_corner",
    "max_gap",
    "sign_change",
    "neuron_choice",
    "orientation",
    "state_weight",
    "retry",
    "generation",
    "radius",
    "max_edits",
    "baseline",
    "scheduler",
    "alpha",
    "beta",
    "oracle",
    "evaluations",
)
_REACH_SETTINGS = ("step", "linf", "gradient_linf", "strength", "patch_size", "beta", "radius", "max_edits")
_ENDINGS = {
    "interrupted": "Interrupted. What was found so far is kept, and --resume carries on.",
    "coverage": "Stopped by --until_coverage.",
    "seconds": "Stopped by --seconds.",
    "evaluations": "Stopped by --evaluations.",
}


def setting_text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _format_settings(plan: Plan) -> str:
    return " ".join(
        f"--{name}={setting_text(plan.settings[name])}" for name in _SEARCH_SETTINGS if name in plan.settings
    )


def _describe_scaling(plan: Inputs, index: int) -> str:
    def numbers(values: tuple[float, ...]) -> str:
        return ",".join(f"{value:g}" for value in values) if len(values) <= 4 else f"({len(values)} numbers)"

    scaling, divide = plan.models[index].preprocessing, plan.subjects[index].divide
    text = "BGR" if scaling.bgr else "x"
    if divide != 1:
        text += f" / {divide:g}"
    if scaling.mean != (0,):
        text += f" - {numbers(scaling.mean)}"
    return text if scaling.std == (1,) else f"({text}) / {numbers(scaling.std)}"


def _describe_rows(data: Dataset) -> str:
    how = (
        f", {name} {setting_text(value)}" for name, value in data.options.given().items() if name != "rows"
    )
    return f"rows {data.first_row}:{data.first_row + len(data)} of {data.source or 'an array'}{''.join(how)}"


def _print_input_roles(terminal: Terminal, inputs: Inputs) -> None:
    first, *joined = (each.name for each in inputs.data.layout)
    divided = {name: f" / {divisor:g}" for name, divisor in inputs.models[0].divisors if divisor != 1}
    roles = [f"{first} is x", *(f"{name}{divided.get(name, '')} is varied too" for name in joined)]
    roles += [f"{name}{divided.get(name, '')} is fixed" for name in inputs.data.fixed]
    terminal.say(f"Inputs: {'; '.join(roles)}")


def describe_black_box(name: str, reason: str) -> str:
    return f"{name} is tested as a black box, without its gradients or neurons, since {reason}."


def _print_cautions(terminal: Terminal, inputs: Inputs) -> None:
    if inputs.data.layout:
        _print_input_roles(terminal, inputs)
    for name, model in zip(inputs.names, inputs.models, strict=False):
        if reason := explain_black_box(model):
            terminal.say(describe_black_box(name, reason))
        if model.source and find_architecture(model.source.spec):
            terminal.say(f"{model.name} is untrained; for trained weights give {model.name}@FILE.h5")
        if inputs.inferred.domain.padding is not None and reads_padding(model.graph):
            terminal.say(
                f"{model.name} has no mask, so its answers depend on the padding; "
                "--length and --padding_side should be those of its training"
            )


def _print_profile(terminal: Terminal, profile: Source) -> None:
    if isinstance(profile, Training):
        terminal.say(f"Profile: {_describe_rows(profile.data)}")
    elif profile:
        terminal.say(f"Profile: made from {format_count(profile.rows, 'row')}")


def print_inputs(terminal: Terminal, inputs: Inputs, profile: Source) -> None:
    (subject,) = inputs.subjects
    terminal.say(f"Data: {_describe_rows(inputs.data)}; {inputs.inferred.description}")
    _print_profile(terminal, profile)
    blocks = {part[0] for name in subject.layers if (part := parse_part(name))}
    counts = {"block": len(blocks), "layer": sum(not parse_part(name) for name in subject.layers)}
    places = " and ".join(format_count(count, noun) for noun, count in counts.items() if count)
    size = f"{format_count(subject.neurons, 'neuron')} in {places or '0 layers'}"
    terminal.say(f"Model: {inputs.names[0]}, with {size}; it sees {_describe_scaling(inputs, 0)}")
    _print_cautions(terminal, inputs)


def _print_unused(terminal: Terminal, names: Sequence[str]) -> None:
    if names:
        terminal.say(f"Not used by this method on this data: {', '.join(f'--{name}' for name in names)}")


def print_mutation_setup(
    terminal: Terminal, inputs: Inputs, scores: Scores | None, max_gap: float, unused: Sequence[str]
) -> None:
    _print_unused(terminal, unused)
    if not inputs.subjects[0].meaning.discrete:
        error = f"RMSE: {scores.values[0]:.4g}. " if scores else ""
        terminal.say(f"{error}A row kills a mutant if an output moves by more than --max_gap={max_gap:g}.")
    elif scores:
        terminal.say(f"Accuracy: {scores.values[0]:.2%}")
    else:
        terminal.say("The data has no labels, so the mutants are held to the model's own answers.")


def _format_score(covered: float, total: int | None) -> str:
    if total is not None:
        return f"{covered}/{total}"
    return f"{covered:.6g}" if covered % 1 else f"{covered:.0f}"


def print_coverage(terminal: Terminal, layers: Sequence[str], results: Sequence[Coverage]) -> None:
    if terminal.quiet:
        return
    tables = [tabulate_blocks(result.layers) for result in results]
    for result, table in zip(results, tables, strict=True):
        print_blocks(terminal, result.criterion, table)
    layers = () if any(table.rows for table in tables) else layers
    results = [result._replace(layers=table.others) for result, table in zip(results, tables, strict=True)]
    scored = [layer for result in results for layer in result.layers]
    names = dict.fromkeys([*filter(set(scored).__contains__, layers), *scored])
    rows = [
        [name, *(_format_score(*r.layers[name]) if name in r.layers else "" for r in results)]
        for name in names
    ]
    rows.append(["all layers", *(_format_score(r.covered, r.total) for r in results)])
    rows.append(["", *(f"{r.value:.2%}" if r.total is not None else "" for r in results)])
    terminal.table(["layer", *(result.criterion for result in results)], rows)
    for result in results:
        if result.note:
            terminal.say(f"{result.criterion}: {result.note}")


def print_plan(terminal: Terminal, plan: Plan, profile: Source) -> None:
    terminal.say(f"Seeds: {_describe_rows(plan.data)}")
    _print_profile(terminal, profile)
    terminal.say(f"Domain: {plan.inferred.description}; task: {plan.task}")
    terminal.say(f"Search: {plan.method} {_format_settings(plan)}")
    _print_unused(terminal, plan.unused)
    _print_cautions(terminal, plan)


def print_models(terminal: Terminal, plan: Plan, scores: Scores | None) -> None:
    header = ["model", "input", "neurons"]
    rows: list[list[object]] = [
        [name, _describe_scaling(plan, i), "" if plan.models[i].is_black_box else plan.subjects[i].neurons]
        if i < len(plan.models)
        else [name, "", ""]
        for i, name in enumerate(plan.names)
    ]
    if scores:
        header.append(f"clean {scores.measure} ({format_count(scores.rows, 'seed')})")
        rows = [
            [*row, f"{value:.1%}" if scores.measure == "accuracy" else f"{value:.4g}"]
            for row, value in zip(rows, scores.values, strict=True)
        ]
    terminal.say()
    terminal.table(header, rows, text_columns=2)
    terminal.say()


def _advise_on_no_findings(plan: Plan, summary: dict[str, Any]) -> str:
    seeds, evaluations = (
        format_count(summary["seeds"], "seed"),
        format_count(summary["evaluations"], "evaluation"),
    )
    tried = f"Nothing found. Tried {seeds} in {evaluations}, with {_format_settings(plan)}."
    if summary["seeds"] and summary["already_failing"] == summary["seeds"]:
        return f"{tried}\nEvery seed fails already: check the preprocessing."
    if summary["stopped"] == "seconds":
        return f"{tried}\nTry more --seconds, or fewer --rows."
    ideas = [
        "more seeds",
        "more --evaluations" if plan.search.sufficient_budget(1, 1) else "more --steps",
        *(
            f"a larger --{name}"
            for name in _REACH_SETTINGS
            if plan.settings.get(name) not in (None, float("inf"))
        ),
    ]
    if plan.settings.get("max_gap"):
        ideas.append("a smaller --max_gap")
    if plan.settings.get("sign_change"):
        ideas.append("--nosign_change")
    return f"{tried}\nTry {', '.join(ideas[:-1])} or {ideas[-1]}."


def print_summary(terminal: Terminal, plan: Plan, summary: dict[str, Any], folder: Path | None) -> None:
    before = f"{'differing' if plan.compares else 'failing'} before any change"
    always = {"seeds": "seeds", "already_failing": before, "findings": "findings"}
    if_any = {
        "not_finite": "  with a NaN or infinite output",
        "failing_seeds": "  seeds that they come from",
        "distinct_faults": "  distinct (expected, got) pairs",
        "out_of_steps": "out of steps",
        "stalled": "stalled",
        "unconfirmed": "too close to call",
        "cut_short": "cut short",
        "never_mutated": "seeds that were never mutated",
        "duplicates": "found again",
        "queued": "queued",
        "evaluations": "evaluations",
    }
    if_any |= {"changed": "seeds that were changed"} if plan.search.every_test else {}
    rows = [
        (label, summary[key]) for key, label in (always | if_any).items() if key in always or summary.get(key)
    ]
    if plan.search.every_test:
        rows.append(("adversary rate", f"{summary['adversary_rate'] or 0:.2%}"))
    rows.append(("seconds searching", f"{summary['seconds']['search']:.1f}"))
    rows.append(("seconds compiling", f"{summary['seconds']['compile']:.1f}"))
    terminal.table(["", ""], rows)
    terminal.say()
    of_seeds = summary.get("seed_coverage", [])
    covered = (
        [
            plan.names[c["model"]],
            c["criterion"],
            _format_score(c["covered"], c["total"]),
            *(f"{each['value']:.1%}" if each["total"] else "" for each in (c, *of_seeds[index : index + 1])),
        ]
        for index, c in enumerate(summary["coverage"])
    )
    header = ["model", "criterion", "covered", "coverage", *(["by the seeds alone"] if of_seeds else [])]
    if summary["coverage"]:
        terminal.table(header, covered, text_columns=2)
    for sentence in describe_sample(summary):
        terminal.say(sentence)
    terminal.say()
    if summary["coverage"]:
        main = pick_main_entry(summary["coverage"])
        print_blocks(terminal, main["criterion"], tabulate_blocks(main["layers"]))
    if quality := summary.get("quality"):
        measures = ([name, *(f"{v or 0:.4g}" for v in pair.values())] for name, pair in quality.items())
        terminal.table(["measure", "seeds", "tests"], measures)
        terminal.say()
    if families := summary.get("families"):
        for name, own in families.items():
            outcome = "fail" if own.get("keeps_answer", True) else "get another answer, perhaps rightly"
            outcome = "make the models differ" if plan.compares else outcome
            terminal.say(
                f"{name}: {own['failing_seeds']:,} of {own['seeds']:,} seeds {outcome}; {own['bound']}"
            )
        terminal.say()
    if summary["stopped"] in _ENDINGS:
        terminal.say(_ENDINGS[summary["stopped"]])
    if not summary["findings"]:
        terminal.say(_advise_on_no_findings(plan, summary))
    if folder:
        pointer = f"; see {folder / overview(plan)[0]}" if summary["findings"] else ""
        terminal.say(f"Saved in {folder}{pointer}")
    gates.announce(terminal, summary.get("gates", ()))
