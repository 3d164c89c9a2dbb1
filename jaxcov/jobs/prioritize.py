"""Ranks test inputs so that those most likely to expose a fault come first."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike
from scipy import sparse

from jaxcov.backends import hosts
from jaxcov.core.errors import InputError, choose, explaining_memory, naming
from jaxcov.core.files import PathLike, as_path, check_new, write_table
from jaxcov.core.keywords import PrioritizeKeywords
from jaxcov.core.options import NAME, SEED, TEXT, Options, option
from jaxcov.core.terminal import format_count
from jaxcov.coverage import ordering
from jaxcov.coverage.criteria.bits import BitCriterion
from jaxcov.coverage.criteria.ranks import TopKPatterns
from jaxcov.coverage.criteria.surprise import Surprise
from jaxcov.coverage.criterion import Coverage
from jaxcov.coverage.ordering import Order, Scores
from jaxcov.data.dataset import Dataset
from jaxcov.data.labels import class_labels
from jaxcov.data.loading import Data
from jaxcov.data.readers.arrays import as_arrays
from jaxcov.importers.loading import Spec
from jaxcov.jobs.coverage_job import CoverageJob
from jaxcov.plugins.naming import accepts_plugins
from jaxcov.store import folder, provenance

CRITERION = "nc:t=0.5"
RANKING = "ranking.csv"
MAX_BITS = 2**29  # that all rows set together; each is held twice, in five bytes

_STRATEGIES = ("cam", "ctm", "surprise", "gini", "entropy", "random")


@dataclass(frozen=True)
class RankingOptions(Options):
    strategy: str | None = option(
        NAME,
        None,
        f"One of {', '.join(_STRATEGIES)}. By default surprise if it applies, or cam.",
    )
    subset: str | None = option(
        TEXT, None, "A new .npz file for the fewest rows found that have the same coverage."
    )
    seed: int = option(SEED, 0, "Decides the random order.")


@dataclass(frozen=True)
class Ranking:
    """Rows are numbered as in the data file. An order is named by strategy and criterion: "cam nc"."""

    strategy: str
    orders: dict[str, Order] = field(repr=False)
    scores: dict[str, Scores] = field(repr=False)  # in the data's order, by criterion or baseline
    apfd: dict[str, float]  # by order, if the labels show a fault
    faults: Int[np.ndarray, " faults"] | None = field(repr=False)  # the misclassified rows
    subset: Int[np.ndarray, " kept"] = field(repr=False)  # has the data's coverage under every criterion
    coverage: list[Coverage] = field(repr=False)

    @property
    def order(self) -> Order:
        return self.orders[self.strategy]


def choose_strategy(job: CoverageJob, given: str | None) -> tuple[str, str]:
    """Returns the order's name, and that of its scores."""
    for name, criterion in job.criteria.items():
        if not isinstance(criterion, BitCriterion | TopKPatterns):
            raise InputError(
                f"--criterion={name} gives no single input a share of the coverage, so it cannot rank them"
            )
    first = next(iter(job.criteria))
    surprises = [name for name, criterion in job.criteria.items() if isinstance(criterion, Surprise)]
    given = given or ("surprise" if first in surprises else "cam")
    choose("--strategy", given, dict.fromkeys(_STRATEGIES))
    if given == "surprise" and not surprises:
        raise InputError("--strategy=surprise needs --criterion=lsa, dsa or mdsa")
    if given in ("gini", "entropy") and not job.inputs.meaning.single_class:
        raise InputError(
            f"--strategy={given} needs class scores; if the model gives them, say --task=classes"
        )
    if given not in ("cam", "ctm", "surprise"):
        return given, given
    name = surprises[0] if given == "surprise" else first
    return f"{'surprise' if given == 'ctm' and name in surprises else given} {name}", name


def _gather(job: CoverageJob) -> tuple[dict[str, sparse.csr_array], dict[str, np.ndarray]]:
    """Returns each criterion's bits and, by row, the surprises, the baselines' scores and the class."""
    job.start(detailed=True)
    tracker, columns, parts, held = job.tracker, defaultdict(list), defaultdict(list), 0
    with job.terminal.progress("rows", len(job.inputs.data)) as show:
        for rows, results in job.rows:
            job.note(rows, results)
            show(rows.stop, "")
            if job.inputs.meaning.single_class:
                for name, values in (
                    ordering.measure_uncertainty(results.logits) | {"predicted": results.predicted}
                ).items():
                    columns[name].append(values)
            for name, criterion, seen in zip(tracker.names, tracker.criteria, results.seen, strict=True):
                parts[name].append(criterion.matrix(seen) if isinstance(criterion, BitCriterion) else seen)
                if isinstance(criterion, Surprise):
                    columns[name].append(seen.value)
                if (held := held + parts[name][-1].size) > MAX_BITS:
                    raise InputError(
                        f"the rows set more than {MAX_BITS:,} bits; "
                        "rank fewer --rows, or count fewer --layers"
                    )
    bits = {name: _stack_bits(parts.pop(name)) for name in tracker.names}
    for matrix in bits.values() if job.not_finite else ():
        matrix.data &= job.results.finite.repeat(np.diff(matrix.indptr))
        matrix.eliminate_zeros()
    return bits, {name: np.concatenate(values) for name, values in columns.items()}


def _stack_bits(parts: list[Any]) -> sparse.csr_array:
    if sparse.issparse(parts[0]):
        return sparse.vstack(parts, format="csr")
    patterns = np.unique(np.concatenate(parts), axis=0, return_inverse=True)[1].ravel()
    return sparse.csr_array((np.ones(len(patterns), bool), patterns, np.arange(len(patterns) + 1)))


