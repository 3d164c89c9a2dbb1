"""Flags that commands share. Each command has its own set, so one command's flag is an error in another."""

import contextlib
import dataclasses
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from jaxcov.backends.kernel_cache import configure_cache, make_cache_settings
from jaxcov.core.errors import InputError
from jaxcov.core.options import SWITCH, TEXTS, Options
from jaxcov.core.terminal import printable
from jaxcov.coverage.registry import help_text
from jaxcov.data.readers.arrays import read_vector
from jaxcov.importers.loading import KINDS, Spec, open_model
from jaxcov.plugins.loading import load_plugins

MODEL_HELP = f"A{KINDS[1:]}."
_EACH = "Give it once, or once for each --model."
_VECTOR = "One number, one for each channel or feature (A,B,C), or FILE.npz:KEY."


@contextlib.contextmanager
def _refusing_bad_flags() -> Iterator[None]:
    try:
        yield
    except (flags.Error, UnicodeDecodeError) as error:
        raise InputError(str(error).removeprefix("ERROR:: ")) from None


class Flags:
    """A command's absl flags, parsed only as text: `Options` check the values, for Python callers too."""

    def __init__(self) -> None:
        self.values, self._options = flags.FlagValues(), list[str]()

    def __getitem__(self, name: str) -> Any:
        return self.values[name].value

    def text(self, name: str, help: str, default: str | None = None) -> None:
        flags.DEFINE_string(name, default, help, flag_values=self.values)

    def texts(self, name: str, help: str) -> None:
        flags.DEFINE_multi_string(name, None, help, flag_values=self.values)

    def options(self, *groups: type[Options]) -> None:
        for field in (field for group in groups for field in dataclasses.fields(group)):
            if field.name in self.values:  # methods share some
                continue
            kind, help = field.metadata["kind"], field.metadata["help"]
            if field.default is not None and kind is not SWITCH:
                help += f" By default {str(field.default).strip('(,)')}."
            define: Any = {SWITCH: flags.DEFINE_boolean, TEXTS: flags.DEFINE_multi_string}.get(
                kind, flags.DEFINE_string
            )
            define(field.name, None, help, flag_values=self.values)
            self._options.append(field.name)

    def inputs(self) -> None:
        """Defines --model, --data and the preprocessing."""
        self.texts("model", MODEL_HELP)
        self.text(
            "data",
            "An .npz, .npy, .csv, .tsv, .txt, .wav or IDX file, a folder of those, of images or of Drebin "
            "feature lists, or digits, mnist or cifar10.",
        )
        self.preprocessing()

    def preprocessing(self) -> None:
        self.texts(
            "divide",
            f"The model sees (x / divide - mean) / std. By default 255 for grey levels, 32768 for "
            f"16-bit sound, else 1. {_EACH}",
        )
        self.texts("mean", f"{_VECTOR} {_EACH}")
        self.texts("std", f"{_VECTOR} {_EACH}")
        bgr: Any = flags.MultiFlag(
            flags.BooleanParser(),
            flags.ArgumentSerializer(),
            "bgr",
            None,
            f"Reverse the channels first. {_EACH}",
            boolean=True,
        )
        flags.DEFINE_flag(bgr, flag_values=self.values)

    def profile(self) -> None:
        self.text(
            "profile",
            "Training data as --data takes it, or a saved profile. By default the train split of --data.",
        )

    def plugins(self, argv: Sequence[str]) -> None:
        """Defines --plugin and loads its modules at once, since their methods may bring further flags."""
        self.texts("plugin", "Repeatable. A module or a .py file, whose parts are then known by their names.")
        with _refusing_bad_flags():
            self.values(["jaxcov", *argv], known_only=True)
        load_plugins([name for name in self["plugin"] or () if name])
        self.values.unparse_flags()

    def help(self) -> str:
        def entry(flag: flags.Flag) -> str:
            name = f"--[no]{flag.name}" if flag.boolean else f"--{flag.name}"
            text = flag.help.partition(";\n")[0]  # absl appends a sentence to flags that repeat
            return textwrap.fill(text, 100, initial_indent=f"  {name:<20}", subsequent_indent=" " * 22)

        entries = [entry(self.values[name]) for name in self.values]
        entries.append(f"  {'--flagfile':<20}Reads more flags from a file, one on each line.")
        if "criterion" in self.values:
            entries += ["", help_text()]
        return "\n".join(entries)

    def parse(self, argv: Sequence[str], arguments: Sequence[str]) -> list[str]:
        with _refusing_bad_flags():
            _, *given = self.values(["jaxcov", *argv])
        if len(given) < len(arguments):
            raise InputError(f"{arguments[len(given)]} is missing")
        if extra := given[len(arguments) :]:
            raise InputError(f"unexpected argument {extra[0]!r}; flags are written --name=value")
        return given

    def required(self, name: str) -> Any:
        if not self[name]:
            raise InputError(f"--{name} is required")
        return self[name]

    def settings(self) -> dict[str, Any]:
        names = [*self._options, *(name for name in ("profile", "save_profile") if name in self.values)]
        return {name: self[name] for name in names if self[name] is not None}

    def specs(self, *further: str) -> list[tuple[str, dict[str, Any]]]:
        """Returns each --model, and then the `further` ones, with its preprocessing."""
        specs = [*self.required("model"), *further]
        each: list[dict[str, Any]] = [{} for _ in specs]
        for name in ("divide", "mean", "std", "bgr"):
            values = self[name] or []
            if len(values) not in (0, 1, len(specs)):
                raise InputError(f"--{name} is given {len(values)} times for {len(specs)} models. {_EACH}")
            for settings, value in zip(each, values * len(specs), strict=False):
                settings[name] = parse_vector(value) if name in ("mean", "std") else value
        return list(zip(specs, each, strict=True))

    def models(self, *further: str) -> list[Spec]:
        tokenizer = self.settings().get("tokenizer")
        return [open_model(spec, tokenizer, **preprocessing) for spec, preprocessing in self.specs(*further)]

    def spec(self) -> tuple[str, dict[str, Any]]:
        if len(specs := self.specs()) > 1:
            raise InputError(f"this command takes one --model, got {len(specs)}")
        return specs[0]

    def model(self) -> Spec:
        spec, preprocessing = self.spec()
        return open_model(spec, self.settings().get("tokenizer"), **preprocessing)


def parse_vector(text: str) -> Any:
    return read_vector(text) if ".npz:" in text.lower() else re.split(r"\s*,\s*|\s+", text.strip("[]() "))


def cache_compilations() -> None:
    """Keeps compiled kernels between commands, if there is a safe place for them."""
    try:
        configure_cache(make_cache_settings())
    except InputError as error:
        print(f"jaxcov: {printable(error)}", file=sys.stderr)
    except OSError:
        pass  # a read-only home costs time, and nothing else
