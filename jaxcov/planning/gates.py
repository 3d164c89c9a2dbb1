"""Limits on a run's results, which decide the exit status in a user's CI."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.core.options import SHARE, Options, option, several, whole
from jaxcov.core.spelling import respell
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
        """Judges results by model and criterion. Called before the work, it refuses what has no share."""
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
                of = f"{result.criterion} of model {model}" if len(coverage) > 1 else result.criterion
                if least:
                    gates.append(_make_gate("min_coverage", of, least, result.value, result.value >= least))
        return gates


@dataclass(frozen=True)
class FailureGate(Options):
    max_failing_seeds: int | None = option(whole(0), None, "Exit with 1 if more seeds than this fail.")

    def on_failures(self, seeds: int, tried: int | None = None, remedy: str | None = None) -> list[Gate]:
        """Judges the number of failing seeds. A search that could try no seed does not pass.

        Nor does one that did not reach every row, for which `remedy` says what would.
        """
        if (most := self.max_failing_seeds) is None:
            return []
        of = "failing seeds" if tried is None else f"failing seeds of {tried:,} tried"
        if remedy:
            of += f", before the budget had reached every row with every kind of change; {remedy}"
        return [_make_gate("max_failing_seeds", of, most, seeds, seeds <= most and tried != 0 and not remedy)]


def _make_gate(*values: Any) -> Gate:
    return dict(zip(("flag", "of", "limit", "value", "passed"), values, strict=True))


def describe_gate(gate: Gate) -> str:
    found = f"{gate['of']} is {gate['value']:.2%}"
    if gate["flag"] == "max_failing_seeds":
        found = f"{gate['value']:,} {gate['of']}"
    return f"{'Passed' if gate['passed'] else 'FAILED'} --{gate['flag']}={gate['limit']}: {found}"


def explain_gates(gates: Sequence[Gate]) -> str:
    """Returns a line for each gate, with those that failed first."""
    lines = map(describe_gate, sorted(gates, key=lambda gate: gate["passed"]))
    return respell("\n".join(lines)) or "No gate was set"


def announce(terminal: Terminal, gates: Sequence[Gate]) -> None:
    for gate in gates:
        terminal.say(describe_gate(gate))
