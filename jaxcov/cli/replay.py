"""jaxcov replay"""

from jaxcov.cli.common import Flags
from jaxcov.cli.main import DONE, FAILED
from jaxcov.runs.replay import replay
from jaxcov.terminal import Terminal, counted, listed

ARGUMENTS = ("RUN",)


def define(flags: Flags) -> None:
    flags.texts("model", "Where each of the run's models is now, if they have moved.")
    flags.text("data", "Where the run's data is now, if it has moved.")
    flags.text("domain", "Where the run's --domain file is now, if it has moved.")


def run(flags: Flags, folder: str) -> int:
    result, terminal = (
        replay(folder, models=flags["model"], data=flags["data"], domain=flags["domain"]),
        Terminal(),
    )
    faults = {
        "no longer failing": result.not_failing,
        "outside the constraint": result.breaking_constraint,
    }
    for fault, rows in faults.items():
        if rows:
            terminal.say(
                f"{counted(len(rows), 'finding')} of {result.findings:,} {fault}; seed rows: {listed(rows)}"
            )
    if result.ok:
        passed = f"{counted(result.findings, 'finding')} replayed: each still fails and obeys its constraint."
        terminal.say(passed if result.findings else "The run has no findings to replay.")
    return DONE if result.ok else FAILED
