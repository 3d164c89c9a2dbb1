"""`--reduce`: gathers what a reduction reads, selects, and appraises the selection."""

import abc
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.jobs.mutate.evaluation import Evaluation
from jaxcov.jobs.mutate.mutant_set import MutantSet, check_stored_alike
from jaxcov.jobs.mutate.settings import DEEPKERNEL, PROBE, ChoiceOptions
from jaxcov.methods import deepkernel
from jaxcov.mutation import probing
from jaxcov.mutation.kills import ErrorCounts, Kills
from jaxcov.mutation.selection import RANDOM_SUBSETS, TEST_SETS, Appraiser, Numbers, Selection
from jaxcov.planning.profiling import Training

_POOL = 20  # rows that the original is run on, for each of the probe


class MutantReduction(abc.ABC):
    """A way to keep a few mutants. It checks its settings when it is made, before any work."""

    weighted: bool  # whether its score uses the weights

    def __init__(self, mutant_set: MutantSet, settings: dict[str, Any]) -> None:
        self.mutant_set, self.options = mutant_set, ChoiceOptions.among(settings)
        self.rng = np.random.default_rng(mutant_set.target.options.seed)
        self.unseen = np.arange(len(mutant_set.inputs.data))  # the test rows that play no part in the choice
        self.settings: dict[str, Any] = {}

    @abc.abstractmethod
    def select(self, evaluation: Evaluation, numbers: Numbers) -> Selection: ...

    def appraise(self, selection: Selection, kills: Kills, errors: ErrorCounts) -> dict[str, Any]:
        """Returns the summary's entry, given the kills of all mutants that were to be reduced."""
        appraiser = Appraiser(kills, self.unseen, selection, self.rng)
        sizes, weights = np.bincount(selection.groups), selection.weights if self.weighted else None
        return {
            "method": self.options.reduce,
            "removed": 1 - len(selection.kept) / len(selection.groups),
            "groups": len(sizes),
            "minority": int((sizes == 1).sum()),
            "duplicates": len(selection.groups) - len(np.unique(selection.features, axis=0)),
            "mutation_score": float(np.average(errors.scores[selection.kept], weights=weights)),
            "aer": float(np.average(errors.error_rates[selection.kept], weights=weights)),
            "test_sets": TEST_SETS,
            "test_rows": len(self.unseen),
            "weighted": appraiser.subset(selection.kept, selection.weights),
            **({} if self.weighted else {"unweighted": appraiser.subset(selection.kept)}),
            "random_subsets": RANDOM_SUBSETS,
            "random": appraiser.random_subsets(),
            "diversity_and_effectiveness": appraiser.diversity_and_effectiveness(),
        }


class KernelReduction(MutantReduction):
    """DeepKernel's reduction, which groups mutants by features of one layer's kernel."""

    weighted = False

    def __init__(self, mutant_set: MutantSet, settings: dict[str, Any], training: Training | None) -> None:
        super().__init__(mutant_set, settings)
        self.own = deepkernel.KernelOptions.among(settings)
        self.layer = deepkernel.layer_of(mutant_set.target.graph, self.own)
        self.settings = self.own.given() | {"kernel_layer": self.layer}

    def select(self, evaluation: Evaluation, numbers: Numbers) -> Selection:
        original = deepkernel.features(
            self.mutant_set.target.weight(self.layer, "kernel"), self.own.neighbours
        )

        def vector(number: int) -> np.ndarray:
            change = evaluation.make_change(number)
            if change.graph and self.layer not in change.graph.weights:
                return np.zeros_like(original)  # the layer is gone
            kernel = change.weights.get(self.layer, {}).get("kernel")
            return (
                original
                if kernel is None
                else deepkernel.features(np.nan_to_num(kernel), self.own.neighbours)
            )

        return deepkernel.select(np.array(list(map(vector, numbers))), self.options.keep, self.own, self.rng)


def _overlap(a: Dataset, b: Dataset) -> bool:
    if a.source and (a.source, a.options.split) == (b.source, b.options.split):
        return a.first_row < b.first_row + len(b) and b.first_row < a.first_row + len(a)
    return len(a) == len(b) and a.sha256() == b.sha256()


def _take(data: Dataset, rows: Numbers) -> Dataset:
    return Dataset(data.take(rows), fixed=data.take_fixed(rows))


class ProbeReduction(MutantReduction):
    """Reduces by behaviour on training rows or, without any, on test rows that the appraisal leaves out."""

    weighted = True

    def __init__(self, mutant_set: MutantSet, settings: dict[str, Any], training: Training | None) -> None:
        super().__init__(mutant_set, settings)
        data, most = mutant_set.inputs.data, _POOL * self.options.probe_rows
        if training and not _overlap(training.data, data):
            check_stored_alike(training.data, data)
            self.pool = _take(training.data, evenly_spaced(len(training.data), most))
        elif len(data) < 4:
            raise InputError("--reduce=probe needs --profile, or 4 rows of --data at least")
        else:
            rows = np.sort(self.rng.choice(len(data), min(len(data) // 4, most), replace=False))
            self.pool, self.unseen = _take(data, rows), np.setdiff1d(self.unseen, rows)
        self.settings = {"probe_rows": self.options.probe_rows}

    def select(self, evaluation: Evaluation, numbers: Numbers) -> Selection:
        margins = evaluation.make_scorer(self.pool).own_margins
        usual = np.median(margins[usable]) if (usable := np.isfinite(margins) & (margins > 0)).any() else 1.0
        narrowest = np.where(usable, margins, np.inf).argsort(kind="stable")[: self.options.probe_rows]
        probe = evaluation.make_scorer(_take(self.pool, narrowest))
        drops = evaluation.measure_drops(probe, numbers.tolist()) / np.float32(usual)
        return probing.select(drops, probe.labels, probe.classes, self.options.keep, self.rng)


REDUCTIONS: dict[str, type[KernelReduction | ProbeReduction]] = {
    DEEPKERNEL: KernelReduction,
    PROBE: ProbeReduction,
}
