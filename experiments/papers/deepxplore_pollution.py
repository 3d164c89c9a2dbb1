"""Finding nines that were labelled 1, from the differences of a clean and a polluted model."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from numpy.lib.stride_tricks import sliding_window_view

import jaxcov
from experiments.papers.deepxplore_domains import (
    TINY,
    TINY_TRAINING,
    Domain,
    columns,
    domains,
    drawn,
    paired,
    repeats,
    runs,
    trained,
)
from experiments.papers.driver import Context
from experiments.papers.tables import Measure, Row, Table
from jaxcov.data.dataset import Dataset

TRUE, FALSE, SHARE = 9, 1, 0.3

_WINDOW, _STRIDE, _C1, _C2 = 7, 3, 0.01**2, 0.03**2
_FLAGGED = (1, 2)  # times the number of polluted rows
_PAPERS: dict[str, Any] = {"epochs": 10, "batch_size": 256, "optimizer": "adadelta"}


def pollute(labels: Int[np.ndarray, " n"], seed: int) -> Int[np.ndarray, " n"]:
    rows, polluted = np.flatnonzero(labels == TRUE), labels.copy()
    polluted[rows[drawn(round(SHARE * len(rows)), len(rows), seed)]] = FALSE
    return polluted


def ssim(a: UInt8[np.ndarray, "a h w"], b: UInt8[np.ndarray, "b h w"]) -> Float[np.ndarray, "a b"]:
    """Structural similarity (Wang et al., 2004) of every pair, over flat windows at each third pixel."""

    def windows(x: np.ndarray) -> np.ndarray:
        every = sliding_window_view(x / np.float32(255), (_WINDOW, _WINDOW), (1, 2))[:, ::_STRIDE, ::_STRIDE]
        return every.reshape(len(x), -1, _WINDOW**2).swapaxes(0, 1)

    total, ours = np.zeros((len(a), len(b)), np.float32), windows(a)
    for p, q in zip(ours, windows(b), strict=True):
        m, n = p.mean(axis=1)[:, None], q.mean(axis=1)
        covariance, spread = (p - m) @ q.T / _WINDOW**2, p.var(axis=1)[:, None] + q.var(axis=1)
        total += (2 * m * n + _C1) * (2 * covariance + _C2) / ((m**2 + n**2 + _C1) * (spread + _C2))
    return total / len(ours)


def caught(
    clues: UInt8[np.ndarray, "a h w"], suspects: UInt8[np.ndarray, "b h w"], polluted: Bool[np.ndarray, " b"]
) -> list[tuple[float, float, int]]:
    """Recall, precision and the number of clues, for each number flagged. Without a clue none is flagged."""
    order = np.argsort(-ssim(clues, suspects).max(axis=0), kind="stable") if len(clues) else np.zeros(0, int)
    flagged = (polluted[order[: times * polluted.sum()]] for times in _FLAGGED)
    return [(hits.sum() / polluted.sum(), hits.sum() / max(len(hits), 1), len(clues)) for hits in flagged]


def _training(context: Context, domain: Domain) -> Dataset:
    return jaxcov.load_data(domain.data, split="train", rows=context.sized(None, "0:10000", None))


def _repeat(context: Context, domain: Domain, seed: int) -> list[list[tuple[float, float, int]]]:
    """With the clues of the guided search, of the unguided one, and of the two controls."""
    train, test = _training(context, domain), jaxcov.load_data(domain.data)
    x, y, nines = train.take(slice(None)), np.asarray(train.y), test.take(np.flatnonzero(test.y == TRUE))
    start, labels = context.sized(TINY, "lenet5", "lenet5"), pollute(y, seed)
    settings = context.sized(TINY_TRAINING, {"epochs": 3}, _PAPERS)
    models = [trained(context, start, Dataset(x, each), seed=seed, **settings) for each in (y, labels)]
    base = domain.settings(context, "pollution") | {"model": models, "data": nines, "seed": seed}
    (pair,) = paired(context, f"pollution-{seed}", base, {"nines": {}}, repeats=1)
    found = [runs(point)[0].findings for point in pair]
    clues = [each["x"][(each["got"] == (TRUE, FALSE)).all(axis=1)] for each in found]
    clues += [nines[drawn(len(clues[0]), len(nines), seed)], nines]
    return [caught(each, x[labels == FALSE], y[labels == FALSE] != FALSE) for each in clues]


def table(context: Context) -> Table:
    (domain,) = domains(context, "mnist")
    figures = np.array([_repeat(context, domain, seed) for seed in range(repeats(context))])
    guided, unguided, *controls = figures.transpose(1, 2, 0, 3)
    rows = [
        Row(
            ("differences", f"{times}×"),
            columns(guided[index]),
            (0.956, None, None) if times == 1 else (),
            columns(unguided[index]),
            domain.stand_in,
            "cause not found; the paper's measure of likeness and number flagged are not known to us",
        )
        for index, times in enumerate(_FLAGGED)
    ]
    rows += [
        Row((name, f"{times}×"), columns(control[index]))
        for name, control in zip(("as many test nines", "all test nines"), controls, strict=True)
        for index, times in enumerate(_FLAGGED)
    ]
    about = (
        f"Two {context.sized('MLPs', 'LeNet-5s', 'LeNet-5s')} learn {len(_training(context, domain)):,} "
        "training rows, the second with 30% of the nines labelled 1. The test set's nines are the seeds, "
        "and the clues are the differences that the first calls 9 and the second 1. The rows labelled 1 are "
        "ranked by their highest SSIM with a clue, and once or twice as many as were polluted are flagged. "
        "In the controls, test nines serve as clues without any search. Each repeat pollutes and trains "
        "anew."
    )
    measures = [Measure("recall", ".1%"), Measure("precision", ".1%"), Measure("clues")]
    return Table("Polluted labels", about, ("Clues", "Flagged"), measures, rows)
