"""Limits on a run's results, which decide the exit status in a user's CI."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.core.options import SHARE, Options, option, several, whole
from jaxcov.core.terminal import Terminal
from jaxcov.coverage.criterion import Coverage

Gate = dict[str, Any]  # `flag`, `of`, `limit`, `value` and `passed`


@dataclass(frozen=True)
class CoverageGate(Options):
    min_coverage: tuple[float, ...] | None = option(
        several(SHARE, repeats=True),
        None,
        "Exit with 1 if a criterion's coverage is below this share. One for all, or one for each as A,B.",
    )

    def on_coverage(self, coverage: Sequence[Sequence[Coverage]]) -> list[Gate]:
        """By model, then by criterion. Given results before the work, it refuses what it could not judge."""
        if not self.min_coverage:
            return []
        count, gates = len(coverage[0]), []
        if len(self.min_coverage) not in (1, count):
            names = ", ".join(result.criterion for result in coverage[0])
            raise InputError(
                f"--min_coverage has {len(self.min_coverage)} values; give one, or one each for {names}"
            )
        for model, results in enumerate(coverage):
            for least, result in zip(self.min_coverage * count, results, strict=False):
                if least and result.total is None:
                    raise InputError(
                        f"{result.criterion} has no total to take a share of; "
                        "give --min_coverage one value for each criterion, and 0 for this one"
                    )
                of = result.criterion + f" of model {model}" * (len(coverage) > 1)
                gates += [_gate("min_coverage", of, least, result.value, result.value >= least)] * bool(least)
        return gates


@dataclass(frozen=True)
class FailureGate(Options):
    max_failing_seeds: int | None = option(whole(0), None, "Exit with 1 if more seeds than this fail.")

    def on_failures(self, seeds: int, tried: int | None = None, remedy: str | None = None) -> list[Gate]:
        """`remedy` is given for a search that did not reach every row, and says what would.

        Such a search does not pass, and nor does one that could try no seed.
        """
        if (most := self.max_failing_seeds) is None:
            return []
        of = "failing seeds" if tried is None else f"failing seeds of {tried:,} tried"
        if remedy:
            of += f", before the budget had reached every row with every kind of change; {remedy}"
        return [_gate("max_failing_seeds", of, most, seeds, seeds <= most and tried != 0 and not remedy)]


def _gate(*values: Any) -> Gate:
    return dict(zip(("flag", "of", "limit", "value", "passed"), values, strict=True))


def told(gate: Gate) -> str:
    found = f"{gate['of']} is {gate['value']:.2%}"
    if gate["flag"] == "max_failing_seeds":
        found = f"{gate['value']:,} {gate['of']}"
    return f"{'Passed' if gate['passed'] else 'FAILED'} --{gate['flag']}={gate['limit']}: {found}"


def announce(terminal: Terminal, gates: Sequence[Gate]) -> None:
    for gate in gates:
        terminal.say(told(gate))
