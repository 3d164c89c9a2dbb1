"""jaxcov prioritize"""

from jaxcov.cli import coverage
from jaxcov.cli.common import Flags
from jaxcov.jobs.prioritize import CRITERION, RankingOptions, prioritize


def define(flags: Flags) -> None:
    coverage.define(flags, CRITERION, [RankingOptions])


def run(flags: Flags) -> int:
    return coverage.run(flags, prioritize)
