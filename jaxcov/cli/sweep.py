"""jaxcov sweep"""

import csv
import importlib
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from jaxcov.cli.common import Flags, parse_vector
from jaxcov.cli.main import DONE, FAILED
from jaxcov.core.errors import InputError, choose
from jaxcov.core.files import as_path
from jaxcov.core.terminal import format_count, printable
from jaxcov.data.settings import listed
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.jobs.sweep.commands import COMMANDS, GENERATE, PerModel
from jaxcov.jobs.sweep.grid import Point, check_size
from jaxcov.jobs.sweep.job import SweepOptions, sweep
from jaxcov.store.folder import FLAGS, find_free_name, write_text

_FLAGS = re.compile(r"\s*(?:(?P<label>(?!--)[^:]+):\s*)?(?P<flags>--.*)", re.DOTALL)


def define(flags: Flags) -> None:
    flags.text("command", f"One of {', '.join(COMMANDS)}. By default {GENERATE}.", GENERATE)
    flags.texts("base", "A file of that command's flags, such as a run's flags.txt. A later one overrides.")
    flags.texts(
        "grid",
        "Repeatable. FLAG=A,B,C is an axis; put a value that holds commas in double quotes. "
        "'AXIS=LABEL: --FLAG=A --FLAG=B' adds one value to an axis, which sets all those flags.",
    )
    flags.text(
        "out", "A new folder, or an earlier sweep's to carry on. By default the first free runs/sweep-N."
    )
    flags.text(
        "cluster", "A Dask scheduler's address, or local to start one. By default all runs in this process."
    )
    flags.options(SweepOptions)


def keywords(command: str, *argv: str) -> dict[str, Any]:
    """Parses a command's flags, `--flagfile` too, for `sweep`. An empty value stands for the default."""
    choose("--command", command, COMMANDS)
    flags = Flags()
    flags.plugins(argv)
    importlib.import_module(f"jaxcov.cli.{command.lower()}").define(flags)
    flags.parse(argv, ())
    given = {name: flags[name] for name in flags.values if flags.values[name].present}
    given = {name: None if value in ("", [""]) else value for name, value in given.items()}
    for name, values in split_preprocessing(given)[0].items():
        values = [parse_vector(value) if name in ("mean", "std") else value for value in values or ()]
        given[name] = PerModel(values) if len(values) > 1 else next(iter(values), None)
    return given


def _parse_values(name: str, text: str) -> Iterator[tuple[str, list[str]]]:
    """Yields the labels of one `--grid` entry, each with the flags that it stands for."""
    try:
        if several := _FLAGS.fullmatch(text):
            yield (several["label"] or text).strip(), shlex.split(several["flags"])
        else:
            yield from ((value or "default", [f"--{name}={value}"]) for value in listed(text))
    except (ValueError, csv.Error) as error:
        raise InputError(f"--grid={name}={text}: {error}") from None


def _parse_axes(entries: Sequence[str]) -> dict[str, dict[str, list[str]]]:
    axes: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for entry in entries:
        name, _, text = entry.partition("=")
        if not (name := name.strip().lstrip("-")) or not text.strip():
            raise InputError(f"--grid takes FLAG=A,B,C or 'AXIS=LABEL: FLAGS', got {entry!r}")
        for label, argv in _parse_values(name, text):
            if axes[name].setdefault(label, argv) is not argv:
                raise InputError(f"--grid gives {name}={label} twice")
    return axes


def _flag_file(flags: Flags) -> str:
    """Returns the flags that repeat the sweep, given a new --out."""
    given = {
        name: flags[name] for name in ("plugin", "command", "grid", *SweepOptions.names()) if flags[name]
    }
    given["base"] = [str(as_path(file).absolute()) for file in flags["base"] or ()]
    lines = (
        f"--{name}={each}"
        for name, value in given.items()
        for each in ([value] if isinstance(value, str) else value)
    )
    return "".join(" ".join(line.splitlines()) + "\n" for line in lines)


def run(flags: Flags) -> int:
    command, axes, base = flags["command"], _parse_axes(flags["grid"] or ()), dict[str, Any]()
    check_size(map(len, axes.values()), SweepOptions.among(flags.settings()).repeats)
    for file in flags["base"] or ():
        base |= keywords(command, f"--flagfile={file}")
    grid = {
        name: {text: keywords(command, *argv) for text, argv in axis.items()} for name, axis in axes.items()
    }
    out, cluster = flags["out"] or find_free_name("sweep"), flags["cluster"] or None
    result = sweep(base, grid, out=out, command=command, cluster=cluster, verbose=True, **flags.settings())
    write_text(result.path / FLAGS, _flag_file(flags))
    for point in result.failed:
        failed = f"{format_count(len(point.errors), 'run')} failed at {Point(point.labels, {})}"
        print(printable(f"jaxcov: {failed}: {point.errors[0]}"), file=sys.stderr)
    return FAILED if result.failed else DONE
