"""The `jaxcov` command: finds the subcommand, and turns how it ends into an exit status."""

import gc
import importlib
import io
import sys
from collections.abc import Sequence

import jaxcov
from jaxcov.cli.advice import fit_advice
from jaxcov.core.errors import InputError, OutOfMemoryError, choose, explaining_memory
from jaxcov.core.spelling import command_line

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130

# Each is a module of this package with `define(flags)` and `run(flags, arguments)`, imported when used.
COMMANDS = {
    "demo": "Train three small networks and find inputs on which they disagree.",
    "audit": "Find what a model's tests miss and where it fails, and write a report.",
    "report": "Write a run or a sweep as one HTML page.",
    "repair": "Fine-tune a model on its own faults, and measure the gain beside a control.",
    "inspect": "List a model's layers, shapes and neuron counts.",
    "coverage": "Measure how much of a model a data set exercises.",
    "prioritize": "Rank inputs by coverage or surprise, and find a small subset with the same coverage.",
    "generate": "Search for inputs on which models fail.",
    "mutate": "Score a test set by how many damaged copies of the model it exposes.",
    "replay": "Check that a run's findings still fail and obey their constraint.",
    "export": "Write a run's findings as marked text or WAV files, or one of its mutants as a model.",
    "detect": "Fit a detector of adversarial inputs for a recurrent model, or score inputs with one.",
    "sweep": "Run a command over a grid of flags, here or on a cluster, and tabulate the results.",
    "train": "Train a model and save it as one .safetensors file.",
}
_WITHOUT_PLUGINS = ("demo",)


def _overview() -> str:
    lines = "".join(f"  {name:<12}{purpose}\n" for name, purpose in COMMANDS.items())
    return f"Usage: jaxcov COMMAND [FLAGS]\n\n{lines}\n`jaxcov COMMAND --help` lists a command's flags."


def _dispatch(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_overview(), file=sys.stdout if argv else sys.stderr)
        return DONE if argv else BAD_INPUT
    if argv[0] == "--version":
        print(f"jaxcov {jaxcov.__version__}")
        return DONE
    purpose = choose("command", argv[0], COMMANDS)
    from jaxcov.cli import common

    command = importlib.import_module(f"jaxcov.cli.{argv[0].lower()}")
    flags, arguments = common.Flags(), getattr(command, "ARGUMENTS", ())
    if argv[0].lower() not in _WITHOUT_PLUGINS:
        flags.plugins(argv[1:])
    command.define(flags)
    if {"-h", "--help"} & set(argv):
        print(f"Usage: {' '.join(['jaxcov', argv[0], *arguments])} [FLAGS]\n\n{purpose}\n\n{flags.help()}")
        return DONE
    given = flags.parse(argv[1:], arguments)
    common.cache_compilations()
    try:
        with explaining_memory(*(name for name in ("batch_size", "shards", "rows") if name in flags.values)):
            return command.run(flags, *given)
    except InputError as error:
        # A sweep passes its flags on to another command.
        raise (
            error if argv[0].lower() == "sweep" else InputError(fit_advice(str(error), set(flags.values)))
        ) from None


@command_line()
def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not end a run
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except (InputError, OutOfMemoryError, OSError) as error:
        from jaxcov.core.terminal import printable

        print(f"jaxcov: {printable(error)}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("jaxcov: interrupted", file=sys.stderr)
        return INTERRUPTED


def program() -> int:
    """Runs `main` as the entry point of a process of its own."""
    gc.set_threshold(50_000)  # importing and tracing make many objects and little garbage
    return main()
