"""Trains the language model further on RNN-Test's tests, and a control as long on their seeds."""

import hashlib
import json
from typing import Any

import numpy as np

import jaxcov
from experiments.papers.driver import Context, estimate
from experiments.papers.recurrent_subjects import subject
from experiments.papers.tables import Measure, Row, Table
from jaxcov.data.dataset import Dataset
from jaxcov.jobs.recipes.scoring import score_held_out
from jaxcov.store.folder import Run, write_text

_WAYS = {"guided": {}, "unguided": {"guided": False}}
_SCHEDULE = {"epochs": 1, "schedule": "cosine", "learning_rate": 6e-4}  # a tenth of the recipe's rate


def augmented(training: Dataset, run: Run, *, control: bool = False) -> Dataset:
    """With each of the run's seeds once more: as its finding, unless it has none or this is the control.

    So every run on those seeds gives as many rows, with the same targets.
    """
    assert training.y is not None
    rows = np.r_[: len(training), : run.summary["seeds"]]
    x = np.array(training.take(rows))
    if not control and run.summary["findings"]:
        x[len(training) + run.findings["seed_row"]] = run.findings["x"]
    return Dataset(x, training.y[rows], vocabulary=training.vocabulary, output_vocabulary=training.vocabulary)


def _perplexity(context: Context, ptb: dict[str, Any], data: Dataset | None = None, seed: int = 0) -> float:
    """On the test text, after training on `data` if there is any. A rerun finds it by what decides it."""
    model = jaxcov.load_model(ptb["model"])
    settings: dict[str, Any] = _SCHEDULE | context.sized({}, *[{"sampled_tokens": 64}] * 2) | {"seed": seed}
    stated = json.dumps([model.checksum(), data and data.sha256(), settings])
    path = context.out / "retrained" / f"{hashlib.sha256(stated.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        model = jaxcov.train(model, data, verbose=True, **settings) if data else model
        write_text(path, json.dumps(score_held_out(model, ptb["data"]).value))
    return json.loads(path.read_text())


def retraining(context: Context) -> Table:
    ptb = subject(context, "ptb")
    base = ptb | context.flags("ptb") | context.flags("retraining")
    sweep = context.sweep("retraining", base, {"way": _WAYS}, repeats=context.sized(1, 2, 5))
    training = jaxcov.load_data(
        ptb["data"],
        task="next_token",
        vocabulary=jaxcov.load_model(ptb["model"]).vocabulary,
        split=base["split"],
        window=base["window"],
        rows=context.sized("0:128", "0:4000", None),
    )

    def after(way: str, control: bool = False) -> np.ndarray:
        runs = [(outcome.run, outcome.seed or 0) for outcome in sweep.at(way=way).outcomes if outcome.run]
        return np.array(
            [_perplexity(context, ptb, augmented(training, run, control=control), seed) for run, seed in runs]
        )

    before, control = _perplexity(context, ptb), after("guided", control=True)

    def figures(values: np.ndarray) -> list[Any]:
        return [estimate(each.tolist()) for each in (values, values / before - 1, values / control - 1)]

    guided, unguided = ([sweep.at(way=way).estimates["findings"], *figures(after(way))] for way in _WAYS)
    rows = [
        Row(("tests",), guided, (None, None, -0.01159, None), unguided, stand_in=True),
        Row(("their seeds (control)",), [None, *figures(control)[:2], None], stand_in=True),
    ]
    seeds = sweep.points[0].estimates["seeds"].mean
    about = (
        f"`ptb`, whose test perplexity is {before:.2f}, is trained for one more epoch on {len(training):,} "
        f"windows of its training text and a copy of the first {seeds:,.0f}. A test that raises its seed's "
        "perplexity takes that copy's place, with the original targets. The control has the same steps, "
        "order and dropout. The published figure is the 2019 paper's, whose schedule is not known to us."
    )
    measures = [Measure("tests"), Measure("test perplexity", ".2f")]
    measures += [Measure(name, ".2%") for name in ("change", "change against the control")]
    return Table("Retraining", about, ("Added",), measures, rows)
