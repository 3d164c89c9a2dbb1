"""Retraining on differences that the models' majority labels, beside controls that train as long."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

import jaxcov
from experiments.papers.deepxplore_domains import (
    TINY_TRAINING,
    Domain,
    adversarial,
    columns,
    differences,
    domains,
    drawn,
    runs,
    shown,
    trained,
)
from experiments.papers.driver import Context
from experiments.papers.tables import Measure, Row, Span, Table
from jaxcov.core.files import PathLike
from jaxcov.data.dataset import Dataset

NO_MAJORITY = -1

_VOTED, _NOTHING = "DeepXplore's", "nothing"
_PAPERS = {"epochs": 5, "batch_size": 256, "optimizer": "adadelta"}


def majority(answers: Int[np.ndarray, "n models"]) -> Int[np.ndarray, " n"]:
    """The class that more than half of the models give."""
    allies = (answers[:, :, None] == answers[:, None]).sum(axis=2)
    leading = answers[np.arange(len(answers)), allies.argmax(axis=1)]
    return np.where(2 * allies.max(axis=1) > answers.shape[1], leading, NO_MAJORITY)


def _accuracy(model: PathLike, x: np.ndarray, y: np.ndarray) -> float:
    return jaxcov.measure(model, x, labels=y, min_accuracy=0).accuracy or 0.0


def _sizes(context: Context) -> tuple[int, int]:
    """Rows of the training set, and inputs added to them."""
    return context.sized((200, 4), (3000, 100), (60_000, 100))


def _settings(context: Context) -> dict[str, Any]:
    return context.sized(TINY_TRAINING, _PAPERS, _PAPERS)


def _rows(context: Context, domain: Domain, index: int) -> Iterator[Row]:
    (rows, count), name, start = _sizes(context), domain.names[index], domain.models(context)[index]
    train, test = (
        jaxcov.load_data(domain.data, split="train", rows=f"0:{rows}"),
        jaxcov.load_data(domain.data),
    )
    x, y, attacked = test.take(slice(None)), np.asarray(test.y), adversarial(context, domain)[index].findings
    figures: dict[str, list[tuple[float, ...]]] = {}
    for seed, run in enumerate(runs(differences(context, domain)[name][0])):
        found, seeds, votes = run.findings, run.summary["seeds"], majority(run.findings["got"])
        voted = np.flatnonzero(votes != NO_MAJORITY)
        chosen, plain, hostile = (
            among[drawn(count, len(among), seed)]
            for among in (voted, np.arange(seeds), np.arange(len(attacked["x"])))
        )
        added = {
            _VOTED: (found["x"][chosen], votes[chosen]),
            "random": (x[plain], y[plain]),
            "FGSM's": (attacked["x"][hostile], y[attacked["seed_row"][hostile]]),
            _NOTHING: (x[:0], y[:0]),
        }
        # No arm has seen what it is scored on, nor the seed of that.
        used = [*found["seed_row"][chosen], *plain, *attacked["seed_row"][hostile]]
        unseen = ~np.isin(found["seed_row"], used)
        clean, others = (x[seeds:], y[seeds:]), (found["x"][unseen], y[found["seed_row"][unseen]])
        before = _accuracy(start, *clean)
        for kind, (more, labels) in added.items():
            data = Dataset(np.concatenate([train.x, more]), np.concatenate([np.asarray(train.y), labels]))
            model = trained(context, start, data, seed=seed, **_settings(context))
            after = _accuracy(model, *clean)
            figures.setdefault(kind, []).append((after, after - before, _accuracy(model, *others)))
    control = columns(figures.pop(_NOTHING))
    for kind, own in figures.items():
        published = (None, Span(0.01, 0.03), None) if kind == _VOTED else ()
        yield Row((name, kind), columns(own), published, control, domain.stand_in)


def table(context: Context) -> Table:
    (domain,), (rows, count) = domains(context, "mnist"), _sizes(context)
    about = (
        f"Each model is trained further, with {count} inputs added to the first {rows:,} training rows, for "
        f"{_settings(context)['epochs']} epochs. DeepXplore's inputs are differences with that model as the "
        "target, labelled by majority vote. Random seeds and FGSM's inputs have their true labels. The "
        "control trains as long with nothing added. Accuracy is on the test rows that were no seeds. The "
        "other differences come from seeds that no added input came from, and are held to their seeds' "
        "labels. Published: Fig. 10."
    )
    measures = [
        Measure("accuracy", ".2%"),
        Measure("its change", ".2%"),
        Measure("on other differences", ".1%"),
    ]
    made = [row for index in shown(context, domain) for row in _rows(context, domain, index)]
    return Table("Retraining", about, ("Model", "Inputs added"), measures, made, "Nothing added")
