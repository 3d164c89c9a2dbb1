"""What a run tells its user before and after its work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxcov.core.terminal import Terminal, counted
from jaxcov.coverage.criterion import Coverage
from jaxcov.data.dataset import Dataset
from jaxcov.importers.loading import zoo_architecture
from jaxcov.planning import gates
from jaxcov.planning.accuracy import Scores
from jaxcov.planning.inputs import Inputs
from jaxcov.planning.plan import Plan
from jaxcov.planning.profiling import Source, Training
from jaxcov.planning.sampling import describe_sample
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
_ENDINGS = {
    "interrupted": "Interrupted. What was found so far is kept, and --resume carries on.",
    "coverage": "Stopped by --until_coverage.",
    "seconds": "Stopped by --seconds.",
    "evaluations": "Stopped by --evaluations.",
}


def setting_text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    return (
        f"{value:g}"
        if isinstance(value, float)
        else str(value).lower()
        if isinstance(value, bool)
        else str(value)
    )


def _tried(plan: Plan) -> str:
    return " ".join(
        f"--{name}={setting_text(plan.settings[name])}" for name in _SEARCH_SETTINGS if name in plan.settings
    )


def _scaling(plan: Inputs, index: int) -> str:
    def numbers(values: tuple[float, ...]) -> str:
        return ",".join(f"{value:g}" for value in values) if len(values) <= 4 else f"({len(values)} numbers)"

    scaling, divide = plan.models[index].preprocessing, plan.subjects[index].divide
    text = ("BGR" if scaling.bgr else "x") + f" / {divide:g}" * (divide != 1)
    text += f" - {numbers(scaling.mean)}" * (scaling.mean != (0,))
    return text if scaling.std == (1,) else f"({text}) / {numbers(scaling.std)}"


def _rows(data: Dataset) -> str:
    how = (
        f", {name} {setting_text(value)}" for name, value in data.options.given().items() if name != "rows"
    )
    return f"rows {data.first_row}:{data.first_row + len(data)} of {data.source or 'an array'}{''.join(how)}"


def _several_inputs(terminal: Terminal, inputs: Inputs) -> None:
    first, *joined = (each.name for each in inputs.data.layout)
    divided = {name: f" / {divisor:g}" for name, divisor in inputs.models[0].divisors if divisor != 1}
    told = [f"{first} is x", *(f"{name}{divided.get(name, '')} is varied too" for name in joined)]
    told += [f"{name}{divided.get(name, '')} is fixed" for name in inputs.data.fixed]
    terminal.say(f"Inputs: {'; '.join(told)}")


def _cautions(terminal: Terminal, inputs: Inputs) -> None:
    if inputs.data.layout:
        _several_inputs(terminal, inputs)
    for model in inputs.models:
        if model.source and zoo_architecture(model.source.spec):
            terminal.say(f"{model.name} is untrained; for trained weights give {model.name}@FILE.h5")
        if inputs.inferred.domain.padding is not None and reads_padding(model.graph):
            terminal.say(
                f"{model.name} has no mask, so its answers depend on the padding; "
                "--length and --padding_side should be those of its training"
            )


def _profile(terminal: Terminal, profile: Source) -> None:
    if isinstance(profile, Training):
        terminal.say(f"Profile: {_rows(profile.data)}")
    elif profile:
        terminal.say(f"Profile: made from {counted(profile.rows, 'row')}")


def print_inputs(terminal: Terminal, inputs: Inputs, profile: Source) -> None:
    (subject,) = inputs.subjects
    terminal.say(f"Data: {_rows(inputs.data)}; {inputs.inferred.description}")
    _profile(terminal, profile)
    size = f"{counted(subject.neurons, 'neuron')} in {counted(len(subject.layers), 'layer')}"
    terminal.say(f"Model: {inputs.names[0]}, with {size}; it sees {_scaling(inputs, 0)}")
    _cautions(terminal, inputs)


def _unused(terminal: Terminal, names: Sequence[str]) -> None:
    if names:
        terminal.say(f"Not used by this method on this data: {', '.join(f'--{name}' for name in names)}")


def mutating(
    terminal: Terminal, inputs: Inputs, scores: Scores | None, max_gap: float, unused: Sequence[str]
) -> None:
    _unused(terminal, unused)
    if not inputs.subjects[0].meaning.discrete:
        error = f"RMSE: {scores.values[0]:.4g}. " if scores else ""
        terminal.say(f"{error}A row kills a mutant if an output moves by more than --max_gap={max_gap:g}.")
    elif scores:
        terminal.say(f"Accuracy: {scores.values[0]:.2%}")
    else:
        terminal.say("The data has no labels, so the mutants are held to the model's own answers.")


def _score(covered: float, total: int | None) -> str:
    return (
        f"{covered}/{total}" if total is not None else f"{covered:.6g}" if covered % 1 else f"{covered:.0f}"
    )


def coverage(terminal: Terminal, layers: Sequence[str], results: Sequence[Coverage]) -> None:
    if terminal.quiet:
        return
    scored = [layer for result in results for layer in result.layers]
    names = dict.fromkeys([*filter(set(scored).__contains__, layers), *scored])
    rows = [[name, *(_score(*r.layers[name]) if name in r.layers else "" for r in results)] for name in names]
    rows.append(["all layers", *(_score(r.covered, r.total) for r in results)])
    rows.append(["", *(f"{r.value:.2%}" * (r.total is not None) for r in results)])
    terminal.table(["layer", *(result.criterion for result in results)], rows)
    for result in results:
        if result.note:
            terminal.say(f"{result.criterion}: {result.note}")


def opening(terminal: Terminal, plan: Plan, profile: Source) -> None:
    terminal.say(f"Seeds: {_rows(plan.data)}")
    _profile(terminal, profile)
    terminal.say(f"Domain: {plan.inferred.description}; task: {plan.task}")
    terminal.say(f"Search: {plan.method} {_tried(plan)}")
    _unused(terminal, plan.unused)
    _cautions(terminal, plan)


def models(terminal: Terminal, plan: Plan, scores: Scores | None) -> None:
    header = ["model", "input", "neurons"]
    rows: list[list[object]] = [
        [name, _scaling(plan, i), plan.subjects[i].neurons] if i < len(plan.models) else [name, "", ""]
        for i, name in enumerate(plan.names)
    ]
    if scores:
        header.append(f"clean {scores.measure} ({counted(scores.rows, 'seed')})")
        rows = [
            [*row, f"{value:.1%}" if scores.measure == "accuracy" else f"{value:.4g}"]
            for row, value in zip(rows, scores.values, strict=True)
        ]
    terminal.say()
    terminal.table(header, rows, text_columns=2)
    terminal.say()


def _nothing_found(plan: Plan, summary: dict[str, Any]) -> str:
    seeds, evaluations = counted(summary["seeds"], "seed"), counted(summary["evaluations"], "evaluation")
    tried = f"Nothing found. Tried {seeds} in {evaluations}, with {_tried(plan)}."
    if summary["seeds"] and summary["already_failing"] == summary["seeds"]:
        return f"{tried}\nEvery seed fails already: check the preprocessing."
    if summary["stopped"] == "seconds":
        return f"{tried}\nTry more --seconds, or fewer --rows."
    ideas = [
        "more seeds",
        "more --evaluations" if plan.search.sufficient_budget(1, 1) else "more --steps",
        *(
            f"a larger --{name}"
            for name in (
                "step",
                "linf",
                "gradient_linf",
                "strength",
                "patch_size",
                "beta",
                "radius",
                "max_edits",
            )
            if plan.settings.get(name) not in (None, float("inf"))
        ),
    ]
    ideas += ["a smaller --max_gap"] * bool(plan.settings.get("max_gap")) + [
        "--nosign_change"
    ] * plan.settings.get("sign_change", False)
    return f"{tried}\nTry {', '.join(ideas[:-1])} or {ideas[-1]}."


def closing(terminal: Terminal, plan: Plan, summary: dict[str, Any], folder: Path | None) -> None:
    always = {"seeds": "seeds", "already_failing": "failing before any change", "findings": "findings"}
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
    seconds = summary["seconds"]
    terminal.table(
        ["", ""],
        [
            *rows,
            *[("adversary rate", f"{summary['adversary_rate'] or 0:.2%}")] * plan.search.every_test,
            ("seconds searching", f"{seconds['search']:.1f}"),
            ("seconds compiling", f"{seconds['compile']:.1f}"),
        ],
    )
    terminal.say()
    of_seeds = summary.get("seed_coverage", [])
    covered = (
        [
            plan.names[c["model"]],
            c["criterion"],
            _score(c["covered"], c["total"]),
            *(f"{each['value']:.1%}" * bool(each["total"]) for each in (c, *of_seeds[index : index + 1])),
        ]
        for index, c in enumerate(summary["coverage"])
    )
    header = ["model", "criterion", "covered", "coverage", *["by the seeds alone"] * bool(of_seeds)]
    terminal.table(header, covered, text_columns=2)
    for sentence in describe_sample(summary):
        terminal.say(sentence)
    terminal.say()
    if quality := summary.get("quality"):
        measures = ([name, *(f"{v or 0:.4g}" for v in pair.values())] for name, pair in quality.items())
        terminal.table(["measure", "seeds", "tests"], measures)
        terminal.say()
    if families := summary.get("families"):
        for name, own in families.items():
            outcome = "fail" if own.get("keeps_answer", True) else "get another answer, perhaps rightly"
            terminal.say(
                f"{name}: {own['failing_seeds']:,} of {own['seeds']:,} seeds {outcome}; {own['bound']}"
            )
        terminal.say()
    if summary["stopped"] in _ENDINGS:
        terminal.say(_ENDINGS[summary["stopped"]])
    if not summary["findings"]:
        terminal.say(_nothing_found(plan, summary))
    if folder:
        terminal.say(f"Saved in {folder}" + f"; see {folder / overview(plan)[0]}" * bool(summary["findings"]))
    gates.announce(terminal, summary.get("gates", ()))
