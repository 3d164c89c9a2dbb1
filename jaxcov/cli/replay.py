"""jaxcov replay"""

from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE, FAILED
from jaxcov.core.terminal import Terminal, format_count, format_rows
from jaxcov.importers.outputs import OutputOptions
from jaxcov.jobs.replay import Replay, replay
from jaxcov.planning.accuracy import SkillOptions
from jaxcov.planning.gates import FailureGate, announce

ARGUMENTS = ("RUN",)


def define_moved(flags: Flags, model: str = "") -> None:
    flags.texts("model", f"Where each of the run's models is now, if they have moved.{model}")
    flags.text("data", "Where the run's data is now, if it has moved.")
    flags.text("domain", "Where the run's --domain file is now, if it has moved.")


def define(flags: Flags) -> None:
    define_moved(flags, " Another model makes the findings its regression suite: it should pass them all.")
    flags.preprocessing()
    flags.options(FailureGate, OutputOptions, SkillOptions)


def _print_regression(terminal: Terminal, result: Replay) -> None:
    seeds = sorted(set(result.failing))
    left = f"; seed rows: {format_rows(seeds)}" if seeds else ""
    terminal.say(
        f"Of {format_count(result.findings, 'finding')}, {len(result.not_failing):,} now pass "
        f"and {len(result.failing):,} still fail{left}"
    )
    announce(terminal, FailureGate(result.max_failing_seeds).on_failures(len(seeds)))


def run(flags: Flags, folder: str) -> int:
    given, terminal = {name: flags[name] for name in ("data", "domain")} | flags.settings(), Terminal()
    if flags["model"] or any(flags[name] for name in ("divide", "mean", "std", "bgr")):
        given["models"], given["preprocessing"] = map(list, zip(*flags.specs(), strict=True))
    result = replay(folder, **given)
    faults = {"outside the constraint": result.breaking_constraint}
    if result.max_failing_seeds is not None:
        _print_regression(terminal, result)
    elif result.ok:
        passed = (
            f"{format_count(result.findings, 'finding')} replayed: each still fails and obeys its constraint."
        )
        terminal.say(passed if result.findings else "The run has no findings to replay.")
    else:
        faults = {"no longer failing": result.not_failing} | faults
    for fault, rows in faults.items():
        if rows:
            terminal.say(
                f"{format_count(len(rows), 'finding')} of {result.findings:,} {fault}; "
                f"seed rows: {format_rows(rows)}"
            )
    return DONE if result.ok else FAILED
