"""Searches of one model under changing weights, and the figures by which those are compared."""

from typing import Any, NamedTuple

import numpy as np

from jaxcov.backends.compiling import make_room
from jaxcov.backends.execution import ExecutionOptions
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.data.dataset import Dataset
from jaxcov.graph.model import Model
from jaxcov.graph.module import Params
from jaxcov.jobs.generate import generate
from jaxcov.planning.accuracy import Scores, clean_scores
from jaxcov.planning.inputs import Inputs
from jaxcov.search import oracles
from jaxcov.search.confirmation import Confirmer
from jaxcov.store.folder import Run


class Figures(NamedTuple):
    """The results of one set of weights on the held-out rows. Seeds that fail unchanged count apart."""

    accuracy: float | None
    rmse: float | None
    seeds: int  # that the search reached
    failing_seeds: int
    already_failing: int
    evaluations: int
    families: dict[str, int]  # failing seeds by kind of change, if the method tells them apart

    @property
    def failure_rate(self) -> float:
        """The share of the seeds that fail among those right unchanged, so that lost accuracy is no gain."""
        return self.failing_seeds / max(self.seeds - self.already_failing, 1)

    @classmethod
    def of(cls, scores: Scores, run: Run) -> "Figures":
        clean = (scores.values[0] if scores.measure == name else None for name in ("accuracy", "rmse"))
        families = {name: each["failing_seeds"] for name, each in run.summary.get("families", {}).items()}
        counts = {name: run.summary[name] for name in cls._fields[2:-1]}
        return cls(*clean, families=families, **counts)  # type: ignore[misc, arg-type]


def score_clean(inputs: Inputs, params: Params) -> Scores:
    """Returns the accuracy or the error of these weights on the unchanged rows."""
    subject, data = inputs.subjects[0].replace(params=params), inputs.data
    oracle = oracles.disagreement(inputs.task)
    execution = ExecutionOptions().resolve(default_batch_size([subject], len(data)))
    judge = Confirmer([subject], oracle, [], data, inputs.inferred.domain, execution, len(data))
    return clean_scores(inputs, rows := np.arange(len(data)), judge.judge_seeds(rows).answers)


class Searcher(NamedTuple):
    """Runs one method's search on a model, with any weights."""

    method: str
    model: Model
    profile: Dataset  # for a criterion that needs one
    settings: dict[str, Any]

    def __call__(self, params: Params, seeds: Dataset, evaluations: int, seed: int) -> Run:
        make_room()
        model = self.model.changed(params=params, source=None, builder=None)
        if (old := self.model.builder) and seeds.shape != self.profile.shape:  # to be sized for both
            model = model.changed(builder=old._replace(build=lambda shape: (old.build(shape)[0], params)))
        own = {"evaluations": evaluations, "seed": seed, "min_accuracy": 0, **self.settings}
        run = generate(self.method, model, seeds, profile=self.profile, **own)
        if run.summary["stopped"] == "interrupted":  # which would pass for a model with few faults
            raise KeyboardInterrupt
        return run