def _tabulate(
    data: Dataset, order: Order, columns: dict[str, Any]
) -> tuple[list[str], list[tuple[Any, ...]]]:
    names = data.row_names()
    cells = {"rank": range(1, len(order) + 1), "row": (order + data.first_row).tolist()}
    cells |= {} if names is None else {"file": [names[row] for row in order]}
    cells |= {name: values[order].tolist() for name, values in columns.items() if values is not None}
    return list(cells), list(zip(*cells.values(), strict=True))


@naming(criterion="criteria")
@explaining_memory("batch_size", "shards", "rows")
@accepts_plugins
def prioritize(
    model: Spec,
    data: Data,
    criteria: Any = CRITERION,
    *,
    labels: ArrayLike | None = None,
    out: PathLike | None = None,
    verbose: bool = False,
    **keywords: Unpack[PrioritizeKeywords],
) -> Ranking:
    """Ranks inputs by coverage, surprise and uncertainty, and finds a subset with the same coverage.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        data: The inputs, as `load_data` takes them.
        criteria: One criterion or several: each a plug-in, or a name with settings such as "kmnc:k=100".
        labels: Their labels, unless the data holds them. With labels each order gets its APFD.
        out: A new folder to save the run in.
        verbose: Whether to print what the command prints.
        **keywords: The other flags of `jaxcov prioritize`.

    Returns:
        A ranking, with the `order` of the chosen `strategy`, the `orders` of all, and the `subset`.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> ranking = jaxcov.prioritize(model, "digits", rows="0:20")
        >>> ranking.strategy, sorted(ranking.order) == list(range(20))
        ('cam nc:t=0.5', True)
    """
    settings: dict[str, Any] = dict(keywords)
    options = RankingOptions.among(settings)
    if options.subset and not options.subset.lower().endswith(".npz"):
        raise InputError(f"--subset takes the name of a new .npz file, got {options.subset!r}")
    if options.subset and hosts.leads():
        check_new(as_path(options.subset))
    others = {name: value for name, value in settings.items() if name not in options.names()}
    path = folder.destination(out)
    job = CoverageJob(model, data, labels, criteria, others, path, verbose)
    rows, (strategy, scored_by) = job.inputs.data, choose_strategy(job, options.strategy)
    provenance.require_alike(lambda: job.describe("prioritize", {}, None))
    bits, by_row = _gather(job)
    coverage = job.conclude()

    orders, scores, covers = {}, {}, []
    for name, matrix in bits.items():
        scores[name] = by_row.get(name, np.diff(matrix.indptr))
        covers.append(ordering.cover_greedily(matrix))
        orders[f"cam {name}"] = ordering.order_by_additional(covers[-1], scores[name])
        orders[f"{'surprise' if name in by_row else 'ctm'} {name}"] = ordering.order_by_score(scores[name])
    by_row["random"] = np.random.default_rng(options.seed).random(len(rows))
    for name in (name for name in _STRATEGIES if name in by_row):
        scores[name], orders[name] = by_row[name], ordering.order_by_score(by_row[name])
    every = sparse.hstack(list(bits.values()), format="csr") if len(bits) > 1 else matrix
    subset = np.sort(
        ordering.drop_redundant(every, ordering.cover_greedily(every) if len(bits) > 1 else covers[0])
    )

    truth = class_labels(rows) if job.labelled else None
    wrong = None if truth is None else (truth != by_row["predicted"]) | ~job.results.finite
    apfd = (
        {name: ordering.apfd(order, wrong) for name, order in orders.items()}
        if wrong is not None and wrong.any()
        else {}
    )
    ranking = Ranking(
        strategy,
        {name: order + rows.first_row for name, order in orders.items()},
        scores,
        apfd,
        None if wrong is None else np.flatnonzero(wrong) + rows.first_row,
        subset + rows.first_row,
        coverage,
    )
    shown = {"score": scores[scored_by], "predicted": by_row.get("predicted"), "label": truth}
    _publish(job, ranking, options, shown, path)
    return ranking


def _publish(
    job: CoverageJob, ranking: Ranking, options: RankingOptions, columns: dict[str, Any], path: Path | None
) -> None:
    data, terminal = job.inputs.data, job.terminal
    order, kept = ranking.order - data.first_row, ranking.subset - data.first_row
    header, first = _tabulate(data, order[:10], columns)
    terminal.say(f"First by {ranking.strategy}:")
    terminal.table(
        header, [[f"{c:.6g}" if isinstance(c, float) else str(c) for c in row] for row in first], 0
    )
    terminal.say()
    if ranking.apfd:
        terminal.table(["order", "APFD"], [(name, f"{value:.4f}") for name, value in ranking.apfd.items()])
    if ranking.faults is not None:
        ending = "" if ranking.apfd else ", so there is no APFD"
        terminal.say(f"{format_count(len(ranking.faults), 'row')} misclassified{ending}")
    terminal.say(f"{len(kept):,} of the {format_count(len(data), 'row')} have the same coverage as all")
    if path:  # first, since the profile may go into it
        folder.claim(path)
    job.save_profile()
    if path:
        in_force = dataclasses.replace(options, strategy=ranking.strategy.split()[0], subset=None).given()
        record = job.describe("prioritize", in_force, path)
        folder.write_text(path / folder.FLAGS, provenance.flag_file(record, path))
        write_table(path / RANKING, *_tabulate(data, order, columns))
        entries = {"apfd": ranking.apfd, "subset": ranking.subset.tolist()}
        job.save_summary(path, record, ranking.coverage, entries)
    if options.subset and hosts.leads():
        folder.write_arrays(as_path(options.subset), as_arrays(data, kept) | {"row": ranking.subset})
        terminal.say(f"Subset saved in {options.subset}")
